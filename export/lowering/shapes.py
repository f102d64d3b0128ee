"""Operators that rearrange a tensor, or that make one from a shape."""

from typing import Any

import numpy as np
import sympy
import torch

from ..real import arithmetic, host, views
from ..real.values import Size, Unsupported, Value, fixed_size
from ..real.views import concat, expand, narrow, permute, reshape, resized
from .table import Call, lowers

#: A reflection of up to this many places is a slice for each, which any core can do. A longer one,
#: as `torch.stft` makes, is one lookup, which needs the vector unit.
_MOST_SLICES = 64


@lowers("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel")
@lowers("squeeze", "unsqueeze", "view_copy")
def _reshape(call: Call, x: Value, *args: Any) -> Value:
    if call.kind != x.kind or call.target._overloadname == "dtype":
        raise Unsupported("it reinterprets bits")
    return reshape(x, call.shape)


@lowers("expand", "expand_as", "broadcast_to")
def _expand(call: Call, x: Value, *_: Any) -> Value:
    return expand(x, call.shape)


@lowers("permute")
def _permute(call: Call, x: Value, axes: list[int]) -> Value:
    return permute(x, axes)


@lowers("transpose", "swapaxes", "swapdims", "t", "mT")
def _transpose(call: Call, x: Value, first: int = -1, second: int = -2) -> Value:
    if x.rank < 2:
        return x
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


@lowers("movedim", "moveaxis")
def _move_axes(call: Call, x: Value, sources: Any, destinations: Any) -> Value:
    moved = torch.empty(tuple(range(x.rank))).movedim(sources, destinations)
    return permute(x, moved.shape)


@lowers("numpy_T")
def _reverse_axes(call: Call, x: Value) -> Value:
    return permute(x, reversed(range(x.rank)))


@lowers("slice")
def _slice(call: Call, x: Value, axis: int, start: Size, stop: Size, step: int) -> Value:
    stop = None if isinstance(stop, int) and stop >= 1 << 62 else stop
    return views.slice_(x, axis, start, stop, fixed_size(step), call.shape[axis])


def _from_start(position: Size, size: Size) -> Size:
    return position + size if sympy.sympify(position).is_negative else position


@lowers("narrow")
def _narrow(call: Call, x: Value, axis: int, start: Size, size: Size) -> Value:
    if isinstance(start, Value):
        raise Unsupported("its start is a tensor")
    return narrow(x, axis, _from_start(start, x.shape[axis]), size)


@lowers("select")
def _select(call: Call, x: Value, axis: int, position: Size) -> Value:
    return reshape(narrow(x, axis, _from_start(position, x.shape[axis]), 1), call.shape)


@lowers("split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk")
def _split(call: Call, x: Value, sections: Any, axis: int) -> list[Value]:
    parts, start = [], 0
    for shape in call.shapes:
        parts.append(narrow(x, axis, start, shape[axis]))
        start += shape[axis]
    return parts


@lowers("unbind")
def _unbind(call: Call, x: Value, axis: int) -> list[Value]:
    return [reshape(narrow(x, axis, n, 1), call.shape) for n in range(len(call.shapes))]


@lowers("cat", "concat", "concatenate")
def _concat(call: Call, parts: list[Value], axis: int) -> Value:
    return concat(parts, axis)


@lowers("stack")
def _stack(call: Call, parts: list[Value], axis: int) -> Value:
    return concat([reshape(x, resized(call.shape, axis, 1)) for x in parts], axis)


@lowers("repeat")
def _repeat(call: Call, x: Value, counts: list[Size]) -> Value:
    for axis, count in enumerate(counts):
        x = _repeated(views.with_rank(x, len(counts)), axis, count, each=False)
    return x


def _repeated(x: Value, axis: int, count: Size, each: bool) -> Value:
    """Repeat an axis: each element in turn, or all of it."""
    size = x.shape[axis]
    if count == 1 or size == 1:
        return expand(x, resized(x.shape, axis, size * count))
    apart, wide = ((size, 1), (size, count)) if each else ((1, size), (count, size))
    copies = expand(reshape(x, resized(x.shape, axis, *apart)), resized(x.shape, axis, *wide))
    return reshape(copies, resized(x.shape, axis, size * count))


@lowers("repeat_interleave")
def _repeat_interleave(call: Call, x: Value, count: Any = None, axis: int | None = None) -> Value:
    if count is None or isinstance(count, Value):
        raise Unsupported("its counts are a tensor")
    if axis is None:
        x, axis = reshape(x, [views.elements(x.shape)]), 0
    return _repeated(x, axis, count, each=True)


@lowers("unfold")
def _unfold(call: Call, x: Value, axis: int, size: int, step: int) -> Value:
    count = call.shape[axis % x.rank]
    return views.windows(views.on_core(x), axis, fixed_size(size), fixed_size(step), 1, count)


@lowers("roll")
def _roll(call: Call, x: Value, shifts: list[Size], axes: list[int]) -> Value:
    if not axes:
        return reshape(_roll(call, reshape(x, [views.elements(x.shape)]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        positions = host.apply("subtract", "int", host.arange(size), shift)
        x = views.take(x, host.apply("remainder", "int", positions, size), axis)
    return x


@lowers("flip")
def _flip(call: Call, x: Value, axes: list[int]) -> Value:
    for axis in axes:
        size = x.shape[axis]
        x = views.take(x, host.apply("subtract", "int", size - 1, host.arange(size)), axis)
    return x


def pad(x: Value, axis: int, before: Size, after: Size, mode: str, value: float = 0) -> Value:
    size = x.shape[axis]
    if before == after == 0:
        return x
    if mode == "constant":
        cut = [-min(n, 0) if isinstance(n, int) else 0 for n in (before, after)]
        x = narrow(x, axis, cut[0], size - sum(cut))
        filler = host.cast(value, x.kind)
        ends = [
            expand(filler, resized(x.shape, axis, n + c))
            for n, c in zip((before, after), cut, strict=True)
        ]
    elif mode == "replicate":
        ends = [
            expand(narrow(x, axis, edge, 1), resized(x.shape, axis, n))
            for edge, n in ((0, before), (size - 1, after))
        ]
    elif mode == "circular":
        ends = [narrow(x, axis, size - before, before), narrow(x, axis, 0, after)]
    elif max(fixed_size(before), fixed_size(after)) > _MOST_SLICES:
        ends = [
            views.take(narrow(x, axis, start, n), host.constant(np.arange(n)[::-1]), axis)
            for start, n in ((1, before), (size - 1 - after, after))
        ]
    else:
        head = [narrow(x, axis, n, 1) for n in range(fixed_size(before), 0, -1)]
        tail = [narrow(x, axis, size - 2 - n, 1) for n in range(fixed_size(after))]
        return concat([*head, x, *tail], axis)
    return concat([ends[0], x, ends[1]], axis)


@lowers("pad", "constant_pad_nd")
def _pad(call: Call, x: Value, amounts: list[Size], *rest: Any) -> Value:
    mode, value = rest[0] if call.name == "pad" else "constant", rest[-1] or 0
    if not x.on_host and not abs(value) < 1e4:
        raise Unsupported(f"16 bits cannot hold its padding of {value:g}")
    # Padding in the layout that `x` really has leaves a convolution after it no transposing to do.
    axes = x["axes"] if x.op == "permute" else range(x.rank)
    x = views.beneath(x, "permute") if x.op == "permute" else x
    for n in range(len(amounts) // 2):
        x = pad(x, axes[-1 - n], amounts[2 * n], amounts[2 * n + 1], mode, value)
    return permute(x, axes)


@lowers("slice_scatter")
def _slice_scatter(
    call: Call, x: Value, part: Value, axis: int, start: Size, stop: Size, step: int
) -> Value:
    size, count = x.shape[axis], part.shape[axis]
    start = _from_start(start or 0, size)
    if step == 1:
        rest = narrow(x, axis, start + count, size - start - count)
        return concat([narrow(x, axis, 0, start), part, rest], axis)
    positions = np.arange(fixed_size(size))
    positions[fixed_size(start) :: step][:count] = size + np.arange(count)
    return views.take(concat([x, part], axis), host.constant(positions), axis)


@lowers("select_scatter")
def _select_scatter(call: Call, x: Value, part: Value, axis: int, position: Size) -> Value:
    part = reshape(part, resized(x.shape, axis, 1))
    return _slice_scatter(call, x, part, axis, position, None, 1)


@lowers("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty")
@lowers("ones", "ones_like", "new_ones", "full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(call: Call, *args: Any) -> Value:
    value = int("ones" in call.name)
    if any(word in call.name for word in ("full", "fill", "scalar")):
        value = args[-1]
    if isinstance(value, Value) and not value.on_host:
        return expand(value, call.shape)
    return expand(host.cast(value, call.kind), call.shape)


@lowers("arange")
def _arange(call: Call, *bounds: Any) -> Value:
    positions = host.arange(call.shape[0])
    if len(bounds) == 3 and bounds[2] != 1:
        positions = host.apply("multiply", call.kind, positions, bounds[2])
    if len(bounds) > 1 and bounds[0] != 0:
        positions = host.apply("add", call.kind, positions, bounds[0])
    return host.cast(positions, call.kind)


def _diagonals(rows: Size, columns: Size) -> Value:
    """Return each element's column less its row."""
    return host.apply(
        "subtract", "int", host.arange(columns), reshape(host.arange(rows), (rows, 1))
    )


@lowers("eye")
def _eye(call: Call, *_: Any) -> Value:
    return host.apply("equal", call.kind, _diagonals(*call.shape), 0)


@lowers("tril", "triu")
def _triangle(call: Call, x: Value, diagonal: Size) -> Value:
    comparison = "less_equal" if call.name == "tril" else "greater_equal"
    keep = host.apply(comparison, "bool", _diagonals(*x.shape[-2:]), diagonal)
    return host.apply("where", x.kind, keep, x, 0) if x.on_host else arithmetic.fill(x, keep, 0)
