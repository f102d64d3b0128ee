"""Where the multipliers and block RAMs of the two largest cores go on an ECP5-85F.

Each uses nearly all of both. Left to itself, the placer scatters one bank's RAMs and one column's
multipliers over the die, and their wires set the clock. With those fixed it places the logic well.
The die has seven rows of 52 sites, in tiles of four:

    row              the 16 x 8 core                      the 16 x 16 core, in Winograd's form
    10  multipliers  columns 0-3, from the first row      three cells of each column
    22  RAMs         five scratchpad banks                the network's queues; five banks
    34  multipliers  columns 4-7; the end of columns 0-3  three more cells of each column
    46  RAMs         four banks; the accumulators         other queues; five banks
    58  multipliers  the lanes; the end of columns 4-7    the last two cells; the lanes
    70  RAMs         a bank; tables; results; a bank      each lane's sums, results and table
    82  RAMs         five banks                           the network's last queue; six banks
"""

import re
from collections.abc import Iterable

from .families.family import Netlist

Sites = dict[str, str]

_TILE_COLUMNS = (*range(4, 59, 9), *range(69, 115, 9))
_TILE_SITES = 4
#: The first of eight columns of logic in the middle of the die.
_MIDDLE_COLUMN = 59


def _multiplier(row: int, site: int) -> str:
    tile, n = divmod(site, _TILE_SITES)
    offset = (0, 1, 4, 5)[n]
    return f"X{_TILE_COLUMNS[tile] + offset}/Y{row}/MULT18_{offset}"


def _ram(row: int, site: int) -> str:
    tile, n = divmod(site, _TILE_SITES)
    return f"X{_TILE_COLUMNS[tile] + 2 * n}/Y{row}/EBR{n}"


def _cells(netlist: Netlist, kind: str, pattern: str) -> list[str]:
    """Return the names that match, with the numbers in them in rising order."""
    cells = netlist["cells"].items()
    names = [name for name, cell in cells if cell["type"] == kind and re.search(pattern, name)]
    return sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def _rams(netlist: Netlist, pattern: str, row: int, sites: Iterable[int]) -> Sites:
    """RAMs for which there are no sites are left to the placer."""
    names = _cells(netlist, "DP16KD", pattern)
    return {name: _ram(row, site) for name, site in zip(names, sites, strict=False)}


def _banks(netlist: Netlist, places: list[tuple[int, int]], room: int) -> Sites:
    """`places` has each bank's row and first site."""
    sites: Sites = {}
    for n, (row, first) in enumerate(places):
        sites |= _rams(netlist, rf"\.scratchpad\.bank{n}\.", row, range(first, first + room))
    return sites


def ecp5_85f(netlist: Netlist) -> Sites:
    """Return a site for each cell that has one. A core of another shape is left to the placer."""
    return _plain_16_by_8(netlist) or _winograd_16_by_16(netlist)


def _plain_16_by_8(netlist: Netlist) -> Sites:
    array = {
        (int(found[1]), int(found[2])): name
        for name in _cells(netlist, "MULT18X18D", "")
        if (found := re.search(r"\.array\.cell_(\d+)_(\d+)\.", name))
    }
    if array.keys() != {(k, n) for k in range(16) for n in range(8)}:
        return {}
    # The row and the tile for each row of the array, in each half of its columns.
    halves = (
        [(10, tile) for tile in range(13)] + [(34, tile) for tile in (12, 11, 10)],
        [(34, tile) for tile in range(10)] + [(58, tile) for tile in range(7, 13)],
    )
    sites = {}
    for (k, n), name in array.items():
        half, place = divmod(n, _TILE_SITES)
        row, tile = halves[half][k]
        sites[name] = _multiplier(row, tile * _TILE_SITES + place)
    banks = [
        *((22, site) for site in range(1, 51, 10)),
        *((46, site) for site in range(30, -1, -10)),
        (70, 0),
        (70, 37),
        *((82, site) for site in range(41, 0, -10)),
    ]
    sites |= _banks(netlist, banks, room=10)
    sites |= _rams(netlist, r"\.compute\.accumulators\.", 46, range(40, 52))
    sites |= _rams(netlist, r"\.compute\.output\.", 70, range(10, 26))
    sites |= _rams(netlist, r"\.compute\.results\.", 70, range(26, 37))
    return sites


def _winograd_16_by_16(netlist: Netlist) -> Sites:
    """Sums run down the die, each to its lane, so that only operands run along a row.

    Sums that run along the rows of multipliers need more wires than there are.
    """

    def multipliers(pattern: str) -> list[str]:
        return _cells(netlist, "MULT18X18D", pattern)

    places = [multipliers(rf"\.array\.pair_{place}_") for place in range(17)]
    lanes = [multipliers(rf"\.lane_{lane}\.") for lane in range(4)]
    if [len(cells) for cells in (*places, *lanes)] != [8] * 17 + [5] * 4:
        return {}
    no_weights, *columns = places
    rows: dict[int, list[str]] = {10: [], 34: [], 58: []}
    for lane, own in enumerate(lanes):
        if lane == 2:  # Every column reads this sum, so it lies in the middle.
            rows[10] += no_weights[:4]
            rows[34] += no_weights[4:]
        for beat, cells in enumerate(columns[lane::4]):
            rows[10] += cells[:3]
            rows[34] += cells[3:6]
            rows[58] += own + cells[6:] if beat == 2 else cells[6:]
    sites = {
        name: _multiplier(row, site)
        for row, names in rows.items()
        for site, name in enumerate(names)
    }
    banks = [
        *((22, site) for site in range(12, 52, 8)),
        *((46, site) for site in range(44, 4, -8)),
        *((82, site) for site in range(4, 52, 8)),
    ]
    sites |= _banks(netlist, banks, room=8)
    # A lane has 13 sites. Each of its accumulators' RAMs lies beside the one that queues its bits.
    for part, within in (("accumulators", (0, 2, 4, 9, 11)), ("results", (1, 3, 5, 10, 12))):
        free = [13 * lane + site for lane in range(4) for site in within]
        sites |= _rams(netlist, rf"\.compute\.{part}\.", 70, free)
    for lane in range(4):
        sites |= _rams(netlist, rf"\.lane_{lane}\.", 70, (13 * lane + 6, 13 * lane + 7))
    sites |= _rams(netlist, r"\.statistics\.", 70, (21, 34, 47))
    sites |= _activation_registers(netlist, no_weights)
    # Few sites are left, and the placer would put the halves of one queue at opposite edges.
    # The bridge's queue lies by the DDR3's pins: from row 82 it held the core to 101 MHz. Only the
    # network's clock is slow enough for that row.
    free_sites = [_ram(row, site) for row in (46, 22) for site in range(12)]
    free_sites += [_ram(82, site) for site in range(4)]
    queues = (r"^bridge\.", r"\.link\.", r"\.prefetcher\.", r"\.dma\.", r"\.inbox\.", r"\.outbox\.")
    names = [name for pattern in queues for name in _cells(netlist, "DP16KD", pattern)]
    return sites | dict(zip(names, free_sites, strict=False))


def _activation_registers(netlist: Netlist, no_weights: list[str]) -> Sites:
    """Put the registers that feed a whole row of Winograd's cells in the middle of the die.

    Their wires are equally long wherever they lie, so the placer may leave one at an edge. From
    there, the way to the other edge alone takes 5.9 ns. The column with `no_weights` reads them
    directly, which is how they are found.
    """
    cells = netlist["cells"]
    registers = {
        cell["connections"]["Q"][0]: name
        for name, cell in cells.items()
        if cell["type"] == "TRELLIS_FF"
    }
    sites = {}
    for pair, multiplier in enumerate(no_weights):
        pins = cells[multiplier]["connections"]
        operands = [bits[0] for pin, bits in pins.items() if re.fullmatch(r"[AB]\d+", pin)]
        names = dict.fromkeys(registers[bit] for bit in operands if bit in registers)
        band, within = divmod(pair, 3)
        row = (10, 34, 58)[band] + 2 + within
        for n, name in enumerate(names):
            tile, place = divmod(n, 4)
            sites[name] = f"X{_MIDDLE_COLUMN + tile}/Y{row}/SLICE{'ABCD'[place]}.FF0"
    return sites
