"""PyTorch's operators in NumPy, with the arguments that they have in `torch.ops.aten`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import prepare
from ..prepare import Array
from . import arrays
from .arrays import elementwise, whole


def _top_k(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return arrays.best(x, k, dim, largest)


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Array]:
    return arrays.best(x, x.shape[dim], dim, descending)


def _place_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, dim, keepdims=keepdim)


def _extreme(of_all: Callable[..., Any], place: Any, of_two: Any) -> Callable[..., Any]:
    """`max` and `min` take one tensor, or two, or one and an axis. Then they give places too."""

    def extreme(x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, np.ndarray):
            return elementwise(of_two)(x, dim)
        if dim is None:
            return of_all(x)
        return [of_all(x, dim, keepdims=keepdim), place(x, dim, keepdims=keepdim)]

    return extreme


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        return function(x, None if dim in (None, []) else tuple(whole(dim)), keepdims=keepdim)

    return reduced


def _flatten(x: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    first, last = range(x.ndim)[start_dim], range(x.ndim)[end_dim] + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:])


def _squeeze(x: Array, dim: Any = None) -> Array:
    axes = range(x.ndim) if dim is None else whole(dim)
    return x.squeeze(tuple(axis for axis in axes if x.shape[axis] == 1))


def _expand(x: Array, size: Sequence[int], implicit: bool = False) -> Array:
    return arrays.expanded(x, [1 if each == -1 else each for each in size])


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x[arrays.sliced(dim, x.ndim, start, end, step)]


def _slice_scatter(
    x: Array, values: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return arrays.written(x, arrays.sliced(dim, x.ndim, start, end, step), values)


def _at(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * range(x.ndim)[dim] + (index,)


def _take(x: Array, dim: int, index: Any) -> Array:
    return arrays.picked(x, [None] * range(x.ndim)[dim] + [index])


def _take_along(x: Array, indices: Array, dim: int | None = None) -> Array:
    if dim is None:
        return np.asarray(x.ravel()[indices.ravel()])
    shape = np.maximum(x.shape, indices.shape)
    shape[dim] = indices.shape[dim]
    prepare.bounded(shape.tolist())
    return np.take_along_axis(x, indices, dim)


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    if accumulate:
        raise ValueError("it accumulates")
    return arrays.written(x, tuple(slice(None) if y is None else y for y in indices), values)


def _pad(x: Array, pad: Sequence[int], mode: Any = "constant", value: Any = None) -> Array:
    if mode != "constant":
        raise ValueError(f"its mode is {mode}")
    margins = [(0, 0)] * (x.ndim - len(pad) // 2) + np.reshape(pad, (-1, 2))[::-1].tolist()
    return arrays.padded(x, margins, value or 0)


def _arange(first: Any, end: Any = None, step: Any = 1) -> Array:
    return arrays.counted(0, first, step) if end is None else arrays.counted(first, end, step)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    quotient = elementwise(np.floor_divide if rounding_mode == "floor" else np.divide)(a, b)
    return np.trunc(quotient) if rounding_mode == "trunc" else quotient


def _named(table: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """A key lists the names of operators that are equal."""
    return {f"aten.{name}": function for names, function in table.items() for name in names.split()}


SELECTS = _named(
    {
        "argmax": _place_of(np.argmax),
        "argmin": _place_of(np.argmin),
        "argsort": lambda *args, **options: _sort(*args, **options)[1],
        "masked_select": lambda x, mask: x[np.broadcast_to(mask, x.shape)],
        "max": _extreme(np.max, np.argmax, np.maximum),
        "min": _extreme(np.min, np.argmin, np.minimum),
        "nonzero argwhere": lambda x: np.argwhere(x),
        "nonzero_numpy": lambda x: list(np.nonzero(x)),
        "sort": _sort,
        "topk": _top_k,
        "index": arrays.picked,
    }
) | {"torchvision.nms": arrays.unsuppressed}
MEASURES = _named(
    {
        "full_like": lambda x, value: arrays.expanded(value, x.shape),
        "new_full": lambda x, size, value: arrays.expanded(value, size),
        "new_ones": lambda x, size: arrays.expanded(1, size),
        "new_zeros": lambda x, size: arrays.expanded(0, size),
        "ones_like": lambda x: arrays.expanded(1, x.shape),
        "sym_size": lambda x, dim: x.shape[dim],
        "zeros_like": lambda x: arrays.expanded(0, x.shape),
    }
)
MOVES = _named(
    {
        # Each step converts its own result.
        "_to_copy alias clone contiguous detach lift_fresh_copy scalar_tensor": lambda x: x,
        "to type_as": lambda x, *_: x,
        "arange": _arange,
        "cat concat concatenate": lambda parts, dim=0: prepare.concat(parts, dim),
        "chunk": lambda x, count, dim=0: arrays.split(x, -(-x.shape[dim] // count), dim),
        "constant_pad_nd": lambda x, pad, value=0: _pad(x, pad, value=value),
        "copy": lambda x, values, *_: arrays.expanded(values, x.shape),
        "expand": _expand,
        "expand_as": lambda x, other: arrays.expanded(x, other.shape),
        "flatten": _flatten,
        "full": lambda size, value: arrays.expanded(value, size),
        "gather": lambda x, dim, index: x[arrays.along(index, dim)],
        "index_put": _index_put,
        "index_select select": _take,
        "ones": lambda size: arrays.expanded(1, size),
        "pad": _pad,
        "permute": lambda x, dims: x.transpose(dims),
        "repeat tile": arrays.tiled,
        "reshape view _unsafe_view": lambda x, shape: x.reshape(shape),
        "select_scatter": lambda x, y, dim, index: arrays.written(x, _at(x, dim, index), y),
        "slice": _slice,
        "slice_scatter": _slice_scatter,
        "split split_with_sizes": lambda x, sizes, dim=0: arrays.split(x, sizes, dim),
        "squeeze": _squeeze,
        "stack": lambda parts, dim=0: prepare.concat([np.expand_dims(x, dim) for x in parts], dim),
        "t numpy_T": lambda x: x.T,
        "take_along_dim": _take_along,
        "transpose": lambda x, first, second: x.swapaxes(first, second),
        "unbind": lambda x, dim=0: list(np.moveaxis(x, dim, 0)),
        "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
        "zeros": lambda size: arrays.expanded(0, size),
    }
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs, "eq": np.equal, "exp": np.exp, "floor": np.floor, "fmod": np.fmod,
    "floor_divide floordiv": np.floor_divide, "ge": np.greater_equal, "gt": np.greater,
    "le": np.less_equal, "log": np.log, "lt": np.less, "maximum sym_max": np.maximum,
    "minimum sym_min": np.minimum, "mul": np.multiply, "ne": np.not_equal, "neg": np.negative,
    "pow": np.power, "remainder mod": np.remainder, "round": np.rint, "sigmoid": arrays.sigmoid,
    "sqrt": np.sqrt, "logical_and": np.logical_and, "logical_or": np.logical_or,
    "logical_not": np.logical_not, "bitwise_and __and__": np.bitwise_and,
    "bitwise_or __or__": np.bitwise_or, "bitwise_not": np.invert,
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "where": lambda mask, *choices: np.where(mask, *choices),
}  # fmt: skip
ARITHMETIC = _named(
    {
        **{names: elementwise(function) for names, function in _ELEMENTWISE.items()},
        "add": lambda a, b, alpha=1: elementwise(np.add)(a, b * alpha),
        "all": _reduction(np.all),
        "amax": _reduction(np.max),
        "amin": _reduction(np.min),
        "any": _reduction(np.any),
        "clamp clip clamp_min": arrays.clipped,
        "clamp_max": lambda x, high: arrays.clipped(x, None, high),
        "div truediv": _divide,
        "relu": lambda x: np.maximum(x, 0),
        "rsub": lambda a, b, alpha=1: elementwise(np.subtract)(b, a * alpha),
        "softmax _softmax": lambda x, dim, *_: arrays.softmax(x, dim),
        "sub": lambda a, b, alpha=1: elementwise(np.subtract)(a, b * alpha),
        "sum": _reduction(np.sum),
    }
)
