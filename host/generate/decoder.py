"""A step: tokens of any sequences go in, and the best tokens to follow some of them come out."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from matloom.spec.model.signature import Arrays

from ..workspace import Workspace
from .backends import Backend, InRealNumbers, OnCore
from .cache import PAGE, Cells, EncoderInput, Entry, KVCache
from .costs import Costs
from .incremental import WANTED, PassShape
from .passes import (
    MOST_ROWS,
    WINDOW_STEP,
    PassLimits,
    PassRow,
    next_pass,
    open_keys_of,
    rows_for_prompts,
)
from .sampling import Choices
from .shortlist import Selector
from .steps import MOVED, Room, Steps, shapes_of

_CLIPPED = "A value that the host prepares for the model was past its calibrated range."


class SuspectLogits(NamedTuple):
    """All the logits after a token that had an indicator: the core's, and those in real numbers."""

    cause: str
    found: NDArray[np.float32]
    expected: NDArray[np.float32]


class Prediction(NamedTuple):
    """The best tokens to follow an entry, and what they must be measured by, if anything."""

    choices: Choices
    suspect: SuspectLogits | None = None


class Decoder:
    """Runs steps on the core, with the keys and values in a cache that the caller owns.

    A step computes whichever cells its sequences need and the core lacks. Usually those are the
    step's own. But the same rule brings back a cache that another call has written over, follows
    rotary factors that change with a text's length, and lets the host catch up in real numbers.
    """

    def __init__(
        self, workspace: Workspace, steps: Steps, cache: KVCache, most_wanted: int
    ) -> None:
        self.workspace, self.steps, self.cache = workspace, steps, cache
        self.room = room = Room(cache.capacity, PAGE * cache.source_pages, most_wanted)
        workspace.add_states(steps.states(room))
        self.costs = Costs(steps.first, workspace.weights)
        prompt_rows = rows_for_prompts(self.costs.cycles)
        self._limits = PassLimits(MOST_ROWS, prompt_rows, room, steps.first.mixes_sequences)
        #: The rows, the wanted rows and the window of each pass so far.
        self.shapes_run: set[tuple[int, int, range]] = set()
        self._core, self._real = OnCore(steps, cache, workspace), InRealNumbers(steps, cache)
        self._selector = Selector(workspace, steps, room, self._core.logits)
        #: The cause of any indicator in the run that computed a cell, or that encoded a source.
        self._causes = np.full(cache.capacity, None, object)
        self._source_causes: WeakKeyDictionary[EncoderInput, str | None] = WeakKeyDictionary()

    @property
    def most_rows_with_logits(self) -> int:
        """In one pass, if each row has a sequence of its own."""
        return min(self.room.wanted, self._limits.rows) if self._limits.mixes_sequences else 1

    def step(self, entries: Sequence[Entry]) -> list[Prediction]:
        """Add the entries to the cache. Return a prediction for each that wants one, in order."""
        self.workspace.surviving_restarts(self._close_gaps)
        self.cache.add(entries)
        return self.workspace.surviving_restarts(partial(self._predict, entries))

    def is_suspect(self, row: PassRow) -> bool:
        return self._cause(row) is not None

    def _predict(self, entries: Sequence[Entry]) -> list[Prediction]:
        if not self.workspace.is_intact:
            self._core.forget()
            self.workspace.reset()
        best = {PassRow(e.sequence, e.position, True): e.best for e in entries if e.best}
        ends = {e.sequence: PassRow(e.sequence, e.position, bool(e.best)) for e in entries}

        choices: dict[PassRow, Choices] = {}
        suspects: dict[PassRow, tuple[str, NDArray[np.float32]]] = {}
        for shape, places in self._compute(
            self._core, list({**best, **dict.fromkeys(ends.values())})
        ):
            counts = {place: best[row] for row, place in places.items()}
            choices |= zip(places, self._selector.best(counts, shape.wanted), strict=True)
            for row, place in places.items():
                if cause := self._cause(row):
                    suspects[row] = cause, self._core.logits(place)

        measured: dict[PassRow, SuspectLogits] = {}
        for _, places in self._compute(self._real, list(suspects)):
            for row, place in places.items():
                measured[row] = SuspectLogits(*suspects[row], self._real.logits(place))
        return [Prediction(choices[row], measured.get(row)) for row in best]

    def _cause(self, row: PassRow) -> str | None:
        """A fault lingers in the keys and values, so every token that reads them is suspect."""
        causes = self._source_causes.get(row.sequence.source), *self._causes[row.past]
        return next(filter(None, causes), None)

    def _compute(
        self, backend: Backend, goals: list[PassRow]
    ) -> Iterator[tuple[PassShape, dict[PassRow, int]]]:
        """Compute some rows, and all that they lack.

        After each pass, yield its shape and the place among its logits of each row that wants them.
        """
        for source in dict.fromkeys(goal.sequence.source for goal in goals):
            if source.length and backend.encoded.get(source) is not source.pages:
                self._encode(backend, source)
        while goals:
            # Texts can share passes if the model gives their positions the same factors.
            length = self.steps.traced_length(max(goal.position for goal in goals) + 1)
            alike = [goal for goal in goals if self.steps.agree(goal.position + 1, length)]
            goals = [goal for goal in goals if goal not in alike]
            rows = self._missing(backend, alike, length)
            while rows:
                count, shape = next_pass(rows, self._limits, self.costs.cycles)
                if (places := self._run_pass(backend, rows[:count], shape, length)) is None:
                    self._limits = self._limits._replace(rows=shape.rows // 2)
                    continue
                rows = rows[count:]
                yield shape, places

    def _missing(self, backend: Backend, goals: Sequence[PassRow], length: int) -> list[PassRow]:
        """Return the rows that some goals take, each after all that it attends over."""
        is_held = backend.stamps == self.cache.stamps
        for other in np.unique(backend.lengths[is_held]).tolist():
            if not self.steps.agree(other, length):
                is_held &= backend.lengths != other
        if not self.steps.first.caches:
            is_held.fill(True)
        wanted = {goal.cell: goal for goal in goals if goal.is_wanted}
        is_held[list(wanted)] = False

        rows = []
        for goal in goals:
            past = np.array(goal.past)
            for position in np.flatnonzero(~is_held[past]).tolist():
                rows.append(wanted.get(past[position]) or PassRow(goal.sequence, position))
            is_held[past] = True
        return rows

    def _run_pass(
        self, backend: Backend, rows: list[PassRow], shape: PassShape, length: int
    ) -> dict[PassRow, int] | None:
        """Return the place of each wanted row's logits, or None if the memory is too small."""
        wanted = {row: index for index, row in enumerate(rows) if row.is_wanted}
        # Padding repeats the last row, which does no harm.
        padded = rows + rows[-1:] * (shape.rows - len(rows))
        cells = np.array([row.cell for row in padded])
        graph, cuts = self.steps.of_pass(length, shape, self.room)
        inputs, clipped = backend.preparation.inputs(padded, shape, length, cuts)
        inputs |= self._row_lists(cells, of_source=False)
        inputs[WANTED.name] = np.resize(list(wanted.values()), shape.wanted).astype(np.intp)

        backend.stamps[cells], self.workspace.first_cause = -1, _CLIPPED if clipped else None
        masks = {cut.name: inputs[cut.name] for cut in cuts if cut.is_mask and not cut.of_source}
        unmasked = open_keys_of(masks) if shape.rows >= self._limits.prompt_rows else {}
        if not backend.run(graph, lambda: graph, inputs, shape.rows == 1, unmasked):
            return None
        backend.stamps[cells], backend.lengths[cells] = self.cache.stamps[cells], length
        if backend is self._core:
            self._causes[cells] = self.workspace.first_cause
            self.workspace.totals.clipped += clipped
            self.shapes_run.add(shape[:3])
        return wanted if shape.wanted == shape.rows else {row: n for n, row in enumerate(wanted)}

    def _encode(self, backend: Backend, source: EncoderInput) -> None:
        steps, self.workspace.first_cause = self.steps, None
        inputs = steps.encoder_inputs(source.inputs) | self._row_lists(source.cells, of_source=True)
        graph = partial(steps.encoding, source.inputs, self.room)
        backend.run(shapes_of(source.inputs), graph, inputs)
        backend.encoded[source] = source.pages
        if backend is self._core:
            self._source_causes[source] = self.workspace.first_cause

    def _row_lists(self, cells: Cells, of_source: bool) -> Arrays:
        layouts = self.steps.layouts(self.room).values()
        alike = {each.row_list: each for each in layouts if each.cache.of_source == of_source}
        return dict(pair for each in alike.values() for pair in each.row_lists(cells).items())

    def _close_gaps(self) -> None:
        """Texts that leave make gaps among the cells, which the others would attend over."""
        cache, core = self.cache, self._core
        if cache.end - cache.used < max(2 * WINDOW_STEP, cache.used // 4):
            return
        old, new = cache.compact()
        if not (self.workspace.is_intact and self.steps.first.caches):
            return
        for start in range(0, len(old), WINDOW_STEP):
            read, written = (np.resize(x[start:][:WINDOW_STEP], WINDOW_STEP) for x in (old, new))
            inputs = self._row_lists(written, of_source=False)
            inputs |= {MOVED + name: x for name, x in self._row_lists(read, False).items()}
            core.stamps[written] = -1
            # Cells that cannot be moved are computed again.
            if core.run(MOVED, partial(self.steps.moving, self.room), inputs, must_fit=False):
                for column in (core.lengths, self._causes, core.stamps):
                    column[written] = column[read]
