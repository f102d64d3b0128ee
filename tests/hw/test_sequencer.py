import random
from dataclasses import replace

import pytest
from amaranth.sim import Simulator

from matloom.hw import legality
from matloom.sim.emulator import _is_aligned, _legal
from matloom.spec.core import isa
from matloom.spec.core.isa import Counter, Fault, Invert, Load, Source, Store
from matloom.spec.core.machine import machine_of
from tests.hw.engine_bench import CORES, DATA, NARROW, Bench, cores, matmul

OUT = 16384
COPY = Load(memory=DATA, cols=9), Store(memory=OUT, cols=9)


async def recovers(bench, ctx):
    """The next run has nothing of the last one in its queues."""
    bench.write(DATA, bench.random.randbytes(64))
    await bench.agree(ctx, *COPY)
    product = matmul(bench.arch)
    assert (await bench.run(ctx, product)).fault == Fault.NONE
    assert bench.computed[-1] == (product, bench.emulator.read(DATA, product.stream_bytes))


def faulty_programs(arch):
    memory, codes, word = arch.memory_bytes, arch.scratchpad_codes, arch.word_bytes
    product = matmul(arch, depth=5)
    length = product.stream_bytes
    yield Fault.ILLEGAL_INSTRUCTION, bytes(32)
    yield Fault.ILLEGAL_INSTRUCTION, Load(rows=0)
    yield Fault.MEMORY_ADDRESS, Load(memory=memory - 2, cols=2)
    yield Fault.MEMORY_ADDRESS, Store(memory=OUT, pitch=memory - 2, rows=9)
    yield Fault.MEMORY_ADDRESS, Store(memory=1 << 31)
    yield Fault.MEMORY_ADDRESS, replace(product, stream=memory - length + word)
    yield Fault.SCRATCHPAD_ADDRESS, Load(scratch=codes - 1, cols=2)
    yield Fault.SCRATCHPAD_ADDRESS, Load(scratch=1, col_stride=codes - 1, cols=300)
    yield Fault.SCRATCHPAD_ADDRESS, Store(memory=OUT, scratch=9, row_stride=codes - 9, rows=2)
    yield Fault.SCRATCHPAD_ADDRESS, Store(memory=OUT, scratch=1 << 19)
    yield Fault.SCRATCHPAD_ADDRESS, Load(cols=1 << 19)
    for wrong in (0, length - word, length + word, length + 1024):
        yield Fault.STREAM_LENGTH, replace(product, stream_bytes=wrong)


@cores("narrow", "compact")
def test_a_fault_is_the_emulators_and_the_next_run_works(arch):
    bench = Bench(arch, stall=0.2)

    async def script(ctx):
        for index, (fault, instruction) in enumerate(faulty_programs(arch)):
            # Alone, or with a stream that is fetched behind it.
            run = await bench.run(ctx, instruction, *[matmul(arch)][: index % 2])
            assert run.fault == bench.emulator.run(0, 9).fault == fault, instruction
            await recovers(bench, ctx)

    bench.simulate(script)


def test_bad_addresses_of_programs_gathers_and_the_compute_unit():
    bench = Bench(NARROW)

    async def script(ctx):
        assert (await bench.run(ctx, at=8)).fault == Fault.ILLEGAL_INSTRUCTION
        last = NARROW.memory_bytes - isa.INSTRUCTION_BYTES
        assert (await bench.run(ctx, at=last)).fault == Fault.NONE
        assert (await bench.run(ctx, Load(), at=last)).fault == Fault.MEMORY_ADDRESS
        for offset in (1, NARROW.memory_bytes - DATA, 2**32 - 2):
            bench.write(OUT, offset.to_bytes(4, "little"))
            run = await bench.run(ctx, Load(memory=DATA, pitch=OUT, gather=True))
            assert run.fault == Fault.MEMORY_ADDRESS
        ctx.set(bench.compute.bad_address, 1)
        assert (await bench.run(ctx, Invert())).fault == Fault.SCRATCHPAD_ADDRESS
        ctx.set(bench.compute.bad_address, 0)
        await recovers(bench, ctx)

    bench.simulate(script)


@cores("narrow")
def test_a_bus_error_stops_the_program(arch):
    bench = Bench(arch, stall=0.2)

    async def script(ctx):
        for address in (0, DATA + 16, OUT + 16):
            bench.memory.broken = address // arch.word_bytes
            assert (await bench.run(ctx, *COPY)).fault == Fault.BUS_ERROR
            bench.memory.broken = None
            await recovers(bench, ctx)

    bench.simulate(script)


@cores("wide")
def test_an_abort_at_any_time_leaves_the_core_clean(arch):
    bench = Bench(arch, stall=0.2)
    program = matmul(arch, depth=40), Load(cols=30), Store(memory=OUT, pitch=64, rows=4, cols=20)

    async def script(ctx):
        cycles = (await bench.run(ctx, *program)).cycles
        for moment in range(0, cycles - 40, cycles // 9):
            assert (await bench.run(ctx, *program, abort_after=moment)).fault == Fault.ABORTED
            await recovers(bench, ctx)

    bench.simulate(script)


def test_an_abort_as_the_program_ends_does_not_reach_the_next():
    bench = Bench(NARROW)

    async def script(ctx):
        cycles = (await bench.run(ctx)).cycles
        for moment in range(cycles - 6, cycles):
            assert (await bench.run(ctx, abort_after=moment)).fault in (Fault.NONE, Fault.ABORTED)
            assert (await bench.run(ctx)).fault == Fault.NONE

    bench.simulate(script)


def test_instructions_before_an_illegal_one_finish():
    bench = Bench(NARROW)

    async def script(ctx):
        run = await bench.run(
            ctx, Load(memory=DATA, cols=99), Store(memory=OUT, cols=99), bytes(32)
        )
        assert run.fault == Fault.ILLEGAL_INSTRUCTION

    bench.simulate(script)
    assert bench.memory.contents[OUT:][:198] == bench.memory.contents[DATA:][:198]


@cores("narrow")
def test_a_stream_is_not_fetched_until_the_store_that_it_waits_for_has_landed(arch):
    bench, product = Bench(arch), matmul(arch, at=OUT, depth=20, wait=isa.Unit.DMA)
    codes = product.stream_bytes // 2

    async def script(ctx):
        await bench.run(ctx, Load(memory=DATA, cols=codes), Store(memory=OUT, cols=codes), product)

    bench.simulate(script)
    assert bench.computed == [(product, bench.emulator.read(DATA, product.stream_bytes))]


def test_units_overlap_unless_told_to_wait_and_counters_count():
    bench, product = Bench(CORES["wide"]), matmul(CORES["wide"], depth=800)
    empty = matmul(bench.arch, hold=True, source=Source.SCRATCHPAD)
    load = Load(cols=300, col_stride=2)  # A code a cycle, which leaves the memory time to spare.

    async def script(ctx):
        ctx.set(bench.compute.array_active, 1)
        serial = await bench.run(ctx, load, replace(product, wait=isa.Unit.DMA), empty)
        before = bench.memory.words
        ctx.set(bench.compute.array_active, 0)
        run = await bench.run(ctx, load, product, empty)
        assert run.fault == Fault.NONE and run.cycles < serial.cycles - 100
        assert run.counters[Counter.CYCLES] == run.cycles
        assert run.counters[Counter.MEMORY_WORDS] == bench.memory.words - before
        assert serial.counters[Counter.STALL_DMA] > 300 > run.counters[Counter.STALL_DMA]
        assert serial.counters[Counter.ARRAY] > 500 and run.counters[Counter.ARRAY] == 0
        await ctx.tick().repeat(5)
        assert list(ctx.get(bench.dut.control.counters)) == list(run.counters.values())

    bench.simulate(script)


@pytest.mark.parametrize("lanes", [1, 2])
def test_an_instruction_waits_for_its_own_unit_and_for_those_that_it_names(lanes):
    bench = Bench(replace(NARROW, lanes=lanes))
    product = matmul(bench.arch, depth=100)
    vector = isa.Vector(stream=DATA, stream_bytes=32, uniform=True)

    async def script(ctx):
        for wait in (isa.NO_UNITS, isa.Unit.DMA, isa.Unit.ARRAY):
            await bench.run(ctx, product, replace(vector, wait=wait))
            overtakes = lanes > 1 and wait is not isa.Unit.ARRAY
            assert (bench.computed[-1][0] == product) == overtakes

    bench.simulate(script)


@cores()
def test_legality_is_the_emulators(arch):
    dut, rng = legality.Legality(machine_of(arch)), random.Random(0)
    near = [0, 1, 2, 3, 4, 8, 16, arch.cols, arch.cols + 1, arch.block_rows, arch.block_rows + 1]

    async def bench(ctx):
        ctx.set(dut.check, 1)
        verdicts = []
        for _ in range(1000):
            word = rng.choice([*range(16), *isa.INSTRUCTIONS, *[isa.Matmul.opcode] * 5])
            for field in isa.layout(isa.INSTRUCTIONS.get(word, isa.End)):
                value = rng.choice(near) if rng.random() < 0.4 else 8
                word |= value % (1 << field.width) << field.offset
            try:
                instruction = isa.decode(word.to_bytes(isa.INSTRUCTION_BYTES, "little"))
                legal = _legal(arch, instruction) and _is_aligned(arch, instruction)
            except ValueError:
                legal = False
            ctx.set(dut.instruction, word)
            await ctx.tick().repeat(legality.LATENCY)
            assert ctx.get(dut.fault) == (Fault.NONE if legal else Fault.ILLEGAL_INSTRUCTION)
            verdicts.append(legal)
        assert 100 < sum(verdicts) < 900

    simulator = Simulator(dut)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
