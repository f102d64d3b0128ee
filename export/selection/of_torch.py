"""The last selection of a PyTorch model, found in the trace that the core could not do whole."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram

from matloom.reference.candidates import Watcher, until_selection
from matloom.spec.model.graph import Node, Ref
from matloom.spec.model.selection import (
    ITEM,
    MEASURES,
    SELECTS,
    CandidateCall,
    Selection,
    candidate,
)

from ..capture.program import Capture, input_tensors, trace
from ..capture.standin import Flat, module_calls, private_copy
from ..real.values import transform
from .cut import CutStep, ModelCut, check_results, cut, varied, with_samples_tried

#: Keywords that say where and how a tensor is stored. Each step converts its own result.
_STORAGE = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory", "copy")
#: Two runs of one model in floating point differ by less than this share of a tensor's peak.
_SAME = 1e-4


class SplitModule(NamedTuple):
    #: The model up to its candidates.
    head: nn.Module
    selection: Selection


def split_module(model: Any, capture: Capture) -> SplitModule | None:
    """Return the two parts of a module or a program, if it ends in a selection."""
    if capture.model.keeps_state or not _may_select(capture.program):
        return None
    run = _Run(capture)
    found = cut(run.steps, [node.name for node in run.outputs], run.real_sizes)
    if found is None:
        return None
    wanted = [run.values[run.nodes[name]] for name in found.candidates]
    if (sources := _sources(capture, wanted)) is None:
        return None
    selection = _selection(run, found, capture)
    inputs = {name: x.numpy() for name, x in capture.example.items()}
    # torch breaks ties in no stated order.
    random = np.random.default_rng(0)
    candidates = [varied(x.float().numpy(), random) for x in wanted]

    names = ["candidates"] + [f"candidates_{number}" for number in range(1, len(sources))]
    module = model if isinstance(model, nn.Module) else private_copy(model)
    selection = _with_sizes(selection, capture, run.program, sources, names)
    check_results(selection(inputs, candidates), run.results(found, candidates), _SAME)
    selection = with_samples_tried(replace(selection, sources=sources), inputs, candidates)
    return SplitModule(until_selection(module, sources, names), selection)


def _name(node: fx.Node) -> str:
    """Return a node's operator. Python's arithmetic on sizes has the names of torch's."""
    if node.target is operator.getitem:
        return ITEM
    packet = getattr(node.target, "overloadpacket", None)
    name = str(packet) if packet else f"aten.{getattr(node.target, '__name__', '')}"
    return "aten.nonzero_numpy" if name == "aten.where" and len(node.args) == 1 else name


def _may_select(program: ExportedProgram) -> bool:
    """Tell cheaply whether to look closer. The core gives only real numbers."""
    modules = (each for each in program.graph_module.modules() if isinstance(each, fx.GraphModule))
    if any(_name(node) in SELECTS for module in modules for node in module.graph.nodes):
        return True
    results = program.graph.output_node().all_input_nodes
    return not all(_is_real(node.meta.get("val")) for node in results)


def _is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _selects(node: fx.Node) -> bool:
    """Some operators select only in one of their uses."""
    if _name(node) == "aten.index":
        indices: Any = node.args[1]
        return any(x is not None and x.meta["val"].dtype == torch.bool for x in indices)
    if _name(node) in ("aten.max", "aten.min", "aten.sort"):
        return any(_name(user) == ITEM and user.args[1] == 1 and user.users for user in node.users)
    return True


class _Run:
    """The trace with nothing done in place, and the value of each of its nodes on the example."""

    def __init__(self, capture: Capture) -> None:
        self.program = capture.program.run_decompositions({})
        self._module = self.program.module(check_guards=False)
        self._example = [x.clone() for x in capture.example.values()]
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        interpreter.run(*self._example)
        self.values: dict[fx.Node, Any] = interpreter.env
        graph = self._module.graph
        self.nodes = {node.name: node for node in graph.nodes}
        self.inputs = dict(zip(graph.find_nodes(op="placeholder"), capture.example, strict=True))
        self.outputs: list[fx.Node] = []
        fx.node.map_arg(graph.output_node().args, self.outputs.append)

        needed = set(self.outputs)
        for node in reversed(graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        self.steps: list[CutStep] = []
        #: The nodes that depend on the inputs.
        self.varying = set(self.inputs)
        for node in graph.nodes:
            reads = tuple(each.name for each in node.all_input_nodes if each in self.varying)
            if node in needed and reads:
                self.varying.add(node)
                self.steps.append(CutStep(_name(node), reads, (node.name,), _selects(node)))

    @property
    def real_sizes(self) -> dict[str, int]:
        """The several results of one operator count as one value, so that the cut can pass it."""
        sizes = {}
        for node, value in self.values.items():
            parts = value if isinstance(value, list | tuple) else [value]
            if reals := list(filter(_is_real, parts)):
                sizes[node.name] = sum(part.numel() for part in reals)
        return sizes

    def results(self, found: ModelCut, candidates: Sequence[Any]) -> list[Any]:
        """Return what torch itself selects from other candidates."""
        own = {self.nodes[step.writes[0]] for step in found.steps}
        values = dict(self.values)
        for name, x in zip(found.candidates, candidates, strict=True):
            values[self.nodes[name]] = torch.tensor(x).to(values[self.nodes[name]].dtype)
        for node in filter(own.__contains__, self.nodes.values()):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = node.target
            values[node] = function(*args, **kwargs)
        return [_stored(values[node]) for node in self.outputs]


def _stored(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).detach().numpy()
    is_storage = isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format)
    return None if is_storage else value


def _selection(run: _Run, found: ModelCut, capture: Capture) -> Selection:
    refs = {run.nodes[name]: candidate(number) for number, name in enumerate(found.candidates)}
    refs |= {node: Ref(name) for node, name in run.inputs.items()}
    nodes: list[Node] = []

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, fx.Node):
            return refs[leaf] if leaf in refs else transform(run.values[leaf], _stored)
        return _stored(leaf)

    def add(op: str, inputs: Any, options: Any, result: Any, module: str, counted: bool) -> Ref:
        kind = _stored(result).dtype.name if isinstance(result, torch.Tensor) else None
        args = {
            "inputs": transform(list(inputs), argument),
            "options": transform(options, argument),
        }
        nodes.append(Node(f"%{len(nodes)}", op, args | {"type": kind}, module, counted))
        return Ref(nodes[-1].name)

    for step in found.steps:
        node = run.nodes[step.writes[0]]
        options = {name: x for name, x in node.kwargs.items() if name not in _STORAGE}
        module = next((path for path, _, _ in reversed(module_calls(node))), "")
        computes = step in found.computing and step.op not in MEASURES and step.op != "aten.index"
        computes |= step.op == "aten.index" and step.may_select
        refs[node] = add(step.op, node.args, options, run.values[node], module, computes)
    for node in (node for node in run.outputs if node not in refs):  # a constant
        refs[node] = add("aten.alias", [node], {}, run.values[node], "", False)
    results = (refs[node] for node in run.outputs)
    outputs = transform(capture.result, lambda x: None if x is None else next(results))
    return Selection(tuple(nodes), outputs)


def _sources(capture: Capture, wanted: Sequence[Any]) -> tuple[CandidateCall, ...] | None:
    """Find each candidate in a plain call of the model, by its values."""
    if not all(map(_is_real, wanted)):
        return None
    closest: dict[int, tuple[float, CandidateCall]] = {}

    def observe(source: CandidateCall, x: torch.Tensor) -> None:
        for number, theirs in enumerate(wanted):
            if x.shape == theirs.shape and x.dtype == theirs.dtype and x.numel():
                error = float((x - theirs).nan_to_num().abs().max())
                limit = _SAME * float(theirs.nan_to_num(0, 0, 0).abs().max())
                if error <= limit and error < closest.get(number, (np.inf,))[0]:
                    closest[number] = error, source

    inputs = [x.clone() for x in capture.example.values()]
    with Watcher(inputs, observe):
        capture.model.structured(*inputs)
    if len(closest) < len(wanted):
        return None
    return tuple(closest[number][1] for number in range(len(wanted)))


def _with_sizes(
    selection: Selection,
    capture: Capture,
    program: ExportedProgram,
    sources: Sequence[CandidateCall],
    names: Sequence[str],
) -> Selection:
    """Fix the sizes that the trace fixed, and those that the selection's own code asked about."""
    questions = dict(capture.questions.answers)
    if questions:
        head = Flat(until_selection(capture.model.model, sources, names), capture.calibration)
        answered = set(trace(head, capture.example, capture.free)[1].answers.values())
        questions = {test: line for test, line in questions.items() if line not in answered}
    asked = {capture.questions.places.get(x) for test in questions for x in test.free_symbols}

    def fixed(name: str, axis: int, size: Any) -> int | None:
        is_free = isinstance(size, torch.SymInt) and not size.node.expr.is_number
        return None if is_free and (name, axis) not in asked else capture.example[name].shape[axis]

    shapes: Mapping[str, list[int | None]] = {
        name: [fixed(name, axis, size) for axis, size in enumerate(x.shape)]
        for name, x in zip(capture.example, input_tensors(program), strict=True)
    }
    samples = next(iter(shapes.values()))[:1]
    for sizes in shapes.values():
        if sizes and sizes[:1] == samples:
            sizes[0] = None
    kept = {name: tuple(sizes) for name, sizes in shapes.items() if any(sizes)}
    return replace(selection, shapes=kept, samples=next(iter(samples), None))
