"""The integer gains of an `add`, which computes (a * gain_a + b * gain_b) * multiplier / 2**shift.

The three integers stand for two real gains. They are chosen so that their rounding moves a result
by less than the result's own rounding does, even in a state that adds it up over many calls.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from matloom.spec.model import fixed
from matloom.spec.model.fixed import CODE_MAX

from ..real import views
from ..real.values import Array, Value, order

#: Where the size of the gains costs nothing, the larger one is this.
_FULL_GAIN = 1 << 14
#: The error that `_FULL_GAIN` and a multiplier leave at worst. It is half a code at the
#: calibration's peak, which lies at a quarter of the range.
_PRECISION = 1 / _FULL_GAIN
#: A core without the vector unit adds on its array, in a pass for each 127 of the larger gain.
_GAIN_OF_A_PASS = 127
#: A state that keeps all but a share `leak` of itself settles at its input times 1 / leak. That
#: value may be off by this share, which is 60 dB. That is worth 13 dB at a leak of 0.001.
_STATE_PRECISION = 1e-3
#: A gain that is off by this share leaves its operand 40 dB, where the other operand is zero.
_NOTABLE_ROUNDING = 0.01


class Gains(NamedTuple):
    a: Array
    b: Array
    #: What the multiplier and the shift stand for.
    factor: Array
    #: Both gains before they were rounded, if that changed one notably. See `Graph.exact_gains`.
    exact: Array | None


class AddGains:
    """Chooses the gains of each `add`. With `keep_small`, they are the smallest that will do."""

    def __init__(self, values: Sequence[Value], keep_small: bool) -> None:
        self._keep_small = keep_small
        self._before_puts = set(order([value for value in values if value.op == "put"]))
        #: The values that hold a state times some gain, with no layer or curve in between.
        self._from_states: set[Value] = set()
        for value in values:
            is_linear = value.op in (*views.VIEWS, "add", "affine")
            if value.op == "state" or (is_linear and self._from_states & set(value.operands)):
                self._from_states.add(value)

    def __call__(self, add: Value, worth_a: Array, worth_b: Array) -> Gains:
        """A worth is the number of the result's codes that one code of an operand stands for."""
        precision = min(_PRECISION, self._leak(add) * _STATE_PRECISION)
        if not self._keep_small and precision == _PRECISION:
            return full_gains(worth_a, worth_b)
        return small_gains(worth_a, worth_b, precision)

    def _leak(self, add: Value) -> float:
        """Return the least share of a state that is lost as this `add` feeds it back."""
        if add not in self._before_puts:
            return 1.0
        fed_back = [add[f"gain_{name}"] for name in "ab" if add[name] in self._from_states]
        return min((float(np.abs(1 - np.abs(gain)).min()) for gain in fed_back), default=1.0)


def full_gains(worth_a: Array, worth_b: Array) -> Gains:
    """Return the gains of an addition in which their size costs nothing."""
    worths, larger = _pairs(worth_a, worth_b)
    return _rounded(worths, larger / _FULL_GAIN)


def small_gains(worth_a: Array, worth_b: Array, precision: float = _PRECISION) -> Gains:
    """Return the smallest gains that are precise enough."""
    worths, larger = _pairs(worth_a, worth_b)
    return _rounded(worths, _search(worths, larger, precision))


def _pairs(worth_a: Array, worth_b: Array) -> tuple[Array, Array]:
    """Return each channel's two worths, and the magnitude of the larger."""
    worths = np.stack(np.broadcast_arrays(worth_a, worth_b), axis=-1).reshape(-1, 2)
    return worths, np.maximum(np.abs(worths).max(axis=1), 1e-300)


def _rounded(worths: Array, factor: Array) -> Gains:
    exact = worths.T / factor
    rounded = np.rint(exact)
    is_notable = (np.abs(rounded - exact) > _NOTABLE_ROUNDING * np.abs(exact)).any()
    gain_a, gain_b = rounded.astype(np.int16)
    return Gains(gain_a, gain_b, factor, exact if is_notable else None)


def _search(worths: Array, larger: Array, tolerated: float) -> Array:
    """Return each channel's factor: the best of the fewest passes that meet `tolerated`.

    If no gains meet it, the factor is the best of all.
    """
    factors, errors = larger / _FULL_GAIN, np.full(len(worths), np.inf)
    for passes in range(CODE_MAX // _GAIN_OF_A_PASS):
        channels = np.flatnonzero(errors > tolerated)
        if not channels.size:
            break
        larger_gains = passes * _GAIN_OF_A_PASS + np.arange(1, _GAIN_OF_A_PASS + 1)
        tried = np.minimum(larger[channels, None] / larger_gains, CODE_MAX)
        found = _errors(worths[channels], tried)
        improves = found.min(axis=1) < errors[channels]
        best = np.take_along_axis(tried, found.argmin(axis=1, keepdims=True), axis=1)[:, 0]
        factors[channels[improves]] = best[improves]
        errors[channels[improves]] = found.min(axis=1)[improves]
    return factors


def _errors(worths: Array, factors: Array) -> Array:
    """Return, for each channel and each of its factors, the error of the worse operand's worth.

    It is in the result's codes, or in the operand's own if those are coarser.
    """
    multiplier, shift = fixed.factor_parts(factors)
    rounded = np.ldexp(multiplier.astype(np.float64), -shift.astype(np.int64))
    gains = np.rint(worths[:, None] / factors[..., None])
    errors = np.abs(gains * rounded[..., None] - worths[:, None])
    return np.asarray((errors / np.maximum(np.abs(worths[:, None]), 1)).max(axis=-1))
