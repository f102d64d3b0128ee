"""What the compute unit keeps from one instruction to the next, and who reads and writes it."""

import enum

from . import isa
from .forms import once_for_each_form
from .isa import Mode


class Kept(enum.IntFlag):
    """Like the scratchpad's codes, each of these orders the instructions that use it."""

    TABLE = enum.auto()
    WINDOW = enum.auto()
    #: The sums that a `Matmul` holds for the next one.
    SUMS = enum.auto()
    PEAK = enum.auto()
    TOTAL = enum.auto()
    FACTOR = enum.auto()


NOTHING = Kept(0)
STATISTICS = Kept.PEAK | Kept.TOTAL | Kept.FACTOR

_READ_IN = {Mode.EXP: Kept.PEAK, Mode.SCALE: Kept.FACTOR}
_WRITTEN_IN = {Mode.PEAK: Kept.PEAK, Mode.EXP: Kept.TOTAL, Mode.SQUARES: Kept.TOTAL}


@once_for_each_form
def kept_uses(i: isa.Instruction) -> tuple[Kept, Kept]:
    """Return what an instruction reads, and what it writes."""
    if isinstance(i, isa.Table):
        return NOTHING, Kept.TABLE
    if isinstance(i, isa.Window):
        return NOTHING, Kept.WINDOW
    if isinstance(i, isa.Invert):
        return Kept.TOTAL, Kept.FACTOR
    if not isinstance(i, isa.Tiled):
        return NOTHING, NOTHING
    if isinstance(i, isa.Vector):
        read, written = _READ_IN.get(i.mode, NOTHING), _WRITTEN_IN.get(i.mode, NOTHING)
        has_results = i.mode not in (Mode.PEAK, Mode.SQUARES)
    else:
        assert isinstance(i, isa.Matmul)
        has_results = not i.hold
        read, written = Kept.FACTOR if i.scaled and has_results else NOTHING, Kept.SUMS
    if i.resume:
        read |= written
    if i.table and has_results:
        read |= Kept.TABLE
    if i.windowed:
        read |= Kept.WINDOW
    return read, written
