"""Where codes live: buffers, strided views of them, and views seen as matrices."""

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Origin(enum.Enum):
    """Where a buffer's codes come from."""

    CONSTANT = enum.auto()
    #: Written by the host before each run.
    UPLOAD = enum.auto()
    COMPUTED = enum.auto()
    #: At a fixed address, where it outlives the program.
    STATE = enum.auto()


class Panels(NamedTuple):
    """A matrix that is stored `width` columns at a time. Its views know nothing of that."""

    rows: int
    cols: int
    width: int

    def parts(self, offset: int, count: int) -> Iterator[tuple[range, int, int]]:
        """Cut some codes of a row by panel. Yield which they are, their offset, and its width."""
        row, first = divmod(offset, self.cols)
        assert first + count <= self.cols, "the codes lie in one row"
        for edge in range(first - first % self.width, first + count, self.width):
            width = min(self.width, self.cols - edge)
            start, stop = max(edge, first), min(edge + width, first + count)
            stored_at = edge * self.rows + row * width + start - edge
            yield range(start - first, stop - first), stored_at, width


@dataclass(eq=False)
class Buffer:
    """`size` consecutive codes, which a `Placement` puts in memory or in the scratchpad."""

    name: str
    size: int
    origin: Origin = Origin.COMPUTED
    #: Where a constant or a state lies in memory.
    fixed_address: int | None = None
    #: Whether the host reads it after the run.
    downloaded: bool = False
    #: How it lies in memory, if not in order.
    panels: Panels | None = None
    #: The operations that write it and read it, by position.
    writers: list[int] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)

    @cached_property
    def stand_in(self) -> NDArray[np.uint8]:
        """A byte for each code, never touched: NumPy works out views' offsets and strides on it."""
        return np.empty(self.size, np.uint8)


#: The address in the scratchpad of each buffer that stays there from stage to stage.
Pins = Mapping[Buffer, int]


class View(NamedTuple):
    """A tensor: some of a buffer's codes, in any order that strides can describe."""

    buffer: Buffer
    #: A NumPy view of `buffer.stand_in`.
    array: NDArray[np.uint8]

    @classmethod
    def whole(cls, buffer: Buffer, shape: tuple[int, ...]) -> "View":
        return cls(buffer, buffer.stand_in.reshape(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def offset(self) -> int:
        return int(self.array.ctypes.data - self.buffer.stand_in.ctypes.data)

    def through(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> "View":
        """Apply a NumPy function that returns a view."""
        return View(self.buffer, function(self.array, *args, **kwargs))

    def matrix(self) -> "Matrix":
        shape, strides = self.array.shape or (1,), self.array.strides or (1,)
        axes: list[tuple[int, int]] = []
        for size, stride in zip(shape[:-1], strides[:-1], strict=True):
            if size > 1 and axes and axes[-1][1] == size * stride:
                axes[-1] = (axes[-1][0] * size, stride)
            elif size > 1:
                axes.append((size, stride))
        col_stride = strides[-1] if shape[-1] > 1 else 1
        return Matrix(self.buffer, self.offset, tuple(axes) or ((1, 0),), shape[-1], col_stride)


class Gather(NamedTuple):
    """Rows whose places the host lists. A row lies in pieces of `piece_cols` codes."""

    offsets: Buffer
    narrow: bool
    piece_cols: int
    #: Bytes from the row's place to each of its pieces.
    piece_starts: tuple[int, ...] = (0,)


class Matrix(NamedTuple):
    """A view with its leading axes flattened into rows."""

    buffer: Buffer
    offset: int
    #: The size and stride of each leading axis that could not be merged with the next.
    row_axes: tuple[tuple[int, int], ...]
    cols: int
    col_stride: int
    gather: Gather | None = None

    @property
    def run(self) -> int:
        """Rows come in runs of this many, `row_stride` apart."""
        return self.row_axes[-1][0]

    @property
    def row_stride(self) -> int:
        return self.row_axes[-1][1]

    def at(self, row: int, col: int) -> int:
        """Return the offset of a code in the buffer."""
        offset = self.offset + col * self.col_stride
        for size, stride in reversed(self.row_axes):
            row, index = divmod(row, size)
            offset += index * stride
        return offset

    def transposed(self) -> "Matrix":
        """Only for a matrix whose rows are one run."""
        axes = ((self.cols, self.col_stride),)
        return self._replace(row_axes=axes, cols=self.run, col_stride=self.row_stride)

    def runs(self, rows: range) -> Iterator[range]:
        """Split `rows` into ranges that are evenly spaced in the buffer."""
        start = rows.start
        while start < rows.stop:
            stop = min(rows.stop, (start // self.run + 1) * self.run)
            yield range(start, stop)
            start = stop
