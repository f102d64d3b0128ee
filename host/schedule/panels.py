"""Storing long keys and values in panels, so that each piece of them lies together in memory.

A long attention loads its keys and values again for each block of queries, a piece at a time. A
piece is some columns of a wide matrix, so its rows are short and far apart, and the memory loses a
seventh of its time between them. A *panel* is those columns of all rows, stored together.
"""

from collections.abc import Iterator, Sequence

from matloom.spec.core.machine import Machine

from .operation import Operation
from .recipes import TRANSPOSE
from .reuse import piece_shape
from .views import Buffer, Matrix, Origin, Panels

#: With more of the scratchpad than this, an operand leaves too little room for its scores to stay.
_IN_PIECES = 1 / 2


def lay_in_panels(machine: Machine, operations: Sequence[Operation]) -> None:
    """Give panels to the buffers that products will load in pieces."""
    room = machine.scratchpad.codes
    for product in operations:
        if len(product.operands) < 2 or not product.is_stationary(1):
            continue
        matrix, cols, depth = product.operands[1], product.out.cols, product.depth
        buffer, (_, width) = matrix.buffer, piece_shape(machine, cols, depth)
        is_in_pieces = cols * depth > _IN_PIECES * room and product.period * max(cols, depth) > room
        # One that is larger than the scratchpad is never pinned, so only transfers reach it.
        is_in_memory = buffer.size > room and buffer.origin is Origin.COMPUTED
        if not (is_in_pieces and is_in_memory) or buffer.downloaded or buffer.panels:
            continue
        row = matrix.row_stride
        # A piece is either a head's whole share of a row, or a part of a row that has one head.
        lines_up = width < row and depth in (width, row) and buffer.size % row == 0
        if lines_up and all(_follows_rows(each, row) for each in _uses(buffer, operations)):
            buffer.panels = Panels(buffer.size // row, row, width)


def _uses(buffer: Buffer, operations: Sequence[Operation]) -> Iterator[Matrix | None]:
    """Yield each matrix of a buffer as the DMA moves it, or None if it moves in another way."""
    for index in {*buffer.writers, *buffer.readers}:
        operation = operations[index]
        for matrix in (each for each in operation.matrices if each.buffer is buffer):
            is_transposed = operation.recipe is TRANSPOSE and matrix is operation.out
            yield None if operation.kernel else matrix.transposed() if is_transposed else matrix


def _follows_rows(matrix: Matrix | None, row: int) -> bool:
    """Tell a matrix each of whose rows lies within one of its buffer's, the next in the next."""
    if matrix is None or matrix.gather or matrix.col_stride != 1 or matrix.row_stride != row:
        return False
    if any(stride == row for _, stride in matrix.row_axes[:-1]):
        return False  # Windows that overlap could be taken for heads, and be moved side by side.
    sideways = sum((size - 1) * stride for size, stride in matrix.row_axes if stride % row)
    return matrix.offset % row + sideways + matrix.cols <= row
