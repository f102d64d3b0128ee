"""Which scratchpad codes an instruction reads and writes. Races are found by comparing these."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import isa, windows
from .arch import Arch
from .forms import once_for_each_form
from .isa import Mode


class Region(NamedTuple):
    """A matrix in the scratchpad."""

    start: int
    rows: int
    row_stride: int
    cols: int
    col_stride: int = 1

    @property
    def last(self) -> int:
        return self.start + (self.rows - 1) * self.row_stride + (self.cols - 1) * self.col_stride

    def addresses(self) -> NDArray[np.int64]:
        rows = self.start + np.arange(self.rows if self.row_stride else 1) * self.row_stride
        return (rows[:, None] + np.arange(self.cols) * self.col_stride).ravel()

    def near(self, other: "Region") -> bool:
        """Tell whether the spans of two regions meet. They may still interleave."""
        return self.start <= other.last and other.start <= self.last

    def overlaps(self, other: "Region") -> bool:
        if not self.near(other):
            return False
        return bool(np.isin(self.addresses(), other.addresses(), kind="table").any())


class Footprint(NamedTuple):
    reads: tuple[Region, ...] = ()
    writes: tuple[Region, ...] = ()


def footprint_under(window: isa.Window, i: isa.Instruction, arch: Arch) -> Footprint:
    """As `footprint`, for any instruction. Windows count as every code from first to last."""
    plain = footprint(i)
    if not isinstance(i, isa.Tiled) or not i.windowed:
        return plain
    covered = Region(i.a, 1, 0, windows.span(i, window, (arch.rows, arch.cols)))
    return plain._replace(reads=(covered, *plain.reads[1:]))


@once_for_each_form
def footprint(i: isa.Instruction) -> Footprint:
    """Return the regions of an instruction that is not `windowed`. Operand a comes before b."""
    if isinstance(i, isa.Load):
        return Footprint((), (Region(i.scratch, i.rows, i.row_stride, i.cols, i.col_stride),))
    if isinstance(i, isa.Store):
        return Footprint((Region(i.scratch, i.rows, i.row_stride, i.cols),))
    if isinstance(i, isa.Matmul):
        reads = [Region(i.a, i.rows, i.a_stride, i.depth)]
        if i.source == isa.Source.SCRATCHPAD:
            reads.append(Region(i.b, i.cols, i.b_stride, i.depth))
        writes = not i.hold
    elif isinstance(i, isa.Vector):
        reads = [Region(i.a, i.rows, i.a_stride, i.cols, int(not i.spread_a))]
        masks = i.masked and i.mode in (Mode.PEAK, Mode.EXP)
        if masks or i.mode in (Mode.ADD, Mode.MUL, Mode.MAXIMUM):
            reads.append(Region(i.b, i.rows, i.b_stride, i.cols, int(not i.spread_b)))
        writes = i.mode not in (Mode.PEAK, Mode.SQUARES)
    else:
        return Footprint()
    return Footprint(tuple(reads), (Region(i.out, i.rows, i.out_stride, i.cols),) * writes)
