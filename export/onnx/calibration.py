"""Fitting calibration data to what an ONNX file declares, and trying the translation on it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from matloom.data.limits import listing
from matloom.reference.original import tensors_in
from matloom.support.errors import MatloomError

from ..capture.batches import MAX_BATCHES, Batch, read_calibration
from ..capture.foreign import Foreign
from ..checks.probes import CLOSE, float_agreement
from .element_types import TYPES
from .interface import OnnxInput, OnnxInterface
from .values import Bounded

#: A model that rounds its activations agrees with its translation at least this well. The least
#: difference before a rounding can be a whole step after it.
_CLOSE_IF_ROUNDED = 15.0
#: A fixed batch stays fixed if trying a larger one would take more input values than this.
_MOST_TRIED = 1 << 24


def batches_for(
    interface: OnnxInterface, calibration: Any, steering: Collection[str]
) -> tuple[list[Batch], dict[str, Any]]:
    """Return the batches with the model's own names and types, and the values of its settings.

    A setting is an input that is given as a Python number, or one of the `steering` inputs that
    holds a single number.
    """
    names = {x.name: x.argument for x in interface.inputs}

    def renamed(batch: Any) -> Any:
        is_named = isinstance(batch, Mapping)
        return {names.get(key, key): x for key, x in batch.items()} if is_named else batch

    given = list(map(renamed, calibration)) if type(calibration) is list else renamed(calibration)
    read = read_calibration(given, interface.signature)
    if {*read.batches[0], *read.fixed} < set(names.values()):  # It leaves out a state.
        read.read_all_steps()
    batches = read.batches
    if len(interface.inputs) == len(batches[0]) == 1:
        batches = [dict(zip(names.values(), batch.values(), strict=True)) for batch in batches]
    present = [x for x in interface.inputs if x.argument in batches[0]]
    settings: dict[str, Any] = {}
    for x in interface.inputs:
        if isinstance(number := read.fixed.get(x.argument), int | float):
            _typed(x, torch.tensor(np.asarray(number)))  # which refuses one that does not fit
            settings[x.argument] = number
    batches = [{x.argument: _typed(x, each[x.argument]) for x in present} for each in batches]
    for x in present:
        if x.name in steering and len(present) > 1 and batches[0][x.argument].numel() == 1:
            settings[x.argument] = _only_value(x, [batch.pop(x.argument) for batch in batches])
    return batches, settings


def _only_value(setting: OnnxInput, tensors: list[torch.Tensor]) -> Any:
    values = torch.cat([x.reshape(-1) for x in tensors]).unique().tolist()
    if len(values) > 1:
        raise MatloomError(
            f"The ONNX model branches on {setting.argument}, and a bundle holds one path, but the "
            f"calibration has the values {listing(list(map(str, values)))}. Export a bundle for "
            "each."
        )
    return values[0]


def as_steps(batches: list[Batch], size: int) -> list[Batch]:
    """Return the steps of a model with state. A single batch holds them along its first axis."""
    counts = {x.shape[:1] for x in batches[0].values()}
    if len(batches) > 1 or len(counts) > 1 or () in counts:
        return batches
    return cut(batches, size, most=None)


def _typed(declared: OnnxInput, x: torch.Tensor) -> torch.Tensor:
    # A type that is not supported is refused later, with all else that has no translation.
    typed = x.to(TYPES.get(declared.element_type, x.dtype))
    if not typed.is_floating_point() and not torch.equal(typed.double(), x.double()):
        raise MatloomError(
            f"The ONNX model takes {declared.argument} as {typed.dtype}, which cannot hold the "
            "calibration's values. Give it whole numbers of that type."
        )
    return typed


def check_shapes(interface: OnnxInterface, batches: list[Batch]) -> None:
    for batch in batches:
        for declared in interface.inputs:
            declared.check(batch[declared.argument].shape)


def check_translation(model: Foreign, batch: Batch) -> None:
    """Refuse a model whose translation fails, or does not give what ONNX Runtime gives."""
    # The translation goes first, since it alone has a limit on the memory that it takes.
    with Bounded():
        ours = list(tensors_in(model.translated()(**batch)))
    theirs = list(tensors_in(model(**batch)))
    if not all(x.isfinite().any() for x in theirs):
        raise MatloomError(
            "The ONNX model gives no finite number on the calibration. Check the data, and that "
            "the file is not damaged."
        )
    pairs = list(zip(ours, theirs, strict=True))
    worst = min(float_agreement(a, b) if a.shape == b.shape else -np.inf for a, b in pairs)
    if not worst >= (_CLOSE_IF_ROUNDED if model.rounds else CLOSE):
        raise MatloomError(
            "The translation of the ONNX model does not give ONNX Runtime's result on the "
            "calibration. If the file is not damaged, please report this with the file."
        )


def takes_any_batch(freed: Foreign, batch: Batch, size: int) -> bool:
    """Tell whether a file for `size` samples treats each alone, so that any number will do."""
    count = 2 * size + 1
    if count * max(x[0].numel() for x in batch.values()) > _MOST_TRIED:
        return False
    factors = torch.linspace(1, 0.5, count)

    def several(x: torch.Tensor) -> torch.Tensor:
        x = x[torch.arange(count) % len(x)]
        # Equal samples would hide an operator that mixes them.
        return (x.movedim(0, -1) * factors).movedim(-1, 0) if x.is_floating_point() else x

    try:
        check_translation(freed, {name: several(x) for name, x in batch.items()})
    except MatloomError:
        return False
    return True


def cut(batches: list[Batch], size: int, most: int | None = MAX_BATCHES) -> list[Batch]:
    """Return batches of `size` samples. Those that are left over are left out."""
    pieces = [
        {name: x[start : start + size] for name, x in batch.items()}
        for batch in batches
        for start in range(0, min(map(len, batch.values())) - size + 1, size)
    ]
    return pieces[:most] or batches
