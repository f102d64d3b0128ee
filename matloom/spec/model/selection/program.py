"""A selection as a bundle stores it, and running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from matloom.support.errors import MatloomError

from ..graph import Graph, Node, Ref, refs, substitute
from ..prepare import Array
from ..validate import MAX_NODES, GraphError
from .operators import OPERATORS

#: The types of a step's result. None is for several results, or for a size.
TYPES = (None, "float32", "int64", "int32", "int16", "int8", "uint8", "bool")
_FAULTS = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


def candidate(number: int) -> Ref:
    """Return what stands in a selection for one of the graph's outputs."""
    return Ref(f"candidate {number}")


@dataclass(frozen=True)
class CandidateCall:
    """Where a PyTorch model has a candidate: among the tensors of one call of a function."""

    function: str
    #: Which call of it this is, among those that depend on the input.
    call: int
    #: Its place among the call's operands and then its results.
    place: int


@dataclass(frozen=True, eq=False)
class Selection:
    """The steps from a graph's outputs to the model's own."""

    #: Each has the arguments `inputs`, `options` and `type`. Those that are `counted` compute.
    nodes: tuple[Node, ...]
    #: The model's result, in the form of `Graph.outputs`.
    outputs: Any
    #: By input: the sizes that the steps were written for. None stands for any.
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    #: The number of samples that they were written for, if they do not take any.
    samples: int | None = None
    #: Whether each result has a row for each sample, which depends on that sample alone.
    by_sample: bool = False
    #: For each candidate, if the model is PyTorch's. `compare` needs them.
    sources: tuple[CandidateCall, ...] = ()

    @property
    def operators(self) -> list[str]:
        """The names that `stats.host_ops` lists."""
        return list(dict.fromkeys(node.op for node in self.nodes if node.counted))

    def reads(self, name: str) -> bool:
        return Ref(name) in refs([self.outputs, [node.args for node in self.nodes]])

    def check_shapes(self, inputs: Mapping[str, Array]) -> None:
        for name, sizes in self.shapes.items():
            shape = inputs[name].shape
            pairs = zip(sizes, shape, strict=False)
            if len(sizes) != len(shape) or any(size not in (None, own) for size, own in pairs):
                wanted = ", ".join("any" if size is None else str(size) for size in sizes)
                raise MatloomError(
                    f"The model's last selection was exported for {name} of shape ({wanted}), and "
                    f"this has {shape}. Export the model again on inputs of this shape."
                )

    def __call__(self, inputs: Mapping[str, Array], candidates: Sequence[Array]) -> list[Array]:
        """Return the results, in the order of `refs(outputs)`. The first input has the samples."""
        values = {name: x for name, x in inputs.items() if self.reads(name)}
        values |= {candidate(number).name: x for number, x in enumerate(candidates)}
        if self.samples is None:
            return self._results(values)
        count = len(next(iter(inputs.values())))
        if count == self.samples:
            return self._results(values)
        return self._in_groups(values, count, self.samples)

    def _in_groups(self, values: Mapping[str, Array], count: int, size: int) -> list[Array]:
        """Run any number of samples through steps that take `size`. The last group is filled."""
        refusal = MatloomError(
            f"The model's last selection takes {size} sample{'s' * (size > 1)} at a time, and its "
            f"results have no row for each. Give {size} in each call, not {count}."
        )
        if not (self.by_sample and count and all(x.shape[:1] == (count,) for x in values.values())):
            raise refusal
        groups = []
        for start in range(0, count, size):
            places = range(start, start + size)
            group = {name: x.take(places, axis=0, mode="wrap") for name, x in values.items()}
            groups.append(self._results(group))
            shapes = [(size, *x.shape[1:]) for x in groups[0]]
            if [x.shape for x in groups[-1]] != shapes:
                raise refusal
        return [np.concatenate(parts)[:count] for parts in zip(*groups, strict=True)]

    def _results(self, given: Mapping[str, Array]) -> list[Array]:
        values = dict(given)
        for node in self.nodes:
            args = substitute(node.args, lambda ref: values[ref.name])
            try:
                with np.errstate(all="ignore"):
                    result = OPERATORS[node.op](*args["inputs"], **args["options"])
                    is_typed = args["type"] is not None
                    values[node.name] = np.asarray(result, args["type"]) if is_typed else result
            except _FAULTS as error:
                raise MatloomError(
                    f"{node.op} in {node.module or 'the model'} fails on the host: {error}. Give "
                    "an input that the model itself accepts."
                ) from error
        return [np.array(values[ref.name]) for ref in refs(self.outputs)]


def check_selection(selection: Any, graph: Graph) -> None:
    """Raise `GraphError` unless a selection from a file is well formed."""
    inputs = {spec.name for spec in graph.inputs}
    count = len(list(refs(graph.outputs)))
    known = inputs | {candidate(number).name for number in range(count)}
    try:
        is_sound = type(selection) is Selection and len(selection.nodes) <= MAX_NODES
        for node in selection.nodes:
            is_sound &= node.op in OPERATORS and node.args["type"] in TYPES
            is_sound &= node.args.keys() == {"inputs", "options", "type"}
            is_sound &= all(ref.name in known for ref in refs(node.args))
            known.add(node.name)
        is_sound &= all(ref.name in known for ref in refs(selection.outputs))
        is_sound &= all(name in inputs and len(x) >= 0 for name, x in selection.shapes.items())
        is_sound &= selection.samples is None or selection.samples in range(1, MAX_NODES)
        is_sound &= len(selection.sources) in (0, count)
        is_sound &= all(type(source) is CandidateCall for source in selection.sources)
    except (AttributeError, LookupError, TypeError):
        is_sound = False
    if not is_sound:
        raise GraphError("its last selection is not well formed")
