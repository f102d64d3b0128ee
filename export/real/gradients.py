"""Backpropagation through the real graph: how a change in an operand reaches an output."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .evaluate import applied
from .values import Array, Value

#: An operator's arguments, with arrays and numbers in place of values and sizes.
Arguments = Mapping[str, Any]
Gradients = Iterator[tuple[Value, Array]]


def of_operands(value: Value, args: Arguments, result: Array, gradient: Array) -> Gradients:
    """Yield each operand with its gradient, given that of the result. A table is not served."""
    if value.op == "concat":
        ends = np.cumsum([part.shape[args["axis"]] for part in args["parts"]])
        yield from zip(value["parts"], np.split(gradient, ends[:-1], args["axis"]), strict=True)
    elif value.op in _RULES:
        for name, found in _RULES[value.op](args, result, gradient).items():
            yield value[name], _summed_to(found, args[name].shape)
    elif value.op in ("slice", "windows", "take"):
        yield value["x"], _scattered(value.op, args, gradient)


def of_table(table: Value, x: Array, gradient: Array, step: Array) -> Array:
    """Return the gradient of a table's operand, by the function's slope over one `step` of it.

    That is finite at a pole or a jump, and is the slope that a rounding error meets.
    """
    formula, step = table["formula"], np.broadcast_to(step, x.shape)
    rise = np.array(formula(x + step / 2) - formula(x - step / 2))
    # At the edge of its domain, the function has only one side.
    for side in (step, -step):
        at_edge = ~np.isfinite(rise)
        near = x[at_edge] + side[at_edge] / 4
        rise[at_edge] = (formula(near + side[at_edge]) - formula(near)) * np.sign(side[at_edge])
    return np.asarray(gradient * np.nan_to_num(rise / step, posinf=0, neginf=0), np.float32)


def _times(gradient: Array, gain: Array) -> Array:
    return gradient if np.all(gain == 1) else gradient * gain.astype(np.float32)


def _linear(args: Arguments, _: Array, gradient: Array) -> dict[str, Array]:
    weight, groups = args["weight"], args["groups"]
    parts = _times(gradient, args["gain"]).reshape(-1, groups, len(weight) // groups)
    terms = parts.swapaxes(0, 1) @ weight.reshape(groups, -1, weight.shape[1])
    return {"x": terms.swapaxes(0, 1).reshape(args["x"].shape)}


def _matmul(args: Arguments, _: Array, gradient: Array) -> dict[str, Array]:
    gradient = _times(gradient, args["gain"])
    return {"a": gradient @ args["b"].swapaxes(-1, -2), "b": args["a"].swapaxes(-1, -2) @ gradient}


def _add(args: Arguments, _: Array, gradient: Array) -> dict[str, Array]:
    return {name: _times(gradient, args[f"gain_{name}"]) for name in "ab"}


def _mul(args: Arguments, _: Array, gradient: Array) -> dict[str, Array]:
    gradient = _times(gradient, args["gain"])
    return {"a": gradient * args["b"], "b": gradient * args["a"]}


def _maximum(args: Arguments, _: Array, gradient: Array) -> dict[str, Array]:
    first_wins = args["a"] >= args["b"]
    return {"a": gradient * first_wins, "b": gradient * ~first_wins}


def _softmax(args: Arguments, result: Array, gradient: Array) -> dict[str, Array]:
    shared = (gradient * result).sum(axis=-1, keepdims=True)
    return {"x": _times(result * (gradient - shared), args["gain"])}


def _normalize(args: Arguments, _: Array, gradient: Array) -> dict[str, Array]:
    x, gradient = args["x"], _times(gradient, args["gain"])
    length = np.sqrt(np.square(x, dtype=np.float64).sum(axis=-1, keepdims=True) + args["epsilon"])
    length = np.where(length > 0, length, np.inf).astype(np.float32)
    direction = x / length
    along = (gradient * direction).sum(axis=-1, keepdims=True)
    return {"x": (gradient - direction * along) / length}


def _unchanged(args: Arguments, _: Array, gradient: Array) -> dict[str, Array]:
    return {"x": gradient}


_RULES: dict[str, Callable[[Arguments, Array, Array], dict[str, Array]]] = {
    "linear": _linear,
    "matmul": _matmul,
    "add": _add,
    "mul": _mul,
    "maximum": _maximum,
    "softmax": _softmax,
    "normalize": _normalize,
    "affine": lambda args, _, gradient: {"x": _times(gradient, args["gain"])},
    "reshape": lambda args, _, gradient: {"x": gradient.reshape(args["x"].shape)},
    "permute": lambda args, _, gradient: {"x": gradient.transpose(np.argsort(args["axes"]))},
    "expand": _unchanged,
    "round": _unchanged,
    "carry": _unchanged,
}


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo a broadcast."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    spread = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(gradient.sum(axis=spread)).reshape(shape)


def _scattered(op: str, args: Arguments, gradient: Array) -> Array:
    """Add each gradient to the element that an operator picked along its axis."""
    x = args["x"]
    axis = args["axis"] % x.ndim
    picked = applied(op, {**args, "x": np.arange(x.shape[axis]), "axis": 0})
    found = np.zeros(x.shape, np.float32)
    before = (slice(None),) * axis
    if op == "take":
        np.add.at(found, (*before, picked), gradient)
    elif op == "slice":
        found[(*before, picked)] = gradient
    else:
        for tap in range(args["size"]):
            found[(*before, picked[:, tap])] += gradient[..., tap]
    return found
