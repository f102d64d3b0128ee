"""What a bundle needs of a core, and how long it should take there, with no simulation."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from matloom.spec.core.arch import Arch
from matloom.spec.core.machine import machine_of
from matloom.spec.model.catalog import ARITHMETIC
from matloom.spec.model.expansion import expanded
from matloom.spec.model.fixed import CODE_MAX
from matloom.spec.model.graph import Graph, Node, refs
from matloom.spec.model.packed import PackedWeights, stored_arrays
from matloom.spec.model.signature import Arrays, example_inputs
from matloom.support.errors import CapacityError, MatloomError

from .batching import overlapping_size
from .chunks import row_count
from .schedule import Estimate, Plan, estimate, lay_out
from .schedule.batches import Excess, OutOfMemory
from .schedule.constants import Constants
from .schedule.planning import fit_plan

#: Past this many rows, time grows in proportion, so no larger batch is scheduled.
_STEADY_ROWS = 8192


@dataclass
class LayerForecast:
    #: Each stored tensor, as "64 x 10 int8".
    weights: tuple[str, ...] = ()
    #: Without tensors that an earlier layer stores too.
    weight_bytes: int = 0
    #: The largest output that is not clipped.
    range: float | None = None
    macs: int | None = None
    cycles: int | None = None


@dataclass(frozen=True)
class Forecast:
    arch: Arch
    #: The schedule of one batch, and how many such batches the call takes.
    plan: Plan
    batches: float
    #: The samples in that batch.
    size: int

    @cached_property
    def estimate(self) -> Estimate:
        return estimate(self.plan)

    @property
    def cycles(self) -> int:
        return round(self.estimate.cycles * self.batches)

    @property
    def macs(self) -> int:
        return round(self.plan.macs * self.batches)

    def _call_seconds(self, latency: float, link_bytes: int) -> float:
        """Return the time from the call to its result, with what the driver overlaps."""
        link, plan = machine_of(self.arch).link, self.plan
        if link.networked and len(plan.programs) == 1 and not plan.constants.states:
            size = overlapping_size(self.arch, plan.weight_bytes, plan.link_bytes // self.size)
            runs = self.batches * self.size / size
            if runs >= 2:
                sent = link_bytes * plan.programs[0].upload_bytes / plan.link_bytes
                busy = latency + self._memory_seconds(link_bytes * (1 - 1 / runs))
                return link.overlapped_seconds(busy, sent, link_bytes - sent, math.ceil(runs))
        return link.call_seconds(latency, link_bytes, math.ceil(self.batches))

    def _memory_seconds(self, size_bytes: float) -> float:
        """Return the time for which transfers beside a run keep the memory from it."""
        memory = machine_of(self.arch).memory
        return size_bytes / memory.word_bytes * memory.word_cycles / (self.arch.clock_mhz * 1e6)

    def figures(self) -> dict[str, float | None]:
        link = machine_of(self.arch).link
        link_bytes = round(self.plan.link_bytes * self.batches)
        latency = self.cycles / (self.arch.clock_mhz * 1e6)
        return {
            "weight_bytes": self.plan.weight_bytes,
            "program_bytes": self.plan.program_bytes,
            "memory_bytes": self.plan.memory_bytes,
            "macs": self.macs,
            "cycles": self.cycles,
            "utilization": self.macs / (max(1, self.cycles) * self.arch.cells),
            "clock_mhz": self.arch.clock_mhz,
            "latency_seconds": latency,
            "call_seconds": self._call_seconds(latency, link_bytes),
            "link_bytes": link_bytes,
            "link_seconds": link.seconds(link_bytes),
            "upload_seconds": link.seconds(self.plan.weight_bytes),
        }


def with_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Return the graph with some free dimensions held at one size, by their names."""
    free = {size for spec in graph.inputs for size in spec.shape if isinstance(size, str)}
    for name, size in sizes.items():
        if name not in free:
            shapes = (f"{spec.name}[{', '.join(map(str, spec.shape))}]" for spec in graph.inputs)
            raise MatloomError(
                f"The model has no free dimension {name!r}. Take a name from its inputs: "
                f"{', '.join(shapes)}."
            )
        low, high = graph.limits.get(name, (0, None))
        if size < low or (high is not None and size > high):
            bound = f"at least {low}" if size < low else f"at most {high}"
            raise MatloomError(f"The model needs {name} to be {bound}. Give such a size.")
    held = {name: (size, size) for name, size in sizes.items()}
    return replace(graph, limits={**graph.limits, **held})


def input_shapes(graph: Graph, samples: int, length: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a call. `length` sizes the free axes that do not count samples."""
    one = example_inputs(graph, 1, length)
    return {
        spec.name: tuple(
            samples if axis == spec.batch_axis else size
            for axis, size in enumerate(one[spec.name].shape)
        )
        for spec in graph.inputs
    }


def forecast(graph: Graph, arch: Arch, samples: int, length: int) -> Forecast:
    """Raises `CapacityError` if not even one sample fits."""
    if all(spec.batch_axis is None for spec in graph.inputs):
        samples = 1
    one = example_inputs(graph, 1, length)
    # As the driver does, cut the call into batches that fit.
    size = max(1, min(samples, _STEADY_ROWS // row_count(graph, one)))
    constants = lay_out(graph, arch)
    while True:
        batch = _plan_for_shapes(graph, constants, example_inputs(graph, size, length))
        if isinstance(batch, Plan):
            return Forecast(arch, batch, samples / size, size)
        if size == 1:
            raise OutOfMemory(arch, constants.size, batch.needed)
        size = batch.smaller(size)


def _plan_for_shapes(graph: Graph, constants: Constants, zeros: Arrays) -> Plan | Excess:
    """Only shapes matter, but the host still prepares values, and may divide by a mask's sum."""
    try:
        return fit_plan(graph, constants, zeros)
    except CapacityError:
        raise
    except MatloomError:
        return fit_plan(graph, constants, {name: np.ones_like(x) for name, x in zeros.items()})


def layers(graph: Graph, whole: Forecast | None) -> dict[str, LayerForecast]:
    """Return each module that stores or computes something, in the model's order."""
    found: dict[str, LayerForecast] = defaultdict(LayerForecast)
    stored: set[int] = set()
    nodes = _in_model_order(graph)
    for node in nodes:
        tensor = node.args.get("weight", node.args.get("codes"))
        # A lone number, such as the zero that pads every convolution, is no layer's weight.
        if isinstance(tensor, np.ndarray | PackedWeights) and tensor.shape:
            layer, text = found[node.module], f"{' x '.join(map(str, tensor.shape))} {tensor.dtype}"
            layer.weights = tuple(dict.fromkeys([*layer.weights, text]))
            for array in stored_arrays(tensor):
                if id(array) not in stored:
                    layer.weight_bytes += array.nbytes
                stored.add(id(array))
    if whole:
        for timed in whole.estimate.layers:
            found[timed.module].macs = round(timed.macs * whole.batches)
            found[timed.module].cycles = round(timed.cycles * whole.batches)
    for output in graph.layers:
        if output.module in found:
            found[output.module].range = float(np.abs(output.scale).max()) * CODE_MAX
    return {module: found[module] for module in _modules(nodes) if module in found}


def _in_model_order(graph: Graph) -> list[Node]:
    """Sort the nodes by the first module's output that needs them.

    The graph's own order is only one in which it can be computed: it may take parallel branches
    either way round. `graph.layers` has the modules in the order in which PyTorch finished them.
    """
    graph, unneeded = expanded(graph), len(graph.layers)
    needed_by: dict[str, int] = defaultdict(lambda: unneeded)
    for rank, layer in enumerate(graph.layers):
        needed_by[layer.value.name] = min(needed_by[layer.value.name], rank)
    for node in reversed(graph.nodes):
        for ref in refs(node.args):
            needed_by[ref.name] = min(needed_by[ref.name], needed_by[node.name])
    return sorted(graph.nodes, key=lambda node: needed_by[node.name])


def _modules(nodes: Sequence[Node]) -> list[str]:
    """List each module where it first computes, or at its last node if it only moves codes.

    Its first node would not do: a constant or a size may be shared with much earlier modules.
    """
    last = {node.module: index for index, node in enumerate(nodes)}
    computes: dict[str, int] = {}
    for index, node in enumerate(nodes):
        if node.op in ARITHMETIC:
            computes.setdefault(node.module, index)
    position = last | computes
    return sorted(position, key=lambda module: position[module])
