"""From stages to instructions, in an order that is right if they run one at a time."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from matloom.spec.core import isa, stream
from matloom.spec.core.arch import Arch
from matloom.spec.core.stream import ceil_div

from . import instructions
from .attention import strips_of_scores
from .constants import Constants
from .instructions import ProductTerms, ScratchBlock
from .operation import Kernel, Operation
from .outline import Access, Extent
from .placement import Move, Placement
from .recipes import AVERAGE, Worker
from .sliding import pooling
from .sliding.geometry import Slide
from .sliding.patches import Patch
from .stages import Stage
from .staggering import Placed, stagger_of
from .staging import Staging, staging_of
from .timing import timing_of
from .transfers import Transfers
from .views import Buffer, Matrix, View


class Step(NamedTuple):
    """An instruction, with the operation that it is part of."""

    instruction: isa.Instruction
    operation: Operation
    #: What a transfer reads or writes in memory.
    buffer: Buffer | None = None


class _Window(NamedTuple):
    """The part of a stage that one block covers."""

    rows: range
    #: None where the block spans the whole.
    cols: range | None
    depth: range | None
    #: Where the sums end, if that is before their last terms, which a causal mask makes zeros.
    end: int | None = None

    def of_result(self, op: Operation) -> tuple[range, range]:
        """Return the rows and the columns that it covers of an operation's result."""
        return self.rows, self.cols or range(op.out.cols)

    def of_operand(self, op: Operation, index: int) -> tuple[range, range]:
        rows, cols = self.of_result(op)
        if op.is_stationary(index):
            base = rows.start // op.period * op.out.cols
            rows = range(base + cols.start, base + cols.stop)
        return rows, self.terms(op) if op.recipe.unit is Worker.ARRAY else cols

    def terms(self, op: Operation) -> range:
        return self.depth or range(op.depth)

    def finishes(self, op: Operation) -> bool:
        """Tell whether it has the last terms of an operation's sums, if there are any."""
        return op.recipe.unit is not Worker.ARRAY or self.terms(op).stop == (self.end or op.depth)


def emit(constants: Constants, operations: Sequence[Operation], placement: Placement) -> list[Step]:
    steps: list[Step] = []
    arch, table = constants.arch, None
    leftovers: Placed = ()
    for stage, move in zip(placement.stages, placement.moves, strict=True):
        members = operations[stage.span.start : stage.span.stop]
        staging = staging_of(constants, stage, members)
        emitter = _Emitter(arch, placement, stage, members, table, staging)
        room = staging.address if staging else stage.room
        stagger = stagger_of(timing_of(arch), stage.outline, stage.tiling, room)
        if move:
            steps += _moved(Transfers(placement.addresses), move, members[0])
        if staging:
            load, identity = staging.identity_load()
            steps.append(Step(load, members[0], identity))
        for index, window in enumerate(_windows(arch, stage)):
            if index == 0 or not any(emitter.own_room):
                emitter.slots = stagger.slots(leftovers)
            emitter.block(window)
            leftovers = stagger.leftovers(emitter.slots, emitter.offsets())
        steps += emitter.steps
        table = emitter.table
    return steps


def _moved(transfers: Transfers, move: Move, operation: Operation) -> list[Step]:
    buffer = move.buffer
    whole = View.whole(buffer, (buffer.size,)).matrix()
    transfer = transfers.store if move.stores else transfers.load
    pieces = transfer(whole, range(1), range(buffer.size), move.address, buffer.size)
    return [Step(piece, operation, buffer) for piece in pieces]


def _cuts(start: int, stop: int, size: int) -> list[range]:
    return [range(at, min(at + size, stop)) for at in range(start, stop, size)]


def _cut_at(ranges: Sequence[range], place: int) -> list[range]:
    """Cut the range that a place lies in, so that one starts there."""
    halves = (
        (range(r.start, min(r.stop, place)), range(max(r.start, place), r.stop)) for r in ranges
    )
    return [half for pair in halves for half in pair if half]


def _tapered(across: Sequence[range | None], group: int) -> list[range | None]:
    """Halve the last block of columns again and again: nothing hides the last one's store."""
    cuts = list(across)
    while len(cuts) > 1 and (last := cuts[-1]) and len(last) >= 2 * group:
        half = ceil_div(len(last), 2 * group) * group
        cuts[-1:] = last[:half], last[half:]
    return cuts


def _windows(arch: Arch, stage: Stage) -> Iterator[_Window]:
    outline, block, first = stage.outline, stage.tiling.block, stage.outline.works[0]
    across = _cuts(0, first.cols, block.cols) if block.cols else [None]
    deep = _cuts(0, first.depth, block.depth) if block.depth else [None]
    unbroken = outline.unbroken_rows(block)
    for start in range(0, outline.rows, unbroken):
        for rows in _cuts(start, start + unbroken, block.rows):
            for cols in _tapered(across, arch.cols) if rows.stop == outline.rows else across:
                for depth in deep:
                    yield _Window(rows, cols, depth)


class _Emitter:
    """Writes one stage's instructions, block by block, and follows what its tiles hold."""

    def __init__(
        self,
        arch: Arch,
        placement: Placement,
        stage: Stage,
        members: Sequence[Operation],
        table: int | None,
        staging: Staging | None,
    ) -> None:
        self.arch, self.pins, self.stage, self.members = arch, stage.pins, stage, members
        self.works, self.staging = stage.outline.works, staging
        self.steps: list[Step] = []
        #: The address of the table that the core holds.
        self.table = table
        self.transfers = Transfers(placement.addresses)
        self.tiles, self.slots = stage.outline.tiles, stage.tiling.slots
        shapes = [stage.tiling.block.shape(tile) for tile in self.tiles]
        self.heights = [height for height, _ in shapes]
        self.widths = [width for _, width in shapes]
        block, doubling = stage.tiling.block, stage.tiling.doubling
        self.own_room = [stage.outline.slots(tile, block, doubling)[1] for tile in self.tiles]
        #: The tile that lies as two halves, if one does.
        self.halved = stage.outline.hidden if block.halved else None
        #: The tiles that lie strip after strip, and the columns of a strip.
        self.strips = strips_of_scores(stage.outline, stage.accesses)
        #: The tiles that are used by a step which leaves out no keys.
        self.read_in_full = {
            access.tile
            for work, row in zip(self.works, stage.accesses, strict=True)
            for access in row
            if work.keys is None
        }
        #: How often each tile has been filled, less one. That picks which of its slots is in use.
        self.turns = [-1] * len(self.tiles)
        #: What each tile holds, if it stays loaded from block to block.
        self.contents: dict[int, Hashable] = {}
        #: By the address of such a tile, if it holds a patch: the padding at its sides.
        self.padded: dict[int, Hashable] = {}
        self.window: isa.Window | None = None
        #: The rows of the present block.
        self.rows = range(0)

    def block(self, window: _Window) -> None:
        self.rows = window.rows
        for step, work in enumerate(self.works):
            if work.pools:
                self._pool(step, work.pools, window.rows)
            elif not work.follows:
                # A layer that makes strips takes turns with the operation that uses them up.
                is_followed = step + 1 < len(self.works) and self.works[step + 1].follows
                self._operations(range(step, step + 1 + is_followed), window)

    def offsets(self) -> tuple[int, ...]:
        """Return where each tile lies at present."""
        return tuple(self._slot(tile) for tile in range(len(self.tiles)))

    def _operations(self, steps: range, window: _Window) -> None:
        visible = self._visible(steps.start, window)
        for step in steps:
            self._prepare(step, window, visible)
        for part in self._parts(steps.start, visible):
            for step in steps:
                self._compute(step, part)
                if self.works[step].stores_parts:
                    self._store(step, part)
        if not self.works[steps[-1]].stores_parts:
            self._store(steps[-1], window)

    def _visible(self, step: int, window: _Window) -> _Window:
        """Leave out the keys that a causal mask hides from all of a block's queries."""
        work = self.works[step]
        if work.keys is None:
            return window
        length = work.depth if work.keys is Extent.DEPTH else work.cols
        keys = range(window.rows[-1] % length + 1)
        if work.keys is Extent.DEPTH:
            return window._replace(depth=keys, end=keys.stop)
        return window._replace(cols=keys)

    def _parts(self, step: int, window: _Window) -> Iterator[_Window]:
        """Cut an operation's block into the parts that its partial tile holds, if it has one."""
        op, work = self.members[step], self.works[step]
        width = self.stage.tiling.block.side(work.part_cols)
        if self._is_halved(self.stage.accesses[step][-1]):
            width = work.cols // 2
        _, columns = window.of_result(op)
        across: Sequence[range | None] = _cuts(0, len(columns), width) if width else [window.cols]
        if width and (strips := self._strips(self.stage.accesses[step][-1], columns)):
            across = [cols for strip in strips for cols in _cuts(strip.start, strip.stop, width)]
        is_last = step == len(self.works) - 1 and window.rows.stop == op.rows
        if is_last and work.stores_parts:
            across = _tapered(across, self.arch.cols)
        terms = len(window.terms(op))
        deep = _cuts(0, terms, work.part_depth) if work.part_depth else [window.depth]
        for cols in across:
            for depth in deep:
                yield _Window(window.rows, cols, depth, window.end)

    def _strips(self, access: Access, cols: range) -> list[range]:
        """Return the strips in which some leading columns lie, or none if their tile is whole."""
        width = 0 if access.tile is None else self.strips.get(access.tile, 0)
        return _cuts(0, len(cols), width) if width else []

    def _add(self, added: Iterable[isa.Instruction], buffer: Buffer | None = None) -> None:
        for instruction in added:
            if isinstance(instruction, isa.Window):
                if instruction == self.window:
                    continue
                self.window = instruction
            self.steps.append(Step(instruction, self.operation, buffer))

    def _is_partial(self, access: Access) -> bool:
        return access.tile is not None and self.tiles[access.tile].partial

    def _head(self, tile: int) -> int:
        """Return which of the heads in a tile the present block works on."""
        return self.rows.start // self.stage.outline.period % self.tiles[tile].heads

    def _is_halved(self, access: Access) -> bool:
        return access.tile is not None and access.tile == self.halved

    def _prepare(self, step: int, window: _Window, visible: _Window) -> None:
        """Load the operands that an operation needs whole, and choose the slot of its result."""
        op = self.operation = self.members[step]
        *reads, write = self.stage.accesses[step]
        for index, (matrix, read) in enumerate(zip(op.operands, reads, strict=True)):
            if not read.moves or op.kernel or self._is_partial(read):
                continue
            assert read.tile is not None
            if self._head(read.tile):
                continue  # It came with the first of its tile's heads.
            if self.tiles[read.tile].heads > 1:
                rows, _ = window.of_operand(op, index)
                self._load(matrix, read, rows, range(self.widths[read.tile]))
            elif self.tiles[read.tile].permanent:
                self._load(matrix, read, range(matrix.run), range(matrix.cols))
            else:
                # Later blocks need more keys, and another reader may need all of an operand.
                is_shared = op.is_stationary(index) or read.tile in self.read_in_full
                self._load(matrix, read, *(window if is_shared else visible).of_operand(op, index))
        if write.tile is not None and window.finishes(op) and not self._is_partial(write):
            tile = self.tiles[write.tile]
            if tile.first == step and not (tile.loaded or self._head(write.tile)):
                self.turns[write.tile] += 1
            # A copy that stores the tile which it loaded leaves it as it was.
            is_unchanged = op.recipe.unit is Worker.DMA and reads[0].moves
            if not (is_unchanged and reads[0].tile == write.tile):
                self.contents.pop(write.tile, None)
        if op.recipe is AVERAGE:
            self._invert_totals(step, visible)

    def _invert_totals(self, step: int, window: _Window) -> None:
        """Find the factors by which an average scales its rows."""
        op, (read, _, write) = self.members[step], self.stage.accesses[step]
        rows = len(window.rows)
        if self.works[step].totals:
            weights = self._place(op.operands[0], read, *window.of_operand(op, 0))
            out = self._place(op.out, write, *window.of_result(op))
            self._add(instructions.totals(self.arch, op, weights, out, rows, window.terms(op)))
        if window.finishes(op):
            self._add([isa.Invert(rows=rows)])

    def _compute(self, step: int, window: _Window) -> None:
        op = self.operation = self.members[step]
        *reads, write = self.stage.accesses[step]
        operands = [self._operand(op, index, read, window) for index, read in enumerate(reads)]
        if write.tile is not None and self._is_partial(write):
            self.turns[write.tile] += 1
        rows, cols = window.of_result(op)
        out, arch, count = self._place(op.out, write, rows, cols), self.arch, len(rows)
        self._load_table(op)
        if op.kernel:
            self._add(instructions.slides(arch, op, op.kernel, operands[0], out, count, cols))
        elif op.recipe.unit is Worker.TRANSPOSER:
            places = [*operands, out]
            self._add(instructions.transposes(arch, op.streams[0], places, count, len(cols)))
        elif op.recipe.unit is Worker.ARRAY:
            terms = ProductTerms(window.terms(op), window.finishes(op))
            if halved := self._is_halved(reads[0]):
                self._add([instructions.halves(arch, self.stage.tiling.block.rows, op.depth)])
            if op.by_head:
                before = rows.start // op.period * op.out.cols
                cols = range(before + cols.start, before + cols.stop)
            places = [*operands, out]
            self._add([instructions.product(arch, op, places, count, cols, terms, halved)])
        elif (strips := self._strips(write, cols)) or op.open_keys:
            strips = _cut_at(strips or [cols], op.open_keys)
            self._in_strips(step, [window._replace(cols=strip) for strip in strips])
        elif op.recipe.unit is Worker.VECTOR or operands[0] != out:
            self._add(instructions.passes(arch, op, operands, out, count, cols))

    def _in_strips(self, step: int, strips: Sequence[_Window]) -> None:
        """Take each pass of a vector operation over all strips, before the next pass."""
        op, (*reads, write) = self.members[step], self.stage.accesses[step]
        by_strip = []
        for strip in strips:
            rows, cols = strip.of_result(op)
            operands = [self._operand(op, 0, reads[0], strip)]
            if len(reads) > 1 and cols.start >= op.open_keys:
                in_mask = range(cols.start - op.open_keys, cols.stop - op.open_keys)
                operands.append(self._operand(op, 1, reads[1], strip._replace(cols=in_mask)))
            out = self._place(op.out, write, rows, cols)
            resume = cols.start > 0
            by_strip.append(
                instructions.passes(self.arch, op, operands, out, len(rows), cols, resume)
            )
        for one_pass in zip(*by_strip, strict=True):
            self._add(one_pass[:1] if isinstance(one_pass[0], isa.Invert) else one_pass)

    def _operand(self, op: Operation, index: int, read: Access, window: _Window) -> ScratchBlock:
        """Return where an operand lies. A patch or a piece is loaded only now."""
        matrix = op.operands[index]
        if op.kernel:
            return self._patch(op.kernel, matrix, read, window.rows)
        if read.tile is not None and self.tiles[read.tile].permanent:
            row = window.rows.start % op.period if op.by_head else 0
            return ScratchBlock(self._slot(read.tile) + row * matrix.cols, matrix.cols)
        rows, cols = window.of_operand(op, index)
        if read.moves and self._is_partial(read):
            self._load(matrix, read, rows, cols)
        return self._place(matrix, read, rows, cols, op.spreads(index))

    def _load_table(self, op: Operation) -> None:
        if op.table is not None and op.table != self.table:
            self.table = op.table
            self._add([isa.Table(stream=op.table, stream_bytes=stream.TABLE_BYTES)])

    def _store(self, step: int, window: _Window) -> None:
        op, write = self.members[step], self.stage.accesses[step][-1]
        if write.tile is None or not (write.moves and window.finishes(op)):
            return
        matrix, (rows, cols) = op.out, window.of_result(op)
        out, others = self._place(matrix, write, rows, cols), self.tiles[write.tile].heads - 1
        if self._head(write.tile) < others:
            return
        if others:
            # The last head of a tile takes those before it along.
            rows = range(rows.start - others * len(rows), rows.stop - others * len(rows))
            cols, out = (
                range(self.widths[write.tile]),
                ScratchBlock(self._slot(write.tile), out.stride),
            )
        if op.recipe.unit is Worker.TRANSPOSER:
            matrix, rows, cols = matrix.transposed(), cols, rows
        self._add(self.transfers.store(matrix, rows, cols, out.address, out.stride), matrix.buffer)

    def _pool(self, step: int, slide: Slide, rows: range) -> None:
        """Pool the lines that this block has made, and store each line of results that they end."""
        op = self.operation = self.members[step]
        read, ring, write = self.stage.accesses[step]
        assert read.tile is not None and ring.tile is not None
        (height, width), (results, pixels) = slide.image, slide.result
        self._load_table(op)
        for start in rows[::width]:
            image, line = divmod(start // width, height)
            source = self._slot(read.tile) + (start - rows.start) * slide.channels
            lines = self._slot(ring.tile)
            for maximum in pooling.along(slide):
                target = lines + pooling.in_ring(slide, line)
                self._add(instructions.maxima(self.arch, op, maximum, source, target))
            for result, maximum in pooling.down(slide, line):
                if write.tile is not None:
                    self.turns[write.tile] += 1
                first = (image * results + result) * pixels
                window = _Window(range(first, first + pixels), None, None)
                out = self._place(op.out, write, *window.of_result(op)).address
                looks_up = op.table is not None
                self._add(instructions.maxima(self.arch, op, maximum, lines, out, looks_up))
                self._store(step, window)

    def _load(self, matrix: Matrix, access: Access, rows: range, cols: range) -> None:
        """Fill a tile, unless it still holds these codes."""
        index = access.tile
        assert index is not None
        rows, cols = rows[: self.heights[index]], cols[: self.widths[index]]
        content: Hashable = rows, cols
        if rows[-1] // matrix.run == rows.start // matrix.run:
            # Other rows of a broadcast matrix are the same codes, so go by where they start.
            content = matrix.at(rows.start, cols.start), len(rows), len(cols)
        if self.contents.get(index) == content:
            return
        self.turns[index] += 1
        if self.own_room[index]:
            self.contents[index] = content
        tile = ScratchBlock(self._slot(index), self.widths[index])
        if self.staging and self.staging.tile == index:
            for instruction, buffer in self.staging.loads(self.transfers, matrix, rows, cols, tile):
                self._add([instruction], buffer)
        else:
            loads = self.transfers.load(matrix, rows, cols, tile.address, tile.stride)
            self._add(loads, matrix.buffer)

    def _patch(self, kernel: Kernel, matrix: Matrix, access: Access, rows: range) -> ScratchBlock:
        """Return where a block's patch lies, and the stride of its lines. Fill it, if need be."""
        patch, index = Patch.of(kernel.slide, rows), access.tile
        image = matrix.at(patch.image * math.prod(kernel.slide.image), 0)
        if index is None:
            corner = image + patch.offset(patch.lines.start, patch.pixels.start)
            return ScratchBlock(self.pins[matrix.buffer] + corner, kernel.slide.strides[0])
        width = self.widths[index]
        if self.contents.get(index) != patch:
            self.turns[index] += 1
            tile, sides = self._slot(index), (patch.margins, len(patch.pixels))
            if kernel.fill:
                codes = kernel.fill.fixed_address or 0
                if self.padded.get(tile) != sides:
                    self._add(
                        patch.fill_sides(codes, tile, width, self.heights[index]), kernel.fill
                    )
                self._add(patch.fill_lines(codes, tile, width), kernel.fill)
            if access.moves:
                memory = self.transfers.addresses[matrix.buffer] + 2 * image
                self._add(patch.loads(memory, tile, width), matrix.buffer)
            else:
                self._copy_patch(
                    kernel, patch, self.pins[matrix.buffer] + image, ScratchBlock(tile, width)
                )
            if self.own_room[index]:
                self.contents[index], self.padded[tile] = patch, sides
        return ScratchBlock(self._slot(index), width)

    def _copy_patch(self, kernel: Kernel, patch: Patch, image: int, tile: ScratchBlock) -> None:
        start, target, lines, codes = patch.inside(tile.stride)
        if lines > 0 and codes > 0:
            source = ScratchBlock(image + start, kernel.slide.strides[0])
            out = tile._replace(address=tile.address + target)
            self._add(instructions.copies(self.arch, kernel.unchanged, source, out, lines, codes))

    def _slot(self, tile: int) -> int:
        slots = self.slots[tile]
        return slots[self.turns[tile] % len(slots)]

    def _place(
        self, matrix: Matrix, access: Access, rows: range, cols: range, spread: bool = False
    ) -> ScratchBlock:
        """Return where a block lies. If it lies by columns, the stride is that of the columns."""
        op = self.operation
        is_transposed = op.recipe.unit is Worker.TRANSPOSER and matrix is op.out
        if access.tile is None:
            address = self.pins[matrix.buffer] + matrix.at(rows.start, cols.start)
            stride = matrix.row_stride if len(rows) > 1 else 0
            return ScratchBlock(address, matrix.col_stride if is_transposed else stride, spread)
        tile, slot = self.tiles[access.tile], self._slot(access.tile)
        height, width = self.heights[access.tile], self.widths[access.tile]
        if is_transposed:
            return ScratchBlock(slot, height)
        if self._is_halved(access):
            return ScratchBlock(slot + height * cols.start, width // 2)
        if strip := self.strips.get(access.tile):
            first = cols.start // strip * strip
            address = slot + height * first + cols.start - first
            return ScratchBlock(address, min(strip, width - first))
        has_whole_rows = not (self.stage.outline.by_columns or tile.partial or spread)
        col = access.col + (cols.start if has_whole_rows else 0)
        col += self._head(access.tile) * matrix.cols
        return ScratchBlock(slot + col, width if len(rows) > 1 and tile.height != 1 else 0, spread)
