"""Sentences of mixed lengths to embeddings, with the host's and the link's time, beside a CPU."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import matloom
from matloom.data.text import Tokenizer
from matloom.export.sources.models import load_model
from matloom.host.driver import Device
from matloom.host.texts import texts_of, time_of_half_a_batch
from matloom.spec.core.arch import Arch
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.signature import Arrays

from . import link, peers, workloads
from .cpu_time import best_seconds
from .records import ToolCost

COUNT = 200
#: Sentences in a batch on the CPU, which gets the best of these. Small batches have less padding.
#: The sentences are sorted by length first, as sentence-transformers does.
_CPU_BATCHES = (1, 4, 8, 32)
_CALIBRATION_TEXTS = 16
_OUTPUT = "sentence_embedding"
_UNIT = "sentences/s"

_Model = Callable[[Arrays], NDArray[Any]]


def sentences() -> list[str]:
    parts = (part for text in workloads.prose()[1] for part in re.split(r"(?<=[.:]) ", text))
    return [part for part in parts if " " in part][:COUNT]


def embedding_speed(arch: Arch) -> Iterator[ToolCost]:
    board = link.stand_in(arch)
    loaded = load_model(f"hf:{workloads.MINILM}")
    tokenizer, texts = loaded.description.tokenizer, sentences()
    assert tokenizer
    typical = _tensors(_tokenized(tokenizer, workloads.prose()[0][:_CALIBRATION_TEXTS]))
    bundle = matloom.export_model(loaded.model, typical, outputs=_OUTPUT)
    name = f"{len(texts)} sentences to embeddings"

    first_cycles, cycles = _cycles(bundle, arch, _tokenized(tokenizer, texts))
    core_seconds = sum(cycles) / (1e6 * arch.clock_mhz)
    yield ToolCost(f"{name}: the core alone", len(texts) / core_seconds, _UNIT)
    channel, port = link.clocked_port(board)
    ours = []
    with Device(port) as device:
        net = device.load(bundle)
        calls = {"first call": first_cycles, "second call": cycles, "later calls": cycles}
        for call, runs in calls.items():
            board.cycles = iter(runs)
            seconds, _ = channel.timed(lambda: ours.append(net(_tokenized(tokenizer, texts))))
            yield ToolCost(f"{name}: with host and link, {call}", len(texts) / seconds, _UNIT)

    model = _Embedding(loaded.model, list(typical)).eval()
    models: dict[str, _Model] = {"PyTorch": lambda batch: model(*_tensors(batch).values()).numpy()}
    if peers.has_onnx():
        in_float, at_8_bits = peers.onnx_models(model, typical, free_shapes=True)
        models |= {"ONNX Runtime": in_float, "ONNX Runtime at 8 bits": at_8_bits}
    embeddings = {"ours": ours[-1][_OUTPUT]}
    for peer, run in models.items():
        with peers.one_core():
            embed = partial(_embeddings, run, tokenizer, texts)
            seconds, batch = min((best_seconds(partial(embed, n), 2), n) for n in _CPU_BATCHES)
            embeddings[peer] = embed(batch)
        yield ToolCost(f"{name}: {peer}", len(texts) / seconds, _UNIT)
    expected = embeddings.pop("PyTorch")
    for who, found in embeddings.items():
        yield ToolCost(f"{name}: accuracy, {who}", peers.decibels(expected, found), "dB")


class _Embedding(torch.nn.Module):
    """The model with positional arguments and one result, as ONNX has them."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, ids: torch.Tensor, second: torch.Tensor, third: torch.Tensor) -> Any:
        return self.model(**dict(zip(self._names, (ids, second, third), strict=True)))[_OUTPUT]


def _tokenized(tokenizer: Tokenizer, texts: list[str]) -> Arrays:
    return tokenizer.pad(tokenizer.rows(texts))


def _tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _cycles(bundle: Bundle, arch: Arch, inputs: Arrays) -> list[list[int]]:
    """Return the RTL's cycles for each run of a first call, and of a later one.

    Batches of one shape take the same.
    """
    texts = texts_of(bundle.graph, inputs)
    assert texts, "MiniLM ignores its padding"
    half_time = partial(time_of_half_a_batch, bundle.graph, arch)
    calls = [list(texts.groups(arch.block_rows, first, half_time)) for first in (True, False)]
    examples = {group.inputs["input_ids"].shape: group.inputs for call in calls for group in call}
    # Each batch must run in the shape that it has.
    as_given = replace(bundle, graph=replace(bundle.graph, masking=None))
    by_shape = dict(zip(examples, link.rtl_cycles(as_given, arch, examples.values()), strict=True))
    return [[by_shape[group.inputs["input_ids"].shape] for group in call] for call in calls]


def _embeddings(model: _Model, tokenizer: Tokenizer, texts: list[str], batch: int) -> NDArray[Any]:
    rows = tokenizer.rows(texts)
    order = np.argsort([np.size(row) for row in rows], kind="stable")
    batches = ([rows[n] for n in order[at : at + batch]] for at in range(0, len(rows), batch))
    found = np.concatenate([model(tokenizer.pad(some)) for some in batches])
    return found[np.argsort(order)]
