"""The short-time Fourier transform and its inverse, as frames and a transform of each.

torch's own fix the length of the signal when they are traced.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .patches import TorchPatch


def stft(
    x: Tensor,
    size: int,
    hop: int | None = None,
    window_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    is_one_sided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """What `torch.stft` does once it has padded the signal."""
    if align_to_window:
        margin = (size - (window_length or size)) // 2
        x = functional.pad(x, (margin, margin))
    frames = x.unfold(-1, size, hop or size // 4) * _whole_window(size, window_length, window)
    is_one_sided = not frames.is_complex() if is_one_sided is None else is_one_sided
    transform = torch.fft.rfft if is_one_sided else torch.fft.fft
    spectra: Tensor = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return_complex = frames.is_complex() if return_complex is None else return_complex
    return spectra if return_complex else torch.view_as_real(spectra)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    if return_complex:
        raise ValueError("it asks torch.istft for a complex signal")
    hop, window = hop_length or n_fft // 4, _whole_window(n_fft, win_length, window)
    halves = input.transpose(-1, -2)[..., : n_fft // 2 + 1]
    frames = torch.fft.irfft(halves, n_fft, norm="ortho" if normalized else None) * window
    count, start = frames.shape[-2], n_fft // 2 if center else 0
    stop = n_fft + hop * (count - 1) - start if length is None else start + length
    # Zeros lengthen the signal. They are divided by 1.
    missing = 0 if length is None else torch.sym_max(stop - n_fft - hop * (count - 1), 0)
    signal, envelope = (
        _overlapped(each, hop)[..., start : stop - missing]
        for each in (frames, window.square().expand(count, n_fft))
    )
    return functional.pad(signal / envelope, (0, missing))


def _whole_window(size: int, length: int | None, window: Tensor | None) -> Tensor:
    """Return a window in the middle of a frame's size."""
    window = torch.ones(length or size) if window is None else window
    spare = size - window.shape[0]
    return functional.pad(window, (spare // 2, spare - spare // 2))


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Add up frames that each start `hop` samples after the one before."""
    pieces = functional.pad(frames, (0, -frames.shape[-1] % hop)).split(hop, -1)
    last = len(pieces) - 1
    first, *others = (functional.pad(x, (0, 0, n, last - n)) for n, x in enumerate(pieces))
    return sum(others, first).flatten(-2)


SHORT_TIME_TRANSFORMS = (
    TorchPatch(torch._VF, "stft", stft, ("2.13",), "it makes the core copy the spectra"),
    TorchPatch(torch, "istft", _istft, ("2.13",), "it fixes the length of the signal"),
)
