"""Error indicators for a driver that cannot measure. Each fails a run, so it is less sensitive."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from matloom.spec.model.graph import Graph, Node
from matloom.spec.model.outputs import Output

from .indicators import Indicators


class Limits(TypedDict):
    """Each `row` consecutive codes are faint, unless they reach this `peak` and this `span`."""

    row: int
    peak: int
    span: int


class Flatness(TypedDict):
    """In codes of this `shape`, any `box` is flat if it spans less than `span`."""

    shape: list[int]
    box: list[int]
    span: int
    #: Whether a box of exact zeros counts too.
    zeros: bool


#: Fewer values than this may be small by chance. Four ordinary codes are all under 16 once in a
#: thousand million times, and eight span under 256 about as rarely.
_FEWEST_VALUES, _FEWEST_IN_A_ROW = 4, 8
#: A sample is faint if none of its codes is this far from zero.
_PEAK = 16
#: A row that a norm magnifies is faint if its codes span less than this.
_SPAN = 256
#: A frame is flat if it spans less than this. A quiet room's noise must not fail a run.
_FLAT_SPAN = 16


def faint_input(graph: Graph, sent: Node, shape: Sequence[int]) -> Limits:
    indicators = Indicators(graph)
    if sent.name not in indicators.inputs.specs or not shape:
        return Limits(row=1, peak=0, span=0)
    if indicators.reaches_a_norm(sent.name) and shape[-1] >= _FEWEST_IN_A_ROW:
        return Limits(row=shape[-1], peak=0, span=_SPAN)
    return _of_samples(sent, shape, indicators.inputs.specs[sent.name].batch_axis)


def flat_input(graph: Graph, sent: Node, values: Mapping[str, Any]) -> Flatness | None:
    """Return what makes a frame of an input flat, if a norm would magnify that."""
    indicators = Indicators(graph)
    frame = indicators.frame(sent.name, values) if sent.name in indicators.inputs.specs else None
    if frame is None:
        return None
    shape = list(values[sent.name].shape)
    return Flatness(
        shape=shape, box=list(frame.shape), span=_FLAT_SPAN, zeros=not frame.keeps_zeros
    )


def faint_output(output: Output, shape: Sequence[int]) -> Limits:
    if output.dequantize is None or output.least.all():
        return Limits(row=1, peak=0, span=0)
    return _of_samples(output.dequantize, shape, output.sample_axis)


def _of_samples(node: Node, shape: Sequence[int], sample_axis: int | None) -> Limits:
    """With an offset, small codes are ordinary values."""
    row = math.prod(shape[1:] if sample_axis == 0 else shape)
    is_judged = row >= _FEWEST_VALUES and "offset" not in node.args
    return Limits(row=row, peak=_PEAK if is_judged else 0, span=0)
