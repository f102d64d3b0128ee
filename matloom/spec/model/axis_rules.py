"""The axes that each operator mixes. `catalog` says which operator has which rule.

A rule takes one axis of one operand, and returns the axis of the result that it becomes: position
p there depends on no other position of the operand's axis than p. It returns None for an axis that
the operator mixes, as a sum does, or whose positions it moves, as a slice does.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .shape_rules import shape_of
from .sizes import Shape, elements


class Use(NamedTuple):
    """One operand, as one node reads it."""

    #: The operand's name and shape, and the argument that holds it.
    name: str
    shape: Shape
    key: str
    #: All the node's arguments, as a shape rule takes them, and the shape of its result.
    args: Mapping[str, Any]
    result: Shape


def none(use: Use, axis: int) -> int | None:
    """Nothing is mixed. Operands broadcast, so their axes line up from the right."""
    return axis + len(use.result) - len(use.shape)


def every(use: Use, axis: int) -> int | None:
    return None


def last(use: Use, axis: int) -> int | None:
    return None if axis == len(use.shape) - 1 else none(use, axis)


def last_if_diffused(use: Use, axis: int) -> int | None:
    return last(use, axis) if use.args.get("diffuse") else none(use, axis)


def summed(use: Use, axis: int) -> int | None:
    """A product sums over the columns of a, and over the rows of b."""
    inner = len(use.shape) - (1 if use.key == "a" else 2)
    return None if axis == inner else none(use, axis)


def named(use: Use, axis: int) -> int | None:
    """The one that the argument `axis` names."""
    return None if axis == use.args["axis"] % len(use.shape) else axis


def stepped(use: Use, axis: int) -> int | None:
    """A loop's state depends on the earlier steps of its own sample, and on all their channels."""
    return none(use, axis) if axis == len(use.shape) - 2 else None


def permuted(use: Use, axis: int) -> int | None:
    axes: list[int] = [each % len(use.shape) for each in use.args["axes"]]
    return axes.index(axis)


def reshaped(use: Use, axis: int) -> int | None:
    """An axis stays if the result has one of its size, with as many elements after it."""
    before, after = use.shape, use.result
    wanted = before[axis], elements(before[axis + 1 :])
    same = (n for n, size in enumerate(after) if (size, elements(after[n + 1 :])) == wanted)
    return next(same, None)


def taken(use: Use, axis: int) -> int | None:
    """The axes of the indices take the place of the one that they pick from."""
    picked: int = use.args["axis"] % len(shape_of(use.args["x"]))
    if use.key == "indices":
        return picked + axis
    if axis == picked:
        return None
    return axis if axis < picked else none(use, axis)


def indexed(use: Use, axis: int) -> int | None:
    """The indices broadcast, and take the place of as many leading axes as there are of them."""
    picked = len(use.args["indices"])
    if use.key == "x":
        return None if axis < picked else none(use, axis)
    whole = len(shape_of(use.args["x"])) - picked
    return axis + len(use.result) - whole - len(use.shape)
