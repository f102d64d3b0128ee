"""The real graph evaluated in floating point, for calibration and for checking it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch

from matloom.spec.model import operators
from matloom.spec.model.catalog import OPERATORS
from matloom.spec.model.graph import FALLBACK
from matloom.spec.model.prepare import DTYPES

from .recurrence import RECURRENCE, previous_states
from .values import Array, Value, order, substitute, transform, values_in

#: The input, and the axis of it, that each free dimension is read from.
Dimensions = Mapping[sympy.Symbol, tuple[str, int]]
Inputs = Mapping[str, Array]


def _scaled(x: Array, gain: Array, bias: Array | None = None) -> Array:
    x = x if np.all(gain == 1) else x * gain.astype(np.float32)
    return x if bias is None or not bias.any() else x + bias.astype(np.float32)


def _linear(x: Array, weight: Array, gain: Array, bias: Array, exact: bool, groups: int) -> Array:
    parts = x.reshape(-1, groups, weight.shape[1]).swapaxes(0, 1)
    blocks = weight.reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
    rows = (parts @ blocks).swapaxes(0, 1).reshape(-1, len(weight))
    return _scaled(rows, gain, bias).reshape(*x.shape[:-1], len(weight))


def _softmax(x: Array, keep: Array | None, gain: Array) -> Array:
    x = _scaled(x, gain) if keep is None else np.where(keep != 0, _scaled(x, gain), -np.inf)
    peak = x.max(axis=-1, keepdims=True)
    powers = np.exp(x - np.where(peak == -np.inf, 0, peak))
    return np.asarray(powers / np.maximum(powers.sum(axis=-1, keepdims=True), 1))


def _normalize(x: Array, epsilon: float, gain: Array) -> Array:
    length = np.sqrt(np.square(x, dtype=np.float64).sum(axis=-1, keepdims=True) + epsilon)
    return _scaled(x / np.where(length > 0, length, 1).astype(np.float32), gain)


def _take(x: Array, indices: Array, axis: int) -> Array:
    operators.check_indices(indices, x.shape[axis])
    return np.asarray(np.take(x, indices, axis=axis))


def _fallback(target: Any, args: Any, kwargs: Any) -> list[Array]:
    args, kwargs = transform(
        (args, kwargs), lambda leaf: torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf
    )
    result = target(*args, **kwargs)
    return [each.numpy() for each in ([result] if isinstance(result, torch.Tensor) else result)]


_OPS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "matmul": lambda a, b, gain, counted: _scaled(a @ b, gain),
    "add": lambda a, b, gain_a, gain_b: _scaled(a, gain_a) + _scaled(b, gain_b),
    "mul": lambda a, b, gain: _scaled(a * b, gain),
    "maximum": lambda a, b: np.maximum(a, b),
    "largest": lambda x, axis: x.max(axis=axis, keepdims=True),
    "affine": _scaled,
    "table": lambda x, formula: formula(x),
    "round": lambda x: np.rint(x),
    "softmax": _softmax,
    "normalize": _normalize,
    "embedding": lambda table, ids, gain: _scaled(_take(table, ids, 0), gain),
    "fill": lambda x, keep, value: np.where(keep, x, np.float32(value)),
    "quantize": lambda x, role, offset=None: x if offset is None else x - offset,
    "dequantize": lambda x, offset=None: x if offset is None else x + offset,
    "put": lambda x, state, offset=None: x if offset is None else x + offset,
    RECURRENCE: previous_states,
    "previous": lambda states, number: states[number],
    "carry": lambda x, previous, initial: x,
    "constant": lambda values: values,
    "concat": operators.concat,
    "take": _take,
    FALLBACK: _fallback,
}


def applied(op: str, args: Mapping[str, Any]) -> Any:
    """Return an operator's result, given arrays and numbers for its arguments."""
    return (_OPS.get(op) or OPERATORS[op].function)(**args)


def number(expression: sympy.Basic, sizes: Mapping[sympy.Symbol, int]) -> Any:
    result = expression.xreplace({symbol: sympy.Integer(n) for symbol, n in sizes.items()})
    if isinstance(result, sympy.logic.boolalg.BooleanAtom):
        return bool(result)
    return int(result) if isinstance(result, sympy.Integer) else float(result)


def sizes_of(inputs: Inputs, dimensions: Dimensions) -> dict[sympy.Symbol, int]:
    return {symbol: inputs[name].shape[axis] for symbol, (name, axis) in dimensions.items()}


def evaluate(
    roots: Any,
    inputs: Inputs,
    dimensions: Dimensions,
    observe: Callable[[Value, Any], None] | None = None,
) -> Any:
    """Return the nested `roots` with an array in place of each value."""
    values, results = order(roots), dict.fromkeys(values_in(roots))
    for value, array in zip(values, one_by_one(values, inputs, dimensions), strict=True):
        if observe:
            with np.errstate(all="ignore"):
                observe(value, array)
        if value in results:
            results[value] = array
    return substitute(roots, results)


def one_by_one(values: Sequence[Value], inputs: Inputs, dimensions: Dimensions) -> Iterator[Any]:
    """Yield the array of each value. They come in `order`, and are kept only while needed."""
    sizes = sizes_of(inputs, dimensions)
    last_use = {operand: value for value in values for operand in value.operands}
    known: dict[Any, Any] = {}
    result: Any

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, sympy.Basic) and leaf not in known:
            known[leaf] = number(leaf, sizes)
        return known[leaf] if isinstance(leaf, Value | sympy.Basic) else leaf

    for value in values:
        args = transform(value.args, resolve)
        with np.errstate(all="ignore"):
            if value.op == "input":
                result = np.asarray(inputs[args["name"]])
                if result.dtype != np.float64 or value.kind != "float":
                    result = result.astype(DTYPES[value.kind], copy=False)
            elif value.op == "state":
                result = inputs.get(args["name"], args["initial"]) - args.get("offset", 0)
            else:
                result = applied(value.op, args)
            result = result if value.on_host else np.asarray(result, np.float32)
        if value in last_use:
            known[value] = result
        for operand in value.operands:
            if last_use[operand] == value:
                known.pop(operand, None)
        yield result
