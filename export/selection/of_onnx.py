"""The last selection of an ONNX file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from matloom.spec.model.graph import Node, Ref
from matloom.spec.model.selection import ITEM, MEASURES, SELECTS, Selection, candidate
from matloom.support.errors import MatloomError

from ..onnx.calibration import batches_for, check_shapes
from ..onnx.element_types import as_computed
from ..onnx.interface import OnnxInterface
from ..onnx.model import OnnxModel
from ..onnx.program import OnnxProgram, OnnxStep
from .cut import CutStep, ModelCut, check_results, cut, last_steps, with_samples_tried

Arrays = Mapping[str, NDArray[Any]]

#: Steps whose result may be whole numbers or truth values, though their operands are not.
_LEAVE_THE_REALS = ("Cast", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "QuantizeLinear")
#: The host's float32 agrees with a file's arithmetic this well, even if that is in float16.
_CLOSE = 4e-3


def split_file(model: Any, calibration: Any, outputs: Any) -> tuple[Any, Selection | None, Any]:
    """Return a model's head, its selection and its calibration. With no selection, it is whole."""
    contents = model.contents
    program = contents.program.giving(model.chosen(outputs))
    last = last_steps(list(_steps(program)))
    if not any(step.op in (*SELECTS, *_LEAVE_THE_REALS) for step in last):
        return model, None, calibration
    batches, settings = batches_for(contents.interface, calibration, program.steering_inputs())
    interface, batch = contents.interface.with_settings(settings), batches[0]
    calibration = [each | settings for each in batches]
    if len(batch) < len(interface.inputs):  # It leaves out a state.
        return model, None, calibration
    if size := interface.fixed_batch:
        batch = {name: x[torch.arange(size) % len(x)] for name, x in batch.items()}
    check_shapes(interface, [batch])
    feed = model.arrays(interface.feed(batch))
    program = replace(program, inputs=tuple(x.name for x in interface.inputs))
    if found := _split(program, interface, partial(contents.runtime.run, feed=feed), feed):
        return head_of(model, found[0]), found[1], calibration
    return model, None, calibration


def head_of(model: Any, candidates: Sequence[str]) -> OnnxModel:
    """Return the model that gives some of a file's inner values, by their names."""
    contents = model.contents
    if not {name for step in contents.program.steps for name in step.outputs} >= set(candidates):
        raise MatloomError(
            "The ONNX model lacks the values among which the bundle selects. Pass the model that "
            "the bundle was exported from."
        )
    program, interface = contents.program.giving(candidates), contents.interface
    interface = replace(interface, is_named=True)
    return OnnxModel(replace(contents, program=program, interface=interface, label_outputs=[]))


def _split(
    program: OnnxProgram,
    interface: OnnxInterface,
    run: Callable[[Sequence[str]], list[NDArray[Any]]],
    feed: Arrays,
) -> tuple[list[str], Selection] | None:
    """Return the candidates and the selection. `run` gives any of the values for `feed`."""
    originals = _steps(program)
    steps = list(originals)
    last = last_steps(steps)
    values = {**program.constants, **{name: as_computed(x) for name, x in feed.items()}}

    def fetch(some: Sequence[CutStep]) -> None:
        names = {name for step in some for name in (*originals[step].inputs, *step.writes)}
        missing = sorted(names.union(program.outputs) - values.keys() - {""})
        values.update(zip(missing, map(as_computed, run(missing)) if missing else (), strict=True))

    fetch(last)
    sizes = {name: x.size for name, x in values.items() if x.dtype.kind == "f"}
    if not any(step.op in SELECTS for step in last) and sizes.keys() >= set(program.outputs):
        return None
    if (found := cut(steps, program.outputs, sizes)) is None:
        return None
    fetch(found.steps)
    selection = _selection(found, originals, values, program, interface)
    inputs = {x.argument: values[x.name] for x in interface.inputs}
    candidates = [values[name] for name in found.candidates]
    wanted = [values[name] for name in program.outputs]
    selection = replace(selection, samples=interface.fixed_batch)
    check_results(selection(inputs, candidates), wanted, _CLOSE)
    return found.candidates, with_samples_tried(selection, inputs, candidates)


def _steps(program: OnnxProgram) -> dict[CutStep, OnnxStep]:
    varying, steps = set(program.inputs), {}
    for step in program.steps:
        if reads := tuple(sorted(step.reads() & varying)):
            writes = tuple(filter(None, step.outputs))
            steps[CutStep(step.op, reads, writes)] = step
            varying.update(writes)
    return steps


def _selection(
    found: ModelCut,
    originals: Mapping[CutStep, OnnxStep],
    values: Arrays,
    program: OnnxProgram,
    interface: OnnxInterface,
) -> Selection:
    refs = {name: candidate(number) for number, name in enumerate(found.candidates)}
    refs |= {x.name: Ref(x.argument) for x in interface.inputs}
    nodes: list[Node] = []

    def add(op: str, inputs: Any, options: Any, result: str, module: str, counted: bool) -> Ref:
        kind = values[result].dtype.name if result else None
        args = {"inputs": inputs, "options": options, "type": kind}
        nodes.append(Node(f"%{len(nodes)}", op, args, module, counted))
        refs[result] = Ref(nodes[-1].name)
        return refs[result]

    for step in found.steps:
        own = originals[step]
        inputs = [(refs.get(name) or values[name]) if name else None for name in own.inputs]
        options, counted = dict(own.attributes), step in found.computing and own.op not in MEASURES
        if own.op == "Softmax" and program.opset < 13:
            options.setdefault("axis", 1)
        if own.op not in ("Split", "TopK"):
            add(own.op, inputs, options, own.outputs[0], own.name, counted)
            continue
        options |= {"num_outputs": len(own.outputs)} if own.op == "Split" else {}
        results = add(own.op, inputs, options, "", own.name, counted)
        for place, name in enumerate(own.outputs):
            if name:
                add(ITEM, [results, place], {}, name, own.name, False)
    for name in (name for name in program.outputs if name not in refs):  # a constant
        add("Identity", [np.asarray(values[name])], {}, name, "", False)
    outputs = {name: refs[name] for name in program.outputs}
    return Selection(tuple(nodes), outputs if interface.is_named else refs[program.outputs[0]])
