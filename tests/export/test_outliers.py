"""A large layer's one row with a huge weight keeps the precision of the others."""

import pytest
import torch
from torch import nn

import matloom
from tests.export.checks import decibels, leaves, run

INPUTS, OUTPUTS, ROW = 4096, 512, 37


def layer_and_inputs(huge):
    torch.manual_seed(0)
    layer, x = nn.Linear(INPUTS, OUTPUTS), torch.randn(18, INPUTS) + 0.5
    layer.weight.data[ROW, 5] *= huge
    x[:, 5] /= huge
    # A curve in front of the layer leaves its columns one scale.
    return nn.Sequential(nn.Tanh(), layer), x[2:], x[:2]


@pytest.mark.parametrize(("huge", "products"), [(1, 1), (300, 2)])
def test_the_row_is_as_accurate_as_any(huge, products):
    model, calibration, x = layer_and_inputs(huge)
    bundle = matloom.export_model(model, calibration)
    weights = [node.args["weight"] for node in bundle.graph.nodes if node.op == "linear"]
    assert [weight.dtype.itemsize for weight in weights] == [1] * products
    found, _ = run(bundle, x)
    assert decibels(*leaves(found), *leaves(model(x))) > 40
