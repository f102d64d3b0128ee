"""Fourier transforms are products, and a convolutional front end takes any length."""

import pytest
import torch
from torch import nn

import matloom
from tests.export import signals
from tests.export.checks import Function, cases, check, decibels, device, leaves, run

fft, real = torch.fft, torch.view_as_real
WINDOW = torch.hann_window(16)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def spectrogram(x):
    return torch.stft(x, 16, 4, window=WINDOW, return_complex=True)


def test_a_short_time_transform_takes_any_length():
    model = Function(lambda x: real(spectrogram(x)))
    check(model, torch.randn(8, 64), torch.randn(1, 37), db=60)


@pytest.mark.slow
@cases(
    real=lambda x: real(fft.rfft(x)),
    padded_along_another_axis=lambda x: real(fft.fft(x, 7, 1, norm="ortho")),
    magnitude=lambda x: fft.rfft(x * WINDOW).abs(),
    filter=lambda x: fft.irfft(fft.rfft(x) * torch.linspace(1, 0, 9)),
    correlation=lambda x: fft.irfft(fft.rfft(x) * fft.rfft(x.flip(1)).conj()),
    two_axes=lambda x: fft.irfft2(fft.rfft2(x) / 2) + fft.fft2(x).real,
)
def test_a_transform_of_a_fixed_size(case):
    check(Function(case), torch.randn(32, 5, 16), torch.randn(2, 5, 16), db=40)


@pytest.mark.slow
@cases(
    plain={},
    short_window={"win_length": 9, "normalized": True, "onesided": False},
    uncentred={"center": False, "hop_length": 5},
    long_reflection={"n_fft": 160, "hop_length": 70},
)
def test_the_settings_of_a_short_time_transform(case):
    options = {"n_fft": 16, "return_complex": True} | case
    window = torch.hamming_window(options.get("win_length", options["n_fft"]))
    model = Function(lambda x: real(torch.stft(x, window=window, **options)))
    check(model, torch.randn(4, 200), torch.randn(1, 171), db=60)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_length", [False, True])
def test_a_noise_filter_masks_a_spectrogram_and_inverts_it(keeps_length):
    def filtered(x, layer):
        spectra = spectrogram(x)
        mask = layer(spectra.abs().mT).sigmoid().mT
        length = x.shape[-1] if keeps_length else None
        return torch.istft(spectra * mask, 16, 4, window=WINDOW, length=length)

    model = Function(filtered, layer=nn.Linear(9, 9))
    check(model, torch.randn(8, 64), torch.randn(2, 83), torch.randn(1, 40))


@pytest.mark.slow
def test_a_transform_of_a_whole_long_signal_is_refused_at_once():
    with pytest.raises(matloom.MatloomError, match="16,000 points, and the limit is 4,096"):
        matloom.export_model(Function(lambda x: fft.rfft(x).real), torch.randn(2, 16_000))


@pytest.mark.slow
def test_a_norm_over_time_takes_other_lengths_and_keeps_its_epsilon():
    model = nn.Sequential(nn.Conv1d(1, 4, 10, 5, bias=False), nn.GroupNorm(4, 4), nn.GELU())
    model[0].weight.data[2] *= 0.01  # This channel's variance is about the epsilon.
    nn.init.normal_(model[1].bias)
    bundle = matloom.export_model(model, torch.randn(4, 1, 2000))
    x = torch.randn(2, 1, 333)
    assert signals.worst_channel(*leaves(run(bundle, x)[0]), *leaves(model(x)), 1) > 30
    x = torch.randn(1, 1, 100_000)
    assert decibels(device("emu").load(bundle)(x), model(x).detach()) > 35


def test_a_norm_over_time_is_as_exact_in_a_quiet_channel_and_at_any_length():
    """This core's sums would not hold 20,000 products of any codes, but do hold their mean."""
    model = nn.Sequential(nn.Conv1d(1, 4, 10, 5, bias=False), nn.GroupNorm(4, 4))
    model[0].weight.data[1] *= 300
    bundle = matloom.export_model(model, torch.randn(1, 1, 50_000), wide_weights=True)
    assert not bundle.repairs
    net = matloom.connect("emu", "ecpix5-85f").load(bundle)
    for length in (1000, 100_000):
        x = torch.randn(1, 1, length) + 1
        assert signals.worst_channel(*leaves([net(x), model(x)]), 1) > 50


def test_a_norm_over_time_loses_nothing_to_the_bias_that_it_subtracts():
    model = nn.Sequential(nn.Conv1d(1, 4, 10, 5), nn.GroupNorm(4, 4))
    model[0].bias.data[:] = torch.tensor([100, 100, 0, 100])
    bundle, x = matloom.export_model(model, torch.randn(2, 1, 2000)), torch.randn(1, 1, 4000)
    assert signals.worst_channel(*leaves([device("emu").load(bundle)(x), model(x)]), 1) > 38


def test_a_mean_that_was_calibrated_on_a_long_sequence_takes_a_single_step():
    model, x = Function(lambda x: x.relu().mean(1)), torch.randn(1, 1, 4)
    bundle = matloom.export_model(model, torch.randn(2, 16_000, 4))
    assert decibels(device("emu").load(bundle)(x), model(x)) > 50
