"""Pairs of operators that exporters write for one, and that the core does as one."""

from collections.abc import Mapping
from dataclasses import replace

from .program import OnnxProgram, OnnxStep
from .qonnx import DOMAIN
from .whole_weights import INTEGER_QUANTIZERS, QUANTIZERS, Constants, with_weight_scales

ROUNDING = "QuantizeLinear and DequantizeLinear"
NAN_GUARD = "IsNaN and Where"


def fused(program: OnnxProgram) -> OnnxProgram:
    makers = {name: step for step in program.steps for name in step.outputs}
    stored = set(program.constants)
    steps = []
    for step in program.steps:
        if stored.issuperset(filter(None, step.reads())):
            stored.update(step.outputs)
        step = with_weight_scales(step, makers, program.constants)
        step = _with_constants(step, program.constants, stored)
        steps.append(_with_source(_fused(step, makers), makers))
    return replace(program, steps=tuple(steps)).giving(program.outputs)


def _with_constants(step: OnnxStep, constants: Constants, stored: set[str]) -> OnnxStep:
    """Tell a quantizer what a trace cannot. `stored` values follow from the constants alone."""
    if step.op in QUANTIZERS and stored.issuperset(step.outputs):
        return replace(step, attributes={**step.attributes, "is_constant": True})
    if step.op == f"{DOMAIN}.MultiThreshold" and step.inputs[-1] in constants:
        thresholds = constants[step.inputs[-1]]
        return replace(step, attributes={**step.attributes, "thresholds": thresholds})
    return step


def _with_source(step: OnnxStep, makers: Mapping[str, OnnxStep]) -> OnnxStep:
    """A rounding is most exact straight after a layer or an input, so it takes in a ReLU."""
    if step.op not in (ROUNDING, *INTEGER_QUANTIZERS) or not step.inputs:
        return step
    before, attributes = makers.get(step.inputs[0]), dict(step.attributes)
    if before is None and step.op != ROUNDING:
        return replace(step, attributes=attributes | {"reads_input": True})
    if before is None or before.op != "Relu":
        return step
    inputs = (*before.inputs[:1], *step.inputs[1:])
    return replace(step, inputs=inputs, attributes=attributes | {"rectifies": True})


def _fused(step: OnnxStep, makers: Mapping[str, OnnxStep]) -> OnnxStep:
    before = makers.get(step.inputs[0]) if step.inputs else None
    if before and step.op == "Where" and before.op == "IsNaN" and before.inputs == step.inputs[2:]:
        return replace(step, op=NAN_GUARD, inputs=step.inputs[1:])
    # PyTorch casts the codes to the type that they have already.
    if before and before.op == "Cast" and before.inputs:
        before = makers.get(before.inputs[0])
    if before and (before.op, step.op) == ("QuantizeLinear", "DequantizeLinear"):
        inputs = (*before.inputs, "")[:3] + step.inputs[1:]
        attributes = {"there": before.attributes, "back": step.attributes}
        return replace(step, op=ROUNDING, inputs=inputs, attributes=attributes)
    return step
