"""What every test shares: one thread a process, one simulator cache, and the command line."""

import gc
import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parent.parent

# Set before NumPy and torch load. The workers already fill the cores.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# Workers and their subprocesses build each simulator once, and leave the user's cache alone.
os.environ.setdefault("MATLOOM_CACHE", str(ROOT / "build" / "cache"))


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests, unless `--slow` or a `-m` expression asks for them."""
    if not config.getoption("--slow") and "slow" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish(session):
    """What was imported lives on. Searching it for garbage took an eighth of the tests' time."""
    gc.freeze()
    gc.set_threshold(100_000)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run `matloom` in this process: cli("inspect", path, "--json") gives an `Outcome`."""
    from matloom.cli import main, summary

    # To schedule each export for every board would take longer than most tests do.
    boards = {name: summary.PRESETS[name] for name in ("ulx3s-85f", "tang-nano-9k")}
    monkeypatch.setattr(summary, "PRESETS", boards)

    def run(*words):
        capsys.readouterr()
        return Outcome(main([str(word) for word in words]), *capsys.readouterr())

    return run
