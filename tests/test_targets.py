"""`connect`, and the simulators behind it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from matloom import Arch, MatloomError, connect
from matloom.host.driver import Device
from matloom.host.transport.link import LinkPort
from matloom.sim import tools
from matloom.simulated import SimulatedPort
from matloom.spec.core import isa
from matloom.spec.core.arch import PRESETS, vary
from matloom.support.errors import DeviceError
from matloom.targets import open_port
from tests.host.graphs import Builder, assert_runs_exactly, random_network
from tests.hw.link_rig import Noisy, rig

SMALL = Arch(rows=4, cols=4)
#: The quickest core to build, on the one kind of memory that the others here do not have.
TINY = vary(PRESETS["icebreaker"], rows=1, cols=1, memory="axi", memory_bytes=1 << 30)


def layer(seed, rows=3, inputs=5, outputs=4):
    b = Builder(seed)
    return b.finish(b.linear(b.input(rows, inputs), outputs))


def is_running(pid):
    return subprocess.run(["kill", "-0", str(pid)], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    "target", ["verilator", pytest.param("cxxrtl", marks=pytest.mark.slow), "cocotb"]
)
def test_every_run_is_right_and_not_only_the_first(target):
    (large, a), (small, c) = layer(0, 9, 40, 70), layer(1)
    b = {name: -array for name, array in a.items()}
    cases = [(large, a), (large, b), (large, a), (small, c), (large, a)]
    with connect(target, SMALL) as device:
        cycles = [assert_runs_exactly(device, *case).stats.cycles for case in cases]
    assert cycles[0] == cycles[2] == cycles[4] > cycles[3]


def test_a_damaged_link_gives_the_right_result():
    with closing(open_port("verilator", SMALL)) as direct:
        with Device(port := LinkPort(Noisy(direct._pipe, share=0.2, seed=0))) as device:
            for seed in range(4):
                assert_runs_exactly(device, *random_network(seed))
    assert port.retries > 20


def test_an_interrupted_write_does_not_land_after_the_short_cut():
    def interrupt(_):
        raise KeyboardInterrupt

    with closing(open_port("verilator")) as port:
        with pytest.raises(KeyboardInterrupt):
            port.write(0, b"\1" * 2048, interrupt)
        port.write(0, b"\2" * 4096)
        assert port.read(0, 2048) == b"\2" * 2048


def test_the_short_cut_counts_the_bytes_that_the_link_would_carry():
    data, counts = np.random.default_rng(0).bytes(100_000), []
    for kind in (LinkPort, SimulatedPort):
        with closing(kind(pipe := rig())) as port:
            port.write(8, data)
            assert port.read(8, len(data)) == data == pipe.memory[8 : 8 + len(data)]
            assert port.holds(8, data) and not port.holds(8, data[:-1] + b"?")
            counts.append(port.link_bytes)
    assert counts[1] == pytest.approx(counts[0], rel=0.005)


@pytest.mark.parametrize(
    "target, simulator",
    [
        ("verilator", ""),
        ("cocotb", "icarus"),
        pytest.param("cxxrtl", "", marks=pytest.mark.slow),
        pytest.param("cocotb", "verilator", marks=pytest.mark.slow),
    ],
)
def test_a_waveform_shows_the_run(tmp_path, monkeypatch, target, simulator):
    monkeypatch.setenv("SIM", simulator)
    path = tmp_path / "my waves" / "größe 1.vcd"
    with Device(port := open_port(target, TINY, waveform=path)) as device:
        assert_runs_exactly(device, *layer(0, 2, 2, 2))
        top = TINY.memory_bytes - 8
        port.write(top, b"\0\1\2\3\4\5\6\xff")
        assert port.read(top, 8) == b"\0\1\2\3\4\5\6\xff"
    assert os.listdir(path.parent) == [path.name]
    text = path.read_text()
    code = re.search(r"\$var \w+ +1 (\S+) was_busy ", text)[1]
    # The empty program by which the driver notices restarts, and then the layer's.
    assert re.findall(rf"^([01]){re.escape(code)}$", text, re.MULTILINE) == list("01010")


def test_untouched_memory_costs_nothing():
    with closing(pipe := rig(PRESETS["axi-16x16"])):
        LinkPort(pipe).write((1 << 30) - 8, b"the end.")
        assert os.fstat(pipe._storage.fileno()).st_blocks * 512 < 1 << 23


def test_a_built_simulator_starts_without_amaranth_or_torch():
    connect("sim", SMALL).close()
    script = (
        "import sys, matloom; matloom.connect('sim', matloom.Arch(rows=4, cols=4)).close();"
        "assert not {'amaranth', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


def test_ctrl_c_stops_the_call_and_the_device_still_works():
    forever = isa.Load(rows=65535, cols=10_000)
    with closing(open_port("verilator", SMALL)) as port:
        port.write(0, isa.encode(forever) + isa.encode(isa.End()))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                port.run(0, 10**9)
        finally:
            signal.signal(signal.SIGINT, handler)
        assert port.run(isa.INSTRUCTION_BYTES, 1000).fault is isa.Fault.NONE
        child = port._pipe._process.pid
    assert not is_running(child)


@pytest.mark.parametrize("target", ["verilator", "cocotb"])
def test_a_simulator_ends_when_its_owner_vanishes(target):
    with closing(open_port(target, SMALL)) as port:
        port._pipe._socket.close()
        assert port._pipe._process.wait(120) == 0


def test_a_simulator_that_dies_is_an_error():
    port = LinkPort(pipe := rig())
    pipe._process.kill()
    with closing(port), pytest.raises(DeviceError, match="Lost the rig simulator"):
        port.read(0, 8)
    with pytest.raises(DeviceError, match="closed"):
        port.read(0, 8)


def test_a_failed_build_reports_the_tool_and_stops_its_siblings(tmp_path, monkeypatch):
    monkeypatch.setattr(tools, "cores", lambda: 2)
    failing = "until [ -s pid ]; do sleep 0.01; done; echo no such thing; exit 1"
    with pytest.raises(MatloomError, match="no such thing"):
        tools.run([["sh", "-c", "echo $$ > pid; exec sleep 600"], ["sh", "-c", failing]], tmp_path)
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("target", ["verilator", pytest.param("cxxrtl", marks=pytest.mark.slow)])
def test_paths_may_have_spaces(tmp_path, monkeypatch, target):
    connect(target, SMALL).close()
    cache = tmp_path / "my cache"
    # The runtime is slow to compile, and only its path is of interest.
    shutil.copytree(f"{os.environ['MATLOOM_CACHE']}/runtime", cache / "runtime")
    (tmp_path / "my temp").mkdir()
    monkeypatch.setenv("MATLOOM_CACHE", str(cache))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "my temp"))
    with connect(target, TINY) as device:
        assert_runs_exactly(device, *layer(0))
    assert not os.listdir(tmp_path / "my temp")


@pytest.mark.slow
def test_a_damaged_simulator_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MATLOOM_CACHE", str(tmp_path))
    connect("verilator", TINY).close()
    for damage in (os.remove, lambda path: os.truncate(path, 0)):
        (program,) = tmp_path.glob("verilator/*/simulator")
        damage(program)
        with connect("verilator", TINY) as device:
            assert_runs_exactly(device, *layer(0))


def test_two_cores_share_a_cache_at_once():
    with connect("sim", SMALL) as small, connect("sim") as large:
        assert (small.arch, large.arch) == (SMALL, PRESETS["ulx3s-85f"])
        cycles = [
            assert_runs_exactly(d, *layer(0, 64, 64, 64)).stats.cycles for d in (small, large)
        ]
    # The large core is faster than the small one's peak allows.
    assert cycles[0] >= 64**3 // SMALL.cells > cycles[1]


@pytest.fixture
def only(tmp_path, monkeypatch):
    """Leave nothing on PATH but programs that print the given versions."""

    def install(**versions):
        for name, version in versions.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{name} {version}'\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        for variable in ("CXX", "SIM"):
            monkeypatch.delenv(variable, raising=False)

    return install


@pytest.mark.parametrize(
    "versions, target, message",
    [
        ({"g++": "12.2"}, "verilator", "Verilator was not found.*conda install"),
        ({"g++": "12.2", "verilator": "4.228"}, "verilator", "4.228.*too old.*5.006"),
        ({"g++": "12.2", "verilator": "5.006"}, "cocotb", "5.006.*too old.*5.036.*conda install"),
        ({"verilator": "5.052"}, "verilator", r"compiler was not found.*apt install g\+\+"),
        ({}, "cxxrtl", "compiler was not found"),
        ({}, "sim", "target sim is not available.*\n.*compiler was not found"),
    ],
)
def test_an_old_or_missing_tool_is_named_with_its_remedy(only, versions, target, message):
    only(**versions)
    with pytest.raises(MatloomError, match=message):
        connect(target)


def test_a_compiler_that_cxx_names_is_not_replaced_by_another(only, monkeypatch):
    only(**{"g++": "12.2"})
    monkeypatch.setenv("CXX", "ccache g++")
    with pytest.raises(MatloomError, match=r"CXX is 'ccache g\+\+'.*unset it"):
        connect("cxxrtl")


def test_cocotb_takes_icarus_when_verilator_is_too_old(only):
    only(verilator="5.006", iverilog="11.0", **{"g++": "12.2"})
    survey = tools.survey()
    assert survey["cocotb"][-1].name == "Icarus Verilog"
    assert not [tool for found in survey.values() for tool in found if tool.problem]


@pytest.mark.slow
def test_sim_is_cxxrtl_where_there_is_no_verilator(monkeypatch):
    monkeypatch.setattr(tools, "verilator", lambda: tools.Tool("Verilator", None, None, "No.", ""))
    with closing(open_port("sim", SMALL)) as port:
        assert "CXXRTL" in port._pipe.name


@pytest.mark.parametrize(
    "target, options, message",
    [
        ("verilater", {}, "Did you mean verilator"),
        ("ttyUSB0", {}, "such as /dev/ttyUSB0"),
        (None, {}, "no target None"),
        ("emu", {"waveform": "run.vcd"}, "cannot write a waveform"),
        ("sim", {"waveform": "run.fst"}, r"\*\.vcd"),
        ("sim", {"waveform": True}, "path of a VCD file"),
        ("sim", {"arch": "ulx3s"}, "ulx3s-85f"),
        ("icebreaker", {}, "give it as the arch"),
    ],
)
def test_a_wrong_argument_is_explained(target, options, message):
    with pytest.raises(MatloomError, match=message):
        connect(target, **options)
