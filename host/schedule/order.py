"""Interleaving the units' instructions, and setting the `wait` bits that make it safe.

The core issues in order and has no queues, so a program runs best when its instructions stand in
the order in which they can start. This is a list scheduler: of the steps whose dependences have
issued, it takes the one that would start first on the model in `replay`, which also gives the
estimate. So one block's vector work comes to lie beside another block's products. The `wait` bits
come from the dependences alone: an error of the model costs only time.
"""

from bisect import insort
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from matloom.spec.core import isa

from .dependences import Dependences
from .emit import Step
from .opening import can_wait_for_weights
from .replay import Moment, Player
from .timing import Cost, Resource, Timing

#: Of each kind of step, so many of the earliest that are ready are considered.
_CHOICES = 4
#: On the RTL, a queue of weights that fills in fewer cycles than this is best filled early.
_LONG_PREFETCH = 512
#: The units that each value of `wait` names.
_UNITS = [tuple(isa.Unit(wait)) for wait in range(isa.ALL_UNITS + 1)]

#: A step that may come next, its deadline, its cost, and the `wait` that it would need.
_Candidate = tuple[int, int, Cost, int]


def _kind(instruction: isa.Instruction) -> int:
    """Loads and stores share a unit, but neither should keep the other from being considered."""
    return 0 if isinstance(instruction, isa.Store) else instruction.unit


def _deadlines(costs: Sequence[Cost], needs: Sequence[set[int]]) -> list[int]:
    """Return, for each step, the first of the array's that cannot start without it."""
    deadlines = [len(costs)] * len(costs)
    for index in reversed(range(len(costs))):
        if costs[index].unit is isa.Unit.ARRAY:
            deadlines[index] = index
        for earlier in needs[index]:
            if deadlines[index] < deadlines[earlier]:
                deadlines[earlier] = deadlines[index]
    return deadlines


class _ReadySteps:
    """The steps that may come next, since all that they depend on has issued."""

    def __init__(self, steps: Sequence[Step], dependences: Dependences) -> None:
        self._kinds = [_kind(step.instruction) for step in steps]
        after = list(dependences.needs)
        self._runs = {run.start: run for run in dependences.runs}
        for run in dependences.runs:
            # A run starts only when nothing can keep it from ending.
            after[run.start] = set().union(*after[run.start : run.stop]).difference(run)
            for index in run[1:]:
                after[index] = {index - 1}
        self._followers: list[list[int]] = [[] for _ in steps]
        self._missing = [len(each) for each in after]
        self._ready: dict[int, list[int]] = {kind: [] for kind in self._kinds}
        for index, earlier in enumerate(after):
            for each in earlier:
                self._followers[each].append(index)
            if not earlier:
                self._ready[self._kinds[index]].append(index)
        self._rest_of_run: list[int] = []

    def choices(self) -> list[int]:
        found = []
        for kind, ready in self._ready.items():
            in_run = self._rest_of_run and kind == isa.Unit.VECTOR
            found += self._rest_of_run[:1] if in_run else ready[:_CHOICES]
        return found

    def issue(self, index: int) -> None:
        self._ready[self._kinds[index]].remove(index)
        if self._kinds[index] == isa.Unit.VECTOR:
            self._rest_of_run = list(self._runs.get(index) or self._rest_of_run)[1:]
        for follower in self._followers[index]:
            self._missing[follower] -= 1
            if not self._missing[follower]:
                insort(self._ready[self._kinds[follower]], follower)


class _Choice(NamedTuple):
    """A step that may come next. Choices sort by when they would start, and then by urgency."""

    start: float
    deadline: int
    step: int
    cost: Cost

    def gives_way_to(self, other: "_Choice") -> bool:
        """Tell whether it would hold up a more urgent step for longer than its unit would idle."""
        is_rival = other.cost.unit is self.cost.unit and other.deadline < self.deadline
        return is_rival and other.start - self.start < self.start + self.cost.cycles - other.start

    def starves(self, other: "_Choice") -> bool:
        """Tell a vector step that would keep a more urgent load from the write port."""
        is_load = other.cost.unit is isa.Unit.DMA and not other.cost.stores
        is_greedy = self.cost.shares[Resource.WRITE_PORT] > 1 / 2
        is_vector = self.cost.unit is isa.Unit.VECTOR
        return is_vector and is_greedy and is_load and other.deadline < self.deadline


def _best(choices: Sequence[_Choice]) -> int:
    if all(each.cost.unit is not isa.Unit.ARRAY for each in choices):
        # The array has nothing to go on with, so what it waits for must not be slowed.
        choices = [each for each in choices if not any(map(each.starves, choices))]
    return next(c.step for c in sorted(choices) if not any(map(c.gives_way_to, choices)))


def _choose(timing: Timing, moment: Moment, candidates: Sequence[_Candidate]) -> int:
    """Return the step that should come next."""
    time_left, fetch, choices = moment.time_left, timing.fetch.cycles, []
    for step, deadline, cost, awaited in candidates:
        unit = cost.unit
        delay = max(time_left[each] for each in (unit, *_UNITS[awaited]))
        # Another unit goes first only if that leaves the time to fetch the array's instruction.
        start = max(delay, fetch) + (0 if unit is isa.Unit.ARRAY else fetch)
        if unit is isa.Unit.ARRAY and time_left[unit] < delay and isa.Unit.DMA in _UNITS[awaited]:
            # Its weights would be fetched ahead of that load, unless another transfer came between.
            is_long = cost.queue >= _LONG_PREFETCH and can_wait_for_weights(cost)
            start += 2 * fetch if is_long else 0
        choices.append(_Choice(start, deadline, step, cost))
    return _best(choices)


def interleave(
    timing: Timing, steps: Sequence[Step], dependences: Dependences
) -> tuple[list[Step], int]:
    """Return the steps in the order in which to issue them, and their estimated cycles."""
    needs, player = dependences.needs, Player(timing)
    costs = [timing.cost(step.instruction) for step in steps]
    units = [int(cost.unit) for cost in costs]
    ready, deadlines = _ReadySteps(steps, dependences), _deadlines(costs, needs)
    choose = cache(partial(_choose, timing))
    #: The last step that each unit was given, unless a `wait` has seen it finish.
    running: dict[int, int] = {}

    def awaited(index: int) -> int:
        wait = 0
        for unit, step in running.items():
            if step in needs[index]:
                wait |= unit
        return wait & ~units[index]

    program: list[Step] = []
    while choices := ready.choices():
        index = first = choices[0]
        if len(choices) > 1:
            # Counted from one of them, the same candidates come again in every block.
            candidates = [(n - first, deadlines[n] - first, costs[n], awaited(n)) for n in choices]
            index = first + choose(player.moment, tuple(candidates))
        step, wait = steps[index], awaited(index)
        for unit in _UNITS[wait]:
            del running[unit]
        running[units[index]] = index
        ready.issue(index)
        player.issue(costs[index], wait)
        if wait:
            step = Step(replace(step.instruction, wait=isa.Unit(wait)), step.operation, step.buffer)
        program.append(step)
    assert len(program) == len(steps), "dependences point only backwards"
    player.issue(timing.cost(isa.End()), isa.ALL_UNITS)
    return program, round(player.now)
