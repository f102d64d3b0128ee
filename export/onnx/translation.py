"""A program as a module that torch can trace."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from matloom.data.limits import listing
from matloom.support.errors import MatloomError

from .element_types import TYPES, type_code, type_name
from .fusions import fused
from .interface import Feed, OnnxInterface
from .operators import OPERATORS
from .program import OnnxProgram, OnnxStep
from .steps import CONTROL, Interpreter
from .values import MOST_KNOWN, Value, has_free_sizes, is_known, known, tensor


class OnnxNode(nn.Module):
    """Stands for one step, so that the exporter can name it as it names a layer."""

    def __init__(self, step: OnnxStep) -> None:
        super().__init__()
        self.convolves = step.op in ("Conv", "ConvTranspose")

    def forward(self, compute: Callable[[], Sequence[Value]]) -> Any:
        return compute()


def translate(program: OnnxProgram, interface: OnnxInterface) -> nn.Module:
    """Return a module with a child for each step, and a buffer for each large constant."""
    program = fused(program)
    module = nn.Module()
    for step in program.steps:
        module.add_module(step.name, OnnxNode(step))
    large = [name for name, x in program.constants.items() if x.size > MOST_KNOWN]
    # No step's name starts with an underscore.
    buffers = {name: f"_constant{number}" for number, name in enumerate(large)}
    for name, buffer in buffers.items():
        module.register_buffer(buffer, tensor(program.constants[name]))

    def run(feed: Feed) -> dict[str, torch.Tensor]:
        scope: dict[str, Value] = dict(program.constants)
        scope |= {name: getattr(module, buffer) for name, buffer in buffers.items()}
        scope |= feed
        interpreter = Interpreter(program.opset)
        for step in program.steps:
            seen = scope
            if step.op == "Reshape" and interface.freed_batch:
                samples = feed[interface.inputs[0].name].shape[0]
                seen = _with_batch(step, scope, interface.freed_batch, samples)
            results = getattr(module, step.name)(partial(interpreter.results, step, seen))
            scope.update(zip(step.outputs, results, strict=False))
        return {name: tensor(scope[name]) for name in program.outputs}

    interface.install(module, run)
    return module.eval()


def _with_batch(
    step: OnnxStep, scope: dict[str, Value], fixed: int, batch: Any
) -> dict[str, Value]:
    """Return a reshape's inputs, with the number of samples where its shape has the file's."""
    x, shape = (scope[name] for name in step.inputs)
    keeps_batch = not is_known(x) and x.shape and statically_known_true(x.shape[0] == batch)
    if not (keeps_batch and is_known(shape)) or has_free_sizes(shape):
        return scope
    if shape[:1].tolist() != [fixed]:
        return scope
    return {step.inputs[0]: x, step.inputs[1]: known([batch, *shape[1:].tolist()], shape.shape)}


def refuse_what_is_missing(program: OnnxProgram, interface: OnnxInterface) -> None:
    """Name, in one error, every operator, attribute and type that has no translation."""
    missing: dict[str, list[str]] = defaultdict(list)
    for step in fused(program).every_step():
        if step.op in OPERATORS:
            for attribute in OPERATORS[step.op].unknown(step.attributes):
                missing[f"{step.op} with the attribute {attribute}"].append(step.name)
        elif step.op not in CONTROL:
            missing[step.op].append(step.name)
    types = {x.name: x.element_type for x in interface.inputs}
    types |= {name: type_code(x) for name, x in program.constants.items()}
    for name, code in types.items():
        if code not in TYPES:
            missing[f"Values of the type {type_name(code)}"].append(name)
    if missing:
        lines = [
            f"  {what[:100]} in {listing(places, 3)[:200]}" for what, places in missing.items()
        ]
        remedy = "Export the ONNX file without them, or keep only the outputs that need none."
        raise MatloomError("\n".join(["These parts of ONNX are not supported:", *lines, remedy]))
