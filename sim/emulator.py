"""The core's program, instruction by instruction, in NumPy."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core import isa, stream, windows
from matloom.spec.core.arch import Arch
from matloom.spec.core.footprint import Region, footprint_under
from matloom.spec.core.isa import Counter, Fault, Mode
from matloom.spec.core.machine import machine_of
from matloom.spec.core.stream import Bytes
from matloom.spec.link.port import Outcome, Progress
from matloom.spec.model import fixed
from matloom.spec.model.fixed import Codes, Wide
from matloom.support.errors import DeviceError

from . import unpacked
from .races import RaceCheck, Reservation, claim_of, stream_of

#: So many instructions stay decoded and checked, at about 1 KiB each. A token of a language model
#: takes some 3,000.
_KEPT_INSTRUCTIONS = 1 << 15
#: Weights are turned into floats this many at a time, so that they stay in the processor's cache.
_WEIGHTS_AT_ONCE = 1 << 16
#: So many instructions' records stay unpacked. A pass of a language model has some 1,500.
_KEPT_RECORDS = 1 << 12
#: The bytes of an instruction that hold its `memory` or its `stream`.
_ADDRESS = range(4, 8)
#: The largest magnitudes of a product of two codes, and of a bias.
_LARGEST_TERM, _LARGEST_BIAS = fixed.CODE_MIN**2, 1 << (fixed.BIAS_BITS - 1)
_NO_SUMS: Wide = np.zeros((0, 0), np.int64)


class ProgramFault(Exception):
    """What stops the real core with a `Fault`."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.name)
        self.fault = fault


class _Checked(NamedTuple):
    """An instruction that has passed every check that does not depend on the data."""

    instruction: isa.Instruction
    claim: Reservation
    #: Views of the scratchpad.
    operands: list[Codes]
    results: list[Codes]
    #: A view of memory: its stream, or the rows that it transfers, unless those are listed.
    data: NDArray[Any] = np.zeros(0, np.uint8)
    #: The bytes from the first of those rows to the last, if it stores them.
    stored: range = range(0)


class Emulator:
    """A `Port` with no hardware behind it. It counts no cycles.

    It is stricter than the core. A program whose result would depend on how its units happen to
    overlap raises `DeviceError`, and so does one that resumes sums which are no longer held.
    """

    def __init__(self, arch: Arch) -> None:
        self.arch, self._machine = arch, machine_of(arch)
        self.link_bytes = 0
        self.saturations = 0
        self.memory = np.zeros(arch.memory_bytes, np.uint8)
        self.scratchpad = np.zeros(arch.scratchpad_codes, np.int16)
        self._table = unpacked.table(bytes(stream.TABLE_BYTES))
        self._weights = unpacked.Weights(arch)
        #: By an instruction's bytes. One that is `windowed` is not among them.
        self._checked: dict[bytes, _Checked] = {}
        #: By those bytes without the address in memory, in which a model's blocks differ, and by
        #: the window of an instruction that uses it.
        self._forms: dict[tuple[bytes, isa.Window | None], _Checked] = {}
        self._records = lru_cache(_KEPT_RECORDS)(partial(unpacked.records, arch))
        self._window_steps = isa.Window()
        #: No sum of so few terms can wrap.
        self._deepest_safe_sum = (
            2 ** (arch.accumulator_bits - 1) - 1 - _LARGEST_BIAS
        ) // _LARGEST_TERM
        #: The sums that the last product left for the next one.
        self._held = _NO_SUMS
        self._peak, self._total, self._mantissa, self._exponent = np.zeros(
            (4, arch.block_rows, 1), np.int64
        )

    def watch(self) -> None:
        """An emulator never restarts."""

    def write(self, address: int, data: bytes, progress: Progress | None = None) -> None:
        self._window(address, len(data))[:] = np.frombuffer(data, np.uint8)
        self.link_bytes += len(data)
        if progress:
            progress(len(data))

    def read(self, address: int, length: int) -> bytes:
        self.link_bytes += length
        return self._window(address, length).tobytes()

    def holds(self, address: int, data: bytes) -> bool:
        return np.array_equal(self._window(address, len(data)), np.frombuffer(data, np.uint8))

    def close(self) -> None:
        self.memory = np.zeros(0, np.uint8)
        self._weights, self._checked, self._forms = unpacked.Weights(self.arch), {}, {}

    def _window(self, address: int, length: int) -> NDArray[np.uint8]:
        if address + length > len(self.memory):
            raise DeviceError(f"Address {address + length:#x} is past the end of memory.")
        return self.memory[address : address + length]

    def run(self, program: int, cycle_limit: int) -> Outcome:
        self.saturations = 0
        races = RaceCheck()
        fault = Fault.NONE
        try:
            # Every instruction takes a cycle or more, and a program has no branches.
            for index in range(cycle_limit):
                checked = self._fetch(program + index * isa.INSTRUCTION_BYTES)
                if isinstance(checked.instruction, isa.End):
                    break
                races.issue(index, checked.claim, self._carry_out(checked))
            else:
                raise DeviceError(f"The program did not end within {cycle_limit:,} cycles.")
        except ProgramFault as stop:
            fault = stop.fault
        return Outcome(fault, {Counter.SATURATIONS: self.saturations})

    def _fetch(self, address: int) -> _Checked:
        code = self._bytes(address, isa.INSTRUCTION_BYTES).tobytes()
        if checked := self._checked.get(code):
            return checked
        if max(len(self._checked), len(self._forms)) >= _KEPT_INSTRUCTIONS:
            self._checked, self._forms = {}, {}
        i = _decoded(code)
        window = self._window_steps if isinstance(i, isa.Tiled) and i.windowed else None
        form = code[: _ADDRESS.start] + code[_ADDRESS.stop :], window
        if form not in self._forms:
            self._forms[form] = self._check_form(i)
        checked = self._check_memory(i, self._forms[form])
        if window is None:
            self._checked[code] = checked
        return checked

    def execute(self, i: isa.Instruction) -> None:
        """Carry out one instruction, or raise `ProgramFault`."""
        self._carry_out(self._check_memory(i, self._check_form(i)))

    def _check_form(self, i: isa.Instruction) -> _Checked:
        """Check all that does not depend on an instruction's address in memory."""
        if not (_legal(self.arch, i) and _is_aligned(self.arch, i)):
            raise ProgramFault(Fault.ILLEGAL_INSTRUCTION)
        _check_widths(self.arch, i)
        reads, writes = footprint = footprint_under(self._window_steps, i, self.arch)
        operands = [self._matrix(region) for region in reads]
        results = [self._matrix(region) for region in writes]
        for written in writes:
            for read in reads:
                in_place = isinstance(i, isa.Vector) and _same(read, written)
                if not in_place and read.overlaps(written):
                    raise DeviceError(f"A result overlaps its operand: {isa.disassemble(i)}")
        if isinstance(i, isa.Streaming):
            if len(self._bytes(i.stream, i.stream_bytes)) != stream.consumed(self.arch, i):
                raise ProgramFault(Fault.STREAM_LENGTH)
        return _Checked(i, claim_of(self._machine, i, footprint), operands, results)

    def _check_memory(self, i: isa.Instruction, form: _Checked) -> _Checked:
        """Check the rest of an instruction, given one that differs only in that address."""
        if not _is_aligned(self.arch, i):
            raise ProgramFault(Fault.ILLEGAL_INSTRUCTION)
        if isinstance(i, isa.Streaming):
            if i.stream >> self._machine.memory.byte_address_bits:
                raise ProgramFault(Fault.MEMORY_ADDRESS)
            claim = form.claim._replace(stream=stream_of(i))
            data = self._bytes(i.stream, i.stream_bytes)
            return _Checked(i, claim, form.operands, form.results, data)
        if isinstance(i, isa.Transfer) and not i.gather:
            rows = self._rows(i, i.rows, i.pitch)
            stored = _stored(i, 0, (i.rows - 1) * i.pitch)
            return _Checked(i, form.claim, form.operands, form.results, rows, stored)
        return form._replace(instruction=i)

    def _carry_out(self, checked: _Checked) -> range:
        """Return the bytes of memory from the first that the instruction writes to the last."""
        i, _, operands, results, data, stored = checked
        result = None
        match i:
            case isa.Load(gather=False):
                result = data
            case isa.Matmul():
                result = self._matmul(i, data, *operands)
            case isa.Vector():
                result = self._vector(i, data, *operands)
            case isa.Store(gather=False):
                data[:] = operands[0]
            case isa.Load():
                rows, places = self._listed(i)
                result = rows[places]
            case isa.Store():
                rows, places = self._listed(i)
                rows[places] = operands[0]
                stored = _stored(i, 2 * int(places.min()), 2 * int(places.max()))
            case isa.Table():
                self._table = unpacked.table(data.tobytes())
            case isa.Window():
                self._window_steps = i
            case isa.Invert():
                factors = fixed.invert_rows(self._total[: i.rows] + i.epsilon, i.root)
                self._mantissa[: i.rows], self._exponent[: i.rows] = factors
        if result is not None:
            results[0][:] = result
        return stored

    def _matrix(self, region: Region) -> Codes:
        if region.last >= len(self.scratchpad):
            raise ProgramFault(Fault.SCRATCHPAD_ADDRESS)
        shape, strides = (region.rows, region.cols), (2 * region.row_stride, 2 * region.col_stride)
        return np.ndarray(shape, np.int16, self.scratchpad, 2 * region.start, strides)

    def _bytes(self, address: int, length: int) -> NDArray[np.uint8]:
        if address + length > len(self.memory):
            raise ProgramFault(Fault.MEMORY_ADDRESS)
        return self.memory[address : address + length]

    def _rows(self, i: isa.Transfer, rows: int, pitch: int) -> NDArray[Any]:
        """Return a view of some rows from a transfer's address on."""
        kind = np.dtype(np.int8 if isinstance(i, isa.Load) and i.narrow else np.int16)
        span = self._bytes(i.memory, (rows - 1) * pitch + i.cols * kind.itemsize)
        return np.ndarray((rows, i.cols), kind, span, 0, (pitch, kind.itemsize))

    def _listed(self, i: isa.Transfer) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return a view of memory as rows, and the places of a transfer's rows among them."""
        offsets = self._bytes(i.pitch, 4 * i.rows).view("<u4")
        if (offsets & 1).any():
            raise ProgramFault(Fault.MEMORY_ADDRESS)
        # A listed row may start at any even address.
        places = offsets >> 1
        return self._rows(i, int(places.max()) + 1, 2), places

    def _finish(self, i: isa.Tiled, total: Wide, multiplier: Wide, shift: Wide) -> Codes:
        codes, clipped = fixed.rescale(total, multiplier, shift)
        if clipped and not (isinstance(i, isa.Vector) and i.mode == Mode.EXP):
            self.saturations += clipped
        return self._table.take(codes.view(np.uint16)) if i.table else codes

    def _matmul(
        self, i: isa.Matmul, data: Bytes, a: Codes, b: NDArray[Any] | None = None
    ) -> Codes | None:
        if b is None:
            weights = self._weights.of(i, data)
            b = weights[: i.cols] if i.windowed else weights[: i.cols, : i.depth]
        multiply = self._largest_tile if i.largest else _product
        if i.windowed:
            total = self._multiply_windows(i, b, multiply)
        else:
            total = multiply(a, b.T)
        held, self._held = self._held, _NO_SUMS
        if i.resume:
            held = held[: i.rows, : i.cols]
            if held.shape != total.shape:
                raise DeviceError(f"The product before did not hold its sums: {isa.disassemble(i)}")
            total = np.maximum(total, held) if i.largest else total + held
        if i.hold:
            self._held = total
            return None
        if i.source != isa.Source.SCRATCHPAD:
            _, data = unpacked.split(self.arch, i, data)
        records = self._records(data.tobytes(), i.cols)
        total += records.bias
        if i.resume or i.depth > self._deepest_safe_sum:
            # The accumulator wraps.
            spare = 64 - self.arch.accumulator_bits
            total <<= spare
            total >>= spare
        multiplier, shift = records.multiplier, records.shift
        if i.scaled:
            multiplier = fixed.row_multiplier(self._mantissa[: i.rows], multiplier)
            shift = shift + self._exponent[: i.rows]
        return self._finish(i, total, multiplier, shift)

    def _largest_tile(self, a: NDArray[Any], b: NDArray[Any]) -> Wide:
        """Return what the tiles of a @ b give, if the largest sum is kept and not the total."""
        size = self.arch.rows
        tiles = (slice(start, start + size) for start in range(0, len(b), size))
        return np.max([fixed.product(a[:, tile], b[tile]) for tile in tiles], axis=0)

    def _multiply_windows(
        self, i: isa.Matmul, weights: NDArray[Any], multiply: Callable[..., Wide]
    ) -> Wide:
        window = self._window_steps
        terms = windows.terms(window, i.depth, self.arch.rows)
        addresses = windows.row_starts(i, window)[:, None] + terms.offsets
        depth = stream.ceil_div(i.depth, self.arch.rows) * self.arch.rows
        codes = np.zeros((i.rows, depth), np.int16)
        # With no step between them, all groups read the same codes.
        width = self.arch.cols if window.group_step else i.cols
        totals = []
        for group, first in enumerate(range(0, i.cols, width)):
            codes[:, terms.positions] = self.scratchpad[addresses + group * window.group_step]
            totals.append(multiply(codes, weights[first : first + width, :depth].T))
        return np.hstack(totals)

    def _vector(self, i: isa.Vector, data: Bytes, a: Codes, b: Codes | None = None) -> Codes | None:
        if i.windowed:
            columns = np.arange(i.cols) * (not i.spread_a)
            a = self.scratchpad[windows.row_starts(i, self._window_steps)[:, None] + columns]
        peak, total = self._peak[: i.rows], self._total[: i.rows]
        if i.mode == Mode.PEAK:
            kept = a if b is None else np.where(b != 0, a, fixed.CODE_MIN)
            found = kept.max(axis=1, keepdims=True)
            peak[:] = np.maximum(peak, found) if i.resume else found
            return None
        records = self._records(data.tobytes(), i.cols)
        scale = records.multiplier, records.shift
        x, y = a.astype(np.int64), 1 if b is None else b
        match i.mode:
            case Mode.AFFINE:
                return self._finish(i, (x << fixed.AFFINE_POINT) + records.bias, *scale)
            case Mode.ADD:
                return self._finish(i, x * records.gain_a + y * records.gain_b, *scale)
            case Mode.MUL:
                return self._finish(i, x * y, *scale)
            case Mode.MAXIMUM:
                return self._finish(i, np.maximum(x, y), *scale)
            case Mode.SCALE:
                multiplier = self._mantissa[: i.rows] * records.multiplier
                return self._finish(i, x, multiplier, records.shift + self._exponent[: i.rows])
            case Mode.EXP:
                x -= peak
                powers = self._finish(i, x, *scale)
                if b is not None:
                    powers *= b != 0
                sums = powers.sum(axis=1, keepdims=True, dtype=np.int64)
                total[:] = total + sums if i.resume else sums
                return powers
            case Mode.SQUARES:
                sums = (x * x * records.multiplier).sum(axis=1, keepdims=True)
                total[:] = total + sums if i.resume else sums
        return None


def _stored(i: isa.Transfer, first_row: int, last_row: int) -> range:
    """Return the bytes that a transfer may write, given the offsets of its outermost rows."""
    is_store = isinstance(i, isa.Store)
    return range(i.memory + first_row, i.memory + last_row + 2 * i.cols) if is_store else range(0)


def _decoded(code: bytes) -> isa.Instruction:
    try:
        return isa.decode(code)
    except ValueError:
        raise ProgramFault(Fault.ILLEGAL_INSTRUCTION) from None


def _product(a: NDArray[Any], b: NDArray[Any]) -> Wide:
    """Return `fixed.product(a, b)`, which is quicker in strips of a large b."""
    width = max(1, _WEIGHTS_AT_ONCE // len(b))
    if b.shape[1] <= width:
        return fixed.product(a, b)
    a = a.astype(np.float64)
    strips = (b[:, first : first + width] for first in range(0, b.shape[1], width))
    return np.concatenate([fixed.product(a, strip) for strip in strips], axis=1)


def _legal(arch: Arch, i: isa.Instruction) -> bool:
    abilities = machine_of(arch).abilities
    if not abilities.has(type(i)) or any(getattr(i, count, 1) == 0 for count in isa.COUNTS):
        return False
    if isinstance(i, isa.Transfer):
        gather, narrow = i.gather, isinstance(i, isa.Load) and i.narrow
        lacking = (gather and not abilities.gathers) or (narrow and not abilities.narrow_loads)
        return not lacking
    if max(getattr(i, "rows", 1), getattr(i, "line", 1)) > arch.block_rows:
        return False
    if isinstance(i, isa.Matmul):
        if (i.hold or i.resume) and i.cols > arch.cols:
            return False
        if i.largest and not abilities.pools_on_the_array:
            return False
        if i.scaled and not abilities.vector_unit:
            return False
        if i.windowed and i.source == isa.Source.SCRATCHPAD:
            return False
        return i.source in abilities.weight_sources
    return True


def _is_aligned(arch: Arch, i: isa.Instruction) -> bool:
    if isinstance(i, isa.Transfer):
        return i.memory % 2 == 0 and i.pitch % (4 if i.gather else 2) == 0
    return not isinstance(i, isa.Streaming) or (i.stream | i.stream_bytes) % arch.word_bytes == 0


def _check_widths(arch: Arch, i: isa.Instruction) -> None:
    """The core keeps only as many address bits as it needs, and refuses more even if unused."""
    machine = machine_of(arch)
    for name, _, width, _ in isa.layout(type(i)):
        value = getattr(i, name)
        if width == 32 and name != "stream_bytes" and value >> machine.memory.byte_address_bits:
            raise ProgramFault(Fault.MEMORY_ADDRESS)
        counts = name in isa.COUNTS
        if width == 20 and value >> (machine.scratchpad.address_bits + counts):
            raise ProgramFault(Fault.SCRATCHPAD_ADDRESS)


def _same(a: Region, b: Region) -> bool:
    """Tell whether two regions of one shape have every code at the same address."""
    rows_match = a.rows == 1 or a.row_stride == b.row_stride
    return a.start == b.start and rows_match and (a.cols == 1 or a.col_stride == b.col_stride)
