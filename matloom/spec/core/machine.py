"""The machine that an `Arch` stands for: its widths, queue depths, latencies and rates.

`Arch` holds what a user chooses, and `machine_of` derives all the rest, once. The hardware is built
from these numbers, and the scheduler and the simulators read the same ones. Times are in cycles.

Several parts have `timing_registers`, which is 1 or 0: the depth of each register that is there
only to reach a fast clock. A core for the smallest FPGAs has none, because on those a register with
no logic before it costs a whole cell.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from . import ddr3, isa, sdram
from .arch import Arch
from .memories import MEMORIES, MemoryKind

#: Most words in one burst.
MAX_BURST = 128
#: No burst crosses a multiple of this many bytes: an SDRAM row, and a quarter of an AXI page.
BURST_BOUNDARY = 1024
#: A multiplier registers its operands and its product, as DSP blocks do.
MULTIPLIER_CYCLES = 2
#: Fewest cycles between two updates of one row of a RAM: address, data, two registers, new value.
UPDATE_CYCLES = 5
#: Fewest cycles from the read of the row that swaps a tile in to the next tile's first word.
RELOAD_CYCLES = 3
#: From a word of 4-bit codes to its weights. They pass while a tile is held back in any case.
DECODE_CYCLES = 3
#: Lanes that lie close enough together to be driven by one register.
CLUSTER_LANES = 4
#: A core is *large* if it has more cells than this, or a wider word. The ECP5-85F is full at both.
_LARGE_CELLS, _LARGE_WORD_BYTES = 256, 8
#: More rows than can be on their way from the scratchpad, through the result queue, to the lanes.
_ROWS_IN_FLIGHT = 32
#: A block RAM at its widest has this many words, so a queue of fewer is no smaller.
_SHALLOWEST_RAM = 512
#: Few enough words for LUT RAM.
_SHORT_QUEUE_WORDS = 32
#: Measured on the RTL: what the queues that join two memory ports add to a read and to a write.
_SPLITTER_READ_CYCLES, _SPLITTER_WRITE_CYCLES = 9, 4


@dataclass(frozen=True, kw_only=True)
class MemorySpec(MemoryKind):
    """The memory that holds programs, weights and tensors: a kind, at one size and clock."""

    size_bytes: int
    #: The width of the memory port, which moves a word a cycle.
    word_bytes: int
    #: The AXI ports that share the traffic. Each is so many times narrower than a word.
    ports: int
    #: The chip's delays, if the core's own controller opens its rows and refreshes it.
    dram: sdram.Delays | None
    #: LiteDRAM's controller, if that drives it.
    controller: ddr3.Controller | None

    @property
    def word_codes(self) -> int:
        return self.word_bytes // 2

    @property
    def word_bits(self) -> int:
        return 8 * self.word_bytes

    @property
    def words(self) -> int:
        return self.size_bytes // self.word_bytes

    @property
    def burst_words(self) -> int:
        """The longest burst."""
        return min(MAX_BURST, BURST_BOUNDARY // self.word_bytes)

    def burst_through(self, queue: "QueueSpec") -> int:
        """Return the longest burst that suits both this memory and a queue."""
        return min(self.burst_words, queue.burst_words)

    @property
    def address_bits(self) -> int:
        """The width of a word's address."""
        return (self.words - 1).bit_length()

    @property
    def byte_address_bits(self) -> int:
        return (self.size_bytes - 1).bit_length()

    @cached_property
    def word_cycles(self) -> float:
        """The cycles that a word of a long burst takes on average, with its share of refresh."""
        if self.controller:
            beat = self.controller.beat_cycles * self.controller.period
            return beat * self.word_bytes / ddr3.BEAT_BYTES / self.controller.efficiency
        if self.dram is None:
            return 1
        # A refresh closes the burst's row, and opens it again.
        pause = self.dram.precharge + self.dram.refresh + self.dram.activate
        return 1 + pause / (self.dram.refresh_interval - pause)


@dataclass(frozen=True)
class LinkSpec:
    """How a host reaches the core and its memory."""

    name: str
    #: The rate in each direction. It is None where the host uses the memory directly.
    bytes_per_second: float | None
    #: What a short request and its reply are taken to need.
    round_trip_seconds: float = 0
    #: Most bytes of memory in one frame.
    payload_bytes: int = 512
    #: Most bytes of requests that may await a reply, where the core cannot keep up with the line.
    window_bytes: int | None = None
    #: It is Ethernet. The core then has one holder at a time, and its link moves memory in bursts,
    #: during a program too.
    networked: bool = False

    def seconds(self, size_bytes: float) -> float | None:
        """Return the time that data takes on the link, or None if it crosses no link."""
        return None if self.bytes_per_second is None else size_bytes / self.bytes_per_second

    def call_seconds(self, core_seconds: float, size_bytes: float, runs: float = 1) -> float:
        """Return the time from a call to its result, without the host's own work.

        Each run waits for three replies in turn: to its inputs, its start and its outputs.
        """
        return core_seconds + (self.seconds(size_bytes) or 0) + 3 * runs * self.round_trip_seconds

    def overlapped_seconds(
        self, core_seconds: float, sent_bytes: float, fetched_bytes: float, runs: int
    ) -> float:
        """Return the same where only the first inputs and the last outputs cross between runs."""
        size_bytes = sent_bytes + fetched_bytes
        link_seconds = self.call_seconds(0, size_bytes, runs) + runs * self.round_trip_seconds
        between_runs = link_seconds / runs + (runs - 1) * self.round_trip_seconds
        # The first run hides only behind inputs, and the last only behind outputs.
        beside = (self.seconds(each) or 0 for each in (sent_bytes, fetched_bytes))
        idle = sum(max(core_seconds - seconds, 0) for seconds in beside) / runs
        return max(link_seconds + idle, core_seconds + between_runs)


#: The fastest rate of the FT231X, the ULX3S's USB bridge.
BAUD = 3_000_000
#: Frames over a UART, where a byte takes ten bits with its start and stop bits.
SERIAL = LinkSpec("serial", BAUD / 10)
#: Registers and memory in the host's own address space.
MAPPED = LinkSpec("mapped", None)
#: The queue in which a board keeps the datagrams that it has received.
NETWORK_QUEUE_BYTES = 32 * 1024
#: Frames in UDP datagrams. A core's endpoint is slower than this line: see `ethernet_at`.
ETHERNET = LinkSpec(
    "ethernet",
    bytes_per_second=1e9 / 8,
    round_trip_seconds=0.3e-3,  # Two ordinary network cards, with a switch between them.
    payload_bytes=4096,  # Three datagrams. With less, the host's work on each frame is the limit.
    # The rest of the board's queue is for the datagrams' own headers.
    window_bytes=NETWORK_QUEUE_BYTES * 15 // 16,
    networked=True,
)
#: Measured on the RTL: the cycles that the link's endpoint takes for a byte of a long transfer,
#: without its round trip. That is 2.04 toward the board, and 2.19 from it.
_ENDPOINT_CYCLES = 2.11
#: The share of a line's bits that are memory's: headers, gaps and escapes take the rest.
_LINE_EFFICIENCY = 0.92


def ethernet_at(clock_mhz: int, line_mbps: int = 1000) -> LinkSpec:
    """Return the link at the rate of a core's endpoint, or of its line if that is slower."""
    megabytes = min(clock_mhz / _ENDPOINT_CYCLES, line_mbps / 8 * _LINE_EFFICIENCY)
    return replace(ETHERNET, bytes_per_second=1e6 * megabytes)


@dataclass(frozen=True)
class Abilities:
    """The optional parts of the instruction set. A core refuses an instruction that it lacks."""

    #: `Vector` and `Invert`.
    vector_unit: bool
    #: Transfers by a list of rows.
    gathers: bool
    #: Loads of 8-bit values.
    narrow_loads: bool
    #: Where a `Matmul` may take its weights from.
    weight_sources: tuple[isa.Source, ...]

    def has(self, kind: type[isa.Instruction]) -> bool:
        return self.vector_unit or kind not in (isa.Vector, isa.Invert)

    @property
    def pools_on_the_array(self) -> bool:
        """Whether a `Matmul` can keep the `largest` sum. That would slow a large core's clock."""
        return not self.vector_unit

    @property
    def decodes_weights(self) -> bool:
        return isa.Source.STREAM4 in self.weight_sources


#: The depths of an 18-kbit RAM at 16 bits wide and at one bit wide.
_SHALLOWEST_PIECE, _DEEPEST_PIECE = 1024, 16384
#: A scratchpad of more codes than this takes over 128 blocks of 36 kbits.
_MOST_UNFOLDED_CODES = 256 * 1024


@dataclass(frozen=True)
class ScratchpadSpec:
    """The on-chip store of activations, which holds 16-bit codes."""

    codes: int
    #: This many consecutive codes move in one access, from any address.
    banks: int
    timing_registers: int
    #: The vector unit reads beside the array, and so is a reader of its own.
    vector_reader: bool = False
    #: It reads through the RAMs' write port, and so takes no cycle of the read port from the array.
    reads_on_write_port: bool = False

    @property
    def address_bits(self) -> int:
        return (self.codes - 1).bit_length()

    @property
    def count_bits(self) -> int:
        """The width of a count of codes: the whole scratchpad's, if an instruction can hold it."""
        return min(self.address_bits + 1, 20)

    @property
    def piece_depths(self) -> list[int]:
        """The RAMs of one bank, whose depths are powers of two, largest first.

        Each maps to narrow block RAMs side by side, so none has a multiplexer before its register.
        """
        depth = self.codes // self.banks
        if depth <= _SHALLOWEST_PIECE:
            return [depth]
        whole, rest = divmod(depth + -depth % _SHALLOWEST_PIECE, _DEEPEST_PIECE)
        parts = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
        return [_DEEPEST_PIECE] * whole + parts

    def fold(self, piece_depth: int) -> int:
        """Return how many codes share a word of one of those RAMs.

        In a large scratchpad four do, since 4,096 words of 64 bits fill one of AMD's UltraRAMs.
        """
        is_large = self.codes > _MOST_UNFOLDED_CODES and self.timing_registers
        return 4 if is_large and piece_depth == _DEEPEST_PIECE else 1

    @property
    def row_cycles(self) -> int:
        """From a read's registered address to each bank's row. It keeps pace with a write."""
        return max(self.rotation_cycles - 1, 1) + self.timing_registers

    @property
    def bank_cycles(self) -> int:
        """From a bank's row to its code: the RAM, its register, and the choice among its RAMs."""
        return 1 + 2 * self.timing_registers

    @property
    def rotation_cycles(self) -> int:
        """The stages of a rotator. Each is a choice among four."""
        offset_bits = (self.banks - 1).bit_length()
        return (offset_bits + 1) // 2

    @property
    def read_cycles(self) -> int:
        """From a request to its answer."""
        return 1 + self.row_cycles + self.bank_cycles + self.rotation_cycles

    @property
    def vector_read_cycles(self) -> int:
        """The same for the vector unit. On the write port, an address keeps step with the codes."""
        if not self.reads_on_write_port:
            return self.read_cycles
        to_ram = 1 + self.rotation_cycles + self.timing_registers
        return to_ram + self.bank_cycles + self.rotation_cycles


@dataclass(frozen=True)
class QueueSpec:
    """A queue of memory words between the memory port and a unit."""

    words: int
    timing_registers: int

    @property
    def burst_words(self) -> int:
        """The longest burst: one must be able to arrive while the unit uses the one before it."""
        return min(MAX_BURST, self.words // 2)


@dataclass(frozen=True)
class ArbiterSpec:
    """What shares the memory port between instruction fetch, the stream and the DMA."""

    #: Read bursts that may be granted beyond the one whose words are arriving.
    queued_reads: int
    timing_registers: int


@dataclass(frozen=True)
class TransposerSpec:
    """What lets a transposing load write a column of several rows in each cycle."""

    rows: int
    word_codes: int
    #: The room for a row. More would take too much LUT RAM, and a head of attention needs less.
    row_codes: int = 512

    @property
    def row_words(self) -> int:
        return self.row_codes // self.word_codes

    @property
    def most_cols(self) -> int:
        """The longest row that fits, at whichever code of a word it starts."""
        return self.row_codes - self.word_codes

    def takes(self, i: isa.Transfer) -> bool:
        """Tell whether a transfer loads short rows into columns that do not overlap."""
        if not isinstance(i, isa.Load):
            return False
        return i.row_stride == 1 and 1 < i.rows <= i.col_stride and i.cols <= self.most_cols


@dataclass(frozen=True)
class DmaSpec:
    """The unit for `Load` and `Store`. It moves the codes of up to a memory word a cycle."""

    queue: QueueSpec
    #: The queue for the list of a gather, in a core that can gather.
    offset_queue: QueueSpec | None
    narrow_loads: bool
    timing_registers: int
    #: Without one, and for a load that it does not take, codes that lie apart move one at a time.
    transposer: TransposerSpec | None = None
    #: The fewest cycles for a row, in which its bursts are worked out.
    row_cycles: int = 4
    #: Measured on the RTL: what a transfer spends filling and emptying the pipeline.
    overhead_cycles: int = 10
    #: Measured too: the part of a load's wait for memory that passes under that overhead, what a
    #: gather spends on its first offset, and a store's cycles from the scratchpad to its burst.
    hidden_read_cycles: int = 4
    gather_cycles: int = 8
    packing_cycles: int = 12


@dataclass(frozen=True)
class ArraySpec:
    """The systolic array. It multiplies a row of activations by a tile of weights every cycle."""

    rows: int
    cols: int
    weight_bits: int
    accumulator_bits: int
    #: A multiplier serves two rows, and a row of zeros starts each tile. See `hw.compute.winograd`.
    winograd: bool = False

    @property
    def reach(self) -> int:
        """Cells of a row that share one activation register.

        Four fill an ECP5's DSP tile. More of Winograd's cells can, since each has an adder and a
        register of its own between that and its multiplier.
        """
        return 16 if self.winograd else 4

    @property
    def priming_cycles(self) -> int:
        """What each tile takes before its first row of activations."""
        return 1 if self.winograd else 0

    def sum_bits(self, terms: int) -> int:
        """Return the width of an exact sum of products of a code and a weight."""
        return min(15 + self.weight_bits + terms.bit_length(), self.accumulator_bits)

    def row_delay(self, row: int) -> int:
        """Return a row's skew. The first two multipliers run in step, as one adder takes both."""
        return max(row // 2 if self.winograd else row, 1)

    def column_delay(self, column: int) -> int:
        return column // self.reach

    @property
    def skew(self) -> tuple[int, int]:
        """The delays of the last row and of the last column."""
        return self.row_delay(self.rows - 1), self.column_delay(self.cols - 1)

    @property
    def cycles(self) -> int:
        """From a row of activations to its sums: the skew, a multiplier and the last adder.

        Winograd's form also has a register for its weights, and two corrections.
        """
        return sum(self.skew) + MULTIPLIER_CYCLES + 1 + (3 if self.winograd else 0)


@dataclass(frozen=True)
class LaneSpec:
    """A lane of the output stage. It combines, rescales and looks up one result every cycle."""

    total_bits: int
    #: It also does the modes of `Vector`.
    vector: bool
    timing_registers: int
    #: It interpolates with adders, which leaves one more multiplier for the array.
    spares_multiplier: bool = False
    #: The results of a `Matmul` and of a `Vector` take turns in it.
    shared: bool = False

    @property
    def ram_cycles(self) -> int:
        """From an address to its word, in any RAM of the compute unit."""
        return 1 + self.timing_registers

    @property
    def combine_cycles(self) -> int:
        """The addition. The vector modes first choose gains, multiply, and choose addends."""
        return (1 + MULTIPLIER_CYCLES + 1 if self.vector else 0) + self.timing_registers

    @property
    def product_cycles(self) -> int:
        """A total is multiplied in three pieces, which two additions join."""
        return MULTIPLIER_CYCLES + self.timing_registers + 1

    @property
    def rescale_cycles(self) -> int:
        """The product; two coarse shifts; a fine shift; rounding; saturation."""
        return self.product_cycles + 2 * self.timing_registers + 1 + self.timing_registers + 1

    @property
    def lookup_cycles(self) -> int:
        """The table's RAM, the interpolation's product, and its addition."""
        return self.ram_cycles + MULTIPLIER_CYCLES + 1

    @property
    def cycles(self) -> int:
        """From an operand to its result. The vector modes take a last cycle to mask it."""
        masking = 1 if self.vector else 0
        return self.combine_cycles + self.rescale_cycles + self.lookup_cycles + masking


@dataclass(frozen=True)
class ComputeSpec:
    """The unit for `Table`, `Window`, `Matmul`, `Vector` and `Invert`."""

    array: ArraySpec
    lane: LaneSpec
    lanes: int
    #: Rows that the accumulators and the row statistics hold.
    block_rows: int
    #: Its stream comes in words of this size.
    word_bytes: int
    scratchpad: ScratchpadSpec
    abilities: Abilities
    timing_registers: int
    #: Cycles that loading a group's records takes beyond a cycle for each word.
    record_gap_cycles: int = 2
    #: The same for the factors of 4-bit weights.
    factor_gap_cycles: int = 1
    #: Cycles from asking for a row's total until `Invert` has handed it on.
    invert_fetch_cycles: int = 6
    #: Cycles for which a row keeps an inverter: one for each bit of the quotient, and one more.
    inverse_cycles: int = 16
    inverse_root_cycles: int = 31
    #: Measured on the RTL: what each instruction spends filling and emptying the pipeline. For a
    #: `Matmul`, the array's height and width come on top.
    matmul_overhead_cycles: int = 34
    vector_overhead_cycles: int = 30
    invert_overhead_cycles: int = 40

    @property
    def overlaps(self) -> bool:
        """Whether vector instructions run beside the array's, in a unit of their own."""
        return self.lane.shared

    @property
    def units(self) -> tuple[isa.Unit, ...]:
        """The units that can each have an instruction. The last one runs `Vector` and `Invert`."""
        return (isa.Unit.ARRAY, isa.Unit.VECTOR) if self.overlaps else (isa.Unit.ARRAY,)

    def runs_vectors(self, unit: isa.Unit) -> bool:
        return self.abilities.vector_unit and unit is self.units[-1]

    def read_cycles(self, unit: isa.Unit) -> int:
        """Return the cycles from a unit's request to the scratchpad's answer."""
        scratchpad = self.scratchpad
        return scratchpad.read_cycles if unit is isa.Unit.ARRAY else scratchpad.vector_read_cycles

    @property
    def reload_lag(self) -> int:
        """How long the next tile is held back, so that it reaches the array after the swap."""
        return max(self.scratchpad.read_cycles - RELOAD_CYCLES, 0)

    @property
    def tile_gap_cycles(self) -> int:
        """What loading a tile takes beyond a cycle for each word. Registers can hide the lag."""
        lag = 0 if self.timing_registers else self.reload_lag
        return RELOAD_CYCLES + lag + self.array.priming_cycles

    @property
    def read_codes(self) -> int:
        """Codes in one read of the scratchpad: a row for the array, or a group for the lanes."""
        return max(self.array.rows, self.array.cols)

    @property
    def beats(self) -> int:
        """The cycles in which the lanes work through one row of a group of columns."""
        return self.array.cols // self.lanes

    @property
    def by_lane(self) -> list[int]:
        """The columns, with those of one lane together. In this order they lie on the chip."""
        return [n for lane in range(self.lanes) for n in range(lane, self.array.cols, self.lanes)]

    @property
    def record_banks(self) -> int:
        """A `Matmul` loads records under its own tiles; only a `Vector` needs a second bank."""
        return 2 if self.abilities.vector_unit else 1

    @property
    def result_rows(self) -> int:
        """The depth of the result queue's RAM. It holds a block, or the rows on their way."""
        rows = 1 << (max(self.block_rows, _ROWS_IN_FLIGHT) - 1).bit_length()
        return 2 * rows if self.overlaps and rows < _SHALLOWEST_RAM else rows

    def queue_rows(self, unit: isa.Unit) -> int:
        """Return a unit's share of that RAM. The vector unit's is at the top.

        If the array's is a little short of a block, the lanes make up for it while the rows arrive.
        """
        if unit is isa.Unit.VECTOR:
            return _ROWS_IN_FLIGHT
        return self.result_rows - (_ROWS_IN_FLIGHT if self.overlaps else 0)

    @property
    def inverters(self) -> int:
        """One for every two lanes, up to a row a cycle. A core with few lanes has up to three."""
        return min(max(self.lanes // 2, min(self.lanes, 3)), self.inverse_cycles)

    @property
    def totals_ahead(self) -> int:
        """The totals that `Invert` fetches at once. One keeps three inverters busy enough."""
        return 1 if self.inverters <= 3 else 2 * self.invert_fetch_cycles

    @property
    def relay_cycles(self) -> int:
        """The registers on the long wires to the lanes, where those are more than one cluster."""
        return 1 if self.lanes > CLUSTER_LANES else 0


@dataclass(frozen=True)
class Machine:
    """One core with its memory and its link. Get it from `machine_of`."""

    memory: MemorySpec
    link: LinkSpec
    abilities: Abilities
    scratchpad: ScratchpadSpec
    arbiter: ArbiterSpec
    dma: DmaSpec
    #: The queue through which weights, records and tables stream to the compute unit.
    prefetch: QueueSpec
    #: The one for the vector unit's records, if that runs beside the array.
    vector_prefetch: QueueSpec
    compute: ComputeSpec
    #: The counters that it keeps, in the order in which it reports them.
    counters: tuple[isa.Counter, ...]
    #: The sequencer keeps only those bits of an instruction that this core can use.
    trims_instructions: bool

    @property
    def units(self) -> tuple[isa.Unit, ...]:
        """The units that run side by side."""
        return (isa.Unit.DMA, *self.compute.units)

    def units_for(self, named: isa.Unit) -> isa.Unit:
        """Return the units of this core that an instruction's `unit`, or its `wait`, stands for."""
        if isa.Unit.VECTOR in named and not self.compute.overlaps:
            return named & ~isa.Unit.VECTOR | isa.Unit.ARRAY
        return named

    def stream_queue(self, unit: isa.Unit) -> QueueSpec:
        return self.vector_prefetch if unit is isa.Unit.VECTOR else self.prefetch


@lru_cache(maxsize=256)
def machine_of(arch: Arch) -> Machine:
    """Derive everything that follows from a user's choices."""
    memory = _memory(arch)
    abilities = _abilities(arch)
    # Such a core is meant for a small part, where area counts for more than the clock.
    small = memory.on_chip and not arch.vector
    registers = 0 if small else 1
    # And such a core for a large part, which has logic to spare, and long wires.
    large = arch.cells > _LARGE_CELLS or memory.word_bytes > _LARGE_WORD_BYTES
    # One access must also hold a word of memory.
    banks = max(arch.banks, memory.word_codes)
    # A core of one lane is short of area too, and its vector instructions take turns with products.
    overlaps = arch.vector and arch.lanes > 1
    # With a lane for each column, results alone could take every cycle of the write port.
    idle_write_port = arch.lanes < arch.cols
    scratchpad = ScratchpadSpec(
        arch.scratchpad_codes,
        banks,
        registers,
        vector_reader=overlaps,
        reads_on_write_port=overlaps and idle_write_port,
    )
    dma = DmaSpec(
        # One block RAM: an iCE40's holds 256 words, and an ECP5's 512 at its widest.
        queue=QueueSpec(256 if small else 512, registers),
        offset_queue=QueueSpec(_SHORT_QUEUE_WORDS, registers) if abilities.gathers else None,
        narrow_loads=abilities.narrow_loads,
        transposer=_transposer(memory) if large else None,
        timing_registers=registers,
    )
    compute = ComputeSpec(
        array=ArraySpec(
            arch.rows, arch.cols, arch.weight_bits, arch.accumulator_bits, arch.winograd
        ),
        lane=LaneSpec(
            arch.accumulator_bits, abilities.vector_unit, registers, arch.winograd, overlaps
        ),
        lanes=arch.lanes,
        block_rows=arch.block_rows,
        word_bytes=memory.word_bytes,
        scratchpad=scratchpad,
        abilities=abilities,
        timing_registers=registers,
    )
    # A burst is granted every few cycles, so these cover the latency of the memory.
    queued_reads = 1 if small else 16 if large else 8
    # Each counter takes 32 registers, so a core without the vector unit keeps the two it must.
    essential_counters = (isa.Counter.CYCLES, isa.Counter.SATURATIONS)
    return Machine(
        memory=memory,
        link=_link(arch, memory),
        abilities=abilities,
        scratchpad=scratchpad,
        arbiter=ArbiterSpec(queued_reads=queued_reads, timing_registers=registers),
        dma=dma,
        prefetch=QueueSpec(arch.prefetch_bytes // memory.word_bytes, registers),
        vector_prefetch=QueueSpec(_SHORT_QUEUE_WORDS * (2 if large else 1), registers),
        compute=compute,
        counters=tuple(isa.Counter) if arch.vector else essential_counters,
        trims_instructions=small,
    )


def _memory(arch: Arch) -> MemorySpec:
    kind = MEMORIES[arch.memory]
    dram = kind.dram_timing(arch.clock_mhz) if kind.dram_timing else None
    facts, controller = vars(kind), None
    if kind.own_clock:
        controller = ddr3.Controller(arch.memory_mhz, period=arch.clock_mhz / arch.memory_mhz)
        reading = round(controller.read_cycles * controller.period)
        facts = facts | {"read_cycles": kind.read_cycles + reading}
    if arch.memory_ports > 1:
        facts = facts | {
            "read_cycles": kind.read_cycles + _SPLITTER_READ_CYCLES,
            "write_cycles": kind.write_cycles + _SPLITTER_WRITE_CYCLES,
        }
    return MemorySpec(
        **facts,
        size_bytes=arch.memory_bytes,
        word_bytes=arch.word_bytes,
        ports=arch.memory_ports,
        dram=dram,
        controller=controller,
    )


def _transposer(memory: MemorySpec) -> TransposerSpec | None:
    """Eight rows keep up with the DMA's requests for rows of 32 codes, which is a usual head."""
    codes = memory.word_codes
    return TransposerSpec(max(codes // 2, 4), codes) if codes >= 4 else None


def _link(arch: Arch, memory: MemorySpec) -> LinkSpec:
    if memory.shared_with_host:
        return MAPPED
    return ethernet_at(arch.clock_mhz, arch.ethernet_mbps) if arch.ethernet else SERIAL


def _abilities(arch: Arch) -> Abilities:
    """`Arch.vector` stands for all that a model needs beyond Linear layers."""
    sources = [isa.Source.STREAM8]
    if arch.weight_bits == 16:
        sources.append(isa.Source.STREAM16)
        if arch.vector:
            sources.append(isa.Source.SCRATCHPAD)
    if arch.weight_decoder:
        sources.append(isa.Source.STREAM4)
    return Abilities(
        vector_unit=arch.vector,
        gathers=arch.vector,
        narrow_loads=arch.vector,
        weight_sources=tuple(sources),
    )
