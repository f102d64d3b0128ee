"""Finds instructions whose results would depend on how the core's units happen to overlap."""

from functools import lru_cache
from typing import NamedTuple

from matloom.spec.core import isa
from matloom.spec.core.addresses import meet
from matloom.spec.core.footprint import Footprint, Region
from matloom.spec.core.kept import Kept, kept_uses
from matloom.spec.core.machine import Machine
from matloom.support.errors import DeviceError


class Reservation(NamedTuple):
    """What an instruction must have to itself, or may share only with readers, while it runs.

    The flags are plain integers, on which arithmetic is ten times as quick.
    """

    unit: int
    #: The units that are idle when it starts: its own, and those that it waits for.
    after: int
    #: The regions of the scratchpad that it uses, and those that it writes, with their last codes.
    used: tuple[tuple[Region, int], ...]
    changed: tuple[tuple[Region, int], ...]
    #: The same, of what is `Kept`.
    kept_used: int
    kept_changed: int
    #: The bytes of memory that it streams.
    stream: range


def claim_of(machine: Machine, i: isa.Instruction, footprint: Footprint) -> Reservation:
    unit, after = machine.units_for(i.unit), machine.units_for(i.unit | i.wait)
    reads, writes = (tuple((region, region.last) for region in each) for each in footprint)
    read, written = map(int, kept_uses(i))
    claim = int(unit), int(after), reads + writes, writes, read | written, written
    return Reservation(*claim, stream_of(i))


def stream_of(i: isa.Instruction) -> range:
    return range(i.stream, i.stream + i.stream_bytes) if isinstance(i, isa.Streaming) else range(0)


class RaceCheck:
    """Follows one run. An instruction may be running until a later one has waited for its unit."""

    def __init__(self) -> None:
        #: Each instruction that may be running: its position, its claim, and the bytes it stores.
        self._running: list[tuple[int, Reservation, range]] = []

    def issue(self, index: int, claim: Reservation, stored: range) -> None:
        """Raise `DeviceError` if the next instruction races with one of those."""
        running = [(index, claim, stored)]
        for entry in self._running:
            other_index, other, other_stored = entry
            if other.unit & claim.after:
                continue
            shared = _spoiled(claim, stored, other) or _spoiled(other, other_stored, claim)
            if shared:
                raise DeviceError(
                    f"Instruction {index} races with instruction {other_index} for {shared}."
                )
            running.append(entry)
        self._running = running


def _spoiled(writer: Reservation, stored: range, user: Reservation) -> str | None:
    """Name something that one instruction writes, and another reads or writes."""
    if stored and meet(stored, user.stream):
        return "a stream"
    if kept := writer.kept_changed & user.kept_used:
        return f"the {str(next(iter(Kept(kept))).name).lower()}"
    for written, last_written in writer.changed:
        for region, last in user.used:
            is_near = written.start <= last and region.start <= last_written
            if is_near and _overlap(written, region):
                return "the scratchpad"
    return None


_overlap = lru_cache(maxsize=1 << 12)(Region.overlaps)
