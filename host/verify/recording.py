"""Running the user's own model beside a bundle, and recording what its layers give."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, signature
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from matloom.reference import memory
from matloom.reference.calls import CallForm, leading_tensors
from matloom.reference.candidates import until_selection
from matloom.reference.original import (
    Original,
    Tensors,
    as_array,
    as_tensor,
    borrowed,
    picked,
    tensors_in,
)
from matloom.spec.model.graph import Graph, Layer
from matloom.spec.model.nesting import flatten, is_tensor, nest
from matloom.spec.model.selection import CandidateCall
from matloom.spec.model.signature import Arrays, by_name, is_by_name
from matloom.support.errors import MatloomError

#: The tensors that one call of a module returned.
Returned = list[NDArray[Any]]
#: For each layer, PyTorch's tensors of which it may be one.
Captured = dict[Layer, list[NDArray[Any]]]


@dataclass(frozen=True)
class UserCall:
    """How the user gave one batch, so that any part of it can be given the same way."""

    form: CallForm
    #: What the user gave for each of the graph's inputs.
    given: Mapping[str, Any]


class Reference:
    """Calls the user's model with a graph's inputs, and records its layers. See `reference_to`."""

    def __init__(self, original: Original, graph: Graph, positional: int | None) -> None:
        self._original, self._graph = original, graph
        self._modules = list(_paths(original.model))
        kinds = {p.kind for p in signature(self._modules[0][1].forward).parameters.values()}
        # The inputs of `forward(self, batch)` are the keys of its one argument.
        self._packed = not graph.parameters and Parameter.POSITIONAL_OR_KEYWORD in kinds
        if positional is None and kinds & {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL}:
            positional = len(graph.parameters)
        #: How many arguments the model must get by position, if it insists.
        self._positional = positional

    def call_like(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> UserCall:
        """Return the call of the model that stands for `net(*args, **kwargs)`."""
        graph = self._graph
        named = by_name(graph, args, kwargs)
        arguments = self._nested({**graph.fixed, **named})
        if self._positional is not None:
            count = self._positional
        elif not is_by_name(graph, args, kwargs):
            count = len(args)
        elif graph.by_position is not None:
            count = graph.by_position
        else:
            count = len(leading_tensors(graph.parameters, arguments))
        by_position = tuple(takewhile(arguments.__contains__, graph.parameters[:count]))
        return UserCall(CallForm(arguments, by_position, self._packed), flatten(named) | named)

    def _nested(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Gather values with names such as "hx.0" into the arguments that they are part of."""
        parameters = self._graph.parameters
        parts = {k: v for k, v in named.items() if "." in k and k.partition(".")[0] in parameters}
        return nest(parts) | {name: value for name, value in named.items() if name not in parts}

    def __call__(self, call: UserCall, arrays: Arrays) -> tuple[list[NDArray[Any]], Captured]:
        """Return the outputs, in the graph's order, and what the graph's layers gave."""
        with self._recording() as calls:
            outputs = self._run(call.form, self._tensors(call, arrays))
        return outputs, self._candidates(calls)

    def hidden_state(self, call: UserCall, arrays: Arrays) -> str | None:
        """Say how the model's answer depends on earlier calls, if it does."""
        run = partial(self._run, call.form)
        attributes = memory.remembered(run, self._original.snapshot, self._tensors(call, arrays))
        return None if attributes is None else memory.describe(attributes)

    def _tensors(self, call: UserCall, arrays: Arrays) -> Tensors:
        """Return the arrays in the user's own types. A tensor that was given twice is one again."""
        made: dict[int, torch.Tensor] = {}
        for spec in self._graph.inputs:
            given, tensor = call.given[spec.name], as_tensor(arrays[spec.name])
            if is_tensor(given):
                tensor = tensor.to(given.dtype)
            elif spec.kind == "float":
                tensor = tensor.to(self._original.precision)
            elif isinstance(given, np.ndarray) and given.dtype.kind in "iu":
                tensor = as_tensor(arrays[spec.name].astype(given.dtype))
            made.setdefault(id(given), tensor)
        return {spec.name: made[id(call.given[spec.name])] for spec in self._graph.inputs}

    def _run(self, form: CallForm, tensors: Tensors) -> list[NDArray[Any]]:
        try:
            result = self._original(form, tensors)
        except MatloomError:
            raise
        except Exception as error:  # the model's own code
            raise MatloomError(
                f"The PyTorch model failed on this input: {type(error).__name__}: {error}\n"
                "Check that it is the model that the bundle was exported from."
            ) from error
        return picked(result, self._graph.outputs)

    @contextmanager
    def _recording(self) -> Iterator[dict[str, list[Returned]]]:
        calls: dict[str, list[Returned]] = {}

        def record(path: str, module: Any, args: Any, output: Any) -> None:
            calls.setdefault(path, []).append([as_array(x) for x in tensors_in(output)])

        wanted = {layer.module for layer in self._graph.layers}
        with ExitStack() as hooks:
            for path, module in self._modules:
                if path in wanted:
                    hooks.enter_context(module.register_forward_hook(partial(record, path)))
            yield calls

    def _candidates(self, calls: dict[str, list[Returned]]) -> Captured:
        """A module with several paths cannot tell by which it was called, so any call may do."""
        paths = Counter(id(module) for _, module in self._modules)
        shared = {path for path, module in self._modules if paths[id(module)] > 1}
        captured = {}
        for layer in self._graph.layers:
            own = calls.get(layer.module, [])
            own = own if layer.module in shared else own[layer.call : layer.call + 1]
            captured[layer] = [tensor for call in own for tensor in call]
        return captured


@contextmanager
def reference_to(
    model: Any, graph: Graph, sources: Sequence[CandidateCall] = ()
) -> Iterator[Reference]:
    """Borrow a module or an `ExportedProgram`. It is left as it began.

    With the `sources` of a selection's candidates, it runs only as far as those.
    """
    positional = None
    if isinstance(model, torch.export.ExportedProgram):
        positional = model.call_spec.in_spec.child(0).num_children
        model = _with_modules(model)
    if not isinstance(model, torch.nn.Module):
        raise MatloomError(
            f"compare takes an nn.Module or an ExportedProgram, not {type(model).__name__}. "
            "Pass the model that the bundle was exported from."
        )
    if sources:
        model = until_selection(model, sources, list(graph.outputs))
    with torch.random.fork_rng(devices=[]), borrowed(model) as original:
        yield Reference(original, graph, positional)


def _with_modules(program: Any) -> Any:
    """Return an exported program as a tree of modules, on which hooks work."""
    with warnings.catch_warnings(action="ignore"):
        try:
            module = torch.export.unflatten(program)
        except Exception:  # unflatten refuses some programs; their outputs can still be compared
            return program.module(check_guards=False)
    # The bundle may accept sizes that the program was not exported with.
    module.check_input_constraints = False
    return module


def _paths(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every module with the path that the exporter gives it, which leaves out wrappers."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        yield from _paths(module.module, path)
    elif "_orig_mod" in module._modules:  # torch.compile
        yield from _paths(module._orig_mod, path)
    else:
        yield path, module
        for name, child in module._modules.items():
            if child is not None:
                # `unflatten` makes a module's second call a module of its own, "name@1".
                own = re.sub(r"@\d+$", "", name)
                yield from _paths(child, f"{path}.{own}" if path else own)
