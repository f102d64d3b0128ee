"""Each family's multiplier against the core's own, and each PLL's settings against its limits."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from amaranth import Module, Signal
from amaranth.back import verilog
from amaranth.hdl import Fragment

from matloom.boards.catalog import BOARDS
from matloom.boards.families.ecp5_netlist import absorb_output_registers, localize_constants
from matloom.hw.multiplier import Multiplier
from matloom.sim import verilator
from matloom.sim.board.model import cell_models

SHAPES = [(16, 8), (16, 16), (16, 7), (17, 16), (16, 17), (18, 18), (18, 5), (2, 2)]


@pytest.mark.parametrize("name", ["ulx3s-85f", "icebreaker", "tang-nano-9k"])
def test_the_dsp_block_multiplies_like_the_model(name):
    m = Module()
    widths = {"a": 18, "b": 18, "load_b": 1, "wrong": len(SHAPES) + 1}
    a, b, load_b, wrong = (Signal(width, name=port) for port, width in widths.items())
    pairs = [(Multiplier(*shape), BOARDS[name].family().multiplier(*shape)) for shape in SHAPES]
    for n, pair in enumerate(pairs):
        for block in pair:
            m.submodules += block
            m.d.comb += [block.a.eq(a[-len(block.a) :]), block.b.eq(b[-len(block.b) :])]
            m.d.comb += block.load_b.eq(load_b)
        m.d.comb += wrong[n].eq(pair[0].product != pair[1].product)
    # One comparison that must fail, to show that the bench can.
    m.d.comb += wrong[-1].eq(pairs[0][1].product != pairs[1][1].product)
    design = verilog.convert(m, name="pairs", ports=[a, b, load_b, wrong], emit_src=False)
    models, flags = cell_models(BOARDS[name])
    harness = [models, Path(__file__).with_name("multiplier_bench.cpp")]
    bench = verilator.build(design, "pairs", harness, flags=flags)
    assert int(subprocess.check_output([bench])) == 1 << len(SHAPES)


def pll(name, mhz):
    m = Module()
    BOARDS[name].family().clocks(m, mhz)
    [instance] = [part for part, label, _ in Fragment.get(m, None).subfragments if label == "pll"]
    return instance.parameters


@pytest.mark.parametrize("mhz", [25, 50, 60, 65, 70, 75, 80, 85, 90, 95, 100])
def test_the_ecp5_pll_makes_the_clock_exactly(mhz):
    p = pll("ulx3s-85f", mhz)
    vco = 25 / p["CLKI_DIV"] * p["CLKFB_DIV"] * p["CLKOP_DIV"]
    assert 400 <= vco <= 800
    assert vco / p["CLKOS_DIV"] == vco / p["CLKOS2_DIV"] == mhz


@pytest.mark.parametrize("mhz", [18, 21, 24, 30, 48])
def test_the_ice40_pll_makes_the_clock_exactly(mhz):
    p = pll("icebreaker", mhz)
    vco = 12 / (p["DIVR"] + 1) * (p["DIVF"] + 1)
    assert 533 <= vco <= 1066
    assert vco / 2 ** p["DIVQ"] == mhz


@pytest.mark.parametrize("mhz", [18, 24, 36, 45, 54])
def test_the_gowin_pll_makes_the_clock_exactly(mhz):
    p = pll("tang-nano-9k", mhz)
    assert 27 * (p["FBDIV_SEL"] + 1) / (p["IDIV_SEL"] + 1) == mhz
    assert 400 <= mhz * p["ODIV_SEL"] <= 1200


@pytest.mark.parametrize(
    ("degrees", "coarse", "fine"), [(0, 5, 0), (225, 8, 6), (-135, 8, 6), (359, 5, 0)]
)
def test_the_sdram_phase_is_set_in_the_routed_design(tmp_path, degrees, coarse, fine):
    """For 225 degrees at 100 MHz, ecppll also adds 3 to the coarse setting and 6 to the fine."""
    routed = tmp_path / "top.routed"
    words = ["CLKOS_CPHASE 0000101", "CLKOS2_CPHASE 0000101", "CLKOS2_FPHASE 000"]
    routed.write_text("".join(f"word: {word}\n" for word in words))
    BOARDS["ulx3s-85f"].family().set_sdram_phase(routed, 100, degrees)
    assert [int(bits, 2) for bits in re.findall(r" ([01]+)\n", routed.read_text())] == [
        5,
        coarse,
        fine,
    ]


def cell(kind, parameters, **pins):
    return {
        "type": kind,
        "attributes": {},
        "parameters": parameters,
        "connections": {pin: [bit] for pin, bit in pins.items()},
        "port_directions": {p: "output" if re.match("DO|Q|Z", p) else "input" for p in pins},
    }


def ram_and_registers():
    widths = {"DATA_WIDTH_A": "10", "DATA_WIDTH_B": "10"}
    controls = dict(CLKA=2, CLKB=2, CEA="1", CEB="1", RSTA="0", RSTB="0")
    cells = {"ram": cell("DP16KD", widths, **controls, DOB0=10, DOB1=11)}
    for n in range(2):
        plain = {"CEMUX": "1 ", "CLKMUX": "CLK", "LSRMUX": "LSR", "REGSET": "RESET"}
        cells[f"ff{n}"] = cell("TRELLIS_FF", plain, CLK=2, LSR="0", DI=10 + n, Q=20 + n)
    return cells


def test_plain_registers_move_into_the_block_ram():
    cells = ram_and_registers()
    absorb_output_registers({"cells": cells, "ports": {}})
    assert list(cells) == ["ram"]
    assert cells["ram"]["parameters"]["REGMODE_B"] == "OUTREG"
    assert [cells["ram"]["connections"][pin] for pin in ("DOB0", "DOB1")] == [[20], [21]]


@pytest.mark.parametrize(
    "change",
    [
        lambda cells: cells["ff1"]["parameters"].update(CEMUX="CE"),
        lambda cells: cells["ff1"]["parameters"].update(REGSET="SET"),
        lambda cells: cells["ff1"]["connections"].update(LSR=[3]),
        lambda cells: cells["ff1"]["connections"].update(CLK=[3]),
        lambda cells: cells["ram"]["connections"].update(CEB=[3]),
        lambda cells: cells.update(lut=cell("LUT4", {}, A=11, Z=30)),
    ],
)
def test_any_other_use_of_a_ram_output_keeps_the_registers_out(change):
    cells = ram_and_registers()
    change(cells)
    absorb_output_registers({"cells": cells, "ports": {}})
    assert {"ff0", "ff1"} <= cells.keys()
    assert "REGMODE_B" not in cells["ram"]["parameters"]


def test_each_wired_constant_gets_a_source_of_its_own_and_keeps_its_value():
    cells = {f"mult{n}": cell("MULT18X18D", {}, CE0="1", RST0="0", A0="0") for n in range(5)}
    cells |= {f"adder{n}": cell("CCU2C", {}, CIN="1", A0=7, B0="0") for n in range(2)}
    localize_constants({"cells": cells, "netnames": {"a": {"bits": [7, "0"]}}})
    sources = {c["connections"]["Z"][0]: c for c in cells.values() if c["type"] == "LUT4"}
    assert min(sources) > 7

    def wired(name, pin):
        [bit] = cells[name]["connections"][pin]
        return bit

    def table(name, pin):
        return sources[wired(name, pin)]["parameters"]["INIT"]

    assert table("mult4", "CE0") == table("adder1", "CIN") == "1" * 16
    assert table("mult4", "RST0") == "0" * 16
    assert wired("mult0", "CE0") == wired("mult3", "CE0") != wired("mult4", "CE0")
    assert wired("adder0", "CIN") != wired("adder1", "CIN")
    assert [wired("mult0", "A0"), wired("adder0", "B0"), wired("adder0", "A0")] == ["0", "0", 7]


def test_only_the_head_of_a_gowin_carry_chain_from_logic_gets_another_table(tmp_path):
    passes_its_carry_on, routed = f"{0x505A:032b}", tmp_path / "top.routed"
    cells = {
        name: {"type": "ALU", "parameters": {"RAW_ALU_LUT": passes_its_carry_on, **more}}
        for name, more in {"head": {"CIN_NETTYPE": "LOGIC"}, "inner": {}}.items()
    }
    routed.write_text(json.dumps({"modules": {"top": {"cells": cells}}}))
    BOARDS["tang-nano-9k"].family().correct(routed)
    cells = json.loads(routed.read_text())["modules"]["top"]["cells"]
    tables = {name: int(cell["parameters"]["RAW_ALU_LUT"], 2) for name, cell in cells.items()}
    assert tables == {"head": 0x000A, "inner": 0x505A}
