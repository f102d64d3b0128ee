"""Fourier transforms, and their windows and filters. A complex number is a last axis of two."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...capture.spectra import stft
from ..element_types import Refused, torch_type
from .table import translates

#: The weights of the cosines that each window is a sum of.
_WINDOWS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


def _numbers(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _one(setting: int | Sequence[int]) -> int:
    """A scalar may come as a list of one."""
    return setting[0] if isinstance(setting, Sequence) else setting


@translates("DFT", settings=["length", "axis"])
def _dft(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    opset: int = 17,
) -> Tensor:
    axis = (-2 if opset >= 20 else 1) if axis is None else _one(axis)
    signal, size = _numbers(x), None if length is None else _one(length)
    if inverse and onesided:
        return torch.as_tensor(torch.fft.irfft(signal, size, axis % x.dim()))[..., None]
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(signal, size, axis % x.dim()))


@translates("STFT", settings=["hop", "size"])
def _stft(
    x: Tensor, hop: int, window: Tensor | None = None, size: int | None = None, onesided: int = 1
) -> Tensor:
    if window is not None:
        size = window.shape[0]
    if size is None:
        raise Refused("it has neither a window nor a frame length")
    signal = _numbers(x) if x.dim() == 3 else x
    spectra = stft(signal, _one(size), _one(hop), None, window, False, bool(onesided), True)
    return torch.view_as_real(spectra.transpose(-1, -2))


def _window(
    weights: Sequence[float], size: int, periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    angles = torch.arange(_one(size)) * (2 * torch.pi / (_one(size) - (not periodic)))
    cosines = [weight * torch.cos(n * angles) for n, weight in enumerate(weights)]
    return torch.stack(cosines).sum(0).to(torch_type(output_datatype))


for _name, _weights in _WINDOWS.items():
    translates(_name, settings=["size"])(partial(_window, _weights))


@translates("MelWeightMatrix", settings=["bands", "size", "rate", "low", "high"])
def _mel_weights(
    bands: int, size: int, rate: int, low: float, high: float, output_datatype: int = 1
) -> Tensor:
    """Triangles whose corners lie on whole bins, and are evenly spaced in mels."""
    ends = 2595 * np.log10(1 + np.array([low, high]).ravel() / 700)
    mels = np.linspace(ends[0], ends[1], _one(bands) + 2, endpoint=False)
    corners = (_one(size) + 1) * 700 * (10 ** (mels / 2595) - 1) // _one(rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(_one(size) // 2 + 1)[:, None]
    rising = 1 - (peak - bins) / np.maximum(peak - left, 1)
    falling = 1 - (bins - peak) / np.maximum(right - peak, 1)
    return torch.tensor(np.minimum(rising, falling).clip(0), dtype=torch_type(output_datatype))
