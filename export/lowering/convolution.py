"""Convolution and pooling. Both work with the channels last, where the array wants them.

Each permutes its operand and its result. Between two layers the permutations cancel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..real import arithmetic, host, views
from ..real.arithmetic import add, affine
from ..real.values import Size, Unsupported, Value, fixed_size
from ..real.views import elements, move_axis, narrow, on_core, reshape, resized
from .shapes import pad
from .table import Call, lowers

functional = torch.nn.functional

#: A larger average pool is done one axis at a time, which takes fewer weights.
_MOST_TAPS = 64


def _each(setting: int | Sequence[int], count: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * count if len(values) == 1 else values


def _channels_last(
    call: Call, x: Value, count: int, along: Callable[[Value, int, int, Size], Value]
) -> Value:
    """Apply along(x, axis, n, size of the result) to the nth of `count` spatial axes in turn."""
    first = x.rank - count - 1
    x = move_axis(on_core(x), first, -1)
    for n in range(count):
        x = along(x, first + n, n, call.shape[n - count])
    return move_axis(x, -1, first)


@lowers("conv1d", "conv2d", "conv3d", "convolution")
def _convolution(
    call: Call, x: Value, weight: Value, bias: Any, stride: Any, padding: Any, *rest: Any
) -> Value:
    dilation, groups = rest[0], rest[-1]
    if call.name == "convolution" and rest[1]:
        return _transposed(call, x, weight, bias, stride, padding, rest[2], groups, dilation)
    kernel = weight.shape[2:]
    dilation = _each(dilation, len(kernel))
    reach = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
    if isinstance(padding, str):
        margins = [(n // 2, n - n // 2) if padding == "same" else (0, 0) for n in reach]
    else:
        margins = [(n, n) for n in _each(padding, len(kernel))]
    first = x.rank - len(kernel) - 1
    x = move_axis(on_core(x), first, -1)
    for n, (before, after) in enumerate(margins):
        x = pad(x, first + n, before, after, "constant")
    return _correlate(call, x, weight, bias, _each(stride, len(kernel)), dilation, groups)


def _correlate(
    call: Call,
    x: Value,
    weight: Value,
    bias: Any,
    stride: Any,
    dilation: Any,
    groups: int,
    exact: bool = False,
) -> Value:
    """Slide the kernel over `x`, which is padded and has its channels last."""
    if not weight.is_constant:
        raise Unsupported("its kernel is not a constant")
    outputs, _, *kernel = weight.shape
    channel = x.rank - 1
    first = channel - len(kernel)
    # The scheduler slides kernels of one or two axes. One tap is a plain layer, if it is ungrouped.
    slides = len(kernel) < 3 and (groups > 1 or elements(kernel) > 1)
    for n, size in enumerate(kernel):
        count = call.shape[first + 1 + n]
        x = views.windows(x, first + n, size, stride[n], dilation[n], count, whole=slides)
    places = x.shape[:channel]
    if groups > 1 and slides:
        matrix = weight["array"].reshape(outputs, -1)
        patches = reshape(x, (*places, groups * matrix.shape[1]))
        result = arithmetic.linear(patches, matrix, exact=exact, groups=groups)
        return move_axis(result if bias is None else add(result, bias), -1, first)

    patches = move_axis(x, channel, -1)
    matrix = np.moveaxis(weight["array"], 1, -1).reshape(outputs, -1)
    if groups == 1:
        patches = reshape(patches, (*places, matrix.shape[1]))
        result = arithmetic.linear(patches, matrix, exact=exact)
    else:
        patches = reshape(patches, (elements(places), elements(kernel), groups, weight.shape[1]))
        patches = reshape(move_axis(patches, 2, 0), (groups, elements(places), matrix.shape[1]))
        matrices = host.constant(matrix.reshape(groups, outputs // groups, -1).swapaxes(1, 2))
        result = reshape(move_axis(arithmetic.matmul(patches, matrices), 0, 1), (*places, outputs))
    return move_axis(result if bias is None else add(result, bias), -1, first)


@lowers("conv_transpose1d", "conv_transpose2d")
def _transposed(call: Call, x: Value, weight: Value, bias: Any, *geometry: Any) -> Value:
    """A convolution, with the kernel reversed, of the input with zeros between its elements."""
    if not weight.is_constant:
        raise Unsupported("its kernel is not a constant")
    count, groups = weight.rank - 2, geometry[3]
    stride, padding, extra, dilation = (_each(geometry[n], count) for n in (0, 1, 2, 4))
    first = x.rank - count - 1
    x = move_axis(on_core(x), first, -1)
    for n, size in enumerate(weight.shape[2:]):
        axis, length = first + n, x.shape[first + n]
        apart = reshape(x, resized(x.shape, axis, length, 1))
        apart = pad(apart, axis + 1, 0, stride[n] - 1, "constant")
        x = reshape(apart, resized(x.shape, axis, length * stride[n]))
        margin = dilation[n] * (size - 1) - padding[n]
        x = pad(x, axis, margin, margin + extra[n] - (stride[n] - 1), "constant")
    kernel = np.flip(weight["array"], tuple(range(2, weight.rank)))
    kernel = kernel.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    kernel = kernel.reshape(-1, *kernel.shape[2:])
    return _correlate(call, x, host.constant(kernel), bias, [1] * count, dilation, groups)


def _spatial_axes(call: Call) -> int:
    return int(next(character for character in call.name if character.isdigit()))


@lowers("max_pool1d", "max_pool2d", "max_pool3d", "max_pool2d_with_indices")
def _max_pool(
    call: Call, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Any:
    count = _spatial_axes(call)
    kernel, stride, padding, dilation = (
        _each(setting, count) for setting in (kernel, stride or kernel, padding, dilation)
    )

    def along(x: Value, axis: int, n: int, size: Size) -> Value:
        after = padding[n] + (stride[n] - 1 if ceil else 0)
        if after and dilation[n] > 1:
            raise Unsupported("it is both dilated and padded")
        # A copy of the edge never wins over the edge, which is in the same window.
        x = pad(x, axis, padding[n], after, "replicate")
        result = narrow(x, axis, 0, size, stride[n])
        for offset in range(1, kernel[n]):
            result = arithmetic.maximum(
                result, narrow(x, axis, offset * dilation[n], size, stride[n])
            )
        return result

    result = _channels_last(call, x, count, along)
    return result if len(call.shapes) == 1 else [result, None]


@lowers("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, x: Value, _: Any) -> list[Value | None]:
    def along(x: Value, axis: int, n: int, size: Size) -> Value:
        if size == 1:
            return arithmetic.largest(x, axis)
        length, size = fixed_size(x.shape[axis]), fixed_size(size)
        spans = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        parts = [arithmetic.largest(narrow(x, axis, a, b - a), axis) for a, b in spans]
        return views.concat(parts, axis)

    return [_channels_last(call, x, _spatial_axes(call), along), None]


def _mixed(x: Value, axis: int, mix: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    """Apply a linear map of one axis, given as the torch function that does it to [1, C, L]."""
    length = fixed_size(x.shape[axis])
    matrix = mix(torch.eye(length)[None])[0].T.numpy()
    if np.all(matrix.max(axis=1) == 1):
        return views.take(x, host.constant(matrix.argmax(axis=1)), axis)
    flat = reshape(x, (*x.shape[: axis + 1], elements(x.shape[axis + 1 :])))
    mixed = arithmetic.weighted_sum(host.constant(matrix), flat)
    return reshape(mixed, resized(x.shape, axis, len(matrix)))


def _window_means(
    call: Call, x: Value, kernel: list[int], stride: list[int], padding: list[int]
) -> Value | None:
    """Return an average pool as one mean or as a depthwise layer, if it can be either."""
    count = len(kernel)
    first = x.rank - count - 1
    channels = x.shape[first]
    if list(x.shape[first + 1 :]) == kernel and not any(padding):
        return _mean_of_all(call, x, count)
    if count > 2 or not isinstance(channels, int) or elements(kernel) > _MOST_TAPS:
        return None
    x = move_axis(on_core(x), first, -1)
    for n, margin in enumerate(padding):
        x = pad(x, first + n, margin, margin, "constant")
    ones = host.constant(np.ones((channels, 1, *kernel)))
    sums = _correlate(call, x, ones, None, stride, [1] * count, channels, exact=True)
    return affine(sums, 1 / elements(kernel))


def _mean_of_all(call: Call, x: Value, count: int) -> Value:
    channels_last = move_axis(on_core(x), -count - 1, -1)
    return reshape(arithmetic.total(channels_last, range(-count - 1, -1), True), call.shape)


@lowers("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _average_pool(
    call: Call, x: Value, kernel: Any, stride: Any, padding: Any, ceil: bool, *rest: Any
) -> Value:
    count = _spatial_axes(call)
    kernel, stride, padding = (_each(s, count) for s in (kernel, stride or kernel, padding))
    count_padding, divisor = (*rest, None)[:2]
    if divisor:
        raise Unsupported("it has a divisor_override")
    if not ceil and (count_padding or not any(padding)):
        if means := _window_means(call, x, kernel, stride, padding):
            return means

    def along(x: Value, axis: int, n: int, size: Size) -> Value:
        regular = not ceil and (count_padding or not padding[n])
        if not regular or (kernel[n] > 3 and isinstance(size, int)):
            settings = kernel[n], stride[n], padding[n], ceil, count_padding
            return _mixed(x, axis, lambda unit: functional.avg_pool1d(unit, *settings))
        x = pad(x, axis, padding[n], padding[n], "constant")
        result = narrow(x, axis, 0, size, stride[n])
        for offset in range(1, kernel[n]):
            result = add(result, narrow(x, axis, offset, size, stride[n]))
        return affine(result, 1 / kernel[n])

    return _channels_last(call, x, count, along)


@lowers("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "_adaptive_avg_pool2d")
def _adaptive_average_pool(call: Call, x: Value, _: Any) -> Value:
    count = _spatial_axes(call)
    if elements(call.shape[-count:]) == 1:
        return _mean_of_all(call, x, count)
    sizes = list(zip(x.shape[-count:], call.shape[-count:], strict=True))
    if all(isinstance(old + new, int) and old % new == 0 for old, new in sizes):
        kernel = [old // new for old, new in sizes]
        if elements(kernel) > 1 and (means := _window_means(call, x, kernel, kernel, [0] * count)):
            return means

    def along(x: Value, axis: int, n: int, size: Size) -> Value:
        if size == x.shape[axis]:
            return x
        return _mixed(x, axis, lambda unit: functional.adaptive_avg_pool1d(unit, fixed_size(size)))

    return _channels_last(call, x, count, along)


@lowers("upsample_nearest1d", "upsample_nearest2d", "upsample_linear1d", "upsample_bilinear2d")
def _upsample(call: Call, x: Value, _: Any, *rest: Any) -> Value:
    count, linear = _spatial_axes(call), "linear" in call.name
    factors = (
        rest[linear:] if call.target._overloadname == "default" else rest[-1] or [None] * count
    )
    if x.on_host and not linear and not any(factors):
        return _nearest_on_host(call, x, count)
    target = torch.ops.aten.upsample_linear1d if linear else torch.ops.aten.upsample_nearest1d

    def along(x: Value, axis: int, n: int, size: Size) -> Value:
        return _mixed(
            x,
            axis,
            lambda unit: target.default(unit, [fixed_size(size)], *rest[:linear], factors[n]),
        )

    return _channels_last(call, x, count, along)


def _nearest_on_host(call: Call, x: Value, count: int) -> Value:
    """Resize a mask, at any sizes. As in torch, the places are computed in float32."""
    for axis in range(x.rank - count, x.rank):
        stride = host.apply("divide", "float", x.shape[axis], call.shape[axis])
        places = host.cast(host.arange(call.shape[axis]), "float")
        sources = host.apply("floor", "int", host.apply("multiply", "float", places, stride))
        x = views.take(x, sources, axis)
    return x
