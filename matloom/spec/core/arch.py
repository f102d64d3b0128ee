"""What a user chooses about a core, and the presets. `machine` derives the rest."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any

from matloom.support.errors import MatloomError

from ..model import packed
from . import ddr3
from .memories import MEMORIES

KIB, MIB = 1 << 10, 1 << 20

_RANGES = {
    "rows": (1, 64),
    "cols": (1, 64),
    "lanes": (1, 64),
    "block_rows": (2, 2048),
    "accumulator_bits": (32, 48),
    "scratchpad_bytes": (256, 2 * MIB),
    "prefetch_bytes": (256, 64 * KIB),
    "memory_bytes": (16 * KIB, 2048 * MIB),
    "clock_mhz": (1, 1000),
    "memory_mhz": (50, 100),
}


@dataclass(frozen=True)
class Arch:
    """One core. Its fields change speed and capacity, never arithmetic.

    A field whose default is 0 gets a value that suits the array's size and the kind of memory.
    """

    #: Height of the array: terms of a dot product that are summed each cycle.
    rows: int = 16
    #: Width of the array: output columns that are computed at once.
    cols: int = 8
    #: Results that the output stage finishes each cycle. It divides `cols`.
    lanes: int = 0
    #: Whether the core has the vector unit: elementwise operators, norms and softmax.
    vector: bool = True
    #: Widest stationary operand, 8 or 16. Attention needs 16.
    weight_bits: int = 16
    #: Width of a sum. A layer that could exceed it is refused.
    accumulator_bits: int = 48
    #: Depth of the accumulators: input rows that can share one pass over the weights.
    block_rows: int = 256
    #: Size of the on-chip memory for activations.
    scratchpad_bytes: int = 0
    #: Size of the queue through which weights stream from memory.
    prefetch_bytes: int = 0
    #: "sdram", "sram" (on chip), "axi", "ddr3", or "litedram" (the DRAM of a LiteX board).
    memory: str = "sdram"
    memory_bytes: int = 32 * MIB
    #: The clock that a board build must meet. SDRAM delays, in cycles, follow from it.
    clock_mhz: int = 100
    #: The clock of the DDR3's controller. The chip runs at twice this.
    memory_mhz: int = ddr3.DEFAULT_MHZ
    #: Whether a host can reach the core over UDP, as well as through the serial port.
    ethernet: bool = False
    #: Whether each of the array's multipliers gives two products, at the cost of two adders.
    winograd: bool = False
    #: Bits that cross the memory port each cycle. Each kind of memory offers its own widths.
    memory_bits: int = 0
    #: With AXI: the ports, 1 or 2, that share those bits equally.
    memory_ports: int = 1
    #: With Ethernet: the rate of the line in Mbit/s, 100 or 1000.
    ethernet_mbps: int = 1000

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind = getattr(self, field.name), type(field.default)
            if kind is int and isinstance(value, Integral) and not isinstance(value, bool):
                object.__setattr__(self, field.name, int(value))
            elif type(value) is not kind:
                raise MatloomError(f"Arch: {field.name} must be {kind.__name__}, not {value!r}.")
        if self.memory not in MEMORIES:
            raise MatloomError(f"Arch: memory must be one of {', '.join(MEMORIES)}.")
        if self.memory_bits == 0:
            object.__setattr__(self, "memory_bits", MEMORIES[self.memory].widths[0])
        for name, value in _sized_defaults(self).items():
            if getattr(self, name) == 0:
                object.__setattr__(self, name, value)
        for name, (low, high) in _RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise MatloomError(f"Arch: {name} is {value}; choose from {low} to {high}.")
        scratchpad_unit = max(4 * self.banks, self.word_bytes)
        rules = {
            f"lanes ({self.lanes}) must divide cols ({self.cols})": self.cols % self.lanes == 0,
            "winograd needs an even number of rows": not self.winograd or self.rows % 2 == 0,
            "ethernet_mbps must be 100 or 1000": self.ethernet_mbps in (100, 1000),
            "weight_bits must be 8 or 16": self.weight_bits in (8, 16),
            "memory_bytes must be a multiple of 1024": self.memory_bytes % KIB == 0,
            "prefetch_bytes must be a power of two": self.prefetch_bytes.bit_count() == 1,
            f"scratchpad_bytes must be a multiple of {scratchpad_unit}": (
                self.scratchpad_bytes % scratchpad_unit == 0
            ),
            "the vector unit needs accumulator_bits of 42 or more": (
                not self.vector or self.accumulator_bits >= 42
            ),
        }
        for rule, holds in (self._port_rules() | rules | self._memory_rules()).items():
            if not holds:
                raise MatloomError(f"Arch: {rule}.")

    def _port_rules(self) -> dict[str, bool]:
        kind = MEMORIES[self.memory]
        widths = " or ".join(map(str, sorted(kind.widths)))
        return {
            f"memory_bits must be {widths} where memory is {self.memory}": (
                self.memory_bits in kind.widths
            ),
            "memory_ports must be 1 or 2": self.memory_ports in (1, 2),
            "two memory_ports need an axi memory, and memory_bits of 128 or 256": (
                self.memory_ports == 1 or (kind.shared_with_host and self.memory_bits >= 128)
            ),
        }

    def _memory_rules(self) -> dict[str, bool]:
        if MEMORIES[self.memory].own_clock:
            return {
                f"clock_mhz must not be below memory_mhz ({self.memory_mhz}); lower that too": (
                    self.clock_mhz >= self.memory_mhz
                ),
                "memory_mhz must be a multiple of 5, for its PLL": self.memory_mhz % 5 == 0,
                f"memory_bytes must be at most {ddr3.CAPACITY_BYTES} for ddr3": (
                    self.memory_bytes <= ddr3.CAPACITY_BYTES
                ),
            }
        return {
            "memory_mhz applies only where memory is ddr3": self.memory_mhz == ddr3.DEFAULT_MHZ,
            "ethernet applies only where memory is ddr3 or litedram": (
                not self.ethernet or self.memory == "litedram"
            ),
        }

    @property
    def cells(self) -> int:
        """Peak multiply-accumulates a cycle."""
        return self.rows * self.cols

    @property
    def banks(self) -> int:
        """Scratchpad banks: this many consecutive codes move in one access, from any address."""
        return 1 << (max(self.rows, self.cols, 2) - 1).bit_length()

    @property
    def scratchpad_codes(self) -> int:
        return self.scratchpad_bytes // 2

    @property
    def word_bytes(self) -> int:
        return self.memory_bits // 8

    @property
    def weight_decoder(self) -> bool:
        """Whether 4-bit weights stay 4 bits wide in memory. Without the decoder they take 16.

        A column of a tile must be whole bytes of codes, which share one factor.
        """
        fits_span = self.rows % 2 == 0 and packed.SPAN % self.rows == 0
        return self.vector and self.weight_bits == 16 and fits_span


def _sized_defaults(arch: Arch) -> dict[str, int]:
    """Return the value that suits a core's array and port, for each field that follows from them.

    The proportions are those of a 16 x 16 core: a lane for 64 cells, a KiB of scratchpad for each
    cell, and a queue of 512 words or 8 tiles. Smaller cores keep what 16 x 8 has.
    """
    most_lanes = min(max(arch.cells // 64, 4), arch.cols // 2, _RANGES["lanes"][1])
    lanes = max((n for n in range(1, most_lanes + 1) if arch.cols % n == 0), default=1)
    queue = min(max(4 * KIB, 512 * arch.word_bytes, 8 * arch.cells), _RANGES["prefetch_bytes"][1])
    return {
        "lanes": lanes,
        "scratchpad_bytes": min(max(arch.cells, 320) * KIB, _RANGES["scratchpad_bytes"][1]),
        "prefetch_bytes": 1 << (queue - 1).bit_length(),
    }


ArchLike = Arch | str | os.PathLike[str] | Mapping[str, Any]

#: Stored files may name these. They follow from the other fields, so their values are passed over.
_DERIVED = ("weight_decoder", "windows")

_SMALL: dict[str, Any] = {
    "lanes": 1,
    "vector": False,
    "weight_bits": 8,
    "accumulator_bits": 32,
    "prefetch_bytes": 512,
    "memory": "sram",
}

#: It fills an ECP5 25F that has 32 MiB of SDRAM.
_ECP5_25F = Arch(rows=4, cols=4, lanes=2, scratchpad_bytes=64 * KIB)

PRESETS = {
    "ulx3s-85f": Arch(),
    "ulx3s-45f": Arch(rows=8, cols=6, lanes=2, scratchpad_bytes=128 * KIB),
    "ulx3s-25f": _ECP5_25F,
    "ulx3s-12f": Arch(rows=4, cols=4, lanes=1, scratchpad_bytes=16 * KIB, prefetch_bytes=2 * KIB),
    "icesugar-pro": _ECP5_25F,
    "icepi-zero": _ECP5_25F,
    "icebreaker": Arch(
        rows=2,
        cols=2,
        block_rows=64,
        scratchpad_bytes=4 * KIB,
        memory_bytes=128 * KIB,
        clock_mhz=30,
        **_SMALL,
    ),
    "tang-nano-9k": Arch(
        rows=4,
        cols=4,
        scratchpad_bytes=4 * KIB,
        memory_bytes=32 * KIB,
        clock_mhz=36,
        block_rows=16,  # Shallow enough for LUT RAM: the memory takes the blocks.
        **_SMALL,
    ),
    "tang-primer-20k": Arch(
        rows=8,
        cols=4,
        scratchpad_bytes=16 * KIB,
        memory_bytes=64 * KIB,
        clock_mhz=54,
        block_rows=16,
        **_SMALL,
    ),
    "ecpix5-85f": Arch(
        cols=16,
        winograd=True,
        accumulator_bits=45,  # Sixteen sums then fill 20 block RAMs.
        scratchpad_bytes=256 * KIB,  # The network's queues take some of the block RAM.
        memory="ddr3",
        memory_bytes=ddr3.CAPACITY_BYTES,
        clock_mhz=130,
        ethernet=True,
    ),
    "colorlight-i9": Arch(
        rows=8,
        cols=6,
        lanes=2,
        scratchpad_bytes=64 * KIB,  # The network and LiteX's processor need block RAM too.
        prefetch_bytes=2 * KIB,
        memory="litedram",
        memory_bits=32,
        memory_bytes=8 * MIB,
        clock_mhz=50,
        ethernet=True,
    ),
    "axi-16x16": Arch(
        rows=16,
        cols=16,
        scratchpad_bytes=512 * KIB,
        memory="axi",
        memory_bytes=1024 * MIB,
        clock_mhz=100,
    ),
    # No open tool times these three parts, so their clocks are assumed.
    "arty-a7-100t": Arch(
        cols=16,
        winograd=True,
        scratchpad_bytes=256 * KIB,
        memory="litedram",
        memory_bits=128,
        memory_bytes=256 * MIB,
        ethernet=True,
        ethernet_mbps=100,
    ),
    "pynq-z2": Arch(
        cols=16,
        winograd=True,
        scratchpad_bytes=256 * KIB,
        memory="axi",
        memory_bits=128,
        memory_ports=2,  # The Zynq-7000's ports have 64 bits.
        memory_bytes=256 * MIB,
    ),
    "kv260": Arch(
        rows=32,
        cols=32,
        memory="axi",
        memory_bits=256,
        memory_ports=2,  # The Zynq UltraScale+'s ports have 128 bits.
        memory_bytes=1024 * MIB,
        clock_mhz=200,
    ),
}


def resolve_arch(arch: ArchLike) -> Arch:
    """Return the core that an `Arch`, a preset's name or the path of a TOML file describes.

    A mapping stands for the content of such a file. An image's manifest holds its core as one.
    """
    if isinstance(arch, Arch):
        return arch
    if isinstance(arch, Mapping):
        return _from_settings(arch, "arch")
    if not isinstance(arch, str | os.PathLike):
        raise MatloomError(f"arch must be an Arch, a preset's name or a path, not {arch!r}.")
    if arch in PRESETS:
        return PRESETS[str(arch)]
    try:
        settings = tomllib.loads(Path(arch).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MatloomError(
            f"{os.fspath(arch)!r} is neither a preset ({', '.join(PRESETS)}) "
            f"nor a readable TOML file: {error.strerror}."
        ) from error
    except (ValueError, RecursionError) as error:
        raise MatloomError(f"{arch} is not TOML in UTF-8: {error}. Correct the file.") from error
    return _from_settings(settings, str(arch))


def _from_settings(given: Mapping[str, Any], source: str) -> Arch:
    if not given:
        raise MatloomError(f"{source} sets nothing. Add a line such as `rows = 8`.")
    settings = {str(key): value for key, value in given.items() if key not in _DERIVED}
    preset = settings.pop("preset", "ulx3s-85f")
    if not isinstance(preset, str) or preset not in PRESETS:
        raise MatloomError(f"{source}: preset must be one of {', '.join(PRESETS)}.")
    known = [field.name for field in fields(Arch)]
    for key in settings.keys() - known:
        close = difflib.get_close_matches(key, known, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(known)}."
        raise MatloomError(f"{source}: there is no setting {key!r}. {remedy}")
    try:
        return vary(PRESETS[preset], **settings)
    except MatloomError as error:
        raise MatloomError(f"{source}: {error}") from error


def vary(arch: Arch, **changes: Any) -> Arch:
    """Return `arch` with some fields changed. A new `cols` picks its own `lanes`.

    A new `memory` drops the settings that belong to the old one. A field that has the value which
    suits the old array and port gets the one which suits the new.
    """
    if changes.get("memory", arch.memory) != arch.memory:
        changes.setdefault("memory_mhz", ddr3.DEFAULT_MHZ)
        changes.setdefault("ethernet", False)
        changes.setdefault("ethernet_mbps", Arch.ethernet_mbps)
        changes.setdefault("memory_bits", 0)
        changes.setdefault("memory_ports", 1)
    for name, value in _sized_defaults(arch).items():
        if getattr(arch, name) == value:
            changes.setdefault(name, 0)
    if changes.get("cols", arch.cols) != arch.cols:
        changes.setdefault("lanes", 0)
    return Arch(**asdict(arch) | changes)


def describe(arch: Arch) -> str:
    """Name a core in a message."""
    names = [name for name, preset in PRESETS.items() if preset == arch]
    return names[0] if names else f"the {arch.rows} x {arch.cols} core"
