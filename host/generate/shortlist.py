"""Finding the best few logits on the core, so that a vocabulary need not cross the link.

A round lays a row's logits out as a matrix, and takes each column as a *group*. The best k logits
lie in the k groups whose largest logits are best. The round ranks the groups by comparing every
pair, and keeps those k by a product with a matrix of ones and zeros. What is left goes through the
next round, until a group is one logit.

The core has no comparison: a difference is amplified until it saturates to its sign.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core.stream import ceil_div
from matloom.spec.model.catalog import ARITHMETIC
from matloom.spec.model.fixed import AFFINE_POINT, CODE_MAX, CODE_MIN, Codes
from matloom.spec.model.graph import Graph, Node, Ref

from ..schedule.constants import Constants
from ..workspace import Workspace
from .sampling import Choices
from .steps import Room, Steps

#: How many logits a shortlist keeps, and about how many groups its rounds have. A round costs the
#: square of its groups. Each size takes programs of its own, so there are few.
_GROUPS = {4: 32, 12: 64, 44: 160, 128: 256}
#: The largest logit of each group is found over so many parts of the matrix at a time.
_PARTS = 8
#: Times this, any total but zero saturates.
_SIGN = {"multiplier": CODE_MAX, "shift": 0}
_EXACT = {"multiplier": 1, "shift": 0}


def best(logits: NDArray[np.float32], count: int) -> Choices:
    """Return the `count` best tokens, best first. Of equals the earliest wins."""
    tokens = np.arange(len(logits))
    if count < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
    return tokens, logits[tokens]


class Selector:
    """Brings the best logits of a pass to the host: by a shortlist if it can, or else all."""

    def __init__(
        self,
        workspace: Workspace,
        steps: Steps,
        room: Room,
        whole_row: Callable[[int], NDArray[np.float32]],
    ) -> None:
        self._workspace, self._whole_row = workspace, whole_row
        self._state, self._scale = steps.logits_state(room), steps.first.scale
        # Codes are in the logits' order only where they share a positive scale, and no offsets.
        is_ordered = not np.ptp(self._scale) and self._scale[0] > 0 and steps.first.offset is None
        shortlists = (Shortlist(steps.vocabulary, count) for count in _GROUPS if is_ordered)
        self._shortlists = [each for each in shortlists if each.is_worthwhile]
        self._constants: dict[Shortlist, Constants | None] = {}

    def best(self, counts: Mapping[int, int], rows: int) -> list[Choices]:
        """Return at least so many of the best tokens, for each of some of the first `rows`."""
        # A shortlist cannot tell whether its last token is the earliest of equals.
        needed = [next((s for s in self._shortlists if s.count > n), None) for n in counts.values()]
        shortlist = max(filter(None, needed), key=lambda each: each.count, default=None)
        # Leading rows that need all their logits, as Whisper's language does, are left out.
        first = min((row for row, each in zip(counts, needed, strict=True) if each), default=0)
        first = first if first > min(counts, default=0) else 0
        answers = self._select(shortlist, range(first, rows)) if shortlist else None
        found = []
        for row, count in counts.items():
            if shortlist and answers is not None and row >= first:
                tokens, codes = shortlist.read(answers[row - first])
                if len(tokens) >= count:
                    found.append((tokens, (codes * self._scale[0]).astype(np.float32)))
                    continue
            found.append(best(self._whole_row(row), max(count, min(_GROUPS))))
        return found

    def _select(self, shortlist: "Shortlist", rows: range) -> NDArray[np.float32] | None:
        """Return None if the core has no room for it."""
        workspace = self._workspace
        graph = partial(shortlist.selection, self._state, len(rows), rows.start)
        if shortlist not in self._constants:
            self._constants[shortlist] = workspace.add_constants(graph().nodes)
        if (constants := self._constants[shortlist]) is None:
            return None
        routine = workspace.routine((shortlist, rows), graph, {}, constants, must_fit=False)
        # Its saturations are its comparisons.
        return workspace.run(routine, {}, lossless=True) if routine else None


class _Round(NamedTuple):
    """The matrix of a round. The few logits that are left over go to the host as they are."""

    lines: int
    groups: int
    left_over: int


class Shortlist:
    """Keeps `count` logits of each row of a state."""

    def __init__(self, vocabulary: int, count: int) -> None:
        self._vocabulary, self.count = vocabulary, count
        self._rounds: list[_Round] = []
        size, most = vocabulary, _GROUPS[count]
        while size > count:
            groups = min(size, most)
            groups = min(range(groups, max(groups * 3 // 4, count), -1), key=lambda n: size % n)
            self._rounds.append(_Round(size // groups, groups, size % groups))
            size = size // groups * count

    @property
    def is_worthwhile(self) -> bool:
        answer = self.count + sum(self.count + each.left_over for each in self._rounds)
        return 4 * answer < self._vocabulary

    def selection(self, state: Node, rows: int, first: int = 0) -> Graph:
        """Return a graph whose output has what `read` takes, for so many of a state's rows."""
        add, most = _Nodes([state]), _GROUPS[self.count]
        numbers = add("constant", codes=np.arange(most, dtype=np.int16)[None])
        odd = add("constant", codes=np.arange(1, 2 * most, 2, dtype=np.int16))
        earlier = add("add", a=add.shaped(numbers, -1, 1), b=odd, gain_a=4, gain_b=-2, **_SIGN)

        rest, answers = add.part(Ref(state.name), 0, first, first + rows), []
        for lines, groups, left_over in self._rounds:
            size = lines * groups
            answers += [add.part(rest, 1, size, size + left_over)] if left_over else []
            rest = add.part(rest, 1, 0, size)
            order = add.part(add.part(earlier, 0, 0, groups), 1, 0, groups)
            picks = _picks(add, _peaks(add, rest, lines, groups), order, groups, self.count)
            picks = add("permute", x=picks, axes=[0, 2, 1])
            chosen = add("matmul", a=add.part(numbers, 1, 0, groups), b=picks, **_EXACT)
            rest = add("matmul", a=add.shaped(rest, -1, lines, groups), b=picks, **_EXACT)
            rest = add.shaped(rest, rows, -1)
            answers.append(add.shaped(chosen, rows, -1))
        answer = add("concat", parts=[*answers, rest], axis=1)
        answer = add("dequantize", x=answer, scale=np.ones(1))
        return Graph((), tuple(add.nodes), answer)

    def read(self, answer: NDArray[np.float32]) -> tuple[NDArray[np.intp], Codes]:
        """Return the tokens that are sure to be the best, best first, and their codes."""
        sizes = [size for each in self._rounds for size in (each.left_over, self.count)]
        *parts, kept = np.split(answer.astype(np.int16), np.cumsum(sizes))
        rest, found = np.arange(self._vocabulary), []
        for (lines, groups, _), chosen in zip(self._rounds, parts[1::2], strict=True):
            found.append(rest[lines * groups :])
            rest = rest[: lines * groups].reshape(lines, groups)[:, chosen].ravel()
        tokens, codes = np.concatenate([*found, rest]), np.concatenate([*parts[::2], kept])
        order = np.lexsort((tokens, -codes.astype(np.int32)))
        # A token that was dropped may equal the last of the best, and be earlier.
        sure = order[codes[order] > codes[order[self.count - 1]]]
        return tokens[sure], codes[sure]


class _Nodes:
    """Collects nodes, none of which is the model's own work."""

    def __init__(self, first: list[Node]) -> None:
        self.nodes = list(first)

    def __call__(self, op: str, **args: Any) -> Ref:
        if op in ARITHMETIC:  # A number is a parameter that all channels share.
            args |= {key: np.array([arg]) for key, arg in args.items() if isinstance(arg, int)}
        self.nodes.append(Node(f"@shortlist{len(self.nodes)}", op, args, counted=False))
        return Ref(self.nodes[-1].name)

    def shaped(self, x: Ref, *shape: int) -> Ref:
        return self("reshape", x=x, shape=list(shape))

    def part(self, x: Ref, axis: int, start: int, stop: int) -> Ref:
        return self("slice", x=x, axis=axis, start=start, stop=stop)

    def unless(self, x: Ref) -> Ref:
        """Return 0 for CODE_MAX, and 1 for 0."""
        return self("affine", x=x, bias=CODE_MIN << AFFINE_POINT, multiplier=-1, shift=23)


def _peaks(add: _Nodes, x: Ref, lines: int, groups: int) -> Ref:
    """Return the largest logit of each group. The last part may overlap the one before it."""
    while lines > 1:
        height = ceil_div(lines, _PARTS)
        starts = [*range(0, lines - height, height), lines - height]
        x, *others = (add.part(x, 1, at * groups, (at + height) * groups) for at in starts)
        for other in others:
            x = add("maximum", a=x, b=other)
        lines = height
    return x


def _picks(add: _Nodes, peaks: Ref, earlier: Ref, groups: int, count: int) -> Ref:
    """Return `count` lines for each row, each with a one at the next of the best groups.

    A truth is CODE_MAX or CODE_MIN. `earlier[i, j]` is whether j < i.
    """
    across, down = add.shaped(peaks, -1, 1, groups), add.shaped(peaks, -1, groups, 1)
    larger = add("add", a=across, b=down, gain_a=2, gain_b=-2, **_SIGN)
    ahead = add("add", a=larger, b=earlier, gain_a=2, gain_b=1, **_SIGN)
    ones = np.ones((1, groups), np.int8)
    rank = add("linear", x=ahead, weight=ones, bias=-CODE_MIN * groups, multiplier=1, shift=16)
    rank = add.shaped(rank, -1, groups)
    # This is 0 for the best groups, and CODE_MAX for the rest.
    limit = add("constant", codes=np.array([count - 1], np.int16))
    excess = add("add", a=add("maximum", a=rank, b=limit), b=limit, gain_a=1, gain_b=-1, **_SIGN)
    # Twice the kept groups before each one, less `count`.
    later = add("permute", x=earlier, axes=[1, 0])
    place = add("matmul", a=add.unless(excess), b=later, multiplier=1, shift=15)
    place = add("add", a=place, b=excess, gain_a=1, gain_b=1, **_EXACT)
    slots = add("constant", codes=np.arange(-count, count, 2, dtype=np.int16)[:, None])
    place = add.shaped(place, -1, 1, groups)
    distance = add("add", a=place, b=slots, gain_a=1, gain_b=-1, **_EXACT)
    return add.unless(add("mul", a=distance, b=distance, **_SIGN))
