"""`export_model` and its stages: capture, lower, simplify, check, quantize, assemble, repair."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TextIO

import sympy
import torch

from matloom.reference.original import Original, borrowed
from matloom.spec.model.bundle import ACCURACY, REPAIRS, Bundle
from matloom.spec.model.graph import FALLBACK, Graph
from matloom.spec.model.late_division import with_late_division
from matloom.spec.model.recognition import with_large_operators
from matloom.support.errors import MatloomError

from .capture.batches import Calibration
from .capture.foreign import Foreign
from .capture.program import quiet, runnable
from .capture.settings import fix_settings
from .capture.standin import Flat, private_copy
from .capture.substitutes import plain_torch
from .checks import streaming
from .checks.caching import warn_if_uncached
from .checks.conditions import Condition, SizeTrials
from .checks.fidelity import CallRules, call_rules
from .checks.masking import find_masking
from .checks.probes import Probes, arrays
from .checks.tolerance import Measurement, accuracy_record, check_tolerance, is_marginal, measure
from .decoders import with_decoder_inputs
from .interface import Interface, conditions_first, describe
from .lowering.program import Unlowered
from .options import ExportOptions
from .own_text import own_text
from .quantize.offsets import centre
from .quantize.remedies import Remedies
from .quantize.stage import Quantized, Quantizer
from .real import masks
from .real.evaluate import Inputs, evaluate, number, sizes_of
from .real.extremes import Trees
from .real.keys import centre_keys
from .real.simplify import Rewriter, simplify
from .real.time_norms import even_out_time_norms
from .real.values import Size, Value, order, transform
from .repair import report
from .repair.search import Attempt, Goal, improved, repaired
from .tracing import Trace, trace_for_all


@dataclass(frozen=True)
class Captured:
    """A copy of the model that `torch.export` can trace, and what is known of calls to it."""

    model: Any
    #: The user's own object, against which everything is checked.
    original: Original
    flat: Flat
    calibration: Calibration
    rules: CallRules
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Simplified:
    """The graph in real numbers, with only the core's operators and as few as will do."""

    trace: Trace
    #: Its outputs are the model's, and then the writes to its states.
    real: Rewriter
    #: The calibration's batches; and the same, each with the states that those before it leave.
    batches: Sequence[Inputs]
    steps: Sequence[Inputs]
    #: The largest value that simplifying left some free sizes.
    bounds: Mapping[Size, int]
    #: Further batches, on which nothing is chosen.
    held_back: Sequence[Inputs]

    @property
    def results(self) -> list[Value]:
        return list(self.real.outputs[: len(self.trace.lowered.outputs)])

    @property
    def keeps_state(self) -> bool:
        return len(self.real.outputs) > len(self.results)

    @property
    def smallest_and_largest(self) -> list[Inputs]:
        """Those batches, or one if all have the same shapes."""
        shapes = {tuple(x.shape for x in batch.values()): batch for batch in self.batches}
        by_size = sorted(shapes.values(), key=lambda batch: sum(x.size for x in batch.values()))
        return by_size[:1] + by_size[1:][-1:]


@dataclass(frozen=True)
class Checked:
    """The real graph gives the model's own answers, for inputs that meet the `conditions`."""

    probes: Probes
    conditions: Sequence[Condition]


def export_model(
    model: Any,
    calibration: Any,
    *,
    wide_weights: bool | str | Iterable[str] = False,
    host_fallback: bool = False,
    outputs: str | Iterable[str] | None = None,
    state: Mapping[str, str] | None = None,
    weight_bits: int = 8,
    sum_bits: int | None = None,
    tolerance: float | None = None,
    timer: report.Timer | None = None,
    held_back: int = 0,
) -> Bundle:
    """Return the bundle of a module, an `ExportedProgram` or a `Foreign` model, on some batches.

    `matloom.export_model` opens the user's model and data, and describes the keywords. With a
    `timer`, the report of any repairs has their cost in cycles. The last `held_back` batches set
    no range and round no weight. They check the result, and may call for further repairs.
    """
    options = ExportOptions(wide_weights, host_fallback, outputs, weight_bits, sum_bits, tolerance)
    if isinstance(model, Foreign):
        model, calibration = model.prepared(calibration, outputs, state)
        options = replace(options, outputs=None)
    elif state:
        raise MatloomError(
            "state pairs the inputs and outputs of an ONNX file. A PyTorch model keeps its state "
            "on the core by writing it to a buffer in forward."
        )
    progress = sys.stderr  # before `quiet` hides it
    with plain_torch(), quiet():
        # A program holds no Python that a copy could get wrong, so its copy can be the reference.
        own = model if isinstance(model, torch.nn.Module) else private_copy(model)
        with borrowed(own) as original:
            captured = _capture(model, original, calibration, options)
            trace = _lower(captured, options)
            simplified = _simplify(trace, held_back)
            checked = _check(captured, simplified)
            quantizer = _quantizer(captured, simplified, options, progress)
            attempts = _Attempts(captured, simplified, checked, quantizer, options)
            plain, best = repaired(attempts)
            best, measurements = _confirmed(plain, best, attempts, options)
            graph = _finished(best, measurements, simplified, options)
    accuracy = accuracy_record(measurements[-1], is_held_back=bool(simplified.held_back))
    warn_if_uncached(graph, model)
    repairs = {} if best is plain else {REPAIRS: report.repairs(plain, best, timer)}
    return Bundle(graph, {**captured.metadata, **repairs, ACCURACY: accuracy})


def _capture(model: Any, original: Original, calibration: Any, options: ExportOptions) -> Captured:
    calibration, metadata = with_decoder_inputs(original.model, calibration)
    if isinstance(model, Foreign):
        metadata = {**metadata, **model.metadata}
    flat, data = runnable(model, calibration, options.outputs)
    rules = call_rules(original, flat, data)
    if rules.keeps_state:
        data.read_all_steps()
        flat.keep_state(private_copy(model).float())
    return Captured(model, original, flat, data, rules, metadata)


def _lower(captured: Captured, options: ExportOptions) -> Trace:
    model, original, flat = captured.model, captured.original, captured.flat
    calibration = captured.calibration
    trace = partial(trace_for_all, model, original, flat, calibration, options.host_fallback)
    try:
        return trace()
    except MatloomError as refusal:
        # A model that cannot be traced may branch on a setting that came as a tensor.
        if isinstance(refusal, Unlowered) or not fix_settings(flat, calibration):
            raise
    return trace()


def _simplify(trace: Trace, held_back: int) -> Simplified:
    lowered, dimensions = trace.lowered, trace.dimensions
    batches = [arrays(batch) for batch in trace.capture.calibration.batches]
    kept = max(len(batches) - held_back, 1)
    batches, unseen = batches[:kept], batches[kept:]
    puts = streaming.needed_puts(lowered.outputs, lowered.puts)
    real = Rewriter([*lowered.outputs, *puts], lowered.layers)
    steps = streaming.in_order(real.outputs, batches, dimensions)

    def sample(value: Value) -> list[Any]:
        return [evaluate(value, step, dimensions) for step in steps]

    def largest(size: Size) -> int:
        return int(max(number(size, sizes_of(step, dimensions)) for step in steps))

    trees = Trees(largest)
    real.apply(lambda value, _: masks.extract_mask(value, sample))
    real.apply(lambda value, _: trees(value))
    real.apply(lambda value, _: masks.expand_fill(value))
    simplify(real)
    centre(real, steps, dimensions)
    centre_keys(real, steps, dimensions)
    even_out_time_norms(real, steps, dimensions)
    if puts and any(value.op == FALLBACK for value in order(real.outputs)):
        raise MatloomError(
            "The model keeps state, which stays on the core, so the host cannot run any of its "
            "operators. Rewrite those, or pass the state in and return it."
        )
    return Simplified(trace, real, batches, steps, trees.bounds, unseen)


def _check(captured: Captured, simplified: Simplified) -> Checked:
    trace, results = simplified.trace, simplified.results
    dimensions = trace.dimensions
    probes = Probes(trace.capture, captured.original, trace.lowered.inputs, results, dimensions)
    for batch in simplified.smallest_and_largest:
        probes.check(batch)
    if captured.rules.keeps_state:
        streaming.check_steps(results, simplified.steps, dimensions, probes)
    conditions = SizeTrials(probes, dimensions, simplified.batches).needed(trace.conditions)
    conditions += [Condition(sympy.Le(size, most)) for size, most in simplified.bounds.items()]
    return Checked(probes, conditions)


def _quantizer(
    captured: Captured, simplified: Simplified, options: ExportOptions, progress: TextIO
) -> Quantizer:
    trace, real, steps = simplified.trace, simplified.real, list(simplified.steps)
    modules = trace.capture.model.model.named_modules(remove_duplicate=False)
    widths = options.widths([path for path, _ in modules], order(real.outputs))
    if options.weight_bits == 4:
        steps += own_text(captured.original.model, simplified.batches)
    return Quantizer(real, steps, trace.dimensions, widths, progress)


class _Attempts:
    """Quantizes the model with some remedies, assembles its graph, and measures that."""

    def __init__(
        self,
        captured: Captured,
        simplified: Simplified,
        checked: Checked,
        quantizer: Quantizer,
        options: ExportOptions,
    ) -> None:
        self._captured, self._simplified, self._checked = captured, simplified, checked
        self._quantizer, self._options = quantizer, options
        #: No remedy changes which inputs the model takes, so the proofs are made once.
        self._interface: Interface | None = None
        self._goal: Goal | None = None

    @property
    def holds_back(self) -> bool:
        return bool(self._simplified.held_back)

    def __call__(self, remedies: Remedies, is_held_back: bool = False) -> Attempt:
        simplified, quantized = self._simplified, self._quantizer(remedies)
        small = self._assemble(quantized)
        graph = with_large_operators(with_late_division(small))
        measurement = self._measure(graph, is_held_back)
        meters, dimensions = measurement.meters, simplified.trace.dimensions
        goal = self._goal = self._goal or self._options.goal(quantized.values, graph, meters)
        steps = simplified.steps
        return Attempt(quantized, small, graph, measurement, goal, steps, dimensions, is_held_back)

    def measured_again(self, attempt: Attempt, is_held_back: bool) -> Attempt:
        measurement = self._measure(attempt.graph, is_held_back)
        return replace(attempt, measurement=measurement, is_held_back=is_held_back)

    def _measure(self, graph: Graph, is_held_back: bool) -> Measurement:
        batches = self._simplified.held_back if is_held_back else self._simplified.batches
        return measure(graph, batches, self._checked.probes)

    def _assemble(self, quantized: Quantized) -> Graph:
        trace, checked, rules = self._simplified.trace, self._checked, self._captured.rules
        calibration, emitter = trace.capture.calibration, quantized.emitter
        interface = self._interface = self._interface or describe(
            emitter.nodes,
            quantized.outputs,
            trace.lowered,
            trace.dimensions,
            checked.probes,
            checked.conditions,
        )
        for condition, message in interface.conditions:
            emitter.node("host.require", condition=condition, message=message)
        outputs = iter(quantized.outputs)
        return Graph(
            inputs=interface.inputs,
            nodes=conditions_first(emitter.nodes),
            outputs=transform(trace.capture.result, lambda x: None if x is None else next(outputs)),
            parameters=calibration.parameters,
            fixed=calibration.defaults | calibration.fixed,
            limits=interface.limits,
            output_batch_axes=None if self._simplified.keeps_state else interface.output_batch_axes,
            rowwise=interface.rowwise,
            layers=quantized.layers,
            by_position=rules.by_position,
            separate=rules.separate,
            sum_bits=quantized.rounding.sum_bits,
            curves=quantized.curves,
            remainders=emitter.remainders,
            exact_gains=emitter.exact_gains,
            tolerance=self._options.least_accuracy_of_calls,
        )


def _confirmed(
    plain: Attempt, best: Attempt, attempts: _Attempts, options: ExportOptions
) -> tuple[Attempt, list[Measurement]]:
    """Return the last attempt, with its measurements: of the calibration, and of any held back.

    A calibration can flatter a model by more than any estimate tells, ResNet-50's by 8 dB. Repairs
    then go on, by what the samples that were held back show.
    """
    _check_accuracy(best, options)
    if not attempts.holds_back:
        return best, [best.measurement]
    first = attempts.measured_again(best, is_held_back=True)
    unseen = improved(plain, first, partial(attempts, is_held_back=True))
    if unseen is not first:
        further = attempts.measured_again(unseen, is_held_back=False)
        is_harmed = further.lowest < options.least_accuracy(further.graph)
        best, unseen = (best, first) if is_harmed else (further, unseen)
    _check_accuracy(unseen, options)
    return best, [best.measurement, unseen.measurement]


def _check_accuracy(attempt: Attempt, options: ExportOptions) -> None:
    data = "samples that were held back" if attempt.is_held_back else "calibration data"
    tolerance, blame = options.least_accuracy(attempt.graph), partial(report.blame, attempt)
    check_tolerance(attempt.graph, attempt.measurement, tolerance, blame, data)


def _finished(
    attempt: Attempt,
    measurements: list[Measurement],
    simplified: Simplified,
    options: ExportOptions,
) -> Graph:
    """Return the bundle's graph, with what the driver needs to know of its accuracy and padding."""
    graph = attempt.graph
    if simplified.keeps_state:
        return graph
    if options.weight_bits != 4:  # Their own error would hide that of the activations.
        graph = replace(graph, marginal=any(is_marginal(graph, each) for each in measurements))
    masking = find_masking(attempt.small, dict(simplified.smallest_and_largest[0]))
    return replace(graph, masking=masking)
