"""Fixing the number of an input's columns where they need scales or offsets of their own.

A model that picks columns, as in `x[:, 0] * x[:, 1]`, would take any number of them, so the trace
leaves that size free. But a scale or an offset cannot vary along a free axis.
"""

from collections.abc import Sequence

import sympy
import torch

from ..capture.batches import Batch
from ..quantize.calibrate import FEWEST_ROWS
from ..real.values import Value, order

#: Columns are in different units if one's peak is this many times another's spread. At one scale,
#: that one would lose 4 of its 16 bits.
_UNITS_APART = 16


def columns_in_units(outputs: Sequence[Value], batches: Sequence[Batch]) -> set[sympy.Symbol]:
    """Return the free sizes of the inputs' axes from which columns of unlike units are picked."""
    found, values = set(), order(outputs)
    # A size that a kernel slides along is a length, even if its first samples are picked.
    slid = (value["x"].shape[value["axis"]] for value in values if value.op == "windows")
    lengths = {symbol for size in slid for symbol in sympy.sympify(size).free_symbols}
    for value in values:
        if value.op != "slice" or (source := _input_under(value["x"])) is None:
            continue
        size, axis = value["x"].shape[value["axis"]], value["axis"]
        is_pick = isinstance(value["stop"], int) and value["stop"] > 0
        if axis > 0 and is_pick and isinstance(size, sympy.Symbol) and size in source.shape:
            samples = [batch[source["name"]] for batch in batches]
            if _are_unlike([x.movedim(source.shape.index(size), 0) for x in samples]):
                found.add(size)
    return found - lengths


def _input_under(x: Value) -> Value | None:
    """Return the input whose columns a value has, with no layer in between."""
    while x.op in ("quantize", "affine", "slice", "permute", "reshape"):
        x = x["x"]
    return x if x.op == "input" else None


def _are_unlike(batches: Sequence[torch.Tensor]) -> bool:
    """The columns lie along the first axis of each batch."""
    if len({len(x) for x in batches}) > 1:
        return False
    columns = torch.cat([x.reshape(len(x), -1) for x in batches], dim=1).double()
    if columns.shape[1] < FEWEST_ROWS:
        return False
    low, high = columns.aminmax(dim=1)
    # What one offset for all of them would leave.
    peak = (high.max() - low.min()) / 2
    spreads = (high - low)[high > low] / 2
    return bool(len(spreads) and peak > _UNITS_APART * spreads.min())
