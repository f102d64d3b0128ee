"""Finding out whether a model's answer depends on the calls before it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .original import Tensors
from .state import Snapshot

#: Calls the model, and returns its outputs.
Run = Callable[[Tensors], list[NDArray[Any]]]

#: Threads may add in another order each time, which moves a result by less than this share of the
#: largest value.
_REPEATABLE = 1e-6
#: A counter of calls is moved this far ahead, to stand for a long life.
_LONG_LIFE = 1_000_003


def remembered(run: Run, snapshot: Snapshot, first: Tensors) -> list[str] | None:
    """Return None if earlier calls leave the answer alone, or else the attributes that they change.

    The list is empty if the cause lies outside the model, as a random generator does. A model
    that only stores things, such as its last attention map, passes.
    """
    second = _varied(first)
    snapshot.restore()
    second_alone = _outcome(run, second)
    snapshot.restore()
    first_alone = run(first)
    numbers = snapshot.numbers()
    repeats = second_alone is None or _same(_outcome(run, second), second_alone)
    repeats = repeats and _same(_outcome(run, first), first_alone)
    # A number that differs after the same input is a counter, which may matter only much later.
    counters = [(owner, key) for owner, key, then in numbers if owner.get(key, then) != then]
    if repeats and counters:
        for owner, key in counters:
            owner[key] += _LONG_LIFE
        repeats = _same(_outcome(run, first), first_alone)
    changed = None if repeats else snapshot.changed()
    snapshot.restore()
    return changed


def describe(attributes: list[str]) -> str:
    """Say what `remembered` found."""
    if not attributes:
        return (
            "The model answers the same input differently from one call to the next. It may be "
            "random, or keep state between calls in a global variable."
        )
    return (
        f"The model's answer depends on earlier calls, which change {', '.join(attributes[:6])}. "
        "A bundle keeps state only in buffers of floating point, whose shapes do not change."
    )


def _outcome(run: Run, tensors: Tensors) -> list[NDArray[Any]] | None:
    try:
        return run(tensors)
    except Exception:  # the model's own code
        return None


def _varied(tensors: Tensors) -> Tensors:
    """Return another input of the same shapes, which a model that takes the first should take."""

    def vary(x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            return 0.75 * x
        return x.roll(1, 0 if len(x) > 1 else -1) if x.dim() else x

    return {name: vary(x) for name, x in tensors.items()}


def _same(found: list[NDArray[Any]] | None, wanted: list[NDArray[Any]]) -> bool:
    if found is None or [x.shape for x in found] != [x.shape for x in wanted]:
        return False
    for ours, theirs in zip(found, wanted, strict=True):
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        if not np.allclose(ours, theirs, rtol=0, atol=_REPEATABLE * largest, equal_nan=True):
            return False
    return True
