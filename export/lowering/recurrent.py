"""Recurrent layers. Each becomes a loop, whose values have the axes [step, sample, channel]."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ..real import arithmetic, views
from ..real.arithmetic import add, affine, function, mul
from ..real.recurrence import RECURRENCE
from ..real.values import Array, Unsupported, Value
from .table import Call, lowers

_sigmoid = partial(function, torch.ops.aten.sigmoid.default)
_tanh = partial(function, torch.ops.aten.tanh.default)
#: Hands a new state, given with its number, on to the next step, and returns it.
_Carry = Callable[[int, Value], Value]


@lowers("recurrence")
def _recurrence(
    call: Call, cell: str, x: Value, initial: Sequence[Value], weight: Value, bias: Value
) -> list[Value]:
    if not (weight.is_constant and bias.is_constant):
        raise Unsupported("its weights are not constants")
    x = views.on_core(x)
    initial = [views.reshape(views.on_core(state), call.shape[1:]) for state in initial]
    weights = {
        name: v["array"].astype("float32") for name, v in (("weight", weight), ("bias", bias))
    }
    if call.shape[0] == 1:  # One step, as a streaming model takes, needs no loop.
        before = [views.reshape(state, call.shape) for state in initial]
        return _step(cell, x, before, lambda _, new: new, **weights)

    layer = Value(RECURRENCE, {"cell": cell, "x": x, "initial": initial, **weights}, (), "float")
    before = [
        Value("previous", {"states": layer, "number": number}, call.shape, "float")
        for number in range(len(initial))
    ]

    def carry(number: int, new: Value) -> Value:
        ends = {"previous": before[number], "initial": initial[number]}
        return Value("carry", {"x": new, **ends}, call.shape, "float")

    hidden, *others = _step(cell, x, before, carry, **weights)
    # The hidden state ends the loop, so it must be computed even if only another state is read.
    return [hidden, *(add(state, hidden, 1.0, 0.0) for state in others)]


def _step(
    cell: str, x: Value, before: Sequence[Value], carry: _Carry, weight: Array, bias: Array
) -> list[Value]:
    """Return the new states, as `recurrence.next_states` defines them."""
    hidden, width = before[0], weight.shape[1]

    def recalled(state: Value, rows: slice = slice(None)) -> Value:
        return affine(arithmetic.linear(state, weight[rows]), 1.0, bias[rows])

    def gate(gates: Value, number: int, count: int = 1) -> Value:
        return views.narrow(gates, -1, number * width, count * width)

    if cell == "tanh":
        return [carry(0, _tanh(add(x, recalled(hidden))))]
    if cell == "relu":
        return [carry(0, function(torch.ops.aten.relu.default, add(x, recalled(hidden))))]
    if cell == "lstm":
        write, keep, new, show = map(partial(gate, add(x, recalled(hidden))), range(4))
        memory = carry(1, add(mul(_sigmoid(keep), before[1]), mul(_sigmoid(write), _tanh(new))))
        return [carry(0, mul(_sigmoid(show), _tanh(memory))), memory]

    gates = _sigmoid(add(gate(x, 0, 2), recalled(hidden, slice(-width))))
    reset, keep, last_rows = gate(gates, 0), gate(gates, 1), slice(-width, None)
    if cell == "gru":
        remembered = mul(reset, recalled(hidden, last_rows))
    else:
        remembered = recalled(mul(reset, hidden), last_rows)
    new = _tanh(add(gate(x, 2), remembered))
    return [carry(0, add(new, mul(keep, add(hidden, new, 1.0, -1.0))))]
