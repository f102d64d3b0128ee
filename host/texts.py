"""Running texts of mixed lengths in a few shapes, each with little padding.

Each new shape costs a plan and a program, which take longer than the core does for a sentence. So
texts are sorted by length, and go in batches whose length and size come from short lists. The
graph's `Masking` says that this changes no bit of a result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core.arch import Arch
from matloom.spec.model.graph import Graph
from matloom.spec.model.lengths import length_axes, resized, text_lengths, with_length
from matloom.spec.model.signature import Arrays
from matloom.support.errors import MatloomError

from .forecast import forecast

#: For texts that fill no batch. From 16 on, each is at most half as much again as the one before.
_LENGTHS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
#: From about this many sentences on, the rows that MiniLM saves pay for planning more programs.
_MANY_TEXTS = 4096
#: From this many batches on, it pays to find out whether half batches are quicker, at this length.
_MANY_BATCHES, _TRIED_LENGTH = 8, 32


class TextGroup(NamedTuple):
    """Texts that run as one batch. Copies of the last may fill it up."""

    #: Their places in the call.
    samples: NDArray[np.intp]
    inputs: Arrays


class Texts:
    """The samples of one call, if they are padded texts. Get it from `texts_of`."""

    def __init__(self, graph: Graph, inputs: Arrays, lengths: NDArray[np.int64]) -> None:
        assert graph.masking and graph.output_batch_axes is not None
        self._graph, self._masking, self._inputs = graph, graph.masking, inputs
        self._batch_axes = graph.output_batch_axes
        #: The length at which the caller gave them.
        self.length: int = _given_length(graph, inputs)
        # An output for each position holds values at the padding too, and those must be computed.
        pooled = self._masking.is_pooled
        self._needed = lengths if pooled else np.full_like(lengths, self.length)

    @property
    def can_be_cut(self) -> bool:
        return bool((self._needed < self.length).any())

    def groups(
        self, rows: int, is_first_call: bool = False, half_time: Callable[[], float] = lambda: 1.0
    ) -> Iterator[TextGroup]:
        """Yield batches of at most `rows` tokens, or of one text, from the longest text down.

        Filling batches evenly saves a tenth of the rows, but takes twice the programs. A net's
        first call may be its only one, so it does that only for very many texts.
        `half_time` is as `time_of_half_a_batch`.
        """
        evenly = not is_first_call or len(self._needed) >= _MANY_TEXTS
        waiting = np.argsort(-self._needed, kind="stable")
        share = half_time() if evenly and self._needed.sum() >= _MANY_BATCHES * rows else 1.0
        while len(waiting):
            needed = max(int(self._needed[waiting[0]]), _LENGTHS[0])
            in_half, in_whole = rows // 2 // needed, rows // needed
            room = rows // 2 if in_half > max(share * in_whole, 1) else rows
            size, length = self._shape(needed, len(waiting), room, evenly)
            samples, waiting = waiting[:size], waiting[size:]
            filled = np.pad(samples, (0, size - len(samples)), mode="edge")
            yield TextGroup(samples, resized(self._graph, self._masking, self._of(filled), length))

    def _shape(self, needed: int, waiting: int, rows: int, evenly: bool) -> tuple[int, int]:
        """Return the size and length of a batch whose longest text has `needed` tokens."""
        shortest, _ = self._graph.limits.get(self._masking.dimension, (0, None))
        needed = max(needed, shortest)
        listed = (length for length in _LENGTHS if length >= needed)
        length = min(next(listed, self._masking.longest), self._masking.longest)
        # As many texts as fit share the rows evenly. So each size of batch has one length or two.
        full = rows // needed
        if evenly and 1 < full <= waiting:
            return full, min(length, rows // full)
        # The last batch is rounded up to a power of two, so that it too has few shapes.
        return min(max(rows // length, 1), 1 << (waiting - 1).bit_length()), length

    def _of(self, samples: NDArray[np.intp]) -> Arrays:
        inputs = dict(self._inputs)
        for spec in self._graph.inputs:
            if spec.batch_axis is not None:
                inputs[spec.name] = inputs[spec.name].take(samples, spec.batch_axis)
        return inputs

    def join(
        self, results: Sequence[tuple[NDArray[np.intp], Sequence[NDArray[Any]]]]
    ) -> list[NDArray[Any]]:
        """Return each output in the call's order and length, given each group's samples and own."""
        places = np.argsort(np.concatenate([samples for samples, _ in results]))
        joined = []
        for n, batch_axis in enumerate(self._batch_axes):
            parts = []
            for samples, outputs in results:
                part = with_length(outputs[n], batch_axis, len(samples))
                parts.append(with_length(part, self._masking.output_axes[n], self.length))
            joined.append(np.concatenate(parts, batch_axis).take(places, batch_axis))
        return joined


def texts_of(graph: Graph, inputs: Arrays) -> Texts | None:
    """Return None if the call must run in the shape in which it came."""
    if graph.masking is None or _given_length(graph, inputs) > graph.masking.longest:
        return None
    lengths = text_lengths(graph, graph.masking, inputs)
    return Texts(graph, inputs, lengths) if lengths is not None and len(lengths) else None


def time_of_half_a_batch(graph: Graph, arch: Arch) -> float:
    """Return how long half a batch of short texts takes, as a share of a whole batch's time.

    It is under a half where the half leaves room to keep more in the scratchpad: MiniLM's is 0.47
    on the ECPIX-5.
    """
    texts = max(arch.block_rows // (2 * _TRIED_LENGTH), 1)
    try:
        half, whole = (forecast(graph, arch, n, _TRIED_LENGTH).cycles for n in (texts, 2 * texts))
    except MatloomError:  # The model does not take that length.
        return 1.0
    return half / whole


def _given_length(graph: Graph, inputs: Arrays) -> int:
    assert graph.masking
    axis = length_axes(graph, graph.masking.dimension)[graph.masking.mask]
    return int(inputs[graph.masking.mask].shape[axis])
