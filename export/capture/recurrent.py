"""Recurrent layers as one operator, which a trace takes at any length. torch's own unroll."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..real.recurrence import all_states
from .patches import TorchPatch
from .rounding import NAMESPACE


@torch.library.custom_op(f"{NAMESPACE}::recurrence", mutates_args=())
def _recurrence(
    cell: str, x: Tensor, initial: Sequence[Tensor], weight: Tensor, bias: Tensor
) -> list[Tensor]:
    return [each[1:].clone() for each in all_states(cell, x, initial, weight, bias)]


@_recurrence.register_fake
def _(
    cell: str, x: Tensor, initial: Sequence[Tensor], weight: Tensor, bias: Tensor
) -> list[Tensor]:
    return [x.new_empty((*x.shape[:2], weight.shape[1])) for _ in initial]


def one_direction(
    cell: str,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    is_backward: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Return every hidden state of a [step, sample, channel] tensor, and the last of each state.

    `parameters` are the input's weights and the hidden state's, and then their biases, if any.
    """
    for_input, for_hidden, *biases = parameters
    input_bias, hidden_bias = biases or (None, for_hidden.new_zeros(for_hidden.shape[0]))
    x = functional.linear(x.flip(0) if is_backward else x, for_input, input_bias)
    states = _recurrence(cell, x, initial, for_hidden, hidden_bias)
    return states[0].flip(0) if is_backward else states[0], [each[-1] for each in states]


def _layers(
    cell: str,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    layers: int,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    directions = 2 if is_bidirectional else 1
    count = len(parameters) // (layers * directions)
    lasts: list[list[Tensor]] = []
    for _ in range(layers):
        halves = []
        for is_backward in (False, True)[:directions]:
            own, states = parameters[len(lasts) * count :][:count], [s[len(lasts)] for s in initial]
            hidden, last = one_direction(cell, x, states, own, is_backward)
            halves.append(hidden)
            lasts.append(last)
        x = torch.cat(halves, -1)
    return x, *(torch.stack(each) for each in zip(*lasts, strict=True))


def _patch(name: str) -> TorchPatch:
    original, cell = getattr(torch._VF, name), name.removeprefix("rnn_")

    def substitute(x: Tensor, states: Any, parameters: Any, *settings: Any) -> Any:
        is_packed = len(settings) != 6 or not isinstance(settings[0], bool)
        initial = list(states) if isinstance(states, list | tuple) else [states]
        # An LSTM with `proj_size` has states of two widths.
        if is_packed or initial[0].shape[-1] != initial[-1].shape[-1] or all(settings[2:4]):
            return original(x, states, parameters, *settings)
        _, layers, _, _, is_bidirectional, batch_first = settings
        steps = x.transpose(0, 1) if batch_first else x
        y, *lasts = _layers(cell, steps, initial, parameters, layers, is_bidirectional)
        return y.transpose(0, 1) if batch_first else y, *lasts

    reason = "it is unrolled, which fixes its length"
    return TorchPatch(torch._VF, name, substitute, ("2.13",), reason)


RECURRENT_LAYERS = tuple(map(_patch, ("lstm", "gru", "rnn_tanh", "rnn_relu")))
