"""The emulator's constants, unpacked from their stream once and then kept.

Whatever is kept is compared with the bytes in memory at each use, so no write can make it stale.
"""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core import isa, stream
from matloom.spec.core.arch import MIB, Arch
from matloom.spec.core.stream import Bytes, Records
from matloom.spec.model import fixed
from matloom.spec.model.fixed import Codes

#: Weights are kept up to this size, which 400 million of 4 bits reach. The rest are unpacked anew.
KEPT_BYTES = 1024 * MIB


def records(arch: Arch, groups: bytes, cols: int) -> Records:
    """Return a record for each of `cols` columns, or just one if they are all the same."""
    data = stream.bare_records(arch, np.frombuffer(groups, np.uint8))
    first = data[: stream.RECORD_BYTES]
    if data == first * (len(data) // stream.RECORD_BYTES):
        return stream.unpack_records(np.frombuffer(first, np.uint8))
    parts = stream.unpack_records(np.frombuffer(data, np.uint8))
    return Records(*(np.resize(part, cols) for part in parts))


@lru_cache(maxsize=128)
def table(data: bytes) -> Codes:
    """Return a table's result for every code, at the place that the code has as a `uint16`."""
    every_code = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    return fixed.lookup(every_code, np.frombuffer(data, "<i2").reshape(-1, 2))


class _Layer(NamedTuple):
    """The weights of a product's stream, with their padding."""

    address: int
    data: bytes
    #: What decides where each weight lies in the stream: see `_layout`.
    layout: tuple[int, ...]
    weights: NDArray[np.integer]

    @property
    def end(self) -> int:
        return self.address + len(self.data)

    @property
    def size(self) -> int:
        return len(self.data) + self.weights.nbytes


class Weights:
    """The weights that products have streamed from one memory.

    Programs for different shapes cut a layer into different strips of columns. A strip is served
    from any kept layer that contains it, and a layer replaces those that it overlaps. So each
    weight is kept once.
    """

    def __init__(self, arch: Arch) -> None:
        self._arch = arch
        #: In order of address. No two overlap.
        self._layers: list[_Layer] = []
        self._size = 0

    def of(self, i: isa.Matmul, data: Bytes) -> NDArray[np.integer]:
        """Return the weights in `data`, which is the stream of `i`. They keep their padding."""
        kept = self._kept(i, data)
        if kept is not None:
            return kept
        tiles, _ = split(self._arch, i, data)
        weights = stream.unpack_tiles(self._arch, tiles, i.source)
        self._keep(_Layer(i.stream, data.tobytes(), _layout(i), np.array(weights)))
        return weights

    def _kept(self, i: isa.Matmul, data: Bytes) -> NDArray[np.integer] | None:
        place = bisect_right(self._layers, i.stream, key=lambda layer: layer.address)
        if not place or self._layers[place - 1].layout != _layout(i):
            return None
        layer, groups = self._layers[place - 1], stream.ceil_div(i.cols, self._arch.cols)
        offset = i.stream - layer.address
        # Only the first group of a uniform stream has records, so its groups differ in size.
        first_group, within = (0, offset) if i.uniform else divmod(offset, len(data) // groups)
        if within or not layer.data.startswith(data.data, offset):
            return None
        return layer.weights[first_group * self._arch.cols :][: groups * self._arch.cols]

    def _keep(self, new: _Layer) -> None:
        first = bisect_right(self._layers, new.address, key=lambda layer: layer.end)
        stop = bisect_left(self._layers, new.end, key=lambda layer: layer.address)
        self._size -= sum(layer.size for layer in self._layers[first:stop])
        del self._layers[first:stop]
        if self._size + new.size <= KEPT_BYTES:
            self._layers.insert(first, new)
            self._size += new.size


def _layout(i: isa.Matmul) -> tuple[int, ...]:
    return i.depth, i.source, i.hold, i.uniform


def split(arch: Arch, i: isa.Matmul, data: Bytes) -> tuple[Bytes, Bytes]:
    """Return the tiles of a product's stream, in a row for each group, and its records."""
    groups = stream.ceil_div(i.cols, arch.cols)
    tile_bytes = stream.tiles_bytes(arch, i.depth, i.source)
    if not i.uniform:
        by_group = data.reshape(groups, -1)
        return by_group[:, :tile_bytes], by_group[:, tile_bytes:]
    records_end = len(data) - (groups - 1) * tile_bytes
    tiles = np.concatenate([data[:tile_bytes], data[records_end:]])
    return tiles.reshape(groups, tile_bytes), data[tile_bytes:records_end]
