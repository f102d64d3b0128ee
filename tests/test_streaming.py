"""Models that keep state in their buffers, from export to the core."""

import copy
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from matloom.host.standalone import build_standalone
from matloom.spec.link.port import Restarted
from matloom.spec.model.evaluate import evaluate
from matloom.support.errors import DeviceError, MatloomError
from tests.export.checks import decibels
from tests.host.test_standalone import HERE, STRICT, THROUGH_THE_SOC, write_sources
from tests.hw import axi_soc


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(12, 32), nn.Linear(32, 4)
        self.register_buffer("hidden", torch.zeros(1, 32))

    def forward(self, x):
        self.hidden.copy_(self.cell(x, self.hidden))
        return self.head(self.hidden)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(12, 16)
        self.register_buffer("h", torch.randn(1, 16) / 4)
        self.register_buffer("c", torch.zeros(1, 16))

    def forward(self, x):
        y, (self.h, self.c) = self.lstm(x, (self.h, self.c))
        return y


class CausalConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(12, 5, 3, dilation=2)
        self.register_buffer("history", torch.zeros(1, 12, 4))

    def forward(self, x):
        frames = torch.cat([self.history, x[..., None]], dim=2)
        self.history = frames[..., 1:].detach()
        return self.convolution(frames).relu()[..., 0]


class Delay(nn.Module):
    """Its answer is the input of six calls ago, which two states hand on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("line", torch.zeros(5, 12))
        self.register_buffer("last", torch.zeros(1, 12))

    def forward(self, x):
        answer = self.last.clone()
        self.last.copy_(self.line[:1])
        self.line[:-1] = self.line[1:].clone()
        self.line[-1:] = x
        return answer


def exported(make):
    torch.manual_seed(0)
    model = make().eval()
    return model, matloom.export_model(model, list(torch.randn(100, 1, 12)))


@pytest.fixture(scope="module")
def gru():
    return exported(Gru)


def answers(model, steps):
    model = copy.deepcopy(model)
    with torch.no_grad():
        return torch.cat([model(x).clone() for x in steps]).numpy()


@pytest.mark.parametrize(
    ("make", "core"),
    [(Lstm, "ulx3s-12f"), (CausalConvolution, "tang-nano-9k"), (Delay, "icebreaker")],
)
def test_a_stream_follows_pytorch_and_equals_the_graph(make, core, tmp_path):
    model, bundle = exported(make)
    bundle.save(tmp_path / "m.loom")
    steps, states = torch.randn(20, 1, 12), {}
    defined = [evaluate(bundle.graph, {"x": x.numpy()}, states=states)[0] for x in steps]
    with matloom.connect("emu", core) as device:
        net = device.load(matloom.load(tmp_path / "m.loom"))
        found = torch.cat([net(x) for x in steps]).numpy()
        assert matloom.compare(model, net, list(steps), tolerance=35).passed
    np.testing.assert_array_equal(found, np.concatenate(defined))
    assert decibels(found, answers(model, steps)) > 35


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("target", "count"), [("emu", 1000), pytest.param("verilator", 1000, marks=pytest.mark.slow)]
)
def test_a_gru_keeps_its_state_on_the_core(gru, target, count):
    model, bundle = gru
    steps = torch.randn(count, 1, 12, generator=torch.Generator().manual_seed(1))
    with matloom.connect(target, "ulx3s-12f") as device:
        net = device.load(bundle)
        found = torch.cat([net(x) for x in steps]).numpy()
        stats = net.stats
        net.reset()
        np.testing.assert_array_equal(net(steps[0]), found[:1])
    ratio = decibels(found, answers(model, steps))
    print(f"{ratio:.1f} dB, {stats.cycles} cycles and {stats.link_bytes} link bytes a step")
    assert ratio > 35
    # The input and the output, each filled up to 32 bytes. The state alone would take 64.
    assert net.plan.link_bytes == 64


@pytest.mark.slow
def test_a_recurrent_layer_takes_several_frames_at_each_step():
    torch.manual_seed(0)
    model, (calibration, steps) = Lstm().eval(), torch.randn(2, 20, 4, 12)
    with matloom.connect("emu") as device:
        net = device.load(matloom.export_model(model, list(calibration)))
        assert decibels(torch.cat([net(x) for x in steps]), answers(model, steps)) > 35


def test_a_state_that_another_model_overwrote_is_an_error_until_a_reset(gru):
    x = torch.randn(1, 12)
    with matloom.connect("emu") as device:
        net, other = device.load(gru[1]), device.load(gru[1])
        first = net(x)
        np.testing.assert_array_equal(other(x), first)
        np.testing.assert_array_equal(other(x), net(x))  # Side by side, each keeps its state.
        other._move_to(0)  # as a call does that needs the whole memory
        other.reset()
        for _ in range(2):
            with pytest.raises(DeviceError, match=r"state is lost.*reset\(\)"):
                net(x)
        net.reset()
        np.testing.assert_array_equal(net(x), first)


@pytest.mark.parametrize("failure", [Restarted("restarted"), KeyboardInterrupt()])
def test_a_run_that_is_cut_short_loses_the_state(gru, failure, monkeypatch):
    x = torch.randn(1, 12)
    with matloom.connect("emu") as device:
        net, port = device.load(gru[1]), device._runner.port
        first, run = net(x), port.run

        def fail_once(*args):
            monkeypatch.undo()
            run(*args)
            raise failure

        monkeypatch.setattr(port, "run", fail_once)
        with pytest.raises((DeviceError, KeyboardInterrupt)):
            net(x)
        with pytest.raises(DeviceError, match="state is lost"):
            net(x)
        net.reset()
        np.testing.assert_array_equal(net(x), first)


def test_a_refused_input_leaves_the_state_alone(gru):
    model, bundle = gru
    steps = torch.randn(2, 1, 12)
    with matloom.connect("emu") as device:
        net = device.load(bundle)
        net(steps[0])
        with pytest.raises(MatloomError, match="NaN"):
            net(torch.full((1, 12), torch.nan))
        assert decibels(net(steps[1])[0], answers(model, steps)[1]) > 30


def test_export_leaves_the_models_own_state_as_it_was(gru):
    assert not gru[0].hidden.any()


def test_a_state_outside_the_buffers_is_refused_by_name():
    class Counting(Gru):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * min(self.calls, 50)

    with pytest.raises(MatloomError, match=r"calls.*register_buffer"):
        exported(Counting)


def test_the_rows_of_a_file_are_steps(gru, cli, tmp_path):
    steps = torch.randn(30, 1, 12)
    np.save(data := tmp_path / "x.npy", steps[:, 0])
    torch.save(gru[0].state_dict(), weights := tmp_path / "weights.pt")
    model, bundle = ["tests.test_streaming:Gru", "--weights", weights], tmp_path / "m.loom"
    assert cli("export", *model, "--calibrate", data, "--batch-size", 1, "-o", bundle).status == 0
    assert cli("run", bundle, data, "-o", tmp_path / "y.npy").status == 0
    assert decibels(np.load(tmp_path / "y.npy"), answers(gru[0], steps)) > 35
    assert cli("verify", *model, bundle, data).status == 0


@pytest.mark.slow
def test_the_c_driver_keeps_resets_and_guards_the_state(gru, tmp_path):
    image = build_standalone(gru[1], axi_soc.ARCH, {"x": (1, 12)})
    write_sources(image, tmp_path)
    (tmp_path / "soc.h").write_text(THROUGH_THE_SOC)
    sources = ["-include", "soc.h", "matloom.c", HERE / "c_state_main.c", axi_soc.library()]
    subprocess.run([*STRICT, *sources, "-lm", "-o", "main"], cwd=tmp_path, check=True)
    done = subprocess.run(tmp_path / "main", input=image.memory, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    with matloom.connect("emu") as device:
        net = device.load(gru[1])
        wanted = [net(np.full((1, 12), x, np.float32)).tobytes() for x in (1, -1, 1)]
    assert wanted[0] != wanted[2]
    assert done.stdout == b"".join(wanted + wanted[:1] * 3)
