"""Loading a state's values as they lie, and transposing them on the array.

Generation keeps its values with a row for each token, and the array needs them by columns. A load
that transposes takes a cycle a code, and leaves the memory idle for much of that time. Where a
stage has room and its array has time, the values instead arrive piece by piece in two *staging*
slots, from which the array transposes them into their tile, as in `transposing`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matloom.spec.core import isa
from matloom.spec.core.stream import ceil_div

from . import instructions
from .constants import Constants
from .effort import StageTime, transfer
from .instructions import ScratchBlock
from .operation import Operation
from .stages import Stage
from .timing import timing_of
from .transfers import Transfers
from .transposing import identity_side
from .views import Buffer, Matrix, Origin

#: A tile goes in this many pieces if there is room. Nothing hides the last one's transposition.
_PIECES = 4
#: A piece has at least this many of the array's groups, or its instructions cost what it saves.
_LEAST_GROUPS = 2


class Staging(NamedTuple):
    """The top of a stage's room: an identity matrix, and then two slots."""

    constants: Constants
    #: The tile that is filled this way.
    tile: int
    address: int
    #: The tokens in a piece.
    tokens: int

    def loads(
        self, transfers: Transfers, values: Matrix, rows: range, cols: range, tile: ScratchBlock
    ) -> Iterator[tuple[isa.Instruction, Buffer | None]]:
        """Yield the instructions that fill the tile, each with the buffer that it loads."""
        arch, unchanged = self.constants.arch, self.constants.identity
        side, channels = identity_side(arch), len(rows)
        identity = ScratchBlock(self.address, side)
        by_tokens = Matrix(
            values.buffer,
            values.at(rows.start, 0),
            ((values.cols, values.col_stride),),
            channels,
            1,
        )
        for turn, first in enumerate(range(0, len(cols), self.tokens)):
            tokens = cols[first : first + self.tokens]
            slot = self.address + side * side + turn % 2 * self.tokens * channels
            for load in transfers.load(by_tokens, tokens, range(channels), slot, channels):
                yield load, values.buffer
            places = (
                ScratchBlock(slot, channels),
                identity,
                ScratchBlock(tile.address + first, tile.stride),
            )
            for product in instructions.transposes(arch, unchanged, places, len(tokens), channels):
                yield product, None

    def identity_load(self) -> tuple[isa.Load, Buffer]:
        codes, memory = identity_side(self.constants.arch) ** 2, self.constants.identity_matrix
        assert memory is not None
        load = isa.Load(memory=memory, scratch=self.address, cols=codes)
        return load, Buffer("identity", codes, Origin.CONSTANT, memory)


def staging_of(constants: Constants, stage: Stage, members: Sequence[Operation]) -> Staging | None:
    """Return how a stage should stage its values, if it has any, and if that saves time."""
    index = next(_tiles_of_values(stage, members), None)
    if index is None or constants.identity_matrix is None:
        return None
    arch, outline, block = constants.arch, stage.outline, stage.tiling.block
    timing, side, tile = timing_of(arch), identity_side(arch), outline.tiles[index]
    channels, tokens = block.shape(tile)
    spare = stage.room - stage.tiling.room - side * side
    wanted = max(ceil_div(tokens, _PIECES * arch.cols), _LEAST_GROUPS)
    groups = min(wanted, spare // (2 * channels * arch.cols))
    if groups < _LEAST_GROUPS:
        return None

    piece = groups * arch.cols
    products = ceil_div(tokens, piece) * ceil_div(channels, side)
    part = min(side, channels)
    on_the_array = products * timing.matmul(part, piece, part, isa.Source.SCRATCHPAD, True).cycles
    plain = timing.transfer(1, channels * tokens, False).cycles + products * timing.fetch.cycles
    if max(plain, on_the_array) >= transfer(timing, channels, tokens, tile.source, False).cycles:
        return None
    busy = (
        StageTime(timing, outline, block).computing + outline.rows // outline.period * on_the_array
    )
    if busy >= stage.tiling.cycles:
        return None
    return Staging(constants, index, stage.room - side * side - 2 * piece * channels, piece)


def _tiles_of_values(stage: Stage, members: Sequence[Operation]) -> Iterator[int]:
    """Yield the tiles that hold a whole stationary operand, which a state has by columns."""
    for operation, accesses in zip(members, stage.accesses, strict=True):
        last = len(operation.operands) - 1
        matrix, tile = operation.operands[last], accesses[last].tile
        if not operation.is_stationary(last) or matrix.buffer.origin is not Origin.STATE:
            continue
        is_by_columns = matrix.row_stride == 1 < matrix.col_stride
        is_one_run = matrix.run == operation.out.cols and not matrix.gather
        if is_by_columns and is_one_run and tile is not None and stage.outline.tiles[tile].periodic:
            yield tile
