"""Reading an ONNX file whole, with its external data, and refusing a damaged one."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

from matloom.data.limits import GIB, check_count, check_file, reading
from matloom.support.errors import MatloomError

from .qlinear import expand_qlinear
from .qonnx import rename_domains

#: The most that a protocol buffer holds. The largest core's memory is no larger.
MAX_BYTES = 2 * GIB - 1
#: Before this operator set, arithmetic broadcast by other rules.
OLDEST_OPSET = 7
#: The first version of the format in which a weight need not be listed as an input too.
_OLDEST_FORMAT = 4
#: A function's body is copied to each call, so a few nested ones can stand for countless nodes.
_DEEPEST_FUNCTIONS = 32


def read_proto(path: Path) -> onnx.ModelProto:
    """Return a model that refers to no other file, and has no function or QLinear operator."""
    check_file(path)
    _check_size(path, path.stat().st_size)
    with reading(path, "ONNX"):
        model = onnx.load_model_from_string(path.read_bytes())
        _load_external_data(model, path)
        if model.functions:
            check_count(path, _inlined_nodes(model, model.graph, {}, _DEEPEST_FUNCTIONS))
            model = onnx.inliner.inline_local_functions(model)
        check_count(path, len(model.graph.node))
        expand_qlinear(model.graph)
        rename_domains(model.graph)
        # Writers state their own newest version, which ONNX Runtime may not know.
        needed = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
        model.ir_version = max(needed, _OLDEST_FORMAT)
    if not model.graph.node:
        raise MatloomError(f"{path} holds no operator. Export the model to ONNX again.")
    if opset_of(model) < OLDEST_OPSET:
        raise MatloomError(
            f"{path} has operator set {opset_of(model)}, and the oldest that can be read is "
            f"{OLDEST_OPSET}. Convert it with onnx.version_converter."
        )
    return model


def opset_of(model: onnx.ModelProto) -> int:
    """Return the version of the standard operators. A model may use none of them."""
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return int(max(versions, default=OLDEST_OPSET))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise MatloomError(
            f"{path} holds {size / GIB:.1f} GiB with its weights, and the limit is 2 GiB. Save it "
            "in float16, or export the PyTorch model."
        )


def _within(message: Any, kind: type) -> Iterator[Any]:
    """Yield every message of a kind, however deep in attributes, subgraphs and functions."""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                if isinstance(part, kind):
                    yield part
                yield from _within(part, kind)


def _inlined_nodes(model: onnx.ModelProto, body: Any, counted: dict[str, int], depth: int) -> int:
    if not depth:
        raise ValueError("its functions call themselves, or nest too deeply")
    total = 0
    for node in _within(body, onnx.NodeProto):
        if node.op_type not in counted:
            called = [each for each in model.functions if each.name == node.op_type]
            inner = [_inlined_nodes(model, each, counted, depth - 1) for each in called]
            counted[node.op_type] = max(inner, default=1)
        total += counted[node.op_type]
    return total


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    total = path.stat().st_size
    for tensor in _within(model, onnx.TensorProto):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        source = _data_file(path, entries["location"])
        offset, size = int(entries.get("offset", 0)), source.stat().st_size
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise MatloomError(
                f"{source} ends before the data of {tensor.name[:80]!r}. Copy it again, from "
                f"where {path.name} came."
            )
        total += length
        _check_size(path, total)
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        if length > 16 * math.prod(tensor.dims):  # No type is wider than 16 bytes.
            raise ValueError(f"the data of {tensor.name[:80]!r} is larger than its shape")


def _data_file(model: Path, location: str) -> Path:
    """Return a file of external data. A model from a stranger must not reach other files."""
    source = model.parent / location
    # In a hub's cache, the model and its data are both links into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    is_plain = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not is_plain or not any(map(source.resolve().is_relative_to, folders)):
        raise MatloomError(
            f"{model} keeps weights in {location[:200]!r}, which is outside its own folder. Save "
            "the model with its data beside it."
        )
    if not source.exists():
        raise MatloomError(f"{model} keeps weights in {source}, which is missing. Copy that too.")
    check_file(source)
    return source
