"""Proving that no sample's results depend on the other samples, or on how many there are."""

from matloom.spec.model.arguments import ValueKind
from matloom.spec.model.catalog import OPERATORS
from matloom.spec.model.graph import FALLBACK, Graph, Node, refs
from matloom.spec.model.shapes import infer
from matloom.spec.model.sizes import elements
from matloom.spec.model.walk import downstream, reads, upstream, users

from .places import Carry, Place, Places, Unproven


def sample_axes(graph: Graph, dimension: str) -> tuple[int, ...] | None:
    """Return each output's axis along a free dimension, if its positions are independent samples.

    What the host's fallback mixes is not known, so that part rests on the trial which follows.
    """
    places = Places(graph, dimension)
    outputs = [ref.name for ref in refs(graph.outputs)]
    if any(len(each) > 1 for each in places.of.values()):
        return None
    try:
        _Samples(places, upstream(graph.nodes, outputs))
    except Unproven:
        return None
    axes = [place.axis for name in outputs for place in places.of.get(name, ())]
    if len(axes) != len(outputs) or not places.counting.keys().isdisjoint(outputs):
        return None
    sizes = (places.inference.shapes[name][axis] for name, axis in zip(outputs, axes, strict=True))
    return tuple(axes) if all(size == places.size for size in sizes) else None


class _Samples:
    """Follows the samples through some nodes. Raises `Unproven` at one that may mix them."""

    def __init__(self, places: Places, nodes: list[Node]) -> None:
        self._places, self._users = places, users(nodes)
        counters = [node for node in nodes if node.op == "host.arange"]
        numbered = [x.name for x in counters if places.depends(*places.inference.shapes[x.name])]
        inputs = [name for name, found in places.of.items() if found]
        #: Any other value is the same for each sample, even if it has an axis for them.
        self._differing = downstream(nodes, [*inputs, *numbered])
        for node in nodes:
            if node.op == FALLBACK:
                places.of[node.name] = []
            elif OPERATORS[node.op].gives is not ValueKind.NUMBER:
                self._follow(node)

    def _follow(self, node: Node) -> None:
        places = self._places
        carries = places.carries(node)
        for carry in carries:
            takes_one_of_equals = node.name not in self._differing and node.op.endswith("slice")
            if carry.to is None and not takes_one_of_equals:
                raise Unproven
        new = places.settle(node, [carry.to for carry in carries if carry.to])
        if new and node.op == "host.arange":
            self._count(node, new[0])
        elif new and node.op not in ("expand", "host.expand", "host.item"):
            raise Unproven
        count = len(places.of[node.name])
        if count > 1 or (node.name in self._differing and not count):
            raise Unproven
        self._check_counters(node, carries)

    def _count(self, arange: Node, place: Place) -> None:
        """An `arange` over samples and more axes is reshaped, which shows where the samples lie."""
        places = self._places
        for user in self._users[arange.name]:
            shape = places.inference.shapes.get(user.name, ())
            if user.op == "host.reshape" and places.size in shape:
                place = Place(0, elements(shape[shape.index(places.size) + 1 :]))
        places.of[arange.name] = [place]
        places.counting[arange.name] = places.inference.shapes[arange.name][0], place.step

    def _check_counters(self, node: Node, carries: list[Carry]) -> None:
        """A sample's number may only pick that sample."""
        places = self._places
        pickers = {places.picker(node, carry.use, carry.place) for carry in carries}
        allowed = {name for name in pickers if name and reads(node).count(name) == 1}
        for carry in carries:
            is_passed_on = carry.use.key == "x" and node.name in places.counting
            if carry.use.name in places.counting and not is_passed_on:
                if carry.use.name not in allowed:
                    raise Unproven


def is_rowwise(graph: Graph) -> bool:
    """Tell whether every node works on the rows of the only input, one by one."""
    (spec, *others), inference = graph.inputs, infer(graph)
    if others or spec.kind != "float" or not spec.shape or not isinstance(spec.shape[-1], int):
        return False
    leading = inference.shapes[spec.name][:-1]
    for node in upstream(graph.nodes, [ref.name for ref in refs(graph.outputs)]):
        operator, shape = OPERATORS[node.op], inference.shapes.get(node.name)
        uses = list(inference.uses(node)) if shape and shape[:-1] == leading else []
        # An argument that names an axis, or has axes of its own, holds the node to one rank.
        has_rank = not node.args.keys().isdisjoint(("axis", "axes", "shape", "indices"))
        has_rank |= any(node.args[key].ndim > 1 for key in ("scale", "offset") if key in node.args)
        if has_rank or not uses or operator.gives is ValueKind.NUMBER:
            return False
        if any(operator.axes(use, n) != n for use in uses for n in range(len(leading))):
            return False
    return True
