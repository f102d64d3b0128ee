import os
import re
import subprocess
import sys

import pytest

from matloom.hw.ram import BlockRam
from matloom.hw.verilog import TOP, core_verilog, to_verilog
from matloom.sim import tools
from matloom.spec.core.arch import PRESETS
from matloom.support.errors import MatloomError

WRITE = """
import sys
from matloom.hw.verilog import core_verilog
from matloom.spec.core.arch import PRESETS
print(core_verilog(PRESETS[sys.argv[1]], sys.argv[2]), end="")
"""
#: A core with two ports to its memory numbers them.
PORTS = {"stream": "rx_data, rx_valid, rx_ready", "axi": "m_axi0?_awvalid, m_axi0?_awready"}


@pytest.mark.parametrize("bus", PORTS)
@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=[] if name == "icebreaker" else pytest.mark.slow)
        for name in PRESETS
    ],
)
def test_the_file_is_clean_portable_and_repeatable(preset, bus, tmp_path):
    text = core_verilog(PRESETS[preset], bus)
    ports = text.partition(f"module {TOP}(")[2].partition(");")[0]
    assert re.search(PORTS[bus], " ".join(ports.split()))
    assert not re.search(r"\.py\b|\.cc\b|\(\* src", text)
    assert len(text) < max(2_500_000, 6_000 * PRESETS[preset].cells)
    assert ("in place of" in text) == (bus == "axi" and PRESETS[preset].memory != "axi")

    (tmp_path / "core.v").write_text(text)
    for command in (
        [tools.verilator().program, "--lint-only", "core.v"],
        [tools.icarus().program, "-g2005", "-o", "core.vvp", "core.v"],
    ):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONHASHSEED": "1"}, "text": True}
    assert subprocess.check_output([sys.executable, "-c", WRITE, preset, bus], **elsewhere) == text


def test_no_loop_is_left_for_a_synthesizer_that_heeds_only_one_of_the_two_guards():
    """Quartus does not define SYNTHESIS, and stops at a loop of over 5,000 rounds."""
    text = to_verilog(BlockRam(16, 16384), "ram")
    assert "initial for" in text
    for start, end in [
        ("`ifndef SYNTHESIS", "`endif"),
        ("// synthesis translate_off", "// synthesis translate_on"),
    ]:
        assert not re.search(r"\bfor\b", re.sub(f"(?s){start}.*?{end}", "", text))


def test_an_unknown_bus_is_refused():
    with pytest.raises(MatloomError, match="stream or axi"):
        core_verilog(PRESETS["icebreaker"], "wishbone")
