"""What can go wrong in a part of a long signal, such as a waveform, while the whole looks sound.

A model cuts such a signal into frames, and a norm may then magnify a silent frame. Or it takes the
signal's mean, whose weights are so small that they round unevenly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matloom.spec.model.fixed import Codes

from .frames import Frame

#: A frame is *flat* if its codes span less than this. wav2vec2's logits can be 8 dB above their
#: error with digital silence, and 18 dB with noise that spans some 55 codes.
_FLAT_SPAN = 128
#: A mean's error is at most its weights' spread, as a share of their size, times the signal's
#: size. This share is 24 dB. Weights of 8 codes or more never round so unevenly.
_UNEVEN, _EVEN_CODES = 1 / 16, 8


def flat_frames(codes: Codes, values: NDArray[Any], frame: Frame) -> NDArray[np.bool_]:
    """Tell each place of an input at which a flat frame starts. `values` are its real numbers."""
    highest, lowest = (_in_boxes(each, codes, frame.shape) for each in (np.maximum, np.minimum))
    is_flat = highest.astype(np.int32) - lowest < _FLAT_SPAN
    if frame.keeps_zeros and is_flat.any():
        is_flat &= _in_boxes(np.logical_or, values != 0, frame.shape)
    return np.pad(is_flat, [(0, length - 1) for length in frame.shape])


def _in_boxes(join: np.ufunc, x: NDArray[Any], box: Sequence[int]) -> NDArray[Any]:
    """Join the values of a box at each place where it fits. Each step doubles the width."""
    for axis, length in enumerate(box):
        x, width = np.moveaxis(x, axis, 0), 1
        while width < length:
            step = min(width, length - width)
            x, width = join(x[:-step], x[step:]), width + step
        x = np.moveaxis(x, 0, axis)
    return x


def has_uneven_weights(codes: Codes) -> bool:
    """Tell whether a row of a sum's weights is so small that rounding has made it uneven."""
    rows = np.atleast_1d(codes).astype(np.float32)
    if not rows.size:
        return False
    is_small = np.abs(rows).max(axis=-1) < _EVEN_CODES
    return bool((is_small & (rows.std(axis=-1) > _UNEVEN * np.abs(rows.mean(axis=-1)))).any())
