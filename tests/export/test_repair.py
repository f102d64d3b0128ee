"""Export finds the operator that loses most, gives it the cheapest remedy, and says so."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from matloom import MatloomError
from matloom.export import exporter
from tests.export.checks import decibels, leaves, run
from tests.export.signals import cancelling, loud_channel


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def weight_types(bundle):
    return [node.args["weight"].dtype for node in bundle.graph.nodes if node.op == "linear"]


def test_a_model_that_is_good_enough_gets_nothing():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    bundle = matloom.export_model(model, torch.randn(64, 16))
    assert not bundle.repairs and weight_types(bundle) == [np.int8, np.int8]
    assert bundle.graph.sum_bits == 32


def test_only_the_layer_that_loses_gets_16_bits_and_the_bundle_says_so(tmp_path):
    model, (calibration, x) = cancelling(), torch.randn(2, 100, 8)
    matloom.export_model(model, calibration).save(tmp_path / "model.loom")
    bundle = matloom.load(tmp_path / "model.loom")
    assert weight_types(bundle) == [np.int8, np.int16]
    assert decibels(*leaves(run(bundle, x)[0]), *leaves(model(x))) > 38
    summary, *lines = bundle.repairs.splitlines()
    assert re.search(r"from [\d.]+ to [\d.]+ dB.* [\d,]+ cycles on ecpix5-85f, \+\d+%", summary)
    assert lines == ["- the linear layer in '2': 16-bit weights"]
    assert summary in str(bundle)


def test_a_tolerance_takes_the_place_of_the_target():
    model, x = loud_channel(nn.GELU(), 100.0), torch.randn(256, 16)
    assert not matloom.export_model(model, x, tolerance=10).repairs
    assert weight_types(matloom.export_model(nn.Linear(16, 4), x, tolerance=60)) == [np.int16]


def test_a_small_core_gets_no_remedy_that_it_cannot_run():
    with pytest.raises(MatloomError, match=r"linear layer in '2'.*sum_bits=32"):
        matloom.export_model(cancelling(), torch.randn(100, 8), sum_bits=32)


@pytest.mark.parametrize("rows", [[37], [5, 37, 90]])
def test_rows_with_a_huge_weight_get_second_rows_and_not_16_bits(rows):
    layer, x = nn.Linear(1024, 256), torch.randn(40, 1024)
    # A curve in front of the layer leaves its columns one scale, and these two terms cancel.
    x[:, 1] = x[:, 0]
    layer.weight.data[rows, :2] = torch.tensor([20.0, -20.0])
    model = nn.Sequential(nn.Tanh(), layer)
    bundle = matloom.export_model(model, x[4:])
    assert set(weight_types(bundle)) == {np.dtype(np.int8)} and "second rows" in bundle.repairs
    assert decibels(*leaves(run(bundle, x[:4])[0]), *leaves(model(x[:4]))) > 40


@pytest.mark.parametrize(
    "curve, loudness", [(nn.GELU(), 30.0), (nn.GELU(), 70.0), (nn.Tanh(), 60.0)]
)
def test_a_model_that_meets_its_tolerance_stays_on_a_small_core(curve, loudness):
    torch.manual_seed(0)
    model, x = loud_channel(curve, loudness), torch.randn(256, 16)
    with matloom.connect("emu", arch="icebreaker") as device:
        found = device.load(matloom.export_model(model, x))(x[:16])
    assert decibels(*leaves(found), *leaves(model(x[:16]))) > 28
    assert "16-bit weights" in matloom.export_model(model, x, sum_bits=48).repairs


def test_samples_that_were_held_back_call_for_repairs_that_the_calibration_does_not():
    layer, (calibration, held_back, x) = nn.Linear(16, 8, bias=False), torch.randn(3, 64, 16)
    # All weights share a large part, which cancels on the other samples and leaves a small result.
    layer.weight.data += 4
    held_back, x = (each - each.mean(1, keepdim=True) for each in (held_back, x))
    assert not exporter.export_model(layer, [calibration], sum_bits=48).repairs
    bundle = exporter.export_model(layer, [calibration, held_back], sum_bits=48, held_back=1)
    assert "16-bit weights" in bundle.repairs
    assert decibels(*leaves(run(bundle, x)[0]), *leaves(layer(x))) > 35


def test_a_pooled_feature_that_the_calibration_left_quiet_may_wake():
    features, head = nn.Conv1d(256, 256, 1, bias=False), nn.Linear(256, 64)
    features.weight.data = torch.eye(256)[..., None]
    model = nn.Sequential(features, nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), head)
    calibration, x = torch.randn(2, 8, 256, 49) * 0.4 - 1
    calibration[:, :4] += 2 + torch.rand(8, 4, 1)
    x[:, 4:8] += 2 + torch.rand(8, 4, 1)
    found, saturations = run(matloom.export_model(model, calibration), x[:2])
    assert decibels(*leaves(found), *leaves(model(x[:2]))) > 35 and not saturations


def test_a_repair_halves_the_step_in_front_of_a_sigmoid_that_gives_an_output():
    model = nn.Sequential(loud_channel(nn.GELU(), 1000.0), nn.LayerNorm(8), nn.Linear(8, 4))
    model[2].weight.data *= 30
    bundle = matloom.export_model(model.append(nn.Sigmoid()), torch.randn(256, 16), sum_bits=48)
    [line] = [line for line in bundle.repairs.splitlines() if "linear layer in '2'" in line]
    assert "half the usual headroom" in line


def test_channels_that_span_16_bits_get_a_tight_range_only_from_many_rows():
    layers = nn.Linear(16, 32, bias=False), nn.GELU(), nn.Linear(32, 32, bias=False)
    model = nn.Sequential(*layers, nn.LayerNorm(32, eps=1e-12))
    model[0].weight.data[3] *= 100
    model[2].weight.data[:, 3] /= 100
    # Every second row is faint, and the norm makes it as loud as the others.
    calibration, x = torch.randn(2, 4096, 16) * torch.tensor([1, 0.025]).repeat(2048)[:, None]
    few, many = (matloom.export_model(model, calibration[:n], sum_bits=48) for n in (4000, 4096))
    assert "twice its own peak" in many.repairs and "twice its own peak" not in few.repairs
    with matloom.connect("emu") as core:
        usual, tight = (decibels(*leaves([core.load(each)(x), model(x)])) for each in (few, many))
    assert tight > usual + 3
