"""The shape of each operator's result, from its arguments. `catalog` says which has which rule.

A rule takes the node's arguments as keywords. Each value that the node reads is there as an
`Operand`, or as a size if it is a number. A rule raises `Misfit` if no input can suit the node.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .sizes import Shape, Size, elements, is_negative, larger, smaller


class Misfit(ValueError):
    """Says which sizes contradict each other, as a clause."""


@dataclass(frozen=True)
class Operand:
    """A value of which at most the shape is known."""

    name: str
    known_shape: Shape | None

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise LookupError(self.name)
        return self.known_shape


def shape_of(x: Any) -> Shape:
    """Return the shape of an operand, a stored array or a number."""
    return tuple(x.shape) if isinstance(x, Operand | np.ndarray) else ()


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """Return a shape with some sizes in the place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(_common([size for size in column if size != 1]) for column in columns)


def _common(sizes: Sequence[Size]) -> Size:
    """Return what some sizes broadcast to. A free one is either equal to the others, or 1."""
    fixed = sorted({size for size in sizes if isinstance(size, int)})
    if len(fixed) > 1:
        raise Misfit(f"axes of {fixed[0]} and {fixed[1]} values meet")
    if fixed or not sizes:
        return fixed[0] if fixed else 1
    common, *others = sizes
    for size in others:
        common = larger(common, size)
    return common


def _with_channels(shape: Shape, parameters: dict[str, Any]) -> Shape:
    """A parameter that has a value for each channel fixes the size of the last axis."""
    for name, parameter in parameters.items():
        if isinstance(parameter, np.ndarray) and parameter.size > 1:
            width, count = shape[-1] if shape else 1, parameter.shape[-1]
            if isinstance(width, int) and 1 not in (width, count) and width != count:
                raise Misfit(f"the {name} has {count} values for {width} channels")
            shape = broadcast(shape, parameter.shape)
    return shape


def elementwise(table: Any = None, **args: Any) -> Shape:
    operands = [arg.shape for arg in args.values() if isinstance(arg, Operand)]
    return _with_channels(broadcast(*operands), args)


def like_x(x: Any, **parameters: Any) -> Shape:
    return _with_channels(shape_of(x), parameters)


def like_bias(bias: Any, only_masks: bool) -> Shape:
    return shape_of(bias)


def like_state(state: Operand, x: Operand, rows: Any) -> Shape:
    return state.shape


def stepped(initial: Operand, steps: Operand) -> Shape:
    return (steps.shape[0], *initial.shape)


def linear(x: Operand, weight: Any, groups: int = 1, **parameters: Any) -> Shape:
    outputs, terms = len(weight), weight.shape[1] * groups
    if outputs % groups:
        raise Misfit(f"{outputs} outputs are shared among {groups} groups")
    if _with_channels((outputs,), parameters)[-1] != outputs:
        raise Misfit("a weight of one row has parameters for several")
    if isinstance(width := x.shape[-1], int) and width != terms:
        raise Misfit(f"a weight of {terms} columns meets {width} values")
    return _with_channels((*x.shape[:-1], outputs), parameters)


def matmul(a: Operand, b: Operand, **parameters: Any) -> Shape:
    matrices = broadcast(a.shape[:-2], b.shape[:-2])
    return _with_channels((*matrices, a.shape[-2], b.shape[-1]), parameters)


def stored(**args: Any) -> Shape:
    (array,) = args.values()
    return shape_of(array)


def declared(shape: Sequence[Size], **others: Any) -> Shape:
    return tuple(shape)


def reshape(x: Any, shape: Sequence[Size]) -> Shape:
    if -1 not in shape:
        return tuple(shape)
    rest = elements(shape_of(x)) // elements(size for size in shape if size != -1)
    return tuple(rest if size == -1 else size for size in shape)


def permute(x: Any, axes: Sequence[int]) -> Shape:
    return tuple(x.shape[axis] for axis in axes)


def slice_(x: Any, axis: int, start: Size | None, stop: Size | None, step: Size = 1) -> Shape:
    length = x.shape[axis]

    def clamped(bound: Size) -> Size:
        return smaller(larger(bound + length * is_negative(bound), 0), length)

    span = (length if stop is None else clamped(stop)) - clamped(start or 0)
    return resized(x.shape, axis, (larger(span, 0) + step - 1) // step)


def expand(x: Any, shape: Sequence[Size]) -> Shape:
    return tuple(
        shape_of(x)[axis - len(shape)] if size == -1 else size for axis, size in enumerate(shape)
    )


def windows(x: Operand, axis: int, size: Size, step: Size, dilation: Size = 1) -> Shape:
    extent = (size - 1) * dilation + 1
    return (*resized(x.shape, axis, (x.shape[axis] - extent) // step + 1), size)


def concat(parts: Sequence[Any], axis: int) -> Shape:
    length: Size = sum(part.shape[axis] for part in parts)
    return resized(parts[0].shape, axis, length)


def take(x: Any, indices: Any, axis: int) -> Shape:
    return resized(x.shape, axis, *shape_of(indices))


def index(x: Any, indices: Sequence[Any]) -> Shape:
    return (*broadcast(*map(shape_of, indices)), *x.shape[len(indices) :])


def arange(count: Size) -> Shape:
    return (count,)


def mapped(function: str, operands: Sequence[Any], kind: str) -> Shape:
    return broadcast(*map(shape_of, operands))


def reduced(function: str, x: Any, axis: int, kind: str) -> Shape:
    return resized(x.shape, axis, 1)


def no_axes(**args: Any) -> Shape:
    return ()
