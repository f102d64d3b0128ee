"""Where to cut. This knows a model only as steps that read and write named values."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from matloom.spec.model.selection import ITEM, MEASURES, MOVES, OPERATORS, SELECTS, Selection
from matloom.support.errors import MatloomError

from ..real.values import Array

#: The host does a move itself, unless it would then download this many times the values.
_MOST_GROWTH = 2
_TRIED_SAMPLES = 3
#: At one of these multiples of the candidates a threshold keeps none, and at another many.
_TRIED_GAINS = (1, 0, -1, 1000)


@dataclass(frozen=True, eq=False)
class CutStep:
    """One operator that depends on the model's inputs. It names only the values that do too."""

    op: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    #: False for a use of a selecting operator that the core can do, such as a plain maximum.
    may_select: bool = True


class ModelCut(NamedTuple):
    #: The host's steps, in order; and those of them that read more than shapes and constants.
    steps: list[CutStep]
    computing: set[CutStep]
    candidates: list[str]


def last_steps(steps: Sequence[CutStep]) -> list[CutStep]:
    """Return the steps that the host could do, together with all that follow from them."""
    found = []
    for_the_core: set[str] = set()
    for step in reversed(steps):
        if step.op in OPERATORS and for_the_core.isdisjoint(step.writes):
            found.append(step)
        elif step.op not in MEASURES:
            for_the_core.update(step.reads)
    return found[::-1]


def cut(
    steps: Sequence[CutStep], outputs: Sequence[str], real_sizes: Mapping[str, int]
) -> ModelCut | None:
    """Return the cut before a model's last selection, if it has one.

    `real_sizes` has the number of elements of each value in floating point that the `last_steps`
    read or write, and of each such output.
    """
    makers = {name: step for step in steps for name in step.writes}
    data = _data(steps, makers)
    activations = {name for name in makers if name in data and name in real_sizes}
    chosen = _choosing(steps)
    # Only real numbers come from the core. The host makes whatever else it reads.
    wanted = set(outputs)
    for step in reversed(steps):
        is_wanted = not wanted.isdisjoint(set(step.writes) - activations)
        if step in chosen or (is_wanted and step.op in OPERATORS):
            chosen.add(step)
            wanted.update(step.reads)
    _add_moves(chosen, steps, outputs, real_sizes)
    # A candidate is one tensor, and never all the results of an operator.
    chosen -= {step for step in chosen if step.op == ITEM and makers[step.reads[0]] not in chosen}

    own = [step for step in steps if step in chosen]
    read = dict.fromkeys([*(name for step in own for name in step.reads), *outputs])
    candidates = [name for name in read if name in makers and makers[name] not in chosen]
    computing = {step for step in own if step.op not in MOVES and data.issuperset(step.writes)}
    is_whole = bool(candidates) and activations.issuperset(candidates)
    return ModelCut(own, computing, candidates) if computing and is_whole else None


def _data(steps: Sequence[CutStep], made: Collection[str]) -> set[str]:
    """Return the values that depend on more than the inputs' shapes."""
    data = {name for step in steps for name in step.reads if name not in made}
    for step in steps:
        if step.op not in MEASURES and not data.isdisjoint(step.reads):
            data.update(step.writes)
    return data


def _choosing(steps: Sequence[CutStep]) -> set[CutStep]:
    """Return the steps that select, and all that follow from them."""
    chosen = set()
    selected: set[str] = set()
    for step in last_steps(steps):
        if (step.op in SELECTS and step.may_select) or not selected.isdisjoint(step.reads):
            chosen.add(step)
            selected.update(step.writes)
    return chosen


def _add_moves(
    chosen: set[CutStep], steps: Sequence[CutStep], outputs: Sequence[str], sizes: Mapping[str, int]
) -> None:
    """ModelCut before the moves that only serve the host, and so at a tensor that has all samples.

    The host also reduces a candidate that it has anyway, as for the best score beside its class.
    """
    readers = defaultdict(list)
    for step in steps:
        for name in step.reads:
            readers[name].append(step)
    last = set(last_steps(steps))

    def is_downloaded(name: str) -> bool:
        return name in outputs or any(step in chosen for step in readers[name])

    def serves_the_host(step: CutStep) -> bool:
        only_there = all(user in chosen for name in step.writes for user in readers[name])
        return step in last and len(set(step.reads)) == 1 and only_there

    for name in reversed([name for step in steps for name in step.writes if name in sizes]):
        others = [step for step in readers[name] if step not in chosen and serves_the_host(step)]
        moves = [step for step in others if step.op in MOVES]
        moved = sum(sizes.get(result, 0) for step in moves for result in step.writes)
        if is_downloaded(name):
            chosen.update(step for step in others if step in moves or _is_reduction(step))
        elif sizes[name] <= _MOST_GROWTH * moved:
            chosen.update(moves)


def _is_reduction(step: CutStep) -> bool:
    return step.op in ("ReduceMax", "ReduceMin", "aten.amax", "aten.amin", "aten.max", "aten.min")


def with_samples_tried(
    selection: Selection, inputs: Mapping[str, Array], candidates: Sequence[Array]
) -> Selection:
    """Find whether each result has a row for each sample, which depends on that sample alone."""
    first, *_ = inputs
    inputs = {name: x for name, x in inputs.items() if name == first or selection.reads(name)}
    rows = {x.shape[:1] for x in (*inputs.values(), *candidates)}
    if len(rows) > 1 or () in rows:
        return selection
    count, random = selection.samples or _TRIED_SAMPLES, np.random.default_rng(0)
    inputs = {name: x.take(range(count), 0, mode="wrap") for name, x in inputs.items()}
    candidates = [varied(x.take(range(count), 0, mode="wrap"), random) for x in candidates]

    def results(places: list[int], gain: float = 1) -> list[Array]:
        some = {name: x[places] for name, x in inputs.items()}
        return selection(some, [gain * x[places] for x in candidates])

    try:
        every = list(range(count))
        together = results(every)
        # A row for each box that is kept may be a row for each sample by chance.
        for gain in _TRIED_GAINS:
            if any(y.shape[:1] != (count,) for y in results(every, gain)):
                return selection
        for sample in every:
            places = [sample] * (selection.samples or 1)
            for alone, whole in zip(results(places), together, strict=True):
                has_rows = alone.shape[:1] == (len(places),)
                if not (has_rows and np.array_equal(alone[0], whole[sample], equal_nan=True)):
                    return selection
    except MatloomError:  # The first axis does not hold samples.
        return selection
    return replace(selection, by_sample=True)


def varied(x: Array, random: np.random.Generator) -> Array:
    """Return values much like these, of which hardly any two are equal."""
    return np.asarray(x + (np.abs(x) + 1e-3) * random.uniform(-0.1, 0.1, x.shape), np.float32)


def check_results(found: Sequence[Array], wanted: Sequence[Array], tolerance: float) -> None:
    """Refuse a selection that differs from the model's own, on the same candidates."""
    for ours, theirs in zip(found, wanted, strict=True):
        allowed = tolerance if theirs.dtype.kind == "f" else 0
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, allowed, allowed, True):
            raise MatloomError(
                "The model ends in a selection, such as a top-k, which the host does not compute "
                "as the model does. Export the model without that ending, and please report this."
            )
