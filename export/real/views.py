"""Operators that only pick elements. Each works on host values and on activations alike."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from matloom.spec.model import catalog

from . import host
from .values import Shape, Size, Value, plain

VIEWS = tuple(catalog.VIEWS)
#: Those that the host has too.
_HOST_VIEWS = [op for op in VIEWS if f"host.{op}" in catalog.OPERATORS]


def _view(op: str, x: Value, result: Iterable[Size], /, **args: Any) -> Value:
    if x.on_host:
        return host.make(op, result, x.kind, x=x, **args)
    if x.op == "affine" and x["gain"].size == x["bias"].size == 1:
        # A scalar factor stays outermost, where the next operator can absorb it.
        inner = repeat_view(Value(op, {"x": x, **args}, result, x.kind), x["x"])
        return Value("affine", {**x.args, "x": inner}, inner.shape, x.kind)
    return Value(op, {"x": x, **args}, result, x.kind)


def is_view(x: Value, *ops: str) -> bool:
    return x.op.removeprefix("host.") in (ops or VIEWS)


def repeat_view(view: Value, x: Value) -> Value:
    """Do to `x` what `view` does to its own operand, which has the same shape."""
    match view.op.removeprefix("host."):
        case "reshape":
            return reshape(x, view.shape)
        case "permute":
            return permute(x, view["axes"])
        case "expand":
            return expand(x, view.shape)
    args = {name: value for name, value in view.args.items() if name != "x"}
    return _view(view.op.removeprefix("host."), x, view.shape, **args)


def beneath(x: Value, *ops: str) -> Value:
    """Return the value that `x` is a view of."""
    while is_view(x, *ops):
        x = x["x"]
    return x


def is_zero(x: Value) -> bool:
    x = beneath(x)
    return x.op == "constant" and not x["values"].any()


def keeps_channels(x: Value) -> bool:
    """Tell whether a view, or a `take`, leaves the last axis as it is."""
    if x.op == "permute":
        return bool(x["axes"][-1] == x.rank - 1)
    if x.op in ("slice", "take"):
        return bool(x["axis"] != x["x"].rank - 1)
    return x.op in ("reshape", "expand") and x.rank > 0 and x.shape[-1:] == x["x"].shape[-1:]


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reshape(x: Value, shape: Iterable[Size]) -> Value:
    x, shape = beneath(x, "reshape"), tuple(map(plain, shape))
    return x if x.shape == shape else _view("reshape", x, shape, shape=shape)


def with_rank(x: Value, rank: int) -> Value:
    return reshape(x, (1,) * (rank - x.rank) + x.shape) if rank > x.rank else x


def permute(x: Value, axes: Iterable[int]) -> Value:
    axes = [axis % x.rank for axis in axes]
    if is_view(x, "permute"):
        x, axes = x["x"], [x["axes"][axis] for axis in axes]
    if axes == sorted(axes):
        return x
    return _view("permute", x, [x.shape[axis] for axis in axes], axes=tuple(axes))


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(x.rank))
    axes.insert(destination % x.rank, axes.pop(source))
    return permute(x, axes)


def transpose(x: Value) -> Value:
    return move_axis(x, -1, -2)


def expand(x: Value, shape: Iterable[Size]) -> Value:
    x, shape = beneath(x, "expand"), tuple(map(plain, shape))
    if (1,) * (len(shape) - x.rank) + x.shape == shape:
        return with_rank(x, len(shape))
    return _view("expand", x, shape, shape=shape)


def slice_(x: Value, axis: int, start: Size, stop: Size, step: int, size: Size) -> Value:
    """x[start:stop:step] along an axis, which leaves `size` elements."""
    if size == x.shape[axis] and start in (0, None) and step == 1:
        return x
    shape = resized(x.shape, axis, size)
    bounds = {"start": plain(start), "stop": plain(stop), "step": step}
    return _view("slice", x, shape, axis=axis % x.rank, **bounds)


def narrow(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    return slice_(x, axis, start, start + (size - 1) * step + 1, step, size)


def windows(
    x: Value, axis: int, size: int, step: int, dilation: int, count: Size, whole: bool = False
) -> Value:
    """`count` sliding windows along an axis of an activation, each spanned by a new last axis.

    Windows of one element become a slice, unless the scheduler is to find the kernel `whole`.
    """
    shape = (*resized(x.shape, axis, count), size)
    if size == 1 and not whole:
        return reshape(narrow(x, axis, 0, count, step), shape)
    return _view("windows", x, shape, axis=axis % x.rank, size=size, step=step, dilation=dilation)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    axis %= parts[0].rank
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    if all(part.on_host for part in parts):
        kind = max((part.kind for part in parts), key=("bool", "int", "float").index)
        return host.make(
            "concat", shape, kind, parts=[host.cast(x, kind) for x in parts], axis=axis
        )
    return Value("concat", {"parts": list(map(on_core, parts)), "axis": axis}, shape, "float")


def take(x: Value, indices: Value, axis: int) -> Value:
    shape = resized(x.shape, axis, *indices.shape)
    return _view("take", x, shape, indices=indices, axis=axis % x.rank)


def positions(shape: Shape, axis: int) -> Value:
    """Each element's position along an axis, in a form that broadcasts to `shape`."""
    return reshape(host.arange(shape[axis]), resized((1,) * len(shape), axis, shape[axis]))


def index(x: Value, indices: Sequence[Value]) -> Value:
    """x[tuple(indices)], for host indices of the leading axes."""
    count = len(indices)
    shape = host.broadcast(*(each.shape for each in indices)) + x.shape[count:]
    if x.on_host:
        return host.make("index", shape, x.kind, x=x, indices=list(indices))
    rows = elements(x.shape[:count])
    places = index(reshape(host.arange(rows), x.shape[:count]), indices)
    return take(reshape(x, (rows, *x.shape[count:])), places, 0)


def gather(x: Value, axis: int, indices: Value) -> Value:
    """As `torch.gather`, with host indices."""
    axis %= x.rank
    grid = [positions(indices.shape, n) for n in range(x.rank)]
    grid[axis], small = indices, compact(indices)
    if axis < x.rank - 1 and small.shape[-1] == 1 and indices.shape[-1] == x.shape[-1]:
        grid[axis] = small  # whole rows
        return index(x, [reshape(each, each.shape[:-1]) for each in grid[:-1]])
    return index(x, grid)


def compact(x: Value) -> Value:
    """Return the smallest value that broadcasts to `x`."""
    if not x.on_host:
        inner = beneath(x, "expand")
        return with_rank(inner, x.rank)
    varying = host.varying_axes(x)
    for axis in range(-x.rank, 0):
        if axis not in varying and x.shape[axis] != 1:
            x = narrow(x, axis, 0, 1)
    return x


def on_core(x: Value, role: str = "data") -> Value:
    """Return `x` as an activation. A view of a parameter is stored, and never crosses the link."""
    if not x.on_host:
        return x
    if x.is_constant:
        small = host.cast(compact(x), "float")["array"]
        return expand(Value("constant", {"values": small}, small.shape, "float"), x.shape)
    if is_view(x) and beneath(x).is_constant and x.kind == "float":
        return repeat_view(x, on_core(x["x"]))
    small = compact(x)
    return expand(send(small, "mask" if x.kind == "bool" else role), x.shape)


def are_weights(x: Value) -> bool:
    """Tell the weights of a sum that the host sends."""
    return x.op == "quantize" and x["role"] in ("weights", "centring")


def send(x: Value, role: str) -> Value:
    """Quantize a host value. Its role says what range it gets.

    The roles are "input", other "data", a "mask" of 0 and 1, a "share" between those, a sum's
    "weights", the weights of the mean that is "centring" a norm over time, and scores' "bias".
    """
    return Value("quantize", {"x": x, "role": role}, x.shape, "float")


def host_source(x: Value) -> Value | None:
    """Return the host value that an activation merely copies, unless that is data."""
    if x.op == "constant":
        return host.constant(x["values"])
    if x.op == "quantize":
        return None if x["role"] == "input" else x["x"]
    if x.op in _HOST_VIEWS and (source := host_source(x["x"])) is not None:
        return repeat_view(x, source)
    return None


def input_source(x: Value) -> Value | None:
    """Return the part of an input that an activation merely copies."""
    if x.op == "quantize":
        return x["x"] if beneath(x["x"]).op == "input" else None
    if x.op in _HOST_VIEWS and (source := input_source(x["x"])) is not None:
        return repeat_view(x, source)
    return None


def elements(shape: Iterable[Size]) -> Size:
    return plain(math.prod(shape))
