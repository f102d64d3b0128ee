"""The "host.*" operators: what the host prepares from ids, masks and shapes.

The list is closed. Every one is a pure function of arrays and numbers, and none makes an array
of more than `MAX_ELEMENTS`, so a bundle from a stranger can neither run code nor exhaust memory
with one node. Stored bundles depend on each one's name, arguments and result.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from matloom.support.errors import CapacityError, MatloomError

from . import operators

Array = NDArray[Any]

MAX_ELEMENTS = 1 << 28
DTYPES = {"float": np.float32, "int": np.int64, "bool": np.bool_}
#: A score whose bias is this far below the highest bias of its row counts as masked.
MASK_GAP = 500.0


def bounded(shape: Sequence[int]) -> None:
    if math.prod(int(size) for size in shape) > MAX_ELEMENTS:
        raise CapacityError(
            f"This input needs an array of shape {tuple(shape)} on the host, and the limit is "
            f"{MAX_ELEMENTS} elements. Give a shorter input or a smaller batch."
        )


def _rounded_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute in float64, so that the float32 result does not depend on the host's libraries."""
    return lambda *operands: function(*(np.asarray(x, np.float64) for x in operands))


_ELEMENTARY = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh")
_AS_IN_NUMPY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "negative"),
    *("abs", "sign", "floor", "ceil", "trunc", "rint", "sqrt", "minimum", "maximum", "where"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isinf", "isnan"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
)
#: What `host.map` can apply to each element.
FUNCTIONS: dict[str, Callable[..., Any]] = (
    {name: getattr(np, name) for name in _AS_IN_NUMPY}
    | {name: _rounded_once(getattr(np, name)) for name in (*_ELEMENTARY, "power")}
    | {"cast": np.asarray}
)
#: What `host.number` can apply to sizes.
NUMBER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (operator.add, operator.mul, operator.truediv, operator.floordiv)},
    **{f.__name__: f for f in (operator.mod, operator.eq, operator.ne, operator.lt, operator.le)},
    **{f.__name__: f for f in (min, max, float, math.floor, math.ceil, math.trunc, round)},
    **{f.__name__: f for f in (abs, math.pow, math.sqrt, math.log2)},
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name) for name in ("sum", "mean", "max", "min", "any", "all", "argmax")
}


def _entry(table: dict[str, Any], name: str) -> Any:
    if name not in table:
        raise MatloomError(f"The bundle needs {name!r}, which this matloom lacks. Upgrade it.")
    return table[name]


def size(x: Array, axis: int) -> int:
    return int(x.shape[axis])


def number(function: str, operands: Sequence[float]) -> float:
    """Arithmetic on sizes."""
    if not all(isinstance(x, int | float) and abs(x) < 1 << 64 for x in operands):
        raise ValueError("a size is out of range")
    try:
        result: float = _entry(NUMBER_FUNCTIONS, function)(*operands)
    except ArithmeticError as error:
        raise ValueError(error) from error
    return result


def require(condition: bool, message: str) -> None:
    if not condition:
        raise MatloomError(message)


def constant(array: Array) -> Array:
    return array


def arange(count: int) -> Array:
    bounded([count])
    return np.arange(count, dtype=np.int64)


def map_(function: str, operands: Sequence[ArrayLike], kind: str) -> Array:
    """Apply one of `FUNCTIONS` to operands that broadcast."""
    bounded(np.broadcast_shapes(*map(np.shape, operands)))
    with np.errstate(all="ignore"):  # masks hold infinities on purpose
        return np.asarray(_entry(FUNCTIONS, function)(*operands)).astype(_entry(DTYPES, kind))


def reduce(function: str, x: Array, axis: int, kind: str) -> Array:
    """Reduce one axis to a size of 1."""
    reduced = _entry(_REDUCTIONS, function)(x, axis=axis, keepdims=True)
    return np.asarray(reduced, _entry(DTYPES, kind))


def cumsum(x: Array, axis: int) -> Array:
    return np.cumsum(x, axis=axis)


def expand(x: Array, shape: Sequence[int]) -> Array:
    result = operators.expand(np.asarray(x), shape)
    bounded(result.shape)
    return result


def concat(parts: Sequence[Array], axis: int) -> Array:
    bounded([sum(part.size for part in parts)])
    return np.concatenate(parts, axis=axis)


def take(x: Array, indices: Array, axis: int) -> Array:
    operators.check_indices(indices, x.shape[axis])
    bounded([np.size(indices), x.size // max(x.shape[axis], 1)])
    return np.asarray(np.take(x, indices, axis=axis))


def index(x: Array, indices: Sequence[Array]) -> Array:
    """x[tuple(indices)], for integer arrays that index the leading axes."""
    bounded(np.broadcast_shapes(*map(np.shape, indices)) + x.shape[len(indices) :])
    return np.asarray(x[tuple(np.asarray(each, np.int64) for each in indices)])


def keep(bias: Array, only_masks: bool) -> Array:
    """Tell which scores an additive mask leaves to a softmax along the last axis.

    With `only_masks`, the graph adds nothing to the scores that remain, so they must share a bias.
    """
    peak = np.max(bias, axis=-1, keepdims=True, initial=-np.inf)
    if not np.all(peak < np.inf):
        raise MatloomError("An attention mask holds NaN or +inf. Mask with -inf, and keep with 0.")
    kept = (bias >= peak - MASK_GAP) & (bias > -np.inf)
    if only_masks and np.any(kept & (bias != peak)):
        raise MatloomError(
            "An attention mask adds a bias to some scores, but at export it only kept or removed "
            "them. Mask with -inf, or export again with masks like this one in the calibration."
        )
    return np.asarray(kept)


def finite(x: Array) -> Array:
    if not np.all(np.isfinite(x)):
        raise MatloomError(
            "A value that the model derives from its masks or ids is NaN or infinite, which fixed "
            "point cannot hold. Check for a mask that keeps nothing."
        )
    return x


def item(x: Sequence[Array], position: int, shape: Sequence[int] | None = None) -> Array:
    """One of the results of an operator that ran on the host. No rule could tell its `shape`."""
    return x[position] if shape is None else x[position].reshape(shape)
