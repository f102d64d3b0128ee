"""Recognizing a function that is straight or level far from zero, by its values.

Such a function needs a table only near zero, however wide its operand is.
"""

import enum
from dataclasses import dataclass, replace

import numpy as np

from .formula import Formula
from .values import Array

#: A function counts as level once it is within this share of its swing, half a code, of its end.
_LEVEL = 2.0**-16
#: Where it is tried on each side of zero, in steps of 2%. The last hundredfold must be level.
_DISTANCES = np.geomspace(1e-6, 1e9, 1750)
_FARTHEST_LIMIT = 1e7
#: A curved part may be this many times the result's peak. Beside its pole, 1 / x seems level too.
_TALLEST = 8


class Form(enum.Enum):
    """How a function follows from its *curved part*, which is level beyond a limit."""

    #: It is that part, as `tanh` is.
    FLAT = enum.auto()
    #: It is x times that part, as GELU is. This keeps the precision of a faint x.
    GATED = enum.auto()
    #: It is that part plus a straight line on each side of zero, as softplus is that plus ReLU.
    HINGED = enum.auto()


@dataclass(frozen=True)
class Asymptotes:
    formula: Formula
    form: Form
    #: The function's slope far below zero, and far above.
    slopes: tuple[float, float]
    #: The curved part is level beyond this distance from zero.
    limit: float = np.inf
    #: The largest magnitude of the curved part.
    height: float = np.inf

    @property
    def steepest(self) -> float:
        return max(map(abs, self.slopes))

    def hinge(self, x: Array) -> Array:
        return np.asarray(x * np.where(x < 0, *self.slopes))

    def curved(self, x: Array) -> Array:
        if self.form is Form.GATED:
            x = np.where(x == 0, _DISTANCES[0], x)
            return np.asarray(self.formula(x) / x)
        return np.asarray(self.formula(x) - self.hinge(x))

    def least_peaks(self, operand_peaks: Array) -> Array:
        """Return what each channel's result is given room for, however small it has been.

        A channel that stayed below zero may rise as far above it, though hardly past the bend.
        """
        peaks = np.minimum(operand_peaks, self.limit)
        if self.form is Form.GATED:
            return np.asarray(peaks * self.height)
        return np.asarray(peaks * self.steepest + self.height)


def asymptotes_of(
    formula: Formula, reach: float, peak: float, may_multiply: bool
) -> Asymptotes | None:
    """`reach` is the operand's range, all of which is tried too. `peak` is the result's.

    A core without the vector unit cannot multiply two activations, as the gated form does.
    """
    distances = np.union1d(_DISTANCES, np.linspace(0, min(reach, _FARTHEST_LIMIT), 1 << 13)[1:])
    with np.errstate(all="ignore"):
        far = np.array([-1, 1]) * distances[-1]
        below, above = ((formula(far) - formula(far / 2)) / (far / 2)).tolist()
        if not np.isfinite([below, above]).all():
            return None
        slopes, steepest = (below, above), max(abs(below), abs(above))
        if not steepest:
            return _with_limit(Asymptotes(formula, Form.FLAT, slopes), distances, peak)
        gated = _with_limit(Asymptotes(formula, Form.GATED, slopes), distances, steepest)
        if may_multiply and gated and formula(0.0) == 0 and _has_no_intercept(gated):
            return gated
        return _with_limit(Asymptotes(formula, Form.HINGED, slopes), distances, peak)


def _with_limit(parts: Asymptotes, distances: Array, size: float) -> Asymptotes | None:
    """Find where the curved part levels off, if it does. `size` is what it is measured against."""
    curved = parts.curved(np.stack([-distances, distances]))
    is_moving = (np.abs(curved - curved[:, -1:]) > _LEVEL * np.ptp(curved)).any(axis=0)
    if not np.isfinite(curved).all() or not is_moving.any():
        return None
    limit, height = distances[np.flatnonzero(is_moving)[-1] + 1], np.abs(curved).max()
    if limit > _FARTHEST_LIMIT or height > _TALLEST * size:
        return None
    return replace(parts, limit=float(limit), height=float(height))


def _has_no_intercept(parts: Asymptotes) -> bool:
    """Tell whether the straight lines on both sides pass through zero. ELU's lower one does not."""
    far = np.array([-16, 16]) * parts.limit
    gap = np.abs(parts.formula(far) - parts.hinge(far)).max()
    return bool(gap <= _LEVEL**2 * parts.limit * parts.height)
