"""One run of the core: its instructions, and where its inputs and outputs lie in memory."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from matloom.spec.core import isa
from matloom.spec.core.addresses import meet
from matloom.spec.model.fixed import Codes

from .batches import Excess, OutOfMemory
from .constants import Constants, aligned
from .dependences import dependences
from .emit import Step, emit
from .forwarding import forward
from .head_start import with_head_starts
from .listing import States, Upload
from .lower import lower
from .opening import join_first_load
from .operation import Operation
from .order import interleave
from .placement import Placement, place
from .segments import Segment
from .timing import timing_of


@dataclass(frozen=True)
class Download:
    """A result: a strided view, in codes, of `size` bytes of memory."""

    address: int
    size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def codes(self, data: bytes) -> Codes:
        flat = np.frombuffer(data, "<i2")[self.offset :]
        return as_strided(flat, self.shape, [2 * stride for stride in self.strides]).astype(
            np.int16
        )


@dataclass(frozen=True, eq=False)
class Program:
    """One run of the core, for one segment of a graph and one shape of its inputs.

    Memory holds the constants, the uploads, the buffers that spill, and then the code, unless that
    has been moved to the program cache.
    """

    steps: list[Step]
    #: By the timing model. `estimate` also says where they go.
    estimated_cycles: int
    uploads: list[Upload]
    downloads: dict[str, Download]
    placement: Placement
    #: The model's own multiply-accumulates, by module.
    macs: dict[str, int]
    #: Another address for the code, where the next program's data will not overwrite it.
    cached_at: int | None = None

    @property
    def upload_address(self) -> int:
        return self.placement.uploads.start

    @property
    def upload_bytes(self) -> int:
        return len(self.placement.uploads)

    @property
    def address(self) -> int:
        """Where the code goes."""
        return self.placement.end if self.cached_at is None else self.cached_at

    @property
    def instructions(self) -> list[isa.Instruction]:
        return [step.instruction for step in self.steps] + [isa.End()]

    @cached_property
    def code(self) -> bytes:
        return b"".join(map(isa.encode, self.instructions))

    @property
    def code_bytes(self) -> int:
        return (len(self.steps) + 1) * isa.INSTRUCTION_BYTES

    @property
    def end(self) -> int:
        """The memory that it needs, from address 0."""
        return self.placement.end + self.code_bytes

    @property
    def data_addresses(self) -> range:
        """The memory that a run and its inputs write, states aside."""
        return range(self.upload_address, self.placement.end)

    @property
    def code_addresses(self) -> range:
        return range(self.address, self.address + self.code_bytes)

    def meets(self, other: "Program") -> bool:
        """Tell whether the data or code of two programs share any memory."""
        mine, theirs = ((each.data_addresses, each.code_addresses) for each in (self, other))
        return any(meet(a, b) for a in mine for b in theirs)

    def inputs(self, values: Mapping[str, Any]) -> bytes:
        """Return the bytes that belong at `upload_address` for one call."""
        parts = (upload.content(values).tobytes() for upload in self.uploads)
        return b"".join(part.ljust(aligned(len(part)), b"\0") for part in parts)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Planning makes many objects that all stay alive. Searching them takes a fifth of its time."""
    was_enabled = gc.isenabled()
    if was_enabled:  # If not, another thread may be about to turn it on again.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def fit(
    segment: Segment,
    constants: Constants,
    values: Mapping[str, Any],
    room: range,
    states: States | None = None,
) -> Program | Excess:
    """Schedule a segment for the shapes in `values`, or say how much more than `room` it needs."""
    arch, timing = constants.arch, timing_of(constants.arch)
    lowered = lower(segment, constants, values, states or constants.states)
    placement = place(arch, lowered, room.start)
    if placement.end > room.stop:
        return Excess(placement.end - room.start, len(room))

    steps = forward(constants, emit(constants, lowered.operations, placement))
    steps = join_first_load(timing, with_head_starts(timing, steps))
    end = placement.end + (len(steps) + 1) * isa.INSTRUCTION_BYTES
    if end > room.stop:
        return Excess(end - room.start, len(room))
    steps, cycles = interleave(timing, steps, dependences(arch, steps, placement.addresses))

    downloads = {
        name: Download(
            # An empty result has no place.
            placement.addresses.get(view.buffer, 0),
            aligned(2 * view.buffer.size),
            view.offset,
            view.shape,
            view.array.strides,
        )
        for name, view in lowered.downloads.items()
    }
    return Program(steps, cycles, lowered.uploads, downloads, placement, _macs(lowered.operations))


def build(
    segment: Segment,
    constants: Constants,
    values: Mapping[str, Any],
    room: range,
    states: States | None = None,
) -> Program:
    """As `fit`, for an input that cannot be cut down: too little room is an error."""
    program = fit(segment, constants, values, room, states)
    if isinstance(program, Excess):
        working = room.start + program.needed - constants.end
        raise OutOfMemory(constants.arch, constants.end, working)
    return program


def _macs(operations: Sequence[Operation]) -> dict[str, int]:
    macs: dict[str, int] = {}
    for op in operations:
        terms = op.kernel.terms if op.kernel else op.depth // op.node.args.get("groups", 1)
        count = op.rows * op.out.cols * terms if op.node.counted else 0
        macs[op.node.module] = macs.get(op.node.module, 0) + count
    return macs
