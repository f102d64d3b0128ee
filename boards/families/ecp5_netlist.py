"""Edits to Yosys's netlist for an ECP5, which make it faster and quicker to route."""

import itertools
import re
from collections import defaultdict
from typing import Any

from .family import Netlist

#: By the cell's type, the inputs that nextpnr wires to a constant. It sets the others in place.
_WIRED_CONSTANTS = {
    "CCU2C": r"CIN",
    "TRELLIS_FF": r"DI",
    "TRELLIS_DPR16X4": r"DI|RAD|WAD",
    "MULT18X18D": r"CE0|RST0|SIGNED[AB]|SOURCE[AB]",
}
#: So many multipliers lie in one block, and share its enables and resets.
_BLOCK_MULTIPLIERS = 4


def localize_constants(netlist: Netlist) -> None:
    """Give each cell that needs a wired 0 or 1 a source of its own, which is placed beside it.

    Otherwise one source feeds thousands of pins all over the die. The router leaves that net to the
    last, when the multipliers' surroundings are full, and may then never finish.
    """
    cells = netlist["cells"]
    known_bits = (bit for net in netlist["netnames"].values() for bit in net["bits"])
    new_bits = itertools.count(max(bit for bit in known_bits if isinstance(bit, int)) + 1)

    # Neighbours by name are neighbours in the array, and so likely to share a block.
    multipliers = sorted(name for name, cell in cells.items() if cell["type"] == "MULT18X18D")
    owners = {name: multipliers[n - n % _BLOCK_MULTIPLIERS] for n, name in enumerate(multipliers)}

    def source(owner: str, value: str) -> int:
        name = f"{owner}.constant_{value}"
        if name not in cells:
            bit = next(new_bits)
            cells[name] = _constant_lut(value, bit)
            netlist["netnames"][f"{name}_Z"] = {"hide_name": 0, "bits": [bit], "attributes": {}}
        return int(cells[name]["connections"]["Z"][0])

    for name, cell in list(cells.items()):
        pattern = _WIRED_CONSTANTS.get(cell["type"])
        for pin, bits in cell["connections"].items():
            if pattern and re.fullmatch(pattern, pin):
                owner = owners.get(name, name)
                bits[:] = [source(owner, bit) if bit in ("0", "1") else bit for bit in bits]


def _constant_lut(value: str, bit: int) -> dict[str, Any]:
    return {
        "hide_name": 0,
        "type": "LUT4",
        "parameters": {"INIT": value * 16},
        "attributes": {},
        "port_directions": {**dict.fromkeys("ABCD", "input"), "Z": "output"},
        "connections": {**{pin: ["0"] for pin in "ABCD"}, "Z": [bit]},
    }


def absorb_output_registers(netlist: Netlist) -> None:
    """Move plain flip-flops that follow a block RAM into it: 1 ns from the clock instead of 5.8."""
    cells = netlist["cells"]
    readers = defaultdict(list)
    for name, cell in cells.items():
        for port, bits in cell["connections"].items():
            if cell["port_directions"][port] != "output":
                for bit in bits:
                    readers[bit].append((name, port))
    exposed = {bit for port in netlist["ports"].values() for bit in port["bits"]}

    for ram in [cell for cell in cells.values() if cell["type"] == "DP16KD"]:
        pins, parameters = ram["connections"], ram["parameters"]
        # A 36-bit read uses the outputs of both sides, under the second side's clock.
        wide = 36 in (int(parameters[f"DATA_WIDTH_{side}"], 2) for side in "AB")
        for sides in ["AB"] if wide else ["A", "B"]:
            outputs = {
                pin: bits[0]
                for pin, bits in pins.items()
                if re.fullmatch(rf"DO[{sides}]\d+", pin) and bits
            }
            used = {pin: readers[bit] for pin, bit in outputs.items() if readers[bit]}
            clock, enable, reset = (pins[name + sides[-1]] for name in ("CLK", "CE", "RST"))
            # The output register stops with the port's own enable, and shares its reset.
            if not used or enable != ["1"] or reset != ["0"] or exposed & set(outputs.values()):
                continue
            if all(
                len(users) == 1 and users[0][1] == "DI" and _is_plain(cells[users[0][0]], clock)
                for users in used.values()
            ):
                for pin, [(name, _)] in used.items():
                    pins[pin] = cells.pop(name)["connections"]["Q"]
                for side in sides:
                    parameters[f"REGMODE_{side}"], pins[f"OCE{side}"] = "OUTREG", ["1"]


def _is_plain(cell: dict[str, Any], clock: list[int]) -> bool:
    """Tell whether this is a flip-flop on `clock` that starts at 0, with no enable or reset."""
    if cell["type"] != "TRELLIS_FF" or "syn_useioff" in cell["attributes"]:
        return False
    parameters = {name: value.strip() for name, value in cell["parameters"].items()}
    return bool(
        cell["connections"]["CLK"] == clock
        and cell["connections"]["LSR"] == ["0"]
        and [parameters[name] for name in ("CEMUX", "CLKMUX", "LSRMUX", "REGSET")]
        == ["1", "CLK", "LSR", "RESET"]
    )
