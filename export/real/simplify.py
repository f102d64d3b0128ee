"""Rewrites that save the core whole passes over a tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import arithmetic, biases, broadcasts, host, views
from .arithmetic import ONE, affine, channels, stored_weights
from .values import Rule, Uses, Value, order, rewrite, substitute, values_in

#: Operators whose result can be scaled at no cost, and the arguments that do it.
_GAINS = {op: ("gain",) for op in ("matmul", "mul", "normalize", "embedding")} | {
    "add": ("gain_a", "gain_b"),
    "linear": ("gain", "bias"),
}
#: An embedding of up to this many elements is stored in 16 bits, which saves its scaling pass.
_SMALL_TABLE = 1 << 18
#: Of gains that are this far apart, the smallest would leave its channel's result under 54 dB.
_UNEQUAL_GAINS = 16


class Rewriter:
    """Holds a graph's outputs, and follows some other values through the rewrites."""

    def __init__(self, outputs: Any, followed: dict[Any, Value]) -> None:
        self.outputs, self.followed = outputs, followed

    def apply(self, rule: Rule) -> bool:
        """Rewrite once. Tell whether anything changed."""
        before = list(values_in(self.outputs))
        became = rewrite(self.outputs, rule)
        self.outputs = substitute(self.outputs, became)
        self.follow(became)
        return before != list(values_in(self.outputs))

    def follow(self, became: Mapping[Value, Value]) -> None:
        self.followed = {key: _follow(value, became) for key, value in self.followed.items()}

    def settle(self, rule: Rule) -> None:
        # Each round can expose more to the next, but real models settle in two or three.
        for _ in range(16):
            if not self.apply(rule):
                return


def _follow(value: Value, became: Mapping[Value, Value]) -> Value:
    if value in became:
        return became[value]
    if value.op in views.VIEWS:
        return views.repeat_view(value, _follow(value["x"], became))
    if value.op == "affine":
        return value.replace(x=_follow(value["x"], became))
    return value


def simplify(graph: Rewriter) -> None:
    tied = [value["weight"] for value in order(graph.outputs) if value.op == "linear"]
    graph.apply(lambda value, _: _widen_small_table(value, tied))
    graph.apply(_sliced_on_host)
    graph.settle(_fold)
    shifted: dict[Value, Value] = {}
    graph.apply(lambda value, uses: biases.into_branch(value, uses, shifted))
    graph.follow(shifted)
    stored = stored_weights(order(graph.outputs))
    graph.apply(lambda value, uses: biases.into_linear(value, uses, stored))


def _sliced_on_host(value: Value, uses: Uses) -> Value | None:
    """Send only the features of an input whose other columns are ids, which may be far larger."""
    if value.op != "slice" or (source := views.input_source(value)) is None:
        return None
    if any(reader.op == "host.slice" for reader in uses.get(views.beneath(source), ())):
        return views.send(source, "input")
    return None


def _widen_small_table(value: Value, tied: list[Any]) -> Value | None:
    if value.op != "embedding" or (table := value["table"]).size > _SMALL_TABLE:
        return None
    if any(np.may_share_memory(table, weight) for weight in tied):
        return None
    stored = Value("constant", {"values": table}, table.shape, "float")
    return affine(views.take(stored, value["ids"], 0), value["gain"])


def _fold(value: Value, uses: Uses) -> Value | None:
    match value.op:
        case "permute" if moved := _by_channel_after(value, uses):
            return moved
        case "reshape" | "permute" | "expand":
            return views.repeat_view(value, value["x"])
        case "affine" if _scales_a_table_for_rounding(value, uses):
            return None
        case "affine":
            return _into_producer(value["x"], value["gain"], value["bias"], uses)
        case "table":
            return _table_first(value, uses)
        case "concat":
            return _gains_after_concat(value)
        case "add":
            gains = value["gain_a"], value["gain_b"]
            return _beneath_permute(value) or arithmetic.add(value["a"], value["b"], *gains)
        case "mul":
            moved = _into_weights(value) or _beneath_permute(value) or _unequal_gains(value)
            return moved or arithmetic.mul(value["a"], value["b"], value["gain"])
    return None


def _scales_a_table_for_rounding(value: Value, uses: Uses) -> bool:
    """A table must not do the rounding: its entries would be rounded before it interpolates."""
    is_rounded = any(user.op == "round" for user in uses.get(value, ()))
    return is_rounded and views.beneath(value["x"]).op == "table"


def _into_producer(x: Value, gain: Any, bias: Any, uses: Uses) -> Value | None:
    """Let the operator that computes `x` also apply a gain and a bias."""
    uniform = gain.size == bias.size == 1
    if x.op == "affine":
        return arithmetic.merged_affine(x, gain, bias)
    if len(uses.get(x, ())) > 1:
        return None
    if x.op == "table" and uniform:
        return arithmetic.table(x["x"], x["formula"].affine(gain.item(), bias.item()))
    if x.op == "constant" and x.shape[-1:] == (np.broadcast(gain, bias).shape or x.shape[-1:]):
        return x.replace(values=(x["values"] * gain + bias).astype(np.float32))
    if x.op == "linear":
        return x.replace(gain=channels(x["gain"] * gain), bias=channels(x["bias"] * gain + bias))
    if x.op in _GAINS and np.any(gain != 1):
        return affine(x.replace(**{k: channels(x[k] * gain) for k in _GAINS[x.op]}), ONE, bias)
    if x.op in ("reshape", "permute", "take") and (uniform or views.keeps_channels(x)):
        inner = _into_producer(x["x"], gain, bias, uses)
        if inner is not None and inner.op != "affine":
            return x.replace(x=inner)
    return None


def _table_first(value: Value, uses: Uses) -> Value | None:
    """Move a table up to the operator before it, whose output stage then applies it for free."""
    x = value["x"]
    if x.op in ("reshape", "permute") and len(uses.get(x, ())) <= 1:
        inner = arithmetic.table(x["x"], value["formula"], value.kind)
        return views.repeat_view(x, _table_first(inner, uses) or inner)
    root, formula = arithmetic.as_formula(x)
    if root != x and (x.op == "affine" or len(uses.get(x, ())) <= 1):
        return arithmetic.table(root, value["formula"].after(formula), value.kind)
    return None


def _gains_after_concat(value: Value) -> Value | None:
    """Join first and negate afterwards, as rotary positions allow: the next product absorbs it."""
    parts, gains = zip(
        *(arithmetic.peel_gain(x, uniform=True) for x in value["parts"]), strict=True
    )
    if value["axis"] != value.rank - 1 or not isinstance(value.shape[-1], int):
        return None
    if min(gains) >= 0 or any(abs(gain) != 1 for gain in gains):
        return None
    signs = np.repeat(gains, [part.shape[-1] for part in parts])
    return affine(views.concat(parts, -1), signs)


def _beneath_permute(value: Value) -> Value | None:
    """Add or multiply in the layout that the operands really have, as between convolutions."""
    gains = {name: value[name] for name in _GAINS[value.op]}
    for moved, other in ((value["a"], value["b"]), (value["b"], value["a"])):
        if (
            moved.op != "permute"
            or moved.shape != value.shape
            or moved["axes"][-1] == value.rank - 1
        ):
            continue
        alike = other.op == "permute" and other["axes"] == moved["axes"]
        if (alike or other.shape != value.shape) and all(g.size == 1 for g in gains.values()):
            back = np.argsort(moved["axes"]).tolist()
            a, b = (
                views.permute(views.with_rank(_unstored(value[name]), value.rank), back)
                for name in "ab"
            )
            return views.permute(getattr(arithmetic, value.op)(a, b, **gains), moved["axes"])
    return None


def _channel_axis(value: Value) -> int | None:
    """For a sum or a product with a constant that varies along one axis: that axis."""
    if value.op not in ("add", "mul") or any(value[name].size > 1 for name in _GAINS[value.op]):
        return None
    if value["b"].op != "constant" or value["a"].shape != value.shape:
        return None
    axes = broadcasts.varying_axes(value["b"]["values"])
    return axes[0] + value.rank if len(axes) == 1 else None


def _permuted_operands(value: Value, axes: Sequence[int]) -> Value:
    """Return a permutation of a sum or a product with a constant, as an `affine` if it can be."""
    a, b = value["a"], views.with_rank(_unstored(value["b"]), value.rank)
    a = _permuted_operands(a, axes) if _channel_axis(a) == axes[-1] else views.permute(a, axes)
    gains = {name: value[name] for name in _GAINS[value.op]}
    result: Value = getattr(arithmetic, value.op)(a, views.permute(b, axes), **gains)
    return result


def _by_channel_after(permute: Value, uses: Uses) -> Value | None:
    """Standardize a picture after its channels have been put last for a convolution."""
    x, axes = permute["x"], permute["axes"]
    if _channel_axis(x) != axes[-1] or len(uses.get(x, ())) > 1:
        return None
    return _permuted_operands(x, axes)


def _unequal_gains(product: Value) -> Value | None:
    """Put the channels last if their gains differ too much to be codes of one scale.

    On the last axis, each channel has a multiplier and a shift of its own.
    """
    if (axis := _channel_axis(product)) is None or axis == product.rank - 1:
        return None
    gains = np.abs(product["b"]["values"])
    if gains.max() <= _UNEQUAL_GAINS * gains.min(where=gains > 0, initial=np.inf):
        return None
    axes = [*(each for each in range(product.rank) if each != axis), axis]
    return views.move_axis(_permuted_operands(product, axes), -1, axis)


def _unstored(x: Value) -> Value:
    return host.constant(x["values"], keep_float64=True) if x.op == "constant" else x


def _into_weights(value: Value) -> Value | None:
    """Divide the weights of a sum instead of its result: then no length can saturate a mean."""
    for x, other in ((value["a"], value["b"]), (value["b"], value["a"])):
        summed, factor = views.beneath(x, "reshape"), views.host_source(other)
        if summed.op != "matmul" or factor is None or x.shape != value.shape:
            continue
        weights = summed["a"]
        if weights.op != "quantize" or weights["role"] != "weights":
            continue
        if factor.shape[-1:] in ((), (1,)) and (
            x.shape[-1:] == summed.shape[-1:] or not factor.rank
        ):
            if factor.rank:
                factor = views.expand(factor, (*x.shape[:-1], 1))
                factor = views.reshape(factor, (*summed.shape[:-1], 1))
            scaled = host.apply("multiply", "float", weights["x"], factor)
            mean = summed.replace(a=views.send(scaled, "weights"))
            return affine(views.reshape(mean, x.shape), value["gain"])
    return None
