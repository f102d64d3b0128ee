"""Guessing which samples of a call may have a wrong answer, from what the host sees anyway.

An *error indicator* is a cheap hint of that. There are seven: a clipped input, an input that is
faint in whole or in part, a mean's uneven weights, a saturation in the core, a table's result that
is suspect, a faint output, and a bundle that is marginal. Every target gives the same, so every
target refuses alike.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.model import real
from matloom.spec.model.accuracy import FEW_VALUES, with_benefit
from matloom.spec.model.curves import result_slots
from matloom.spec.model.expansion import expanded
from matloom.spec.model.faintness import FloatInputs, as_rows
from matloom.spec.model.fixed import CODE_MAX, Codes
from matloom.spec.model.graph import Graph, Node
from matloom.spec.model.outputs import outputs_of
from matloom.spec.model.shapes import infer
from matloom.spec.model.sizes import Shape

from . import norms, signals
from .frames import Frame, frame_of

Flags = NDArray[np.bool_]

# Sizes in codes. A calibrated value has a standard deviation of about 2,000.
#: An input that varies less than this is faint. So is an output of this size, beside which the
#: rounding of 8-bit weights begins to matter, and so is a row in front of a norm.
_FAINT = 256
#: The limit for each row of an input, if the host cannot follow it to a norm or a state that it
#: reaches. The operators between may make it smaller still.
_FAINT_ROW = 1024
#: The energy of a code's own rounding.
_ROUNDING = 1 / 12
#: An input's frame is kept for so many shapes.
_KEPT_FRAMES = 256


class Indicator(NamedTuple):
    """A reason to look at some samples of a batch."""

    #: A sentence for the user, should the look find a wrong answer.
    cause: str
    #: A flag for each sample, or one for all.
    samples: Flags


class Indicators:
    """Finds the indicators in the runs of one graph, or of graphs that are made from its nodes."""

    def __init__(self, graph: Graph) -> None:
        self.outputs = outputs_of(graph)
        self._graph = graph = expanded(graph)
        self._nodes = {node.name: node for node in graph.nodes}
        self._sent = [node for node in graph.nodes if node.op == "quantize"]
        self.inputs = FloatInputs(graph)
        self._front = norms.front(graph, list(self.inputs.nodes))
        #: By `quantize` node: the nodes that magnify its faint rows.
        self._magnifiers = {name: norms.magnifiers(graph, name) for name in self.inputs.nodes}
        self._frame_at = lru_cache(_KEPT_FRAMES)(partial(frame_of, graph))

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        return infer(self._graph).shapes

    def of_run(
        self, values: Mapping[str, Any], clipped: Mapping[str, int], saturations: int, count: int
    ) -> list[Indicator]:
        """Return the indicators of a batch of `count` samples, the earliest cause first.

        `values` is all that the host holds after the run, and `clipped` counts, by node, the codes
        that the host clipped. If only a part of the graph ran, the rest has no values.
        """
        saturations += sum(n for name, n in clipped.items() if not self._is_sent(name))
        indicators = [
            *self._clipped_inputs(values, clipped, count),
            *self._faint_inputs(values, count),
            *self._flat_frames(values, count),
            *self._faint_before_norms(values, count),
            *self._uneven_weights(values),
            *self._suspect_tables(values, count),
            Indicator(
                "Results inside the model were past their calibrated range, and were clipped.",
                np.asarray(saturations > 0),
            ),
            *self._faint_outputs(values, count),
            Indicator(
                "The model magnifies rounding, and was near its tolerance even on its calibration.",
                np.asarray(self._graph.marginal),
            ),
        ]
        return [indicator for indicator in indicators if indicator.samples.any()]

    def reaches_a_norm(self, sent: str) -> bool:
        """Tell whether a faint row of what a `quantize` node sends is still faint at a norm."""
        return any(self._nodes[name].op == "normalize" for name in self._magnifiers[sent])

    def frame(self, sent: str, inputs: Mapping[str, Any]) -> Frame | None:
        """Return the frame of what a node sends, if a norm may magnify that out of sight."""
        specs = self._graph.inputs
        if not self._has_unseen_magnifier(sent) or any(spec.name not in inputs for spec in specs):
            return None
        return self._frame_at(sent, tuple(np.shape(inputs[spec.name]) for spec in specs))

    def _by_sample(self, name: str, x: NDArray[Any], count: int) -> NDArray[Any]:
        """Return an array like a node's value as a row for each sample, or else as a single row."""
        if self._graph.rowwise:
            return as_rows(x, 0 if x.ndim > 1 else None, count)
        batched = (spec for spec in self._graph.inputs if spec.batch_axis is not None)
        spec, shape = next(batched, None), self._shapes.get(name, ())
        if spec is None or spec.batch_axis is None:
            return as_rows(x, None, count)
        samples = self._shapes[spec.name][spec.batch_axis]
        return as_rows(x, shape.index(samples) if shape.count(samples) == 1 else None, count)

    def _with_a_row(self, name: str, rows: Flags, shape: tuple[int, ...], count: int) -> Flags:
        """Tell the samples that have one of the flagged rows of a node's value."""
        if not rows.any():
            return np.zeros(1, np.bool_)
        everywhere = np.broadcast_to(rows.reshape(*shape[:-1], 1), shape)
        return np.asarray(self._by_sample(name, everywhere, count).any(axis=1))

    def _is_sent(self, name: str) -> bool:
        return name not in self._nodes or self._nodes[name].op == "quantize"

    def _subject(self, node: Node) -> str:
        if node.name in self.inputs.specs:
            return f"The input {self.inputs.specs[node.name].name!r}"
        return f"A value that the host prepares for {node.module or 'the model'}"

    def _clipped_inputs(
        self, values: Mapping[str, Any], clipped: Mapping[str, int], count: int
    ) -> Iterator[Indicator]:
        for node in self._sent:
            if clipped.get(node.name):
                rows = self._by_sample(node.name, values[node.name], count)
                at_limit = (rows.max(axis=1) >= CODE_MAX) | (rows.min(axis=1) <= -CODE_MAX)
                yield Indicator(
                    f"{self._subject(node)} was clipped: {_range_text(node)}.", at_limit
                )

    def _faint_inputs(self, values: Mapping[str, Any], count: int) -> Iterator[Indicator]:
        for name, node in self.inputs.nodes.items():
            if name not in values or not values[name].size:
                continue
            codes = values[name]
            # Zeros are exact, and often padding.
            present = values[node.args["x"].name] != 0
            samples = self._by_sample(name, codes, count)
            unseen = self._has_unseen_magnifier(name)
            is_faint = _varies_less(samples, _FAINT_ROW if unseen else _FAINT)
            is_faint = is_faint & self._by_sample(name, present, count).any(axis=1)
            if unseen and codes.ndim:
                rows = _varies_less(codes.reshape(-1, codes.shape[-1]), _FAINT_ROW)
                rows &= present.any(axis=-1).ravel()
                is_faint = is_faint | self._with_a_row(name, rows, codes.shape, count)
            step = np.abs(node.args["scale"]).max()
            cause = f"{self._subject(node)} varies too little for the bundle's step of {step:.3g}."
            yield Indicator(cause, is_faint | self.inputs.faint(name, values, count))

    def _has_unseen_magnifier(self, sent: str) -> bool:
        """Tell an input whose faint rows are magnified where the host cannot follow them."""
        operands = {self._nodes[name].args["x"].name for name in self._magnifiers[sent]}
        return not operands <= {ref.name for ref in self._front.outputs}

    def _flat_frames(self, values: Mapping[str, Any], count: int) -> Iterator[Indicator]:
        for name, node in self.inputs.nodes.items():
            if name in values and (frame := self.frame(name, values)):
                is_flat = signals.flat_frames(values[name], values[node.args["x"].name], frame)
                yield Indicator(
                    f"{self._subject(node)} has a stretch that hardly varies, such as digital "
                    "silence, and the model magnifies its rounding.",
                    np.asarray(self._by_sample(name, is_flat, count).any(axis=1)),
                )

    def _faint_before_norms(self, values: Mapping[str, Any], count: int) -> Iterator[Indicator]:
        if not self._front.outputs or not self.inputs.nodes.keys() <= values.keys():
            return
        inputs = {spec.name: values[spec.name] for spec in self._graph.inputs}
        for ref, x in zip(self._front.outputs, real.evaluate(self._front, inputs), strict=True):
            energy = np.mean(np.square(x, dtype=np.float64), axis=-1)
            rows = np.asarray((energy > 0) & (energy < _FAINT**2))
            yield Indicator(
                "A row that the model normalizes varies too little for the bundle's step.",
                self._with_a_row(ref.name, rows, x.shape, count),
            )

    def _uneven_weights(self, values: Mapping[str, Any]) -> Iterator[Indicator]:
        for node in self._sent:
            if node.args.get("diffuse") and node.name in values:
                yield Indicator(
                    "The input is so long that the weights of a mean over it round unevenly.",
                    np.asarray(signals.has_uneven_weights(values[node.name])),
                )

    def _suspect_tables(self, values: Mapping[str, Any], count: int) -> Iterator[Indicator]:
        for name, curve in self._graph.curves.items():
            if curve.suspect is not None and name in values:
                is_suspect = curve.suspect[result_slots(values[name])]
                yield Indicator(
                    f"A function in {self._nodes[name].module or 'the model'} was given values at "
                    "which it is too steep or too large for its table.",
                    np.asarray(self._by_sample(name, is_suspect, count).any(axis=1)),
                )

    def _faint_outputs(self, values: Mapping[str, Any], count: int) -> Iterator[Indicator]:
        for output in self.outputs:
            if output.dequantize is None or output.value not in values or output.least.all():
                continue
            args = output.dequantize.args
            codes = values[args["x"].name]
            if "offset" in args:  # It is near zero that a result is faint, and not near its offset.
                codes = codes + args["offset"] / args["scale"]
            rows = as_rows(codes, output.sample_axis, count).astype(np.float32)
            # A few values pass through zero by chance, and are then not judged by their size.
            if rows.shape[1] >= (FEW_VALUES if output.crosses_zero else 1):
                energy = np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
                values_each = np.asarray(float(rows.shape[1]) if output.crosses_zero else np.inf)
                yield Indicator(
                    f"The result {output.name!r} is too small for the bundle's step.",
                    with_benefit(energy + _ROUNDING, values_each, 1, np.inf) < _FAINT**2,
                )


def _varies_less(rows: Codes, limit: float) -> Flags:
    """Tell the rows whose standard deviation is under a limit, and not only by chance."""
    spread = rows.var(axis=1, dtype=np.float32) + _ROUNDING
    return np.asarray(with_benefit(spread, np.asarray(rows.shape[1] - 1.0), 1, np.inf) < limit**2)


def _range_text(quantize: Node) -> str:
    reach = np.abs(quantize.args["scale"]) * CODE_MAX
    middle = quantize.args.get("offset", 0.0)
    low, high = middle - reach, middle + reach
    if np.ptp(low) or np.ptp(high):
        return "each channel holds about four times what the calibration had in it"
    return f"the bundle holds values from {low.min():.6g} to {high.max():.6g}"
