"""Functions of signals that one scale and one even table cannot hold, with no option."""

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from tests.export import signals
from tests.export.checks import TARGETS, Function, cases, device, leaves, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LOUDNESSES = torch.logspace(-2, np.log10(0.5), 16)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def worst_channel(model, calibration, x, axis=-1, **options):
    """Export, and return the accuracy of the graph, which the emulator and the RTL must equal."""
    bundle = matloom.export_model(model, calibration, **options)
    found, saturations = run(bundle, x)
    assert saturations == 0 and bundle.repairs
    return signals.worst_channel(*leaves(found), *leaves(model(x)), axis)


@cases(
    gelu=(nn.GELU(), 100.0),
    silu=(nn.SiLU(), 3000.0),
    softplus=(nn.Softplus(), 3000.0),
    elu=(nn.ELU(), 300.0),
    tanh=(nn.Tanh(), 3000.0),
)
def test_one_loud_channel_before_a_curve(case):
    assert worst_channel(signals.loud_channel(*case), *torch.randn(2, 256, 16)) > 32


def test_cells_that_count_up_leave_the_others_their_precision():
    model, (calibration, steps) = signals.Counters(gain=3), torch.randn(2, 100, 1, 8)
    bundle = matloom.export_model(model, list(calibration))
    wanted = torch.cat([model(x) for x in steps]).detach()
    assert model.c.max() > 290
    found = []
    for target in TARGETS:
        net = device(target).load(bundle)
        found.append(torch.cat([net(x) for x in steps]))
        assert net.stats.saturations == 0
    assert torch.equal(*found)
    assert signals.worst_channel(found[0][:, 2:], wanted[:, 2:]) > 35


def test_a_root_of_squares_of_a_faint_sound():
    calibration, x = signals.noise(LOUDNESSES, 512), signals.noise([0.03] * 8, 512)
    assert worst_channel(signals.Magnitude(64, 32), calibration, x, axis=1) > 33


def test_the_logarithm_of_a_mel_filter_bank():
    calibration, x = signals.noise(LOUDNESSES, 512), signals.noise(LOUDNESSES * 0.7, 512)
    assert worst_channel(signals.LogMel(64, 32, 8), calibration, x, axis=1) > 40


@cases(
    level=lambda x: (x.reshape(-1, 16, 2).pow(2).mean(1) + 1e-9).log(),
    gain_control=lambda x: x / (x.abs().mean(-1, keepdim=True) + 1e-4),
)
def test_measures_of_loudness(case):
    calibration, x = (signals.noise((LOUDNESSES**1.5).repeat(4), 32) for _ in range(2))
    assert worst_channel(Function(case), calibration, x) > 30


@cases(log=torch.log, reciprocal=torch.reciprocal, rsqrt=torch.rsqrt)
def test_a_function_of_a_value_that_spans_60_decibels(case):
    # One table holds this logarithm at 25 dB, so by default it would stay fit for a small core.
    options = {"sum_bits": 48} if case is torch.log else {}
    assert worst_channel(Function(case), *10 ** (3 * torch.rand(2, 256, 4) - 2), **options) > 32


def test_a_zoom_sets_off_no_range_check(monkeypatch):
    model, (calibration, x) = signals.loud_channel(nn.GELU(), 3000.0), torch.randn(2, 256, 16)
    net = device("emu").load(matloom.export_model(model, calibration))
    with monkeypatch.context() as patches:
        patches.delattr("matloom.spec.model.real.evaluate")  # with which a suspect is measured
        net(x)
    with pytest.raises(matloom.RangeError):
        net(100 * x)


def test_a_logarithm_of_less_than_a_step_is_still_refused():
    calibration, x = 10 ** (3 * torch.rand(2, 256, 4) - 2)
    net = device("emu").load(matloom.export_model(Function(torch.log), calibration, sum_bits=48))
    x[7, :2] = 1e-9
    with pytest.raises(matloom.RangeError) as caught:
        net(x)
    assert caught.value.samples == [7]


@pytest.mark.parametrize("loudness", [0, 0.001, 0.03])
def test_a_root_of_cubes_too_faint_for_any_gain_is_refused(loudness):
    def pooled(x):
        return nn.functional.normalize(x.clamp(min=1e-6).pow(3).mean(1).pow(1 / 3), dim=-1)

    bundle = matloom.export_model(Function(pooled), torch.randn(32, 6, 16).mul(0.5).exp())
    assert bundle.graph.exact_gains
    with pytest.raises(matloom.RangeError):
        device("emu").load(bundle)(torch.rand(1, 6, 16) * loudness)


def test_a_faint_term_that_a_norm_magnifies_is_right_or_refused():
    model = Function(lambda x, y: nn.functional.layer_norm(x + 1e-5 * y, (16,), eps=1e-20))
    x, y = torch.randn(2, 64, 16)
    net = device("emu").load(matloom.export_model(model, (x, y)))
    with pytest.raises(matloom.RangeError):
        net(x[:1] * 0, y[:1])


def test_a_keyword_spotter_computes_its_own_spectrogram():
    layers = nn.Conv1d(8, 16, 3), nn.BatchNorm1d(16, momentum=None), nn.ReLU()
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 6)
    model = nn.Sequential(signals.LogMel(64, 32, 8), *layers, *head)
    calibration, x = (signals.vowels(LOUDNESSES.sqrt() * 0.7, 512) for _ in range(2))
    model(calibration)
    assert worst_channel(model.eval(), calibration, x) > 28


@cases(
    reciprocal=(torch.reciprocal, 1),
    reshaped=(lambda x: x.reshape(-1, 2, 1).rsqrt().flatten(1), 2),
)
def test_a_function_that_shrinks_is_refused_where_its_input_was_clipped(case):
    function, width = case
    calibration = 10 ** (3 * torch.rand(256, width) - 2)
    net = device("emu").load(matloom.export_model(Function(function), calibration))
    with pytest.raises(matloom.RangeError) as caught:
        net(torch.tensor([[1.0], [1e4]]).expand(2, width))
    assert caught.value.samples == [1]


def test_a_logarithm_beside_a_pure_tone_is_right_or_refused():
    model = signals.LogMel(64, 32, 8)
    net = device("emu").load(matloom.export_model(model, signals.noise(LOUDNESSES, 512)))
    tones = 3 * LOUDNESSES[:, None] * torch.sin(0.8 * torch.arange(512))
    try:
        found, refused = net(tones), []
    except matloom.RangeError as error:
        found, refused = error.outputs, error.samples
    errors = (found - model(tones)).flatten(1).norm(dim=1) / model(tones).flatten(1).norm(dim=1)
    assert set(torch.nonzero(errors > 0.1).flatten().tolist()) <= set(refused)


@pytest.mark.parametrize("loudness", [300.0, 3000.0])
def test_the_rare_rows_in_which_a_loud_channel_bends_are_right(loudness):
    torch.manual_seed(1)
    model, x = signals.loud_channel(nn.Tanh(), loudness), torch.randn(6256, 16)
    with matloom.connect("emu") as emulator:
        found = emulator.load(matloom.export_model(model, x[:256]))(x[256:])
    wanted = model(x[256:]).detach()
    signal = (wanted - wanted.mean(0)).square().mean()
    assert (found - wanted).square().mean(1).max() < signal / 100
