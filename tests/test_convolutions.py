"""Convolutions and pools that slide over the scratchpad, against the graph that defines them."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matloom
from matloom.bench.convolutional import ResidualBlock, keyword_spotter, settled
from matloom.spec.core import isa
from matloom.spec.core.arch import PRESETS, Arch
from matloom.spec.model.evaluate import evaluate
from matloom.support.errors import CapacityError
from tests.export.checks import Function, decibels
from tests.host import test_schedule

QUICK_SEEDS = 8
#: This network averages before any layer fixes its number of channels, which takes the vector unit.
FREE_ROWS = {31}
SMALL = {"vector": False, "weight_bits": 8, "accumulator_bits": 32, "memory": "sram"}
ODD = {"block_rows": 9, "scratchpad_bytes": 2048, "memory_bytes": 1 << 21}
ODD_CORES = [
    Arch(rows=3, cols=5, **ODD | SMALL),
    Arch(rows=6, cols=4, lanes=2, winograd=True, memory="axi", **ODD),
]
CORES = [
    *ODD_CORES,
    Arch(rows=2, cols=7, **ODD),
    *(PRESETS[name] for name in ("ulx3s-85f", "ulx3s-12f", "icebreaker")),
]


class Added(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


def random_network(seed):
    """Return some layers of one or two axes, and an input that they take."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    count = int(rng.integers(1, 3))
    conv, maximum, mean = (
        getattr(nn, f"{kind}{count}d") for kind in ("Conv", "MaxPool", "AvgPool")
    )

    def sizes(low, high):
        return tuple(rng.integers(low, high + 1, count).tolist())

    def layer(channels):
        kernel, stride = sizes(1, 4), sizes(1, 3)
        half = tuple(int(rng.integers(k // 2 + 1)) for k in kernel)
        groups = int(rng.choice([n for n in range(1, channels + 1) if channels % n == 0]))
        match int(rng.integers(7)):
            case 0 | 1:
                return maximum(kernel, stride, half, ceil_mode=bool(rng.integers(2)))
            case 2:
                return mean(kernel, stride, half)
            case 3:
                return Added(conv(channels, channels, 3, padding=1, groups=groups))
        outputs = groups * int(rng.integers(1, 1 + 16 // groups)) if groups <= 16 else groups
        made = conv(channels, outputs, kernel, stride, sizes(0, 3), sizes(1, 2), groups)
        return nn.Sequential(made, *[nn.ReLU()] * int(rng.integers(2)))

    x = torch.randn(6, int(rng.choice([1, 3, 4, 6, 12, 20])), *sizes(5, 40 // count))
    model, y = nn.Sequential(), x
    while len(model) < 3:
        candidate = layer(y.shape[1])
        try:
            y = candidate(y)
        except RuntimeError:  # The window is larger than what is left of the input.
            continue
        model.append(candidate)
    return model.eval(), x


def assert_exact(bundle, x, target, core):
    expected, saturations = evaluate(bundle.graph, {"input": x.numpy()})
    with matloom.connect(target, core) as device:
        net = device.load(bundle)
        np.testing.assert_array_equal(*net.unchecked({"input": x.numpy()}), expected)
    assert net.stats.saturations == saturations
    return net


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= QUICK_SEEDS)) for n in range(60)]
)
def test_random_networks_equal_the_graph(seed):
    model, x = random_network(seed)
    bundle = matloom.export_model(model, x)
    assert decibels(evaluate(bundle.graph, {"input": x.numpy()})[0], model(x).detach()) > 33
    loud = 4 * x[:2]  # Some results saturate, and each must be counted once.
    # The schedule's tests build that core too, which saves the quick tests a minute.
    on_rtl = ODD_CORES if seed >= QUICK_SEEDS else [test_schedule.ODD]
    for target, core in [*product(["emu"], CORES), *product(["verilator"], on_rtl)]:
        if core.vector or seed not in FREE_ROWS:
            assert_exact(bundle, loud, target, core)
            continue
        with pytest.raises(CapacityError, match="needs the vector unit"):
            assert_exact(bundle, loud, target, core)


def test_a_small_core_adds_a_signal_of_any_length_to_its_convolution():
    torch.manual_seed(0)
    model = nn.Sequential(Added(nn.Conv1d(4, 4, 3, padding=1))).eval()
    bundle = matloom.export_model(model, torch.randn(8, 4, 20))
    for length in (1, 7, 33):
        assert_exact(bundle, torch.randn(2, 4, length), "verilator", PRESETS["icebreaker"])


def test_a_small_core_takes_a_depthwise_layer_of_one_term():
    x = torch.randn(8, 4, 20, generator=torch.Generator().manual_seed(0))
    bundle = matloom.export_model(nn.Conv1d(4, 4, 1, groups=4), x, sum_bits=32)
    assert_exact(bundle, x, "emu", PRESETS["icebreaker"])


def lenet(last):
    features = [nn.Conv2d(1, 4, 5), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(4, 8, 5), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(128, 10), *last)


def mlp():
    return nn.Sequential(nn.Linear(24, 26), nn.ReLU(), nn.Linear(26, 10), nn.Softmax(1))


def residual():
    blocks = ResidualBlock(4, 4), nn.AvgPool2d(2), ResidualBlock(4, 8, 2)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


CLASSIFIERS = {
    "LeNet": (lambda: lenet([]), (1, 28, 28), []),
    "LeNet with log_softmax": (lambda: lenet([nn.LogSoftmax(1)]), (1, 28, 28), ["softmax"]),
    "MLP": (mlp, (24,), ["softmax"]),
    "residual": (residual, (4, 8, 8), []),
    "DS-CNN": (keyword_spotter, (1, 49, 10), []),
}


@pytest.mark.parametrize("target", ["emu", pytest.param("verilator", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_small_boards_run_ordinary_classifiers(name, target):
    make, shape, on_host = CLASSIFIERS[name]
    torch.manual_seed(0)
    x = torch.randn(17, *shape)
    model = settled(make(), x)
    bundle = matloom.export_model(model, x[1:])
    for board in ["icebreaker"] + ["tang-nano-9k"] * (name != "DS-CNN"):
        net = assert_exact(bundle, x[:1], target, board)
        print(name, board, net.stats.cycles, "cycles")
        assert net.stats.host_ops[:1] == on_host
    with matloom.connect("emu", "ulx3s-12f") as device:
        net = device.load(bundle)
        assert matloom.compare(model, net, x[:4]).passed
    assert net.stats.host_ops == []


def test_the_host_never_takes_over_a_layer():
    bundle = matloom.export_model(nn.Sequential(*mlp(), nn.Linear(10, 2)), torch.randn(8, 24))
    with matloom.connect("emu", "icebreaker") as device, pytest.raises(CapacityError, match="soft"):
        device.load(bundle)


def test_a_block_reads_its_input_once_and_stores_only_its_result():
    class ChannelsLast(Added):
        def forward(self, input):
            return super().forward(input.permute(0, 3, 1, 2))

    model = ChannelsLast(nn.Conv2d(16, 16, 3, padding=1, groups=16))
    x = torch.randn(1, 12, 12, 16)
    net = assert_exact(matloom.export_model(model, x), x, "emu", "ulx3s-85f")
    stores = [i for i in net.plan.instructions if isinstance(i, isa.Store)]
    assert sum(i.rows * i.cols for i in stores) == x.numel()
    # Once for the convolution, and once for the addition.
    inputs = [s.instruction for s in net.plan.programs[0].steps if s.buffer and s.buffer.readers]
    assert sum(i.rows * i.cols for i in inputs if isinstance(i, isa.Load)) == 2 * x.numel()
    assert net.stats.macs == 9 * x.numel()


#: What may come before a convolution. Each takes and gives images of four channels.
EARLIER = {
    "nearest": nn.Upsample(scale_factor=2),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "transposed": nn.ConvTranspose2d(4, 4, 2, 2),
    "shuffle": nn.Sequential(nn.Conv2d(4, 16, 1), nn.PixelShuffle(2)),
    "reflect": nn.ReflectionPad2d(1),
    "max pool": nn.MaxPool2d(2),
    "average pool": nn.AdaptiveAvgPool2d(4),
    "norm": nn.GroupNorm(2, 4),
    "softmax": nn.Softmax(1),
    "table": nn.GELU(),
    "gate": Function(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
    "maximum": Function(lambda x: torch.maximum(x, x.mT)),
    "product": Function(lambda x: x @ x),
    "attention": Function(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "flip": Function(lambda x: x.flip(3)),
    "roll": Function(lambda x: x.roll(1, 1)),
    "slice": Function(lambda x: x[:, :, 1:, ::2]),
    "concat": Function(lambda x: torch.cat([x, x.tanh()], 2)),
    "repeat": Function(lambda x: x.repeat(1, 1, 1, 2)),
    "reshape": Function(lambda x: x.flatten(2).unflatten(2, (4, -1))),
    "on the host": Function(lambda x: x.sort(3).values),
}


class AfterEach(nn.ModuleDict):
    def forward(self, input):
        return tuple(branch(input) for branch in self.values())


def test_a_convolution_after_each_kind_of_operator_is_read_where_it_lies():
    torch.manual_seed(0)
    branches = {
        name: nn.Sequential(earlier, nn.Conv2d(4, 4, 3, padding=1))
        for name, earlier in EARLIER.items()
    }
    x = torch.randn(16, 4, 6, 6)
    bundle = matloom.export_model(AfterEach(branches).eval(), x, host_fallback=True)
    with matloom.connect("emu") as device:
        net = device.load(bundle)
        np.testing.assert_equal(
            net(x[:2].numpy()), evaluate(bundle.graph, {"input": x[:2].numpy()})[0]
        )
    operations = {step.operation for program in net.plan.programs for step in program.steps}
    for name in EARLIER:
        own = [each for each in operations if each.node.module == f"{name}.1"]
        assert own and all(each.slide for each in own), name


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, 2, 1),
        nn.MaxPool2d((3, 2), (1, 3), ceil_mode=True),
        nn.Sequential(nn.MaxPool2d((2, 3), (3, 2)), nn.Tanh()),
    ],
)
def test_a_pool_takes_its_lines_as_they_are_made(pool):
    torch.manual_seed(0)
    x = torch.randn(2, 2, 21, 19)
    bundle = matloom.export_model(nn.Sequential(nn.Conv2d(2, 20, 3), pool).eval(), x)
    net = assert_exact(bundle, 4 * x, "emu", Arch(scratchpad_bytes=8192))
    stores = [i for i in net.plan.instructions if isinstance(i, isa.Store)]
    assert sum(i.rows * i.cols for i in stores) == pool(torch.zeros(2, 20, 19, 17)).numel()
