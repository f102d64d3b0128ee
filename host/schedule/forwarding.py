"""Sparing codes the way through memory, where a stage loads what the stage before has just stored.

If the scratchpad still holds those codes, the load is left out, or becomes a copy by the lanes. A
store is then left out too, if nothing else loads what it wrote. This comes before the ordering.
"""

from collections.abc import Sequence
from typing import NamedTuple

from matloom.spec.core import isa
from matloom.spec.core.footprint import footprint
from matloom.spec.core.machine import machine_of

from . import instructions
from .constants import Constants
from .emit import Step
from .instructions import ScratchBlock
from .views import Buffer, Origin

#: A store is forgotten after this many steps. By then its room has mostly been used again.
_REACH = 64


class _Stored(NamedTuple):
    position: int
    store: isa.Store


def forward(constants: Constants, steps: Sequence[Step]) -> list[Step]:
    #: What becomes of each step.
    found: list[list[Step]] = []
    #: By buffer and address in memory: the stores whose codes are still in the scratchpad.
    intact: dict[tuple[Buffer, int], _Stored] = {}
    forwarded: list[tuple[Buffer, _Stored]] = []
    for position, step in enumerate(steps):
        i, operation, buffer = step
        found.append([step])
        if isinstance(i, isa.Load) and buffer and (source := intact.get((buffer, i.memory))):
            copies = _copies(constants, source.store, i)
            if copies is not None:
                found[-1] = [Step(copy, operation) for copy in copies]
                forwarded.append((buffer, source))
        if intact:
            _forget_spoiled(intact, i, position)
        if isinstance(i, isa.Store) and buffer and _is_one_run(i) and _is_private(buffer):
            intact[buffer, i.memory] = _Stored(position, i)

    loads: dict[Buffer | None, list[isa.Load]] = {buffer: [] for buffer, _ in forwarded}
    for i, _, buffer in (step for each in found for step in each if step.buffer in loads):
        loads[buffer] += [i] if isinstance(i, isa.Load) else []
    for buffer, (position, store) in forwarded:
        if not any(_may_read(load, store) for load in loads[buffer]):
            found[position] = []
    return [step for each in found for step in each]


def _is_private(buffer: Buffer) -> bool:
    """Tell a buffer that only this program reads."""
    return buffer.origin is Origin.COMPUTED and not buffer.downloaded


def _is_one_run(i: isa.Transfer) -> bool:
    is_spread = isinstance(i, isa.Load) and (i.col_stride != 1 or i.narrow)
    return i.rows == 1 and not (i.gather or is_spread)


def _copies(constants: Constants, store: isa.Store, load: isa.Load) -> list[isa.Vector] | None:
    """Return what can take a load's place, or None if it must stay."""
    arch, codes = constants.arch, load.cols
    if not _is_one_run(load) or codes != store.cols:
        return None
    if load.scratch == store.scratch:
        return []
    machine = machine_of(arch)
    # The lanes' time for a code, against that of storing it and loading it.
    is_faster = 1 / arch.lanes < 2 * machine.memory.word_cycles / machine.memory.word_codes
    if abs(load.scratch - store.scratch) < codes or codes % arch.cols:
        return None
    if not (machine.abilities.vector_unit and is_faster):
        return None
    source, out = ScratchBlock(store.scratch, arch.cols), ScratchBlock(load.scratch, arch.cols)
    rows = codes // arch.cols
    return list(instructions.copies(arch, constants.identity, source, out, rows, arch.cols))


def _forget_spoiled(
    intact: dict[tuple[Buffer, int], _Stored], i: isa.Instruction, position: int
) -> None:
    """Drop the stores that lie too far back, and those whose codes an instruction writes over."""
    first, last = next(((region.start, region.last) for region in footprint(i).writes), (0, -1))
    for key, (stored_at, store) in list(intact.items()):
        is_overwritten = store.scratch <= last and first < store.scratch + store.cols
        if is_overwritten or position - stored_at >= _REACH:
            del intact[key]


def _may_read(load: isa.Load, store: isa.Store) -> bool:
    end = load.memory + (load.rows - 1) * load.pitch + 2 * load.cols
    return load.gather or (load.memory < store.memory + 2 * store.cols and store.memory < end)
