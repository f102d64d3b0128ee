"""Attention on the core: its late division, its causal mask and its values' transposition."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matloom
from matloom.host.schedule import plan
from matloom.host.schedule.recipes import TRANSPOSE
from matloom.spec.core import isa
from matloom.spec.core.arch import PRESETS, Arch, vary
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.expansion import expanded
from matloom.support.errors import MatloomError
from tests.export.checks import decibels
from tests.host.graphs import Builder, assert_runs_exactly
from tests.host.test_schedule import ODD, WIDE, run

SHORT = Arch(rows=4, cols=8, block_rows=12, scratchpad_bytes=16384, memory="axi")


def quiet_scores(b, q, k):
    """Return scores that never saturate: a core does not count those that it leaves out."""
    shift = np.array([15 + b.shape(q)[-1].bit_length()])
    return b.node("matmul", a=q, b=k, multiplier=np.array([1]), shift=shift)


def random_attention(seed):
    b = Builder(seed)
    texts, heads, size, length = b.size(2), b.size(3), b.size(12), b.size(b.pick(9, 60))
    x = b.input(texts, length, 5)

    def split(order):
        y = b.node("reshape", x=b.linear(x, heads * size), shape=[texts, length, heads, size])
        return b.node("permute", x=y, axes=order)

    scores = quiet_scores(b, split([0, 2, 1, 3]), split([0, 2, 3, 1]))
    if b.pick(True, False):
        scores = b.binary(scores, b.input(heads, length, length), "maximum")
    triangle = np.tril(np.ones((length + 2, length + 2), np.int16))
    corner = b.node("constant", codes=triangle)
    for axis in (0, 1):
        corner = b.node("slice", x=corner, axis=axis, start=b.pick(0, 0, 1), stop=None)
        corner = b.node("slice", x=corner, axis=axis, start=0, stop=length)
    keep = b.pick(None, b.mask(texts, 1, length, length, causal=b.pick(True, True, False)), corner)
    late, values = b.pick(True, True, False), split([0, 2, 1, 3])
    weights = b.softmax(scores, keep, divides=not late)
    y = b.average(weights, values) if late else b.matmul(weights, values)
    return b.finish(b.pick(y, b.table(y)), b.pick(y, y, y, scores, weights))


@pytest.mark.parametrize("seed", range(12))
def test_random_attentions_equal_the_graph(seed):
    network = random_attention(seed)
    for arch in (Arch(), ODD, WIDE, SHORT):
        run(arch, *network)


@pytest.mark.parametrize("arch", [Arch(), ODD], ids=["ulx3s-85f", "3x5"])
def test_random_attentions_equal_the_graph_on_the_rtl(arch):
    with matloom.connect("verilator", arch) as device:
        for seed in range(12, 16):
            assert_runs_exactly(device, *random_attention(seed))


@pytest.mark.parametrize("target", ["emu", "verilator"])
@pytest.mark.parametrize("length", [20, 2500])
def test_an_average_that_is_apart_from_its_softmax_adds_its_rows_up_again(target, length):
    b = Builder(0)
    weights = b.softmax(b.input(2, 3, length), divides=False)
    weights = b.node("permute", x=weights, axes=[1, 0, 2])
    run(ODD, *b.finish(b.average(weights, b.input(3, length, 7))), target)


def random_transformer(seed):
    """Return an encoder, and a core whose scratchpad holds only a few of its matrices."""
    b = Builder(seed)
    heads, size, length = b.pick(2, 4), b.pick(8, 12, 16), 8 + b.size(40)
    width, pre_norm = heads * size, b.pick(True, False)
    x = b.linear(b.input(b.pick(1, 1, 3), length, 3), width)
    branches = (
        lambda h: b.attention(h, heads, size, late=b.pick(True, False)),
        lambda h: b.table(b.linear(h, 4 * width)),
    )
    for branch in 2 * branches:
        x = b.binary(x, b.linear(branch(b.normalize(x) if pre_norm else x), width))
        x = x if pre_norm else b.normalize(b.binary(x, b.linear(x, 1), "add"))
    mean = b.matmul(b.input(b.shape(x)[0], 1, length), x)
    arch = Arch(
        rows=b.pick(2, 4, 8),
        cols=4,
        lanes=b.pick(1, 2, 4, 4),
        block_rows=b.pick(16, 64),
        scratchpad_bytes=32 * (length * width * (8 + b.size(40)) // 128),
        memory=b.pick("sdram", "axi", "ddr3"),
    )
    return arch, *b.finish(b.pick(mean, b.linear(x, 40)))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 4)) for n in range(60)]
)
def test_random_transformers_equal_the_graph(seed):
    run(*random_transformer(seed))


@pytest.mark.parametrize(
    ("texts", "length", "target"),
    [(1, 150, "emu"), (1, 203, "emu"), (2, 131, "emu"), (1, 150, "verilator")],
)
def test_long_keys_and_values_lie_in_panels(texts, length, target):
    b, arch = Builder(length), Arch(rows=4, cols=4, lanes=4, scratchpad_bytes=4096, memory="axi")
    network = b.finish(b.attention(b.input(texts, length, 5), heads=3, size=8, late=True))
    with matloom.connect(target, arch) as device:
        (program,) = assert_runs_exactly(device, *network).plan.programs
    widths = {buffer.panels.width for buffer in program.placement.addresses if buffer.panels}
    # A panel of the keys is a head. The values of several texts would not line up with theirs.
    assert widths == ({8, 16} if texts == 1 else {8})


def causal_attention(length, causal):
    b = Builder(0)
    q, k, v = b.input(2, length, 8), b.input(2, 8, length), b.input(2, length, 8)
    weights = b.softmax(quiet_scores(b, q, k), b.mask(length, length, causal=causal), divides=False)
    return b.finish(b.average(weights, v))


def products(instructions):
    return sum(i.rows * i.cols * i.depth for i in instructions if isinstance(i, isa.Matmul))


def test_a_causal_mask_saves_almost_half_of_the_products():
    causal, full = (
        products(run(SHORT, *causal_attention(96, c)).plan.instructions) for c in (1, 0)
    )
    assert full == 2 * 2 * 96 * 96 * 8
    assert causal <= 0.57 * full


@pytest.mark.parametrize("target", ["emu", pytest.param("verilator", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mask", [None, "causal", "any"])
def test_a_long_softmax_goes_strip_by_strip_between_its_products(target, mask):
    b, length = Builder(301), 301
    q, k, v = b.input(length, 12), b.input(length, 12), b.input(12, length)
    k, v = (b.node("permute", x=x, axes=[1, 0]) for x in (k, v))
    keep = mask and b.mask(length, length, causal=mask == "causal")
    weights = b.softmax(quiet_scores(b, q, k), keep, divides=False)
    program = run(SHORT, *b.finish(b.average(weights, v)), target).plan.instructions
    resumed = {i.mode for i in program if isinstance(i, isa.Vector) and i.resume}
    assert resumed == {isa.Mode.PEAK, isa.Mode.EXP}


def test_a_mask_that_is_causal_in_one_call_need_not_be_in_the_next():
    bundle, inputs = causal_attention(40, causal=True)
    mask = next(name for name, x in inputs.items() if x.dtype == bool)
    peeking = inputs[mask].copy()
    peeking[0, -1] = True
    with matloom.connect("emu", SHORT) as device:
        net = device.load(bundle)
        for each in (inputs, inputs | {mask: peeking}, inputs):
            np.testing.assert_array_equal(net(**each), evaluate(bundle.graph, each)[0])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 3 * 32)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def test_an_export_divides_after_the_values_and_is_no_less_accurate(monkeypatch, tmp_path):
    torch.manual_seed(0)
    model, x = Attention().eval(), torch.randn(9, 200, 16)
    matloom.export_model(model, x[1:]).save(tmp_path / "late.loom")
    late = matloom.load(tmp_path / "late.loom")
    monkeypatch.setattr("matloom.export.exporter.with_late_division", lambda graph: graph)
    early = matloom.export_model(model, x[1:])

    inputs, expected = {"x": x[:1].numpy()}, model(x[:1]).detach()
    late_db, early_db = (decibels(evaluate(b.graph, inputs)[0], expected) for b in (late, early))
    assert late_db >= early_db > 35
    program = plan(late.graph, PRESETS["ecpix5-85f"], inputs).instructions
    assert not any(isinstance(i, isa.Vector) and i.mode == isa.Mode.SCALE for i in program)
    assert products(program) < 200 * 16 * 96 + 0.9 * 2 * 2 * 200 * 200 * 16
    assert [node.op for node in late.graph.nodes].count("attention") == 1


def test_probabilities_that_a_model_returns_are_still_divided():
    class Returning(nn.Module):
        def forward(self, x):
            weights = (x @ x.mT).softmax(-1)
            return weights @ x, weights

    torch.manual_seed(0)
    graph = expanded(matloom.export_model(Returning(), torch.randn(8, 5, 4)).graph)
    assert not any(node.args.get("averages") for node in graph.nodes)


def test_a_bundle_that_averages_by_other_codes_is_refused(tmp_path):
    b = Builder(0)
    weights = b.softmax(b.input(2, 4))
    with pytest.raises(MatloomError, match="not a softmax's exponentials"):
        b.finish(b.average(weights, b.input(4, 3)))[0].save(tmp_path / "bad.loom")
        matloom.load(tmp_path / "bad.loom")


def test_long_values_are_stored_already_transposed():
    b = Builder(0)
    length, size = 300, 8
    net = run(WIDE, *b.finish(b.attention(b.input(1, length, 4), 1, size, late=True)))
    stored = [
        step for step in net.plan.programs[0].steps if isinstance(step.instruction, isa.Store)
    ]
    transposed = [step.instruction for step in stored if step.operation.recipe is TRANSPOSE]
    assert sum(i.rows * i.cols for i in transposed) == length * size
    assert all(i.col_stride == 1 for i in net.plan.instructions if isinstance(i, isa.Load))


def test_short_texts_move_several_heads_at_once():
    b, arch = Builder(0), vary(PRESETS["ecpix5-85f"], scratchpad_bytes=32768)
    net = run(arch, *b.finish(b.attention(b.input(6, 11, 5), heads=8, size=32, late=True)))
    stages = net.plan.programs[0].placement.stages
    assert [t.heads for s in stages for t in s.outline.tiles if t.heads > 1] == [4, 4, 4]


def test_queries_are_projected_under_the_softmax_of_the_head_before():
    b = Builder(0)
    x = b.linear(b.input(1, 128, 3), 128)
    net = run(PRESETS["ecpix5-85f"], *b.finish(b.attention(x, 4, 32, late=True)))
    layers = [step for step in net.plan.programs[0].steps if step.operation.by_head]
    assert sum(isinstance(step.instruction, isa.Matmul) for step in layers) >= 4
