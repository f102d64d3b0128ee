"""Working through a large input a few samples at a time, so that the host's memory stays flat."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from matloom.spec.model.graph import Graph, refs
from matloom.spec.model.selection import Selection
from matloom.spec.model.signature import Arrays

#: About how many activations, over all layers, one chunk gives rise to.
CHUNK_VALUES = 1 << 21


class Chunks:
    """The inputs of one call, cut along their batch axes. Iterating gives (start, inputs).

    Only the last chunk has fewer than `least` samples. For a model that takes one sample at a
    time, as one with state does, each is a chunk: a step. `as_steps` asks for that.
    """

    def __init__(
        self, graph: Graph, arrays: Arrays, least: int = 1, as_steps: bool = False
    ) -> None:
        self._arrays = arrays
        #: The axis along which each input is cut, if it is.
        self.input_axes: dict[str, int] = {}
        #: The batch axis of each output, or None for each if the input cannot be cut.
        self.output_axes: Sequence[int | None] = [None for _ in refs(graph.outputs)]
        self.are_steps = as_steps or takes_steps(graph, arrays)
        if self.are_steps:
            self.input_axes, self.output_axes = (
                dict.fromkeys(arrays, 0),
                [0] * len(self.output_axes),
            )
        elif graph.rowwise:
            leading = {array.shape[:-1] for array in arrays.values()}
            if len(leading) == 1 and leading.pop():
                self.input_axes = dict.fromkeys(arrays, 0)
                self.output_axes = [0] * len(self.output_axes)
        elif graph.output_batch_axes is not None:
            self.input_axes = {
                i.name: i.batch_axis for i in graph.inputs if i.batch_axis is not None
            }
            self.output_axes = graph.output_batch_axes if self.input_axes else self.output_axes
        #: 1 if the input cannot be cut.
        self.samples = next((arrays[name].shape[axis] for name, axis in self.input_axes.items()), 1)
        fitting = CHUNK_VALUES * self.samples // max(1, _activations(graph, arrays))
        self._step = 1 if self.are_steps else max(least, fitting)

    def __iter__(self) -> Iterator[tuple[int, Arrays]]:
        for start in range(0, max(self.samples, 1), self._step):
            arrays = self._arrays.items()
            yield start, {name: self.cut(x, self.input_axes.get(name), start) for name, x in arrays}

    def size(self, start: int) -> int:
        """Return the number of samples in the chunk at `start`."""
        return min(self._step, self.samples - start)

    def as_samples(self, output: NDArray[Any]) -> NDArray[Any]:
        """Give a step's output an axis of one sample, if it has none."""
        return output[None] if self.are_steps and output.shape[:1] != (1,) else output

    def cut(self, array: NDArray[Any], axis: int | None, start: int) -> NDArray[Any]:
        """Return the part of an input or output that belongs to the chunk at `start`."""
        if axis is None:
            return array
        return array[(slice(None),) * axis + (slice(start, start + self._step),)]


class SelectedChunks(Chunks):
    """The same for a bundle with a selection. The output axes are those of its results."""

    def __init__(self, graph: Graph, selection: Selection, arrays: Arrays, as_steps: bool) -> None:
        is_ragged = selection.samples == 1 and not selection.by_sample
        super().__init__(graph, arrays, as_steps=as_steps or is_ragged)
        read = {name for name in arrays if selection.reads(name)}
        is_cut = selection.by_sample and all(self.input_axes.get(name) == 0 for name in read)
        if not (self.are_steps or (is_cut and set(self.output_axes) == {0})):
            self.input_axes, self.samples, self._step = {}, 1, 1
        self.output_axes = [0 if self.input_axes else None for _ in refs(selection.outputs)]


def takes_steps(graph: Graph, arrays: Arrays) -> bool:
    """Tell inputs that hold, along their first axis, several calls of a model for one sample."""
    if any(spec.shape[:1] != (1,) for spec in graph.inputs):
        return False
    counts = {array.shape[:1] for array in arrays.values()}
    return len(counts) == 1 and counts.pop() > (1,)


def row_count(graph: Graph, arrays: Arrays) -> int:
    """Guess how many rows go through each layer: one for each input vector, or for each id."""
    shapes = ((spec.kind, arrays[spec.name].shape) for spec in graph.inputs)
    return max(math.prod(shape[:-1] if kind == "float" else shape) for kind, shape in shapes)


def _activations(graph: Graph, arrays: Arrays) -> int:
    width = sum(len(node.args["weight"]) for node in graph.nodes if "weight" in node.args)
    return row_count(graph, arrays) * width + sum(array.size for array in arrays.values())
