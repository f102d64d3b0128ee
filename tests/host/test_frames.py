"""A norm magnifies a silent frame of a loud input, however the model cuts its frames."""

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from matloom.host.ranges.frames import Frame
from matloom.host.ranges.indicators import Indicators
from matloom.host.ranges.signals import flat_frames
from tests.export.checks import Function, decibels, device

#: As in raw PCM. Beside such values, a layer's usual bias and a norm's epsilon are tiny.
LOUD = 1000


def last():
    return Function(lambda x: x.movedim(1, -1))


def conv(*sizes, **options):
    return nn.Conv1d(*sizes, bias=False, **options)


def patches():
    return Function(lambda x: x.reshape(len(x), -1, 16)), nn.Linear(16, 16, bias=False)


#: The layers before a norm, a sample's shape, and its frame.
MODELS = {
    "short": (lambda: [conv(1, 16, 16, 16), last()], (1, 200), (1, 16)),
    "padded": (lambda: [conv(1, 16, 31, padding=15), last()], (1, 200), (1, 16)),
    "bands": (lambda: [conv(8, 16, 3), last()], (8, 100), (8, 3)),
    "narrow": (lambda: [conv(1, 16, 3), last()], (1, 200), (1, 8)),
    "deep": (lambda: [conv(1, 8, 10, 5), nn.GELU(), conv(8, 16, 3, 2), last()], (1, 200), (1, 20)),
    "patches": (patches, (256,), (16,)),
    "picture": (lambda: [nn.Conv2d(3, 16, 4, 4, bias=False), last()], (3, 8, 32), (3, 4, 4)),
}


def exported(layers, shape):
    model = nn.Sequential(*layers, nn.LayerNorm(16))
    return model, matloom.export_model(model, LOUD * torch.randn(8, *shape))


def frame_of(bundle, x):
    indicators = Indicators(bundle.graph)
    [(sent, spec)] = indicators.inputs.specs.items()
    return indicators.frame(sent, {spec.name: x.numpy()})


@pytest.mark.parametrize("name", MODELS)
def test_a_pause_is_refused(name):
    torch.manual_seed(0)
    layers, shape, frame = MODELS[name]
    (model, bundle), x = exported(layers(), shape), LOUD * torch.randn(3, *shape)
    assert frame_of(bundle, x) == Frame((1, *frame), keeps_zeros=True)
    x[1, ..., shape[-1] // 4 : shape[-1] // 2] /= 10_000
    x[2, ..., shape[-1] // 4 : shape[-1] // 2] = 0
    with pytest.raises(matloom.RangeError, match="digital silence") as refusal:
        device("emu").load(bundle)(x)
    assert refusal.value.samples == [1]
    assert decibels(refusal.value.outputs[2], model(x)[2].detach()) > 30


def test_rows_of_zeros_are_refused_if_the_norm_gets_only_a_tiny_bias():
    torch.manual_seed(0)
    (_, bundle), x = exported([nn.Linear(16, 16)], (10, 16)), LOUD * torch.randn(2, 10, 16)
    x[1, 5:] = 0
    with pytest.raises(matloom.RangeError) as refusal:
        device("emu").load(bundle)(x)
    assert refusal.value.samples == [1]


def test_a_frame_is_followed_through_a_norm_over_time():
    layers = conv(1, 8, 10, 5), nn.InstanceNorm1d(8), nn.GELU(), conv(8, 16, 3, 2), last()
    _, bundle = exported(layers, (1, 200))
    assert frame_of(bundle, torch.zeros(1, 1, 300)) == Frame((1, 1, 20), keeps_zeros=False)


def test_flat_frames_are_found_at_every_place():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 160, (2, 5, 30)).astype(np.int16)
    boxes = np.lib.stride_tricks.sliding_window_view(codes, (1, 2, 5))
    wanted = np.ptp(boxes, axis=(3, 4, 5)) < 128
    found = flat_frames(codes, codes, Frame((1, 2, 5), keeps_zeros=False))
    assert 0 < wanted.sum() == found.sum() < wanted.size
    np.testing.assert_array_equal(found[:, :4, :26], wanted)
