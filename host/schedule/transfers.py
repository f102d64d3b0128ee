"""The DMA instructions that move a block of a matrix between memory and a dense tile."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from matloom.spec import isa

from .views import Buffer, Matrix

#: Most codes in one instruction. Short transfers let an urgent one go ahead of a prefetch.
PIECE = 4096


class _Axis(NamedTuple):
    length: int
    #: In codes.
    memory_stride: int
    tile_stride: int


class Transfers(NamedTuple):
    """Writes the loads and stores of one stage. A tile is given by its address and its width."""

    addresses: Mapping[Buffer, int]
    piece: int = PIECE

    def load(
        self, matrix: Matrix, rows: range, cols: range, tile: int, width: int
    ) -> Iterator[isa.Load]:
        if matrix.gather:
            for fields in self._listed(matrix, rows, cols, tile, width):
                yield isa.Load(**fields, narrow=matrix.gather.narrow)
            return
        for run in matrix.runs(rows):
            memory = self.addresses[matrix.buffer] + 2 * matrix.at(run.start, cols.start)
            scratch = tile + (run.start - rows.start) * width
            outer = _Axis(len(run), matrix.row_stride, width)
            inner = _Axis(len(cols), matrix.col_stride, 1)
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
                for fields in self._pieces(source, target, outer, together, inner.tile_stride):
                    col_stride = inner.tile_stride if fields["cols"] > 1 else 1
                    yield isa.Load(**fields, col_stride=col_stride)

    def store(
        self, matrix: Matrix, rows: range, cols: range, tile: int, width: int
    ) -> Iterator[isa.Store]:
        if matrix.gather:
            for fields in self._listed(matrix, rows, cols, tile, width):
                yield isa.Store(**fields)
            return
        for run in matrix.runs(rows):
            memory = self.addresses[matrix.buffer] + 2 * matrix.at(run.start, cols.start)
            scratch = tile + (run.start - rows.start) * width
            outer = _Axis(len(run), matrix.row_stride, width)
            for fields in self._pieces(memory, scratch, outer, len(cols), 1):
                yield isa.Store(**fields)

    def _pieces(
        self, memory: int, scratch: int, outer: _Axis, cols: int, col_stride: int
    ) -> Iterator[dict[str, Any]]:
        rows, pitch, row_stride = outer
        if pitch == cols and row_stride == cols * col_stride:
            rows, cols = 1, rows * cols
        step = max(1, self.piece // cols)
        for row in range(0, rows, step):
            count = min(step, rows - row)
            for col in range(0, cols, self.piece):
                yield {
                    "memory": memory + 2 * (row * pitch + col),
                    "pitch": 2 * pitch if count > 1 else 0,
                    "scratch": scratch + row * row_stride + col * col_stride,
                    "row_stride": row_stride if count > 1 else 0,
                    "rows": count,
                    "cols": min(self.piece, cols - col),
                }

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
