"""Transposing on the array, so that attention's values need not pass through memory.

The array takes its stationary operand by rows, and attention needs its values by columns. The DMA
can transpose as it loads, but only from memory, and at one code a cycle. The product of an identity
matrix and a stationary operand is that operand's transpose too, exactly, at the rate of the lanes.
"""

from numpy.lib.stride_tricks import as_strided

from matloom.spec.core import isa
from matloom.spec.core.arch import Arch
from matloom.spec.core.machine import machine_of

from .timing import timing_of
from .views import Buffer, View

#: The identity matrix may take this share of the scratchpad.
_IDENTITY_SHARE = 1 / 64
#: With fewer lanes the array is no faster than the DMA, which works beside it.
_LEAST_LANES = 4
#: With the values, the scratchpad must hold the queries, the keys and the residual stream.
_NEIGHBOURS = 4
#: For a mean, it must hold only its operand, the transpose, and some small tiles.
_MEAN_NEIGHBOURS = 2.1


def identity_side(arch: Arch) -> int:
    """Return how many columns one instruction transposes, or 0 if this core leaves that alone."""
    sources = machine_of(arch).abilities.weight_sources
    if arch.lanes < _LEAST_LANES or isa.Source.SCRATCHPAD not in sources:
        return 0
    room = _IDENTITY_SHARE * arch.scratchpad_codes
    sides = [n for n in (arch.rows, 2 * arch.rows) if n <= arch.block_rows and n * n <= room]

    def cycles_for_a_column(side: int) -> float:
        cost = timing_of(arch).matmul(side, arch.block_rows, side, isa.Source.SCRATCHPAD, True)
        return cost.cycles / side

    return min(sides, key=cycles_for_a_column, default=0)


def can_transpose(arch: Arch, x: View) -> bool:
    """Tell whether the array can transpose x's buffer, taken as `by_columns` takes it."""
    cols = x.array.strides[-1]
    return identity_side(arch) > 0 and cols >= arch.rows and x.buffer.size % cols == 0


def transposes_on_the_array(arch: Arch, values: View, rows: int, other_work: float) -> bool:
    """Tell whether that is the faster way to make the last axis of some values consecutive.

    Each of their matrices is multiplied by so many rows, in a stage with `other_work` for each.
    """
    timing, room = timing_of(arch), arch.scratchpad_codes
    codes, cols, (size, keys) = values.buffer.size, values.array.strides[-1], values.shape[-2:]
    if not can_transpose(arch, values) or values.array.size < codes:
        return False
    if (
        _NEIGHBOURS * codes <= room
        or stays_for_a_mean(arch, values, rows)
        or 2 * size * keys > room
    ):
        # They can then stay in the scratchpad; or one matrix is so large that it is loaded often.
        return True
    plain = timing.transfer(size, keys, False).cycles
    transposing = timing.transfer(keys, size, False, spread=True, pitch=2 * cols).cycles
    array, lanes = rows * keys * 2 * size / arch.cells, rows * keys * 2 / arch.lanes
    # The DMA also brings the keys and the queries, and takes the results.
    moving = plain * (1 + 2 * rows / keys * (not other_work)) + transposing
    exposed = min(moving - max(array + other_work, lanes), transposing - plain)
    return exposed > size * keys / arch.lanes


def stays_for_a_mean(arch: Arch, values: View, rows: int) -> bool:
    """Tell whether the product is a mean, whose operand fits twice, but beside little else."""
    codes, room = values.buffer.size, arch.scratchpad_codes
    return rows == 1 and _NEIGHBOURS * codes > room >= _MEAN_NEIGHBOURS * codes


def by_columns(x: View, target: Buffer) -> View | None:
    """Return where the codes of x lie in the transpose of its buffer, if strides can say so.

    The buffer is taken as a matrix, from row to row of which the last axis of x steps.
    """
    cols = x.array.strides[-1]
    rows, (row, col) = x.buffer.size // cols, divmod(x.offset, cols)
    strides, last_col = [], col
    for size, stride in zip(x.shape, x.array.strides, strict=True):
        if stride % cols == 0:
            strides.append(stride // cols)
        else:
            strides.append(stride * rows)
            last_col += (size - 1) * stride
    if last_col >= cols:
        return None
    return View(target, as_strided(target.stand_in[col * rows + row :], x.shape, strides))
