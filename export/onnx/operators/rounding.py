"""Rounding an activation to a grid, in the form that the core does best."""

import math

from torch import Tensor

from ...capture.rounding import fake_quantize
from ...real.arithmetic import ROUND_LIMIT
from ..element_types import Refused

#: Rounding down is rounding to the nearest after a shift by half a step. This much less than half
#: keeps a value that lies on the grid in its place. With scales that are powers of two, many do.
_NEARLY_HALF = 0.5 - 2.0**-12
_SHIFTS = {"ROUND": 0.0, "HALF_EVEN": 0.0, "FLOOR": -_NEARLY_HALF, "CEIL": _NEARLY_HALF}
#: These round a value's size, and keep its sign.
_SHIFTS_OF_SIZES = {
    "DOWN": -_NEARLY_HALF,
    "UP": _NEARLY_HALF,
    "HALF_UP": 0.5 - _NEARLY_HALF,
    "HALF_DOWN": _NEARLY_HALF - 0.5,
}


def whole(steps: Tensor, low: float, high: float, mode: str = "ROUND") -> Tensor:
    """Return values rounded to whole numbers, and clipped to a range that includes zero."""
    mode = mode.upper()
    if mode in _SHIFTS:
        return _nearest(steps, _SHIFTS[mode], low, high)
    if mode not in _SHIFTS_OF_SIZES:
        raise Refused(f"its rounding_mode is {mode}")
    positive = _nearest(steps, _SHIFTS_OF_SIZES[mode], 0, high)
    return positive - _nearest(-steps, _SHIFTS_OF_SIZES[mode], 0, -low) if low else positive


def nearest_even(steps: Tensor, low: float, high: float) -> Tensor:
    """Round as `whole` does, at twice the cost, and take a tie to the even number and not up."""
    lower = whole(steps / 2 + 0.25, math.floor(low / 2), math.floor(high / 2), "FLOOR")
    return lower + whole(steps / 2 - 0.25, math.ceil(low / 2), math.ceil(high / 2), "CEIL")


def reaches(x: Tensor) -> Tensor:
    """Return 1 where a value is zero or more, and 0 elsewhere. A table would blur that step."""
    return whole(x + 1, 0, 1, "FLOOR")


def _nearest(steps: Tensor, shift: float, low: float, high: float) -> Tensor:
    shifted = steps + shift if shift else steps
    if max(high, -low) > ROUND_LIMIT:  # So fine a grid is near the core's own, and only clips.
        return shifted.clamp(low, high)
    rounded: Tensor = fake_quantize(shifted, 1.0, 0, int(low), int(high))
    return rounded
