# Every target sets up what it needs. `make test VENV=` uses the active environment instead.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
# Where Verilator and Icarus go if those on PATH will not do. Checkouts share it.
SIMULATORS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/matloom/simulators
# Where they come from: conda-forge, or the address of a mirror of it.
CHANNEL = conda-forge

# Found before PATH changes, so that the environment is never made with its own Python.
interpreter := "$(shell command -v "$(PYTHON)" || echo "$(PYTHON)")"
export PATH := $(if $(VENV),$(abspath $(VENV))/bin:)$(SIMULATORS)/bin:$(PATH)

# $(call with,EXTRA): the environment, with one of pyproject.toml's extras installed.
with = $(if $(VENV),$(VENV)/.has-$(1))
python = $(if $(VENV),"$(abspath $(VENV))/bin/python",$(interpreter))
pytest = $(python) -m pytest -n $(JOBS) --dist worksteal

.PHONY: help demo test test-slow lint format simulators riscv-gcc clean bitstreams

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

demo: $(call with,demo) ## train a classifier and run it on the simulated hardware
	$(python) -m matloom demo -o build/demo

test: lint simulators ## check style and types, and run the tests
	$(pytest)

test-slow: $(call with,slow) simulators riscv-gcc ## run the rest: real models, place and route
	$(pytest) -m slow

BOARDS = colorlight-i9 ecpix5-85f icebreaker icepi-zero icesugar-pro tang-nano-9k tang-primer-20k \
	ulx3s-12f ulx3s-25f ulx3s-45f ulx3s-85f

bitstreams: $(addprefix bitstream-,$(BOARDS)) ## build every board's, or one with bitstream-BOARD

bitstream-colorlight-i9: riscv-gcc

bitstream-%: $(call with,litex)
	$(python) -m matloom build --board $* --tools pip -o build/bitstreams

lint: $(call with,dev) ## check style and types
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy -p matloom

format: $(call with,dev) ## fix style
	$(python) -m ruff check --fix-only
	$(python) -m ruff format

simulators: $(call with,dev)
	@$(python) scripts/install_simulators.py "$(SIMULATORS)" "$(CHANNEL)"

riscv-gcc: $(call with,litex)
	@sh scripts/install-riscv-gcc.sh $(python)

clean: ## remove what was built, but not the environment
	rm -rf build dist

$(VENV)/.has-torch:
	$(interpreter) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Set PYTHON to Python 3.11 or newer.")'
	$(interpreter) -m venv $(VENV)
	sh scripts/install-torch.sh $(python)
	touch $@

$(VENV)/.has-litex $(VENV)/.has-demo $(VENV)/.has-dev $(VENV)/.has-slow: $(VENV)/.has-%: \
		$(VENV)/.has-torch pyproject.toml
	$(python) -m pip install --editable ".[$*]"
	touch $@
