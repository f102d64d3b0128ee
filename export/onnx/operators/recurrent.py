"""Recurrent layers. Their tensors are [position, batch, channel] unless `layout` is 1.

The usual ones become loops, which take any length. Those with rare settings are unrolled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...capture.recurrent import one_direction
from ..element_types import Refused
from .table import translates

#: Export takes some tenths of a second for each position.
_MOST_POSITIONS = 2048
_ACTIVATIONS = {"Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Relu": torch.relu}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
#: For each kind of cell: the place in ONNX's weights of each of torch's gates.
_GATES = {
    "lstm": (0, 2, 3, 1),
    "gru": (1, 0, 2),
    "early_gru": (1, 0, 2),
    "tanh": (0,),
    "relu": (0,),
}

State = tuple[Tensor, ...]


@dataclass(frozen=True)
class _Direction:
    """What one direction of a layer computes with."""

    number: int
    #: The weights and the bias that the hidden state goes through.
    weight: Tensor
    bias: Tensor | None
    activations: Sequence[Callable[[Tensor], Tensor]]

    def of(self, hidden: Tensor, rows: slice = slice(None)) -> Tensor:
        bias = None if self.bias is None else self.bias[rows]
        return functional.linear(hidden, self.weight[rows], bias)


def _looped(
    cell: str,
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    initial: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    """Return every hidden state, and then the last of each part of the state."""
    x, gates = x.transpose(0, 1) if layout else x, _GATES[cell]
    for_input, for_hidden, biases = weights
    zeros = x.new_zeros(x.shape[1], for_hidden.shape[-1])
    results = []
    for number, is_backward in enumerate(_BACKWARDS[direction]):
        own = [for_input[number], for_hidden[number]]
        own += [] if biases is None else biases[number].chunk(2)
        own = [torch.cat([each.chunk(len(gates))[gate] for gate in gates]) for each in own]
        state = [zeros if part is None else part.select(layout, number) for part in initial]
        results.append(one_direction(cell, x, state, own, is_backward))
    sequences, lasts = zip(*results, strict=True)
    return _joined(sequences, lasts, layout)


def _joined(
    sequences: Sequence[Tensor], lasts: Sequence[Sequence[Tensor]], layout: int
) -> list[Tensor]:
    """Return a layer's outputs, given those of each direction."""
    y = torch.stack(list(sequences), 1)
    finals = [torch.stack(parts, layout) for parts in zip(*lasts, strict=True)]
    return [y.permute(2, 0, 1, 3) if layout else y, *finals]


def _unrolled(
    cell: Callable[[_Direction, Tensor, State], State],
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    activations: Sequence[str],
    direction: str,
    layout: int,
) -> list[Tensor]:
    """Return what `_looped` does, for any cell."""
    if unknown := set(activations) - _ACTIVATIONS.keys():
        raise Refused(f"it has the activation {', '.join(sorted(unknown))}")
    x = x.transpose(0, 1) if layout else x
    if (count := int(x.shape[0])) > _MOST_POSITIONS:
        raise Refused(f"it has {count:,} positions, and the limit is {_MOST_POSITIONS:,}")
    for_input, for_hidden, biases = weights
    zeros = x.new_zeros(x.shape[1], for_hidden.shape[-1])
    backwards = _BACKWARDS[direction]
    each = len(activations) // len(backwards)

    sequences, lasts = [], []
    for number, is_backward in enumerate(backwards):
        input_bias, hidden_bias = (None, None) if biases is None else biases[number].chunk(2)
        functions = [_ACTIVATIONS[name] for name in activations[number * each :][:each]]
        own = _Direction(number, for_hidden[number], hidden_bias, functions)
        projected = functional.linear(x, for_input[number], input_bias)
        state = tuple(zeros if part is None else part.select(layout, number) for part in initial)
        hiddens = [zeros] * count
        for position in reversed(range(count)) if is_backward else range(count):
            new = cell(own, projected[position], state)
            hiddens[position] = new[0]
            if lengths is not None:
                inside = (position < lengths).unsqueeze(-1)
                hiddens[position] = new[0].masked_fill(~inside, 0)
                new = tuple(torch.where(inside, *pair) for pair in zip(new, state, strict=True))
            state = new
        sequences.append(torch.stack(hiddens))
        lasts.append(state)
    return _joined(sequences, lasts, layout)


@translates("RNN")
def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    def cell(own: _Direction, projected: Tensor, state: State) -> State:
        return (own.activations[0](projected + own.of(state[0])),)

    activations = (activations or ["Tanh"] * 2)[: len(w)]
    if lengths is None and set(activations) in ({"Tanh"}, {"Relu"}):
        return _looped(activations[0].lower(), x, (w, r, b), [hidden], direction, layout)
    return _unrolled(cell, x, (w, r, b), lengths, [hidden], activations, direction, layout)


@translates("GRU")
def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    gates, candidate = slice(2 * r.shape[-1]), slice(2 * r.shape[-1], None)

    def cell(own: _Direction, projected: Tensor, state: State) -> State:
        (before,), (gate, squash) = state, own.activations
        update, reset = gate(projected[:, gates] + own.of(before, gates)).chunk(2, -1)
        if linear_before_reset:
            remembered = reset * own.of(before, candidate)
        else:
            remembered = own.of(reset * before, candidate)
        new = squash(projected[:, candidate] + remembered)
        return (new + update * (before - new),)

    usual = ["Sigmoid", "Tanh"] * len(w)
    activations = activations or usual
    if lengths is None and activations == usual:
        kind = "gru" if linear_before_reset else "early_gru"
        return _looped(kind, x, (w, r, b), [hidden], direction, layout)
    return _unrolled(cell, x, (w, r, b), lengths, [hidden], activations, direction, layout)


@translates("LSTM")
def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    activations: Any = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    if input_forget:
        raise Refused("its input and forget gates are coupled")

    def cell(own: _Direction, projected: Tensor, state: State) -> State:
        gate, squash_in, squash_out = own.activations
        write, show, keep, new = (projected + own.of(state[0])).chunk(4, -1)
        peeps = () if peepholes is None else peepholes[own.number].chunk(3)
        if peeps:
            write, keep = write + peeps[0] * state[1], keep + peeps[2] * state[1]
        held = gate(keep) * state[1] + gate(write) * squash_in(new)
        show = show + peeps[1] * held if peeps else show
        return gate(show) * squash_out(held), held

    usual = ["Sigmoid", "Tanh", "Tanh"] * len(w)
    activations = activations or usual
    if lengths is None and peepholes is None and activations == usual:
        return _looped("lstm", x, (w, r, b), [hidden, memory], direction, layout)
    return _unrolled(cell, x, (w, r, b), lengths, [hidden, memory], activations, direction, layout)
