"""Cutting a graph where the host must act. A model that the core runs whole is one segment."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from matloom.spec.core.arch import Arch
from matloom.spec.core.machine import machine_of
from matloom.spec.model.catalog import ON_HOST, VIEWS
from matloom.spec.model.expansion import expanded
from matloom.spec.model.graph import Graph, Node, refs
from matloom.spec.model.walk import downstream, reads

from .masks import is_causal


class Segment(NamedTuple):
    """Nodes for the host, then nodes for one run of the core, which may be none."""

    host: list[Node]
    core: list[Node]
    #: The values of `core` that the host reads back.
    downloads: list[str]
    #: The values that `core` takes from the host.
    needs: list[str]
    #: Those of them that are the weights of a sum, which are rounded to keep each row's total.
    sum_weights: Sequence[str] = ()
    #: Those of them that are a softmax's mask. A program skips the keys that a causal one hides.
    masks: Sequence[str] = ()
    #: Masks whose first so many keys are known to be open. A program gets only the rest of each.
    open_keys: Mapping[str, int] = {}

    def key(self, values: Mapping[str, Any]) -> Hashable:
        """Return all that a program for this segment depends on."""
        sizes = {
            ref.name
            for node in self.core
            if node.op in VIEWS
            for ref in refs({name: arg for name, arg in node.args.items() if name != "x"})
        }
        shapes = tuple(
            repr(np.asarray(values[name]).tolist()) if name in sizes else np.shape(values[name])
            for name in self.needs
        )
        return shapes, tuple(self.causal_masks(values))

    def causal_masks(self, values: Mapping[str, Any]) -> list[str]:
        """Return the masks that are causal in this call. Another call's may not be."""
        return [name for name in self.masks if is_causal(values[name])]


def finished_on_host(graph: Graph, arch: Arch) -> list[Node]:
    """Return a classifier's last softmax and the nodes after it, if the core has no vector unit.

    The host computes them in the same integers. It never takes over a product.
    """
    if machine_of(arch).abilities.vector_unit:
        return []
    nodes = expanded(graph).nodes
    after = downstream(nodes, [node.name for node in nodes if node.op == "softmax"])
    tail = [node for node in nodes if node.name in after]
    after_a_layer = any(node.op == "linear" for node in nodes)
    if not after_a_layer or any(node.op in ("linear", "matmul", "put") for node in tail):
        return []
    return [node for node in tail if node.op not in ON_HOST]


def split(graph: Graph, on_host: Sequence[Node] = ()) -> list[Segment]:
    """The host also reads back the results of each table that has suspect ones."""
    graph = expanded(graph)
    # A node runs in the first segment that has all its arguments. A host node that reads codes
    # from the core belongs to the segment after theirs.
    on_core = {node.name for node in graph.nodes if node.op not in ON_HOST}
    on_core -= {node.name for node in on_host}
    constants = {node.name: node for node in graph.nodes if node.op == "constant"}
    place: dict[str, int] = {}
    for node in graph.nodes:
        crosses = node.name not in on_core
        earlier = (place.get(name, 0) + (crosses and name in on_core) for name in reads(node))
        place[node.name] = max(earlier, default=0)

    segments = [Segment([], [], [], []) for _ in range(max(place.values(), default=0) + 1)]
    present: list[set[str]] = [set() for _ in segments]
    for node in graph.nodes:
        index = place[node.name]
        segment, here = segments[index], present[index]
        if node.name in constants:
            continue
        for name in reads(node):
            if node.name in on_core and name in here:
                continue
            home = index if node.name in on_core and name in constants else place.get(name, 0)
            if name in constants and name not in present[home]:
                segments[home].core.append(constants[name])
                present[home].add(name)
            if name in on_core and home != index and name not in segments[home].downloads:
                segments[home].downloads.append(name)
            if node.name in on_core and name not in here:
                segment.needs.append(name)
                here.add(name)
        if node.name in on_core:
            segment.core.append(node)
            here.add(node.name)
        else:
            segment.host.append(node)
    for name in (name for name, curve in graph.curves.items() if curve.suspect is not None):
        if name in on_core and name not in segments[place[name]].downloads:
            segments[place[name]].downloads.append(name)
    diffused = {node.name for node in graph.nodes if node.args.get("diffuse")}
    return [each._replace(sum_weights=sorted(diffused & set(each.needs))) for each in segments]


def segments_on(graph: Graph, arch: Arch) -> list[Segment]:
    """Return the segments of a call. Their programs hold only for values with the same `key`."""
    segments = split(graph, finished_on_host(graph, arch))
    return [segment._replace(masks=_masks(segment)) for segment in segments]


def _masks(segment: Segment) -> list[str]:
    views = {node.name: node.args["x"] for node in segment.core if node.op in VIEWS}
    found = set()
    for node in segment.core:
        mask = node.args["keep"] if node.op == "softmax" else None
        while mask and mask.name in views:
            mask = views[mask.name]
        if mask:
            found.add(mask.name)
    return [name for name in segment.needs if name in found]
