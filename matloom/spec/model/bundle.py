"""The bundle, and its file: safetensors, with the graph as JSON in the header and a checksum."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from matloom.support.errors import MatloomError
from matloom.support.files import replacing
from matloom.support.text_table import TextTable, size_text

from .graph import Curve, Graph, Input, Layer, Masking, Node, Ref, Remainder
from .packed import PackedWeights
from .selection import CandidateCall, Selection, check_selection
from .upgrade import upgraded, without_old_records
from .validate import GraphError, check_measuring, validate

#: `upgrade` says what each version added.
FORMAT, VERSION = "matloom-bundle", 3
#: A graph with an input of this name is of an encoder-decoder model.
DECODER_IDS = "decoder_input_ids"
#: The key of the metadata under which export says what it repaired.
REPAIRS = "repairs"
#: That under which it says how accurate it found the bundle, as JSON.
ACCURACY = "accuracy"

#: Twice the memory of the largest core.
MAX_FILE_BYTES = 4 << 30
#: For the graph and the metadata. safetensors reads no header over 100 MB.
MAX_HEADER_BYTES = 95 << 20
#: Deepest nesting of lists and dictionaries, in an argument or in the outputs.
MAX_DEPTH = 64

_TOO_DEEP = f"it nests values over {MAX_DEPTH} deep, which is the limit"
_START = f'{{"__metadata__":{{"format":"{FORMAT}","version":"'.encode()

_RECORDS = {"graph": Graph, "node": Node, "input": Input, "layer": Layer, "ref": Ref}
_RECORDS |= {"curve": Curve, "remainder": Remainder, "masking": Masking, "packed": PackedWeights}
_RECORDS |= {"selection": Selection, "source": CandidateCall}
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Bundle:
    """A model in fixed point. It runs on every core that has room for it."""

    graph: Graph
    #: Text that travels with the model, such as its tokenizer. `data.description` reads it.
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: What the host does with the graph's outputs, if the model ends in a top-k or the like.
    selection: Selection | None = None

    @property
    def outputs(self) -> Any:
        """The form of what a call returns: nested `Ref`s, by which `named_outputs` names it."""
        return (self.selection or self.graph).outputs

    @property
    def repairs(self) -> str:
        """What export did to make the model accurate enough, and what that costs. Often empty."""
        return self.metadata.get(REPAIRS, "")

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors: Tensors = {}
        parts = {"graph": self.graph, "metadata": self.metadata, "selection": self.selection}
        content = _encode({key: x for key, x in parts.items() if x is not None}, tensors)
        text = json.dumps(content, separators=(",", ":"), allow_nan=False)
        about = {"format": FORMAT, "version": str(VERSION), "sha256": _checksum(text, tensors)}
        # The library would order the metadata at random. In this order, equal bundles are equal
        # files, and one that is cut short still starts by saying what it is.
        stored = memoryview(safetensors.numpy.save(tensors))
        start = 8 + int.from_bytes(stored[:8], "little")
        entries = {"__metadata__": about | {"content": text}} | json.loads(bytes(stored[8:start]))
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        _check_size(path, len(header), 8 + len(header) + len(stored) - start)
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines((len(header).to_bytes(8, "little"), header, stored[start:]))

    def _table(self) -> TextTable:
        rows = []
        for node in self.graph.nodes:
            stored = node.args.get("weight", node.args.get("codes"))
            if isinstance(stored, np.ndarray | PackedWeights):
                shape = " x ".join(map(str, stored.shape))
                rows.append((node.module, node.op, shape, stored.dtype, size_text(stored.nbytes)))
        inputs = ", ".join(f"{i.name}[{', '.join(map(str, i.shape))}]" for i in self.graph.inputs)
        title = f"Bundle of {len(self.graph.nodes)} operators on {inputs}"
        return TextTable(title, ("module", "operator", "shape", "type", "size"), rows)

    def _tables(self) -> list[TextTable]:
        lines = [(line,) for line in self.repairs.splitlines()]
        return [self._table(), *([TextTable("Repairs", (), lines)] if lines else [])]

    def __repr__(self) -> str:
        return "\n\n".join(str(table) for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self._tables())


def load(path: str | os.PathLike[str]) -> Bundle:
    """Read a bundle that `Bundle.save` wrote. No code in the file is run."""
    try:
        header, tensors = _read(path)
    except OSError as error:
        raise MatloomError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from error
    text = header.get("content", "")
    if header.get("sha256") != _checksum(text, tensors):
        raise MatloomError(f"{path} is damaged: its checksum is wrong. Copy or export it again.")
    try:
        is_old = int(header["version"]) < VERSION
        bundle = _parse(text, tensors, is_old)
        validate(bundle.graph)
        if is_old:
            bundle = replace(bundle, graph=upgraded(bundle.graph))
        check_measuring(bundle.graph)
        if bundle.selection is not None:
            check_selection(bundle.selection, bundle.graph)
    except GraphError as error:
        raise MatloomError(f"{path} is malformed: {error}. Export it again.") from error
    return bundle


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, str], Tensors]:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise MatloomError(f"{path} is a folder, pipe or device. Give the path of a bundle.")
    with open(path, "rb") as raw:
        length, start = int.from_bytes(raw.read(8), "little"), raw.read(len(_START) + 16)
    claimed = re.match(re.escape(_START) + rb'(\d+)"', start)
    if claimed:
        _check_version(path, claimed[1].decode())
    _check_size(path, length if claimed and length < status.st_size else 0, status.st_size)
    not_a_bundle = MatloomError(f"{path} is not a bundle. Make one with `matloom export`.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise not_a_bundle
            _check_version(path, header.get("version", ""))
            return header, {name: file.get_tensor(name) for name in file.keys()}
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
        if start[:1] not in (b"", b"{"):
            raise not_a_bundle from error
        cut = length > status.st_size - 8 or "incomplete" in str(error).lower()
        fault = "is cut short, or has grown" if cut else f"is damaged ({error})"
        raise MatloomError(f"{path} {fault}. Copy or export it again.") from error


def _check_version(path: str | os.PathLike[str], version: str) -> None:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise MatloomError(f"{path} is damaged: it has no version. Copy or export it again.")
    if int(version) > VERSION:
        raise MatloomError(
            f"{path} is from a newer matloom: its format is version {version}, and this one reads "
            f"up to {VERSION}. Upgrade matloom, or export it again."
        )


def _check_size(path: str | os.PathLike[str], header_bytes: int, file_bytes: int) -> None:
    for part, size, limit in (
        ("graph and metadata take", header_bytes, MAX_HEADER_BYTES),
        ("content takes", file_bytes, MAX_FILE_BYTES),
    ):
        if size > limit:
            raise MatloomError(
                f"{path}: its {part} {size_text(size)}, and the limit for a bundle is "
                f"{size_text(limit)}. Export a smaller model, or a part of this one."
            )


def _parse(text: str, tensors: Tensors, is_old: bool) -> Bundle:
    try:
        content = json.loads(text)
        bundle = Bundle(**_decode(without_old_records(content) if is_old else content, tensors))
    except RecursionError as error:
        raise GraphError(_TOO_DEEP) from error
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise GraphError(f"its graph cannot be decoded ({error!r:.120})") from error
    texts = bundle.metadata
    if not isinstance(texts, dict) or not all(
        isinstance(t, str) for t in (*texts, *texts.values())
    ):
        raise GraphError("its metadata is not text")
    return bundle


def fingerprint(array: NDArray[Any]) -> str:
    """Return a digest of an array's type, shape and values."""
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _checksum(text: str, tensors: Tensors) -> str:
    parts = [text] + [name + fingerprint(tensors[name]) for name in sorted(tensors)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _encode(value: Any, tensors: Tensors) -> Any:
    """Return `value` as JSON, in which every object has one key that names its type."""
    if isinstance(value, np.ndarray):
        name = fingerprint(value)[:24]  # so that equal arrays are stored once
        tensors[name] = np.asarray(value, order="C")
        return {"tensor": name}
    if isinstance(value, np.generic):
        return _encode(value.item(), tensors)
    if type(value) in _TAGS:
        members = {f.name: _encode(getattr(value, f.name), tensors) for f in fields(value)}
        return {_TAGS[type(value)]: members}
    if isinstance(value, Mapping):
        return {"dict": [[key, _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, tensors) for item in value]}
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return {"float": str(value)}
    return value


def _decode(value: Any, tensors: Tensors, depth: int = 0) -> Any:
    if not isinstance(value, dict | list):
        return value
    if depth >= MAX_DEPTH:
        raise GraphError(_TOO_DEEP)
    if isinstance(value, list):
        return [_decode(item, tensors, depth + 1) for item in value]
    ((tag, body),) = value.items()
    match tag:
        case "tensor":
            return tensors[body]
        case "float":
            return float(body)
        case "tuple":
            return tuple(_decode(item, tensors, depth + 1) for item in body)
        case "dict":
            return {key: _decode(item, tensors, depth + 1) for key, item in body}
    return _RECORDS[tag](**{key: _decode(item, tensors, depth + 1) for key, item in body.items()})
