"""A PyTorch model that stops before its last selection, and returns the candidates instead."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from matloom.spec.model.selection import CandidateCall
from matloom.support.errors import MatloomError

from .original import tensors_in


class Watcher(TorchFunctionMode):
    """Shows `observe` each tensor of each call of a torch function that depends on the inputs.

    Other calls are not counted, since a model may make them only once, as when it caches a grid.
    """

    def __init__(self, inputs: Any, observe: Callable[[CandidateCall, torch.Tensor], None]) -> None:
        super().__init__()
        self._observe, self._calls = observe, Counter[str]()
        self._dependent = WeakIdKeyDictionary({x: True for x in tensors_in(inputs)})

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name, operands = getattr(function, "__name__", ""), list(tensors_in([args, kwargs]))
        results = list(tensors_in(args[0] if name == "__setitem__" else result))
        if results and any(x in self._dependent for x in _read(name, operands)):
            self._dependent.update({x: True for x in results})
            for place, x in enumerate(operands + results):
                self._observe(CandidateCall(name, self._calls[name], place), x)
            self._calls[name] += 1
        return result


def _read(function: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the operands whose values a function reads, and not just their shapes or types."""
    if function.startswith("new_") or function.endswith("_like"):
        return []
    return operands[:1] if function == "to" or function.endswith("_as") else operands


class _Complete(BaseException):
    """Ends a forward pass. It is no `Exception`, so that the model's own code does not catch it."""


def until_selection(
    model: nn.Module, sources: Sequence[CandidateCall], names: Sequence[str]
) -> nn.Module:
    """Return a module that shares all with `model`, and whose result has these names."""
    model = unwrapped(model)
    kind: Any = type(model)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        found: dict[CandidateCall, torch.Tensor] = {}

        def keep(source: CandidateCall, x: torch.Tensor) -> None:
            if source in sources:
                found[source] = x.clone()  # A later step may change it in place.
                if len(found) == len(set(sources)):
                    raise _Complete

        try:
            with _leaving_a_trace_in_order(), Watcher([args, kwargs], keep):
                kind.__call__(self, *args, **kwargs)
        except _Complete:
            return {name: found[source] for name, source in zip(names, sources, strict=True)}
        raise MatloomError(
            "The model does not reach the selection that it ended in at export. Give the model, "
            "and the kind of input, that the bundle was exported from."
        )

    head = copy.copy(model)
    head.__class__ = type(kind.__name__, (type(head),), {"__call__": call})
    return head


@contextmanager
def _leaving_a_trace_in_order() -> Iterator[None]:
    """torch's tracer notes each module that it enters, and misses one that an exception leaves."""
    mode = get_proxy_mode()
    entered = mode.tracer.module_stack if mode else {}
    depth = len(entered)
    try:
        yield
    finally:
        while len(entered) > depth:
            entered.popitem()


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside `DataParallel` or `torch.compile`."""
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module
