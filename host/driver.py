"""The one driver. It cannot tell an emulator from a simulator or a board."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from matloom.data.call_inputs import prepared, samples_in
from matloom.data.description import Description
from matloom.spec.core.arch import describe
from matloom.spec.link.port import Port
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.evaluate import apply
from matloom.spec.model.graph import FALLBACK, substitute
from matloom.spec.model.nesting import flatten, is_tensor
from matloom.spec.model.signature import Arrays, bind, example_inputs, example_shapes
from matloom.support.errors import CapacityError, MatloomError, RangeError, SaturationWarning

from .batch_runner import BATCH_BYTES, BatchRunner, CallPart, Model
from .batching import Samples
from .named_outputs import NamedOutputs
from .ranges.calls import Suspects
from .ranges.measuring import Referee, Wrong
from .schedule import Plan, lay_out
from .schedule.constants import Constants
from .schedule.segments import segments_on
from .stats import Stats, Totals
from .stream_state import StreamState
from .texts import Texts, texts_of, time_of_half_a_batch
from .transport.runner import Runner
from .workspace import Workspace

_Result = TypeVar("_Result")

#: Takes the wrong samples of a call, and its answer.
_Report = Callable[[Sequence[Wrong], Any], None]


class Device:
    """A core, from `matloom.connect`. Models that fit its memory together stay in it."""

    def __init__(self, port: Port) -> None:
        self.arch = port.arch
        self._runner = Runner(port)

    def load(self, bundle: Bundle, out_of_range: str = "error") -> "Net":
        """Lay a bundle out for this core, upload it, and return it as a callable.

        A call whose answer is measured to be wrong raises `RangeError`. With `out_of_range="warn"`
        it returns that answer, and gives a `SaturationWarning`.
        """
        if not isinstance(bundle, Bundle):
            raise MatloomError(
                f"Device.load takes a Bundle, not {type(bundle).__name__}. "
                "Get one from matloom.export_model or matloom.load."
            )
        return Net(self._runner, bundle, out_of_range)

    def close(self) -> None:
        """Release the core. Its nets can no longer be called."""
        self._runner.close()

    def __repr__(self) -> str:
        return f"<Device: {describe(self.arch)}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Net:
    """A model on a device. Call it as you would call the PyTorch module.

    If its bundle has a tokenizer or preprocessing, it also takes a list of texts, pictures or
    recordings.
    """

    def __init__(self, runner: Runner, bundle: Bundle, out_of_range: str) -> None:
        self.bundle, self.arch = bundle, runner.port.arch
        #: The figures of the last call.
        self.stats = Stats()
        #: Internal, for the commands: the programs of the last call's largest batch.
        self.plan: Plan | None = None
        self._runner = runner
        self._referee = Referee(bundle.graph, out_of_range)
        self._constants = lay_out(bundle.graph, self.arch)
        self._segments = segments_on(bundle.graph, self.arch)
        #: The length of the first texts that this net was given.
        self._first_length: int | None = None
        self._state: StreamState | None = None
        if self._constants.states:
            self._state = StreamState(runner, self._constants, self._referee)
        self._model = Model(bundle.graph, self._segments, self._referee.indicators, self._state)
        self._batches = BatchRunner(runner, self._model, self._constants, range(0))
        #: Internal, for `generate`: what one call leaves to the next, such as a chat's cache.
        self.kept: Any = None
        with runner.lock:
            self._move_to(runner.residents.place_for(self._constants))
            self._with_all_memory_if_needed(self._check_fit)
            runner.install(self._constants)

    def __repr__(self) -> str:
        inputs = ", ".join(spec.name for spec in self.bundle.graph.inputs)
        return f"<Net({inputs}) on {describe(self.arch)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (samples := samples_in(args, kwargs)) is not None:
            args = (prepared(samples, self._description),)
        return self._call(args, kwargs, self._referee.report)

    @cached_property
    def _description(self) -> Description:
        return Description.from_metadata(self.bundle.metadata)

    def measured(self, inputs: Arrays) -> tuple[Any, list[Wrong]]:
        """Internal, for `run`, which reports the wrong samples of many calls at once."""
        wrong: list[Wrong] = []
        return self._call([inputs], {}, lambda found, _: wrong.extend(found)), wrong

    def report(self, wrong: Sequence[Wrong], outputs: Any, place: Callable[[int], str]) -> None:
        """Internal: raise or warn as a call does, with the user's own names for the samples."""
        self._referee.report(wrong, outputs, place)

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any], report: _Report) -> Any:
        inputs = bind(self.bundle.graph, args, kwargs)
        given = flatten({**dict(enumerate(args)), **kwargs})
        as_tensors = any(map(is_tensor, given.values()))
        if self._state is None:
            if selection := self.bundle.selection:
                selection.check_shapes(inputs)
            outputs, suspects = self._run(inputs)
            wrong = suspects.wrong(self._referee, inputs, outputs)
            if selection:
                outputs = selection(inputs, outputs)
                self.stats = replace(self.stats, host_ops=self.stats.host_ops + selection.operators)
            return self._answer(outputs, wrong, as_tensors, report)

        runs = None
        try:
            with self._runner.lock:
                runs = self._state.runs
                outputs, suspects = self._run(inputs)
                wrong = self._state.history.step(inputs, outputs, suspects.first_cause)
            return self._answer(outputs, wrong, as_tensors, report)
        except (RangeError, SaturationWarning):
            raise  # The step counts, and the caller has its results.
        except BaseException:
            # The caller never got this step's answer, and cannot know that the step was taken.
            if runs not in (None, self._state.runs):
                self._state.lose()
            raise

    def unchecked(self, inputs: Arrays) -> list[NDArray[Any]]:
        """Internal, for `compare` and the benchmarks: the core's own outputs, right or wrong."""
        with self._runner.lock:
            outputs, suspects = self._run(inputs)
            if self._state:
                self._state.history.step(inputs, outputs, suspects.first_cause)
        return outputs

    def reset(self) -> None:
        """Put a streaming model's state back to what it was at export. Other models have none."""
        if self._state:
            with self._runner.lock:
                self._state.reset()

    def _run(self, inputs: Arrays) -> tuple[list[NDArray[Any]], Suspects]:
        return self._with_all_memory_if_needed(partial(self._run_in_place, inputs))

    def _with_all_memory_if_needed(self, work: Callable[[], _Result]) -> _Result:
        """If the memory after the weights is too small for some work, move them to its start."""
        with self._runner.lock:
            try:
                return work()
            except CapacityError:
                if self._constants.start == 0:
                    raise
            self._move_to(0)
            return work()

    def _move_to(self, start: int) -> None:
        if start != self._constants.start:
            self._use(lay_out(self.bundle.graph, self.arch, start))
        self._follow_room()

    def _use(self, constants: Constants) -> None:
        self._constants = constants
        if self._state:
            self._state.constants = constants

    def _follow_room(self) -> None:
        """Plan anew if the room to work in has changed, as it does when another model moves in."""
        room = self._runner.residents.room_from(self._constants.end)
        if room != self._batches.room:
            self._batches = BatchRunner(self._runner, self._model, self._constants, room)

    def _run_in_place(self, inputs: Arrays) -> tuple[list[NDArray[Any]], Suspects]:
        graph, suspects = self.bundle.graph, Suspects()
        samples = Samples(graph, inputs)
        with self._turn(totals := Totals(self._runner.port, graph), counted=samples.count > 0):
            if texts := self._worth_regrouping(inputs):
                return self._run_texts(texts, totals, suspects), suspects
            return self._run_samples(samples, totals, suspects), suspects

    def _answer(
        self, outputs: list[NDArray[Any]], wrong: list[Wrong], as_tensors: bool, report: _Report
    ) -> Any:
        if as_tensors:
            outputs = [sys.modules["torch"].from_numpy(np.array(output)) for output in outputs]
        answer = self._structured(outputs)
        answer = NamedOutputs(answer) if isinstance(answer, dict) else answer
        report(wrong, answer)
        return answer

    def _structured(self, outputs: Sequence[Any]) -> Any:
        in_order = iter(outputs)
        return substitute(self.bundle.outputs, lambda _: next(in_order))

    def _check_fit(self) -> None:
        """Refuse, before a long upload, a model whose smallest input the core cannot take."""
        segment = self._segments[0]
        if not segment.core or any(node.op == FALLBACK for node in segment.host):
            return
        if sum(map(math.prod, example_shapes(self.bundle.graph, 1, 1).values())) > BATCH_BYTES:
            return
        values = example_inputs(self.bundle.graph, 1, 1)
        for array in values.values():
            array.fill(1)  # A mask of zeros would leave nothing to average.
        try:
            with np.errstate(all="ignore"):
                for node in segment.host:
                    values[node.name], _ = apply(node, values)
            self._batches.program(0, values, 1)
        except CapacityError:
            raise
        except MatloomError:
            pass  # The model does not take this made-up input, so only a call can tell.

    @contextmanager
    def _turn(self, totals: Totals, counted: bool = True) -> Iterator[None]:
        """Have the core alone, with this model in its memory, and then report `totals`."""
        with self._runner.lock:
            self._runner.install(self._constants)
            self._follow_room()
            with totals.counting_traffic():
                yield
            self.stats = totals.stats(counted)

    def _worth_regrouping(self, inputs: Arrays) -> Texts | None:
        """Return None while all calls have had one length and there is no padding to cut."""
        texts = texts_of(self.bundle.graph, inputs)
        if texts is None:
            return None
        self._first_length = self._first_length or texts.length
        return texts if texts.can_be_cut or texts.length != self._first_length else None

    @cached_property
    def _half_time(self) -> float:
        return time_of_half_a_batch(self.bundle.graph, self.arch)

    def _run_texts(self, texts: Texts, totals: Totals, suspects: Suspects) -> list[NDArray[Any]]:
        rows, is_first_call, parts = self.arch.block_rows, self.plan is None, []
        groups = list(texts.groups(rows, is_first_call, lambda: self._half_time))
        for group in groups:
            samples = Samples(self.bundle.graph, group.inputs)
            places = np.pad(group.samples, (0, samples.count - len(group.samples)), "edge")
            parts.append(CallPart(samples, places, is_batch=True))
        outputs, self.plan = self._batches.run(parts, totals, suspects)
        return texts.join(list(zip((group.samples for group in groups), outputs, strict=True)))

    def _run_samples(
        self, samples: Samples, totals: Totals, suspects: Suspects
    ) -> list[NDArray[Any]]:
        whole = CallPart(samples, np.arange(samples.count))
        (outputs,), self.plan = self._batches.run([whole], totals, suspects)
        return outputs


class Session:
    """Many turns on the core that count as one call of a net, such as the tokens of a text.

    Other calls may use the core between two turns. After each, `net.stats` adds up all so far.
    """

    def __init__(self, net: Net) -> None:
        self._net, self.referee = net, net._referee
        self._totals = Totals(net._runner.port, net.bundle.graph)

    @contextmanager
    def turn(self, workspace: Workspace | None = None) -> Iterator[None]:
        """Have the core alone. `call` belongs inside, and so do the runs of `workspace`.

        That may be from an earlier session of this net. If a large call has moved the weights
        since, they go back to where its programs read them.
        """
        net = self._net
        with net._runner.lock:
            if workspace:
                workspace.totals = self._totals
                net._use(workspace.weights)
            with net._turn(self._totals):
                yield

    def call(self, inputs: Arrays) -> tuple[Any, str | None]:
        """Return the unmeasured outputs of the net's own graph, and the cause of any indicator."""
        net, suspects = self._net, Suspects()
        run = partial(net._run_samples, Samples(net.bundle.graph, inputs), self._totals, suspects)
        outputs = net._with_all_memory_if_needed(run)
        return net._structured(outputs), suspects.first_cause

    def with_all_memory_if_needed(self, work: Callable[[], _Result]) -> _Result:
        """Do some work that takes a new workspace. If that is too small, evict other models."""
        return self._net._with_all_memory_if_needed(work)

    def workspace(self) -> Workspace:
        """Return the memory beside the weights, for graphs that are made from the net's."""
        return Workspace(
            self._net._runner, self._net._constants, self._totals, self.referee.indicators
        )
