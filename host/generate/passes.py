"""Cutting the rows of a step into passes, each with a shape that few programs will do for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from numpy.typing import NDArray

from matloom.spec.core.stream import ceil_div

from ..schedule.masks import open_keys
from .cache import PAGE, TokenSequence
from .incremental import PassShape
from .steps import Room

#: Each shape takes a program of its own. So rows are padded to one of these counts, or else to a
#: multiple of the last. A window starts and stops at multiples of `WINDOW_STEP`, and a wide one
#: stops at larger multiples: scheduling a program takes as long as some ten passes.
ROW_COUNTS = (1, 4, 8, 16)
WINDOW_STEP = 32
#: Over more cells than this, attention is a large part of a pass.
_WIDE = 512
#: The most rows of a pass.
MOST_ROWS = 256
#: A long prompt goes in passes of one of these sizes, whose windows grow in steps of their own.
#: Several passes then share a program, and a small one is quick to plan.
_PROMPT_ROWS, _PROMPT_WINDOW_STEP = (64, 128, MOST_ROWS), 256
#: The smallest is taken in which a row costs at most this times what it does in the largest.
_PROMPT_SLOWDOWN = 1.1


class PassRow(NamedTuple):
    """A token that a pass computes."""

    sequence: TokenSequence
    position: int
    is_wanted: bool = False

    @property
    def cell(self) -> int:
        return self.sequence.cells[self.position]

    @property
    def past(self) -> list[int]:
        """The cells that it attends over, with its own."""
        return self.sequence.cells[: self.position + 1]


class PassLimits(NamedTuple):
    #: The most rows of a pass.
    rows: int
    #: Those of a pass in the middle of a long prompt.
    prompt_rows: int
    room: Room
    #: Whether a pass may have rows of several sequences.
    mixes_sequences: bool


def padded_rows(rows: int) -> int:
    step = ROW_COUNTS[-1]
    return next((count for count in ROW_COUNTS if count >= rows), ceil_div(rows, step) * step)


def window_over(start: int, stop: int, cells: int) -> range:
    step = WINDOW_STEP * (1 if stop - start <= 64 else 2 if stop - start <= _WIDE else 4)
    return range(start // WINDOW_STEP * WINDOW_STEP, min(ceil_div(stop, step) * step, cells))


def rows_for_prompts(cycles: Callable[[PassShape], float]) -> int:
    def of_a_row(rows: int) -> float:
        return cycles(PassShape(rows, 0, range(_PROMPT_WINDOW_STEP))) / rows

    return next(n for n in _PROMPT_ROWS if of_a_row(n) <= _PROMPT_SLOWDOWN * of_a_row(MOST_ROWS))


def open_keys_of(masks: Mapping[str, NDArray[Any]]) -> dict[str, int]:
    """Return how much of each mask a prompt's pass can do without, in steps of its window."""
    step = _PROMPT_WINDOW_STEP
    counts = {name: open_keys(mask) // step * step for name, mask in masks.items()}
    return {name: count for name, count in counts.items() if count}


def by_sequence(rows: Sequence[PassRow]) -> Iterator[list[PassRow]]:
    """Yield the runs of rows that have one sequence."""
    return (list(run) for _, run in groupby(rows, lambda row: row.sequence))


class _Extent(NamedTuple):
    """A shape before it is padded."""

    rows: int
    wanted: int
    window: range
    source_window: range

    @classmethod
    def of_run(cls, run: Sequence[PassRow]) -> "_Extent":
        past, pages = run[-1].past, run[-1].sequence.source.pages
        sources = range(PAGE * min(pages), PAGE * (max(pages) + 1)) if pages else range(0)
        wanted = sum(row.is_wanted for row in run)
        return cls(len(run), wanted, range(min(past), max(past) + 1), sources)

    def joined(self, other: "_Extent") -> "_Extent":
        windows = (
            range(min(a.start, b.start), max(a.stop, b.stop))
            for a, b in zip(self[2:], other[2:], strict=True)
        )
        return _Extent(self.rows + other.rows, self.wanted + other.wanted, *windows)

    def padded(self, limits: PassLimits) -> PassShape:
        rows, room = min(padded_rows(self.rows), limits.rows), limits.room
        wanted = self.wanted and min(padded_rows(self.wanted), rows, room.wanted)
        window = window_over(self.window.start, self.window.stop, room.cells)
        if not wanted and 2 * rows > limits.prompt_rows and len(window) > _WIDE:
            rows = min(max(rows, limits.prompt_rows), limits.rows)
        if not wanted and rows >= limits.prompt_rows:
            width = ceil_div(len(window), _PROMPT_WINDOW_STEP) * _PROMPT_WINDOW_STEP
            window = range(window.start, min(window.start + width, room.cells))
        return PassShape(rows, wanted, window, self.source_window)


def next_pass(
    rows: Sequence[PassRow], limits: PassLimits, cycles: Callable[[PassShape], float]
) -> tuple[int, PassShape]:
    """Return how many of some rows, from the first, should share a pass, and its shape.

    Sharing saves a reading of the weights. But every row attends over the whole window, so a long
    prompt is quicker alone than with sequences whose cells lie far from its own.
    """
    # The end of a prompt is not worth a pass of its own, unless its window is wide. A program
    # for just that end then takes longer to plan than the pass that it saves takes to run.
    unwanted = list(takewhile(lambda row: not row.is_wanted, rows[: limits.prompt_rows]))
    if 2 * len(unwanted) > limits.prompt_rows and unwanted[-1].position >= _WIDE:
        rows = unwanted
    is_end = rows[-1].is_wanted and len(rows) <= 2 * limits.prompt_rows
    fitting, wanted = [], 0
    for row in rows[: limits.rows if is_end else min(limits.prompt_rows, limits.rows)]:
        wanted += row.is_wanted
        if wanted > limits.room.wanted:
            break
        fitting.append(row)

    taken, *others = map(_Extent.of_run, by_sequence(fitting))
    for other in others if limits.mixes_sequences else ():
        joined = taken.joined(other)
        together, *apart = (cycles(each.padded(limits)) for each in (joined, taken, other))
        if other.rows > ROW_COUNTS[-1] and together > sum(apart):
            break
        taken = joined
    return taken.rows, taken.padded(limits)
