"""What the emulator refuses. Its results are checked against the graph with the scheduler."""

from dataclasses import replace

import numpy as np
import pytest

from matloom.sim import unpacked
from matloom.sim.emulator import Emulator
from matloom.spec.core import isa, stream
from matloom.spec.core.arch import Arch
from matloom.spec.core.isa import Fault
from matloom.support.errors import DeviceError

RECORDS = {"stream": 1024, "stream_bytes": 64, "uniform": True}


def run(*program, arch=None):
    core = Emulator(arch or Arch())
    core.write(0, b"".join(map(isa.encode, (*program, isa.End()))))
    return core.run(0, 100).fault


def test_a_missing_wait_is_a_race():
    load = isa.Load(memory=2048, scratch=100, cols=8)
    for wait in (isa.NO_UNITS, isa.Unit.ARRAY):
        with pytest.raises(DeviceError, match="1 races with instruction 0 for the scratchpad"):
            run(load, isa.Vector(a=107, out=200, wait=wait, **RECORDS))
    assert run(load, isa.Vector(a=107, out=200, wait=isa.Unit.DMA, **RECORDS)) == Fault.NONE
    assert run(load, isa.Vector(a=108, out=200, **RECORDS)) == Fault.NONE
    assert run(load, isa.Load(scratch=0), isa.Vector(a=107, out=200, **RECORDS)) == Fault.NONE


PRODUCT = isa.Matmul(source=isa.Source.SCRATCHPAD, a=0, b=1, out=2, **RECORDS)
VECTOR = isa.Vector(a=10, out=10, **RECORDS)


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        (PRODUCT, replace(VECTOR, a=2), "the scratchpad"),
        (PRODUCT, replace(VECTOR, out=1), "the scratchpad"),
        (isa.Table(stream=4096, stream_bytes=4096), replace(VECTOR, table=True), "the table"),
        (isa.Window(), replace(VECTOR, windowed=True), "the window"),
        (replace(PRODUCT, scaled=True), isa.Invert(), "the factor"),
        (isa.Store(memory=1086, scratch=50), VECTOR, "a stream"),
    ],
)
def test_units_race_for_all_that_they_share_in_either_order(one, other, shared):
    for first, second in ((one, other), (other, one)):
        with pytest.raises(DeviceError, match=shared):
            run(first, second)
        assert run(first, replace(second, wait=first.unit)) == Fault.NONE


def test_a_product_resumes_only_the_sums_of_the_product_before_it():
    """On the core, every product adds up in the same accumulators."""
    first = replace(PRODUCT, hold=True, stream_bytes=0)
    last = replace(PRODUCT, resume=True)
    assert run(first, VECTOR, last) == Fault.NONE
    for program in ((first, PRODUCT, last), (first, last, last), (first, replace(last, rows=2))):
        with pytest.raises(DeviceError, match="did not hold its sums"):
            run(*program)


def test_a_core_of_one_lane_runs_vector_instructions_in_turn_with_products():
    assert run(PRODUCT, replace(VECTOR, a=2), arch=Arch(lanes=1)) == Fault.NONE


def test_a_result_may_replace_its_operand_but_not_straddle_it():
    assert run(isa.Vector(a=0, out=0, cols=8, **RECORDS)) == Fault.NONE
    with pytest.raises(DeviceError, match="overlaps"):
        run(isa.Vector(a=0, out=1, cols=8, **RECORDS))


@pytest.mark.parametrize(
    ("instruction", "fault"),
    [
        (isa.Load(rows=0), Fault.ILLEGAL_INSTRUCTION),
        (isa.Load(memory=1), Fault.ILLEGAL_INSTRUCTION),
        (isa.Store(memory=(32 << 20) - 2, cols=2), Fault.MEMORY_ADDRESS),
        (isa.Load(scratch=163_839, cols=2), Fault.SCRATCHPAD_ADDRESS),
        (isa.Table(stream_bytes=64), Fault.STREAM_LENGTH),
    ],
)
def test_faults(instruction, fault):
    assert run(instruction) == fault


def test_an_instruction_like_an_earlier_one_is_still_checked_at_its_own_address():
    assert run(isa.Load(memory=2048), isa.Load(memory=2049)) == Fault.ILLEGAL_INSTRUCTION
    assert run(isa.Load(cols=2), isa.Load(memory=(32 << 20) - 2, cols=2)) == Fault.MEMORY_ADDRESS
    assert run(VECTOR, replace(VECTOR, stream=32 << 20)) == Fault.MEMORY_ADDRESS


def test_a_kept_instruction_is_still_checked_for_races():
    core, load = Emulator(Arch()), isa.Load(memory=2048, scratch=100, cols=8)
    reader = isa.Vector(a=107, out=200, **RECORDS)
    core.write(0, b"".join(map(isa.encode, (reader, isa.End(), load, reader, isa.End()))))
    assert core.run(0, 100).fault == Fault.NONE
    for _ in range(2):
        with pytest.raises(DeviceError, match="races"):
            core.run(2 * isa.INSTRUCTION_BYTES, 100)


@pytest.mark.parametrize("kept_bytes", [0, unpacked.KEPT_BYTES])
def test_kept_weights_follow_memory_however_a_layer_is_cut(monkeypatch, kept_bytes):
    monkeypatch.setattr(unpacked, "KEPT_BYTES", kept_bytes)
    arch, rng, depth, groups = Arch(), np.random.default_rng(0), 20, 6
    core, cols = Emulator(arch), groups * arch.cols
    x = core.scratchpad[:depth] = rng.integers(-9, 9, depth)
    weights = rng.integers(-99, 99, (cols, depth), np.int8)
    records = stream.pack_records(arch, np.zeros(cols), 1, 0)
    for _ in range(60):
        if rng.random() < 0.3:
            weights[rng.integers(cols), rng.integers(depth)] = rng.integers(-99, 99)
        layer = np.hstack([stream.pack_tiles(arch, weights), records])
        core.memory[: layer.size] = layer.ravel()
        first, stop = sorted(rng.choice(groups + 1, 2, replace=False).tolist())
        strip = weights[first * arch.cols : stop * arch.cols]
        place = {"stream": first * layer.shape[1], "stream_bytes": layer[first:stop].size}
        core.execute(isa.Matmul(out=100, cols=len(strip), depth=depth, **place))
        assert np.array_equal(core.scratchpad[100:][: len(strip)], strip @ x)
