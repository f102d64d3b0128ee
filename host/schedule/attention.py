"""What the steps of an attention can save, when they follow each other in one stage."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from matloom.spec.core.machine import Machine

from .operation import Operation
from .outline import Access, Extent, Outline, Tile
from .recipes import EXPONENTIALS, Worker
from .views import Matrix

#: With more queries than this, a head's products take longer than its transfers.
_SHORT_TEXT = 96
#: The codes of a row that the ECPIX-5's memory moves at nine tenths of its best rate.
_LONG_ROW = 128


def leaves_totals(softmax: Operation, product: Operation) -> bool:
    """Tell whether an operation leaves in the core the totals that the next one divides by."""
    return softmax.recipe is EXPONENTIALS and product.operands[0] == softmax.out


def causal_steps(members: Sequence[Operation], span: range) -> dict[int, Extent]:
    """Return the steps that can leave out the keys after a block's last query, and their side.

    They are a causal softmax, the product with the values after it, and before it the steps that
    make its scores. Nothing else may read what they leave unwritten.
    """

    def feeds_only_the_next(step: int) -> bool:
        out, reader = members[step].out, members[step + 1]
        reads = [matrix for matrix in reader.operands if matrix.buffer is out.buffer]
        is_private = set(out.buffer.readers) == {span.start + step + 1}
        return is_private and not out.buffer.downloaded and reads == [out]

    steps: dict[int, Extent] = {}
    for step, (softmax, product) in enumerate(pairwise(members)):
        if not (softmax.causal and _is_product(product) and feeds_only_the_next(step)):
            continue
        if product.operands[0] != softmax.out or product.period != softmax.out.cols:
            continue
        steps |= {step: Extent.COLS, step + 1: Extent.DEPTH}
        for earlier in reversed(range(step)):
            operation = members[earlier]
            scores = operation.recipe.elementwise or _is_product(operation)
            if not scores or earlier in steps or not feeds_only_the_next(earlier):
                break
            steps[earlier] = Extent.COLS
            if _is_product(operation):
                break
    return steps


def strips_of_scores(outline: Outline, accesses: Sequence[Sequence[Access]]) -> dict[int, int]:
    """Return the tiles of scores that lie strip after strip, and the columns of a strip.

    Where keys and values come in pieces, the products wait for memory. A strip holds the scores
    for one piece of the values. Its peaks can then be found while the next keys load, and its
    exponentials used while the next are made.
    """
    strips = {}
    for step, softmax in enumerate(outline.works[1:-1], 1):
        scores, average = outline.works[step - 1], outline.works[step + 1]
        if softmax.recipe is not EXPONENTIALS or average.totals:
            continue
        uses = accesses[step - 1][-1], accesses[step][0], accesses[step][-1], accesses[step + 1][0]
        index = uses[0].tile
        if index is None or any(use != Access(index) for use in uses):
            continue
        tile = outline.tiles[index]
        is_private = (tile.first, tile.last) == (step - 1, step + 1)
        in_pieces = scores.part_cols > 0 and 0 < average.part_depth < average.depth
        if is_private and in_pieces and tile.vector and scores.uniform and softmax.uniform:
            strips[index] = average.part_depth
    return strips


def join_heads(
    machine: Machine,
    members: Sequence[Operation],
    period: int,
    tiles: Sequence[Tile],
    accesses: Sequence[Sequence[Access]],
) -> list[Tile] | None:
    """Let the products of a short attention move several heads at once, if they lie side by side.

    One head's rows are so short that the memory would spend much of its time between them.
    """
    if period > min(_SHORT_TEXT, machine.compute.block_rows):
        return None
    uses = Counter(access.tile for row in accesses for access in row)
    joined = list(tiles)
    for operation, row in zip(members, accesses, strict=True):
        if not _is_product(operation) or operation.period != period:
            continue
        for index, (matrix, access) in enumerate(zip(operation.matrices, row, strict=True)):
            if not access.moves or access.tile is None or uses[access.tile] > 1:
                continue
            rows = operation.out.cols if operation.is_stationary(index) else period
            if not tiles[access.tile].large and (heads := _neighbours(matrix, rows)) > 1:
                joined[access.tile] = tiles[access.tile]._replace(heads=heads, periodic=False)
    return joined if joined != list(tiles) else None


def _neighbours(matrix: Matrix, rows: int) -> int:
    """Return how many heads of so many rows to move at once."""
    if len(matrix.row_axes) < 2 or matrix.gather or matrix.col_stride != 1 or not matrix.row_stride:
        return 1
    heads, stride = matrix.row_axes[-2]
    if matrix.run != rows or stride != matrix.cols:
        return 1
    counts = range(1, max(_LONG_ROW // matrix.cols, 1) + 1)
    return max(count for count in counts if heads % count == 0)


def _is_product(operation: Operation) -> bool:
    return operation.recipe.unit is Worker.ARRAY and not operation.recipe.weights
