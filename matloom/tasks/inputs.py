"""A user's file as the inputs of a bundle."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from matloom.data.dataset import Data, Dataset
from matloom.data.description import Description
from matloom.data.samples import GivenTexts, Source, as_arguments, read_input
from matloom.host.chunks import takes_steps
from matloom.reference.pickles import read_pickle
from matloom.spec.model.bundle import DECODER_IDS, Bundle
from matloom.spec.model.graph import Graph
from matloom.spec.model.nesting import flatten, holds_arrays
from matloom.spec.model.signature import Arrays, bind, is_same_setting
from matloom.support.errors import MatloomError


@dataclass(frozen=True)
class BundleInputs:
    dataset: Dataset
    #: Each part of the data set, by the names of the graph's inputs. Mapped files are not yet read.
    parts: list[Arrays]


def read_inputs(
    source: Source | GivenTexts,
    bundle: Bundle,
    trust: bool,
    answer: Callable[[Arrays], Arrays] | None = None,
) -> BundleInputs:
    """Read a file, and check that the bundle takes its shapes.

    If the file has only an encoder's inputs, `answer` adds the decoder's to them.
    """
    description = Description.from_metadata(bundle.metadata)
    dataset = read_input(source, description, partial(read_pickle, trust=trust))
    if dataset.kind == "table" and not _has_input_offsets(bundle.graph):
        dataset = replace(dataset, parts=[np.asarray(x, np.float32) for x in dataset.parts])
    parts, first = [], 0
    for data in dataset.parts:
        arrays = _by_name(source, data, bundle.graph, answer)
        try:
            _check_shapes(bundle.graph, arrays)
        except MatloomError as error:
            if dataset.kind not in ("sound", "texts") or "attention_mask" in arrays:
                raise
            raise MatloomError(
                f"The bundle cannot take the length of {dataset.place(first)}, and "
                f"padding would change its answer. {error}"
            ) from error
        parts.append(arrays)
        first += len(np.atleast_1d(next(iter(arrays.values()))))
    return BundleInputs(dataset, parts)


def _has_input_offsets(graph: Graph) -> bool:
    """Only with an offset can codes be finer than float32, which holds a Unix time to 128 s."""
    return any(node.op == "quantize" and "offset" in node.args for node in graph.nodes)


def _by_name(
    source: object, data: Data, graph: Graph, answer: Callable[[Arrays], Arrays] | None
) -> Arrays:
    names = [spec.name for spec in graph.inputs]
    is_whole = DECODER_IDS in data if isinstance(data, dict) else isinstance(data, tuple)
    if DECODER_IDS in names and not is_whole:
        if answer is None:
            raise MatloomError(
                f"The model has a decoder, and {source} has no {DECODER_IDS} for it. For the "
                "model's answer, use `matloom generate` with --input or --prompts."
            )
        named: dict[str, Any] = data if isinstance(data, dict) else {names[0]: data}
        data = answer({name: x for name, x in named.items() if name in names})
    for name, x in data.items() if isinstance(data, dict) else ():
        if name in graph.fixed and np.size(x) == 1 and not is_same_setting(x, graph.fixed[name]):
            raise MatloomError(
                f"The model was exported with {name}={graph.fixed[name]!r}, and {source} has "
                "another value. Export it again with that one."
            )
    args, kwargs = as_arguments(_with_flat_names(data, graph), names)
    if args and len(args) < len(names):
        raise MatloomError(
            f"The model takes {', '.join(names)}, but {source} holds only {len(args)} of them. "
            "Save them all in one .npz, each under its name."
        )
    return kwargs or dict(zip(names, args, strict=True))


def _check_shapes(graph: Graph, arrays: Arrays) -> None:
    """Check on stand-ins that take no memory, and that need no conversion."""
    zeros = {i.name: np.bool_(0) if i.kind == "bool" else np.int64(0) for i in graph.inputs}
    call = {n: x[:1] for n, x in arrays.items()} if takes_steps(graph, arrays) else arrays
    bind(graph, [{n: np.broadcast_to(zeros[n], x.shape) for n, x in call.items()}], {})


def _with_flat_names(data: Data, graph: Graph) -> Data:
    """Name the parts of nested arguments as the graph names its inputs."""
    if isinstance(data, tuple) and any(map(holds_arrays, data)):
        data = flatten(dict(zip(graph.parameters or ["batch"], data, strict=False)))
    if isinstance(data, dict) and not graph.parameters:
        # If `forward` takes one dict, the inputs are named by its keys alone.
        parts = {name.partition(".")[2]: array for name, array in data.items() if "." in name}
        if all(spec.name in parts for spec in graph.inputs):
            return parts | data
    return data


def release(arrays: Arrays) -> None:
    """Give back the pages of mapped files that have been read, which would otherwise pile up."""
    for array in arrays.values():
        owner: Any = array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        if isinstance(owner, mmap.mmap) and not array.flags.writeable and hasattr(owner, "madvise"):
            owner.madvise(mmap.MADV_DONTNEED)
