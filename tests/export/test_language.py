"""What a language model gets at 4 bits: a whitened head, and 8 bits where predictions need them."""

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from matloom.export.quantize import basis, rounding, sensitivity
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.packed import PackedWeights

TOKENS, WIDTH = 1024, 32


class Predictor(nn.Module):
    """Its table lies near a few directions. Of two like branches, one hardly reaches the head."""

    def __init__(self, is_tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS, bias=False)
        mixing = torch.randn(WIDTH, WIDTH) / torch.arange(1, WIDTH + 1)[:, None]
        self.embed.weight.data = self.embed.weight.data @ mixing / 4
        self.head.weight = self.embed.weight if is_tied else nn.Parameter(self.embed.weight.flip(0))
        self.faint, self.loud = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, ids):
        x = self.embed(ids) * 3
        branches = self.faint(x).tanh() / 30 + self.loud(x).tanh()
        return self.head(x / 4 + branches[..., :WIDTH] + branches[..., WIDTH:])


def texts(seed):
    return torch.randint(TOKENS, (8, 64), generator=torch.Generator().manual_seed(seed))


def exported(model, **options):
    return matloom.export_model(model, texts(0), **{"weight_bits": 4, **options})


def kinds(bundle):
    layers = (node for node in bundle.graph.nodes if node.op == "linear")
    return {node.module: str(node.args["weight"].dtype) for node in layers}


def divergence(model, bundle):
    ids = texts(1)
    theirs = model(ids).detach().log_softmax(-1)
    ours = torch.tensor(evaluate(bundle.graph, {"ids": ids.numpy()})[0]).log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_whitened_head_predicts_better(is_tied, monkeypatch):
    model = Predictor(is_tied)
    options = {"wide_weights": ["faint", "loud", *([] if is_tied else ["embed"])]}
    whitened = exported(model, **options)
    assert kinds(whitened)["head.basis"] == "int8"
    assert kinds(whitened).get("embed.basis") == ("int8" if is_tied else None)
    monkeypatch.setattr(basis, "_LEAST_ROWS_OF_A_COLUMN", TOKENS)
    assert divergence(model, whitened) < divergence(model, exported(model, **options)) / 2


def test_a_whitened_table_is_stored_once_and_runs_on_the_core():
    bundle, ids = exported(Predictor()), texts(1)[:2, :5].numpy()
    nodes = bundle.graph.nodes
    head = next(x.args["weight"] for x in nodes if x.op == "linear" and x.module == "head")
    assert isinstance(head, PackedWeights)
    assert any(node.args.get("codes") is head.pairs for node in nodes)
    with matloom.connect("emu", "ecpix5-85f") as device:
        found = device.load(bundle)(ids)
    np.testing.assert_array_equal(found, evaluate(bundle.graph, {"ids": ids})[0])


@pytest.mark.parametrize("options", [{"weight_bits": 8}, {"wide_weights": "head"}])
def test_a_wider_head_keeps_its_basis(options):
    assert set(kinds(exported(Predictor(), **options))) == {"faint", "loud", "head"}


def test_the_layer_that_matters_keeps_8_bits_and_its_divergence_is_foreseen(monkeypatch):
    model = Predictor()
    found = kinds(exported(model))
    assert (found["faint"], found["loud"]) == ("4-bit", "int8")

    errors = []
    monkeypatch.setattr(
        rounding.Rounding,
        "_widen_the_worst",
        lambda self: errors.extend(each.error for each in self._rounded.values()),
    )
    bundle = exported(model, wide_weights="head")
    assert sum(errors) == pytest.approx(divergence(model, bundle), rel=0.35)


def test_a_batch_too_large_to_take_gradients_of_is_rounded_without(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MOST_VALUES", 1000)
    assert set(kinds(exported(Predictor()))) == {"faint", "loud", "head"}
