"""The instructions that compute one block of one operation, once its operands are in place."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matloom.spec.core import isa, stream
from matloom.spec.core.arch import Arch
from matloom.spec.core.stream import ceil_div

from .constants import Stream
from .operation import Kernel, Operation
from .recipes import AVERAGE, Inversion, Pass
from .sliding.patches import WindowStrides
from .sliding.pooling import Maximum
from .transposing import identity_side


class ScratchBlock(NamedTuple):
    """A block of a matrix in the scratchpad."""

    address: int
    stride: int
    #: Whether one code stands for its whole row.
    spread: bool = False


class ProductTerms(NamedTuple):
    """The terms of its sums that one product adds."""

    own: range
    #: Whether they are the last.
    finishes: bool


def _tiled(arch: Arch, source: Stream, out: ScratchBlock, rows: int, cols: range) -> dict[str, Any]:
    """Return the fields that `Matmul` and `Vector` share."""
    first_group, groups = 0, 1
    if not source.uniform:
        first_group, groups = cols.start // arch.cols, ceil_div(len(cols), arch.cols)
    return {
        "stream": source.address + first_group * source.group_bytes,
        "stream_bytes": groups * source.group_bytes,
        "uniform": source.uniform,
        "rows": rows,
        "cols": len(cols),
        "out": out.address,
        "out_stride": out.stride,
    }


def _vector(
    arch: Arch,
    mode: isa.Mode,
    source: Stream,
    places: Sequence[ScratchBlock],
    rows: int,
    cols: range,
    **flags: Any,
) -> isa.Vector:
    """`places` are those of one operand or two, and of the result."""
    a, b, out = places[0], places[-2], places[-1]
    fields = _tiled(arch, source, out, rows, cols)
    if mode is isa.Mode.PEAK:
        fields["stream_bytes"] = 0
    return isa.Vector(
        **fields,
        **flags,
        mode=mode,
        a=a.address,
        a_stride=a.stride,
        spread_a=a.spread,
        b=b.address,
        b_stride=b.stride,
        spread_b=b.spread,
    )


def passes(
    arch: Arch,
    op: Operation,
    operands: Sequence[ScratchBlock],
    out: ScratchBlock,
    rows: int,
    cols: range,
    resume: bool = False,
) -> Iterator[isa.Instruction]:
    """Yield the vector unit's instructions, as the operation's recipe lists them.

    With `resume`, each row's statistics go on from those of the columns before these.
    """
    streams = iter(op.streams)
    for each in op.recipe.passes:
        if isinstance(each, Inversion):
            epsilon = int(op.node.args[each.epsilon]) if each.epsilon else 0
            yield isa.Invert(rows=rows, root=each.root, epsilon=epsilon)
            continue
        assert each.mode is not None
        places = out if each.rereads_result else operands[0], operands[-1], out
        table, masked = each.looks_up and op.table is not None, each.masked and len(operands) == 2
        flags = {"table": table, "masked": masked, "resume": resume and each.masked}
        yield _vector(arch, each.mode, next(streams), places, rows, cols, **flags)


def product(
    arch: Arch,
    op: Operation,
    places: Sequence[ScratchBlock],
    rows: int,
    cols: range,
    terms: ProductTerms,
    windowed: bool = False,
) -> isa.Matmul:
    """`places` are those of the operands and of the result."""
    source, (a, *stationary, out) = op.streams[-1], places
    fields = _tiled(arch, source, out, rows, cols)
    skipped = stream.tiles_bytes(arch, terms.own.start, source.source)
    fields["stream"] += skipped
    fields["stream_bytes"] -= skipped
    if not terms.finishes:
        fields["stream_bytes"] = stream.tiles_bytes(arch, len(terms.own), source.source)
    b = stationary[0] if stationary else ScratchBlock(0, 0)
    return isa.Matmul(
        **fields,
        a=a.address,
        a_stride=a.stride,
        b=b.address,
        b_stride=b.stride,
        depth=len(terms.own),
        source=source.source,
        table=op.table is not None,
        resume=terms.own.start > 0,
        hold=not terms.finishes,
        scaled=op.recipe is AVERAGE and terms.finishes,
        windowed=windowed,
    )


def halves(arch: Arch, rows: int, cols: int) -> isa.Window:
    """Return the window for a matrix whose left half lies whole before its right half."""
    half = cols // 2
    to_last_tile = half - arch.rows
    return isa.Window(line=rows, run=half, taps=2, tap_step=rows * half - to_last_tile)


def totals(
    arch: Arch, op: Operation, weights: ScratchBlock, out: ScratchBlock, rows: int, terms: range
) -> Iterator[isa.Vector]:
    """Add up the rows of an average's weights. Its result's first column is free to be used."""
    zeros, peaks, unchanged, _ = op.streams
    if terms.start == 0:
        yield _vector(arch, isa.Mode.AFFINE, zeros, (weights, out), rows, range(1))
        yield _vector(arch, isa.Mode.PEAK, peaks, (out, out), rows, range(1))
    places, cols = (weights, weights), range(len(terms))
    yield _vector(arch, isa.Mode.EXP, unchanged, places, rows, cols, resume=terms.start > 0)


def transposes(
    arch: Arch, unchanged: Stream, places: Sequence[ScratchBlock], rows: int, cols: int
) -> Iterator[isa.Matmul]:
    """`places` are those of the matrix, of the identity, and of the result's columns."""
    (x, identity, out), side = places, identity_side(arch)
    for first in range(0, cols, side):
        count, target = min(side, cols - first), out.address + first * out.stride
        yield isa.Matmul(
            **_tiled(arch, unchanged, ScratchBlock(target, out.stride), count, range(rows)),
            a=identity.address,
            a_stride=identity.stride,
            b=x.address + first,
            b_stride=x.stride,
            depth=count,
            source=isa.Source.SCRATCHPAD,
        )


def copies(
    arch: Arch, unchanged: Stream, source: ScratchBlock, out: ScratchBlock, rows: int, cols: int
) -> Iterator[isa.Vector]:
    """Copy a matrix of any height within the scratchpad."""
    for first in range(0, rows, arch.block_rows):
        places = [ScratchBlock(at.address + first * at.stride, at.stride) for at in (source, out)]
        count = min(arch.block_rows, rows - first)
        yield _vector(arch, isa.Mode.MAXIMUM, unchanged, places, count, range(cols))


def maxima(
    arch: Arch, op: Operation, maximum: Maximum, source: int, line: int, looks_up: bool = False
) -> Iterator[isa.Vector]:
    """Pool from the codes at `source` into the line of pixels at `line`."""
    channels, pixels = op.out.cols, len(maximum.pixels)
    out = ScratchBlock(line + maximum.pixels.start * channels, channels)
    so_far, *taps = (ScratchBlock(source + offset, maximum.stride) for offset in maximum.taps)
    for index, tap in enumerate(taps or [so_far], 1):
        places = so_far, tap, out
        table, cols = looks_up and index >= len(taps), range(channels)
        yield _vector(arch, isa.Mode.MAXIMUM, op.streams[-1], places, pixels, cols, table=table)
        so_far = out


def slides(
    arch: Arch,
    op: Operation,
    kernel: Kernel,
    patch: ScratchBlock,
    out: ScratchBlock,
    rows: int,
    cols: range,
) -> Iterator[isa.Instruction]:
    """Slide over a patch. Each instruction that needs another `Window` comes after that."""
    steps = WindowStrides(kernel.slide, patch.stride, rows)
    reading: dict[str, Any] = {"windowed": True, "a_stride": steps.row_stride}
    if kernel.bands is None:
        yield steps.lines()
        offsets = steps.tap_offsets()
        for tap, offset in enumerate(offsets):
            which = min(tap, 1)
            each = op.recipe.passes[which]
            assert isinstance(each, Pass) and each.mode is not None
            yield isa.Vector(
                **_tiled(arch, op.streams[which], out, rows, cols) | reading,
                mode=each.mode,
                table=op.table is not None and tap == len(offsets) - 1,
                a=patch.address + offset,
                b=out.address,
                b_stride=out.stride,
            )
        return
    for sweep in kernel.sweeps:
        yield steps.kernel(arch, kernel.bands, sweep.channel_step)
        # Only a single band is ever cut into blocks of columns.
        own = cols if len(kernel.bands.outputs) == 1 else range(len(sweep.cols))
        source = op.streams[sweep.bands.start]
        place = out._replace(address=out.address + sweep.cols.start)
        yield isa.Matmul(
            **_tiled(arch, source, place, rows, own) | reading,
            a=patch.address + sweep.channel,
            depth=op.depth,
            source=source.source,
            table=op.table is not None,
            largest=kernel.largest,
        )
