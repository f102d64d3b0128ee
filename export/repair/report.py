"""Saying what a repair did, and what loses most in a model that no remedy makes accurate enough."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from matloom.spec.model.graph import Graph

from ..quantize.remedies import Remedy, RemedyKind
from ..real.arithmetic import stored_weight
from ..real.values import Value, order
from .losses import Cause
from .prices import Prices
from .search import Attempt

#: Returns the name of a core and a graph's cycles on it, or None if it cannot tell.
Timer = Callable[[Graph], tuple[str, int] | None]

_NAMES = {
    "linear": "the linear layer",
    "matmul": "the product of two activations",
    "mul": "the multiplication",
    "add": "the addition",
    "affine": "the scaling",
    "table": "the function",
    "round": "the rounding",
    "normalize": "the norm",
}
_WIDE_RANGE = (
    "Its values span a wider range than 16 bits can hold. Leave out samples that are far louder or "
    "fainter than the rest, or keep this part of the model on the host."
)


def repairs(before: Attempt, after: Attempt, timer: Timer | None) -> str:
    """Return a line on what the remedies gained and cost, and one for each operator with any."""
    summary = (
        f"Export raised the accuracy on the calibration from {before.lowest:.1f} to "
        f"{after.lowest:.1f} dB"
    )
    old, new = (timer(each.graph) if timer else None for each in (before, after))
    if old and new:
        core, cycles = new
        growth = cycles / max(old[1], 1) - 1
        rounded = int(float(f"{cycles:.2g}"))
        cost = f"By estimate, a sample now takes {rounded:,} cycles on {core}, {growth:+.0%}"
    else:
        growth = Prices(before.quantized)(after.remedies)
        cost = f"That adds roughly {growth:.0%} to the cycles; `matloom inspect` estimates them"
    given = defaultdict(list)
    for remedy in after.remedies:
        if _had_effect(remedy, after):
            given[remedy.value].append(remedy.kind.value)
    places = (value for value in after.quantized.values if value in given)
    lines = [f"- {_describe(value)}: {'; '.join(given[value])}" for value in places]
    return "\n".join([f"{summary}. {cost}.", *lines])


def _had_effect(remedy: Remedy, attempt: Attempt) -> bool:
    scales = attempt.quantized.scales
    if remedy.kind is RemedyKind.SECOND_ROWS:
        return remedy.value not in scales.remedies.wide_weights
    if remedy.kind is RemedyKind.TWO_TABLES:
        return remedy.value not in scales.remedies.zooms
    if remedy.kind is RemedyKind.CLIPPED_CHANNELS:
        return scales[remedy.value["x"]].size > 1
    return remedy.kind is not RemedyKind.OWN_SCALES or scales[remedy.value].size > 1


def blame(attempt: Attempt) -> str:
    """Say in a sentence or two what loses most, and what to do about it."""
    losses = attempt.losses
    if not losses.total:
        return "The error is not that of any one operator on the core."
    (culprit, cause), loss = max(losses.items(), key=lambda item: float(item[1].sum()))
    if loss.sum() < losses.total / 4:
        text = f"Many operators lose a little each, such as {_describe(culprit)}."
    else:
        text = f"The operator that loses most is {_describe(culprit)}."
    puts = (value for value in attempt.quantized.values if value.op == "put")
    fed = next((put["state"] for put in puts if culprit in order(put)), None)
    if fed is not None and cause is Cause.ROUNDING:
        return f"{text} Its rounding adds up in {_describe(fed)}. Let that forget faster."
    if cause is Cause.OWN and stored_weight(culprit) is not None:
        is_wide = attempt.quantized.rounding[culprit].codes.dtype == np.int16
        if RemedyKind.WIDE_WEIGHTS not in attempt.goal.kinds and not is_wide:
            return f"{text} Its weights need more bits than weight_bits=4 or sum_bits=32 allows."
    elif attempt.goal.is_for_small_core:
        return f"{text} Export without sum_bits=32, so that it can use the vector unit."
    return f"{text} {_WIDE_RANGE}"


def _describe(value: Value) -> str:
    if value.op == "state":
        return f"the state {value['name']!r}"
    if value.op == "quantize":
        inputs = [source["name"] for source in order([value]) if source.op == "input"]
        return (
            f"the rounding of the input {inputs[0]!r}" if inputs else "the rounding of a constant"
        )
    name = _NAMES.get(value.op, f"the {value.op}")
    if value.op == "table":
        calls = (step["target"] for step in order(value["formula"].body) if step.op == "call")
        functions = dict.fromkeys(call.overloadpacket.__name__ for call in calls)
        name += f" ({', '.join(f for f in functions if f not in ('to', 'scalar_tensor'))})"
    return f"{name} in {value.module!r}" if value.module else f"{name} in the model's own forward"
