"""A recurrent layer's states at every step, in floating point.

The real graph has no cycle. A host value holds all the states, as computed here, and a `previous`
picks one of them. The layer's own operators then work on all steps at once, so they are calibrated
and repaired like any others. The bundle has only those operators, as a loop.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .values import Array

#: The operator of that host value.
RECURRENCE = "host.recurrence"


def next_states(
    cell: str, x: Tensor, states: Sequence[Tensor], weight: Tensor, bias: Tensor
) -> list[Tensor]:
    """Take one step. `x` has been through the input's weights, and the gates are in torch's order.

    A "gru" resets its state after the weights, as torch's does, and an "early_gru" before them.
    """
    hidden, width = states[0], states[0].shape[-1]
    recalled = functional.linear(hidden, weight, bias)
    if cell in ("tanh", "relu"):
        return [getattr(torch, cell)(x + recalled)]
    if cell == "lstm":
        write, keep, new, show = (x + recalled).chunk(4, -1)
        memory = keep.sigmoid() * states[1] + write.sigmoid() * new.tanh()
        return [show.sigmoid() * memory.tanh(), memory]
    reset, keep = (x + recalled)[..., :-width].sigmoid().chunk(2, -1)
    if cell == "gru":
        recalled = reset * recalled[..., -width:]
    else:
        recalled = functional.linear(reset * hidden, weight[-width:], bias[-width:])
    new = (x[..., -width:] + recalled).tanh()
    return [new + keep * (hidden - new)]


def all_states(
    cell: str, x: Tensor, initial: Sequence[Tensor], weight: Tensor, bias: Tensor
) -> list[Tensor]:
    """Return each state before the first step of `x` and after every one, along a first axis."""
    steps = [list(initial)]
    for row in x:
        steps.append(next_states(cell, row, steps[-1], weight, bias))
    return [torch.stack(each) for each in zip(*steps, strict=True)]


def previous_states(
    cell: str, x: Array, initial: Sequence[Array], weight: Array, bias: Array
) -> list[Array]:
    """The function of `RECURRENCE`: each state before every step."""
    states = list(map(torch.tensor, initial))
    found = all_states(cell, torch.tensor(x), states, torch.tensor(weight), torch.tensor(bias))
    return [each[:-1].numpy() for each in found]
