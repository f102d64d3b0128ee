"""The conditions on sizes under which a trace holds, and which of them a bundle must keep.

A trace follows one path through the model. Each comparison of sizes on the way is a condition, and
an input that breaks one may take another path. A condition is waived only if the model, run at
sizes that break it, still gives the graph's result.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import sympy

from matloom.spec.model.prepare import NUMBER_FUNCTIONS
from matloom.support.errors import MatloomError

from ..capture.program import Capture, assumptions, shape_env
from ..lowering.walk import Lowered
from ..quantize.sizes import Sizes
from ..real.evaluate import Dimensions, Inputs, sizes_of
from .probes import Probes

#: A size for each free dimension.
Point = Mapping[sympy.Symbol, int]

#: Sizes are tried up to this, or up to twice the calibration's. A condition that only larger ones
#: break is kept.
_LARGEST_TRIAL = 300
#: Past this size, as in the samples of a recording, trials are picked among sizes that lie this
#: many 1,024ths apart. A condition that none of those breaks is kept too.
_EVERY_SIZE, _SPARSENESS = 1024, 11
#: How many other paths are traced, to find the branches that lie behind a branch.
_OTHER_PATHS = 6
#: No tensor has this many elements. torch compares with such numbers to choose an index's type.
_UNREACHABLE = (1 << 31) - 1


@dataclass(frozen=True)
class Condition:
    test: sympy.Basic
    #: The line of the model's own code that asked, or None if torch did.
    line: str | None = None

    def holds(self, point: Point) -> bool:
        try:
            return bool(_compiled(self.test)(point))
        except (ArithmeticError, ValueError):  # such as a division by a size that has become 0
            return False

    @property
    def is_bound(self) -> bool:
        """Tell a plain limit on one dimension, such as `length < 32`."""
        if not isinstance(self.test, sympy.Rel) or self.test.rel_op in ("==", "!="):
            return False
        test = self.test.canonical
        return bool(test.lhs.is_Symbol and test.rhs.is_number)

    @property
    def is_upper_bound(self) -> bool:
        return self.is_bound and not self.holds(dict.fromkeys(self.test.free_symbols, _UNREACHABLE))


def recorded(capture: Capture, lowered: Lowered, dimensions: Dimensions) -> list[Condition]:
    """Return every condition of the trace."""
    tests = assumptions(lowered.program)
    for symbol in dimensions:
        # The least is always 2 or more, because torch takes it for granted that a size is not 1.
        bounds = shape_env(lowered.program).var_to_range[symbol]
        tests.append(symbol >= 2)
        tests += [symbol >= int(bounds.lower)] if bounds.lower > 2 else []
        tests += [symbol <= int(bounds.upper)] if bounds.upper < _UNREACHABLE else []
    lines: dict[sympy.Basic, str | None] = {}
    for test in tests:
        lines[test.xreplace(lowered.pinned)] = None
    shapes = {value["name"]: value.shape for value in lowered.inputs}
    lines |= capture.questions.about(shapes)
    return [
        Condition(test, line)
        for test, line in lines.items()
        if test.free_symbols and test.free_symbols <= dimensions.keys()
        if line or not _is_about_storage(test)
    ]


def _is_about_storage(test: sympy.Basic) -> bool:
    """Tell torch's questions about strides and index types, which no value depends on."""
    if any(abs(number) >= _UNREACHABLE for number in test.atoms(sympy.Integer)):
        return True
    return any("Indicator" in type(part).__name__ for part in test.atoms(sympy.Function))


def broken(conditions: Iterable[Condition], point: Point) -> list[Condition]:
    return [condition for condition in conditions if not condition.holds(point)]


class SizeTrials:
    """Runs the model at sizes that break each condition, to learn which conditions matter."""

    def __init__(self, probes: Probes, dimensions: Dimensions, batches: Sequence[Inputs]) -> None:
        self._probes, self._dimensions = probes, dimensions
        self._calibrated = [sizes_of(batch, dimensions) for batch in batches]
        #: What the model asks at some sizes, or None if it cannot be traced there.
        self._paths: dict[tuple[int, ...], dict[sympy.Basic, str] | None] = {}

    def needed(self, conditions: Sequence[Condition]) -> list[Condition]:
        """Return the conditions that a call must meet."""
        start = self._cheapest(sizes_of(self._probes.example, self._dimensions), conditions)
        kept = self._needed(conditions, start, given=[])
        # Each size was tried alone, and the model may still tell when all are least at once.
        least = {symbol: lowest(symbol, kept, start[symbol]) for symbol in start}
        if broken(conditions, least) and not broken(kept, least):
            if self._probes.holds_at(least) is False:
                kept.append(Condition(sympy.Or(*(s > size for s, size in least.items()))))
        return kept

    def _cheapest(self, example: Point, conditions: Sequence[Condition]) -> Point:
        """Return the example's sizes, with as few samples as take the same path."""
        if (samples := self._probes.leading_dimension()) is None:
            return example
        fewer = ({**example, samples: count} for count in range(2, example[samples]))
        return next((point for point in fewer if not broken(conditions, point)), example)

    def _needed(
        self, conditions: Sequence[Condition], start: Point, given: Sequence[Condition]
    ) -> list[Condition]:
        """`start` meets all the conditions. Only sizes that meet those `given` are of interest."""
        points = [point for point in self._around(start) if not broken(given, point)]
        # A size of 1 is always another path, so it is never the cleanest way to break a condition.
        usual = [Condition(symbol >= 2) for symbol in start]
        failing = [broken(dict.fromkeys([*conditions, *usual]), point) for point in points]
        kept = []
        for condition in conditions:
            trials = _cleanest(condition, points, failing, start)
            if not self._is_waived(condition, trials):
                if trials or not given or self._may_break_later(condition, start, given):
                    kept.append(condition)
            elif condition.line:
                kept += self._behind(condition, trials[0], [*given], kept)
                kept += self._as_far_as_tried(condition, trials)
        return kept

    def _may_break_later(
        self, condition: Condition, start: Point, given: Sequence[Condition]
    ) -> bool:
        """Tell whether sizes too large to try could meet what is given, and break the condition."""
        far = ({**start, symbol: _UNREACHABLE} for symbol in condition.test.free_symbols)
        return any(not broken(given, point) for point in far)

    def _around(self, start: Point) -> Iterator[Point]:
        """Yield the sizes to choose trials from: one dimension varied, or all made alike."""
        for symbol in start:
            largest = max(_LARGEST_TRIAL, *(2 * point[symbol] for point in self._calibrated))
            yield from ({**start, symbol: size} for size in _sizes_up_to(largest))
        yield from (dict.fromkeys(start, size) for size in range(1, max(start.values(), default=0)))

    def _is_waived(self, condition: Condition, trials: Sequence[Point]) -> bool:
        verdicts = []
        for point in trials:
            verdicts.append(self._probes.holds_at(point, exactly=bool(condition.line)))
            if verdicts[-1] is False:
                return False
        # Where the model itself refuses every trial, the condition gives the clearer message.
        if True not in verdicts:
            return False
        if condition.is_bound and self._sets_a_range_apart(condition):
            # A few trials say little about a whole range, unless its own branches are known too.
            is_one_size = len(trials) == 1
            return is_one_size or self._questions_at(trials[0]) is not None
        return True

    def _sets_a_range_apart(self, bound: Condition) -> bool:
        """Tell a limit that the model's author wrote, and that no calibration batch passes."""
        return bool(bound.line) and all(map(bound.holds, self._calibrated))

    def _as_far_as_tried(self, waived: Condition, trials: Sequence[Point]) -> list[Condition]:
        """Move an author's upper limit to the largest size at which it made no difference.

        The other branch may start to differ anywhere past that, as a window of 512 steps does.
        """
        if not (waived.is_upper_bound and self._sets_a_range_apart(waived)):
            return []
        (symbol,) = waived.test.free_symbols
        alike = (point[symbol] for point in trials if self._probes.holds_at(point, exactly=True))
        return [Condition(symbol <= max(alike), waived.line)]

    def _questions_at(self, point: Point) -> dict[sympy.Basic, str] | None:
        key = tuple(point.values())
        if key not in self._paths and len(self._paths) < _OTHER_PATHS:
            self._paths[key] = None
            with contextlib.suppress(Exception):  # the model's own code
                self._paths[key] = self._probes.questions_at(point)
        return self._paths.get(key)

    def _behind(
        self, waived: Condition, point: Point, given: list[Condition], kept: Sequence[Condition]
    ) -> list[Condition]:
        """Return what must also hold on the other side of a branch that changes nothing."""
        # Where the other path cannot be traced, the trials are all the evidence there is.
        questions = self._questions_at(point) or {}
        given.append(Condition(sympy.Not(waived.test)))
        settled = {condition.test for condition in (*given, *kept)}
        further = [Condition(test, line) for test, line in questions.items() if test not in settled]
        return [
            Condition(sympy.Or(waived.test, condition.test), condition.line)
            for condition in (self._needed(further, point, given) if further else ())
        ]


def _sizes_up_to(largest: int) -> Iterator[int]:
    size = 1
    while size < largest:
        yield size
        size += 1 if size < _EVERY_SIZE else size // _EVERY_SIZE * _SPARSENESS
    yield largest


def _cleanest(
    condition: Condition, points: Sequence[Point], failing: Sequence[list[Condition]], start: Point
) -> list[Point]:
    """Pick a near, a middle and a far point that break the condition and the fewest others."""
    breaking = [
        (len(all_), point) for point, all_ in zip(points, failing, strict=True) if condition in all_
    ]
    fewest = min((count for count, _ in breaking), default=0)
    cleanest = [point for count, point in breaking if count == fewest]
    cleanest.sort(key=lambda point: sum(abs(point[symbol] - start[symbol]) for symbol in start))
    places = sorted({0, len(cleanest) // 2, len(cleanest) - 1}) if cleanest else []
    return [cleanest[place] for place in places]


def lowest(symbol: sympy.Symbol, conditions: Sequence[Condition], example: int) -> int:
    """Return the least size of a dimension that the conditions on it alone allow."""
    own = [condition for condition in conditions if condition.test.free_symbols == {symbol}]
    return next((n for n in range(1, example) if not broken(own, {symbol: n})), example)


def highest(symbol: sympy.Symbol, conditions: Sequence[Condition]) -> int | None:
    """Return the greatest size of a dimension that the plain limits on it allow."""
    highs = []
    for condition in conditions:
        if condition.is_upper_bound and condition.test.free_symbols == {symbol}:
            edge = int(condition.test.canonical.rhs)
            highs.append(edge if condition.holds({symbol: edge}) else edge - 1)
    return min(highs, default=None)


@cache
def _compiled(test: sympy.Basic) -> Callable[[Point], Any]:
    """Return the test as plain Python, which is a hundred times quicker than substituting in it."""
    symbols = list(test.free_symbols)

    def step(op: str, **args: Any) -> Callable[[Point], Any]:
        if op == "host.size":
            return lambda point: point[symbols[args["axis"]]]
        function, operands = NUMBER_FUNCTIONS[args["function"]], args["operands"]
        return lambda point: function(*(x(point) if callable(x) else x for x in operands))

    try:
        steps = Sizes({symbol: ("", n) for n, symbol in enumerate(symbols)}, step)(test)
    except MatloomError:  # If the condition is kept, the bundle's emitter says so.
        return lambda point: test.xreplace({s: sympy.Integer(point[s]) for s in symbols})
    return steps if callable(steps) else lambda _: steps
