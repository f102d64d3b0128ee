"""Measuring a graph on its calibration, and refusing one that is under the tolerance."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from matloom.reference.padding import Padding
from matloom.spec.model.accuracy import Accuracy, Lowest
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.expansion import expanded
from matloom.spec.model.faintness import FloatInputs
from matloom.spec.model.graph import Graph, named_outputs
from matloom.spec.model.outputs import outputs_of
from matloom.spec.model.shapes import infer
from matloom.spec.model.signature import free_sizes
from matloom.spec.model.sizes import elements
from matloom.support.errors import MatloomError

from ..real.evaluate import Inputs
from ..real.values import Array
from .probes import Probes

#: Work is counted in multiply-accumulates. Rounding one result takes as long as this many.
_WORK_OF_A_RESULT = 200
#: And to start an operator takes as long as this many, which counts in a stream of small steps.
_WORK_OF_A_NODE = 5e5
#: All samples are checked, unless that is more work than this, some five seconds. Then an even
#: spread of them is, and at least two. The driver looks at those that need it when they are run.
_MOST_WORK, _FEWEST_SAMPLES = 5e10, 2
#: The most work in one piece, which bounds the memory.
_WORK_OF_A_PIECE = 5e9
#: Of a model with state, this many steps up to the worst are searched for the cause.
_BLAMED_STEPS = 32
#: Of any other, the worst piece is, and up to so many others within this much work.
_SEARCHED_PIECES, _SEARCHED_WORK = 16, 2.5e10
#: Attention on values with a long tail had 21 dB on the worst of 32 calibration samples, and 4 dB
#: on the worst of 3,000 others, with no error indicator. The worst needs this over the tolerance.
_MARGIN = 4.0
#: The driver can measure every sample only if that takes no more work than this, some 10 ms.
_WORK_OF_A_MEASURED_SAMPLE = 1e8


class Piece(NamedTuple):
    """Some samples of a calibration batch, or one step."""

    batch: int
    #: Their places in that batch, or None for all of it.
    samples: Sequence[int] | None
    inputs: Inputs


class Trial(NamedTuple):
    """A piece that has been run."""

    piece: Piece
    #: The graph's states before it.
    states: dict[str, Any]
    #: What the user's own model gives, and which of those values are not padding.
    expected: list[Array]
    counted: list[Array]


class Meters:
    """The accuracy of each of a graph's outputs."""

    def __init__(self, graph: Graph) -> None:
        self._outputs = outputs_of(graph)
        self._meters = [Accuracy(output.least) for output in self._outputs]
        self._rowwise, self._inputs = graph.rowwise, FloatInputs(graph)

    def add(self, trial: Trial, results: Iterable[Any]) -> None:
        sides = zip(
            self._outputs, self._meters, trial.expected, results, trial.counted, strict=True
        )
        for output, meter, expected, found, counted in sides:
            found = np.asarray(found)
            axis = output.sample_axis if found.ndim > self._rowwise else None
            count = 1 if axis is None else found.shape[axis]
            is_faint = self._inputs.faint_samples(trial.piece.inputs, count)
            may_vanish = ~is_faint & output.crosses_zero
            expected = expected.reshape(found.shape)
            meter.add(
                expected, found, axis, counted, output.lengthwise, output.attended, may_vanish
            )

    def importance(self, trial: Trial, by_parts: bool) -> dict[str, Array]:
        """Return, by the node of each output, how much an error counts at each of its places."""
        found = {}
        sides = zip(self._outputs, self._meters, trial.expected, trial.counted, strict=True)
        for output, meter, expected, counted in sides:
            axis = output.sample_axis if counted.ndim > self._rowwise else None
            weights = meter.importance(expected.reshape(counted.shape), axis, by_parts)
            found[output.value] = weights * counted
        return found

    @property
    def by_output(self) -> dict[str, float]:
        """Each output's figure as a whole."""
        return {o.name: meter.whole for o, meter in zip(self._outputs, self._meters, strict=True)}

    @property
    def whole(self) -> float:
        """The worst figure of an output as a whole."""
        return min(meter.whole for meter in self._meters)

    @property
    def worst_channel(self) -> float:
        return min(meter.worst_channel for meter in self._meters)

    @property
    def worst_sample(self) -> float:
        return min(meter.worst_sample for meter in self._meters)

    @property
    def lowest(self) -> tuple[Lowest, str]:
        """The worst figure, and the name of its output."""
        pairs = zip(self._meters, self._outputs, strict=True)
        return min(((meter.lowest, o.name) for meter, o in pairs), key=lambda x: x[0].decibels)


class Measurement(NamedTuple):
    meters: Meters
    pieces: Sequence[Piece]
    #: Those in which to search for the causes of the error. With state, they are consecutive.
    trials: Sequence[Trial]


def measure(graph: Graph, batches: Sequence[Inputs], probes: Probes) -> Measurement:
    """Run the graph beside the user's own model."""
    try:
        return _measured(graph, list(_pieces(graph, batches)), probes)
    except MatloomError:  # The model does not take a part of a batch.
        return _measured(graph, [Piece(n, None, batch) for n, batch in enumerate(batches)], probes)


def work_of(graph: Graph, measurement: Measurement) -> float:
    """Return about how much work a measurement was. A second is some 1e10."""
    pieces = measurement.pieces
    some = pieces[:: -(-len(pieces) // _SEARCHED_PIECES)]
    usual = np.mean([_work(graph, piece.inputs) for piece in some])
    return float(len(pieces) * (usual + len(graph.nodes) * _WORK_OF_A_NODE))


def check_tolerance(
    graph: Graph,
    measurement: Measurement,
    tolerance: float,
    blame: Callable[[], str],
    data: str,
) -> None:
    """`blame` says what loses most, and `data` what was measured."""
    lowest, name = measurement.meters.lowest
    if lowest.decibels >= tolerance:
        return
    place = lowest.place
    if lowest.sample is not None:
        place = _sample_text(graph, measurement.pieces, lowest.sample)
    accepting = ""
    if lowest.decibels >= 1:
        least = math.floor(lowest.decibels)
        accepting = f" To accept this error, export with tolerance={least} (--tolerance {least})."
    raise MatloomError(
        f"In fixed point, {name!r} is only {lowest.decibels:.1f} dB above its error on the "
        f"{data}, in {place}, and the tolerance is {tolerance:g} dB. "
        f"{blame()}{accepting}"
    )


def accuracy_record(measurement: Measurement, is_held_back: bool) -> str:
    """Return the accuracy of each output as a whole, as a bundle keeps it. None is no error."""
    figures = measurement.meters.by_output.items()
    decibels = {name: round(x, 1) if math.isfinite(x) else None for name, x in figures}
    return json.dumps({"decibels": decibels, "held_back": is_held_back})


def is_marginal(graph: Graph, measurement: Measurement) -> bool:
    """Return `Graph.marginal`."""
    inputs = measurement.pieces[0].inputs
    if measurement.meters.worst_sample >= graph.tolerance + _MARGIN:
        return False
    return _work(graph, inputs) <= _WORK_OF_A_MEASURED_SAMPLE * _count(graph, inputs)


def _measured(graph: Graph, pieces: Sequence[Piece], probes: Probes) -> Measurement:
    """The trials are those at which the accuracy was lowest, and others while there is time."""
    meters = Meters(graph)
    states: dict[str, Any] = {}
    recent: deque[Trial] = deque(maxlen=_BLAMED_STEPS if graph.keeps_state else 1)
    worst, lowest = [], math.inf
    others: list[Trial] = []
    affordable = 0 if graph.keeps_state else int(_SEARCHED_WORK / _work(graph, pieces[0].inputs))
    spread = np.linspace(0, len(pieces) - 1, min(affordable, _SEARCHED_PIECES)).round()
    answers = probes.theirs_in_order([piece.inputs for piece in pieces])
    for number, piece in enumerate(pieces):
        padding, before = Padding(graph, piece.inputs), dict(states)
        result, _ = evaluate(graph, piece.inputs, padding.observe, states)
        found = [np.asarray(output) for _, output in named_outputs(result)]
        axes = graph.output_batch_axes or [None] * len(found)
        counted = [padding.real(y.shape, axis) for y, axis in zip(found, axes, strict=True)]
        recent.append(Trial(piece, before, next(answers), counted))
        meters.add(recent[-1], found)
        if number in spread:
            others.append(recent[-1])
        if (number + 1) % (recent.maxlen or 1) == 0 or number + 1 == len(pieces):
            if (now := meters.lowest[0].decibels) < lowest:
                worst, lowest = list(recent), now
    others = [trial for trial in others if not any(trial is each for each in worst)]
    return Measurement(meters, pieces, [*worst, *others])


def _pieces(graph: Graph, batches: Sequence[Inputs]) -> Iterator[Piece]:
    """Yield every step of a model with state, and of any other as much as there is time for."""
    if graph.keeps_state:
        yield from (Piece(number, None, batch) for number, batch in enumerate(batches))
        return
    counts = np.array([_count(graph, batch) for batch in batches])
    work = _work(graph, batches[0]) / max(counts[0], 1)
    affordable = min(max(int(_MOST_WORK / work), _FEWEST_SAMPLES), counts.sum())
    chosen = np.unique(np.linspace(0, counts.sum() - 1, affordable).round().astype(int))
    size = max(int(_WORK_OF_A_PIECE / work), 1)
    for number, (batch, end) in enumerate(zip(batches, counts.cumsum(), strict=True)):
        own = chosen[(chosen >= end - counts[number]) & (chosen < end)] - (end - counts[number])
        if len(own) == counts[number] <= size:
            yield Piece(number, None, batch)
            continue
        for first in range(0, len(own), size):
            samples = own[first : first + size].tolist()
            yield Piece(number, samples, _picked(graph, batch, samples))


def _sample_axes(graph: Graph) -> dict[str, int]:
    if graph.output_batch_axes is None:
        return {}
    return {spec.name: spec.batch_axis for spec in graph.inputs if spec.batch_axis is not None}


def _count(graph: Graph, batch: Inputs) -> int:
    return next((batch[name].shape[axis] for name, axis in _sample_axes(graph).items()), 1)


def _picked(graph: Graph, batch: Inputs, samples: Sequence[int]) -> Inputs:
    axes = _sample_axes(graph)
    return {name: x.take(samples, axes[name]) if name in axes else x for name, x in batch.items()}


def _work(graph: Graph, batch: Inputs) -> float:
    sizes = free_sizes(graph, {name: x.shape for name, x in batch.items()})
    graph = expanded(graph)
    shapes, work = infer(graph, sizes).shapes, 1.0
    for node in expanded(graph).nodes:
        results = elements(shapes.get(node.name, ()))
        if "multiplier" in node.args and isinstance(results, int):
            depth = node.args["weight"].shape[1] if "weight" in node.args else 0
            work += results * (_WORK_OF_A_RESULT + depth)
    return work


def _sample_text(graph: Graph, pieces: Sequence[Piece], checked: int) -> str:
    """Say which of the calibration's samples one of the checked ones is."""
    for piece in pieces:
        samples = piece.samples or range(_count(graph, piece.inputs))
        if checked < len(samples):
            break
        checked -= len(samples)
    if graph.keeps_state:
        return f"step {piece.batch}"
    if not _sample_axes(graph):
        return f"batch {piece.batch}"
    return f"sample {samples[min(checked, len(samples) - 1)]} of batch {piece.batch}"
