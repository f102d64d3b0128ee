"""Where a table departs from the function that it stands for."""

import numpy as np
from numpy.typing import NDArray

from . import fixed
from .fixed import CODE_MAX, CODE_MIN, SEGMENTS, Codes
from .graph import Curve

#: A result is suspect if it can be off by this many codes, and by this share of itself. A function
#: of bounded slope, such as GELU, errs by at most a quarter of a segment.
_SUSPECT_CODES, _SUSPECT_SHARE = 16, 0.01

#: The codes at which a table is tried: two in each segment, and every one near zero, where poles
#: mostly lie.
TRIED_CODES = np.union1d(np.arange(CODE_MIN + 15, CODE_MAX, 32), np.arange(-128, 128))


def result_slots(results: NDArray[np.integer]) -> NDArray[np.int32]:
    """Return the place of each of a table's results in `Curve.suspect`."""
    return (results.astype(np.int32) - CODE_MIN) >> fixed.FRACTION_BITS


def of_steps(table: Codes) -> Curve:
    """Return the curve of a table whose segments are all level, as one that unpacks weights has."""
    firsts = np.arange(CODE_MIN, CODE_MAX, 1 << fixed.FRACTION_BITS)
    knots = np.stack([firsts, firsts + (1 << fixed.FRACTION_BITS) - 1], axis=1).ravel()
    return Curve(knots.astype(np.float32), table[:, 0].repeat(2).astype(np.float32))


def follows_rounding(table: Codes) -> bool:
    """Tell the table that follows a model's own rounding. It puts integers a segment apart."""
    return bool(np.count_nonzero(table[:, 1] == 1 << 2 * fixed.FRACTION_BITS) > 12)


def of_rounding(table: Codes) -> Curve:
    """Return the curve of such a table: it rounds, which on the core becoming a code does."""
    integers = np.arange(-SEGMENTS // 2 - 1, SEGMENTS // 2 + 2)
    knots = (integers[:, None] + np.array([-0.5, 0.5 - 2.0**-13])).ravel()
    values = fixed.lookup(integers, table).repeat(2)
    return Curve(knots.astype(np.float32), values.astype(np.float32))


def table_errors(
    table: Codes, knots: NDArray[np.floating], values: NDArray[np.floating], blur: float = 0.5
) -> NDArray[np.float64]:
    """Return a table's error at each of `TRIED_CODES`, infinite where the curve is undefined.

    A code stands for every value that rounds to it, which lies within `blur` codes.
    """
    results = fixed.lookup(TRIED_CODES, table)
    wanted = np.interp(TRIED_CODES + np.array([[-blur], [blur]]), knots, values)
    return np.nan_to_num(np.abs(wanted - results).max(axis=0), nan=np.inf, posinf=np.inf)


def suspect_slots(table: Codes, errors: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return `Curve.suspect`, given a table's errors at `TRIED_CODES`."""
    results = fixed.lookup(TRIED_CODES, table).astype(np.int32)
    is_off = errors > np.maximum(_SUSPECT_CODES, _SUSPECT_SHARE * np.abs(results))
    suspect = np.zeros(SEGMENTS, np.bool_)
    # The codes that were not tried give results between those of their neighbours.
    slots = np.pad(result_slots(results), 1, mode="edge")
    for place in np.flatnonzero(is_off):
        around = slots[place : place + 3]
        suspect[around.min() : around.max() + 1] = True
    return suspect
