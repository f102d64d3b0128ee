"""Sharing out the outputs' error among the operators that make it.

An operator's *own error* is its result in fixed point, less what it would give in real numbers for
the same operands. One backward pass from a random direction of the outputs tells how far each such
error reaches them. Errors of different operators are taken to be independent, so their energies
add up to that of the outputs' error.
"""

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.fixed import CODE_MAX, CODE_MIN
from matloom.spec.model.graph import Graph, Node, Ref

from ..checks.tolerance import Measurement, Trial
from ..quantize.folding import fold
from ..quantize.groups import keeps_codes
from ..quantize.interface import is_input
from ..quantize.stage import Quantized
from ..real import gradients
from ..real.evaluate import Dimensions, Inputs, applied, number, sizes_of
from ..real.values import Array, Value, transform

#: Compensation fits the calibration's own rows. On new ones, a layer with far more terms than the
#: calibration had rows gets back this share of the error of plain rounding.
_UNCOMPENSATED = 0.6
#: Errors count as cancelling if this share of them is left, on so many rows. It may be chance else.
_CANCELLED, _MANY_ROWS = 0.1, 16


class Cause(enum.Enum):
    #: The rounding of an operator's result to a code.
    ROUNDING = enum.auto()
    #: All else: its rounded weights, or the straight segments of its table.
    OWN = enum.auto()


Source = tuple[Value, Cause]


class Losses(dict[Source, Array]):
    """Each source's part of the outputs' squared error on new inputs, by channel."""

    def __init__(self) -> None:
        #: The decibels by which the error is smaller on the calibration.
        self.flattery = 0.0
        #: For each layer: how much a squared error in each of its channels counts.
        self.sensitivities: dict[Value, Array] = {}
        #: The peak of each value in each sample, if its first axis may be that of the samples.
        self.peaks: dict[Value, list[float]] = defaultdict(list)

    def __missing__(self, source: Source) -> Array:
        return np.zeros(1)

    @property
    def total(self) -> float:
        return float(sum(loss.sum() for loss in self.values()))

    def add(self, value: Value, cause: Cause, loss: Array) -> None:
        has_channels = value.rank and isinstance(value.shape[-1], int)
        self[value, cause] = self[value, cause] + (loss if has_channels else loss.sum())


def find_losses(
    graph: Graph,
    quantized: Quantized,
    measurement: Measurement,
    by_parts: bool,
    steps: Sequence[Inputs],
    dimensions: Dimensions,
) -> Losses:
    """`graph` is in small operators, as it was emitted. `steps` has each batch's real states.

    `by_parts` is as in `Accuracy.importance`. A state's errors are followed through all the trials.
    """
    losses, random, trials = Losses(), np.random.default_rng(0), measurement.trials
    of_states: dict[Value, Array] = {}
    for trial in reversed(trials):
        run = _Run(graph, quantized, trial, dimensions)
        importance = measurement.meters.importance(trial, by_parts)
        known: dict[Value, Array] = {}
        for value in reversed(quantized.values):
            if value.op == "dequantize":
                x = run[value["x"]]
                weights = importance.get(quantized.emitter.refs[value].name)
                if weights is None or weights.size != x.size:  # The host makes an output of it.
                    weights = np.full(x.shape, 1 / (np.mean(np.square(x), dtype=float) or np.inf))
                signs = random.integers(2, size=x.shape) * 2 - 1
                direction = signs * np.sqrt(weights.reshape(x.shape) / max(x.size, 1))
                _accumulate(known, value["x"], direction.astype(np.float32))
            elif value.op == "put" and value["state"] in of_states:
                gradient = of_states.pop(value["state"])
                _accumulate(known, value["x"], gradient.reshape(run[value["x"]].shape))
            elif value.op == "state" and value in known:
                of_states[value] = known.pop(value)
                if trial is trials[0]:  # What it has gathered so far is laid at its own door.
                    real = steps[trial.piece.batch].get(value["name"], value["initial"])
                    error = run[value] + value.args.get("offset", 0) - real
                    losses.add(value, Cause.ROUNDING, _reach(error, of_states[value]))
            elif value in known and not value.on_host:
                with np.errstate(all="ignore"):
                    run.step_back(value, known, losses)
    seen = losses.total
    for layer, sensitivity in losses.sensitivities.items():
        losses.add(layer, Cause.OWN, np.nan_to_num(sensitivity * _unseen_error(layer, quantized)))
    losses.flattery = float(10 * np.log10(losses.total / seen)) if seen else 0.0
    return losses


def _unseen_error(layer: Value, quantized: Quantized) -> Array:
    """Return the squared error that each channel of a layer will have on new inputs, besides."""
    codes, steps, _, _ = quantized.rounding[layer]
    if codes.dtype != np.int8 or layer["groups"] > 1 or layer["exact"]:
        return np.zeros(1)
    weight, unit, _, _ = fold(layer, quantized.scales)
    moments, terms = quantized.statistics.moments[layer["x"]], weight.shape[1]
    wanted = weight / steps.astype(np.float32)[:, None]
    spread = (moments.spread / quantized.scales[layer["x"]] ** 2).astype(np.float32)
    plain = np.square(np.rint(wanted) - wanted) @ spread * (steps * unit) ** 2
    plain[list(quantized.scales.remedies.second_rows.get(layer, ()))] = 0
    return np.asarray(plain * _UNCOMPENSATED * terms / (terms + moments.values / terms))


class _Run:
    """One trial in fixed point, with every value kept."""

    def __init__(
        self, graph: Graph, quantized: Quantized, trial: Trial, dimensions: Dimensions
    ) -> None:
        self._refs, self._scales = quantized.emitter.refs, quantized.scales
        self._terms = quantized.emitter.shrinking_terms
        self._sizes = sizes_of(trial.piece.inputs, dimensions)
        self._arrays: dict[str, Any] = dict(trial.piece.inputs)
        self._banded: dict[Value, Array] = {}

        def keep(node: Node, array: Any, _: int) -> None:
            self._arrays[node.name] = array

        evaluate(graph, trial.piece.inputs, keep, dict(trial.states))

    def __getitem__(self, value: Value) -> Any:
        """Return a value in real numbers."""
        if value in self._scales.remedies.bounded:  # Its bands hold far more than its own codes.
            if value not in self._banded:
                self._banded[value] = applied(value.op, transform(value.args, self._resolved))
            return self._banded[value]
        if terms := self._terms.get(value):
            return sum(self._arrays[x.ref.name] * np.float32(x.scale) for x in terms)
        ref = self._refs[value]
        array = self._arrays[ref.name] if isinstance(ref, Ref) else ref
        return array if value.on_host else array * self._scales[value].astype(np.float32)

    def step_back(self, value: Value, known: dict[Value, Array], losses: Losses) -> None:
        """Book a value's own error, and hand its gradient on to its operands."""
        gradient = known.pop(value)
        # An error is not followed back from one step of a loop to the one before.
        is_start = value.op == "previous" or (value.op == "quantize" and not is_input(value))
        if is_start or not gradient.size:
            return
        args = transform(value.args, self._resolved)
        exact = gradient  # An operator that only moves codes has no error, and needs no result.
        if not keeps_codes(value):
            exact = np.asarray(applied(value.op, args), np.float32)
            self._book(value, exact, gradient, losses)
        if value.op == "table":
            step = self._scales[value["x"]]
            step = step / CODE_MAX if value in self._scales.remedies.bands else step
            _accumulate(known, value["x"], gradients.of_table(value, args["x"], gradient, step))
        else:
            for operand, found in gradients.of_operands(value, args, exact, gradient):
                _accumulate(known, operand, found)

    def _book(self, value: Value, exact: Array, gradient: Array, losses: Losses) -> None:
        found, step = self[value], self._scales[value].astype(np.float32)
        exact = np.where(np.isfinite(exact), exact, found)
        if value.op != "table":
            # On the calibration, only the errors before it can take a result out of its range.
            exact = np.clip(exact, step * CODE_MIN, step * CODE_MAX)
        if value.rank and not isinstance(value.shape[0], int):
            losses.peaks[value] += np.abs(found).reshape(len(found), -1).max(axis=1).tolist()
        whole = _reach(found - exact, gradient)
        rounding = np.minimum(_reach(np.rint(exact / step) * step - exact, gradient), whole)
        losses.add(value, Cause.ROUNDING, rounding)
        if value.op != "linear":
            losses.add(value, Cause.OWN, whole - rounding)
            return
        left = _uncancelled(found - exact, gradient)
        losses.add(value, Cause.OWN, (whole - rounding) * left)
        squares = np.square(gradient.reshape(-1, gradient.shape[-1]), dtype=np.float64)
        _accumulate(losses.sensitivities, value, squares.sum(axis=0) * left)

    def _resolved(self, leaf: Any) -> Any:
        if isinstance(leaf, sympy.Basic):
            return number(leaf, self._sizes)
        return self[leaf] if isinstance(leaf, Value) else leaf


def _accumulate(known: dict[Value, Array], value: Value, gradient: Array) -> None:
    known[value] = known[value] + gradient if value in known else gradient


def _uncancelled(error: Array, gradient: Array) -> float:
    """Return the share of a layer's error that is left, where its channels' errors cancel.

    They do if rows of weights are alike, and the next layer takes their difference.
    """
    effects = (error * gradient).reshape(-1, error.shape[-1]).astype(np.float64)
    apart, together = np.square(effects).sum(), np.square(effects.sum(axis=1)).sum()
    is_clear = len(effects) >= _MANY_ROWS and together < _CANCELLED * apart
    return float(together / apart) if is_clear else 1.0


def _reach(error: Array, gradient: Array) -> Array:
    """Return the energy with which each channel's error reaches the outputs.

    What a sample's positions have in common adds up, as it does in a pool. The rest is independent.
    """
    error, gradient = np.broadcast_arrays(np.atleast_2d(error), np.atleast_2d(gradient))
    shape = len(error), -1, error.shape[-1]
    error, gradient = error.reshape(shape), gradient.reshape(shape)
    mean_error, mean_gradient = error.mean(1, keepdims=True), gradient.mean(1, keepdims=True)
    common = mean_error * mean_gradient * error.shape[1]
    rest = (error - mean_error) * (gradient - mean_gradient)
    energies = (np.einsum("spc,spc->c", each, each) for each in (common, rest))
    return np.nan_to_num(np.asarray(sum(energies), np.float64))
