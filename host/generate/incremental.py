"""Rewriting a causal model's graph so that it computes only some new tokens.

One run of such a graph is a *pass*. Its *rows* are tokens of any sequences, which lie along the
query axis of each value. All of them attend over one *window* of the cache's cells, and a mask
hides from each row the cells that are not its own past. Sums are exact, in whatever order the cells
come, and a masked probability is exactly zero. So the logits are those of the whole graph, bit for
bit.
"""

import math
from typing import NamedTuple

from matloom.spec.model.catalog import ARITHMETIC
from matloom.spec.model.causality import Cache, CausalTrace, Need
from matloom.spec.model.graph import Node, Ref, refs, substitute
from matloom.spec.model.walk import alive, users

from .attention import Layouts, Nodes, Shape

#: The inputs that list each row's position, each cell's, and the rows whose logits are wanted.
POSITIONS, KEY_POSITIONS, WANTED = Ref("@positions"), Ref("@key positions"), Ref("@wanted")

#: In a pass of so few rows, a layer's results can all stay in the scratchpad, and so can an input
#: of so few codes.
_FEW_ROWS, _FEW_CODES = 64, 1 << 15


class PassShape(NamedTuple):
    """All that the program of a pass depends on."""

    rows: int
    #: How many of the rows get logits. With none, the pass only fills the cache.
    wanted: int
    window: range
    #: The same, of the cells that hold the encoder's results.
    source_window: range = range(0)


class Cut(NamedTuple):
    """An input of a pass: a value that the host prepares for a whole text, cut to size."""

    #: None is a mask that hides nothing.
    value: str | None
    #: The axis that follows the rows, and those that follow the window.
    query_axis: int | None
    key_axes: tuple[int, ...]
    #: Whether it is zero at the cells that a row may not see.
    is_mask: bool = False
    #: Whether its window is that of the encoder's results.
    of_source: bool = False

    @property
    def name(self) -> str:
        return "@".join(map(str, self))


class PassShapes:
    """The shape that each value of a trace has in a pass."""

    def __init__(self, trace: CausalTrace) -> None:
        self._trace = trace
        #: The value from which only the wanted rows go on, and the nodes that follow it.
        self.before_head, self.head = _head_of(trace)

    def of(self, need: Need, shape: PassShape) -> Shape:
        (name, query_axis), trace = need, self._trace
        sizes = list(trace.shapes[name])
        for axis in trace.times[name]:
            sizes[axis] = len(shape.window)
        if query_axis is not None:
            sizes[query_axis] = shape.wanted if name in self.head else shape.rows
        if name in trace.over_source:
            sizes[-1] = len(shape.source_window)
        return tuple(sizes)


def _head_of(trace: CausalTrace) -> tuple[Need, set[str]]:
    """Go back from the logits for as long as each node has one operand with rows of its own."""
    needs = trace.needs([trace.root])
    readers = users(node for node in trace.nodes.values() if node.name in needs)
    need, head = trace.root, set()
    while (node := trace.nodes.get(need[0])) and need[1] is not None and not trace.attends(node):
        with_rows = [each for each in trace.operands(node, need[1]).values() if each[1] is not None]
        is_shared = any(reader.name not in head for reader in readers[node.name])
        if len(with_rows) != 1 or is_shared or node.op == "take":
            break
        head.add(node.name)
        need = with_rows[0]
    return need, head


class Rewrite:
    """The nodes of one pass, with the `logits` among them, and the `cuts` that they read."""

    def __init__(self, trace: CausalTrace, layouts: Layouts, shape: PassShape) -> None:
        self._trace, self._layouts, self._shape = trace, layouts, shape
        self._sizes = sizes = PassShapes(trace)
        self._cuts: dict[str, Cut] = {}
        self._readers = users(trace.nodes.values())
        self._repeated: set[str] = set()
        #: The second operand of each attention's products.
        self._attended: dict[Cache, Ref] = {}
        own = [cache for cache in layouts if not cache.of_source]
        needs = trace.needs([trace.root] if shape.wanted else [(c.source, c.axis) for c in own])

        nodes = [node for cache in layouts if cache.of_source for node in self._recall(cache)]
        for node in trace.nodes.values():
            for axis in needs.get(node.name, ()):
                if not self._is_cut((node.name, axis)):
                    nodes += self._rewrite(node, axis)
            for cache in own:
                if cache.source == node.name:
                    nodes += self._remember(cache, node.module)
            if node.name == sizes.before_head[0] and 0 < shape.wanted < shape.rows:
                nodes += self._take_wanted(sizes.before_head, node.module)
        self.logits = self._ref_in_head(trace.root)
        self.nodes = alive(nodes, [self.logits.name] if shape.wanted else [])
        read = {ref.name for node in self.nodes for ref in refs(node.args)}
        self.cuts = [cut for name, cut in self._cuts.items() if name in read]

    def _is_cut(self, need: Need) -> bool:
        """The host also makes what has keys and no rows. No arithmetic leads to that."""
        name, axis = need
        return name not in self._trace.nodes or (axis is None and bool(self._trace.times[name]))

    def _input(self, cut: Cut) -> Ref:
        self._cuts[cut.name] = cut
        return Ref(cut.name)

    def _ref(self, need: Need) -> Ref:
        (name, axis), trace = need, self._trace
        if self._is_cut(need):
            key_axes = tuple(each for each in trace.times[name] if each != axis)
            return self._input(Cut(name, axis, key_axes))
        if name in trace.caches:
            return Ref(f"{name}@joined")
        # An arithmetic node finds its constants by name.
        keeps_name = axis is None or trace.nodes[name].op in ARITHMETIC
        return Ref(name if keeps_name else f"{name}@{axis}")

    def _ref_in_head(self, need: Need) -> Ref:
        is_thinned = need == self._sizes.before_head and need[1] is not None
        if is_thinned and self._shape.wanted < self._shape.rows:
            return Ref(f"{need[0]}@wanted")
        return self._ref(need)

    def _take_wanted(self, need: Need, module: str) -> list[Node]:
        if need[1] is None:
            return []
        args = {"x": self._ref(need), "indices": WANTED, "axis": need[1]}
        return [Node(self._ref_in_head(need).name, "take", args, module)]

    def _recall(self, cache: Cache) -> list[Node]:
        layout, nodes = self._layouts[cache], Nodes(cache.name, "")
        nodes.append(layout.state)
        self._attended[cache] = layout.operand(nodes, Ref(cache.name), self._shape.source_window)
        return nodes

    def _remember(self, cache: Cache, module: str) -> list[Node]:
        layout, nodes, new = self._layouts[cache], Nodes(cache.name, module), cache[:2]
        state = layout.put(nodes, self._ref(new), self._sizes.of(new, self._shape))
        self._attended[cache] = layout.operand(nodes, state, self._shape.window)
        return nodes

    def _rewrite(self, node: Node, axis: int | None) -> list[Node]:
        trace, name = self._trace, self._ref((node.name, axis)).name
        shape, nodes = self._sizes.of((node.name, axis), self._shape), Nodes(name, node.module)
        if cache := trace.caches.get(node.name):
            self._attend(nodes, node, cache, trace.operands(node, axis)[node.args["a"].name])
            return [*nodes, Node(name, "reshape", {"x": Ref(node.name), "shape": list(shape)})]
        args = self._arguments(node, axis)
        if trace.picks_last(node):
            last = nodes.add("take", x=args["x"], indices=WANTED, axis=args["axis"])
            return [*nodes, Node(name, "reshape", {"x": last, "shape": list(shape)}, node.module)]
        if (sliced := trace.cuts_a_table(node)) is not None:
            table = nodes.add("slice", **args | {"stop": None})
            indices = POSITIONS if sliced == axis else KEY_POSITIONS
            pick = {"x": table, "indices": indices, "axis": sliced}
            return [*nodes, Node(name, "take", pick, node.module)]
        if "shape" in args:
            args["shape"] = list(shape)
        if 1 < self._shape.rows <= _FEW_ROWS and axis is not None:
            if self._regroups_heads(node, axis, shape):
                parts, heads = _heads_of(nodes, nodes.add(node.op, **args), shape, axis)
                return [*nodes, Node(name, "concat", {"parts": parts, "axis": heads}, node.module)]
            if node.op in ("mul", "softmax") and math.prod(shape) <= _FEW_CODES:
                args = substitute(args, lambda ref: self._for_all_heads(nodes, ref, shape))
        return [*nodes, Node(name, node.op, args, node.module, node.counted)]

    def _regroups_heads(self, node: Node, axis: int, shape: Shape) -> bool:
        """Tell a view that splits heads for rotary factors, or that joins heads with shared keys.

        Its readers would find its rows unevenly spaced, and so get them by way of the memory.
        """
        others = [size for each, size in enumerate(shape[:-1]) if each != axis and size > 1]
        if node.op != "permute" or len(others) != 1 or node.args["axes"][-1] != len(shape) - 1:
            return False
        cache = self._trace.caches.get(node.args["x"].name)
        is_rotated = any(reader.op == "mul" for reader in self._readers[node.name])
        return is_rotated or bool(cache and (cache.repeats or 1) > 1)

    def _for_all_heads(self, nodes: Nodes, operand: Ref, shape: Shape) -> Ref:
        """Repeat an input for each head, once for all layers, so that it can stay on the chip."""
        if operand.name not in self._cuts or len(shape) < 4:
            return operand
        name = f"{operand.name} as {shape}"
        if name not in self._repeated:
            self._repeated.add(name)
            repeated = nodes.add("expand", x=operand, shape=list(shape))
            nodes.append(Node(name, "concat", {"parts": [repeated], "axis": 0}))
        return Ref(name)

    def _arguments(self, node: Node, axis: int | None) -> dict[str, object]:
        trace, of_source = self._trace, node.name in self._trace.over_source
        ref = self._ref_in_head if node.name in self._sizes.head else self._ref
        operands = {name: ref(need) for name, need in trace.operands(node, axis).items()}
        for name in trace.beside_source_scores(node):
            operands[name] = self._input(Cut(name, -2, (-1,), of_source=True))

        def operand(arg: Ref) -> object:
            return operands[arg.name] if arg.name in operands else trace.values[arg.name]

        args: dict[str, object] = substitute(node.args, operand)
        if node.name in trace.masks:
            args["keep"] = self._input(Cut(trace.masks[node.name], -2, (-1,), True, of_source))
        return args

    def _attend(self, nodes: Nodes, product: Node, cache: Cache, first: Need) -> None:
        a = self._ref(first)
        if cache.repeats:
            # The rows of all heads that share a matrix go through it together.
            a = nodes.reshaped(a, *cache.heads, -1, self._sizes.of(first, self._shape)[-1])
        args = {**product.args, "a": a, "b": self._attended[cache]}
        nodes.append(Node(product.name, product.op, args, product.module, product.counted))


def _heads_of(nodes: Nodes, x: Ref, shape: Shape, query_axis: int) -> tuple[list[Ref], int]:
    """Return a view of each head, whose rows are evenly spaced, and the axis of the heads."""
    axis = next(n for n, size in enumerate(shape) if n != query_axis and size > 1)
    return [
        nodes.add("slice", x=x, axis=axis, start=n, stop=n + 1) for n in range(shape[axis])
    ], axis
