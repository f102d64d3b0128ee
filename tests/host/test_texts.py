"""Texts of mixed lengths run in a few shapes, and give the bits of the call as it was made."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from matloom.host import batch_runner
from matloom.host.texts import texts_of
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.graph import named_outputs

WIDTH, WORDS, POSITIONS = 16, 50, 70


class Encoder(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
        self.pool = pool

    def forward(self, ids, mask):
        x = self.words(ids) + self.places.weight[: ids.size(1)]
        return self.pool(self.layer(x, src_key_padding_mask=mask == 0), ids, mask)


def masked_mean(x, ids, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def texts(lengths, padded=None):
    mask = torch.arange(padded or max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(WORDS, mask.shape), mask.long()


def exported(pool):
    torch.manual_seed(0)
    return matloom.export_model(Encoder(pool), [texts([9, 20, 14, 3]), texts([40, 33])])


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "pooled.loom"
    exported(masked_mean).save(path)
    return matloom.load(path)


def check(net, ids, mask):
    expected, _ = evaluate(net.bundle.graph, {"ids": ids.numpy(), "mask": mask.numpy()})
    pairs = zip(named_outputs(net(ids, mask)), named_outputs(expected), strict=True)
    for (_, found), (_, wanted) in pairs:
        np.testing.assert_array_equal(found, wanted)


@pytest.fixture
def plans(monkeypatch):
    """Has an entry for each program that the driver makes."""
    made = []
    for name in ("fit", "build"):
        planner = getattr(batch_runner, name)
        monkeypatch.setattr(batch_runner, name, lambda *a, f=planner: made.append(a) or f(*a))
    return made


def test_short_texts_do_not_pay_for_the_longest(pooled):
    batch = texts([7] * 30 + [POSITIONS] + [12] * 21)
    with matloom.connect("emu") as device:
        net = device.load(pooled)
        check(net, *batch)
        padded = device.load(replace(pooled, graph=replace(pooled.graph, masking=None)))
        padded(*batch)
    assert net.stats.macs < padded.stats.macs / 3


def test_many_texts_fill_their_batches_with_little_padding(pooled):
    lengths = np.random.default_rng(0).integers(8, 50, 200).tolist()
    ids, mask = texts(lengths)
    groups = list(texts_of(pooled.graph, {"ids": ids.numpy(), "mask": mask.numpy()}).groups(256))
    sizes = [group.inputs["ids"].size for group in groups]
    assert max(sizes) <= 256 and sum(sizes) < 1.1 * sum(lengths)
    assert sum(group.inputs["mask"][: len(group.samples)].sum() for group in groups) == sum(lengths)


@pytest.mark.parametrize(
    ("half_time", "shapes"), [(0.47, {(4, 32), (7, 36)}), (0.6, {(8, 32), (7, 36)})]
)
def test_half_batches_are_used_where_they_take_less_time_for_a_text(pooled, half_time, shapes):
    ids, mask = texts([36] * 28 + [32] * 40)
    found = texts_of(pooled.graph, {"ids": ids.numpy(), "mask": mask.numpy()})
    groups = found.groups(256, half_time=lambda: half_time)
    assert {group.inputs["ids"].shape for group in groups} == shapes


def test_texts_one_at_a_time_are_planned_and_sent_for_few_lengths(pooled, plans):
    with matloom.connect("emu") as device:
        net = device.load(pooled)
        plans.clear()
        for length in range(2, POSITIONS + 1):
            check(net, *texts([length]))
        assert len(plans) == len([2, 8, 16, 24, 32, 48, 64, POSITIONS])
        for length in (30, 5, 60, 11):
            check(net, *texts([length]))
            assert net.stats.link_bytes < net.plan.link_bytes + net.plan.program_bytes / 2
    assert len(plans) == 8


def test_one_length_without_padding_is_kept(pooled):
    with matloom.connect("emu") as device:
        net = device.load(pooled)
        net(*texts([35]))
        exact = net.stats.macs
        net(*texts([36]))
        assert net.stats.macs > 1.3 * exact
        net(*texts([35]))
        assert net.stats.macs == exact


@pytest.mark.parametrize("row", [[0, 0, 1, 1], [1, 0, 1, 0], [1, 2, 1, 0]])
def test_any_other_mask_runs_as_it_came(pooled, row):
    ids, mask = texts([4, 2, 3])
    mask[1] = torch.tensor(row)
    with matloom.connect("emu") as device:
        check(device.load(pooled), ids, mask)


def test_an_output_for_each_token_keeps_its_values_at_the_padding():
    bundle = exported(lambda x, ids, mask: (x, x[:, 0]))
    assert bundle.graph.masking.output_axes == (1, None)
    with matloom.connect("verilator", "ulx3s-85f") as device:
        net = device.load(bundle)
        for lengths in ([5, 3], [2, 11, 6], [13], [9, 10, 1]):
            check(net, *texts(lengths))


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, ids, mask: x.mean(1),
        lambda x, ids, mask: x[:, -1],
        lambda x, ids, mask: masked_mean(x, ids, mask) * (1 + x.size(1) // 50),
        lambda x, ids, mask: masked_mean(x, ids, mask) * (ids.amax(1, keepdim=True) >= 0),
    ],
    ids=["plain mean", "last position", "only when long", "largest id"],
)
def test_a_model_that_can_see_its_padding_is_not_regrouped(pool):
    assert exported(pool).graph.masking is None
