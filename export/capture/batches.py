"""Calibration data, in whatever form it comes, as arguments of the model's `forward`."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from matloom.reference.calls import CallForm
from matloom.spec.model.nesting import flatten, is_array, nest
from matloom.support.errors import MatloomError

#: A loader is read up to this many batches, so that an endless one ends. A list is read whole.
MAX_BATCHES = 1024
#: A model with state needs every step, so its loader must end within so many steps and bytes.
MAX_STEPS, _MAX_STEP_BYTES = 100_000, 1 << 30

Batch = dict[str, torch.Tensor]

PACKED_SEQUENCES = (
    "The shape of a packed sequence depends on the values of its lengths, and the core needs "
    "shapes that follow from the inputs' shapes. Give the layer the padded tensor instead, and "
    "pick each sequence's last output with its length."
)

_LABELS = ("label", "target", "start_positions", "end_positions")
#: NumPy types of the `ml_dtypes` package, as ONNX files bring them. PyTorch cannot take those.
_NARROW_FLOATS = ("bfloat16", "float8_", "float6_", "float4_")


@dataclass
class Calibration:
    """The calibration data, and what it shows of how the model is called."""

    #: The tensor arguments of each batch, by name, in the order of `forward`'s parameters.
    batches: list[Batch]
    #: The other arguments, which every batch shares.
    fixed: dict[str, Any]
    #: The names of the positional parameters.
    parameters: tuple[str, ...]
    #: How the user passes the tensors of a batch, and the other arguments.
    form: CallForm
    #: The defaults of parameters that no batch gives, which a call may then spell out.
    defaults: dict[str, Any]
    #: Pairs of inputs that some batch gives one and the same tensor.
    shared: set[tuple[str, str]]
    #: What a loader holds past `MAX_BATCHES`. It is read only by `read_all_steps`.
    unread: Iterator[Batch] = field(default_factory=lambda: iter(()))

    def read_all_steps(self) -> None:
        """Read a loader to its end, since a state may drift only late."""
        size = 0
        for batch in self.unread:
            size += sum(x.nbytes for x in batch.values())
            if len(self.batches) >= MAX_STEPS or size > _MAX_STEP_BYTES:
                raise MatloomError(
                    "The model keeps state, so export checks every step of the calibration, and "
                    f"that has not ended after {len(self.batches):,}. Give the steps as a list. "
                    "To take some of an endless stream, use list(itertools.islice(stream, N))."
                )
            self.batches.append(batch)

    def fix(self, name: str, value: Any) -> None:
        """Add an argument to every call."""
        self.fixed[name] = value
        self.form = replace(self.form, arguments={**self.form.arguments, name: value})


def read_calibration(data: Any, signature: inspect.Signature) -> Calibration:
    if isinstance(data, Calibration):
        return data
    loader = isinstance(data, torch.utils.data.DataLoader)
    if isinstance(data, torch.Tensor | np.ndarray | tuple | Mapping):
        data = [data]
    elif not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise _not_a_batch(data)
    elif isinstance(data, torch.utils.data.Dataset):
        raise MatloomError(
            "The calibration is a Dataset. Wrap it in a DataLoader, to make batches."
        )
    items = iter(data)
    given = list(itertools.islice(items, None if isinstance(data, list) else MAX_BATCHES))
    if not given:
        raise MatloomError("The calibration holds no batch. Give at least one typical input.")
    if packed := _is_packed(given[0], signature, loader):
        signature = inspect.Signature([Parameter("batch", Parameter.VAR_KEYWORD)])
    given = [_unwrapped(batch, signature, loader) for batch in given]
    named = [_name(batch, signature, loader) for batch in given]
    declared = [
        name for name, p in signature.parameters.items() if p.kind < Parameter.VAR_POSITIONAL
    ]
    spread = [name for name in named[0] if name not in signature.parameters and name[-1].isdigit()]
    variadic = any(p.kind == Parameter.VAR_POSITIONAL for p in signature.parameters.values())
    parameters = tuple(declared + (spread if variadic else []))
    only = sum(p.kind == Parameter.POSITIONAL_ONLY for p in signature.parameters.values())
    split = [_split(arguments, parameters) for arguments in named]
    batches = [batch for batch, _ in split if all(x.numel() for x in batch.values())]
    if not batches:
        raise MatloomError("The calibration holds no values. Give at least one typical input.")
    if not batches[0]:
        kinds = (f"{name} is a {type(value).__name__}" for name, value in named[0].items())
        raise MatloomError(
            f"The calibration holds no tensor: {', '.join(kinds) or 'it is empty'}. Give tensors "
            '(a tokenizer needs return_tensors="pt").'
        )
    for batch, fixed in split:
        _check_alike(batch, fixed, *split[0])
    defaults = {
        name: p.default
        for name, p in signature.parameters.items()
        if name not in named[0] and p.kind != p.POSITIONAL_ONLY
        if p.default is not None and _is_plain(p.default)
    }
    positional = len(parameters) if variadic and spread else only
    if not isinstance(given[0], Mapping):
        positional = len(named[0])
    for name in parameters[:positional]:
        if name not in named[0]:
            raise MatloomError(f"The calibration lacks {name}. Add it.")
    form = CallForm(_with_values(named[0], split[0][1]), parameters[:positional], packed)
    shared = {pair for arguments in named for pair in _shared(arguments)}

    def unread() -> Iterator[Batch]:
        for item in items:
            arguments = _name(_unwrapped(item, signature, loader), signature, loader)
            batch, fixed = _split(arguments, parameters)
            _check_alike(batch, fixed, *split[0])
            if all(x.numel() for x in batch.values()):
                yield batch

    return Calibration(batches, dict(split[0][1]), parameters, form, defaults, shared, unread())


def _with_values(arguments: dict[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with Python's numbers in place of NumPy's."""
    return CallForm(arguments).filled(fixed)[1]


def _shared(arguments: dict[str, Any]) -> Iterator[tuple[str, str]]:
    arrays = [(name, x) for name, x in flatten(arguments).items() if is_array(x)]
    for (first, x), (second, y) in itertools.permutations(arrays, 2):
        if x is y:
            yield first, second


def _sole_mapping(batch: Any, loader: bool) -> Mapping[str, Any] | None:
    """Return the mapping that a batch is, or that it holds alone or with a loader's labels."""
    if isinstance(batch, list | tuple) and batch and (loader or len(batch) == 1):
        batch = batch[0]
    return batch if isinstance(batch, Mapping) else None


def _unwrapped(batch: Any, signature: inspect.Signature, loader: bool) -> Any:
    """Return the mapping in a batch, unless it is only the first of several arguments."""
    mapping = _sole_mapping(batch, loader)
    if mapping is None:
        return batch
    is_first = len(_required(signature)) > 1 and not _named(mapping, signature)
    return batch if is_first else mapping


def _required(signature: inspect.Signature) -> list[str]:
    every = signature.parameters.values()
    return [p.name for p in every if p.default is p.empty and p.kind < Parameter.VAR_POSITIONAL]


def _named(mapping: Mapping[str, Any], signature: inspect.Signature) -> int:
    """Count the keys of a mapping that name a parameter, or a part of one."""
    return sum(str(key).partition(".")[0] in signature.parameters for key in mapping)


def _is_packed(batch: Any, signature: inspect.Signature, loader: bool) -> bool:
    """Tell a mapping that is `forward`'s one argument from a mapping of its arguments."""
    mapping = _sole_mapping(batch, loader)
    if mapping is None or len(_required(signature)) != 1:
        return False
    takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
    if isinstance(batch, tuple) and not (loader or takes_any):
        return _named(mapping, signature) < len(mapping)
    return not _named(mapping, signature)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def _not_a_batch(item: Any) -> MatloomError:
    return MatloomError(
        f"The calibration holds a {type(item).__name__}. Give a tensor, a tuple of positional "
        "arguments or a mapping of keyword arguments, or a list or DataLoader of those."
    )


def _name(batch: Any, signature: inspect.Signature, loader: bool) -> dict[str, Any]:
    """Return one batch's arguments by name, without the labels that a loader adds."""
    every = signature.parameters.values()
    names = [p.name for p in every if p.kind < Parameter.VAR_POSITIONAL]
    required = _required(signature)
    if isinstance(batch, Mapping):
        batch = nest(batch) if any(key.partition(".")[0] in names for key in batch) else batch
        wanted: Callable[[str], bool] = lambda name: True  # noqa: E731
        if loader and required:
            wanted = lambda name: name in required or (name in names and "mask" in name)  # noqa: E731
        elif loader and not names:
            wanted = lambda name: (  # noqa: E731
                isinstance(batch[name], torch.Tensor) and not name.startswith(_LABELS)
            )
        elif loader:
            wanted = lambda name: name in names and not name.startswith(_LABELS)  # noqa: E731
        return {name: value for name, value in batch.items() if wanted(name)}
    if isinstance(batch, torch.Tensor | np.ndarray):
        batch = (batch,)
    if not isinstance(batch, list | tuple):
        raise _not_a_batch(batch)
    if loader or isinstance(batch, list):
        batch = batch[: max(len(required), 1)]
    for rest in (p.name for p in every if p.kind == Parameter.VAR_POSITIONAL):
        names += [f"{rest}_{n}" for n in range(len(batch) - len(names))]
    if len(batch) > len(names):
        raise MatloomError(
            f"A calibration batch has {len(batch)} arguments, but forward takes "
            f"({', '.join(names)}). Leave out the labels, and put several batches in a list."
        )
    return dict(zip(names, batch, strict=False))


def _split(arguments: dict[str, Any], parameters: tuple[str, ...]) -> tuple[Batch, dict[str, Any]]:
    """Return the tensors and the other values, by their flat names."""
    for name, value in arguments.items():
        if isinstance(value, torch.nn.utils.rnn.PackedSequence):
            raise MatloomError(f"The argument {name} is a PackedSequence. {PACKED_SEQUENCES}")
    in_order = [p for p in parameters if p in arguments] + sorted(arguments.keys() - parameters)
    tensors, fixed = {}, {}
    for name, value in flatten({name: arguments[name] for name in in_order}).items():
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, np.ndarray) and value.dtype.name.startswith(_NARROW_FLOATS):
            value = value.astype(np.float32)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
        if isinstance(value, torch.Tensor) and not value.is_complex():
            tensors[name] = value.detach().cpu().contiguous()
        elif _is_plain(value) or isinstance(value, int | float | str):
            fixed[name] = value
        else:
            raise MatloomError(
                f"The argument {name} is a {type(value).__name__}. Give a tensor of real numbers "
                '(a tokenizer needs return_tensors="pt"), a number, a string or None, or a '
                "tuple, list or dict of those."
            )
    return tensors, fixed


def _check_alike(batch: Batch, fixed: dict[str, Any], first: Batch, shared: dict[str, Any]) -> None:
    if batch.keys() != first.keys() or fixed != shared:
        raise MatloomError(
            f"One calibration batch has the arguments {[*batch, *fixed.items()]}, and another "
            f"{[*first, *shared.items()]}. Give all of them the same arguments."
        )
    for name, x in batch.items():
        if x.dim() != first[name].dim():
            raise MatloomError(
                f"The calibration gives {name} the shapes {tuple(first[name].shape)} and "
                f"{tuple(x.shape)}. Give every batch the same number of axes."
            )
