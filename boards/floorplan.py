"""Where the multipliers and block RAMs of the two largest cores go on an ECP5-85F.

Each uses nearly all of both. Left to itself, the placer scatters one bank's RAMs and one column's
multipliers over the die, and their wires set the clock. With those fixed it places the logic well.
The die has seven rows of 52 sites, in tiles of four:

    row              the 16 x 8 core                      the 16 x 16 core, in Winograd's form
    10  multipliers  columns 0-3, from the first row      the first six places; four combiners
    22  RAMs         five scratchpad banks                four banks; half of the sums
    34  multipliers  columns 4-7; the end of columns 0-3  six more places; four combiners
    46  RAMs         four banks; the accumulators         four banks; the other sums
    58  multipliers  the lanes; the end of columns 4-7    the last five places; the rescalers
    70  RAMs         a bank; tables; results; a bank      queues; four banks; the lanes' tables
    82  RAMs         five banks                           the network's queues; four banks
"""

import re
from collections.abc import Iterable

from .families.family import Netlist

Sites = dict[str, str]

_TILE_COLUMNS = (*range(4, 59, 9), *range(69, 115, 9))
_TILE_SITES = 4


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
    """Activations run down the die, and sums to its right, where they turn down to the lanes."""

    def multipliers(pattern: str) -> list[str]:
        return _cells(netlist, "MULT18X18D", pattern)

    combiners = multipliers(r"\.combiner\.")
    rows = {
        10: [*multipliers(r"\.array\.pair_0_"), *combiners[:4]],
        34: [*multipliers(r"\.array\.pair_1_"), *combiners[4:]],
        58: [*multipliers(r"\.array\.pair_2_"), *multipliers(r"\.rescaler\.")],
    }
    if any(len(names) != len(_TILE_COLUMNS) * _TILE_SITES for names in rows.values()):
        return {}
    sites = {
        name: _multiplier(row, site)
        for row, names in rows.items()
        for site, name in enumerate(names)
    }
    banks = [
        *((22, site) for site in (0, 8, 16, 24)),
        *((46, site) for site in (24, 16, 8, 0)),
        *((70, site) for site in (9, 17, 25, 33)),
        *((82, site) for site in (42, 34, 26, 18)),
    ]
    sites |= _banks(netlist, banks, room=8)
    # Each of the accumulators' RAMs lies beside the one that queues the same bits.
    for part, first in (("accumulators", 32), ("results", 33)):
        free = [_ram(row, site) for row in (22, 46) for site in range(first, 52, 2)]
        sites |= zip(_cells(netlist, "DP16KD", rf"\.compute\.{part}\."), free, strict=False)
    sites |= _rams(netlist, r"\.compute\.output\.", 70, range(41, 52))
    # Few sites are left, and the placer would put the halves of one queue at opposite edges.
    sites |= _rams(netlist, r"^bridge\.|\.(dma|prefetcher|link)\.", 70, range(9))
    sites |= _rams(netlist, r"^network\.", 82, range(18))
    return sites
