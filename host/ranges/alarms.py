"""Error indicators for a driver that cannot measure. Each fails a run, so it is less sensitive."""

import math
from collections.abc import Sequence
from typing import TypedDict

from matloom.spec.model import walk
from matloom.spec.model.graph import Graph, Node
from matloom.spec.model.outputs import Output

from .indicators import FLAT_SPAN, STRETCH, Indicators


class Limits(TypedDict):
    """Each `row` consecutive codes are faint, unless they reach this `peak` and this `span`."""

    row: int
    peak: int
    span: int


#: Fewer values than this may be small by chance. Four ordinary codes are all under 16 once in a
#: thousand million times, and eight span under 256 about as rarely.
_FEWEST_VALUES, _FEWEST_IN_A_ROW = 4, 8
#: A sample is faint if none of its codes is this far from zero.
_PEAK = 16
#: A row that a norm magnifies is faint if its codes span less than this.
_SPAN = 256


def faint_input(graph: Graph, sent: Node, shape: Sequence[int]) -> Limits:
    indicators = Indicators(graph)
    if sent.name not in indicators.inputs.specs or not shape:
        return Limits(row=1, peak=0, span=0)
    if indicators.reaches_a_norm(sent.name) and shape[-1] >= _FEWEST_IN_A_ROW:
        is_signal = shape[-1] > 2 * STRETCH and _is_framed(graph, sent)
        row, span = (STRETCH, FLAT_SPAN) if is_signal else (shape[-1], _SPAN)
        return Limits(row=row, peak=0, span=span)
    return _of_samples(sent, shape, indicators.inputs.specs[sent.name].batch_axis)


def _is_framed(graph: Graph, sent: Node) -> bool:
    """Tell an input over which windows slide before any layer reads it."""
    layers = [node.name for node in graph.nodes if node.op in ("linear", "matmul")]
    early = walk.downstream(graph.nodes, [sent.name]) - walk.downstream(graph.nodes, layers)
    return any(node.op == "windows" and node.name in early for node in graph.nodes)


def faint_output(output: Output, shape: Sequence[int]) -> Limits:
    if output.dequantize is None or output.least.all():
        return Limits(row=1, peak=0, span=0)
    return _of_samples(output.dequantize, shape, output.sample_axis)


def _of_samples(node: Node, shape: Sequence[int], sample_axis: int | None) -> Limits:
    """With an offset, small codes are ordinary values."""
    row = math.prod(shape[1:] if sample_axis == 0 else shape)
    is_judged = row >= _FEWEST_VALUES and "offset" not in node.args
    return Limits(row=row, peak=_PEAK if is_judged else 0, span=0)
