"""What the operators of a selection share. None makes an array of over `prepare.MAX_ELEMENTS`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..prepare import Array, bounded


def whole(numbers: Any) -> list[int]:
    """Return a shape or some axes as Python's integers."""
    return [int(each) for each in np.ravel(numbers)]


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def applied(*operands: Any) -> Any:
        if len(operands) != getattr(function, "nin", len(operands)):  # NumPy would write to one.
            raise TypeError(f"it has {len(operands)} operands")
        bounded(np.broadcast_shapes(*map(np.shape, operands)))
        return function(*operands)

    return applied


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.asarray(x, np.float64))))


def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def clipped(x: Array, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else elementwise(np.maximum)(x, low)
    return x if high is None else elementwise(np.minimum)(x, high)


def expanded(x: Any, shape: Any) -> Array:
    shape = np.broadcast_shapes(np.shape(x), tuple(whole(shape)))
    bounded(shape)
    return np.broadcast_to(x, shape)


def tiled(x: Array, repeats: Any) -> Array:
    bounded([x.size, *whole(repeats)])
    return np.tile(x, whole(repeats))


def counted(start: Any, end: Any, step: Any) -> Array:
    bounded([(end - start) / step])
    return np.arange(start, end, step)


def sliced(axis: int, rank: int, *bounds: Any) -> tuple[slice, ...]:
    """Return the index that takes a slice along one axis."""
    part = slice(*(None if each is None else int(each) for each in bounds))
    return (slice(None),) * range(rank)[axis] + (part,)


def split(x: Array, sizes: Any, axis: int) -> list[Array]:
    """`sizes` is a list, or one size for all parts but the last."""
    ends = np.cumsum(sizes)[:-1] if np.ndim(sizes) else range(sizes, x.shape[axis], sizes)
    return np.split(x, list(ends), axis)


def padded(x: Array, margins: Sequence[Sequence[int]], value: Any) -> Array:
    """Each axis has a margin before and one after. A negative one crops."""
    for axis, (before, after) in enumerate(margins):
        x = x[sliced(axis, x.ndim, max(-before, 0), x.shape[axis] + min(after, 0))]
    widths = np.maximum(margins, 0)
    bounded(x.shape + widths.sum(axis=1))
    return np.pad(x, widths, constant_values=value)


def picked(x: Array, indices: Sequence[Array | None]) -> Array:
    """Index some axes by integers or by truth values. None leaves an axis whole."""
    given = [np.asarray(each) for each in indices if each is not None]
    shapes = [(np.count_nonzero(y),) if y.dtype == bool else y.shape for y in given]
    indexed = [n for n, each in enumerate(indices) if each is not None]
    if not any(each.dtype == bool for each in given):
        bounded([*np.broadcast_shapes(*shapes), *np.delete(x.shape, indexed)])
    return np.asarray(x[tuple(slice(None) if each is None else each for each in indices)])


def written(x: Array, place: Any, values: Any) -> Array:
    """Return a copy with other values at one place."""
    copy = np.array(x)
    copy[place] = values
    return copy


def along(indices: Array, axis: int) -> tuple[Array, ...]:
    """Return the index of the elements that `indices` choose along an axis."""
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def best(x: Array, count: int, axis: int, largest: bool) -> list[Array]:
    """Return the largest or smallest values in order, and their places. Of equals, the first."""
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"it takes {count} of {x.shape[axis]} values")
    keys = x.astype(np.float64)
    order = np.argsort(-keys if largest else keys, axis, kind="stable")
    places = order[sliced(axis, x.ndim, count)]
    return [np.take_along_axis(x, places, axis), places]


def overlaps(box: Array, boxes: Array) -> Array:
    """Return the intersection over the union of one box with others. Each is two corners."""
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    shared = np.maximum(sides, 0).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared
    return np.asarray(shared / np.where(union > 0, union, np.inf))


def unsuppressed(boxes: Array, scores: Array, overlap: float, most: float = np.inf) -> Array:
    """Return, best first, the boxes that no better one which is kept overlaps by more."""
    waiting = np.argsort(-scores, kind="stable")
    kept: list[int] = []
    while len(kept) < most and waiting.size:
        first, waiting = waiting[0], waiting[1:]
        kept.append(first)
        waiting = waiting[overlaps(boxes[first], boxes[waiting]) <= overlap]
    return np.array(kept, np.int64)
