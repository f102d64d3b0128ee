"""The multipliers and the memories of a core, which are the same in every family.

This repeats what `matloom.hw` builds, which the base install lacks. A test holds the two equal.
"""

import math

from ..core.machine import Machine, MemorySpec, QueueSpec
from ..core.stream import RECORD_BYTES, ceil_div
from ..link import datagrams, frames
from ..model import fixed
from .families import Ram

#: A row's peak or mantissa, and its exponent.
_STATISTIC_BITS = 16 + fixed.MAX_SHIFT.bit_length()
#: The words that a queue with timing registers reads ahead.
_FRONT_WORDS = 8
_SPLITTER_QUEUE = QueueSpec(256, timing_registers=1)
_READ_AHEAD_QUEUE = QueueSpec(32, timing_registers=1)
_WRITE_BEHIND_WORDS = 32

#: The queues of datagrams, which lie beside a core that has Ethernet.
NETWORK_RAMS = (Ram(33, datagrams.QUEUE_WORDS), Ram(33, 1024))


def multipliers(machine: Machine) -> int:
    """Return the number of multipliers. None has an operand of more than 18 bits."""
    return sum(multipliers_by_block(machine).values())


def multipliers_by_block(machine: Machine) -> dict[str, int]:
    array, lane = machine.compute.array, machine.compute.lane
    in_array = array.rows // 2 * (array.cols + 1) if array.winograd else array.rows * array.cols
    combining = 2 if lane.vector else 0
    rescaling = 2 if lane.total_bits == 32 else 3
    interpolating = 0 if lane.spares_multiplier else 1
    in_lane = combining + rescaling + interpolating
    return {"array": in_array, "lanes": machine.compute.lanes * in_lane}


def rams(machine: Machine, bus: str) -> dict[str, list[Ram]]:
    """Return the memories of each block, but for a few short queues that are a few bits wide."""
    return {
        "sums": _sums(machine),
        "lanes": _lanes(machine),
        "scratchpad": _scratchpad(machine),
        "transfers": _transfers(machine),
        "ports": _axi_ports(machine) if bus == "axi" else _link(machine),
    }


def _sums(machine: Machine) -> list[Ram]:
    spec = machine.compute
    row_bits = spec.array.cols * spec.array.accumulator_bits
    return [Ram(row_bits, _power_of_two(spec.block_rows)), Ram(row_bits, spec.result_rows)]


def _lanes(machine: Machine) -> list[Ram]:
    spec = machine.compute
    found = [Ram(16, fixed.SEGMENTS)] * 2 * spec.lanes
    # The records of one word go to different RAMs, so a lane may have several.
    stores = math.lcm(spec.lanes, ceil_div(spec.word_bytes, RECORD_BYTES))
    depth = spec.record_banks * _power_of_two(ceil_div(spec.array.cols, stores))
    found += [Ram(8 * RECORD_BYTES, depth)] * min(stores, spec.array.cols) * len(spec.units)
    if spec.abilities.vector_unit:
        statistics = 2 * _power_of_two(spec.block_rows)
        found += [Ram(_STATISTIC_BITS, statistics), Ram(fixed.TOTAL_BITS, statistics)]
    if spec.totals_ahead > 1:  # The queue's own register holds one of them.
        with_epsilon = fixed.TOTAL_BITS + 1
        found.append(Ram(with_epsilon, spec.totals_ahead - 1))
    return found


def _scratchpad(machine: Machine) -> list[Ram]:
    spec = machine.scratchpad
    bank = [Ram(16 * spec.fold(depth), depth // spec.fold(depth)) for depth in spec.piece_depths]
    return bank * spec.banks


def _transfers(machine: Machine) -> list[Ram]:
    memory, dma = machine.memory, machine.dma
    found = _queue(_masked_bits(memory), dma.queue)
    for unit in machine.compute.units:
        found += _queue(memory.word_bits, machine.stream_queue(unit))
    if dma.offset_queue:
        found += _queue(memory.word_bits, dma.offset_queue)
    if dma.transposer:
        row = Ram(memory.word_bits, 2 * dma.transposer.row_words, registered=False)
        found += [row] * dma.transposer.rows
    return found


def _axi_ports(machine: Machine) -> list[Ram]:
    memory = machine.memory
    if memory.ports == 1:
        return []
    reads = _queue(memory.word_bits, _SPLITTER_QUEUE)
    return [*reads, Ram(_masked_bits(memory), memory.burst_words)] * memory.ports


def _link(machine: Machine) -> list[Ram]:
    found = [Ram(9, frames.QUEUE_BYTES)]
    if machine.link.networked:
        found += _queue(machine.memory.word_bits, _READ_AHEAD_QUEUE)
        found.append(Ram(machine.memory.word_bits, _WRITE_BEHIND_WORDS, registered=False))
    return found


def _masked_bits(memory: MemorySpec) -> int:
    """Return the width of a word with the mask of its codes."""
    return memory.word_bits + (memory.word_codes if memory.word_codes > 1 else 0)


def _queue(width: int, spec: QueueSpec) -> list[Ram]:
    front = [Ram(width, _FRONT_WORDS)] if spec.timing_registers else []
    return [Ram(width, spec.words), *front]


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
