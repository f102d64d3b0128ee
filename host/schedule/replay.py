"""A program played on a model of the core, to choose its order and to estimate its cycles.

The model does not follow single words or bursts. Words flow at a rate, which holds until a queue
fills or empties, or an instruction starts or ends. The memory port serves instruction fetch first,
then the units in the order of `timing.PRIORITY`. A queue lies between the port and each unit, and
lets the one run ahead of the other. The units also slow each other down where they share a
`Resource`. Nothing here depends on how many units there are, or on what each does.

A program repeats itself from block to block. What follows from one state of the core and one next
instruction is therefore worked out once.
"""

import enum
import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

from matloom.spec.core import isa
from matloom.spec.core.arch import Arch

from .timing import PRIORITY, Cost, Timing, timing_of, yields_to

#: Cycles from a unit's request to the first word of its burst, if the port is free.
_REQUEST_CYCLES = 4
#: Cycles in which the sequencer checks an instruction that has arrived.
_CHECK_CYCLES = 2
#: Cycles from the end of an instruction to the start of one that waited for it.
_ISSUE_CYCLES = 2
#: Less than this is the rounding error of a float, and counts as nothing.
_TINY = 1e-6
#: States are rounded to a tenth of a cycle, so that a float's errors do not tell equal ones apart.
_DIGITS = 1


class _Port(enum.Enum):
    """Whom the memory port serves."""

    #: The units, in order of priority.
    UNITS = enum.auto()
    #: The same, but a fetch is waiting, and goes before a transfer that has not had a word yet.
    BEFORE_FETCH = enum.auto()
    #: Only the sequencer.
    FETCHING = enum.auto()


class _Left(NamedTuple):
    """What is left of an instruction: cycles of each phase of its `Cost`, and of the port."""

    cost: Cost
    head: float
    work: float
    tail: float
    port: float


#: What is left of the instructions that are running, in the order of `PRIORITY`.
_State = tuple[_Left, ...]


class _Interval(NamedTuple):
    """The time from the start of one instruction to the start of the next."""

    cycles: float
    #: The units that finished an instruction in it, and when.
    finished: tuple[tuple[isa.Unit, float], ...]
    state: _State


class Moment:
    """A state of the core as an instruction starts, with what is known to follow from it."""

    def __init__(self, state: _State) -> None:
        self.state = state
        #: By the next instruction's cost and its `wait`.
        self.next: dict[tuple[Cost, int], tuple[_Interval, Moment]] = {}

    @cached_property
    def time_left(self) -> dict[isa.Unit, float]:
        """How long each unit will be busy, if no more instructions start."""
        return dict.fromkeys(PRIORITY, 0.0) | _run_out(self.state)


class Player:
    """The model of a core, which is given a program one instruction at a time."""

    def __init__(self, timing: Timing) -> None:
        self._timing, self._moment_of = timing, cache(Moment)
        #: The core as the latest instruction started, and when that was.
        self.moment, self.now = self._moment_of(()), 0.0

    def issue(self, cost: Cost, wait: int) -> tuple[tuple[isa.Unit, float], ...]:
        """Go on to an instruction's start.

        Return the units that finished meanwhile, each with its cycles since the start before.
        """
        known = self.moment.next
        if (cost, wait) not in known:
            interval = _play(self._timing, self.moment.state, cost, isa.Unit(wait))
            known[cost, wait] = interval, self._moment_of(interval.state)
        interval, self.moment = known[cost, wait]
        self.now += interval.cycles
        return interval.finished


def replay(arch: Arch, instructions: Sequence[isa.Instruction]) -> list[tuple[float, float]]:
    """Return the cycles at which each instruction begins and ends. The last is the `End`."""
    timing = timing_of(arch)
    player = Player(timing)
    begins, ends = [0.0] * len(instructions), [0.0] * len(instructions)
    #: For each unit, the position of its latest instruction.
    latest: dict[isa.Unit, int] = {}
    for index, instruction in enumerate(instructions):
        cost = timing.cost(instruction)
        wait = isa.ALL_UNITS if isinstance(instruction, isa.End) else instruction.wait
        before = player.now
        for unit, cycles in player.issue(cost, wait):
            ends[latest[unit]] = before + cycles
        begins[index] = ends[index] = player.now
        latest[cost.unit] = index
    return list(zip(begins, ends, strict=True))


def _run_out(state: _State) -> dict[isa.Unit, float]:
    """Return when each running instruction ends, if no other starts."""
    core = _Core(state)
    for left in state:
        core.finish(left.cost.unit)
    return core.finished


def _play(timing: Timing, state: _State, cost: Cost, wait: isa.Unit) -> _Interval:
    """Do as the sequencer does: fetch an instruction, wait until it may start, and start it."""
    memory, core = timing.machine.memory, _Core(state)
    core.run_for(_REQUEST_CYCLES + core.backlog(memory.queued_commands), _Port.BEFORE_FETCH)
    core.run_for(timing.fetch.port, _Port.FETCHING)
    core.run_for(memory.read_cycles + _CHECK_CYCLES)

    job = _Job(_Left(cost, cost.head, cost.work, cost.tail, cost.port))
    earliest = core.now
    if cost.unit is not isa.Unit.DMA and cost.port:
        # Its stream is fetched from now on, unless a store may still be writing that.
        if isa.Unit.DMA in wait and core.is_storing():
            core.finish(isa.Unit.DMA)
        core.run_for(_REQUEST_CYCLES + core.backlog(memory.queued_commands))
        earliest = core.now + memory.read_cycles
        core.add(job)
    for unit in timing.machine.units_for(wait) | cost.unit:
        core.finish(unit)
        if unit in core.finished:
            earliest = max(earliest, core.finished[unit] + _ISSUE_CYCLES)
    core.run_for(earliest - core.now)

    if job not in core.jobs:
        core.add(job)
    after = tuple(each.left() for each in core.jobs)
    return _Interval(core.now, tuple(core.finished.items()), after)


class _Job:
    """An instruction under way. The port and its unit each work through it at their own rate."""

    def __init__(self, left: _Left, started: bool = False) -> None:
        self.cost, self.head, self.work, self.tail, self.port = left
        cost = self.cost
        #: Until it has started, only its stream is fetched.
        self.unit, self.started = cost.unit, started
        #: The cycles of the port that one cycle of work uses up.
        self.pace = cost.port / cost.work if cost.port else 0.0
        #: The limits of `lead`. A load's port runs ahead by up to a queue, and a store's behind.
        self.least_lead = -cost.queue if cost.stores else 0.0
        self.most_lead = 0.0 if cost.stores else cost.queue
        #: How fast it goes at present: its share of the port, and cycles of its own in a cycle.
        self.share = self.speed = 0.0

    def left(self) -> _Left:
        amounts = self.head, self.work, self.tail, self.port
        return _Left(self.cost, *(round(amount, _DIGITS) for amount in amounts))

    @property
    def lead(self) -> float:
        """How far the port is ahead of the unit, in the port's cycles."""
        return self.work * self.pace - self.port

    @property
    def has_moved(self) -> bool:
        return self.cost.port - self.port > 10**-_DIGITS

    @property
    def in_tail(self) -> bool:
        return self.head + self.work + self.port < _TINY

    def set_rates(self, share: float, speed: float) -> None:
        """Go as fast as a share of the port, a speed of the unit and the queue all allow."""
        if self.head > _TINY:
            share = speed = 0
        if self.port < _TINY:
            share = 0
        if self.work < _TINY < self.port:
            speed = 0
        lead = self.lead
        if self.work > _TINY and lead > self.most_lead - _TINY:
            share = min(share, speed * self.pace)
        if self.port > _TINY and lead < self.least_lead + _TINY:
            speed = min(speed, share / self.pace)
        self.share, self.speed = share, speed

    def steady_cycles(self) -> float:
        """Return how long the present rates can hold."""
        if self.head > _TINY:
            return self.head
        if self.in_tail:
            return self.tail / self.speed if self.speed else math.inf
        limits = [math.inf]
        if self.share:
            limits.append(self.port / self.share)
        if self.speed:
            limits.append(self.work / self.speed)
        gain = self.share - self.speed * self.pace
        if self.port > _TINY and self.work > _TINY and abs(gain) > _TINY:
            bound = self.most_lead if gain > 0 else self.least_lead
            limits.append((bound - self.lead) / gain)
        return min(limits)

    def advance(self, cycles: float) -> None:
        if self.head > _TINY:
            self.head -= cycles
        elif self.in_tail:
            self.tail -= cycles * self.speed
        else:
            self.work -= cycles * self.speed
            self.port -= cycles * self.share


class _Core:
    """The units and what they share, from the start of an instruction on."""

    def __init__(self, state: _State) -> None:
        self.now = 0.0
        #: In the order of `PRIORITY`. A unit's next instruction may follow its present one.
        self.jobs = [_Job(left, started=True) for left in state]
        self.finished: dict[isa.Unit, float] = {}

    def add(self, job: _Job) -> None:
        self.jobs = sorted([*self.jobs, job], key=lambda each: PRIORITY.index(each.unit))

    def is_storing(self) -> bool:
        return any(job.cost.stores for job in self.jobs)

    def backlog(self, queued_commands: int) -> float:
        """Return how long a request waits, on average, for the bursts granted before it."""
        self._set_rates(_Port.BEFORE_FETCH)
        # Half a burst is left to move. If the port is never idle, the arbiter holds one more,
        # and so does the memory if it can.
        bursts = 0.5
        if sum(job.share for job in self.jobs) > 1 - _TINY:
            bursts += 1 + queued_commands
        return sum(min(job.port, job.share * bursts * job.cost.burst) for job in self.jobs)

    def run_for(self, cycles: float, port: _Port = _Port.UNITS) -> None:
        end = self.now + cycles
        while self.now < end - _TINY:
            self._set_rates(port)
            self._advance(end - self.now)

    def finish(self, unit: isa.Unit) -> None:
        """Run until a unit is idle."""
        while any(job.started and job.unit is unit for job in self.jobs):
            self._set_rates(_Port.UNITS)
            self._advance(math.inf)

    def _set_rates(self, port: _Port) -> None:
        """Share out the memory's port, and the resources."""
        running = [job for job in self.jobs if job.started]
        for job in running:
            job.speed = 0
        # Each job's speed depends on the others'. A second round settles them to a percent or two.
        for _ in range(2 if len(running) > 1 else 1):
            spare, streaming = 0.0 if port is _Port.FETCHING else 1.0, None
            for job in self.jobs:
                # A unit's streams share one queue, so the next is fetched only behind the present.
                is_behind = streaming is job.unit
                is_new = job.unit is isa.Unit.DMA and not job.has_moved
                held_back = is_behind or (is_new and port is _Port.BEFORE_FETCH)
                speed = _top_speed(job, running) if job.started else 0
                job.set_rates(0 if held_back else spare, speed)
                spare -= job.share
                streaming = job.unit if job.port > _TINY else None

    def _advance(self, most: float) -> None:
        cycles = min([most, *(job.steady_cycles() for job in self.jobs)])
        self.now += cycles
        for job in list(self.jobs):
            job.advance(cycles)
            if job.started and job.tail < _TINY and job.in_tail:
                self.jobs.remove(job)
                self.finished[job.unit] = self.now


def _top_speed(job: _Job, running: Sequence[_Job]) -> float:
    """Return how fast a job can go on what the others leave it of each resource."""
    speed = 1.0
    if len(running) == 1:
        return speed
    for resource, share in enumerate(job.cost.shares):
        if share:
            before, least = yields_to(resource, job.unit)
            taken = sum(o.speed * o.cost.shares[resource] for o in running if o.unit in before)
            speed = min(speed, max(1 - taken, least) / share)
    return speed
