"""Programs written against the first release keep working: each name, argument and attribute.

These tests use only what that release's manual describes, and they pass on that release. Do not
change one to suit a new release.
"""

import inspect
import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import matloom

#: Later releases may add parameters, each with a default and after those that go by position.
SIGNATURES = {
    "export_model": lambda model, calibration, *, wide_weights=False, host_fallback=False: None,
    "load": lambda path: None,
    "connect": lambda target, arch=None, *, waveform=None: None,
    "compare": lambda model, net, inputs, *, tolerance=24.0, progress=None: None,
}
DEFAULT_ARCH = {
    "rows": 16,
    "cols": 8,
    "lanes": 4,
    "vector": True,
    "weight_bits": 16,
    "accumulator_bits": 48,
    "block_rows": 256,
    "scratchpad_bytes": 320 << 10,
    "prefetch_bytes": 4 << 10,
    "memory": "sdram",
    "memory_bytes": 32 << 20,
    "clock_mhz": 100,
}
PRESETS = ("ulx3s-85f", "ulx3s-45f", "ulx3s-25f", "ulx3s-12f", "icebreaker", "tang-nano-9k")
X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))


class TwoWays(nn.Linear):
    def forward(self, x, offset, scale=1):
        y = super().forward(x + offset) * scale
        return {"sum": y, "positive": y.relu()}


class RunningProduct(nn.Linear):
    def forward(self, x):
        return super().forward(x).cumprod(-1)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


@pytest.fixture(scope="module")
def bundle(model):
    return matloom.export_model(model, X)


@pytest.fixture
def device():
    with matloom.connect("emu") as device:
        yield device


def assert_close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected.detach(), atol=0.03, rtol=0)


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_places_and_defaults(name):
    released = inspect.signature(SIGNATURES[name]).parameters
    current = inspect.signature(getattr(matloom, name)).parameters
    positional = [key for key, one in released.items() if one.kind != one.KEYWORD_ONLY]
    assert list(current)[: len(positional)] == positional
    assert released.keys() <= current.keys()
    # A parameter that every call had to give may gain a default.
    defaults = {key: one.default for key, one in released.items() if one.default is not one.empty}
    assert {key: current[key].default for key in defaults} == defaults
    assert all(one.default is not one.empty for key, one in current.items() if key not in released)


def test_export_save_load_and_call(model, bundle, tmp_path):
    bundle.save(path=tmp_path / "model.loom")
    loaded = matloom.load(str(tmp_path / "model.loom"))
    device = matloom.connect(target="emu", arch="ulx3s-85f", waveform=None)
    net = device.load(bundle=loaded)
    y, array = net(X), net(X.numpy().reshape(8, 8, 6))
    device.close()

    assert_close(y, model(X))
    assert (y.dtype, array.dtype, array.shape) == (torch.float32, np.float32, (8, 8, 3))
    assert net.bundle is loaded and net.arch == device.arch == matloom.Arch()
    for thing, kind in [(loaded, "Bundle"), (device, "Device"), (net, "Net"), (net.stats, "Stats")]:
        assert isinstance(thing, getattr(matloom, kind))
    stats = net.stats
    assert (stats.macs, stats.cycles, stats.utilization) == (64 * (6 * 8 + 8 * 3), None, None)
    assert (stats.saturations, stats.host_ops) == (0, [])
    assert isinstance(stats.link_bytes, int) and isinstance(stats.counters, dict)
    assert all(str(shown) and "<table" in shown._repr_html_() for shown in (loaded, stats))


def test_the_hardware_counts_cycles(bundle, device):
    with matloom.connect("sim", "icebreaker") as simulated:
        net = simulated.load(bundle)
        assert torch.equal(net(X), device.load(bundle)(X))
    stats = net.stats
    assert stats.utilization == pytest.approx(stats.macs / (stats.cycles * 2 * 2))
    assert stats.link_bytes > 0 and stats.counters


@pytest.mark.parametrize(
    "batches",
    [X.numpy(), (X,), [X[:32], X[32:]], DataLoader(TensorDataset(X, torch.zeros(64)), 32)],
    ids=["array", "tuple", "list", "loader with labels"],
)
def test_each_form_of_batch(model, device, batches):
    assert_close(device.load(matloom.export_model(model, batches))(X), model(X))


def test_keywords_in_and_a_mapping_out(device):
    torch.manual_seed(0)
    model, batch = TwoWays(6, 3), {"x": X, "offset": X.flip(0), "scale": 0.5}
    found, expected = device.load(matloom.export_model(model, batch))(**batch), model(**batch)
    assert list(found) == ["sum", "positive"]
    assert_close(found["positive"], expected["positive"])


def test_an_exported_program(model, device):
    program = torch.export.export(model, (X,))
    assert_close(device.load(matloom.export_model(program, X))(X), model(X))


@pytest.mark.parametrize("wide", [True, ["0"]])
def test_wide_weights(model, bundle, device, wide):
    def error(bundle):
        return (device.load(bundle)(X) - model(X)).norm()

    assert error(matloom.export_model(model, X, wide_weights=wide)) < error(bundle)


def test_host_fallback(device):
    torch.manual_seed(0)
    model = RunningProduct(6, 2)
    net = device.load(matloom.export_model(model, X, host_fallback=True))
    assert_close(net(X), model(X))
    assert "cumprod" in net.stats.host_ops[0]


def test_compare(model, bundle, device):
    net, steps = device.load(bundle), []
    good = matloom.compare(model, net, X, tolerance=30, progress=lambda *step: steps.append(step))
    assert isinstance(good, matloom.Comparison) and len(steps[-1]) == 2
    assert (good.passed, good.exact, good.departure, good.clipped_inputs) == (True, True, None, 0)
    (output,), layer = good.outputs, good.layers[0]
    assert good.ser == output.ser > 30 and output.top_class > 0.9 and 0 < layer.range_used <= 1
    for one in (output, layer):
        assert isinstance(one.name, str) and one.saturations == 0
        assert one.cosine > 0.999 and one.largest_error < 0.03
    assert good.figures()["passed"] and "<table" in good._repr_html_()

    bad = matloom.compare(model, net, 50 * X)
    assert not bad.passed and bad.clipped_inputs > 0
    assert (bad.departure.layer, bad.departure.cause) == ("0", "saturation")
    assert bad.departure.ser < 24


def test_generate(device):
    counting = nn.Embedding.from_pretrained(torch.eye(50).roll(1, 1))  # Each id predicts the next.
    net = device.load(matloom.export_model(counting, torch.arange(50).view(5, 10)))
    assert list(matloom.generate(net, [0])) == list(range(1, 33))
    assert list(matloom.generate(net, [3, 4], 3)) == [5, 6, 7]
    stopped = matloom.generate(net, prompt=[4], max_new_tokens=9, stop=[7], cache=False)
    assert list(stopped) == [5, 6]

    def sampled(top_k):
        return list(matloom.generate(net, [4], 6, temperature=2.0, top_k=top_k, seed=1))

    assert sampled(40) == sampled(40) != sampled(1) == [5, 6, 7, 8, 9, 10]


def test_write_images(tmp_path):
    model = nn.ModuleDict({"fc": nn.Linear(6, 4), "attention": nn.MultiheadAttention(4, 2)})
    manifest = matloom.write_images(
        source=model,
        folder=tmp_path / "all",
        format="bin",
        bits=8,
        layers=["fc", "attention.*"],
        split_qkv=True,
        transpose=True,
        word_bits=32,
        order="first-high",
        align_rows=True,
        banks=2,
        bank_by="row",
        byte_order="big",
        vectors=2,
        weights=None,
        trust=False,
    )
    assert json.loads((tmp_path / "all" / "manifest.json").read_text()) == manifest
    assert (manifest["format"], manifest["version"]) == ("matloom-images", 1)
    entry = manifest["files"][0]
    assert (entry["file"], entry["shape"], entry["bits"]) == ("fc.weight.bank0.bin", [6, 4], 8)
    assert entry.keys() >= {"file_format", "key", "role", "values", "q", "scale", "saturated"}
    assert entry["error"].keys() >= {"largest", "ratio_db"}
    layout = {"transposed": True, "word_bits": 32, "values_per_word": 4, "order": "first-high"}
    layout |= {"words_per_row": 1, "depth": 3, "banks": 2, "bank": 0}
    assert entry["layout"].items() >= (layout | {"bank_by": "row", "byte_order": "big"}).items()

    matloom.write_images({"w": torch.tensor([1.0, -0.5])}, tmp_path / "plain", q="Q3.12")
    assert (tmp_path / "plain" / "w.memh").read_text().split()[-2:] == ["1000", "F800"]


def test_a_core_by_its_fields_its_name_or_its_file(tmp_path):
    assert asdict(matloom.Arch()).items() >= DEFAULT_ARCH.items()
    assert matloom.Arch(*DEFAULT_ARCH.values()) == matloom.Arch(**DEFAULT_ARCH) == matloom.Arch()
    (tmp_path / "core.toml").write_text('preset = "ulx3s-45f"\nrows = 8\ncols = 4\n')
    with matloom.connect("emu", tmp_path / "core.toml") as device:
        assert (device.arch.cols, device.arch.scratchpad_bytes) == (4, 128 << 10)
    memories = []
    for name in (*PRESETS, "axi-16x16"):
        with matloom.connect("emu", name) as device:
            memories.append(device.arch.memory)
    assert memories == 4 * ["sdram"] + 2 * ["sram"] + ["axi"]


def test_a_board_of_ones_own():
    from amaranth_boards.ecpix5 import ECPIX545Platform

    fields = {
        "name": "my-board",
        "platform": ECPIX545Platform,
        "programmer": "ecpix5",
        "arch": matloom.Arch(rows=4, cols=4, memory="sram", memory_bytes=128 << 10, clock_mhz=75),
        "alive_led": 0,
        "busy_led": 1,
        "error_led": 2,
        "seed": 3,
        "limits": {"block_rams": 32},
        "floorplan": lambda top: {},
        "tie_off": lambda module, platform: None,
        "ram_advice": "Hold the button.",
    }
    board = matloom.Board(**fields)
    assert {name: getattr(board, name) for name in fields} == fields


def test_errors(bundle, device, tmp_path):
    assert issubclass(matloom.CapacityError, matloom.MatloomError)
    assert issubclass(matloom.DeviceError, matloom.MatloomError)
    with pytest.raises(matloom.MatloomError):
        device.load(bundle)(X * torch.nan)
    large = matloom.export_model(nn.Linear(6, 8000), X)
    with matloom.connect("emu", "tang-nano-9k") as small, pytest.raises(matloom.CapacityError):
        small.load(large)
    with pytest.raises(matloom.DeviceError):
        matloom.connect(str(tmp_path / "no-port"))
