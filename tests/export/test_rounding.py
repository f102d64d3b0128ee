"""Compensated rounding, and 4-bit weights."""

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from matloom.export.quantize.compensation import Compensation
from matloom.export.quantize.grids import PACKED_TOP, EvenGrid, PackedGrid
from matloom.export.quantize.rounding import _round_in_stages
from matloom.spec.core.arch import Arch
from matloom.spec.model import packed
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.packed import PackedWeights
from matloom.spec.model.validate import GraphError, validate
from tests.host.graphs import Builder, assert_runs_exactly, packed_weights

NOISE = 0.01


def decibels(wanted, found):
    return 10 * np.log10(np.square(wanted).sum() / np.square(wanted - found).sum())


def correlated(rng, rows):
    mixing = np.random.default_rng(1).normal(size=(96, 96)) / np.arange(1, 97)[:, None]
    return (rng.normal(size=(rows, 96)) @ mixing).astype(np.float32)


def in_steps(rng, top):
    weights = rng.normal(size=(40, 96)).astype(np.float32)
    return weights / np.abs(weights).max(axis=1, keepdims=True) * top


def test_a_code_is_a_level_times_its_spans_factor():
    codes, factors = np.array([[0, 15, *[8] * 30, 1]]), np.array([[-32, 3]])
    weights = PackedWeights.from_codes(codes, factors)
    assert weights.pairs.view(np.uint8)[0, [0, -1]].tolist() == [0xF0, 0x01]
    assert np.asarray(weights)[0, [0, 1, 2, 32]].tolist() == [4064, -3360, 0, -294]


@pytest.mark.parametrize("bits", [4, 8])
def test_compensation_gains_on_unseen_inputs_of_the_same_kind(bits):
    rng = np.random.default_rng(0)
    weights = in_steps(rng, 127 if bits == 8 else PACKED_TOP)
    weights[:, ::7] = 0
    grid = EvenGrid(8) if bits == 8 else PackedGrid(weights)
    rounded, x = (
        Compensation(correlated(rng, 2000), NOISE).round(weights, grid),
        correlated(rng, 200).T,
    )
    assert decibels(weights @ x, rounded @ x) > decibels(weights @ x, grid.nearest(weights) @ x) + 4
    assert not rounded[:, ::7].any()
    np.testing.assert_array_equal(np.asarray(grid.stored(rounded)), rounded)


@pytest.mark.parametrize("rows", [40, 2000])
def test_independent_inputs_and_whole_weights_are_rounded_as_they_are(rows):
    rng, grid = np.random.default_rng(0), EvenGrid(8)
    weights, white = in_steps(rng, 127), rng.normal(size=(rows, 96)).astype(np.float32)
    whole, rounded = np.rint(weights), Compensation(white, NOISE).round(weights, grid)
    assert decibels(weights, rounded) > decibels(weights, whole) - 0.01
    compensation = Compensation(correlated(rng, rows), NOISE)
    np.testing.assert_array_equal(compensation.round(whole, grid), whole)


def test_terms_that_wake_in_other_samples_are_not_given_the_errors():
    def samples(rng, count):
        """Each sample excites its own tenth of the terms, alike at all its 40 positions."""
        excited = rng.random((count, 1, 96)) < 0.1
        rows = np.where(excited, 1, 0.01) * (rng.normal(size=(count, 40, 1)) + 0.3)
        return (rows * rng.normal(1, 0.2, rows.shape)).reshape(-1, 96).astype(np.float32)

    rng, grid = np.random.default_rng(0), EvenGrid(8)
    weights, x = in_steps(rng, 127), samples(rng, 100).T
    rounded = Compensation(samples(rng, 6), NOISE).round(weights, grid)
    plain = decibels(weights @ x, grid.nearest(weights) @ x)
    assert decibels(weights @ x, rounded @ x) > plain - 1


class Tied(nn.Module):
    """No width here is a whole number of spans, or of bytes."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(120, 71), nn.Linear(71, 120, bias=False)
        self.narrow = nn.Sequential(nn.Linear(71, 4), nn.Linear(4, 71))
        self.wide, self.head.weight = nn.Linear(71, 71), self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.narrow(x) + self.wide(x))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Tied(), tmp_path_factory.mktemp("packed") / "tied.loom"
    ids = torch.randint(120, (8, 30))
    matloom.export_model(model, ids, weight_bits=4, wide_weights="wide").save(path)
    return model, matloom.load(path)


def test_small_layers_and_those_named_stay_wider(tied):
    layers = [node for node in tied[1].graph.nodes if node.op == "linear"]
    kinds = {node.module: str(node.args["weight"].dtype) for node in layers}
    assert kinds == {"narrow.0": "int8", "narrow.1": "int8", "wide": "int16", "head": "4-bit"}


@pytest.mark.parametrize(
    ("target", "arch"),
    [
        ("verilator", "ulx3s-85f"),
        ("emu", "ecpix5-85f"),
        ("emu", "ulx3s-12f"),
        ("emu", Arch(rows=2, cols=3)),
        ("emu", Arch(rows=32, cols=5, memory="axi")),
        ("emu", Arch(rows=6, cols=4)),
    ],
    ids=str,
)
def test_every_core_gives_the_graphs_bits(tied, target, arch):
    (model, bundle), ids = tied, np.arange(120).reshape(4, 30)[:, ::7]
    with matloom.connect(target, arch) as device:
        found = device.load(bundle)(ids)
    np.testing.assert_array_equal(found, evaluate(bundle.graph, {"ids": ids})[0])
    assert decibels(model(torch.tensor(ids)).detach().numpy(), found) > 17


def test_a_sum_too_long_for_the_scratchpad_is_cut_between_spans():
    b = Builder(0)
    weight = packed_weights(b.rng, 5, 1000)
    bundle, inputs = b.finish(b.linear(b.input(3, 1000), 5, weight=weight))
    with matloom.connect("emu", Arch(rows=4, cols=2, scratchpad_bytes=1024)) as device:
        net = assert_runs_exactly(device, bundle, inputs)
    assert any(getattr(i, "hold", False) for i in net.plan.instructions)


def test_what_cannot_hold_4_bit_weights_says_so(tied):
    with pytest.raises(matloom.MatloomError, match="4 or 8"):
        matloom.export_model(tied[0], torch.zeros(1, 3, dtype=int), weight_bits=16)
    b = Builder(0)
    bundle, _ = b.finish(b.linear(b.input(3, 40), 5, weight=packed_weights(b.rng, 5, 40)))
    with matloom.connect("emu", "icebreaker") as device:
        with pytest.raises(matloom.CapacityError, match="4-bit weights"):
            device.load(bundle)


@pytest.mark.parametrize(
    "change",
    [{"depth": 70}, {"depth": 40.0}, {"factors": np.full((5, 2), packed.FACTOR_MAX + 1, np.int8)}],
)
def test_packed_weights_that_do_not_add_up_are_refused(change):
    b = Builder(0)
    weight = packed_weights(b.rng, 5, 40)
    graph = b.finish(b.linear(b.input(3, 40), 5, weight=weight))[0].graph
    validate(graph)
    vars(weight).update(change)
    with pytest.raises(GraphError, match="4-bit codes"):
        validate(graph)


def test_a_loud_channel_before_a_tied_head_leaves_the_embedding_accurate():
    class Loud(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(200, 48), nn.Linear(48, 200, bias=False)
            self.mix, self.head.weight = nn.Linear(48, 48), self.embed.weight
            self.mix.weight.data[:] = self.mix.weight.data[:1] + self.mix.weight.data / 3
            self.mix.weight.data[0] *= 300

        def forward(self, ids):
            x = self.embed(ids)
            return x, self.head(self.mix(x))

    torch.manual_seed(0)
    model, ids = Loud(), torch.arange(200).view(4, 50)
    (rows, _), _ = evaluate(matloom.export_model(model, ids).graph, {"ids": ids.numpy()})
    assert decibels(model.embed(ids).detach().numpy(), rows) > 40


def test_rows_make_up_for_each_other_where_their_gradients_are_correlated():
    rng = np.random.default_rng(0)
    weights, steps = in_steps(rng, PACKED_TOP).T.copy(), rng.uniform(1, 2, 96)
    weights[:, 3] = 0
    gradients, unseen = correlated(rng, 2000), correlated(rng, 200)
    gradients[:, 5] = 0  # A row that never matters is rounded all the same.
    stages = list(Compensation(gradients, NOISE).stages())
    rounded, codes = _round_in_stages(weights, steps, stages, None)
    np.testing.assert_array_equal(np.asarray(codes), rounded)
    assert not rounded[:, 3].any()
    assert decibels(weights[5], rounded[5]) > 18
    wanted, staged, plain = (
        unseen * steps @ x for x in (weights, rounded, PackedGrid(weights).nearest(weights))
    )
    assert decibels(wanted, staged) > decibels(wanted, plain) + 3
