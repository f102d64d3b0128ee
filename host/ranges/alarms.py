"""Error indicators for a driver that cannot measure. Each fails a run, so it is less sensitive."""

import math
from collections.abc import Sequence
from typing import TypedDict

from matloom.spec.model.graph import Graph, Node
from matloom.spec.model.outputs import Output

from . import signals
from .indicators import Indicators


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
#: A stretch is flat if it spans less than this. A quiet room's noise must not fail a run.
_FLAT_SPAN = 16


def faint_input(graph: Graph, sent: Node, shape: Sequence[int]) -> Limits:
    indicators = Indicators(graph)
    if sent.name not in indicators.inputs.specs or not shape:
        return Limits(row=1, peak=0, span=0)
    if indicators.reaches_a_norm(sent.name) and shape[-1] >= _FEWEST_IN_A_ROW:
        return Limits(row=shape[-1], peak=0, span=_SPAN)
    return _of_samples(sent, shape, indicators.inputs.specs[sent.name].batch_axis)


def flat_input(graph: Graph, sent: Node, shape: Sequence[int]) -> Limits:
    """Return the limits of each stretch of a signal. For any other input they allow anything."""
    indicators = Indicators(graph)
    is_long = sent.name in indicators.inputs.specs and shape and shape[-1] >= 2 * signals.STRETCH
    if (
        is_long
        and signals.is_framed(graph, sent.name)
        and indicators.magnifies_stretches(sent.name)
    ):
        return Limits(row=signals.STRETCH, peak=0, span=_FLAT_SPAN)
    return Limits(row=1, peak=0, span=0)


def faint_output(output: Output, shape: Sequence[int]) -> Limits:
    if output.dequantize is None or output.least.all():
        return Limits(row=1, peak=0, span=0)
    return _of_samples(output.dequantize, shape, output.sample_axis)


def _of_samples(node: Node, shape: Sequence[int], sample_axis: int | None) -> Limits:
    """With an offset, small codes are ordinary values."""
    row = math.prod(shape[1:] if sample_axis == 0 else shape)
    is_judged = row >= _FEWEST_VALUES and "offset" not in node.args
    return Limits(row=row, peak=_PEAK if is_judged else 0, span=0)
