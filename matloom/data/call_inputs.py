"""Texts, pictures and recordings that a net is called with, as its model's inputs."""

import os
from collections.abc import Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

from matloom.support.errors import MatloomError

from . import pictures, sound
from .dataset import Data
from .description import Description
from .in_memory import is_pair, is_pillow, recording_of
from .picture_recipe import PictureRecipe
from .recordings import read_recording
from .samples import tokenized, unreadable
from .text import Tokenizer


def samples_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
    """Return a call's texts, pictures or recordings, or None if it has the model's own inputs."""
    if len(args) != 1 or kwargs:
        return None
    [given] = args
    if isinstance(given, list | tuple):
        return list(given) if given and (_is_unprepared(given[0]) or is_pair(given[0])) else None
    return [given] if _is_unprepared(given) else None


def _is_unprepared(value: Any) -> bool:
    """An array is always taken to be an input as it is."""
    return isinstance(value, str | os.PathLike) or _is_recording(value) or is_pillow(value)


def _is_recording(value: Any) -> bool:
    return isinstance(value, Mapping) and "array" in value and "sampling_rate" in value


def prepared(samples: list[Any], description: Description) -> Data:
    """Return one batch, which has a row for each sample."""
    if description.tokenizer and description.tokenizer.reads_text:
        parts = _of_texts(samples, description.tokenizer)
    elif description.sound is not None:
        parts = _of_recordings(samples, description.sound)
    elif description.pictures:
        parts = _of_pictures(samples, description.pictures)
    else:
        raise unreadable("The call has texts, paths or pictures", description)
    if len(parts) > 1:
        raise MatloomError(
            "The samples have several sizes, and padding would change this model's answers. Call "
            "the net once for each."
        )
    return parts[0]


def _of_texts(samples: list[Any], tokenizer: Tokenizer) -> Sequence[Data]:
    texts = {}
    for number, sample in enumerate(samples):
        is_taken = (
            tokenizer.takes_pairs
            if is_pair(sample)
            else isinstance(sample, str) and not tokenizer.pairs
        )
        if not is_taken:
            wanted = "pairs of texts, such as (query, passage)" if tokenizer.pairs else "texts"
            raise _unlike(number, sample, wanted)
        texts[f"sample {number}"] = sample if isinstance(sample, str) else (sample[0], sample[1])
    return tokenized(texts, tokenizer, "The call").parts


def _of_recordings(samples: list[Any], settings: Mapping[str, Any]) -> Sequence[Data]:
    rate, recordings = settings["sampling_rate"], {}
    for number, sample in enumerate(samples):
        place = f"Sample {number}"
        if isinstance(sample, str | os.PathLike):
            recordings[place] = read_recording(Path(sample), rate)
        elif _is_recording(sample):
            recordings[place] = recording_of(sample, rate, place)
        else:
            raise _unlike(number, sample, "recordings")
    dataset = sound.features(recordings, settings)
    if len(dataset.names or ()) > len(samples):
        raise MatloomError(
            "A recording is longer than the model's window. Cut it, or use matloom.run, which does."
        )
    return dataset.parts


def _of_pictures(samples: list[Any], recipe: PictureRecipe) -> Sequence[Data]:
    def opened(number: int, sample: Any) -> Any:
        if isinstance(sample, str | os.PathLike):
            return pictures.opened(Path(sample), recipe)
        if not is_pillow(sample):
            raise _unlike(number, sample, "pictures")
        return sample

    return pictures.parts_of(starmap(opened, enumerate(samples)), recipe)


def _unlike(number: int, sample: Any, wanted: str) -> MatloomError:
    return MatloomError(f"Sample {number} is {sample!r:.60}. Give the model a list of {wanted}.")
