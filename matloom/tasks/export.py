"""`export_model`: from a model and typical data, in any of their forms, to a whole bundle."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from matloom.data import detections
from matloom.data.description import Description
from matloom.data.limits import PathLike
from matloom.export.habits import habits_of
from matloom.export.selection import exporting
from matloom.export.sources import detectors
from matloom.export.sources.calibration import prepare
from matloom.export.sources.models import open_model
from matloom.export.sources.stated import (
    Channels,
    Labels,
    check_labels,
    stated_labels,
    stated_recipe,
)
from matloom.host.forecast import forecast
from matloom.host.generate.settings import Settings
from matloom.spec.core.arch import resolve_arch
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.graph import Graph
from matloom.support.errors import MatloomError

#: The cost of a repair is given for this core, and for this size of any free length.
_TIMED_CORE, _TIMED_LENGTH = "ecpix5-85f", 128
#: To schedule a larger graph twice would take as long as all the rest of its export.
_MOST_TIMED_NODES = 200
_BUILTIN_ADVICE = "(The calibration was the built-in one. To give your own, pass --calibrate.)"
_TABLE_ADVICE = (
    "Every numeric column of a table is an input, so remove its labels, or choose the inputs with "
    "--columns. Save sequences and ids as .npy."
)


def export_model(
    model: Any,
    calibration: Any = None,
    *,
    wide_weights: bool | str | Iterable[str] = False,
    host_fallback: bool = False,
    outputs: str | Iterable[str] | None = None,
    state: Mapping[str, str] | None = None,
    weight_bits: int = 8,
    sum_bits: int | None = None,
    tolerance: float | None = None,
    weights: PathLike | None = None,
    untrained: bool = False,
    trust: bool = False,
    batch_size: int | None = None,
    labels: Labels | None = None,
    picture_size: int | Sequence[int] | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    task: str | None = None,
) -> Bundle:
    """Turn a trained model into a bundle that any core can run. The model is left as it was.

    Args:
        model: An `nn.Module`, which is captured in eval mode, or an `ExportedProgram`. Or a model
            as the command names it: "hf:NAME", "file.py:name", or the path of an .onnx or .pt2
            file. The bundle then also carries its tokenizer, labels and preprocessing.
        calibration: Typical inputs, from which the range of each tensor is taken. It is the path
            of a file or a folder; a list of texts, pictures or recordings, or of their paths; one
            batch; or a list or `DataLoader` of batches. A batch is a tensor, a tuple of positional
            arguments or a mapping of keyword arguments. An encoder-decoder model of transformers
            needs only the encoder's. If `forward` writes to the model's buffers, batches are steps
            in order. With None, a model that brings its tokenizer or preprocessing is calibrated
            on built-in texts, pictures or sound, and checked on others that are held back.
        wide_weights: Which modules get 16-bit weights instead of 8-bit ones: True for all, or
            their paths, which may hold wildcards. A path also covers the modules inside it.
        host_fallback: Let the host run, with PyTorch, the operators that the core lacks.
        outputs: The names of the outputs to keep, such as "logits", or "0" for the first of a
            tuple. The core computes nothing that only the others need. None keeps them all.
        state: For an ONNX file, each input that is to stay on the core as a state, with the output
            that feeds it. If their names are alike, it is enough to leave it out of `calibration`.
        weight_bits: 8, or 4 for half the memory and more error. The few layers that would lose
            most keep 8.
        sum_bits: The bits, 32 to 48, within which every layer's sums must stay. Give 32 for a core
            without the vector unit. None gives 32 where that costs next to nothing, and else 48.
        tolerance: The least accuracy on the calibration data, in decibels, at which there is a
            bundle. The default is 24; 20 for a model with attention; and 10 with 4-bit weights.
            Export repairs a model that is under 32 dB, or under a tolerance that is given here.
            Calls are refused under 20 dB, or 4 dB under a lower tolerance that is given here.
        weights: A checkpoint to load into a model that is given by name.
        untrained: Accept a model that is given by name, and whose code gives it random weights.
        trust: Let pickled code in a file, or a Hugging Face model's own Python, run.
        batch_size: Calibrate on so many samples at a time, along the first axis.
        labels: The names of a classifier's classes, in order, or the path of a file of them.
        picture_size: The side, or the height and width, of the pictures that the model takes.
        mean: What is taken from pixels of 0 to 1: one number, or three for red, green and blue.
        std: What then divides them.
        task: "object-detection" for a model with a YOLO head, or "image-segmentation" for one that
            scores each pixel. Pictures are then padded to size, and `run` gives boxes or masks.
    """
    loaded = open_model(model, weights, trust=trust, untrained=untrained)
    description = loaded.description
    if own := detectors.of_ultralytics(loaded.model, picture_size):
        description = own
    if labels is not None:
        description = replace(description, labels=stated_labels(labels))
    keeps_own_recipe = own and own.pictures and mean is None and std is None
    if not keeps_own_recipe and (recipe := stated_recipe(loaded.model, picture_size, mean, std)):
        task = task or (own.task if own else None)
        # A pipeline would prepare pictures as the model's own processor does.
        description = replace(description, pictures=recipe, pretrained=None)
    description = detectors.with_stated_task(description, task)
    _warn_if_it_cannot_generate(description)
    data = prepare(calibration, loaded.model, description, batch_size, trust)
    try:
        bundle = exporting.export_model(
            loaded.model,
            data.batches,
            wide_weights=wide_weights,
            host_fallback=host_fallback,
            outputs=outputs,
            state=state,
            weight_bits=weight_bits,
            sum_bits=sum_bits,
            tolerance=tolerance,
            timer=_cycles,
            held_back=data.held_back,
        )
    except MatloomError as error:
        if data.held_back:
            raise MatloomError(f"{error} {_BUILTIN_ADVICE}") from error
        if data.dataset and data.dataset.kind == "table" and "cannot run" in str(error):
            raise MatloomError(f"{error} {_TABLE_ADVICE}") from error
        raise
    if detections.finds(description):
        detectors.check_outputs(description, bundle)
    elif labels is not None:
        check_labels(description.labels, bundle.graph)
    if data.dataset:
        description = replace(description, columns=data.dataset.columns)
        _warn_if_positions_matter(bundle)
    description = replace(description, habits=habits_of(loaded.model, description))
    return replace(bundle, metadata={**description.to_metadata(), **bundle.metadata})


def _cycles(graph: Graph) -> tuple[str, int] | None:
    """Return the scheduler's estimate for one sample, with the name of the core."""
    if len(graph.nodes) > _MOST_TIMED_NODES:
        return None
    try:
        return _TIMED_CORE, forecast(graph, resolve_arch(_TIMED_CORE), 1, _TIMED_LENGTH).cycles
    except MatloomError:  # It does not fit that core, or take that length.
        return None


def _warn_if_it_cannot_generate(description: Description) -> None:
    settings = Settings.read(description.generation)
    if settings and (refusal := replace(settings, do_sample=False).refusal()):
        warnings.warn(f"The bundle will run, but not generate. {refusal}", stacklevel=3)


def _warn_if_positions_matter(bundle: Bundle) -> None:
    """A file does not say how the model is called. The bundle refuses the other way."""
    if bundle.graph.by_position == 0:
        warnings.warn(
            "The model answers differently when it gets its arguments by position, as it does if "
            "a hook changes them. The bundle holds its answer for arguments by name. For the "
            "other, call export_model in Python with a tuple of arguments.",
            stacklevel=3,
        )
