"""Floors on speed. Cycles are exact, so a slower schedule fails here whatever the host is doing.

Each figure is what the scheduler reaches. When a change lowers one, write the new figure down.
"""

import pytest

import matloom
from matloom.bench import workloads
from matloom.host.schedule import estimate, plan
from matloom.spec.core.arch import PRESETS
from tests.host.graphs import Builder, assert_runs_exactly
from tests.host.models import long_attention, minilm, mlp, transformer_block

#: A change may move a burst across a refresh of the SDRAM, but may cost no more than this.
SLACK = 1.005


@pytest.mark.parametrize(
    ("make", "sizes", "cycles"),
    [
        pytest.param(mlp, (512, 512, 512), 1_153_151, id="linear"),
        pytest.param(transformer_block, (128, 192, 6), 642_637, id="transformer"),
        pytest.param(mlp, (512, 512, 1024), 2_206_872, id="wide-linear", marks=pytest.mark.slow),
    ],
)
def test_cycles_on_the_rtl(make, sizes, cycles):
    bundle, inputs = make(*sizes)
    with matloom.connect("verilator", "ulx3s-85f") as device:
        net = device.load(bundle)
        net(**inputs)
    assert net.stats.cycles <= SLACK * cycles
    # Asking again and again whether the program has ended would show here.
    payload = net.plan.link_bytes + net.plan.program_bytes
    assert net.stats.link_bytes < 1.06 * payload


def test_cycles_with_ddr3_on_the_rtl():
    with matloom.connect("verilator", "ecpix5-85f") as device:
        net = assert_runs_exactly(device, *transformer_block(128, 384, 12))
    assert net.stats.cycles <= SLACK * 1_196_735


@pytest.mark.slow
def test_the_kv260_streams_a_word_of_weights_in_nearly_every_cycle():
    with matloom.connect("verilator", "kv260") as device:
        net = assert_runs_exactly(device, *mlp(1, 512, 1024))
    assert net.stats.cycles <= SLACK * 18_660


def test_cycles_of_a_convolutional_network_on_the_rtl():
    work = workloads.network("DS-CNN")
    with matloom.connect("verilator", "ulx3s-12f") as device:
        net = device.load(work.bundle)
        net(work.x)
    assert net.stats.cycles <= SLACK * 269_158


@pytest.mark.slow
def test_cycles_of_resnet_18_with_ddr3_on_the_rtl():
    work = workloads.network("ResNet-18")
    with matloom.connect("verilator", "ecpix5-85f") as device:
        net = device.load(work.bundle)
        net(work.x)
    assert net.stats.cycles <= SLACK * 8_337_606


def test_long_keys_stay_in_the_scratchpad_for_all_rows_of_their_head():
    b = Builder(0)
    bundle, inputs = b.finish(b.attention(b.input(200, 4), heads=2, size=24))
    with matloom.connect("emu", "ulx3s-12f") as device:
        net = assert_runs_exactly(device, bundle, inputs)
    stages = net.plan.programs[0].placement.stages
    kept = [(s, tile) for s in stages for tile in s.outline.tiles if tile.periodic]
    assert any(s.outline.stays_for_a_period(tile, s.tiling.block) for s, tile in kept)


@pytest.mark.parametrize(
    ("core", "make", "sizes", "cycles"),
    [
        ("ulx3s-85f", minilm, (32,), 5_985_754),
        ("ulx3s-85f", minilm, (128,), 12_301_315),
        ("axi-16x16", minilm, (128,), 6_403_119),
        ("ecpix5-85f", minilm, (128,), 6_687_547),
        pytest.param("kv260", minilm, (128,), 1_700_727, marks=pytest.mark.slow),
        ("ecpix5-85f", long_attention, (1500, False), 3_569_467),
        ("ecpix5-85f", long_attention, (1500, True), 2_805_039),
        ("ecpix5-85f", long_attention, (1500, True, 2), 5_387_470),
        ("ecpix5-85f", mlp, (512, 512, 1024), 1_153_266),
        ("ecpix5-85f", mlp, (1, 512, 1024), 127_561),
        ("kv260", mlp, (1, 512, 1024), 18_618),
        ("ulx3s-25f", minilm, (32,), 22_124_735),
        ("ulx3s-85f", mlp, (512, 512, 1024), 2_201_974),
        ("ulx3s-85f", mlp, (1, 512, 1024), 282_615),
        ("ulx3s-85f", mlp, (128, 384, 1536, 384), 1_327_262),
        ("icebreaker", mlp, (64, 64, 64, 10), 79_874),
    ],
)
def test_estimated_cycles(core, make, sizes, cycles):
    bundle, inputs = make(*sizes)
    assert estimate(plan(bundle.graph, PRESETS[core], inputs)).cycles <= SLACK * cycles


@pytest.mark.parametrize(
    ("name", "core", "cycles"),
    [
        ("DS-CNN", "ulx3s-12f", 267_347),
        ("DS-CNN", "icebreaker", 949_616),
        pytest.param("ResNet-8", "ulx3s-12f", 874_340, marks=pytest.mark.slow),
        pytest.param("MobileNetV1 0.25", "ulx3s-12f", 1_030_828, marks=pytest.mark.slow),
        pytest.param("autoencoder", "ulx3s-12f", 193_742, marks=pytest.mark.slow),
        pytest.param("ResNet-18", "ulx3s-85f", 17_031_964, marks=pytest.mark.slow),
        pytest.param("ResNet-18", "ecpix5-85f", 8_352_622, marks=pytest.mark.slow),
    ],
)
def test_estimated_cycles_of_convolutional_networks(name, core, cycles):
    work = workloads.network(name)
    found = estimate(plan(work.bundle.graph, PRESETS[core], {"input": work.x.numpy()})).cycles
    assert found <= SLACK * cycles
