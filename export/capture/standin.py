"""A private copy of the user's model, in the plain form that torch.export can capture."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from matloom.reference.candidates import unwrapped
from matloom.reference.state import Snapshot
from matloom.support.errors import MatloomError

from ..real.values import transform
from .batches import Calibration
from .foreign import Foreign
from .outputs import structure, without
from .quantized import dequantized
from .replay import ORIGIN, Replay
from .rotary import make_rotary_traceable

#: A module's path, its class's name, and which call of it this is.
ModuleCall = tuple[str, str, int]


def _plain(module: nn.Module) -> nn.Module:
    module = dequantized(unwrapped(module))
    if isinstance(module, torch.jit.ScriptModule):
        raise MatloomError(
            "TorchScript cannot be exported. Give the nn.Module that it was made from, or a "
            "program from torch.export."
        )
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _plain(child)
    module.training = False
    make_rotary_traceable(module)
    # YOLO's head compares each input's shape with the last, which would fix the batch size.
    if {"dynamic", "anchors", "shape"} <= set(dir(module)):
        module.dynamic = True
    # A cache of keys and values would be one more output for the core to compute and send.
    if getattr(getattr(module, "config", None), "use_cache", False):
        module.config.use_cache = False
    return module


def signature_of(module: nn.Module) -> inspect.Signature:
    return module.signature if isinstance(module, Replay) else inspect.signature(module.forward)


def module_calls(node: torch.fx.Node) -> list[ModuleCall]:
    """Return the calls of the user's modules that a node is in, the outermost first."""
    origin = node.meta.get("custom", {}).get(ORIGIN)
    calls = []
    for key, (path, kind) in (origin or node.meta.get("nn_module_stack", {})).items():
        holder, _, inner = path.partition(".")
        if origin or holder == "model":  # where `Flat` keeps it
            _, repeated, count = key.rpartition("@")
            name = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
            calls.append((path if origin else inner, name, int(count) if repeated else 0))
    return calls


def check_is_model(model: Any) -> None:
    if not isinstance(model, nn.Module | torch.export.ExportedProgram):
        remedy = "Load a checkpoint's weights into the model, and give that."
        raise MatloomError(
            "The model must be an nn.Module, an ExportedProgram, or a name such as hf:NAME or "
            f"model.onnx, not {type(model).__name__}. "
            + ("Make an instance of it." if inspect.isclass(model) else remedy)
        )


def private_copy(model: Any) -> nn.Module:
    """Return a copy on the CPU, in eval mode, without wrappers or torch.ao's layers."""
    if isinstance(model, torch.export.ExportedProgram):
        return Replay(model).cpu()
    if isinstance(model, Foreign):
        return model.translated()
    check_is_model(model)
    model = unwrapped(model)
    # Tensors that a past call left on a module may be inside an autograd graph.
    memo = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module._buffers.values())
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        return _plain(copy.deepcopy(model, memo)).cpu().eval().requires_grad_(False)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise MatloomError(
            f"The model cannot be copied to the CPU: {error}. Load its weights, and remove "
            "attributes that copy.deepcopy cannot handle."
        ) from error


class Flat(nn.Module):
    """Takes the model's tensor arguments in a row, and returns its tensors in a row."""

    def __init__(self, model: nn.Module, calibration: Calibration) -> None:
        super().__init__()
        self.model = model
        self.names = list(calibration.batches[0])
        self.form = calibration.form
        #: The names of the outputs that the user does not want.
        self.dropped: frozenset[str] = frozenset()
        self._initial: Snapshot | None = None

    @property
    def keeps_state(self) -> bool:
        return self._initial is not None

    def keep_state(self, fresh: nn.Module) -> None:
        """Take a copy that has not run yet. From now on, `one_call` puts its buffers back."""
        self.model = fresh
        self._initial = Snapshot(fresh)

    @contextmanager
    def one_call(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._initial:
                self._initial.restore()

    def structured(self, *tensors: torch.Tensor) -> Any:
        args, kwargs = self.form.filled(dict(zip(self.names, tensors, strict=True)))
        return without(structure(self.model(*args, **kwargs)), self.dropped)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        found: list[Any] = []
        with self._replacing_in_place():
            transform(self.structured(*tensors), found.append)
            results = [tensor for tensor in found if tensor is not None]
            # A result may be a view of a buffer that is about to change.
            return [x.clone() for x in results] if self.keeps_state else results

    @contextmanager
    def _replacing_in_place(self) -> Iterator[None]:
        """Turn `self.hidden = new` into a write to that buffer, which alone a trace records."""
        registries = [module._buffers for module in self.model.modules() if self.keeps_state]
        before = [(each, name, old) for each in registries for name, old in each.items()]
        yield
        replaced = [(each, name, old) for each, name, old in before if each[name] is not old]
        values = [each[name].clone() for each, name, _ in replaced]
        for (each, name, old), new in zip(replaced, values, strict=True):
            if new.shape != old.shape:
                raise ValueError(f"it changes the shape of its buffer {name}")
            each[name] = old
            old.copy_(new)

    def run(self, batch: Mapping[str, Any]) -> list[torch.Tensor]:
        """Call the model on copies, since it may change its inputs in place."""
        with self.one_call():
            return self.forward(*(torch.as_tensor(batch[name]).clone() for name in self.names))
