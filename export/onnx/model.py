"""An ONNX file as the model that `export_model` and `compare` take."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import nn

from matloom.data.limits import listing, reading
from matloom.spec.model.bundle import Bundle
from matloom.support.errors import MatloomError

from ..capture.batches import Batch
from ..capture.foreign import Foreign
from .calibration import (
    as_steps,
    batches_for,
    check_shapes,
    check_translation,
    cut,
    takes_any_batch,
)
from .classifiers import take_labels
from .element_types import HALVES, as_computed
from .file import opset_of, read_proto
from .interface import Feed, OnnxInterface, OnnxState, read_inputs
from .program import OnnxProgram, read_program
from .qonnx import DOMAIN as QONNX
from .runtime import Runtime
from .states import paired_by_name, stated_pairs, with_shapes
from .translation import refuse_what_is_missing, translate

#: A bundle's metadata has the file's states under this key, so that `compare` can feed them back.
_STATES = "onnx_states"


@dataclass(frozen=True, slots=True)
class Contents:
    """What has been read from a file."""

    program: OnnxProgram
    interface: OnnxInterface
    runtime: Runtime
    rounds: bool
    #: A classifier's classes, and the outputs that only name the best of them.
    labels: list[str]
    label_outputs: list[str]


def read_onnx(path: Path) -> "OnnxModel":
    proto = read_proto(path)
    with reading(path, "ONNX"):
        is_named = len(proto.graph.output) > 1
        labels, label_outputs = take_labels(proto.graph)
        program = read_program(proto.graph, opset_of(proto))
        interface = OnnxInterface(read_inputs(proto.graph, program.inputs), is_named)
        program.check()
        program = program.giving(program.outputs)
    types = {each.data_type for each in proto.graph.initializer}
    types |= {x.element_type for x in interface.inputs}
    types |= {step.attributes.get("to") for step in program.steps if step.op == "Cast"}
    rounds = any(code in HALVES for code in types)
    rounds |= any(
        step.op == "QuantizeLinear" or step.op.startswith(QONNX) for step in program.steps
    )
    return OnnxModel(Contents(program, interface, Runtime(proto), rounds, labels, label_outputs))


class OnnxModel(Foreign):
    """Runs in ONNX Runtime. A forward hook on a step's name sees that step's first output."""

    framework = "ONNX Runtime"

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self.contents, self.rounds = contents, contents.rounds
        # A step may have any name, so these do not become attributes.
        self._modules.update({step.name: nn.Identity() for step in contents.program.steps})
        contents.interface.install(self, self._run)

    def translated(self) -> nn.Module:
        return translate(self.contents.program, self.contents.interface)

    @property
    def metadata(self) -> dict[str, str]:
        interface = self.contents.interface
        states = {state.input.name: (state.output, state.shape) for state in interface.states}
        return {_STATES: json.dumps([states, interface.results])} if states else {}

    def prepared(self, calibration: Any, outputs: Any, state: Any) -> tuple["OnnxModel", Any]:
        contents = self.contents
        if outputs is None and contents.label_outputs:
            warnings.warn(
                f"The output {listing(contents.label_outputs)} is left out. The bundle gives the "
                "scores and keeps the labels, and `matloom run --top 1` names the best.",
                stacklevel=3,
            )
        chosen, steering = self.chosen(outputs), contents.program.steering_inputs()
        refuse_what_is_missing(contents.program.giving(chosen), contents.interface)
        batches, settings = batches_for(contents.interface, calibration, steering)
        model = OnnxModel(replace(contents, interface=contents.interface.with_settings(settings)))
        if pairs := model._state_pairs(batches[0], state):
            results = [name for name in chosen if outputs or name not in pairs.values()]
            return model._streaming(pairs, results or chosen, batches)

        contents = replace(model.contents, program=contents.program.giving(chosen))
        model = OnnxModel(contents)
        size = contents.interface.fixed_batch
        if not all(x.dim() > 1 for x in batches[0].values()):
            size = None
        pieces = cut(batches, size) if size else batches
        # With too few samples to try the file as it is, only a freed batch can serve.
        if not size or len(next(iter(pieces[0].values()))) >= size:
            check_translation(model, pieces[0])
            if outputs is None:
                model._check_labels(pieces[0])
        if size and takes_any_batch(freed := model.with_free_batch(), batches[0], size):
            return freed, batches
        check_shapes(contents.interface, pieces)
        return model, pieces

    def _state_pairs(self, batch: Batch, stated: Any) -> dict[str, str]:
        """Return the output that feeds each state. The calibration must have all other inputs."""
        inputs, outputs = self.contents.interface.inputs, self.contents.program.outputs
        absent = [x for x in inputs if x.argument not in batch]
        pairs = paired_by_name(absent, outputs) | stated_pairs(stated or {}, inputs, outputs)
        if lacking := [x.argument for x in absent if x.name not in pairs]:
            raise MatloomError(
                f"The ONNX model takes {', '.join(x.argument for x in inputs)}, and the "
                f"calibration lacks {', '.join(lacking)}. Give an array for each, in order or by "
                "name. For a state that is to stay on the core, name the output that feeds it: "
                "state={INPUT: OUTPUT} (--state INPUT=OUTPUT)."
            )
        if len(pairs) == len(inputs):
            raise MatloomError("Every input of the ONNX model is a state. Leave it one for data.")
        return pairs

    def _streaming(
        self, pairs: Mapping[str, str], results: Sequence[str], batches: list[Batch]
    ) -> tuple["OnnxModel", list[Batch]]:
        """Return the model that keeps these states, and the calibration as its steps."""
        whole = self.contents.interface
        given = replace(whole, inputs=tuple(x for x in whole.inputs if x.name not in pairs))
        batches = [{x.argument: batch[x.argument] for x in given.inputs} for batch in batches]
        steps = as_steps(batches, given.fixed_batch or 1)
        check_shapes(given, steps)

        def trial(shapes: Mapping[str, tuple[int, ...]], outputs: Sequence[str]) -> list[Any]:
            zeros = {name: torch.zeros(shape) for name, shape in shapes.items()}
            feed = self.arrays(given.feed(steps[0]) | zeros)
            return [x.shape for x in self.contents.runtime.run(outputs, feed)]

        states = with_shapes(pairs, whole.inputs, steps[0], trial)
        model = self._with_states(states, results)
        refuse_what_is_missing(model.contents.program, whole)
        check_translation(self._with_states(states, results), steps[0])
        return model, steps

    def _with_states(self, states: Sequence[OnnxState], results: Sequence[str]) -> "OnnxModel":
        outputs = dict.fromkeys([*results, *(state.output for state in states)])
        program = self.contents.program.giving(outputs)
        interface = self.contents.interface.with_states(states, results)
        return OnnxModel(replace(self.contents, program=program, interface=interface))

    def _check_labels(self, batch: Batch) -> None:
        """Refuse to leave out an output that names another class than the best score does."""
        contents = self.contents
        if not contents.label_outputs:
            return
        wanted = [contents.label_outputs[0], contents.program.outputs[0]]
        given, scores = contents.runtime.run(wanted, self.arrays(contents.interface.feed(batch)))
        if scores.shape != (given.size, len(contents.labels)):
            return
        is_named = given.reshape(-1, 1).astype(str) == np.array(contents.labels)
        if np.any(is_named & (scores < scores.max(axis=1, keepdims=True))):
            raise MatloomError(
                f"The output {wanted[0]} is not always the class with the highest {wanted[1]}, "
                f"which is what `matloom run --top` names. For the scores alone, pass --outputs "
                f"{wanted[1]}."
            )

    def with_free_batch(self) -> "OnnxModel":
        """Return a model that takes any number of samples, though its file fixes that."""
        interface = self.contents.interface.with_free_batch()
        return OnnxModel(replace(self.contents, interface=interface))

    def takes_samples(self, shape: tuple[int, ...]) -> bool:
        first, *others = self.contents.interface.inputs
        return not others and first.accepts([*(first.shape or [1])[:1], *shape])

    def as_exported(self, bundle: Bundle) -> "OnnxModel":
        graph = bundle.graph
        interface = self.contents.interface.with_settings(graph.fixed)
        model = OnnxModel(replace(self.contents, interface=interface))
        if _STATES in bundle.metadata:
            try:
                pairs, results = json.loads(bundle.metadata[_STATES])
                inputs = {x.name: x for x in interface.inputs}
                states = [OnnxState(inputs[x], y, tuple(shape)) for x, (y, shape) in pairs.items()]
                return model._with_states(states, results)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise MatloomError(
                    "The ONNX model lacks the states that the bundle keeps. Pass the model that "
                    "the bundle was exported from."
                ) from error
        size = interface.fixed_batch
        is_freed = size and not any(spec.shape[:1] == (size,) for spec in graph.inputs)
        return model.with_free_batch() if is_freed else model

    def chosen(self, outputs: str | Iterable[str] | None) -> list[str]:
        names = list(self.contents.program.outputs)
        wanted = names if outputs is None else [outputs] if isinstance(outputs, str) else [*outputs]
        if not wanted or not set(wanted) <= set(names):
            raise MatloomError(f"outputs has {wanted}. Choose among {listing(names, 20)}.")
        return [name for name in names if name in wanted]

    def arrays(self, feed: Feed) -> dict[str, NDArray[Any]]:
        """Return the inputs in the file's own types."""
        interface = self.contents.interface
        others = *(x for x, _ in interface.settings), *(state.input for state in interface.states)
        return {
            x.name: np.array(
                np.asarray(feed[x.name]), onnx.helper.tensor_dtype_to_np_dtype(x.element_type)
            )
            for x in (*interface.inputs, *others)
        }

    def _run(self, given: Feed) -> dict[str, torch.Tensor]:
        program, interface = self.contents.program, self.contents.interface
        feed = self.arrays(given)
        if interface.freed_batch:
            arrays = self._in_batches(feed, interface.freed_batch)
        else:
            hooked = (step for step in program.steps if self._modules[step.name]._forward_hooks)
            watched = [step for step in hooked if step.outputs[0]]
            wanted = [*program.outputs, *(step.outputs[0] for step in watched)]
            arrays = self.contents.runtime.run(wanted, feed)
            for step, array in zip(watched, arrays[len(program.outputs) :], strict=True):
                self._modules[step.name](torch.tensor(as_computed(array)))
        pairs = zip(program.outputs, arrays, strict=False)
        return {name: torch.tensor(as_computed(array)) for name, array in pairs}

    def _in_batches(self, feed: Mapping[str, NDArray[Any]], size: int) -> list[NDArray[Any]]:
        """Run any number of samples through a file that takes `size`. The last batch is filled."""
        samples = {x.name: feed[x.name] for x in self.contents.interface.inputs}
        (count,) = {len(x) for x in samples.values()}
        results = []
        for start in range(0, count, size):
            places = range(start, start + size)
            batch = {name: x.take(places, axis=0, mode="wrap") for name, x in samples.items()}
            results.append(
                self.contents.runtime.run(self.contents.program.outputs, {**feed, **batch})
            )
        if any(x.shape[:1] != (size,) for x in results[0]):
            raise MatloomError("An output of the ONNX model does not have a row for each sample.")
        return [np.concatenate(parts)[:count] for parts in zip(*results, strict=True)]
