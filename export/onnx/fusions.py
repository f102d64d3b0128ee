"""Pairs of operators that exporters write for one, and that the core does as one."""

from collections.abc import Mapping
from dataclasses import replace

from .program import OnnxProgram, OnnxStep

ROUNDING = "QuantizeLinear and DequantizeLinear"
NAN_GUARD = "IsNaN and Where"


def fused(program: OnnxProgram) -> OnnxProgram:
    makers = {name: step for step in program.steps for name in step.outputs}
    steps = tuple(_fused(step, makers) for step in program.steps)
    return replace(program, steps=steps).giving(program.outputs)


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
