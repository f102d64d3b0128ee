"""Samples from a file or a folder of any kind."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from matloom.spec.model.nesting import flatten, identifier, refill
from matloom.support.errors import MatloomError

from . import arrays, pictures, sound
from .arrays import Array
from .dataset import Data, Dataset
from .description import Description
from .folders import files_of_kind, name_the_rest
from .limits import MAX_DEPTH, PathLike, check_count, check_file, listing
from .tables import table
from .tables.file import TableFile
from .tables.numbers import read_numbers
from .tables.texts import read_texts
from .text import Sample, Tokenizer

#: A file or a folder, or a list of files of pictures or of sound.
Source = PathLike | Sequence[PathLike]
#: Returns what a file of `torch.save` holds. The caller brings it, since it needs torch.
Unpickle = Callable[[Path], Any]

PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".pkl")
ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors", *PICKLES)
_TABLES = (*table.SUFFIXES, ".txt", ".dat")
_MASK = "attention_mask"
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")


@dataclass(frozen=True)
class GivenTexts:
    """Texts that are in no file, by their places, and what the user knows them as."""

    texts: Mapping[str, Sample]
    source: str

    def __str__(self) -> str:
        return self.source


def read_input(
    source: Source | GivenTexts, description: Description, unpickle: Unpickle | None = None
) -> Dataset:
    """Read samples for a bundle. Arrays of .npy and .safetensors files are mapped, read-only."""
    if isinstance(source, GivenTexts):
        assert description.tokenizer
        return tokenized(source.texts, description.tokenizer, str(source))
    return _read(source, description, description.columns, unpickle)


def read_calibration_file(
    source: Source, description: Description, unpickle: Unpickle | None = None
) -> Dataset:
    """Read samples for a model that is being exported, whose columns have no names yet."""
    recipe = description.pictures and description.pictures.for_calibration()
    dataset = _read(source, replace(description, pictures=recipe), None, unpickle)
    return pictures.with_other_sizes(dataset, recipe)


def _read(
    source: Source,
    description: Description,
    columns: Sequence[str] | None,
    unpickle: Unpickle | None,
) -> Dataset:
    if not isinstance(source, str | os.PathLike):
        files = [Path(file) for file in source]
        return _read_media(files, description, is_sound=files[0].suffix.lower() in sound.SUFFIXES)
    file = TableFile.of(source)
    path, tokenizer = Path(file), description.tokenizer
    if path.is_dir():
        _refuse_options(file)
        return _read_folder(path, description)
    if file.suffix in ARRAY_SUFFIXES:
        _refuse_options(file)
        return Dataset("arrays", [_read_arrays(path, unpickle)], lambda n: f"{path.name}[{n}]")
    if file.suffix in _OTHER_WORKBOOKS:
        raise MatloomError(f"{path} is a workbook of another kind. Save it as .xlsx or CSV.")
    is_media = file.suffix in (*pictures.SUFFIXES, *sound.SUFFIXES)
    if tokenizer and tokenizer.reads_text and not is_media:
        if (texts := read_texts(file, tokenizer)) is not None:
            return tokenized(texts, tokenizer, str(path))
    if file.suffix in _TABLES:
        return _read_table(file, columns, description)
    check_file(path)
    if is_media or description.sound or description.pictures:
        _refuse_options(file)
        return _read_media([path], description, is_sound=file.suffix in sound.SUFFIXES)
    if description.unkept:
        raise unreadable(f"{path} does not hold arrays", description)
    raise MatloomError(
        f"{path} is not .npy, .npz, .pt, .safetensors, a table, a picture or sound, and the model "
        "has no tokenizer for text. Save the data as one of those."
    )


def unreadable(what: str, description: Description) -> MatloomError:
    """Return the error for texts, pictures or sound that the model has no way to take."""
    if description.unkept:
        return MatloomError(
            f"{what}, and the model takes only arrays: {description.unkept}. Prepare its inputs "
            "with transformers, and give those, as in an .npz file."
        )
    return MatloomError(
        f"{what}, and the model has no tokenizer or preprocessing. Give it arrays, name a model "
        "that has its own, as in hf:NAME, or describe its pictures with --picture-size."
    )


def _refuse_options(file: TableFile) -> None:
    if file != TableFile(file.path):
        raise MatloomError(f"{file} is not a table or a file of texts. Leave out their options.")


def tokenized(texts: Mapping[str, Sample], tokenizer: Tokenizer, source: str) -> Dataset:
    """Return the model's inputs for texts, given by their places in `source`."""
    names = [text if isinstance(text, str) else " | ".join(text) for text in texts.values()]
    place = list(texts).__getitem__
    if _MASK in tokenizer.inputs:
        return Dataset("texts", [tokenizer.encode(texts, source)], place, names)
    # A model that takes no mask would read the padding as text.
    padded = replace(tokenizer, inputs=(*tokenizer.inputs, _MASK)).encode(texts, source)
    lengths = padded.pop(_MASK).sum(axis=1)
    runs = np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(lengths)) + 1)
    parts = [{name: x[run, : lengths[run[0]]] for name, x in padded.items()} for run in runs]
    return Dataset("texts", parts, place, names)


def _read_table(
    file: TableFile, columns: Sequence[str] | None, description: Description
) -> Dataset:
    try:
        return read_numbers(file, columns)
    except MatloomError as error:
        if description.unkept:
            raise unreadable(f"{file} is not a table of numbers", description) from error
        if file.suffix in table.SUFFIXES:
            raise
        raise MatloomError(f"{error} (Text needs a model with a tokenizer.)") from error


def _read_folder(folder: Path, description: Description) -> Dataset:
    photos, recordings = (files_of_kind(folder, each.SUFFIXES) for each in (pictures, sound))
    # A folder of recordings may hold their cover, and one of photos a film.
    is_sound = bool(recordings) and (description.sound is not None or not photos)
    files = recordings if is_sound else photos
    if not files:
        raise MatloomError(
            f"{folder} is a folder with no picture or sound directly in it. Give the path of a "
            "file, or of a folder of pictures or of recordings."
        )
    name_the_rest(folder, files, "a sound file" if is_sound else "a picture")
    return _read_media(files, description, is_sound)


def _read_media(files: list[Path], description: Description, is_sound: bool) -> Dataset:
    """A file whose suffix says nothing is taken for what the model takes."""
    if description.unkept and not (description.sound or description.pictures):
        raise unreadable(f"{files[0]} is a picture or sound", description)
    if is_sound or (description.sound and files[0].suffix.lower() not in pictures.SUFFIXES):
        return sound.read_sound(files, description.sound, description.keeps_recordings_whole)
    return pictures.read_pictures(files, description.pictures)


def _read_arrays(path: Path, unpickle: Unpickle | None) -> Data:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return arrays.read_npy(path)
    if suffix == ".npz":
        named = arrays.read_npz(path)
        if list(named) == [f"arr_{index}" for index in range(len(named))]:
            return tuple(named.values()) if len(named) > 1 else named["arr_0"]
        return named
    if suffix == ".safetensors":
        return _from_saved(arrays.read_safetensors(path), path)
    if unpickle is None:
        raise MatloomError(f"{path} is a file of PyTorch's. Save the data as .npy or .npz.")
    return _from_saved(unpickle(path), path)


def as_arguments(
    data: Data, names: Sequence[str], required: Sequence[str] | None = None
) -> tuple[tuple[Any, ...], dict[str, Array]]:
    """Return the arguments for a model with these inputs, leaving out labels and the like.

    All of `names` are `required` unless that says otherwise. The name "hx" takes "hx.0" too.
    """
    required = names if required is None else required
    if isinstance(data, tuple):
        return data[: len(names) or None], {}
    if not isinstance(data, dict):
        return (data,), {}
    # An ONNX file's input "x:0" is the argument x_0.
    data = {identifier(key) if _is_respelled(key, names) else key: x for key, x in data.items()}
    owners = {key: key if key in names else key.partition(".")[0] for key in data}
    taken = {key: array for key, array in data.items() if owners[key] in names}
    if len(data) == 1 and not taken:
        return tuple(data.values()), {}
    missing = [name for name in required if name not in owners.values()]
    if missing or (names and not taken):
        raise MatloomError(
            f"The data holds {listing(list(data))}, but the model takes "
            f"{listing(missing or list(names))}. Save each array under the name of its parameter "
            "of forward(), and the parts of a tuple or dict as NAME.0, NAME.1 or NAME.KEY."
        )
    return (), taken if names else data


def _is_respelled(key: str, names: Sequence[str]) -> bool:
    return key not in names and identifier(key) in names


def _from_saved(content: Any, path: Path) -> Data:
    if isinstance(content, list) and len(content) == 1:
        content = content[0]
    if arrays.is_tensor(content):
        return arrays.as_array(content)
    if isinstance(content, Mapping | tuple):
        _check_size(path, content)
        members = content if isinstance(content, Mapping) else dict(enumerate(content))
        leaves = flatten(members)
        named = {name: arrays.as_array(x) for name, x in leaves.items() if arrays.is_tensor(x)}
        if named and isinstance(content, Mapping):
            return named
        if named and len(named) == len(leaves):
            return tuple(refill(item, named, str(place)) for place, item in members.items())
    raise MatloomError(
        f"{path} holds a {type(content).__name__} that is not a model's input. Save one tensor "
        "(join samples with torch.stack, batches with torch.cat), or a tuple or dict of tensors."
    )


def _check_size(path: Path, content: Any) -> None:
    """Refuse a nest that is too large to walk. A small pickle can hold one list many times over."""
    level, count = [content], 0
    for _ in range(MAX_DEPTH):
        nests = [x.values() if isinstance(x, Mapping) else x for x in level if _may_nest(x)]
        count += sum(map(len, nests))
        check_count(path, count)
        level = [item for nest in nests for item in nest]
    if level:
        raise MatloomError(f"{path} is nested over {MAX_DEPTH} deep. Save a flat dict of tensors.")


def _may_nest(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)
