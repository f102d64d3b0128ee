"""Sums, extremes, softmax and norms."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from matloom.spec.model.fixed import CODE_MAX

from ..real import arithmetic, host, views
from ..real.arithmetic import add, affine, function, mul, total
from ..real.time_norms import standardized_in_time
from ..real.values import Unsupported, Value, fixed_size
from ..real.views import elements, move_axis, on_core, reshape
from .elementwise import extreme, lower_elementwise
from .table import Call, lowers

aten = torch.ops.aten


def _axes(x: Value, axes: Any) -> list[int]:
    axes = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted(axis % x.rank for axis in axes) if x.rank else []


def _on_host(call: Call, name: str, x: Value, axes: Any) -> Value:
    for axis in _axes(x, axes):
        x = host.reduce(name, call.kind, x, axis)
    return reshape(x, call.shape)


@lowers("sum", "mean")
def _sum(call: Call, x: Value, axes: Any = None, *_: Any) -> Value:
    if x.on_host:
        return _on_host(call, call.name, x, axes)
    return reshape(total(x, _axes(x, axes), mean=call.name == "mean"), call.shape)


@lowers("any", "all", "argmax", "argmin")
def _of_masks(call: Call, x: Value, axes: Any = None, *_: Any) -> Value:
    if not x.on_host:
        raise Unsupported("its result is not a real number")
    if call.kind == "bool" and (always := host.scalar(x)) is not None:
        return views.expand(host.constant(bool(always)), call.shape)
    if axes is None:
        x = reshape(x, [elements(x.shape)])
    if call.name == "argmin":
        return _on_host(call, "argmax", _reversed_order(x), axes)
    return _on_host(call, call.name, x, axes)


def _reversed_order(x: Value) -> Value:
    """The host finds only the place of the largest, so the smallest must become that."""
    return host.apply("subtract", "float", 0, x)


@lowers("amax", "amin", "max", "min")
def _extreme(call: Call, x: Value, axes: Any = None, *_: Any) -> Any:
    larger = "max" in call.name
    if isinstance(axes, Value):
        return extreme(call, x, axes, larger)
    if x.on_host:
        result = _on_host(call, "max" if larger else "min", x, axes)
    else:
        sign = 1.0 if larger else -1.0
        result = affine(x, sign)
        for axis in _axes(x, axes):
            result = arithmetic.largest(result, axis)
        result = reshape(affine(result, sign), call.shape)
    if len(call.shapes) != 2:
        return result
    if not x.on_host:
        return [result, None]  # The core finds no positions. That matters only if they are read.
    if x.rank == 0:
        return [result, host.constant(0)]
    [axis] = _axes(x, axes)
    ranked = x if larger else _reversed_order(x)
    return [result, reshape(host.reduce("argmax", "int", ranked, axis), call.shape)]


def _along(axis: int, x: Value, operation: Callable[[Value], Value]) -> Value:
    return move_axis(operation(move_axis(on_core(x), axis, -1)), -1, axis)


@lowers("softmax", "_softmax", "_safe_softmax", "special_softmax")
def _softmax(call: Call, x: Value, axis: int, *_: Any) -> Value:
    return _along(axis, x, arithmetic.softmax)


def _log_total(x: Value) -> Value:
    """log(sum(exp(x))) along the last axis: the peak, less the logarithm of its probability."""
    least = 1 / (x.shape[-1] if isinstance(x.shape[-1], int) else CODE_MAX)
    best = arithmetic.largest(arithmetic.softmax(x), -1)
    logarithm = function(aten.log.default, function(aten.clamp.default, best, least, 1.0))
    return add(arithmetic.largest(x, -1), logarithm, 1.0, -1.0)


def _log_probabilities(x: Value) -> Value:
    return add(x, _log_total(x), 1.0, -1.0)


@lowers("log_softmax", "_log_softmax")
def _log_softmax(call: Call, x: Value, axis: int, *_: Any) -> Value:
    return _along(axis, x, _log_probabilities)


@lowers("logsumexp")
def _log_sum(call: Call, x: Value, axes: list[int], *_: Any) -> Value:
    for axis in _axes(x, axes):
        x = _along(axis, x, _log_total)
    return reshape(x, call.shape)


@lowers("log")
def _logarithm(call: Call, x: Value) -> Value:
    """A small probability has too few bits for its logarithm, which the scores give instead."""
    inner = x["x"] if x.op == "permute" else x
    if inner.op != "softmax":
        return lower_elementwise(call, x)
    result = _log_probabilities(inner["x"])
    return result if inner is x else views.repeat_view(x, result)


def _centred(x: Value, axes: Sequence[int]) -> Value:
    return add(x, total(x, axes, mean=True), 1.0, -1.0)


@lowers("var", "std", "var_mean", "std_mean")
def _variance(call: Call, x: Value, *args: Any) -> Any:
    x, correction = on_core(x), call.options.get("correction")
    if call.target._overloadname == "default":
        args = (None, *args)
    if len(args) > 1:
        correction = int(args[1])
    axes = _axes(x, args[0])
    count = elements(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    squares = total(function(aten.square.default, _centred(x, axes)), axes)
    spread = arithmetic.divide(squares, count)
    spread = function(aten.sqrt.default, spread) if "std" in call.name else spread
    results = [reshape(each, call.shape) for each in (spread, total(x, axes, mean=True))]
    return results if "mean" in call.name else results[0]


@lowers("linalg_vector_norm", "norm")
def _length(call: Call, x: Value, order: Any = 2, axes: Any = None, *_: Any) -> Value:
    axes, order = _axes(x, axes), 2 if order is None else order
    if isinstance(order, str) or order < 1:
        raise Unsupported(f"its order is {order}")
    return reshape(_vector_length(x, order, axes), call.shape)


@lowers("linalg_norm")
def _any_length(call: Call, x: Value, order: Any, axes: Any, *_: Any) -> Value:
    if order not in (None, "fro") and len(_axes(x, axes)) > 1:
        raise Unsupported(f"it is a matrix norm of order {order}")
    return _length(call, x, 2 if order == "fro" else order, axes)


def _vector_length(x: Value, order: float, axes: Sequence[int]) -> Value:
    if order == 2:
        return function(aten.sqrt.default, total(function(aten.square.default, x), axes))
    sizes = function(aten.abs.default, x)
    if order == 1:
        return total(sizes, axes)
    if order == math.inf:
        return reduce(arithmetic.largest, axes, sizes)
    powers = total(function(aten.pow.Tensor_Scalar, sizes, order), axes)
    return function(aten.pow.Tensor_Scalar, powers, 1 / order)


@lowers("cdist", "_cdist_forward")
def _distances(call: Call, a: Value, b: Value, order: float, *_: Any) -> Value:
    a = reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
    b = reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _length(call, add(a, b, 1.0, -1.0), order, -1)


@lowers("cosine_similarity")
def _cosine(call: Call, a: Value, b: Value, axis: int, epsilon: float) -> Value:
    rank = max(a.rank, b.rank)
    a, b = (
        arithmetic.normalize(move_axis(views.with_rank(x, rank), axis, -1), epsilon**2, 1.0)
        for x in (a, b)
    )
    return reshape(total(mul(a, b), [-1]), call.shape)


def _standardized(x: Value, axes: int, epsilon: float, centre: bool) -> Value:
    """Give the last `axes` axes together a mean square of 1."""
    count = fixed_size(elements(x.shape[x.rank - axes :]))
    rows = reshape(on_core(x), (*x.shape[: x.rank - axes], count))
    rows = _centred(rows, [-1]) if centre else rows
    return reshape(arithmetic.normalize(rows, epsilon * count, math.sqrt(count)), x.shape)


def _scaled(x: Value, weight: Value | None, bias: Value | None, trailing: int = 0) -> Value:
    """x * weight + bias, where `trailing` axes follow those of the parameters."""
    for parameter, combine in ((weight, mul), (bias, add)):
        if parameter is not None:
            x = combine(x, reshape(parameter, parameter.shape + (1,) * trailing))
    return x


@lowers("layer_norm", "native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: list[int], weight: Any, bias: Any, epsilon: float, *_: Any
) -> Any:
    result = _scaled(_standardized(x, len(shape), epsilon, centre=True), weight, bias)
    return result if len(call.shapes) == 1 else [result, None, None]


@lowers("rms_norm")
def _rms_norm(call: Call, x: Value, shape: list[int], weight: Any, epsilon: float | None) -> Value:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    return _scaled(_standardized(x, len(shape), epsilon, centre=False), weight, None)


@lowers("group_norm")
def _group_norm(
    call: Call, x: Value, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any
) -> Value:
    if x.rank == 3 and x.shape[1] == groups and not isinstance(x.shape[2], int):
        standardized = standardized_in_time(move_axis(on_core(x), 1, 2), epsilon)
        return move_axis(_scaled(standardized, weight, bias), 2, 1)
    count = elements(x.shape[1:]) // groups
    grouped = reshape(x, (x.shape[0], groups, count))
    if isinstance(count, int) or call.varying.isdisjoint(count.free_symbols):
        result = _standardized(grouped, 1, epsilon, centre=True)
    else:
        result = move_axis(_standardized_columns(move_axis(on_core(grouped), 1, 2), epsilon), 2, 1)
    return _scaled(reshape(result, x.shape), weight, bias, x.rank - 2)


def _standardized_columns(x: Value, epsilon: float) -> Value:
    """Standardize along axis 1, however long, by a table of the inverse root."""
    centred = _centred(x, [1])
    variance = total(function(aten.square.default, centred), [1], mean=True)
    return mul(centred, function(aten.rsqrt.default, affine(variance, 1.0, epsilon)))


@lowers("batch_norm", "instance_norm", "_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    from_input, _, epsilon = (False, *rest) if len(rest) == 2 else rest[:3]
    if from_input and call.name == "instance_norm":
        return _group_norm(call, x, x.shape[1], weight, bias, epsilon)
    if from_input and mean is None:
        raise Unsupported(
            "it has no running statistics, as with track_running_stats=False, so it uses the "
            "statistics of the batch even in eval mode; give it running statistics"
        )
    if from_input:
        raise Unsupported(
            "it uses the statistics of the batch even in eval mode; pass it training=self.training"
        )
    if not (mean.is_constant and variance.is_constant):
        raise Unsupported("its running statistics depend on the input")
    gain = (variance["array"] + epsilon) ** -0.5
    x = _scaled(on_core(x), host.constant(gain), host.constant(-mean["array"] * gain), x.rank - 2)
    result = _scaled(x, weight, bias, x.rank - 2)
    return result if len(call.shapes) == 1 else [result, None, None]
