"""Fitting the core's interpolated table to a function."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from matloom.spec.model import fixed
from matloom.spec.model.fixed import CODE_MAX, CODE_MIN, EXP_STEP, SEGMENTS, Codes

from ..real.arithmetic import ROUND_LIMIT
from ..real.values import Array

_WIDTH = 1 << fixed.FRACTION_BITS
_KNOTS = np.arange(CODE_MIN, CODE_MAX + 2, _WIDTH, dtype=np.float64)
#: Where in a segment the function is sampled for a least-squares line.
_PLACES = np.arange(3.5, _WIDTH, 8)
#: A table's mean error counts this much more, since the next layer's sum adds it up term by term.
_WEIGHT_OF_BIAS = 16

#: Rounded values are spread a whole segment apart, so that a later table is exact on each.
ROUNDED_SCALE = 1 / _WIDTH

#: From real values to real values, element by element.
Function = Callable[[Array], Array]


class Tabulated(NamedTuple):
    """What a table stands for."""

    function: Function
    #: The real value of one code of its operand, and of its result.
    step: float
    result_step: float
    #: The calibration's peak of the model's function. Infinite if the table is close everywhere.
    peak: float = np.inf
    #: How many results it has for one sample.
    results: int = 0
    #: If the operand was magnified: how far its earlier rounding may have moved it.
    blur: float = 0.0

    def finite(self, x: Array) -> Array:
        """Return the function. A pole at a blurred zero counts as the values that round to it."""
        y = self.function(x)
        if self.blur and not np.isfinite(y[x == 0]).all():
            return np.where(x == 0, self.function(np.asarray(self.blur / 2)), y)
        return y


def _defined(function: Function, x: Array) -> Array:
    """Evaluate at rising points. Outside its domain, a function keeps its nearest value."""
    y = np.clip(function(x), -1e300, 1e300)
    known = ~np.isnan(y)
    return y if known.all() else np.interp(x, x[known], y[known]) if known.any() else x * 0


def largest_result(function: Function, scale: float) -> float:
    """Return the largest magnitude that the function takes on any code."""
    return float(np.abs(_defined(function, np.minimum(_KNOTS, CODE_MAX) * scale)).max())


def _table(start: Array, end: Array) -> Codes:
    start = np.clip(np.rint(start), CODE_MIN, CODE_MAX)
    end = np.clip(np.rint(end), CODE_MIN, CODE_MAX + 1)
    # A segment's last code lies one step short of its end, so only a steep one can end at 2**15.
    end = np.where(end - start > _WIDTH // 2, end, np.minimum(end, CODE_MAX))
    return np.stack([start, np.clip(end - start, CODE_MIN, CODE_MAX)], axis=1).astype(np.int16)


def _joined(function: Function, scale: float, result_scale: float) -> Codes:
    """Join the function's values at the ends of the segments, which is exact there."""
    knots = np.clip(_defined(function, _KNOTS * scale) / result_scale, -1e9, 1e9)
    return _table(knots[:-1], knots[1:])


def _fitted_alone(function: Function, scale: float, result_scale: float) -> Codes:
    """Give each segment its least-squares line. That is worth 6 dB on a tight curve."""
    inside = _defined(function, (_KNOTS[:-1, None] + _PLACES).ravel() * scale) / result_scale
    inside = np.clip(inside, CODE_MIN, CODE_MAX).reshape(SEGMENTS, -1)
    slope, start = np.polyfit(_PLACES, inside.T, 1)
    return _table(start, start + slope * _WIDTH)


def fit(
    function: Function, scale: float, result_scale: float, sample: Array
) -> tuple[Codes, float]:
    """Return the table that does best on a sample of inputs, and its relative squared error."""
    tables = [each(function, scale, result_scale) for each in (_joined, _fitted_alone)]
    codes, wanted = fixed.quantize(sample, scale)[0], function(sample) / result_scale
    errors = [fixed.lookup(codes, table) - wanted for table in tables]
    harms = [np.mean(error**2) + _WEIGHT_OF_BIAS * np.mean(error) ** 2 for error in errors]
    best = int(harms[1] < harms[0])
    signal = max(float(np.mean(wanted**2)), 1e-300)
    return tables[best], float(np.mean(errors[best] ** 2)) / signal


@cache
def exponential() -> Codes:
    """Softmax's table. It never falls, so the highest score always wins."""
    knots = CODE_MAX * np.exp(np.minimum(_KNOTS, 0) * EXP_STEP)
    return _table(knots[:-1], knots[1:])


@cache
def spreading() -> Codes:
    """The table that takes integers at a scale of 1 to `ROUNDED_SCALE`."""
    knots = np.clip(_KNOTS, -ROUND_LIMIT - 1, ROUND_LIMIT + 1) * _WIDTH
    return _table(knots[:-1], knots[1:])
