"""The *frame* of an input: the box of its values from which one row of a norm is computed.

A model cuts a signal or a picture into frames, and a norm magnifies each by itself. So one silent
frame can be wrong while the whole input looks sound. To find the box, the places of the input are
numbered in row-major order, and each operator passes on the lowest number that it reads. That is a
frame's first corner. Negative numbers give its last.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.model import fixed, walk
from matloom.spec.model.catalog import ELEMENTWISE, ON_HOST, VIEWS
from matloom.spec.model.graph import Graph, Node
from matloom.spec.model.shapes import Inference, infer

_Places = NDArray[np.int32]
#: The number of a value that does not depend on the input, such as padding.
_NOWHERE = np.iinfo(np.int32).max
#: Fewer values than the first may be alike by chance. A frame is widened to the second if it can
#: be, since neighbours in a signal are more alike than chance has it.
_FEWEST_VALUES, _ENOUGH_VALUES = 4, 8


class Frame(NamedTuple):
    #: Its length along each axis of the input.
    shape: tuple[int, ...]
    #: Whether zeros reach the norms as zeros. A small bias would be magnified with its rounding.
    keeps_zeros: bool


def frame_of(graph: Graph, sent: str, shapes: Sequence[tuple[int, ...]]) -> Frame | None:
    """Return a box that fits into the frames of all norms that first read what a node sends.

    `graph` has only small operators, and `shapes` are those of its inputs in a call.
    """
    inputs = (replace(spec, shape=x) for spec, x in zip(graph.inputs, shapes, strict=True))
    inference = infer(replace(graph, inputs=tuple(inputs)))
    if not (shape := _shape(inference, sent)) or not math.prod(shape):
        return None
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    firsts = dict(_lowest_in_rows(graph, inference, sent, places))
    lasts = dict(_lowest_in_rows(graph, inference, sent, -places))
    boxes = [_box(firsts[norm], -lasts[norm], shape) for norm in firsts if norm in lasts]
    if not boxes:
        return None
    box = _widened(np.min(boxes, axis=0).tolist(), shape)
    if math.prod(box) < _FEWEST_VALUES:
        return None
    return Frame(box, _keeps_zeros(graph, sent, list(firsts)))


def _lowest_in_rows(
    graph: Graph, inference: Inference, sent: str, places: _Places
) -> Iterator[tuple[str, _Places]]:
    """Yield each norm that the input reaches, with the lowest place that each of its rows reads."""
    last_reader = {name: node for node in graph.nodes for name in walk.reads(node)}
    lowest = {sent: places}
    for node in graph.nodes:
        if lowest.keys().isdisjoint(walk.reads(node)):
            continue
        passed = _passed_on(node, lowest, inference)
        if node.op == "normalize" and passed is not None:
            rows = passed.min(axis=-1, keepdims=True)
            if (rows != _NOWHERE).any():
                yield node.name, rows.ravel()
            # A row that is one frame is loud from here on. A norm over time leaves a pause quiet.
            if (passed == rows).all():
                passed = None
        if passed is not None and passed.size:
            lowest[node.name] = passed
        for name in walk.reads(node):
            if last_reader[name] is node:
                lowest.pop(name, None)


def _passed_on(node: Node, lowest: Mapping[str, _Places], inference: Inference) -> _Places | None:
    """Return the lowest place behind each code of a node, or None if it mixes whole sequences."""
    shape, args = _shape(inference, node.name), inference.arguments(node)
    operands = [lowest[name] for name in walk.reads(node) if name in lowest]
    if shape is None:
        return None
    if node.op in VIEWS:
        return np.asarray(VIEWS[node.op].function(**args | {"x": operands[0]}))
    if node.op == "take" and isinstance(args["indices"], np.ndarray):
        return np.take(operands[0], args["indices"], args["axis"])
    if node.op == "concat":
        nowhere = np.int32(_NOWHERE)
        parts = [lowest.get(x.name, np.broadcast_to(nowhere, x.shape)) for x in args["parts"]]
        return np.concatenate(parts, args["axis"])
    if node.op == "linear":
        return np.broadcast_to(operands[0].min(axis=-1, keepdims=True), shape)
    if node.op in ELEMENTWISE or node.op == "normalize":
        return np.broadcast_to(np.minimum(*operands) if len(operands) > 1 else operands[0], shape)
    return None


def _shape(inference: Inference, name: str) -> tuple[int, ...] | None:
    shape = inference.shapes.get(name)
    known = tuple(size for size in shape or () if isinstance(size, int))
    return known if known == shape else None


def _box(firsts: _Places, lasts: _Places, shape: Sequence[int]) -> NDArray[np.intp]:
    """Padding cuts the frames at the ends short. Those with under half of a frame are left out."""
    reached = (firsts != _NOWHERE) & (lasts != -_NOWHERE)
    corners = np.unravel_index(lasts[reached], shape), np.unravel_index(firsts[reached], shape)
    lengths = np.subtract(*corners) + 1
    return np.asarray(np.maximum(lengths.min(axis=1), lengths.max(axis=1) // 2).clip(min=1))


def _widened(box: list[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Lengthen a small box along its longest axis, and of equal ones the last."""
    axis = max(reversed(range(len(box))), key=box.__getitem__)
    others = math.prod(box) // box[axis]
    box[axis] = min(max(box[axis], math.ceil(_ENOUGH_VALUES / others)), shape[axis])
    return tuple(box)


def _keeps_zeros(graph: Graph, sent: str, norms: Sequence[str]) -> bool:
    """Tell whether an input of zeros is still zeros at these norms."""
    zeros: set[str] = set()
    for node in walk.upstream(graph.nodes, norms):
        are_zero = [name in zeros for name in walk.reads(node)]
        if node.name == sent:
            is_zero = "offset" not in node.args
        elif node.op == "constant":
            is_zero = not node.args["codes"].any()
        elif node.op == "table":
            is_zero = all(are_zero) and not fixed.lookup(np.zeros(1, int), node.args["table"])
        elif node.op in ("add", "maximum", "concat"):
            is_zero = all(are_zero)
        else:
            is_linear = node.op not in (*ON_HOST, "softmax", "matmul")
            is_zero = is_linear and any(are_zero) and not np.any(node.args.get("bias", 0))
        if is_zero:
            zeros.add(node.name)
    return zeros.issuperset(norms)
