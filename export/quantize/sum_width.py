"""How many bits a model's sums may take. The bundle records it, and a core needs that many.

The user may name the width. Otherwise it is 32 bits for a model that loses little by it,
and else the full 48. A model of 32 bits also gets no 16-bit weights that the user did not ask for,
and small gains in its additions. That is what a core without the vector unit needs.
"""

from collections.abc import Callable, Sequence

import numpy as np

from matloom.spec.model import fixed
from matloom.support.errors import MatloomError

from ..real.values import Value, order
from . import weights
from .calibrate import Statistics
from .folding import fold
from .scales import Scales

NARROW_SUM_BITS = 32
#: By default, sums are narrow if no row's quantization step grows past this factor: 1.5 dB. Only
#: a row of about a thousand weights or more grows at all.
_AFFORDABLE_COARSENING = 1.19
#: They must also leave all depthwise layers together this relative squared error at most: 35 dB.
_AFFORDABLE_ERROR = 10**-3.5
#: That still costs such a model some 3 dB, so it must be small: this many weights at most. A
#: larger one is not meant for a core that runs from its on-chip memory.
_SMALL_MODEL = 1 << 17
#: A grouped layer with no more terms than a 7 x 7 kernel has is taken to be depthwise.
_FEW_TERMS = 49


def check_sum_bits(sum_bits: object) -> None:
    if sum_bits is not None and sum_bits not in range(NARROW_SUM_BITS, fixed.SUM_BITS + 1):
        raise MatloomError(
            f"sum_bits must be from {NARROW_SUM_BITS} to {fixed.SUM_BITS}, not {sum_bits!r}. "
            "Give the accumulator_bits of the smallest core that is to run the model."
        )


def default_sum_bits(
    values: Sequence[Value], statistics: Statistics, scales: Scales, bits: Callable[[Value], int]
) -> int:
    layers = [value for value in values if value.op == "linear" and not value["exact"]]
    if _multiplies_activations(values) or scales.remedies.need_vector_unit:
        return fixed.SUM_BITS
    if any(bits(layer) != 8 for layer in layers):
        return fixed.SUM_BITS
    if not all(_narrows_cheaply(layer, scales) for layer in layers):
        return fixed.SUM_BITS
    depthwise = list(filter(_is_depthwise, layers))
    if depthwise and sum(layer["weight"].size for layer in layers) > _SMALL_MODEL:
        return fixed.SUM_BITS
    error = sum(_error_at_8_bits(layer, statistics) for layer in depthwise)
    return NARROW_SUM_BITS if error <= _AFFORDABLE_ERROR else fixed.SUM_BITS


def suits_a_small_core(values: Sequence[Value], sum_bits: int | None) -> bool:
    """Tell a model that a core without the vector unit may be meant to run."""
    size = sum(value["weight"].size for value in values if value.op == "linear")
    return sum_bits == NARROW_SUM_BITS and size <= _SMALL_MODEL


def widened_bits(layer: Value, bits: int, sum_bits: int) -> int:
    """Give a depthwise layer 16-bit weights if its sums have room for them.

    It has few weights, and too few terms for their errors to cancel. Two such layers gain 3 dB.
    """
    # Narrow sums would hold a single term, but they mean a core that has only 8-bit weights.
    if not _is_depthwise(layer) or sum_bits == NARROW_SUM_BITS:
        return bits
    largest_sum = layer["weight"].shape[1] * fixed.CODE_MIN**2
    return 16 if largest_sum < 1 << (sum_bits - 1) else bits


def _is_depthwise(value: Value) -> bool:
    return bool(value.args.get("groups", 1) > 1 and value["weight"].shape[1] <= _FEW_TERMS)


def _multiplies_activations(values: Sequence[Value]) -> bool:
    """Tell a model that needs the vector unit, which comes with wide sums in any case."""
    if any(v.op in ("mul", "embedding", "normalize") or v.args.get("counted") for v in values):
        return True
    # The host can finish a softmax that no product follows.
    products = [value for value in values if value.op in ("linear", "matmul")]
    return any(value.op == "softmax" for value in order(products))


def _narrows_cheaply(layer: Value, scales: Scales) -> bool:
    weight, _, bias, _ = fold(layer, scales)
    steps, exact = weights.row_steps(weight, 8, coarsest=1.0)
    needed = weights.steps_within(NARROW_SUM_BITS, weight, bias)
    return bool(np.all(needed <= steps * np.where(exact, 1.0, _AFFORDABLE_COARSENING)))


def _error_at_8_bits(layer: Value, statistics: Statistics) -> float:
    """Return a grouped layer's relative squared error about its mean, on the calibration."""
    weight, groups = layer["weight"], layer["groups"]
    steps = weights.row_steps(weight, 8)[0][:, None]
    rows = statistics.rows(layer["x"]).reshape(-1, groups, weight.shape[1])

    def variance(matrix: np.ndarray) -> float:
        results = np.einsum("rgt,got->rgo", rows, matrix.reshape(groups, -1, weight.shape[1]))
        return float(np.var(results.reshape(len(rows), -1) * layer["gain"], axis=0).sum())

    return variance(np.rint(weight / steps) * steps - weight) / max(variance(weight), 1e-300)
