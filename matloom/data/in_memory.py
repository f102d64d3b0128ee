"""Texts, pictures and sound that a program holds, as the same data set that their files give."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from matloom.spec.model.nesting import is_array
from matloom.support.errors import MatloomError

from . import pictures, sound
from .arrays import Array, as_array
from .dataset import Dataset
from .description import Description
from .samples import read_calibration_file, tokenized, unreadable
from .text import Sample

#: Where the libraries of Hugging Face keep a recording's samples, beside its "sampling_rate".
_SAMPLES_KEYS = ("array", "raw")


def is_sample(value: Any, description: Description) -> bool:
    """Tell one text, pair, path, picture or recording from a batch of the model's own inputs."""
    if isinstance(value, str | os.PathLike) or is_pair(value) or is_pillow(value):
        return True
    if description.sound is not None:
        is_mapping = isinstance(value, Mapping) and "sampling_rate" in value
        return is_mapping or (is_array(value) and value.ndim == 1)
    if description.pictures and is_array(value) and str(value.dtype).endswith("uint8"):
        return bool(value.ndim == 2 or (value.ndim == 3 and value.shape[-1] in (3, 4)))
    return False


def dataset_of(given: Iterable[Any], description: Description) -> Dataset:
    """Return the model's inputs for samples of one kind, of which there is at least one."""
    samples = list(given)
    tokenizer, recipe = description.tokenizer, description.pictures
    if tokenizer and tokenizer.reads_text:
        return tokenized(_texts(samples, tokenizer.pairs), tokenizer, "The calibration")
    if description.sound is None and recipe is None:
        raise unreadable("The calibration holds texts, paths or pictures", description)
    for number, sample in enumerate(samples):
        if not is_sample(sample, description) or _is_path(sample) != _is_path(samples[0]):
            raise _unlike(number, sample)
    if _is_path(samples[0]):
        return read_calibration_file(samples, description)
    if recipe:
        parts = pictures.parts_of(map(_picture, samples), recipe.for_calibration())
        return pictures.with_other_sizes(Dataset("pictures", parts, _place), recipe)
    assert description.sound is not None
    rate = description.sound["sampling_rate"]
    recordings = {_place(n): recording_of(x, rate, _place(n)) for n, x in enumerate(samples)}
    return sound.features(recordings, description.sound)


def _place(number: int) -> str:
    return f"calibration[{number}]"


def _unlike(number: int, sample: Any) -> MatloomError:
    return MatloomError(
        f"{_place(number)} is {sample!r:.60}. Give samples of one kind, which the model takes."
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_pair(value: Any) -> bool:
    is_two = isinstance(value, list | tuple) and len(value) == 2
    return is_two and all(isinstance(part, str) for part in value)


def is_pillow(value: Any) -> bool:
    return hasattr(value, "getbands")


def _texts(samples: list[Any], pairs: bool | None) -> dict[str, Sample]:
    """Drop blank texts and trailing white space, as the lines of a file lose them."""
    are_pairs = is_pair(samples[0])
    if pairs is not None and pairs != are_pairs:
        wanted = "pairs of texts, such as (query, passage)" if pairs else "single texts"
        raise MatloomError(f"The model takes {wanted}. Give it a list of those.")
    texts: dict[str, Sample] = {}
    for number, sample in enumerate(samples):
        if not (is_pair(sample) if are_pairs else isinstance(sample, str)):
            raise _unlike(number, sample)
        if are_pairs:
            texts[f"pair {number}"] = sample[0].rstrip(), sample[1].rstrip()
        elif sample.strip():
            texts[f"text {number}"] = sample.rstrip()
    if not texts:
        raise MatloomError("The calibration has only blank texts. Give some typical ones.")
    return texts


def _picture(sample: Any) -> Any:
    from PIL import Image

    if not (is_pillow(sample) or is_array(sample)):
        raise MatloomError(f"{sample!r:.60} is not a picture. Give pictures, or their paths.")
    return sample if is_pillow(sample) else Image.fromarray(as_array(sample))


def recording_of(sample: Any, rate: int, place: str) -> Array:
    """A bare array is at the model's rate. Signed integers span their type's range."""
    import soxr

    own_rate = rate
    if isinstance(sample, Mapping):
        own_rate = sample["sampling_rate"]
        sample = next((sample[key] for key in _SAMPLES_KEYS if key in sample), ())
    samples = as_array(sample) if is_array(sample) else np.asarray(sample)
    if samples.dtype.kind == "i":
        samples = samples / -np.iinfo(samples.dtype).min
    is_sound = samples.dtype.kind == "f" and samples.ndim == 1 and samples.size
    if not (is_sound and np.isfinite(samples).all()):
        raise MatloomError(f"{place} is not sound. Give one channel of finite numbers.")
    samples = samples.astype(np.float32)
    return samples if own_rate == rate else np.asarray(soxr.resample(samples, own_rate, rate))
