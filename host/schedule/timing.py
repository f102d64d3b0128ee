"""The timing model's one table: what each instruction uses, and for how many cycles.

It is arithmetic on the machine's rates and latencies. Stages and blocks are chosen by adding its
entries up, and `replay` plays the same entries to order a program and to estimate it.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

from matloom.spec.core import isa, stream
from matloom.spec.core.arch import Arch
from matloom.spec.core.footprint import footprint
from matloom.spec.core.forms import once_for_each_form
from matloom.spec.core.isa import Unit
from matloom.spec.core.machine import UPDATE_CYCLES, machine_of
from matloom.spec.core.stream import ceil_div
from matloom.spec.model import packed

from .row_time import Rows, row_port_cycles

#: Cycles that the sequencer spends on an instruction besides reading it: to ask, check and issue.
_DECODE_CYCLES = 6
#: A `Table` writes one pair of codes a cycle, however wide the memory, and then takes a few to end.
_TABLE_BYTES_A_CYCLE, _TABLE_OVERHEAD_CYCLES = 4, 8
#: A `Window` only copies its fields.
_WINDOW_CYCLES = 2
#: The share of a transfer's rows that follow a burst of weights, and not their own last row.
_INTERRUPTED_ROWS = 0.5
#: Sizes whose cost is remembered. A large model tries a few thousand.
_REMEMBERED = 1 << 14


class Resource(enum.IntEnum):
    """What the units share, besides the memory port."""

    LANES = 0
    #: The scratchpad's two ports.
    READ_PORT = 1
    WRITE_PORT = 2


#: The order in which the memory port serves the units.
PRIORITY = (Unit.VECTOR, Unit.ARRAY, Unit.DMA)
#: The same for each resource. Units that are named together take turns.
_SERVED = {
    Resource.LANES: (Unit.ARRAY | Unit.VECTOR,),
    Resource.READ_PORT: (Unit.DMA, Unit.VECTOR, Unit.ARRAY),
    Resource.WRITE_PORT: (Unit.ARRAY, Unit.VECTOR, Unit.DMA),
}


@cache
def yields_to(resource: int, unit: Unit) -> tuple[frozenset[Unit], float]:
    """Return the units that can keep one from a resource, and the share that it gets even so."""
    before = isa.NO_UNITS
    for peers in _SERVED[Resource(resource)]:
        before |= peers
        if unit in peers:
            return frozenset(before & ~unit), 1 / len(peers) if len(peers) > 1 else 0
    raise AssertionError(f"{unit} does not use {resource}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Cost:
    """What one instruction uses. It has three phases, and only its work needs the memory."""

    unit: Unit
    #: Cycles before the port can move its first word.
    head: float = 0
    #: Cycles in which its unit takes words from its queue, or gives them, at an even pace.
    work: float = 0
    #: Cycles after the last word.
    tail: float = 0
    #: The port's cycles for all its words, for one burst, and for as many as its queue holds.
    port: float = 0
    burst: float = 0
    queue: float = 0
    #: Of a transfer: what the port takes besides, when weights stream in between its rows.
    interrupted: float = 0
    stores: bool = False
    #: The cycles for which it uses each `Resource`.
    uses: tuple[float, float, float] = (0, 0, 0)

    @cached_property
    def own(self) -> float:
        """Its cycles if memory never kept it waiting."""
        return self.head + self.work + self.tail

    @cached_property
    def cycles(self) -> float:
        """Its cycles with the core to itself."""
        return self.head + max(self.work, self.port) + self.tail

    @property
    def shared_port(self) -> float:
        return self.port + self.interrupted

    @cached_property
    def shares(self) -> tuple[float, ...]:
        """The share of each `Resource` that it takes at full speed."""
        return tuple(cycles and min(1, cycles / self.own) for cycles in self.uses)


class Timing:
    """The cost of each kind of instruction on one core. Get it from `timing_of`."""

    def __init__(self, arch: Arch) -> None:
        self.arch, self.machine = arch, machine_of(arch)
        self._memory, self._compute = self.machine.memory, self.machine.compute
        self._vector_unit = self.machine.units_for(Unit.VECTOR)
        self._group_record_bytes = stream.group_record_bytes(arch)
        record_words = self._group_record_bytes // arch.word_bytes
        #: Cycles to load one group's records.
        self._record_cycles = record_words + self._compute.record_gap_cycles

        fetch_latency = self._memory.read_cycles + _DECODE_CYCLES
        self.fetch = Cost(unit=Unit.DMA, port=self._port(isa.INSTRUCTION_BYTES), tail=fetch_latency)
        writing = stream.TABLE_BYTES / min(arch.word_bytes, _TABLE_BYTES_A_CYCLE)
        self.table = self._streaming(
            Unit.ARRAY, writing, _TABLE_OVERHEAD_CYCLES, stream.TABLE_BYTES, (0, 0, 0)
        )
        self._window, self._end = Cost(unit=Unit.ARRAY, tail=_WINDOW_CYCLES), Cost(unit=Unit.ARRAY)
        self.transfer = lru_cache(_REMEMBERED)(self._transfer)
        self.vector = lru_cache(_REMEMBERED)(self._vector)
        self.matmul = lru_cache(_REMEMBERED)(self._matmul)
        self.invert = lru_cache(_REMEMBERED)(self._invert)
        self.cost = once_for_each_form(self._cost)

    def _cost(self, i: isa.Instruction) -> Cost:
        if isinstance(i, isa.Transfer):
            store, pitch = isinstance(i, isa.Store), 0 if i.gather else i.pitch
            narrow = isinstance(i, isa.Load) and i.narrow
            spread = isinstance(i, isa.Load) and i.col_stride != 1
            transposer = self.machine.dma.transposer
            scattered = spread and transposer is not None and not transposer.takes(i)
            return self.transfer(i.rows, i.cols, store, narrow, spread, i.gather, pitch, scattered)
        if isinstance(i, isa.Matmul):
            return self.matmul(i.rows, i.cols, i.depth, i.source, i.uniform, i.hold)
        if isinstance(i, isa.Vector):
            reads, writes = footprint(i)
            operands, peak = len(reads) if i.b_stride else 1, i.mode == isa.Mode.PEAK
            return self.vector(i.rows, i.cols, operands, i.uniform, peak, bool(writes))
        if isinstance(i, isa.Invert):
            return self.invert(i.rows, i.root)
        if isinstance(i, isa.Window):
            return self._window
        return self.table if isinstance(i, isa.Table) else self._end

    def side_by_side(self, costs: Iterable[Cost]) -> float:
        """Return the cycles of some computations, if none has to wait for another's result."""
        busy, lanes, reads = dict.fromkeys(Unit, 0.0), 0.0, 0.0
        for cost in costs:
            busy[cost.unit] += max(cost.cycles, self.fetch.cycles)
            lanes += cost.uses[Resource.LANES]
            reads += cost.uses[Resource.READ_PORT]
        return max(*busy.values(), lanes, reads)

    def _port(self, size_bytes: float) -> float:
        """Return the cycles for which so many consecutive bytes keep the memory port."""
        words = size_bytes / self._memory.word_bytes
        bursts = 1 + words // self._memory.burst_words if words else 0
        return words * self._memory.word_cycles + bursts * self._memory.burst_gap

    def _streaming(
        self, unit: Unit, work: float, tail: float, size: int, uses: tuple[float, float, float]
    ) -> Cost:
        memory, queue, port = self._memory, self.machine.stream_queue(unit), self._port(size)
        burst_words = memory.burst_through(queue)
        return Cost(
            unit=unit,
            work=work,
            tail=tail,
            port=port,
            burst=min(port, burst_words * memory.word_cycles),
            queue=queue.words * memory.word_cycles,
            uses=uses,
        )

    def _transfer(
        self,
        rows: int,
        cols: int,
        store: bool,
        narrow: bool = False,
        spread: bool = False,
        gather: bool = False,
        pitch: int | None = None,
        scattered: bool = False,
    ) -> Cost:
        """A row's codes are `spread` if they lie apart in the scratchpad, as a column's do.

        They are also `scattered` if the next row's do not lie beside them, which no transposer
        helps with. With no `pitch`, the rows follow each other in memory.
        """
        machine, memory, dma = self.machine, self._memory, self.machine.dma
        row_bytes = cols if narrow else 2 * cols
        # A row may start at any code of a word, so on average it reaches into one more.
        row_words = max(1, 1 + (row_bytes - 2) / memory.word_bytes)
        in_memory = Rows(store, gather, row_bytes if pitch is None else pitch)
        row_port = row_port_cycles(machine, in_memory, row_words)
        word_port = row_port / row_words
        burst_words = memory.burst_through(dma.queue)

        # The list's first entry must come from memory.
        head: float = memory.read_cycles + dma.gather_cycles if gather else 0
        steps = 1 + (cols - 1) / memory.word_codes
        if spread and not scattered and dma.transposer and cols <= dma.transposer.most_cols:
            steps = max(steps, cols / min(rows, dma.transposer.rows))
        elif spread:
            steps = cols
        if store:
            # A burst is written only once all its words are at hand.
            head += _first_burst_words(row_words, burst_words) * word_port
            landing = memory.write_cycles
            # One read of the scratchpad gives a code from each bank.
            uses = (0.0, rows * ceil_div(cols, machine.scratchpad.banks), 0.0)
        else:
            landing = memory.read_cycles - dma.hidden_read_cycles
            uses = (0, 0, rows * steps)
        if store and memory.word_codes > 1:
            # To pack codes, the DMA must know where their row starts in a word. It works that out
            # only for two rows at a time, and each must pass through its whole pipeline.
            steps = max(steps, (steps + machine.scratchpad.read_cycles + dma.packing_cycles) / 2)
        return Cost(
            unit=Unit.DMA,
            head=head,
            work=rows * steps,
            tail=dma.overhead_cycles + landing,
            port=rows * row_port,
            burst=min(row_words, burst_words) * word_port,
            queue=dma.queue.words * word_port,
            interrupted=rows * self._row_switch(store),
            stores=store,
            uses=uses,
        )

    def _row_switch(self, store: bool) -> float:
        """Return what a row costs the DDR3 besides, when the weights' stream comes in between."""
        controller = self._memory.controller
        if controller is None:
            return 0
        ticks = controller.bank_change_cycles + controller.precharge_cycles
        ticks += controller.activate_cycles
        if store:
            ticks += controller.turnaround_cycles + controller.recovery_cycles
        return _INTERRUPTED_ROWS * ticks * controller.period

    def _invert(self, rows: int, root: bool) -> Cost:
        compute = self._compute
        division = compute.inverse_root_cycles if root else compute.inverse_cycles
        row = max(compute.invert_fetch_cycles / compute.totals_ahead, division / compute.inverters)
        return Cost(unit=self._vector_unit, tail=rows * row + compute.invert_overhead_cycles)

    def _vector(
        self,
        rows: int,
        cols: int,
        reads: int,
        uniform: bool,
        peak: bool = False,
        writes: bool = True,
    ) -> Cost:
        """`reads` is the number of operands that differ from row to row."""
        compute, groups = self._compute, ceil_div(cols, self.arch.cols)
        # A peak is found over a whole group at once, and needs no lanes and no records.
        beats, records = (0, 0) if peak else (compute.beats, self._record_cycles)
        reading, writing = groups * rows * reads, groups * rows if writes and not peak else 0
        if self.machine.scratchpad.reads_on_write_port:
            reading, writing = 0, reading + writing
        uses = groups * rows * beats, reading, writing

        # A row's statistics must have been updated before the next group comes to that row.
        group = max(max(uses) / groups, UPDATE_CYCLES)
        tail = group + compute.vector_overhead_cycles
        if uniform or peak:
            size = 0 if peak else self._group_record_bytes
            tail += (groups - 1) * group
            return self._streaming(self._vector_unit, records, tail, size, uses)
        # Each group's records load under the group before it.
        work = records + (groups - 1) * max(group, records)
        size = groups * self._group_record_bytes
        return self._streaming(self._vector_unit, work, tail, size, uses)

    def _matmul(
        self,
        rows: int,
        cols: int,
        depth: int,
        source: isa.Source,
        uniform: bool,
        hold: bool = False,
    ) -> Cost:
        streamed = source != isa.Source.SCRATCHPAD
        arch, compute = self.arch, self._compute
        groups, tiles = ceil_div(cols, arch.cols), ceil_div(depth, arch.rows)
        tile_words = stream.tile_bytes(arch, source) // arch.word_bytes
        loading: float = (tile_words if streamed else arch.cols) + compute.tile_gap_cycles
        if factor_words := stream.factor_bytes(arch, source) // arch.word_bytes:
            # Each tile has its share of the time that its span's factors take.
            loading += (factor_words + compute.factor_gap_cycles) * arch.rows / packed.SPAN
        passing = rows + compute.array.priming_cycles
        if streamed:
            tile = max(passing, loading)
        else:
            # A stationary operand from the scratchpad takes the read port from the moving one.
            tile = max(passing + arch.cols, loading + compute.tile_gap_cycles)
        records = 0 if uniform else self._record_cycles
        drain = rows * compute.beats
        # With one bank of records, the next group's cannot load until this group has drained.
        finishing = drain + (records if compute.record_banks == 1 else 0)
        # A group takes as long as the slowest of the array, the stream and the output lanes.
        group = max(tiles * tile, tiles * loading + records, finishing)
        last_tile = rows if hold else drain
        tail: float = last_tile + arch.rows + arch.cols + compute.matmul_overhead_cycles
        own = loading + (groups - 1) * group + (tiles - 1) * tile + tail
        if uniform and not streamed:
            # Its whole stream is one group's records, which it takes first.
            tail = own - self._record_cycles

        size = groups * stream.tiles_bytes(arch, depth, source)
        size += 0 if hold else (1 if uniform else groups) * self._group_record_bytes
        results = 0 if hold else groups * rows
        reading = groups * tiles * (rows if streamed else rows + arch.cols)
        uses = results * compute.beats, reading, results
        return self._streaming(Unit.ARRAY, own - tail, tail, size, uses)


def _first_burst_words(row_words: float, longest: int) -> float:
    """Return the mean over all addresses. A burst ends at the next multiple of the longest."""
    words = min(row_words, longest)
    return words - words * (words - 1) / (2 * longest)


@lru_cache(maxsize=64)
def timing_of(arch: Arch) -> Timing:
    return Timing(arch)
