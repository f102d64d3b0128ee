"""The inputs that an ONNX file declares, as the parameters of a module's `forward`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from matloom.spec.model.nesting import identifier
from matloom.support.errors import MatloomError

from .element_types import as_computed

#: A tensor for each input of a file, by name, or an array if it is a setting.
Feed = dict[str, Any]


@dataclass(frozen=True)
class OnnxInput:
    """An input as the file declares it."""

    #: Its name in the file, and as an argument in Python.
    name: str
    argument: str
    element_type: int
    #: A number for a fixed size and a name for a free one. None if the file gives no shape.
    shape: tuple[int | str, ...] | None

    def accepts(self, shape: Sequence[Any]) -> bool:
        """In a trace, comparing a size with a number also fixes it."""
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(type(n) is str or n == m for n, m in pairs)

    def check(self, shape: Sequence[Any]) -> None:
        if not self.accepts(shape):
            sizes = ", ".join(map(str, self.shape or ()))
            raise MatloomError(
                f"The ONNX model takes {self.argument} of shape ({sizes}), and the data has "
                f"{tuple(shape)}. Give data of that shape, or export the file with that size free."
            )


@dataclass(frozen=True)
class OnnxState:
    """An input that starts at zero, and then takes what an output was at the call before."""

    input: OnnxInput
    output: str
    shape: tuple[int, ...]

    @property
    def buffer(self) -> str:
        """Its name in a module. No step's name starts with an underscore."""
        return f"_state_{self.input.argument}"


@dataclass(frozen=True)
class OnnxInterface:
    """How a model is called, and what it returns."""

    inputs: tuple[OnnxInput, ...]
    #: Whether the result is a dictionary of outputs, as it is if the file has several.
    is_named: bool
    #: The number of samples that the file fixes, if the first axis has been freed all the same.
    freed_batch: int | None = None
    #: The file's other inputs: those that are fixed to a number, and those that are fed back.
    settings: tuple[tuple[OnnxInput, Any], ...] = ()
    states: tuple[OnnxState, ...] = ()
    #: With states, the outputs that a call returns.
    results: tuple[str, ...] = ()

    @property
    def fixed_batch(self) -> int | None:
        """The size that the first axis of every input is fixed at, if there is one."""
        sizes = {x.shape[0] if x.shape and len(x.shape) > 1 else None for x in self.inputs}
        size = sizes.pop() if len(sizes) == 1 else None
        return size if isinstance(size, int) else None

    def with_free_batch(self) -> "OnnxInterface":
        inputs = (replace(x, shape=("batch", *(x.shape or ())[1:])) for x in self.inputs)
        return replace(self, inputs=tuple(inputs), freed_batch=self.fixed_batch)

    def with_settings(self, values: Mapping[str, Any]) -> "OnnxInterface":
        """Fix the inputs that have a number here, by the name of their argument."""
        settings = tuple((x, values[x.argument]) for x in self.inputs if x.argument in values)
        inputs = tuple(x for x in self.inputs if x.argument not in values)
        return replace(self, inputs=inputs, settings=settings)

    def with_states(self, states: Sequence[OnnxState], results: Sequence[str]) -> "OnnxInterface":
        """Feed these back from call to call. `results` are the outputs that a call returns."""
        inputs = tuple(x for x in self.inputs if all(x != state.input for state in states))
        is_named = len(results) > 1
        return replace(
            self, inputs=inputs, is_named=is_named, states=tuple(states), results=tuple(results)
        )

    @property
    def signature(self) -> inspect.Signature:
        """The inputs in order, and then the settings, each with its value as the default."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        inputs = [inspect.Parameter(x.argument, kind) for x in self.inputs]
        settings = [inspect.Parameter(x.argument, kind, default=n) for x, n in self.settings]
        return inspect.Signature([*inputs, *settings])

    def install(self, module: nn.Module, run: Callable[[Feed], Mapping[str, Any]]) -> None:
        """Give a module a `forward` that calls `run`, and a buffer for each state."""
        signature = self.signature
        for state in self.states:
            module.register_buffer(state.buffer, torch.zeros(state.shape))

        def forward(*args: Any, **kwargs: Any) -> Any:
            tensors = signature.bind(*args, **kwargs).arguments
            for declared in self.inputs:
                declared.check(tensors[declared.argument].shape)
            feed = self.feed(tensors)
            feed |= {state.input.name: getattr(module, state.buffer) for state in self.states}
            results = dict(run(feed))
            for state in self.states:
                setattr(module, state.buffer, results[state.output])
            results = {name: results[name] for name in self.results or results}
            return results if self.is_named else next(iter(results.values()))

        forward.__signature__ = signature  # type: ignore[attr-defined]
        module.forward = forward

    def feed(self, tensors: Mapping[str, torch.Tensor]) -> Feed:
        """Return a call's tensors and the settings, by their names in the file."""
        feed: Feed = {x.name: tensors[x.argument] for x in self.inputs}
        for x, number in self.settings:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(x.element_type)
            feed[x.name] = as_computed(np.full([1] * len(x.shape or ()), number, dtype))
        return feed


def read_inputs(graph: onnx.GraphProto, names: Sequence[str]) -> tuple[OnnxInput, ...]:
    inputs: dict[str, OnnxInput] = {}
    for value in graph.input:
        if value.name not in names:  # a weight, which old files list as an input too
            continue
        argument, declared = identifier(value.name), value.type.tensor_type
        while argument in inputs:
            argument += "_"
        sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in declared.shape.dim)
        shape = tuple(sizes) if declared.HasField("shape") else None
        inputs[argument] = OnnxInput(value.name, argument, declared.elem_type, shape)
    return tuple(inputs.values())
