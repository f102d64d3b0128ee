"""ONNX's operators in NumPy. Each takes its inputs by position, and its attributes by name."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .. import prepare
from ..prepare import Array
from . import arrays
from .arrays import elementwise, whole


def _top_k(x: Array, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Array]:
    return arrays.best(x, whole(k)[0], axis, bool(largest))


def _place_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def place(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - place(np.flip(x, axis), axis, keepdims)
        return function(x, axis, keepdims=bool(keepdims))

    return place


def _suppression(
    boxes: Array,
    scores: Array,
    most: Any = None,
    overlap: Any = None,
    least: Any = None,
    center_point_box: int = 0,
) -> Array:
    """Return the sample, the class and the place of each box that is kept."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)
    most, overlap = (0 if each is None else np.ravel(each)[0] for each in (most, overlap))
    least = -np.inf if least is None else np.ravel(least)[0]
    rows = []
    for sample, label in np.ndindex(scores.shape[:2]):
        own = scores[sample, label]
        places = np.flatnonzero(own > least)
        kept = arrays.unsuppressed(corners[sample, places], own[places], overlap, most)
        rows += [(sample, label, place) for place in places[kept]]
    return np.array(rows, np.int64).reshape(-1, 3)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduced(
        x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        axes = () if axes is None else tuple(whole(axes))
        return function(x, axes if axes or noop_with_empty_axes else None, keepdims=bool(keepdims))

    return reduced


def _shape(x: Array, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end])


def _reshape(x: Array, shape: Any, allowzero: int = 0) -> Array:
    sizes = enumerate(whole(shape))
    return x.reshape([size if size or allowzero else x.shape[n] for n, size in sizes])


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    count = len(whole(starts))
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    for axis, *bounds in zip(*map(whole, (axes, starts, ends, steps)), strict=True):
        x = x[arrays.sliced(axis, x.ndim, *bounds)]
    return x


def _split(x: Array, split: Any = None, axis: int = 0, num_outputs: int = 1) -> list[Array]:
    return arrays.split(x, -(-x.shape[axis] // num_outputs) if split is None else split, axis)


def _pad(x: Array, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Array:
    if mode != "constant":
        raise ValueError(f"its mode is {mode}")
    margins = np.zeros((x.ndim, 2), np.int64)
    margins[slice(None) if axes is None else whole(axes)] = np.reshape(pads, (2, -1)).T
    return arrays.padded(x, margins.tolist(), 0 if value is None else np.ravel(value)[0])


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    samples = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return arrays.picked(x, [*samples, *np.moveaxis(indices, -1, 0)])


def _scatter_nd(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    if reduction != "none":
        raise ValueError(f"its reduction is {reduction}")
    return arrays.written(x, tuple(np.moveaxis(indices, -1, 0)), updates)


def _divide(a: Array, b: Array) -> Any:
    return a / b if np.result_type(a).kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _quantize(x: Array, scale: Array, zero: Any = None, axis: int = 1, saturate: int = 1) -> Any:
    zero = np.zeros((), np.uint8) if zero is None else zero
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale.item()) + zero.item(), limits.min, limits.max)


def _folded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(elementwise(function), operands)


SELECTS: dict[str, Callable[..., Any]] = {
    "ArgMax": _place_of(np.argmax),
    "ArgMin": _place_of(np.argmin),
    "NonMaxSuppression": _suppression,
    "NonZero": lambda x: np.argwhere(x).T,
    "TopK": _top_k,
    "Compress": lambda x, kept, axis=None: np.compress(kept, x, axis),
}
MEASURES: dict[str, Callable[..., Any]] = {
    "Shape": _shape,
    "Size": lambda x: x.size,
}
MOVES: dict[str, Callable[..., Any]] = {
    # Each step converts its own result.
    "Cast": lambda x, to, saturate=1, round_mode="up": x,
    "Concat": lambda *parts, axis=0: prepare.concat(parts, axis),
    "ConstantOfShape": lambda shape, value=0: arrays.expanded(np.ravel(value)[0], shape),
    "Expand": arrays.expanded,
    "Flatten": lambda x, axis=1: x.reshape(
        whole([np.prod(x.shape[:axis]), np.prod(x.shape[axis:])])
    ),
    "Gather": lambda x, indices, axis=0: arrays.picked(x, [None] * range(x.ndim)[axis] + [indices]),
    "GatherElements": lambda x, indices, axis=0: x[arrays.along(indices, axis)],
    "GatherND": _gather_nd,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": arrays.counted,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(whole(axes))),
    "Tile": arrays.tiled,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Trilu": lambda x, k=0, upper=1: (np.triu if upper else np.tril)(x, whole(k)[0]),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, whole(axes)),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Ceil": np.ceil, "Cos": np.cos,
    "Div": _divide, "Equal": np.equal, "Exp": np.exp, "Floor": np.floor, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Log": np.log, "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not,
    "Or": np.logical_or, "Pow": np.power, "Round": np.rint, "Sigmoid": arrays.sigmoid,
    "Sin": np.sin, "Sqrt": np.sqrt, "Sub": np.subtract, "Where": np.where, "Xor": np.logical_xor,
}  # fmt: skip
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: elementwise(function) for name, function in _ELEMENTWISE.items()},
    "Clip": lambda x, min=None, max=None: arrays.clipped(x, min, max),
    "Max": _folded(np.maximum),
    "Min": _folded(np.minimum),
    "Mod": lambda a, b, fmod=0: elementwise(np.fmod if fmod else np.remainder)(a, b),
    "QuantizeLinear": _quantize,
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda x: np.maximum(x, 0),
    "Softmax": arrays.softmax,
}
