"""Checking a graph that came from a file, so that a fault in it is named before anything runs.

Sizes that depend on the input are checked when the input is known.
"""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from . import fixed, prepare
from .arguments import MAX_ELEMENTS, MAX_RANK, Kinds, ValueKind, is_array, is_scale
from .catalog import ELEMENTWISE, OPERATORS
from .expansion import expanded
from .graph import Curve, Graph, Input, Layer, Masking, Node, Ref, Remainder, refs
from .large import LARGE
from .loops import LOOP_RANK, StepLoop, with_loops
from .shape_rules import Misfit
from .shapes import Inference
from .sizes import Shape
from .walk import reads

MAX_NODES = 200_000


class GraphError(Exception):
    """Says what is wrong with a graph, as a clause."""


def validate(graph: Graph) -> None:
    """Raise `GraphError` unless every record, reference and argument is well formed."""
    _require(isinstance(graph, Graph), "it holds no graph")
    for name, kind in {"inputs": Input, "nodes": Node, "layers": Layer, "parameters": str}.items():
        _require(_is_tuple(getattr(graph, name), kind), f"its {name} are not a list of their kind")
    too_many = f"it has over {MAX_NODES:,} operators, the limit"
    _require(len(graph.nodes) <= MAX_NODES, too_many)

    _require(
        _is_named(graph.limits) and all(map(_is_limit, graph.limits.values())),
        "the limits of a dimension are not a range",
    )

    kinds: dict[str, ValueKind] = {}
    for spec in graph.inputs:
        _check_name(spec.name, kinds)
        _check_input(spec)
        kinds[spec.name] = ValueKind.ARRAY
    inference = Inference(graph)
    small: list[Node] = []

    def check(node: Node) -> None:
        _check_name(node.name, kinds)
        _check_node(node, kinds)
        if node.op not in LARGE:
            kinds[node.name] = _kind(node)
            small.append(node)

    for node in graph.nodes:
        try:
            inference.add(node, check)
        except (GraphError, Misfit) as error:
            raise GraphError(f"at the operator {node.name!r:.80}, {error}") from None
        _require(len(small) <= MAX_NODES, too_many)
    graph = replace(graph, nodes=tuple(small))
    _check_states(graph)
    _check_loops(graph, inference.shapes)
    _check_averages(graph)
    _check_interface(graph, kinds)
    for layer in graph.layers:
        _check_layer(layer, kinds, inference.shapes)


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise GraphError(fault)


def _is_tuple(value: Any, kind: type) -> bool:
    return isinstance(value, tuple | list) and all(type(item) is kind for item in value)


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_ELEMENTS


def _is_named(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _kind_of(value: Any, kinds: Kinds) -> ValueKind | None:
    is_reference = isinstance(value, Ref) and isinstance(value.name, str)
    return kinds.get(value.name) if is_reference else None


def _check_name(name: Any, kinds: Kinds) -> None:
    _require(isinstance(name, str), "a value's name is not text")
    _require(name not in kinds, f"two values are named {name[:80]!r}")


def _check_input(spec: Input) -> None:
    shape, axis = spec.shape, spec.batch_axis
    _require(
        isinstance(spec.kind, str)
        and spec.kind in prepare.DTYPES
        and isinstance(shape, tuple | list)
        and len(shape) <= MAX_RANK
        and all(_is_size(size) or isinstance(size, str) for size in shape)
        and (axis is None or (_is_size(axis) and axis < len(shape))),
        f"the input {spec.name[:80]!r} has no valid type, shape or batch axis",
    )


@cache
def _needed_arguments(op: str) -> list[str]:
    if op in LARGE:
        return list(LARGE[op].arguments)
    parameters = inspect.signature(OPERATORS[op].function).parameters.values()
    return [each.name for each in parameters if each.default is each.empty]


def _check_node(node: Node, kinds: Kinds) -> None:
    _require(
        isinstance(node.op, str)
        and isinstance(node.module, str)
        and isinstance(node.counted, bool)
        and _is_named(node.args),
        "a field has the wrong type",
    )
    # The nodes of an attention's scoring read each other. They are checked in their turn.
    for ref in refs([arg for name, arg in node.args.items() if name != "scoring"]):
        _require(_kind_of(ref, kinds), f"{ref.name!r:.80} is used, but nothing before makes it")
    if (operator := OPERATORS.get(node.op) or LARGE.get(node.op)) is None:
        raise GraphError(f"{node.op[:80]!r} is unknown to this matloom, and may need a newer one")
    for name in _needed_arguments(node.op):
        _require(name in node.args, f"{node.op} lacks its {name}")
    for name, value in node.args.items():
        _require(name in operator.arguments, f"{node.op} has no argument {name[:80]!r}")
        rule = operator.arguments[name]
        _require(rule.holds(value, kinds), f"the {name} of {node.op} must be {rule.text}")
    if operator.check and (fault := operator.check(node.args, kinds)):
        raise GraphError(fault)


def _kind(node: Node) -> ValueKind:
    if node.op == "constant" and node.args["codes"].dtype == np.int8:
        return ValueKind.NARROW
    return OPERATORS[node.op].gives


def _check_states(graph: Graph) -> None:
    """The core changes a state in place, so its old codes may be read only by an earlier copy."""
    states = {node.name for node in graph.nodes if node.op == "state"}
    changed: set[str] = set()
    read: set[str] = set()
    for node in graph.nodes:
        names = reads(node)
        if node.op == "put":
            name = node.args["state"].name
            _require(name in states, f"a put changes {name[:80]!r}, which is no state")
            names.remove(name)
            read |= {name} & changed
            changed.add(name)
        read.update(name for name in names if node.op != "concat" or name in changed)
    for name in sorted(changed & read):
        raise GraphError(f"the state {name[:80]!r} is read beside its put")


def _check_loops(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """A loop runs a step at a time, so its nodes must leave the steps and the samples alone."""
    loose = {node.name for node in graph.nodes if node.op in ("previous", "carry")}
    for loop in (part for part in with_loops(graph.nodes) if isinstance(part, StepLoop)):
        inside = {node.name for node in loop.body}
        starts = {node.name for node in loop.body if node.op == "previous"}
        for node in loop.body:
            shape = shapes.get(node.name, ())
            is_by_step = node.op in (*ELEMENTWISE, "linear", "carry")
            is_by_step |= node.op == "slice" and node.args["axis"] in (-1, LOOP_RANK - 1)
            is_by_step |= node.op == "previous" and inside.isdisjoint(reads(node))
            _require(
                is_by_step and len(shape) == LOOP_RANK,
                f"a loop cannot compute {node.name[:80]!r} one step at a time",
            )
        if starts == loop.carries.keys():
            loose -= starts | set(loop.carries.values())
    for name in sorted(loose):
        raise GraphError(f"{name[:80]!r} lacks the other end of its loop")


def _check_averages(graph: Graph) -> None:
    """The core adds up only codes that are not negative, so it averages only by exponentials."""
    exponentials: set[str] = set()
    for node in graph.nodes:
        if node.op == "softmax" and "multiplier" not in node.args:
            exponentials.add(node.name)
        elif node.op in ("reshape", "permute", "expand") and node.args["x"].name in exponentials:
            exponentials.add(node.name)
        elif node.args.get("averages"):
            fault = f"{node.name[:80]!r} averages by codes that are not a softmax's exponentials"
            _require(node.args["a"].name in exponentials, fault)


def _check_interface(graph: Graph, kinds: Kinds) -> None:
    results = [leaf for leaf in _leaves(graph.outputs) if leaf is not None]
    _require(
        all(_kind_of(result, kinds) in (ValueKind.ARRAY, ValueKind.NUMBER) for result in results),
        "an output is not a value that the host has",
    )
    axes = graph.output_batch_axes
    _require(
        axes is None
        or (_is_tuple(axes, int) and len(axes) == len(results) and all(map(_is_axis, axes))),
        "the outputs' batch axes are wrong",
    )
    _require(graph.sum_bits is None or _is_size(graph.sum_bits), "sum_bits is not a number of bits")
    _require(isinstance(graph.rowwise, bool), "rowwise is not true or false")
    if graph.rowwise:
        fed = {spec.name for spec in graph.inputs}
        for node in graph.nodes:
            if not fed.isdisjoint(reads(node)):
                fed.add(node.name)
        _require(all(r.name in fed for r in results), "an output has no row for each input row")
    plain = (type(None), bool, int, float, str)
    _require(
        _is_named(graph.fixed) and all(isinstance(leaf, plain) for leaf in _leaves(graph.fixed)),
        "the fixed parameters are not plain values",
    )
    _require(
        (graph.by_position is None or _is_size(graph.by_position))
        and _is_tuple(graph.separate, tuple)
        and all(len(pair) == 2 and _is_tuple(pair, str) for pair in graph.separate),
        "the rules for a call are not valid",
    )
    _require(graph.masking is None or _is_masking(graph), "the record of its mask is not valid")


def _is_masking(graph: Graph) -> bool:
    masking, batch_axes = graph.masking, graph.output_batch_axes
    if not isinstance(masking, Masking) or batch_axes is None:
        return False
    masks = [spec for spec in graph.inputs if spec.name == masking.mask]
    return bool(
        masks
        and len(masks[0].shape) == 2
        and masks[0].batch_axis is not None
        and isinstance(masking.dimension, str)
        and masks[0].shape[1 - masks[0].batch_axis] == masking.dimension
        and masking.hidden in (0, 1)
        and _is_size(masking.longest)
        and isinstance(masking.output_axes, tuple)
        and len(masking.output_axes) == len(batch_axes)
        and all(a is None or (type(a) is int and _is_axis(a)) for a in masking.output_axes)
    )


def _is_axis(axis: int) -> bool:
    return 0 <= axis < MAX_RANK


def _is_limit(limit: Any) -> bool:
    if not isinstance(limit, tuple | list) or len(limit) != 2 or not _is_size(limit[0]):
        return False
    return limit[1] is None or (type(limit[1]) is int and limit[1] >= limit[0])


def _check_layer(layer: Layer, kinds: Kinds, shapes: Mapping[str, Shape]) -> None:
    _require(
        _is_tuple((layer.module, layer.kind), str)
        and _is_size(layer.call)
        and _kind_of(layer.value, kinds) is ValueKind.CODES
        and is_scale(layer.scale)
        and _suits(layer.scale, shapes.get(layer.value.name)),
        f"the layer {layer.module!r:.80} does not name codes and their scale",
    )
    if (offset := layer.offset) is not None:
        _require(
            is_array(offset, "f") and _suits(offset, shapes.get(layer.value.name)),
            f"the layer {layer.module!r:.80} has an offset that does not fit its codes",
        )


def _suits(parameter: Any, shape: Shape | None) -> bool:
    """Tell whether a scale or an offset has one value for all channels, or one for each."""
    count, width = np.atleast_1d(parameter).shape[-1], shape[-1] if shape else None
    return count == 1 or count == width or not isinstance(width, int)


def check_measuring(graph: Graph) -> None:
    """Raise `GraphError` unless a valid graph has all that the driver measures its calls with."""
    tables = {node.name for node in expanded(graph).nodes if node.op == "table"}
    has_all = _is_named(graph.curves) and set(graph.curves) == tables
    _require(has_all and all(map(_is_curve, graph.curves.values())), "a table has no valid curve")
    layers = {node.name: node for node in expanded(graph).nodes if node.op == "linear"}
    _require(
        _is_named(graph.remainders)
        and all(_is_remainder(x, layers.get(name)) for name, x in graph.remainders.items()),
        "a remainder does not fit its layer",
    )
    sums = {node.name for node in expanded(graph).nodes if node.op == "add"}
    _require(
        _is_named(graph.exact_gains)
        and set(graph.exact_gains) <= sums
        and all(is_array(pair, "f", 2) and len(pair) == 2 for pair in graph.exact_gains.values()),
        "an exact gain does not fit its addition",
    )
    is_number = isinstance(graph.tolerance, float) and not np.isnan(graph.tolerance)
    _require(is_number, "its tolerance is not a number")
    _require(isinstance(graph.marginal, bool), "`marginal` is neither true nor false")


def _is_remainder(remainder: Any, layer: Node | None) -> bool:
    if not isinstance(remainder, Remainder) or layer is None:
        return False
    weight = layer.args["weight"]
    return bool(
        is_array(weight, "i", 2)
        and is_array(remainder.weight, "f", 2)
        and is_array(remainder.bias, "f", 1)
        and remainder.weight.shape == weight.shape
        and len(remainder.bias) == len(weight)
    )


def _is_curve(curve: Any) -> bool:
    if not isinstance(curve, Curve):
        return False
    if not (is_array(curve.knots, "f", 1) and is_array(curve.values, "f", 1)):
        return False
    suspect = np.zeros(fixed.SEGMENTS, np.bool_) if curve.suspect is None else curve.suspect
    return bool(
        0 < len(curve.knots) == len(curve.values)
        and np.all(curve.knots[1:] > curve.knots[:-1])
        and is_array(suspect, "b", 1)
        and len(suspect) == fixed.SEGMENTS
    )
