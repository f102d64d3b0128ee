"""The arithmetic of the real graph. Each function returns the cheapest form that it can see.

| Operator    | Result                                                      |
| ----------- | ----------------------------------------------------------- |
| `linear`    | (x @ weight.T) * gain + bias                                |
| `matmul`    | (a @ b) * gain                                              |
| `add`       | a * gain_a + b * gain_b                                     |
| `mul`       | a * b * gain                                                |
| `maximum`   | the larger of a and b                                       |
| `largest`   | the maximum along an axis                                   |
| `affine`    | x * gain + bias                                             |
| `table`     | formula(x)                                                  |
| `round`     | x rounded to an integer, of at most `ROUND_LIMIT`           |
| `softmax`   | softmax(x * gain) along the last axis, where `keep` is set  |
| `normalize` | x / sqrt(sum(x**2) + epsilon) * gain along the last axis    |
| `embedding` | table[ids] * gain                                           |
| `fill`      | x where the host value `keep` is set, and `value` elsewhere |
| `state`     | a buffer, as the call before left it                        |
| `put`       | x, which is also that `state` in the next call              |

A gain or a bias is a float64 array of one number, or of one for each channel of the last axis.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from . import host, views
from .formula import Formula
from .values import Array, Size, Unsupported, Value, fixed_size, identity
from .views import compact, expand, on_core, reshape

ONE, ZERO = np.ones(()), np.zeros(())
ROUND_LIMIT = 511


def channels(values: ArrayLike) -> Array:
    """Return a gain or a bias as one number where all channels agree, else as a vector."""
    array = np.asarray(values, np.float64).reshape(-1)
    return array[:1].reshape(()) if np.all(array == array[0]) else array


def activation(op: str, shape: Sequence[Size], **args: Any) -> Value:
    return Value(op, args, shape, "float")


def stored_weight(value: Value) -> Array | None:
    return value.args.get({"linear": "weight", "embedding": "table"}.get(value.op, ""))


def stored_weights(values: Sequence[Value]) -> Counter[Any]:
    """Count the operators that use each weight, by its `identity`."""
    weights = map(stored_weight, values)
    return Counter(identity(weight) for weight in weights if weight is not None)


def operand(x: Any) -> Value:
    """Return a number or a size as a host value."""
    return x if isinstance(x, Value) else host.cast(x, "float")


def peel_gain(x: Value, uniform: bool = False) -> tuple[Value, Array]:
    """Split off a factor that the caller can absorb: per channel, unless `uniform`."""
    if x.op == "affine" and not x["bias"].any() and (x["gain"].size == 1 or not uniform):
        return x["x"], x["gain"]
    return x, ONE


def affine(x: Value, gain: ArrayLike = 1.0, bias: ArrayLike = 0.0) -> Value:
    x, gain, bias = on_core(x), channels(gain), channels(bias)
    # A scalar step after a step by channel stays apart: it may be the start of a table.
    if x.op == "affine" and (gain.size * bias.size > 1 or x["gain"].size * x["bias"].size == 1):
        return merged_affine(x, gain, bias)
    if np.all(gain == 1) and not bias.any() and x.kind == "float":
        return x
    return activation("affine", x.shape, x=x, gain=gain, bias=bias)


def merged_affine(x: Value, gain: Array, bias: Array) -> Value:
    """Return x * gain + bias, for an `x` that is itself an `affine`."""
    return affine(x["x"], x["gain"] * gain, x["bias"] * gain + bias)


def as_formula(x: Value) -> tuple[Value, Formula]:
    """Write an activation as a function of each element of the earliest value possible."""
    if x.op == "table":
        return x["x"], x["formula"]
    if x.op == "affine" and x["gain"].size == x["bias"].size == 1:
        root, formula = as_formula(x["x"])
        return root, formula.affine(x["gain"].item(), x["bias"].item())
    return x, Formula()


def table(root: Value, formula: Formula, kind: str = "float") -> Value:
    small = compact(root)
    return expand(Value("table", {"x": small, "formula": formula}, small.shape, kind), root.shape)


def function(target: Any, x: Value, *args: Any, kind: str = "float") -> Value:
    """Apply an elementwise aten operator to an activation and to numbers."""
    root, formula = as_formula(on_core(x))
    return table(root, Formula.call(target, formula, *args), kind)


def _channel_constant(x: Value, other: Value) -> Array | None:
    """Return a constant that varies along the last axis alone, as `other` does, or None."""
    if x.is_constant and views.elements(x.shape[:-1]) == 1:
        if x.shape[-1:] in ((), (1,), other.shape[-1:]):
            return channels(x["array"])
    number = host.scalar(x)
    return None if number is None else channels(number)


def add(a: Any, b: Any, gain_a: ArrayLike = 1.0, gain_b: ArrayLike = 1.0) -> Value:
    a, b = operand(a), operand(b)
    shape = host.broadcast(a.shape, b.shape)
    if a.on_host and not b.on_host:
        a, b, gain_a, gain_b = b, a, gain_b, gain_a
    a, b = compact(a), compact(b)
    if (bias := _channel_constant(b, a)) is not None:
        return expand(affine(a, gain_a, bias * gain_b), shape)
    (a, inner_a), (b, inner_b) = peel_gain(on_core(a)), peel_gain(on_core(b))
    gains = {"gain_a": channels(inner_a * gain_a), "gain_b": channels(inner_b * gain_b)}
    return expand(activation("add", host.broadcast(a.shape, b.shape), a=a, b=b, **gains), shape)


def mul(a: Any, b: Any, gain: ArrayLike = 1.0) -> Value:
    a, b = operand(a), operand(b)
    shape = host.broadcast(a.shape, b.shape)
    if a.on_host and not b.on_host:
        a, b = b, a
    a, b = compact(a), compact(b)
    if (factor := _channel_constant(b, a)) is not None:
        return expand(affine(a, factor * gain), shape)
    (a, inner_a), (b, inner_b) = peel_gain(on_core(a)), peel_gain(on_core(b))
    gain = channels(inner_a * inner_b * gain)
    return expand(activation("mul", host.broadcast(a.shape, b.shape), a=a, b=b, gain=gain), shape)


def divide(a: Any, b: Any) -> Value:
    b = operand(b)
    if (number := host.scalar(b)) not in (None, 0):
        return expand(mul(a, host.constant(1.0), 1 / number), host.broadcast(a.shape, b.shape))
    if b.on_host:
        return mul(a, host.apply("divide", "float", 1.0, b))
    return mul(a, function(torch.ops.aten.reciprocal.default, b))


def maximum(a: Any, b: Any) -> Value:
    a, b = on_core(operand(a)), on_core(operand(b))
    return activation("maximum", host.broadcast(a.shape, b.shape), a=a, b=b)


def fill(x: Value, keep: Value, value: float) -> Value:
    if value == 0:
        return mul(x, keep)
    shape = host.broadcast(x.shape, keep.shape)
    return activation("fill", shape, x=expand(x, shape), keep=keep, value=float(value))


def linear(
    x: Value, weight: Array, bias: ArrayLike = 0.0, exact: bool = False, groups: int = 1
) -> Value:
    """With `exact`, the weights define an operator, and get all the bits that they need.

    `groups` is as in `operators.linear`.
    """
    if not weight.size:
        raise Unsupported("its weight is empty")
    x = reshape(on_core(x), (*x.shape[:-1], groups * weight.shape[1]))  # which fixes the width
    x, gain = peel_gain(x, uniform=True)
    args = {"weight": weight.astype(np.float32, copy=False), "bias": channels(bias)}
    shape = (*x.shape[:-1], len(weight))
    return activation("linear", shape, x=x, gain=gain, exact=exact, groups=groups, **args)


def weighed(layer: Value, weight: Array, terms: Array) -> Array:
    """Return weight @ terms, for a matrix like a layer's own, and a vector like a row of its x."""
    if layer["groups"] == 1:
        return np.asarray(weight @ terms)
    blocks = weight.reshape(layer["groups"], -1, weight.shape[1])
    return np.asarray(blocks @ terms.reshape(layer["groups"], -1, 1)).reshape(-1)


def matmul(a: Value, b: Value, counted: bool = True) -> Value:
    """For operands of two or more axes. A sum or a pool is not `counted` as products."""
    (a, inner_a), (b, inner_b) = peel_gain(on_core(a), uniform=True), peel_gain(on_core(b))
    shape = (*host.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return activation("matmul", shape, a=a, b=b, gain=channels(inner_a * inner_b), counted=counted)


def softmax(x: Value) -> Value:
    """Along the last axis. `masks` finds `keep` later, when it can look at the calibration."""
    return activation("softmax", x.shape, x=on_core(x), keep=None, gain=ONE)


def normalize(x: Value, epsilon: float, gain: ArrayLike) -> Value:
    x, inner = peel_gain(on_core(x), uniform=True)
    if inner == 0:
        return affine(x, 0.0)
    epsilon, gain = float(epsilon / inner**2), channels(np.sign(inner) * gain)
    return activation("normalize", x.shape, x=x, epsilon=epsilon, gain=gain)


def total(x: Value, axes: Sequence[int], mean: bool = False) -> Value:
    """Sum or average an activation over axes, which are left with a size of 1."""
    axes = sorted(axis % x.rank for axis in axes)
    count = views.elements(x.shape[axis] for axis in axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if count == 1:
        return x
    if axes == [x.rank - 1] and x.op == "table" and _is_even(x["formula"]):
        count = fixed_size(count)  # most likely a norm, which needs it
    if axes == [x.rank - 1] and isinstance(count, int):
        return affine(linear(x, np.ones((1, count)), exact=True), 1 / count if mean else 1.0)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    outer, width = [x.shape[axis] for axis in kept[:-1]], x.shape[kept[-1]] if kept else 1

    def arrange(value: Value) -> Value:
        return views.permute(value, kept[:-1] + axes + kept[-1:])

    weights = expand(host.constant(1.0), (1, count))
    if kept and x.op == "mul" and (masked := _weighted(x, kept[-1])):
        x, mask = masked
        mask = arrange(expand(mask, views.resized(x.shape, kept[-1], 1)))
        weights = reshape(host.cast(mask, "float"), (*outer, 1, count))
    summed = weighted_sum(weights, reshape(arrange(x), (*outer, count, width)))
    return reshape(divide(summed, count) if mean else summed, shape)


def _is_even(formula: Formula) -> bool:
    points = np.array([0.3, 1.7])
    return bool(np.allclose(formula(points), formula(-points), atol=0))


def _weighted(product: Value, channel_axis: int) -> tuple[Value, Value] | None:
    """Split a product into an activation and host weights that all its channels share."""
    for x, other in ((product["a"], product["b"]), (product["b"], product["a"])):
        if x.shape == product.shape and (weights := views.host_source(other)) is not None:
            weights = views.with_rank(weights, x.rank)
            if weights.shape[channel_axis] == 1:
                return affine(x, product["gain"]), weights
    return None


def weighted_sum(weights: Value, x: Value) -> Value:
    """weights @ x, for host weights."""
    return matmul(weights if weights.is_constant else views.send(weights, "weights"), x, False)


def largest(x: Value, axis: int) -> Value:
    """The maximum along an axis. `extremes` makes a tree of it, once `masks` has seen it."""
    if x.shape[axis] == 1:
        return x
    return activation("largest", views.resized(x.shape, axis, 1), x=x, axis=axis % x.rank)
