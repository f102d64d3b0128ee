"""A user's calibration, which may be a file, texts, pictures or sound, as a model's batches."""

import inspect
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from matloom.data.arrays import as_array
from matloom.data.chat import as_conversations
from matloom.data.dataset import Dataset
from matloom.data.description import Description
from matloom.data.in_memory import dataset_of, is_sample
from matloom.data.samples import as_arguments, read_calibration_file
from matloom.reference.pickles import read_pickle
from matloom.spec.model.nesting import flatten, holds_arrays, is_array, nest, refill
from matloom.support.errors import MatloomError

from ..capture.foreign import Foreign
from .builtin import CALIBRATION, HELD_BACK, builtin_samples

#: Texts or pictures that go through the model at once, unless the user says otherwise.
_USUAL_BATCH = 8
_NEVER_SAMPLES = (Mapping, torch.utils.data.DataLoader, torch.utils.data.Dataset)


@dataclass(frozen=True)
class CalibrationData:
    #: In one of the forms that the exporter takes.
    batches: Any
    #: What they were made of, unless the user gave the batches.
    dataset: Dataset | None = None
    #: How many of the last batches are only to check the result.
    held_back: int = 0


def prepare(
    given: Any, model: Any, description: Description, batch_size: int | None, trust: bool
) -> CalibrationData:
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise MatloomError(f"batch_size must be an integer, 1 or more, not {batch_size!r}.")
    if given is None:
        return _builtin(model, description, batch_size)
    if isinstance(given, str | os.PathLike):
        dataset = _read(given, description, trust)
    elif description.tokenizer and _is_named_arrays(given):
        named = {name: as_array(x) for name, x in given.items()}
        dataset = Dataset("arrays", [named], str)
    elif not isinstance(given, list | tuple) and is_sample(given, description):
        dataset = dataset_of([given], description)
    else:
        first, given = _peek(given)
        if not is_sample(first, description):
            return CalibrationData(_cut_given(given, batch_size))
        dataset = dataset_of(given, description)
    return CalibrationData(_batches(dataset, model, description, batch_size), dataset)


def _builtin(model: Any, description: Description, batch_size: int | None) -> CalibrationData:
    tokenizer = description.tokenizer
    if not ((tokenizer and tokenizer.reads_text) or description.pictures or description.sound):
        reason = description.unkept or "it has no tokenizer or preprocessing"
        raise MatloomError(
            f"The built-in texts, pictures and sound cannot calibrate this model: {reason}. Give "
            "some typical inputs, with --calibrate or as the second argument of export_model."
        )
    samples = builtin_samples(description, CALIBRATION)
    batches = _batches(samples, model, description, batch_size)
    held_back = _batches(builtin_samples(description, HELD_BACK), model, description, batch_size)
    return CalibrationData(batches + held_back, samples, len(held_back))


def _read(path: str | os.PathLike[str], description: Description, trust: bool) -> Dataset:
    if isinstance(path, str) and description.tokenizer and not os.path.exists(path):
        raise MatloomError(f"There is no file {path!r:.200}. Give its path, or a list of texts.")
    return read_calibration_file(path, description, partial(read_pickle, trust=trust))


def _is_named_arrays(given: Any) -> bool:
    """Tell a tokenizer's output."""
    has_ids = isinstance(given, Mapping) and "input_ids" in given
    return has_ids and all(map(is_array, given.values()))


def _peek(given: Any) -> tuple[Any, Any]:
    """Return the first item of what may hold samples, and an equal of `given` that still has it."""
    # An array of real numbers, or a tuple that holds a string among arrays, is one batch.
    is_batch = is_array(given) and (given.ndim == 0 or "float" in str(given.dtype))
    is_batch |= isinstance(given, tuple) and holds_arrays(given) and isinstance(given[0], str)
    if is_batch or isinstance(given, _NEVER_SAMPLES) or not isinstance(given, Iterable):
        return None, given
    items = iter(given)
    head = list(itertools.islice(items, 1))
    is_repeatable = isinstance(given, Sequence) or is_array(given)
    return next(iter(head), None), given if is_repeatable else itertools.chain(head, items)


def _cut_given(given: Any, size: int | None) -> Any:
    if size is None:
        return given
    if not (is_array(given) or isinstance(given, tuple | Mapping)):
        raise MatloomError("batch_size cuts one batch, and the calibration has several. Drop it.")
    return _cut(given, size)


def _batches(dataset: Dataset, model: Any, description: Description, size: int | None) -> list[Any]:
    names, required = _parameters(model)
    # An ONNX file says itself what it lacks, since its states may be left out.
    needed = [] if isinstance(model, Foreign) else required
    parts = [as_arguments(data, names, needed) for data in dataset.parts]
    positional, named = parts[0]
    optional = list(zip(names, positional, strict=False))[max(len(required), 1) :]
    if doubtful := [name for name, x in optional if is_array(x) and x.shape[1:] in ((), (1,))]:
        raise MatloomError(
            "An array of the calibration has no name, and one value for each sample, so it may be "
            f"labels or the argument {doubtful[0]}. Leave it out, or save each array under the "
            "name of its parameter of forward()."
        )
    tokenizer = description.tokenizer
    if size is None and dataset.kind == "sound":
        size = 1  # A window of sound is some thousand positions.
    elif size is None and (dataset.kind == "pictures" or (tokenizer and named)):
        size = _USUAL_BATCH
    batches = [batch for args, kwargs in parts for batch in _cut(kwargs or args, size)]
    if tokenizer and tokenizer.reads_text and named.keys() == set(tokenizer.inputs):
        most = max((kwargs for _, kwargs in parts), key=lambda texts: len(texts["input_ids"]))
        batches += as_conversations(most, tokenizer, description.template)
    # People call a Hugging Face model by keywords, and a program has no hooks to see a difference.
    if named and not tokenizer and hasattr(model, "forward"):
        return [_by_position(batch, model) for batch in batches]
    return batches


def _parameters(model: Any) -> tuple[list[str], list[str]]:
    """Return the parameters of `forward` that a file may fill, and those that it must."""
    module = model if hasattr(model, "forward") else model.module()
    every = inspect.signature(module.forward).parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    # Given its labels, a Hugging Face model would also compute the loss.
    return [p.name for p in named if p.name in required or p.name != "labels"], required


def _by_position(named: dict[str, Any], model: Any) -> Any:
    """Return a batch as a tuple if it fills the first parameters, as a person would pass it."""
    arguments = nest(named)
    every = inspect.signature(model.forward).parameters.values()
    leading = [p.name for p in every if p.kind < p.VAR_POSITIONAL][: len(arguments)]
    if set(leading) != arguments.keys():
        return named
    return tuple(arguments[name] for name in leading)


def _cut(batch: Any, size: int | None) -> list[Any]:
    """Cut an array, or those of a tuple or dict, along the first axis."""
    if size is None:
        return [batch]
    arrays = {name: x for name, x in flatten({"batch": batch}).items() if is_array(x)}
    # A single number, such as a sampling rate, goes with every batch.
    arrays = {name: x for name, x in arrays.items() if x.ndim} or arrays
    shapes = [tuple(x.shape) for x in arrays.values()]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise MatloomError(
            f"The calibration arrays have the shapes {', '.join(map(str, shapes))}, so they cannot "
            "be cut into batches. Give each the same first axis, or leave out --batch-size."
        )
    starts = range(0, shapes[0][0], size)
    cuts = ({name: x[n : n + size] for name, x in arrays.items()} for n in starts)
    return [refill(batch, cut, "batch") for cut in cuts]
