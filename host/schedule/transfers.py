"""The DMA instructions that move a block of a matrix between memory and a dense tile."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from matloom.spec.core import isa

from .views import Buffer, Matrix

#: Most codes in one instruction. Short transfers let an urgent one go ahead of a prefetch.
PIECE = 4096


class Span(NamedTuple):
    """One axis of what a transfer moves."""

    length: int
    #: In codes.
    memory_stride: int
    tile_stride: int


class Transfers(NamedTuple):
    """Writes the loads and stores of one stage. A tile is given by its address and its width."""

    addresses: Mapping[Buffer, int]

    def load(
        self, matrix: Matrix, rows: range, cols: range, tile: int, width: int
    ) -> Iterator[isa.Load]:
        if matrix.gather:
            for fields in self._listed(matrix, rows, cols, tile, width):
                yield isa.Load(**fields, narrow=matrix.gather.narrow)
            return
        for memory, scratch, outer, inner in self._blocks(matrix, rows, cols, tile, width):
            # The DMA reads consecutive codes along its inner axis, and so transposes if that is
            # the rows'. If neither axis is consecutive, the shorter one takes an instruction for
            # each of its codes.
            scattered = inner.memory_stride != 1 and inner.length > 1
            if scattered and (outer.memory_stride == 1 or outer.length < inner.length):
                outer, inner = inner, outer
            together = inner.length if inner.memory_stride == 1 else 1
            for index in range(0, inner.length, together):
                source = memory + 2 * index * inner.memory_stride
                target = scratch + index * inner.tile_stride
                for fields in _pieces(source, target, outer, together, inner.tile_stride):
                    col_stride = inner.tile_stride if fields["cols"] > 1 else 1
                    yield isa.Load(**fields, col_stride=col_stride)

    def store(
        self, matrix: Matrix, rows: range, cols: range, tile: int, width: int
    ) -> Iterator[isa.Store]:
        if matrix.gather:
            for fields in self._listed(matrix, rows, cols, tile, width):
                yield isa.Store(**fields)
            return
        for memory, scratch, outer, inner in self._blocks(matrix, rows, cols, tile, width):
            for fields in _pieces(memory, scratch, outer, inner.length, 1):
                yield isa.Store(**fields)

    def _blocks(
        self, matrix: Matrix, rows: range, cols: range, tile: int, width: int
    ) -> Iterator[tuple[int, int, Span, Span]]:
        """Yield the parts that are evenly spaced: where each starts on both sides, and its axes."""
        start, panels = self.addresses[matrix.buffer], matrix.buffer.panels
        for run in matrix.runs(rows):
            offset = matrix.at(run.start, cols.start)
            scratch = tile + (run.start - rows.start) * width
            whole = range(len(cols)), offset, matrix.row_stride
            for part, stored_at, pitch in panels.parts(offset, len(cols)) if panels else [whole]:
                outer, inner = Span(len(run), pitch, width), Span(len(part), matrix.col_stride, 1)
                yield start + 2 * stored_at, scratch + part.start, outer, inner

    def _listed(
        self, matrix: Matrix, rows: range, cols: range, tile: int, width: int
    ) -> Iterator[dict[str, Any]]:
        assert matrix.gather
        offsets, narrow, piece_cols, piece_starts = matrix.gather
        start, code_bytes = self.addresses[matrix.buffer], 1 if narrow else 2
        for col in range(cols.start, cols.stop, piece_cols):
            piece, inside = divmod(col, piece_cols)
            yield {
                "gather": True,
                "memory": start + piece_starts[piece] + inside * code_bytes,
                "pitch": self.addresses[offsets] + 4 * rows.start,
                "scratch": tile + col - cols.start,
                "row_stride": width if len(rows) > 1 else 0,
                "rows": len(rows),
                "cols": min(piece_cols, cols.stop - col),
            }


def box(memory: int, scratch: int, spans: Sequence[Span]) -> Iterator[isa.Load]:
    """Load codes that lie along any number of axes, with as few instructions as will do."""
    axes: list[Span] = []
    for span in (each for each in spans if each.length > 1):
        whole = span.length * span.memory_stride, span.length * span.tile_stride
        if axes and axes[-1][1:] == whole:
            span = span._replace(length=span.length * axes.pop().length)
        axes.append(span)
    # An instruction reads consecutive codes along one axis, and steps along one more.
    consecutive = [axis for axis in axes if axis.memory_stride == 1]
    inner = consecutive[-1] if consecutive else Span(1, 1, 1)
    others = sorted((axis for axis in axes if axis is not inner), key=lambda axis: axis.length)
    *looped, outer = others or [Span(1, 0, 0)]
    for place in np.ndindex(*(axis.length for axis in looped)):
        steps = list(zip(place, looped, strict=True))
        source = memory + 2 * sum(index * axis.memory_stride for index, axis in steps)
        target = scratch + sum(index * axis.tile_stride for index, axis in steps)
        for fields in _pieces(source, target, outer, inner.length, inner.tile_stride):
            yield isa.Load(**fields, col_stride=inner.tile_stride if fields["cols"] > 1 else 1)


def _pieces(
    memory: int, scratch: int, outer: Span, cols: int, col_stride: int
) -> Iterator[dict[str, Any]]:
    rows, pitch, row_stride = outer
    if pitch == cols and row_stride == cols * col_stride:
        rows, cols = 1, rows * cols
    step = max(1, PIECE // cols)
    for row in range(0, rows, step):
        count = min(step, rows - row)
        for col in range(0, cols, PIECE):
            yield {
                "memory": memory + 2 * (row * pitch + col),
                "pitch": 2 * pitch if count > 1 else 0,
                "scratch": scratch + row * row_stride + col * col_stride,
                "row_stride": row_stride if count > 1 else 0,
                "rows": count,
                "cols": min(PIECE, cols - col),
            }
