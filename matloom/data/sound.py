"""Sound, as the features that a speech model takes. This needs no torch."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from matloom.support.errors import MatloomError

from .arrays import Array
from .dataset import Dataset
from .limits import summary
from .recordings import read_recording

#: What transformers calls the first input of a model that hears.
SOUND_INPUTS = ("input_features", "input_values")
#: The files of a folder that are read. A file's content, not its suffix, says how it is decoded.
SUFFIXES = (
    ".3gp", ".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".caf", ".flac",
    ".m4a", ".m4b", ".mka", ".mkv", ".mov", ".mp2", ".mp3", ".mp4", ".mpga", ".oga", ".ogg",
    ".opus", ".sph", ".w64", ".wav", ".wave", ".weba", ".webm", ".wma", ".wv",
)  # fmt: skip

#: A window ends at the quietest moment, of this length, among its last seconds.
_PAUSE_SECONDS, _SEARCHED_SECONDS = 0.1, 5
#: An extractor that states no window is tried on up to this much sound, to see if it has one.
_PROBED_SECONDS = 128
#: What makes an extractor take more than its window.
_UNCUT = {"truncation": False, "padding": "longest"}


def read_sound(
    files: Sequence[Path], settings: Mapping[str, Any] | None, whole: bool = False
) -> Dataset:
    """A recording is cut into the model's windows, unless it is to stay `whole`."""
    if settings is None:
        raise MatloomError(
            f"{files[0]} is sound, and the model has no feature extractor. Export a speech model "
            "as hf:NAME, or save the features as .npy."
        )
    extractor = _extractor(settings)
    rate, recordings, seconds = extractor.sampling_rate, [], 0.0
    for file in files:
        recordings.append(read_recording(file, rate, seconds))
        seconds += len(recordings[-1]) / rate
    return _features(extractor, [file.name for file in files], recordings, whole)


def features(recordings: Mapping[str, Array], settings: Mapping[str, Any]) -> Dataset:
    """Return the model's inputs for recordings, by their names, at the extractor's rate."""
    return _features(_extractor(settings), list(recordings), list(recordings.values()))


def _features(
    extractor: Any, names: Iterable[str], recordings: Sequence[Array], whole: bool = False
) -> Dataset:
    """Each window goes to the extractor alone, since padding to a neighbour would change it."""
    rate = extractor.sampling_rate
    window = _window(extractor, max(map(len, recordings)))
    samples, owners, places, seconds = [], [], [], []
    for name, recording in zip(names, recordings, strict=True):
        start = 0
        for part in [recording] if whole else _windows(recording, window, rate):
            uncut = _UNCUT if window and len(part) > window else {}
            samples.append(_extract(extractor, part, name, **uncut))
            owners.append(name)
            seconds.append(len(part) / rate)
            places.append(f"{name} at {start / rate:.1f} s" if len(part) < len(recording) else name)
            start += len(part)
    alike = groupby(samples, key=lambda sample: [array.shape for array in sample.values()])
    parts = [_joined(list(run)) for _, run in alike]
    return Dataset("sound", parts, places.__getitem__, owners, seconds=seconds)


def _joined(samples: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def _extract(extractor: Any, sound: Array, name: str, **options: Any) -> dict[str, Array]:
    try:
        rate = extractor.sampling_rate
        return dict(extractor(sound, sampling_rate=rate, return_tensors="np", **options))
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise MatloomError(
            f"The model's feature extractor cannot take {name} ({summary(error)}). Check that the "
            "sound is not too short."
        ) from error


def _extractor(settings: Mapping[str, Any]) -> Any:
    import transformers

    try:
        kind = getattr(transformers, settings["feature_extractor_type"])
        if not issubclass(kind, transformers.SequenceFeatureExtractor):
            raise TypeError(f"{kind.__name__} is not for sound")
        return kind.from_dict(dict(settings))
    except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
        raise MatloomError(
            f"The model's feature extractor cannot be made ({summary(error)}). Upgrade the "
            "transformers package, or export the model again."
        ) from error


def _window(extractor: Any, longest: int) -> int | None:
    """Return the most samples that an extractor reads, if the `longest` may be more."""
    if stated := getattr(extractor, "n_samples", None):
        return int(stated)
    rate = extractor.sampling_rate
    step = int(_PAUSE_SECONDS * rate)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, _PROBED_SECONDS * rate)

    def features(length: int) -> Array:
        return next(iter(_extract(extractor, noise[:length], "sound").values()))

    # Where a shorter piece gives the same features, the rest has been cut off. The lengths that
    # are tried do not depend on the recordings, so neither does the window.
    length = rate
    while length // 2 <= longest + step and 2 * length <= len(noise):
        whole = features(2 * length)
        if np.array_equal(features(length), whole):
            lengths = range(step, length + 1, step)
            reads_all = bisect.bisect(
                lengths, False, key=lambda n: np.array_equal(features(n), whole)
            )
            return lengths[max(reads_all - 1, 0)]
        length *= 2
    return None


def _windows(samples: Array, window: int | None, rate: int) -> Iterator[Array]:
    """Cut sound into as few windows as hold it, and between words where that leaves a choice."""
    pause = max(1, int(_PAUSE_SECONDS * rate))
    while window and len(samples) > window:
        slack = min(-len(samples) % window, _SEARCHED_SECONDS * rate, window // 2)
        moments = samples[window - slack // pause * pause : window].reshape(-1, pause)
        # Of equally quiet moments, the latest.
        loudness = np.square(moments[::-1]).sum(axis=1)
        end = window - int(loudness.argmin()) * pause - pause // 2 if len(moments) else window
        yield samples[:end]
        samples = samples[end:]
    yield samples
