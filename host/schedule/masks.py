"""Telling from a mask's codes what a program may leave out: hidden keys, or a part of the mask."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from .views import View


def is_causal(mask: NDArray[Any]) -> bool:
    """Tell whether a mask is square, and hides every key that comes after its query."""
    is_square = np.ndim(mask) >= 2 and mask.shape[-1] == mask.shape[-2] > 1
    return is_square and not np.triu(mask, 1).any()


def open_keys(mask: NDArray[Any]) -> int:
    """Return how many keys, from the first, a mask hides from no query. The last never counts."""
    is_open = np.all(mask, axis=tuple(range(mask.ndim - 1)))
    return int(np.argmin(np.append(is_open[:-1], False)))


def is_causal_view(mask: View, codes: NDArray[Any]) -> bool:
    """The same for a view of a constant, which has these codes."""
    # One of each matrix that the view repeats will do.
    distinct = mask.array[tuple(slice(None if step else 1) for step in mask.array.strides)]
    if distinct.shape[-2:] != mask.shape[-2:]:
        return False
    strides = [stride * codes.itemsize for stride in distinct.strides]
    return is_causal(as_strided(codes.ravel()[mask.offset :], distinct.shape, strides))


def takes_corners(mask: View, side: int) -> bool:
    """Tell whether a view takes square upper left corners of its buffer's matrices of this side.

    It is then causal if they are.
    """
    if len(mask.shape) < 2 or not mask.shape[-2] == mask.shape[-1] <= side:
        return False
    *outer, down, across = mask.array.strides
    steps = [step for step, size in zip(outer, mask.shape, strict=False) if size > 1]
    starts_matrices = not any(step % side**2 for step in (mask.offset, *steps))
    return starts_matrices and (down, across) == (side, 1)
