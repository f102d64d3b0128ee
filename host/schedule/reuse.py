"""Ways to make a stage's tiles take less room, so that its blocks can have more rows."""

from collections.abc import Sequence

from matloom.spec.core.machine import Machine
from matloom.spec.core.stream import ceil_div

from .operation import Operation
from .outline import Access, Extent, Tile
from .recipes import TRANSPOSE, Worker
from .views import Pins

#: A layer with no more groups of the array's columns than this is not worth cutting into strips.
_FEW_GROUPS = 6
#: A piece of a stationary operand takes about this share of the scratchpad.
_PIECE_SHARE = 1 / 32

#: For each operation of a stage: its operands, then its result.
Accesses = list[list[Access]]


def narrow_to_strips(
    machine: Machine,
    members: Sequence[Operation],
    pins: Pins,
    tiles: Sequence[Tile],
    accesses: Accesses,
    tight: bool,
) -> tuple[list[Tile], Accesses]:
    """Let layers make their results a strip of the columns at a time, in one narrow tile.

    A layer that only updates a residual takes turns with that update. If room is `tight`, a layer
    whose result is only stored, or only transposed, also does that with each strip.
    """
    tiles, narrowed = list(tiles), []
    for step, layer in enumerate(members):
        write = accesses[step][-1]
        is_wide = layer.out.cols > _FEW_GROUPS * machine.compute.array.cols
        if not (layer.recipe.weights and is_wide) or layer.kernel or write.tile is None:
            continue
        last = tiles[write.tile].last
        # A layer of few terms keeps the lanes so busy that no update could pass under it.
        is_deep = layer.depth > machine.compute.array.rows * machine.compute.beats
        # A layer on its own gets the same from blocks of columns.
        if last == step and tight and write.moves and len(members) > 1:
            narrowed.append(write.tile)
        if last != step + 1 or write.moves or layer.out not in members[last].operands:
            continue
        if members[last].recipe is TRANSPOSE and tight:
            narrowed += [t for t in (write.tile, accesses[last][-1].tile) if t is not None]
        elif (tight or is_deep) and _updates_a_residual(members, step, pins, tiles, accesses):
            narrowed.append(write.tile)
        else:
            continue
        # The layer reads its operand again, after the next operation has had its first turn.
        if (read := accesses[step][0].tile) is not None:
            tiles[read] = tiles[read]._replace(last=max(tiles[read].last, last))

    homes = list(range(len(tiles)))
    if narrowed:
        first, last = tiles[narrowed[0]].first, tiles[narrowed[-1]].last
        stored = any(tiles[index].stored for index in narrowed)
        tiles[narrowed[0]] = Tile(
            Extent.ROWS, Extent.STRIP, first, last, False, stored, partial=True
        )
        homes = [narrowed[0] if index in narrowed else index for index in homes]
    return _without_guests(tiles, homes, accesses)


def _updates_a_residual(
    members: Sequence[Operation], step: int, pins: Pins, tiles: Sequence[Tile], accesses: Accesses
) -> bool:
    """Tell whether the operation after a layer writes over codes that the layer does not touch."""
    layer, update = members[step : step + 2]
    (source, strip), (*reads, write) = accesses[step], accesses[step + 1]
    if not update.recipe.elementwise or None not in (layer.table, update.table):
        return False  # Two tables would swap for every strip.
    if any(m != layer.out for m in update.operands if m.buffer is layer.out.buffer):
        return False
    if write.tile is None:
        # The first strip must not overwrite what the layer reads for the second.
        return pins.get(layer.operands[0].buffer) != pins[update.out.buffer]
    others = {read.tile for read in reads} - {strip.tile}
    return source.tile not in others - {None} and any(
        _can_take_over(tiles[other], tiles[write.tile], step + 1)
        and _may_overwrite(update, reads, other)
        for other in others
        if other is not None
    )


def cut_into_pieces(
    machine: Machine, members: Sequence[Operation], tiles: Sequence[Tile], accesses: Accesses
) -> list[Tile]:
    """Have each block load a large stationary operand again, in pieces, while the array works.

    That costs traffic, but leaves the scratchpad to a long attention's scores.
    """
    tiles = list(tiles)
    for operation, (*reads, _) in zip(members, accesses, strict=True):
        index = reads[-1].tile
        if index is None or not tiles[index].large:
            continue
        if operation.operands[-1].col_stride != 1:
            continue  # A load that transposes is too slow to repeat.
        cols, depth = piece_shape(machine, tiles[index].height, tiles[index].width)
        tiles[index] = tiles[index]._replace(height=cols, width=depth, large=False, partial=True)
    return tiles


def piece_shape(machine: Machine, cols: int, depth: int) -> tuple[int, int]:
    """Return the columns and the terms of a piece of a stationary operand."""
    array, codes = machine.compute.array, int(_PIECE_SHARE * machine.scratchpad.codes)
    if groups := codes // (array.cols * depth):
        return min(cols, groups * array.cols), depth
    # The accumulators hold a sum from piece to piece for one group of columns only.
    cols = min(cols, array.cols)
    pieces = ceil_div(cols * depth, codes)
    return cols, min(depth, ceil_div(depth, pieces * array.rows) * array.rows)


def work_in_place(
    members: Sequence[Operation], tiles: Sequence[Tile], accesses: Accesses
) -> tuple[list[Tile], Accesses]:
    """Let each result take over the tile of an operand that dies with its operation."""
    tiles = list(tiles)
    #: For each tile, the one whose room it uses: at first, itself.
    homes = list(range(len(tiles)))
    for step, operation in enumerate(members):
        *reads, write = accesses[step]
        if write.tile is None:
            continue
        new = tiles[write.tile]
        for read in reads:
            if read.tile is None:
                continue
            old = tiles[homes[read.tile]]
            if _can_take_over(old, new, step) and _may_overwrite(operation, reads, read.tile):
                homes[write.tile] = homes[read.tile]
                tiles[homes[read.tile]] = old._replace(
                    last=new.last, stored=new.stored, target=new.target
                )
                break
    return _without_guests(tiles, homes, accesses)


def _can_take_over(old: Tile, new: Tile, step: int) -> bool:
    dies_here = old.last == step and not (old.stored or old.partial or old.heads > 1)
    return dies_here and (old.height, old.width, 1) == (new.height, new.width, new.heads)


def _may_overwrite(operation: Operation, reads: Sequence[Access], tile: int) -> bool:
    """Tell whether each code of the result would replace just the code that it is made from."""
    for index, read in enumerate(reads):
        if read.tile != tile:
            continue
        if index >= operation.recipe.overwrites:
            return False
        if operation.recipe.unit is Worker.DMA and read.moves:
            continue  # The load has put the codes in the result's shape.
        matrix = operation.operands[index]
        if matrix.cols != operation.out.cols or matrix.col_stride == 0:
            return False
    return True


def _without_guests(
    tiles: Sequence[Tile], homes: Sequence[int], accesses: Accesses
) -> tuple[list[Tile], Accesses]:
    """Drop the tiles that moved into another, and number the rest again."""
    kept = [index for index, home in enumerate(homes) if home == index]
    numbers = [kept.index(home) for home in homes]

    def renumbered(access: Access) -> Access:
        return access if access.tile is None else Access(numbers[access.tile], *access[1:])

    return [tiles[index] for index in kept], [list(map(renumbered, row)) for row in accesses]
