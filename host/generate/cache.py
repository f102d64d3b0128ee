"""The key-value cache: which tokens it holds, where, and for which sequences.

The cache is a row of *cells*. A cell holds the keys and values of one token, and a *sequence* is a
list of cells, one for each position. Sequences that start alike can share cells, so to copy, cut or
free one moves no data. This file only keeps the books, and `Decoder` fills the cells.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core.stream import ceil_div
from matloom.spec.model.signature import Arrays
from matloom.support.errors import CapacityError, MatloomError

#: An encoder's results have cells of their own, which are given out in pages of this many.
PAGE = 32

Cells = NDArray[np.intp]


@dataclass(eq=False)
class EncoderInput:
    """One input of the encoder. Its results are kept while any sequence answers it."""

    inputs: Arrays
    #: The positions of the encoder's result, and the pages that hold them.
    length: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def cells(self) -> Cells:
        """The cell of each position. The last of several pages ends with the last position."""
        starts = PAGE * np.array(self.pages, np.intp)
        places = np.arange(self.length)
        if len(self.pages) > 1:
            places[PAGE * (len(self.pages) - 1) :] += PAGE * len(self.pages) - self.length
        return np.asarray(starts[places // PAGE] + places % PAGE, np.intp)


@dataclass(eq=False)
class TokenSequence:
    """Tokens that follow one another in a cache. Only its `KVCache` may change it."""

    source: EncoderInput
    cells: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.cells)


class Entry(NamedTuple):
    """One token of a step, which is added to the end of a sequence."""

    sequence: TokenSequence
    position: int
    token: int
    #: How many of the best tokens to follow it are wanted, with their logits.
    best: int = 0
    #: If given, the sequence first becomes a copy of this one's tokens before `position`. They may
    #: come from earlier entries of the same step, so a step can hold a tree.
    branches_from: TokenSequence | None = None


class KVCache:
    """Room for `capacity` tokens, and for `source_pages` pages of the encoder's results."""

    def __init__(self, capacity: int, source_pages: int = 0) -> None:
        self.capacity, self.source_pages = capacity, source_pages
        #: By cell: its token and position, and a number that no earlier content of any cell had.
        self.tokens = np.zeros(capacity, np.int64)
        self.positions = np.zeros(capacity, np.intp)
        self.stamps = np.zeros(capacity, np.int64)
        self._last_stamp = 0
        #: By cell: how many sequences have it.
        self._users = np.zeros(capacity, np.intp)
        self._sequences: set[TokenSequence] = set()
        self._sources: Counter[EncoderInput] = Counter()
        self._no_source = EncoderInput({})

    @property
    def used(self) -> int:
        return int(np.count_nonzero(self._users))

    @property
    def end(self) -> int:
        """The first cell after all that are in use."""
        return int(np.flatnonzero(self._users).max(initial=-1)) + 1

    def has_room_for(self, source: EncoderInput) -> bool:
        return source in self._sources or ceil_div(source.length, PAGE) <= len(self._free_pages())

    def new(self, source: EncoderInput | None = None) -> TokenSequence:
        """Return an empty sequence. That of an encoder-decoder model answers a `source`."""
        source = source or self._no_source
        if not self.has_room_for(source):
            raise CapacityError(
                f"The cache has no room for an encoder's result of {source.length:,} positions. "
                "Free a sequence, or make a larger cache."
            )
        if source not in self._sources:
            source.pages = self._free_pages()[: ceil_div(source.length, PAGE)]
        self._sources[source] += 1
        self._sequences.add(sequence := TokenSequence(source))
        return sequence

    def copy(self, sequence: TokenSequence) -> TokenSequence:
        twin = self.new(sequence.source)
        self._branch(twin, sequence, len(sequence))
        return twin

    def cut(self, sequence: TokenSequence, length: int) -> None:
        """Keep a sequence's first `length` tokens."""
        self._users[sequence.cells[length:]] -= 1
        del sequence.cells[length:]

    def free(self, sequence: TokenSequence) -> None:
        if sequence in self._sequences:
            self.cut(sequence, 0)
            self._sequences.remove(sequence)
            self._sources -= Counter([sequence.source])

    def tokens_of(self, sequence: TokenSequence) -> list[int]:
        return list(self.tokens[sequence.cells].tolist())

    def add(self, entries: Iterable[Entry]) -> None:
        """Give each entry the lowest free cell."""
        for sequence, position, token, _, parent in entries:
            if parent is not None:
                self._branch(sequence, parent, position)
            if sequence not in self._sequences or position != len(sequence):
                raise MatloomError(
                    f"Position {position} does not follow a sequence of this cache that has "
                    f"{len(sequence)} tokens. Cut the sequence first, or add the tokens between."
                )
            cell = int(self._users.argmin())
            if self._users[cell]:
                raise CapacityError(
                    f"The cache is full at {self.capacity:,} tokens. Free a sequence, or make a "
                    "larger cache."
                )
            self._last_stamp += 1
            self.tokens[cell], self.positions[cell] = token, position
            self.stamps[cell], self._users[cell] = self._last_stamp, 1
            sequence.cells.append(cell)

    def compact(self) -> tuple[Cells, Cells]:
        """Move the highest cells into the gaps below them. Return their old and new places."""
        used = self.used
        old = used + np.flatnonzero(self._users[used:])
        new = np.flatnonzero(self._users[:used] == 0)
        for column in (self.tokens, self.positions, self.stamps, self._users):
            column[new] = column[old]
        self._users[old] = 0
        places = np.arange(self.capacity)
        places[old] = new
        for sequence in self._sequences:
            sequence.cells = places[sequence.cells].tolist()
        return old, new

    def _branch(self, sequence: TokenSequence, parent: TokenSequence, length: int) -> None:
        if sequence.source is not parent.source:
            raise MatloomError("A sequence can only branch from one that answers the same source.")
        shared = parent.cells[:length]
        self._users[shared] += 1
        self.cut(sequence, 0)
        sequence.cells = shared

    def _free_pages(self) -> list[int]:
        taken = {page for source in self._sources for page in source.pages}
        return [page for page in range(self.source_pages) if page not in taken]
