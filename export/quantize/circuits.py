"""Writing one function as several of the core's operators: tables, and sums of their results.

The core counts every result that a rescaling clips, and the driver takes a count for a sign of a
wrong answer. So nothing here clips by rescaling. A table or a `maximum` does it, which is exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from matloom.spec.model import fixed
from matloom.spec.model.fixed import CODE_MAX
from matloom.spec.model.graph import Ref

from ..real.values import Array
from . import lookups
from .gains import Gains, full_gains, small_gains
from .lookups import Function, Tabulated


class Scaled(NamedTuple):
    """A node's codes, and the real value of one: a number, or one for each channel."""

    ref: Ref
    scale: Any


def vector(parameter: Any) -> Array:
    """Return a channel parameter with one element if all its channels agree."""
    parameter = np.asarray(parameter).reshape(-1)
    return parameter[:1] if np.all(parameter == parameter[0]) else parameter


def rescaling(factor: Any, prefix: str = "") -> dict[str, Array]:
    # Past the largest factor, every sum but zero saturates anyway.
    multiplier, shift = fixed.factor_parts(np.clip(factor, -CODE_MAX, CODE_MAX))
    return {f"{prefix}multiplier": vector(multiplier), f"{prefix}shift": vector(shift)}


class Circuit:
    """Adds nodes through `node`, and notes in `lookups` what each table stands for."""

    def __init__(
        self, node: Callable[..., Ref], noted: dict[str, Tabulated], keep_gains_small: bool
    ) -> None:
        self._gains = small_gains if keep_gains_small else full_gains
        self.node, self.lookups = node, noted
        #: `Graph.exact_gains`, of the nodes so far.
        self.exact_gains: dict[str, Array] = {}

    def table(self, x: Ref, lookup: Tabulated, sample: Array) -> Scaled:
        """Fit a table to a `sample` of the real values of its operand."""
        table, _ = lookups.fit(lookup.finite, lookup.step, lookup.result_step, sample)
        ref = self.node("table", x=x, table=table)
        self.lookups[ref.name] = lookup
        return Scaled(ref, lookup.result_step)

    def straight(self, x: Ref, function: Function) -> Ref:
        """Apply a function from codes to codes that is straight within each segment."""
        return self.table(x, Tabulated(function, 1.0, 1.0), np.zeros(1)).ref

    def magnified(self, x: Scaled, gain: float) -> Scaled:
        """Zoom in: return the values near zero at a finer scale, and clip the others.

        `gain` is a power of two, up to 256.
        """
        ref = self.straight(x.ref, lambda codes: np.clip(codes * gain, -CODE_MAX - 1, CODE_MAX + 1))
        return Scaled(ref, x.scale / gain)

    def rescaled(self, x: Ref, factor: Array) -> Ref:
        unit = rescaling(factor / (1 << fixed.AFFINE_POINT))
        return self.node("affine", x=x, bias=np.zeros(1, np.int64), **unit)

    def add(self, a: Scaled, b: Scaled, scale: Any) -> Scaled:
        gains = self._gains(a.scale / scale, b.scale / scale)
        return Scaled(self.weighted_sum(a.ref, b.ref, gains, counted=False), scale)

    def weighted_sum(self, a: Ref, b: Ref, gains: Gains, counted: bool = True) -> Ref:
        integers = {"gain_a": vector(gains.a), "gain_b": vector(gains.b)}
        ref = self.node("add", counted=counted, a=a, b=b, **integers, **rescaling(gains.factor))
        if gains.exact is not None:
            self.exact_gains[ref.name] = gains.exact.astype(np.float32)
        return ref

    def mul(self, a: Scaled, b: Scaled, scale: Any) -> Scaled:
        factor = rescaling(a.scale * b.scale / scale)
        return Scaled(self.node("mul", a=a.ref, b=b.ref, **factor), scale)
