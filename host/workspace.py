"""Running graphs that keep state on the core, between one run and the next."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from matloom.spec.core.isa import Counter
from matloom.spec.model.evaluate import apply
from matloom.spec.model.fixed import Codes
from matloom.spec.model.graph import Graph, Node, Ref, substitute
from matloom.support.errors import CapacityError

from .program_cache import KEPT_PROGRAMS, ProgramCache
from .ranges.indicators import Indicators
from .schedule.constants import ALIGNMENT, Constants, aligned
from .schedule.program import Program, build
from .schedule.segments import Segment, split
from .stats import Totals
from .transport.runner import Runner

_Result = TypeVar("_Result")

#: To fill a state, the host sends one row of at most this many codes, and the core repeats it.
_FILL_ROW = 256
#: Further constants may take this share of the free memory.
_CONSTANTS_SHARE = 1 / 8


class Routine(NamedTuple):
    """A graph that is ready to run: the host's nodes, one program, and the host's nodes again."""

    graph: Graph
    segments: list[Segment]
    program: Program


class Workspace:
    """The memory beside a model's weights, in which graphs that share states take turns.

    Each run gives what `spec.evaluate` gives for the same graph and states. From the weights up,
    memory holds the states, any further constants, and the data of the routine that is running.
    So add all states before anything else.
    """

    def __init__(
        self, runner: Runner, weights: Constants, totals: Totals, indicators: Indicators
    ) -> None:
        #: A routine finds its constants here, by the names that the model's nodes have.
        self.weights = weights
        #: Where its runs are counted.
        self.totals = totals
        #: The cause of the first indicator in any run, until the owner of the states clears it.
        self.first_cause: str | None = None
        self._runner, self._indicators = runner, indicators
        self._states: list[Node] = []
        self._addresses: dict[str, int] = {}
        self._constants: list[Constants] = []
        #: None stands for a graph that does not fit.
        self._routines: dict[Hashable, Routine | None] = {}
        self._programs = ProgramCache(weights.arch, range(0), 1)
        #: The first byte that is not taken for good.
        self._top = weights.end

    @property
    def room(self) -> range:
        """The memory that is still free, up to the next model's weights."""
        return self._runner.residents.room_from(self._top)

    @property
    def is_intact(self) -> bool:
        """Tell whether the states are as the last run left them. If not, `reset` them.

        Any other call of the model writes over them, and a restart or a failure loses them.
        """
        return self._runner.residents.stay_of(self) is not None

    def add_states(self, states: Iterable[Node]) -> None:
        for state in states:
            self._states.append(state)
            self._addresses[state.name] = self._top
            self._top += state_bytes([state])

    def add_constants(self, nodes: Sequence[Node]) -> Constants | None:
        """Keep the constants of nodes that are not the model's, or return None if room is short."""
        try:
            constants = Constants(nodes, self.weights.arch, self._top)
        except CapacityError:
            return None
        if constants.size > _CONSTANTS_SHARE * len(self.room):
            return None
        was_intact = self.is_intact
        self._runner.residents.evict(self._held)
        self._constants.append(constants)
        self._top = constants.end
        if was_intact:
            self._send_constants()
        return constants

    def prepare(
        self, graph: Graph, inputs: Mapping[str, Any], open_keys: Mapping[str, int] = {}
    ) -> Routine:
        """Schedule a graph for inputs like these. Too little memory is an error."""
        room = range(self._top, self.weights.arch.memory_bytes)
        return self._prepare(graph, inputs, open_keys, self.weights, room)

    def routine(
        self,
        key: Hashable,
        graph: Callable[[], Graph],
        inputs: Mapping[str, Any],
        constants: Constants | None = None,
        must_fit: bool = True,
        open_keys: Mapping[str, int] = {},
    ) -> Routine | None:
        """As `prepare`, and recent routines are kept by a `key`, with their code on the core.

        Unless it `must_fit`, return None for a graph that would need more than the free `room`.
        `open_keys` is as in `Segment`, and must hold for the inputs of each run.
        """
        key = key, *open_keys.items()
        if self.room != self._programs.room:
            self._programs = ProgramCache(self.weights.arch, self.room, 1, moves_first=True)
            self._routines.clear()
        if key in self._routines and (self._routines[key] or not must_fit):
            routine = self._routines.pop(key)
        elif must_fit:
            routine = self.prepare(graph(), inputs, open_keys)
        else:
            try:
                weights = constants or self.weights
                routine = self._prepare(graph(), inputs, open_keys, weights, self.room)
            except CapacityError:
                routine = None
        if routine:
            routine = routine._replace(program=self._programs.keep(key, routine.program))
        self._routines[key] = routine
        if len(self._routines) > KEPT_PROGRAMS:
            del self._routines[next(iter(self._routines))]
        return routine

    def _prepare(
        self,
        graph: Graph,
        inputs: Mapping[str, Any],
        open_keys: Mapping[str, int],
        constants: Constants,
        room: range,
    ) -> Routine:
        segments = _segments_of(graph)
        values = _on_host(segments[0], inputs)
        program = build(
            segments[0]._replace(open_keys=open_keys), constants, values, room, self._addresses
        )
        return Routine(graph, segments, program)

    def read(self, state: str, row: int) -> Codes:
        """Return one row of a state that is a matrix."""
        width = next(node for node in self._states if node.name == state).args["shape"][1]
        start = self._addresses[state] + 2 * row * width
        before = start % ALIGNMENT
        data = self._runner.port.read(start - before, aligned(before + 2 * width))
        return np.frombuffer(data, "<i2", width, before)

    def surviving_restarts(self, work: Callable[[], _Result]) -> _Result:
        """Do some runs. If the core restarts, upload the weights and do them all again."""
        return self._runner.with_weights(self.weights, work)

    def run(self, routine: Routine, inputs: Mapping[str, Any], lossless: bool = False) -> Any:
        """Return a routine's outputs. A `lossless` one saturates on purpose, and uncounted."""
        first, *later = routine.segments
        clipped: dict[str, int] = {}
        values = _on_host(first, inputs, clipped)
        saturations = self._run_program(routine.program, values, lossless)
        self.totals.clipped += sum(clipped.values())
        for indicator in self._indicators.of_run(values, clipped, saturations, 1):
            self.first_cause = self.first_cause or indicator.cause
        for segment in later:
            values = _on_host(segment, values)
        return substitute(routine.graph.outputs, lambda ref: values[ref.name])

    def reset(self) -> None:
        """Give every state its initial codes."""
        self._runner.vacate(self._held)
        nodes, values, addresses = [], {}, {}
        # Neighbours with the same initial code are filled as one state, by one copy.
        for initial, group in groupby(self._states, lambda state: state.args["initial"]):
            members = list(group)
            start, codes = self._addresses[members[0].name], state_bytes(members) // 2
            rows, rest = divmod(codes, _FILL_ROW)
            for shape in filter(math.prod, [(rows, _FILL_ROW), (1, rest)]):
                name = f"@from {start}"
                addresses[name], values[f"{name}@row"] = start, np.full(shape[1], initial, np.int16)
                put = {"state": Ref(name), "x": Ref(f"{name}@row"), "rows": shape[0]}
                nodes.append(Node(name, "state", {"shape": shape, "initial": initial}))
                nodes.append(Node(f"{name}@filled", "put", put))
                start += 2 * math.prod(shape)
        segment = Segment([], nodes, [], list(values))
        room = range(self._top, self.weights.arch.memory_bytes)
        self._run_program(build(segment, self.weights, values, room, addresses), values)
        self._send_constants()

    @property
    def _held(self) -> range:
        return range(self.weights.end, self._top)

    def _send_constants(self) -> None:
        for constants in self._constants:
            self._runner.vacate(range(constants.start, constants.end))
            self._runner.port.write(constants.start, constants.image())
        self._runner.residents.admit(self, self._held)

    def _run_program(self, program: Program, values: dict[str, Any], lossless: bool = False) -> int:
        """Return how many results saturated."""
        counters = dict(self._runner.run(program, values))
        if lossless:
            counters[Counter.SATURATIONS] = 0
        self.totals.add(program, counters)
        return counters.get(Counter.SATURATIONS, 0)


def state_bytes(states: Iterable[Node]) -> int:
    return sum(aligned(2 * math.prod(state.args["shape"])) for state in states)


def _segments_of(graph: Graph) -> list[Segment]:
    """These name no masks, so a routine skips no keys, and serves any mask of its shape."""
    segments = split(graph)
    assert not any(segment.core for segment in segments[1:]), "a routine is one run of the core"
    return segments


def _on_host(
    segment: Segment, given: Mapping[str, Any], clipped: dict[str, int] | None = None
) -> dict[str, Any]:
    """Return the given values, and those of a segment's host nodes. Count what each clipped."""
    values, clipped = dict(given), {} if clipped is None else clipped
    for node in segment.host:
        values[node.name], clipped[node.name] = apply(node, values)
    return values
