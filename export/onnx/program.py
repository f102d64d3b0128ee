"""An ONNX graph as plain Python: constants as arrays, and nodes as steps."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from torch import nn

from matloom.spec.model.nesting import identifier

from .element_types import as_computed

#: A step becomes a child of a module, whose own attributes its name must avoid.
_ANY_MODULE = nn.Module()


@dataclass(frozen=True)
class OnnxStep:
    """One node. An input or output that is left out has the name ""."""

    #: The node's name as that of a module, so that errors and comparisons can point to it.
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def bodies(self) -> list["OnnxProgram"]:
        return [each for each in self.attributes.values() if isinstance(each, OnnxProgram)]

    def reads(self) -> set[str]:
        """Return its inputs, and the values that its bodies may take from outside."""
        inner = (step.inputs for body in self.bodies for step in body.every_step())
        results = (body.outputs for body in self.bodies)
        return set(self.inputs).union(*inner, *results)


@dataclass(frozen=True)
class OnnxProgram:
    """A graph, or the body of a branch or a loop."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, NDArray[Any]]
    steps: tuple[OnnxStep, ...]
    opset: int

    def every_step(self) -> Iterator[OnnxStep]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.every_step()

    def steering_inputs(self) -> set[str]:
        """Return the inputs on whose values, and not only shapes, a branch or a loop depends."""
        steps = list(self.every_step())
        makers = {name: step for step in steps for name in step.outputs if name}
        pending = [step.inputs[0] for step in steps if step.op == "If"]
        pending += [name for step in steps if step.op == "Loop" for name in step.inputs[:2]]
        reached: set[str] = set()
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                if name in makers and makers[name].op not in ("Shape", "Size"):
                    pending += makers[name].reads()
        return reached.intersection(self.inputs)

    def check(self) -> None:
        """Raise an error unless every value is made once, and before it is read."""
        made = {"", *self.inputs, *self.constants}
        for step in self.steps:
            if not made.issuperset(step.inputs) or made.intersection(filter(None, step.outputs)):
                raise ValueError(f"{step.name} reads a value that is missing, or makes one again")
            made.update(step.outputs)
        if not (self.inputs and self.outputs and (made - {""}).issuperset(self.outputs)):
            raise ValueError("it lacks its inputs or an output")

    def giving(self, outputs: Iterable[str]) -> "OnnxProgram":
        """Return the part that these outputs need."""
        outputs = tuple(outputs)
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                used = tuple(name if name in needed else "" for name in step.outputs)
                steps.append(replace(step, outputs=used))
                needed |= step.reads() - {""}
        constants = {name: x for name, x in self.constants.items() if name in needed}
        return replace(self, outputs=outputs, constants=constants, steps=tuple(reversed(steps)))


def read_program(graph: onnx.GraphProto, opset: int) -> OnnxProgram:
    if graph.sparse_initializer:
        raise ValueError("it has sparse weights")
    constants = {each.name: _array(each) for each in graph.initializer}
    inputs = tuple(each.name for each in graph.input if each.name not in constants)
    steps: dict[str, OnnxStep] = {}
    for number, node in enumerate(graph.node):
        attributes = {each.name: _attribute(each, opset) for each in node.attribute}
        is_standard = node.domain in ("", "ai.onnx", "ai.onnx.ml")
        op = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
        if op == "Constant":
            (value,) = attributes.values()
            constants[node.output[0]] = as_computed(np.asarray(value))
            continue
        name = identifier(node.name or op)
        while name in steps or hasattr(_ANY_MODULE, name):
            name = f"{name}_{number}"
        steps[name] = OnnxStep(name, op, tuple(node.input), tuple(node.output), attributes)
    outputs = tuple(each.name for each in graph.output)
    return OnnxProgram(inputs, outputs, constants, tuple(steps.values()), opset)


def _array(tensor: onnx.TensorProto) -> NDArray[Any]:
    return as_computed(onnx.numpy_helper.to_array(tensor))


def _attribute(attribute: onnx.AttributeProto, opset: int) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return _array(value)
        if isinstance(value, onnx.GraphProto):
            return read_program(value, opset)
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode() if isinstance(value, bytes) else value

    return plain(onnx.helper.get_attribute_value(attribute))
