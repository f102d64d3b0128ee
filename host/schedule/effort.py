"""The cycles of a stage at one block size, from the costs of its instructions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from matloom.spec.core.isa import Mode, Source, Unit
from matloom.spec.core.machine import MAX_BURST
from matloom.spec.core.stream import ceil_div

from .outline import Block, Doubling, Extent, Outline, Spacing, Tile, Work
from .recipes import AVERAGE, Inversion, Worker
from .sliding.geometry import Slide
from .timing import Cost, Timing
from .transposing import identity_side

#: The exponent of a soft maximum. With it, two equally busy resources cost 2% more than one.
_SOFTNESS = 32
#: An image's first lines are ready early. On ResNet-18, the stage before hides half of their load.
_EXPOSED_PATCH = 0.5


class Effort(NamedTuple):
    """What one operation takes in one block, with the fetch of its instructions."""

    #: How much later the block ends for it, if no other block is worked on meanwhile.
    cycles: float
    port: float
    costs: tuple[Cost, ...]
    #: The stores of its parts, which pass under the parts that follow.
    stores: tuple[Cost, ...] = ()


class _Counts(NamedTuple):
    """The number of blocks down a stage's rows, across its columns and along its sums."""

    down: int
    across: int
    deep: int


class StageTime:
    """The time of a stage whose blocks have one size."""

    def __init__(self, timing: Timing, outline: Outline, block: Block) -> None:
        self._timing, self._outline, self._block = timing, outline, block
        first, unbroken = outline.works[0], outline.unbroken_rows(block)
        in_a_run = ceil_div(unbroken, block.rows)
        self._counts = counts = _Counts(
            outline.rows // unbroken * in_a_run,
            ceil_div(first.cols, block.cols) if block.cols else 1,
            ceil_div(first.depth, block.depth) if block.depth else 1,
        )
        self._blocks = blocks = counts.down * counts.across * counts.deep
        #: The share of a causal attention's keys that a block needs, on average.
        self._visible = (in_a_run + 1) / (2 * in_a_run)
        #: What each operation takes, in a block of average size.
        self.efforts = self._efforts(ceil_div(outline.rows, counts.down))

        table, fetch = timing.table, timing.fetch
        tables = outline.tables * table.cycles
        #: One block from its first instruction to its last, and its share of the busiest unit.
        self._chain = sum(effort.cycles for effort in self.efforts) + tables
        self._busy = timing.side_by_side(c for e in self.efforts for c in e.costs) + tables
        port = sum(effort.port for effort in self.efforts)
        # When the port is busy, an instruction's fetch waits behind half a burst on average.
        self._port = blocks * (port + outline.tables * (table.port + fetch.port) + MAX_BURST / 2)
        #: The DMA's time for whole tiles and for parts, and how much of it nothing can hide.
        self._dma = self._part_dma = self._exposed = 0.0
        #: What it takes besides if no tile is doubled.
        self._reloading = 0.0
        #: For each tile, the DMA's time in an average block.
        self._moving = []
        for tile in outline.tiles:
            before = self._dma
            if (tile.loaded or tile.stored) and not tile.partial:
                self._add_transfers(tile)
            self._moving.append((self._dma - before) / blocks)
        for store in (store for effort in self.efforts for store in effort.stores):
            self._part_dma += blocks * (store.cycles + fetch.port)
            self._port += blocks * (store.shared_port + fetch.port)
        # The last strip is cut into narrower and narrower ones, which hides half of its store.
        self._last_part = sum(store.cycles for store in self.efforts[-1].stores[-1:]) / 2

    @property
    def computing(self) -> float:
        """The cycles of the busiest unit that computes."""
        return self._blocks * self._busy

    @property
    def floor(self) -> float:
        """Fewer cycles than this are out of reach, however the blocks overlap."""
        return max(self.computing, self._port)

    def cycles(self, doubling: Doubling) -> float:
        timing, blocks, block = self._timing, self._blocks, self._block
        # The first stream is fetched ahead of the loads that its instruction waits for.
        streams = (effort.costs[0].port for effort in self.efforts if effort.costs)
        ahead = min(next(filter(None, streams), 0), timing.machine.prefetch.words)
        ends = (ahead if self._dma else 0) + self._last_part
        if doubling is Doubling.NONE:
            serial = blocks * self._chain + self._dma + self._reloading + ends
            if block.halved:
                serial -= (blocks - 1) * self._after_the_last_product()
            return _soft_maximum(serial, self._port) if block.halved or self._part_dma else serial
        period = max(self._busy, self._longest_hold(doubling))
        compute = (blocks - 1) * period + self._chain + self._exposed + ends
        if doubling is Doubling.APART:
            compute += self._waiting_for_rows()
        moving = max(self._dma + self._part_dma, self._port)
        return _soft_maximum(compute, moving) + timing.fetch.cycles

    def _efforts(self, rows: int) -> list[Effort]:
        timing, (_, across, deep), found = self._timing, self._counts, list[Effort]()
        for work in self._outline.works:
            if work.part_cols == Extent.STRIP:
                work = work._replace(part_cols=self._block.strip)
            if work.keys is Extent.DEPTH:
                work = work._replace(depth=self._shortened(work.depth))
            elif work.keys is Extent.COLS:
                work = work._replace(cols=self._shortened(work.cols))
            effort = _effort(timing, work, rows, across, deep)
            if work.follows:
                # Each strip but the last is worked on while the array makes the next.
                together = timing.side_by_side([*found[-1].costs, *effort.costs[:-1]])
                cycles = max(together - found[-1].cycles, 0) + effort.costs[-1].cycles
                effort = effort._replace(cycles=cycles)
            found.append(effort)
        return found

    def _shortened(self, keys: int) -> int:
        return max(1, round(keys * self._visible))

    def _transfer(self, tile: Tile, store: bool) -> Cost:
        height, width = self._block.shape(tile)
        work = self._outline.works[tile.first]
        if work.keys and work.recipe.unit is Worker.VECTOR and not store:
            width = self._shortened(width)
        if tile.slide and not store:
            line, _, channel = tile.slide.strides
            spread = not tile.slide.has_dense_lines and channel != 1
            return self._timing.transfer(height, width, False, spread=spread, pitch=2 * line)
        return transfer(self._timing, height, width, tile.target if store else tile.source, store)

    def _add_transfers(self, tile: Tile) -> None:
        outline, (down, across, deep) = self._outline, self._counts
        last_step = len(outline.works) - 1
        # Nothing hides the first block's first loads, or the last block's last store.
        if tile.heads > 1:
            exposed = tile.last == last_step if tile.stored else tile.first == 0
            self._add(self._transfer(tile, tile.stored), down // tile.heads, exposed)
            return
        if tile.permanent:
            self._add(self._transfer(tile, False), 1, exposed=tile.first == 0)
        elif outline.stays_for_a_period(tile, self._block):
            periods = outline.rows // outline.period
            # Only the stage's other operations can hide the load of its one slot.
            self._add(self._transfer(tile, False), periods, periods if last_step == 0 else 1)
        elif tile.loaded:
            loads = down if tile.lasting and deep == 1 else self._blocks
            cost = self._transfer(tile, False)
            if tile.periodic:
                # It keeps its codes from block to block, but only in room of its own.
                periods = outline.rows // outline.period
                self._reloading += (loads - periods) * (cost.cycles + self._timing.fetch.port)
                loads = periods
            share = _EXPOSED_PATCH if tile.slide and down > 1 else 1
            self._add(cost, loads, exposed=share if tile.first == 0 else 0)
        if tile.stored:
            self._add(self._transfer(tile, True), down * across, exposed=tile.last == last_step)

    def _add(self, transfer: Cost, count: int, exposed: float) -> None:
        fetch = self._timing.fetch
        self._dma += count * (transfer.cycles + fetch.port)
        self._port += count * (transfer.shared_port + fetch.port)
        self._exposed += exposed * transfer.cycles

    def _longest_hold(self, doubling: Doubling) -> float:
        """Return the longest time for which a block keeps some room from the next block."""
        outline, block = self._outline, self._block
        starts = [0, *accumulate(effort.cycles for effort in self.efforts)]
        #: Of each tile with one slot of its own: how long it is in use, and how long it moves.
        single, shared = [], []
        for tile, moving in zip(outline.tiles, self._moving, strict=True):
            count, has_own_room = outline.slots(tile, block, doubling)
            if not has_own_room:
                shared.append(tile)
            elif count == 1 and not (tile.permanent or tile.lasting):
                first = tile.first - outline.works[tile.first].follows
                single.append((starts[tile.last + 1] - starts[first], moving))
        # Tiles that are in use for most of a block all move in the short time that is left.
        longest = moved = 0.0
        for in_use, moving in sorted(single, reverse=True):
            moved += moving
            longest = max(longest, in_use + moved)
        first = min((tile.first for tile in shared), default=0)
        last = max((tile.last for tile in shared), default=-1)
        return max(longest, starts[last + 1] - starts[first])

    def _waiting_for_rows(self) -> float:
        """Return the loads, but the first, of the rows that all blocks of columns share."""
        tiles = zip(self._outline.tiles, self._moving, strict=True)
        loading = sum(moving for tile, moving in tiles if tile.lasting)
        return self._blocks * loading * (1 - 1 / self._counts.down)

    def _after_the_last_product(self) -> float:
        """Return the time of all that follows the two layers with which a stage starts."""
        tiles = (tile for tile in self._outline.tiles if tile.stored and not tile.partial)
        storing = sum(self._transfer(tile, store=True).cycles for tile in tiles)
        costs = (cost for effort in self.efforts[3:] for cost in effort.costs)
        rest = sum(cost.cycles for cost in costs if cost.unit is Unit.VECTOR)
        return min(rest + storing, self.efforts[0].cycles / 2)


@lru_cache(maxsize=1 << 14)
def transfer(timing: Timing, rows: int, cols: int, spacing: Spacing | None, store: bool) -> Cost:
    """Return the cost of moving a block of a matrix, as `Transfers` would do it."""
    pitch, step = spacing or (cols, 1)
    is_transposed = step != 1 and cols > 1
    if is_transposed:
        rows, cols, pitch = cols, rows, step
    if pitch == cols and not is_transposed:
        rows, cols = 1, rows * cols
    spread = is_transposed and not store
    cost = timing.transfer(rows, cols, store, spread=spread, pitch=2 * pitch)
    # A row that opens a page of the memory in any case loses no more by following some weights.
    opening = cost.port - timing.transfer(rows, cols, store, spread=spread).port
    return replace(cost, interrupted=max(cost.interrupted - opening, 0)) if opening > 0 else cost


def _soft_maximum(a: float, b: float) -> float:
    """A resource that is nearly as busy as the busiest also gets in its way."""
    high, low = (a, b) if a > b else (b, a)
    return float(high * (1 + (low / high) ** _SOFTNESS) ** (1 / _SOFTNESS))


@lru_cache(maxsize=1 << 14)
def _effort(timing: Timing, work: Work, rows: int, across: int, deep: int) -> Effort:
    stores: Sequence[Cost] = ()
    if work.pools:
        costs, stores = _pooling(timing, work.pools, rows)
    elif work.part_cols:
        costs, stores = _parts(timing, work, rows)
    else:
        costs = _passes(timing, work, rows, across, deep)
    if work.recipe is AVERAGE:
        depth = ceil_div(work.depth, deep)
        totals = [timing.vector(rows, cols, 1, True) for cols in (1, 1, depth)]
        costs = [*(totals if work.totals else []), timing.invert(rows, False), *costs]
    if work.copies:
        lines, codes = work.copies.patch(rows)
        costs = [timing.vector(lines, ceil_div(codes, across), 2, True), *costs]
    fetch = timing.fetch
    cycles = sum(max(cost.cycles, fetch.cycles) for cost in costs)
    port = sum(cost.port + fetch.port for cost in costs)
    return Effort(cycles, port, tuple(costs), tuple(stores if work.stores_parts else ()))


def _passes(timing: Timing, work: Work, rows: int, across: int, deep: int) -> list[Cost]:
    """Return the costs of an operation's instructions, for one of `across` times `deep` parts."""
    cols, depth = ceil_div(work.cols, across), ceil_div(work.depth, deep)
    if work.recipe.unit is Worker.DMA:
        return []
    if work.recipe.unit is Worker.TRANSPOSER:
        side = identity_side(timing.arch)
        sides = (min(side, cols - start) for start in range(0, cols, side))
        return [timing.matmul(n, rows, n, Source.SCRATCHPAD, True) for n in sides]
    if work.recipe.unit is Worker.ARRAY:
        count = max(work.passes, 1)
        product = timing.matmul(rows, ceil_div(cols, count), depth, work.source, work.uniform)
        return [product] * count
    if work.passes:
        return [timing.vector(rows, cols, reads=2, uniform=True)] * work.passes
    return [
        timing.invert(rows, each.root)
        if isinstance(each, Inversion)
        else timing.vector(rows, cols, work.operands, work.uniform, each.mode is Mode.PEAK)
        for each in work.recipe.passes
    ]


def _parts(timing: Timing, work: Work, rows: int) -> tuple[list[Cost], list[Cost]]:
    """Return the costs of going through a block by strips or by pieces, and of storing each."""
    costs, stores = [], []
    deep = ceil_div(work.depth, work.part_depth) if work.part_depth else 1
    whole, rest = divmod(work.cols, work.part_cols)
    for cols, count in ((work.part_cols, whole), (rest, 1)):
        if not cols * count:
            continue
        part = _passes(timing, work._replace(cols=cols), rows, 1, deep)
        if work.part_depth:
            # The next piece loads meanwhile, once its instruction has been fetched.
            (cost,), load = part, timing.transfer(cols, ceil_div(work.depth, deep), False)
            port = cost.port + load.port + timing.fetch.port
            cycles = max(cost.cycles, load.cycles + cost.port + timing.fetch.cycles)
            part = [replace(cost, port=port, work=cycles, tail=0)]
        costs += part * deep * count
        stores += [transfer(timing, rows, cols, work.stores_parts, store=True)] * count
    return costs, stores


def _pooling(timing: Timing, slide: Slide, rows: int) -> tuple[list[Cost], list[Cost]]:
    """Return the costs of pooling a block's lines along and then down, and of the stores."""
    lines, width = ceil_div(rows, slide.image[1]), slide.result[1]
    pooled = ceil_div(lines, slide.down.stride)
    passes = lines * max(slide.across.taps - 1, 1) + pooled * max(slide.down.taps - 1, 1)
    maximum = timing.vector(width, slide.channels, reads=2, uniform=True)
    return [maximum] * passes, [timing.transfer(1, width * slide.channels, True)] * pooled
