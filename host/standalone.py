"""A model for a host with no Python: the core's whole memory, and where its tensors lie."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core import isa
from matloom.spec.core.arch import ArchLike, resolve_arch
from matloom.spec.core.memories import MEMORIES
from matloom.spec.link import registers
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.evaluate import apply
from matloom.spec.model.expansion import expanded
from matloom.spec.model.graph import FALLBACK, Graph, Node, Ref, refs
from matloom.spec.model.outputs import Output, outputs_of
from matloom.spec.model.signature import Arrays, bind
from matloom.spec.model.walk import downstream
from matloom.support.errors import MatloomError

from .c_sources import c_sources
from .ranges import alarms
from .ranges.signals import has_uneven_weights
from .schedule import lay_out
from .schedule.batches import OutOfMemory
from .schedule.constants import aligned
from .schedule.listing import Upload
from .schedule.program import Download, Program, build
from .schedule.segments import Segment, finished_on_host, split

Entry = dict[str, Any]

_DTYPES = {"float": np.float32, "int": np.int64, "bool": np.bool_}


@dataclass(frozen=True)
class Standalone:
    #: What belongs at address 0: weights, inputs, working space, program and lookup tables.
    memory: bytes
    #: For a manifest; docs/integration.md explains it.
    description: Entry

    @property
    def c_sources(self) -> dict[str, str]:
        """The C driver and this model's header, by file name. Only the AXI core has them."""
        memory = MEMORIES[self.description["arch"]["memory"]]
        return c_sources(self.description) if memory.shared_with_host else {}


def build_standalone(
    bundle: Bundle, arch: ArchLike, inputs: Mapping[str, Sequence[int] | NDArray[Any]]
) -> Standalone:
    """Lay a bundle out for one core and one shape of input.

    Each input is a shape, or an array, which the image then starts with. An input that takes more
    than scaling or a table lookup to prepare, as a mask does, needs an array and is fixed to it.
    """
    graph, core = expanded(bundle.graph), resolve_arch(arch)
    values = _example(graph, inputs, core.memory_bytes)
    nodes = {node.name: node for node in graph.nodes}
    segment, *later = split(graph)
    if not segment.core or any(s.core for s in later) or any(n.op == FALLBACK for n in graph.nodes):
        raise MatloomError(
            "This bundle does not run on the core from end to end, so it needs the Python driver. "
            "Export it without operators on the host."
        )
    if finished_on_host(graph, core):
        raise MatloomError(
            "This core leaves the model's last softmax to the Python driver. Export the model "
            "without it, which changes no class's rank, or choose a core with the vector unit."
        )
    if graph.marginal:
        raise MatloomError(
            "This model is so near its tolerance that any input may get a wrong answer, and only "
            "the Python driver can measure that. Export it with tolerance=35 (--tolerance 35) to "
            "have it repaired, or with a low tolerance to accept its errors."
        )
    clipped = {}
    for node in segment.host:
        values[node.name], clipped[node.name] = apply(node, values)
    constants = lay_out(bundle.graph, core)
    program = build(segment, constants, values, range(constants.size, core.memory_bytes))
    outputs = [_output(output, program) for output in outputs_of(graph)]

    memory = bytearray(program.end)
    memory[: constants.size] = constants.image()
    memory[program.upload_address : program.upload_address + program.upload_bytes] = program.inputs(
        values
    )
    memory[program.address :] = program.code

    routes, fixed = _routes(graph, nodes, program)
    described = []
    for spec in graph.inputs:
        if spec.name in fixed and not isinstance(inputs[spec.name], np.ndarray):
            raise MatloomError(
                f"The host computes with {spec.name} before the core runs, so an image holds one "
                "value of it. Give that value with --input, or export the model without it."
            )
        uploads = [] if spec.name in fixed else routes[spec.name]
        slots = [_slot(nodes, program, upload, values, memory) for upload in uploads]
        shape = list(values[spec.name].shape)
        for slot, upload in zip(slots, uploads, strict=True):
            if "scales" in slot:
                sent = nodes[upload.buffer.name]
                slot["faint"] = alarms.faint_input(graph, sent, shape)
                if flat := alarms.flat_input(graph, sent, values):
                    slot["flat"] = flat
        described.append(
            {"name": spec.name, "shape": shape, "fixed": spec.name in fixed, "slots": slots}
        )
    refilled = {x.buffer.name for name in routes.keys() - fixed for x in routes[name]}
    _check_held(segment, values, {name for name, count in clipped.items() if count} - refilled)
    if len(memory) > core.memory_bytes:
        raise OutOfMemory(core, constants.size, len(memory) - constants.size)
    description = {
        "arch": asdict(core),
        "instruction_set": isa.VERSION,
        "signature": registers.signature(core),
        "bytes": len(memory),
        "crc32": zlib.crc32(memory),
        "program": program.address,
        "state_bytes": constants.state_bytes,
        "estimated_cycles": program.estimated_cycles,
        "inputs": described,
        "outputs": outputs,
        "tables": [
            _view(program.downloads[name]) | {"suspect": np.flatnonzero(curve.suspect).tolist()}
            for name, curve in graph.curves.items()
            if curve.suspect is not None
        ],
    }
    return Standalone(bytes(memory), description)


def _check_held(segment: Segment, values: Arrays, clipped: set[str]) -> None:
    """Refuse values that the image would hold for good, and that nothing checks when it runs."""
    if clipped:
        raise MatloomError(
            "The image would hold a value that is past its range: a fixed input, or something "
            "that the host computes from one or from a length. Export the model again, with such "
            "inputs and such a length in the calibration."
        )
    if any(has_uneven_weights(values[name]) for name in segment.sum_weights):
        raise MatloomError(
            "This input is so long that the weights of a mean over it would round unevenly. Choose "
            "a shorter one, or use the Python driver, which measures such a call."
        )


def _example(graph: Graph, inputs: Mapping[str, Any], memory_bytes: int) -> Arrays:
    kinds = {spec.name: _DTYPES[spec.kind] for spec in graph.inputs}
    arrays = {}
    for name, given in inputs.items():
        shape = given.shape if isinstance(given, np.ndarray) else tuple(given)
        if min(shape, default=1) < 1 or 2 * math.prod(shape) > memory_bytes:
            raise MatloomError(
                f"The input {name} cannot have the shape {shape}: it must hold something, and fit "
                f"the core's {memory_bytes:,} bytes."
            )
        arrays[name] = given if isinstance(given, np.ndarray) else np.zeros(shape, kinds.get(name))
    return bind(graph, [arrays], {})


def _routes(
    graph: Graph, nodes: Mapping[str, Node], program: Program
) -> tuple[dict[str, list[Upload]], set[str]]:
    """Return the uploads that each input fills element by element, and the inputs that do more."""
    reached = {spec.name: downstream(graph.nodes, [spec.name]) for spec in graph.inputs}
    # The values that are an input's own elements, in their own order.
    plain = {spec.name: spec.name for spec in graph.inputs}
    for node in graph.nodes:
        if (same := _passes_on(node)) and same.name in plain:
            plain[node.name] = plain[same.name]

    routes: dict[str, list[Upload]] = {spec.name: [] for spec in graph.inputs}
    fixed: set[str] = set()
    for upload in program.uploads:
        node = nodes[upload.buffer.name]
        if node.op == "take":
            operand, table = node.args["indices"], nodes[node.args["x"].name]
            simple = table.op == "constant" and table.args["codes"].ndim == 2
            simple = simple and node.args["axis"] in (0, -2)
        else:
            operand, simple = node.args["x"], not node.args.get("diffuse")
        if simple and isinstance(operand, Ref) and operand.name in plain:
            routes[plain[operand.name]].append(upload)
        else:
            fixed |= {x for x in reached for ref in refs(operand) if ref.name in reached[x]}
    return routes, fixed


def _passes_on(node: Node) -> Ref | None:
    """Return the value whose elements a host node hands on unchanged, if it does."""
    operand = node.args["x"] if node.op in ("host.reshape", "host.finite") else None
    if node.op == "host.map" and (node.args["function"], node.args["kind"]) == ("cast", "float"):
        operand = node.args["operands"][0]
    return operand if isinstance(operand, Ref) else None


def _slot(
    nodes: Mapping[str, Node], program: Program, upload: Upload, values: Arrays, memory: bytearray
) -> Entry:
    """Describe one upload. For a lookup, first add the table of its rows' offsets to `memory`."""
    node, address = nodes[upload.buffer.name], program.placement.addresses[upload.buffer]
    if node.op == "quantize":
        return {"address": address} | _conversion(node, values[node.name].shape)
    rows = len(nodes[node.args["x"].name].args["codes"])
    offsets = upload.content({node.args["indices"].name: np.arange(rows)}).tobytes()
    slot = {"address": address, "table": len(memory), "rows": rows}
    memory += offsets.ljust(aligned(len(offsets)), b"\0")
    return slot


def _output(output: Output, program: Program) -> Entry:
    node = output.dequantize
    if node is None or node.args["x"].name not in program.downloads:
        raise MatloomError(
            "An output of this bundle is finished on the host, so it needs the Python driver. "
            "Export a model that returns only what its layers compute."
        )
    result = program.downloads[node.args["x"].name]
    faint = alarms.faint_output(output, result.shape)
    entry = _view(result) | _conversion(node, result.shape) | {"faint": faint}
    is_wide = "offset" in node.args and node.args["offset"].dtype == np.float64
    return entry | ({"float64": True} if is_wide else {})


def _conversion(node: Node, shape: Sequence[int]) -> Entry:
    """List the scales and any offsets of a `quantize` or a `dequantize`, in row-major order.

    Each serves `repeat` consecutive values, and the list starts again when it runs out.
    """
    given = {f"{name}s": node.args[name] for name in ("scale", "offset") if name in node.args}
    common = np.broadcast_shapes(*(parameter.shape for parameter in given.values()))
    varying = [axis for axis in range(-len(common), 0) if common[axis] > 1]
    if not varying:
        return {name: parameter.ravel().tolist() for name, parameter in given.items()}
    first, stop = len(shape) + varying[0], len(shape) + varying[-1] + 1
    listed = (1,) * first + tuple(shape[first:stop]) + (1,) * (len(shape) - stop)
    entry: Entry = {name: np.broadcast_to(x, listed).ravel().tolist() for name, x in given.items()}
    repeat = math.prod(shape[stop:])
    return entry | ({"repeat": repeat} if repeat > 1 else {})


def _view(result: Download) -> Entry:
    return {
        "address": result.address + 2 * result.offset,
        "shape": list(result.shape),
        "strides": list(result.strides),
    }
