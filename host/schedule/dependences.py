"""Which instructions must finish before others start, because they touch the same things."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from matloom.spec.core import isa
from matloom.spec.core.arch import Arch
from matloom.spec.core.footprint import footprint_under
from matloom.spec.core.kept import NOTHING, STATISTICS, Kept, kept_uses

from .emit import Step
from .views import Buffer


class Dependences(NamedTuple):
    """All that an order of a program's steps must respect."""

    #: For each step, the earlier ones that must have finished. What those need is left out.
    needs: list[set[int]]
    #: Runs of vector instructions, such as a norm's, that gather the rows' statistics and use them
    #: up. They may come in any order, but no other vector instruction may come inside one.
    runs: list[range]


class _Uses:
    """For ranges of addresses: the last step that wrote them, and those that read them since."""

    def __init__(self) -> None:
        #: Each range reaches from its start to the next one's.
        self._starts = [0]
        self._uses: list[tuple[tuple[int, ...], list[int]]] = [((), [])]

    def read(self, start: int, stop: int, step: int, needs: set[int]) -> None:
        first, end = self._cut(start), self._cut(stop)
        for writer, readers in self._uses[first:end]:
            needs.update(writer)
            readers.append(step)

    def write(self, start: int, stop: int, step: int, needs: set[int]) -> None:
        first, end = self._cut(start), self._cut(stop)
        for writer, readers in self._uses[first:end]:
            needs.update(writer, readers)
        self._starts[first:end], self._uses[first:end] = [start], [((step,), [])]

    def _cut(self, address: int) -> int:
        """Make a range start at `address`, and return its position."""
        at = bisect_right(self._starts, address)
        if self._starts[at - 1] == address:
            return at - 1
        writer, readers = self._uses[at - 1]
        self._starts.insert(at, address)
        self._uses.insert(at, (writer, readers.copy()))
        return at


def dependences(arch: Arch, steps: Sequence[Step], addresses: Mapping[Buffer, int]) -> Dependences:
    """Find what each step needs. A matrix counts as all from its first code to its last."""
    kept_by_step = [kept_uses(step.instruction) for step in steps]
    runs = list(_closed_runs(steps, kept_by_step))
    in_runs = {index for run in runs for index in run}
    scratchpad, memory, kept = _Uses(), _Uses(), _Uses()
    found: list[set[int]] = []
    window = isa.Window()
    for index, (instruction, _, buffer) in enumerate(steps):
        needs: set[int] = set()
        window = instruction if isinstance(instruction, isa.Window) else window
        reads, writes = footprint_under(window, instruction, arch)
        for region in reads:
            scratchpad.read(region.start, region.last + 1, index, needs)
        for region in writes:
            scratchpad.write(region.start, region.last + 1, index, needs)
        if isinstance(instruction, isa.Transfer):
            assert buffer is not None
            # What the program never writes, it may read at any time.
            if buffer.writers:
                access = memory.read if writes else memory.write
                access(*_in_memory(instruction, buffer, addresses), index, needs)
        else:
            is_whole = isinstance(instruction, isa.Matmul) and not (
                instruction.hold or instruction.resume
            )
            shared, own = _ordered_by(*kept_by_step[index], is_whole, index in in_runs)
            for each in shared:
                kept.read(each, each + 1, index, needs)
            for each in own:
                kept.write(each, each + 1, index, needs)
        needs.discard(index)
        found.append(needs)
    return Dependences(found, runs)


@cache
def _ordered_by(
    read: Kept, written: Kept, is_whole_product: bool, in_run: bool
) -> tuple[list[int], list[int]]:
    """Return what orders an instruction as a reader would be ordered, and as a writer.

    A whole product overwrites the sums, and a closed run the statistics, but neither leaves
    anything in them. Like readers, they need only keep out of the way of those that do.
    """
    used = read | written
    if in_run:
        return [*map(int, used | STATISTICS)], []
    if is_whole_product:
        written = NOTHING
    own = written | used & STATISTICS
    return [*map(int, used & ~own)], [*map(int, own)]


def _closed_runs(steps: Sequence[Step], uses: Sequence[tuple[Kept, Kept]]) -> Iterator[range]:
    """Yield the runs of vector instructions before and after which no statistic is wanted."""
    # Arithmetic on plain integers is ten times as quick as on flags.
    statistics, wanted, stop, unbroken = int(STATISTICS), 0, 0, True
    for index in reversed(range(len(steps))):
        read, written = map(int, uses[index])
        if not wanted:
            if not (read | written) & statistics:
                continue
            stop, unbroken = index + 1, True
        unbroken &= steps[index].instruction.unit is isa.Unit.VECTOR
        wanted = (wanted & ~written | read) & statistics
        if unbroken and not wanted:
            yield range(index, stop)


def _in_memory(i: isa.Transfer, buffer: Buffer, addresses: Mapping[Buffer, int]) -> tuple[int, int]:
    """Return the bytes that a transfer spans. Listed rows may be anywhere in their buffer."""
    if i.gather:
        return addresses[buffer], addresses[buffer] + 2 * buffer.size
    return i.memory, i.memory + (i.rows - 1) * i.pitch + 2 * i.cols
