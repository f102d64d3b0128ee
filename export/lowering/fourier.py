"""Fourier transforms. One of a fixed size is a product, whose matrix torch itself gives."""

from typing import Any

import numpy as np
import torch

from ..real import arithmetic, views
from ..real.values import Unsupported, Value, fixed_size
from .pairs import Pair
from .table import Call, lowers

#: The matrix of a real transform of this size takes 32 MiB, which is all that many boards have.
_LONGEST = 4096


@lowers("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft", "fft_hfft", "fft_ihfft")
def _of_one_axis(call: Call, x: Value | Pair, size: Any, axis: int, norm: Any) -> Value | Pair:
    return _as_product(call.name, x, size, axis, norm)


@lowers(*(f"fft_{kind}{axes}" for kind in ("fft", "ifft", "rfft", "irfft") for axes in "2n"))
def _of_several_axes(call: Call, x: Value | Pair, sizes: Any, axes: Any, norm: Any) -> Value | Pair:
    """Transform one axis after another. The last axis is the one on the side of a real signal."""
    axes = axes or range(-len(sizes or call.shape), 0)
    sizes = [None if size == -1 else size for size in sizes or [None] * len(axes)]
    name = call.name[:-1]
    names = [name.replace("rfft", "fft")] * (len(axes) - 1) + [name]
    steps = list(zip(names, sizes, axes, strict=True))
    for name, size, axis in steps if "irfft" in call.name else reversed(steps):
        x = _as_product(name, x, size, axis, norm)
    return x


def _as_product(name: str, x: Value | Pair, points: Any, axis: int, norm: Any) -> Value | Pair:
    """Apply a transform along an axis. Real and imaginary parts lie side by side in one layer."""
    parts = [x.real, x.imaginary] if isinstance(x, Pair) else [x]
    size, points = fixed_size(parts[0].shape[axis]), points and fixed_size(points)
    if (longest := max(size, points or 0)) > _LONGEST:
        raise Unsupported(
            f"it has {longest:,} points, and the limit is {_LONGEST:,}; transform frames of the "
            "signal, as torch.stft does"
        )
    units = torch.eye(size, dtype=torch.float64)
    units = torch.cat([units, 1j * units]) if isinstance(x, Pair) else units
    images = getattr(torch.ops.aten, name)(units, points, -1, norm)
    matrix = torch.cat([images.real, images.imag], 1) if images.is_complex() else images
    # Where the exact transform has zeros, floating point leaves some 1e-16.
    weight = np.ascontiguousarray(matrix.resolve_neg().numpy().T)
    weight[np.abs(weight) < 1e-12 * np.abs(weight).max()] = 0

    rows = views.concat([views.move_axis(views.on_core(part), axis, -1) for part in parts], -1)
    rows, window = arithmetic.peel_gain(rows)  # A window becomes a part of the matrix.
    result = arithmetic.linear(rows, weight * window, exact=True)
    if not images.is_complex():
        return views.move_axis(result, -1, axis)
    bins = images.shape[1]
    halves = (views.narrow(result, -1, start, bins) for start in (0, bins))
    return Pair(*(views.move_axis(half, -1, axis) for half in halves))
