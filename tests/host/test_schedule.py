"""The scheduler, against the integer graph."""

import numpy as np
import pytest

import matloom
from matloom.host.schedule import estimate, plan
from matloom.host.schedule.outline import Doubling
from matloom.spec.core import isa
from matloom.spec.core.arch import PRESETS, Arch, vary
from matloom.support.errors import CapacityError
from tests.host.graphs import Builder, assert_runs_exactly, random_mlp, random_network
from tests.host.models import mlp

ODD = Arch(rows=3, cols=5, scratchpad_bytes=8192, block_rows=7)
WIDE = Arch(rows=4, cols=8, scratchpad_bytes=8192, memory="axi")
#: Two ports of 128 bits. Four columns share a word, and a tile's last word is part empty.
WIDEST = vary(WIDE, cols=6, lanes=3, block_rows=24, memory_bits=256, memory_ports=2)
#: It has all that grows with the array: clusters of lanes, more inverters, a third rotator stage.
MANY_LANES = vary(WIDEST, cols=20, lanes=10, winograd=True, scratchpad_bytes=16384)
TINY = vary(PRESETS["icebreaker"], scratchpad_bytes=256, memory_bytes=1 << 20)


def run(arch, bundle, inputs, target="emu"):
    with matloom.connect(target, arch) as device:
        return assert_runs_exactly(device, bundle, inputs)


def transfers(net, kind):
    return sum(i.rows * i.cols for i in net.plan.instructions if isinstance(i, kind))


@pytest.mark.parametrize("seed", range(40))
def test_random_networks_equal_the_graph_on_every_core(seed):
    network = random_network(seed)
    for arch in (Arch(), ODD, WIDE if seed % 2 else WIDEST):
        run(arch, *network)


@pytest.mark.parametrize("seed", range(8))
def test_random_mlps_need_no_vector_unit(seed):
    run(TINY, *random_mlp(seed))


@pytest.mark.parametrize(
    ("arch", "seeds"),
    [
        pytest.param(Arch(), range(12), id="ulx3s-85f"),
        pytest.param(Arch(rows=4, cols=4), range(12, 40), id="4x4"),
        pytest.param(ODD, range(40, 64), id="3x5"),
        pytest.param(WIDEST, range(64, 76), id="256-bits", marks=pytest.mark.slow),
        pytest.param(MANY_LANES, range(40), id="10-lanes", marks=pytest.mark.slow),
        *(
            pytest.param(
                vary(ODD, rows=rows, memory="litedram", memory_bits=bits),
                range(24),
                id=f"{bits}-bits",
                marks=pytest.mark.slow,
            )
            for rows, bits in ((3, 32), (8, 128))
        ),
    ],
)
def test_random_networks_equal_the_graph_on_the_rtl(arch, seeds):
    with matloom.connect("verilator", arch) as device:
        for seed in seeds:
            assert_runs_exactly(device, *random_network(seed))


@pytest.mark.parametrize("target", ["emu", "verilator"])
def test_a_sum_longer_than_the_scratchpad_is_split(target):
    b = Builder(0)
    net = run(ODD, *b.finish(b.table(b.linear(b.input(3, 5000), 7))), target)
    assert any(getattr(i, "hold", False) for i in net.plan.instructions)


def partial_tiles(net):
    (program,) = net.plan.programs
    return [t for stage in program.placement.stages for t in stage.outline.tiles if t.partial]


def test_long_attention_tiles_and_spills():
    b = Builder(0)
    run(WIDE, *b.finish(b.attention(b.input(1, 300, 8), 2, 16)))


@pytest.mark.parametrize("target", ["emu", "verilator"])
def test_scores_stay_out_of_memory_when_keys_and_values_do_not_fit(target):
    b = Builder(0)
    length, size = 251, 11
    net = run(ODD, *b.finish(b.attention(b.input(1, length, 4), 1, size)), target)
    assert [tile.loaded for tile in partial_tiles(net)] == [True, True]
    # Queries, keys, values, the values' transpose, and the result.
    assert transfers(net, isa.Store) == 5 * length * size


@pytest.mark.parametrize("target", ["emu", "verilator"])
def test_a_residual_in_a_tile_is_updated_in_strips(target):
    b = Builder(0)
    x = b.normalize(b.input(56, 101))
    y = b.normalize(b.binary(x, b.linear(b.table(b.linear(x, 430)), 101), "add"))
    net = run(ODD, *b.finish(y), target)
    assert [tile.loaded for tile in partial_tiles(net)] == [False]
    assert transfers(net, isa.Store) == 56 * 101


def test_a_block_with_one_slot_for_each_tile_loads_under_the_block_before():
    bundle, inputs = mlp(512, 384, 1536, 384)
    found = plan(bundle.graph, PRESETS["ecpix5-85f"], inputs)
    (stage,) = found.programs[0].placement.stages
    assert stage.tiling.doubling is Doubling.NONE
    cycles, _, timeline = estimate(found)
    assert sum(activity.end - activity.start for activity in timeline) > 1.01 * cycles


def test_a_block_that_fits_stores_only_its_result():
    b = Builder(0)
    x = b.input(1, 32, 64)
    h = b.normalize(b.binary(x, b.linear(b.attention(x, 4, 16), 64), "add"))
    y = b.normalize(b.binary(h, b.linear(b.table(b.linear(h, 256)), 64), "add"))
    net = run(Arch(), *b.finish(b.linear(y, 8)))
    assert transfers(net, isa.Store) == 32 * 8


@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_residual_stream_stays_on_chip_while_layers_spill(pre_norm):
    b = Builder(0)
    x = b.linear(b.input(1, 32, 3), 72)
    for _ in range(2):
        for branch in (lambda h: b.attention(h, 3, 24), lambda h: b.table(b.linear(h, 288))):
            x = b.binary(x, b.linear(branch(b.normalize(x) if pre_norm else x), 72), "add")
            x = x if pre_norm else b.normalize(x)
    net = run(Arch(rows=8, cols=2, scratchpad_bytes=20_480), *b.finish(b.linear(x, 2)))
    (program,) = net.plan.programs
    stored = {s.operation.node.op for s in program.steps if type(s.instruction) is isa.Store}
    assert "linear" in stored
    assert "add" not in stored


def test_the_first_load_is_joined_and_ends_in_a_short_piece():
    b = Builder(0)
    net = run(Arch(), *b.finish(b.linear(b.input(128, 256), 256)))
    bulk, rest, layer = net.plan.instructions[:3]
    assert (bulk.cols, rest.cols, layer.wait) == (128 * 256 - 16, 16, isa.Unit.DMA)


def test_layers_share_memory():
    def working_bytes(layers):
        b = Builder(0)
        x = b.input(1, 64, 32)
        for _ in range(layers):
            x = b.binary(x, b.linear(b.attention(x, 2, 16), 32), "add")
        bundle, inputs = b.finish(x)
        (program,) = plan(bundle.graph, WIDE, inputs).programs
        return program.address - program.upload_address - program.upload_bytes

    assert 0 < working_bytes(6) == working_bytes(3)


def test_a_tied_table_is_stored_once():
    b = Builder(0)
    table = (b.codes((999, 64)) >> 8).astype(np.int8)
    net = run(Arch(), *b.finish(b.linear(b.embedding(table, 2, 5), 999, weight=table)))
    assert net.plan.weight_bytes < 1.25 * table.nbytes


def test_an_estimate_accounts_for_every_cycle_and_product():
    b = Builder(0)
    bundle, inputs = b.finish(b.linear(b.linear(b.input(50, 30), 20), 10))
    found = estimate(plan(bundle.graph, Arch(), inputs))
    assert [layer.macs for layer in found.layers] == [50 * 30 * 20, 50 * 20 * 10]
    assert sum(layer.cycles for layer in found.layers) == found.cycles
    assert 0 <= found.cycles - max(activity.end for activity in found.timeline) < 10


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b.linear(b.input(32, 32), 32),
        lambda b: b.linear(b.table(b.linear(b.input(500, 12), 20)), 3),
        lambda b: b.linear(b.input(1, 256), 256),
        lambda b: b.normalize(b.linear(b.attention(b.input(2, 40, 64), 4, 16), 64)),
    ],
    ids=["square", "mlp", "row", "attention"],
)
def test_the_estimate_is_within_five_percent_of_the_rtl(make):
    b = Builder(0)
    net = run(Arch(), *b.finish(make(b)), "verilator")
    assert estimate(net.plan).cycles == pytest.approx(net.stats.cycles, rel=0.05)


@pytest.mark.parametrize(
    ("make", "arch", "message"),
    [
        (lambda b: b.linear(b.input(1, 400), 400), "icebreaker", r"163,232 bytes.*131,072"),
        (lambda b: b.linear(b.input(1, 4), 4, wide=True), "icebreaker", "16-bit weights"),
        (lambda b: b.linear(b.input(1, 4096), 1), "icebreaker", "accumulator_bits"),
        (lambda b: b.softmax(b.input(1, 4)), "icebreaker", "softmax.*vector unit"),
        (lambda b: b.softmax(b.input(1, 5000)), ODD, "One row of softmax"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_reason(make, arch, message):
    b = Builder(0)
    with pytest.raises(CapacityError, match=message):
        run(arch, *b.finish(make(b)))


def test_a_long_product_is_refused_only_in_a_call_whose_factors_could_overflow():
    b, depth = Builder(0), 1 << 14
    one = {"multiplier": np.array([1]), "shift": np.array([30])}
    product = b.node("matmul", a=b.input(1, depth), b=b.input(depth, 1), **one)
    bundle, _ = b.finish(product)
    bundle.graph.nodes[0].args["diffuse"] = True
    net = matloom.connect("emu", "ecpix5-85f").load(bundle)
    lowest = np.full((1, depth), -32768, np.float32)
    assert np.ravel(net(lowest / 2, lowest.T)) == [depth / 2]
    with pytest.raises(CapacityError, match="over 16384 terms"):
        net(lowest, lowest.T)


def test_a_stream_that_lacks_room_moves_only_the_rows_that_must_make_way():
    """The feed-forward layers fill this scratchpad with half of the rows at a time."""
    b, rows, width = Builder(0), 128, 128
    x = b.linear(b.input(rows, 3), width)
    for _ in range(2):
        x = b.normalize(b.binary(x, b.linear(b.attention(x, 4, 32, late=True), width), "add"))
        x = b.normalize(b.binary(x, b.linear(b.table(b.linear(x, 4 * width)), width), "add"))
    arch = vary(PRESETS["ecpix5-85f"], scratchpad_bytes=88 * 1024)
    (program,) = run(arch, *b.finish(b.matmul(b.input(1, rows), x))).plan.programs
    stages, moves = program.placement.stages, program.placement.moves
    assert any(stage.tiling.block.halved for stage in stages)
    stream = {move.buffer for move in moves if move}
    stores = [s for s in program.steps if isinstance(s.instruction, isa.Store)]
    stored = sum(s.instruction.rows * s.instruction.cols for s in stores if s.buffer in stream)
    assert 0 < stored < len(stream) * rows * width
