"""The graphs that a step is made of. They are ordinary graphs, with the cache as their state."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from matloom.spec.core.stream import ceil_div
from matloom.spec.model import operators
from matloom.spec.model.catalog import ARITHMETIC
from matloom.spec.model.causality import CausalTrace
from matloom.spec.model.graph import Graph, Node, Ref
from matloom.spec.model.language import LanguageModel
from matloom.spec.model.signature import Arrays
from matloom.spec.model.walk import alive
from matloom.support.errors import MatloomError

from .attention import CacheLayout, Layouts, Nodes
from .incremental import Cut, PassShape, Rewrite

#: The state in which a pass leaves a row of logits for each wanted row.
LOGITS = "@logits"
#: Before the name of a list of rows: the rows that `moving` reads.
MOVED = "@moved "
#: The least length at which a model is traced, and the step of the finer lengths.
_LENGTH_STEP = 32
#: Past this length, masks take so much memory that a trace is not made twice as long as needed.
_LONG = 1024
#: Graphs that are kept of each kind.
_KEPT = 48


class Room(NamedTuple):
    """The sizes of the states."""

    cells: int
    source_cells: int
    #: The most rows of a pass that get logits.
    wanted: int


class PassGraph(NamedTuple):
    graph: Graph
    cuts: list[Cut]


class Steps:
    """Makes the graphs of one language model. It runs none of them.

    What the host prepares, such as masks and rotary factors, comes from a *trace*: the model's
    graph for a text of some length. One trace serves all shorter texts whose values it starts with.
    """

    def __init__(self, model: LanguageModel, source: Arrays | None = None) -> None:
        """`source` is any input of the encoder, if there is one."""
        self.model = model
        self.trace = lru_cache(3)(lambda length: CausalTrace(model, length, source))
        self.agree = lru_cache(1 << 12)(self._agree)
        self._prepared = lru_cache(4)(self._prepare)
        self._first_length = self._within_limits(_LENGTH_STEP)
        self.first = self.trace(self._first_length)
        self.vocabulary = self.first.shapes[self.first.logits][-1]
        self._passes: dict[Hashable, PassGraph] = {}
        self._encoders: dict[Hashable, CausalTrace] = {}

    def layouts(self, room: Room) -> Layouts:
        layouts = {}
        for cache in self.first.caches.values():
            if cache.of_source:
                layouts[cache] = CacheLayout(cache, room.source_cells)
            else:
                # What is computed after the heads are split, as rotated keys are, lies by heads.
                by_heads = self.first.nodes[cache.source].op in ARITHMETIC
                layouts[cache] = CacheLayout(cache, room.cells, by_heads)
        return layouts

    def logits_state(self, room: Room) -> Node:
        return Node(LOGITS, "state", {"shape": (room.wanted, self.vocabulary), "initial": 0})

    def states(self, room: Room) -> list[Node]:
        return [*(layout.state for layout in self.layouts(room).values()), self.logits_state(room)]

    def traced_length(self, length: int) -> int:
        """Return the length of the trace that serves a text."""
        step = max(_LENGTH_STEP, 1 << (length - 1).bit_length())
        coarse = step if step <= _LONG else step // 8
        for unit in (coarse, _LENGTH_STEP):
            padded = self._within_limits(ceil_div(length, unit) * unit)
            if self.agree(length, padded):
                return padded
        if length <= self.model.shortest:
            raise MatloomError(
                "Keys and values cannot be cached for so short a text, as the model's positions "
                "depend on its length. Lengthen the prompt, or generate with the cache turned off."
            )
        return length

    def _within_limits(self, length: int) -> int:
        length = max(length, self.model.shortest + 1)
        return min(length, self.model.longest or length)

    def _agree(self, one: int, other: int) -> bool:
        """Tell whether texts of two lengths get the same rotary factors, masks and the like."""
        short, long = sorted(max(length, self.model.shortest) for length in (one, other))
        if short == long:
            return True
        after, before = self._prepared(long), self._prepared(short)
        return all(_starts_with(after[name], before[name]) for name in before)

    def are_alike(self, short: int, long: int) -> bool:
        """Tell whether the trace that serves a long text also serves a short one."""
        return self.agree(short, self.traced_length(long))

    def _prepare(self, length: int) -> Arrays:
        values = self.first.host_values([], length, self.first.prepared)
        return {name: values[name] for name in self.first.prepared}

    def check(self, ids: Sequence[int], source: Arrays) -> None:
        """Refuse a prompt that would fail a pass, as an id with no embedding does."""
        self.trace(self.traced_length(len(ids)))
        inputs = self.model.inputs(ids, max(len(ids), self.model.shortest), source)
        for node in self.first.nodes.values():
            indices = node.args["indices"] if node.op == "take" else None
            if isinstance(indices, Ref) and indices.name in inputs:
                rows = self.first.shapes[node.args["x"].name][node.args["axis"]]
                operators.check_indices(inputs[indices.name], rows)

    def of_pass(self, length: int, shape: PassShape, room: Room) -> PassGraph:
        """Return the graph of a pass, for the trace of some length. Equal graphs are one object."""
        trace = self.trace(length)
        key = shape, room, trace.numbers, tuple(trace.masks.values())
        if key not in self._passes:
            found = Rewrite(trace, self.layouts(room), shape)
            nodes = Nodes(LOGITS, "")
            if shape.wanted:
                rows = nodes.reshaped(found.logits, shape.wanted, self.vocabulary)
                nodes.append(self.logits_state(room))
                nodes.add("put", state=Ref(LOGITS), x=rows, rows=shape.wanted)
            self._passes[key] = PassGraph(self._graph([*found.nodes, *nodes]), found.cuts)
        return _most_recent(self._passes, key)

    def source_length(self, source: Arrays) -> int:
        """Return how many positions the encoder's result has."""
        return self._encoder(source).source_length if source else 0

    def encoding(self, source: Arrays, room: Room) -> Graph:
        """Return a graph that runs the encoder, and stores the keys and values of its result."""
        trace, layouts = self._encoder(source), self.layouts(room)
        nodes = list(trace.host.values())
        for node in trace.nodes.values():
            nodes.append(node)
            for cache, layout in layouts.items():
                if cache.of_source and cache.source == node.name:
                    added = Nodes(cache.name, node.module)
                    layout.put(added, Ref(node.name), trace.shapes[node.name])
                    nodes += added
        return replace(self._graph(alive(nodes, [])), inputs=self.model.graph.inputs)

    def encoder_inputs(self, source: Arrays) -> Arrays:
        return self.model.inputs([], self._first_length, source)

    def moving(self, room: Room) -> Graph:
        """Return a graph that copies some of the tokens' cells to others."""
        nodes = Nodes("@moving", "")
        for cache, layout in self.layouts(room).items():
            if not cache.of_source:
                nodes.append(layout.state)
                state, rows = Ref(cache.name), layout.row_list
                moved = nodes.add("take", x=state, indices=Ref(MOVED + rows), axis=0)
                nodes.add("put", state=state, x=moved, rows=Ref(rows))
        return self._graph(nodes)

    def _encoder(self, source: Arrays) -> CausalTrace:
        key = shapes_of(source)
        if key not in self._encoders:
            self._encoders[key] = CausalTrace(self.model, self._first_length, source)
        return _most_recent(self._encoders, key)

    def _graph(self, nodes: Sequence[Node]) -> Graph:
        whole = self.model.graph
        curves = {n.name: whole.curves[n.name] for n in nodes if n.op == "table"}
        return Graph((), tuple(nodes), None, curves=curves, exact_gains=whole.exact_gains)


def shapes_of(source: Arrays) -> Hashable:
    return tuple((name, array.shape) for name, array in source.items())


def _most_recent(kept: dict[Hashable, Any], key: Hashable) -> Any:
    """Return an entry, and drop the one that has gone unused for longest if there are too many."""
    kept[key] = kept.pop(key)
    if len(kept) > _KEPT:
        del kept[next(iter(kept))]
    return kept[key]


def _starts_with(long: Any, short: Any) -> bool:
    return np.array_equal(np.asarray(long)[tuple(map(slice, np.shape(short)))], short)
