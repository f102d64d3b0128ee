"""Storing a language model's head, and an embedding that shares its weights, in a better basis.

The head has a row for each token. The rows of the likely tokens lie close to a few directions, and
have a few large columns, so 4 bits are spent badly on them. For any invertible matrix B,

    x @ table.T = (x @ inverse(B).T) @ (table @ B).T        table[id] = (table @ B)[id] @ inverse(B)

So the core holds `table @ B`, and a small layer on each side undoes B. B *whitens* the likely rows,
which makes them alike in every direction, and then rotates them at random, which evens out the
columns. In SmolLM2 that cuts the divergence that the table's rounding causes from 0.023 to 0.007.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..real import views
from ..real.arithmetic import ONE, linear, stored_weight
from ..real.simplify import Rewriter
from ..real.values import Array, Uses, Value, identity, order

#: With fewer rows than this for each column, the two layers would add a fifth to the table's size.
_LEAST_ROWS_OF_A_COLUMN = 20
#: Each direction is divided by this power of its energy. Whole whitening, 0.5, is 0.3 dB worse for
#: the head than 0.35, and 0.8 dB better for the embedding. A rotation alone, 0, loses 3 dB.
_WHITENING = 0.4
#: No direction counts as having less than this share of the mean energy. So the layers that undo B
#: magnify no direction's error more than 16 times as much as a usual one's.
_LEAST_ENERGY = 1e-3


class Rebased(NamedTuple):
    """A head before and after its change of basis."""

    before: Value
    after: Value
    #: The weights of the layers that undo it. They need 8 bits.
    inverses: tuple[Array, ...]


def rebase_head(
    real: Rewriter, logits: Value, frequencies: Array, is_packed: Callable[[Value], bool]
) -> Rebased | None:
    """Rewrite the graph, if a large layer of 4-bit weights gives the `logits`.

    `frequencies` says how likely each token is, in any unit.
    """
    head = views.beneath(logits["x"])
    if head.op != "linear" or head["groups"] > 1 or not is_packed(head):
        return None
    table = head["weight"]
    if len(table) != len(frequencies) or len(table) < _LEAST_ROWS_OF_A_COLUMN * table.shape[1]:
        return None
    if (basis := _whitening_rotation(table, frequencies)) is None:
        return None
    stored = table @ basis.astype(np.float32)
    before_head = np.linalg.inv(basis).astype(np.float32)
    after_lookup = np.ascontiguousarray(before_head.T)

    def rewritten(value: Value, _: Uses) -> Value | None:
        if identity(stored_weight(value)) != identity(table):
            return None
        if value.op == "linear":
            x = _named(linear(value["x"], before_head), value)
            return value.replace(x=x, weight=stored)
        rows = value.replace(table=stored, gain=ONE)
        return _named(linear(rows, after_lookup).replace(gain=value["gain"]), value)

    real.apply(rewritten)
    layers = (x for x in order(real.outputs) if x.op == "linear")
    after = next(layer for layer in layers if layer["weight"] is stored)
    return Rebased(head, after, (before_head, after_lookup))


def _whitening_rotation(table: Array, frequencies: Array) -> Array | None:
    """Return B, or None for a table of zeros."""
    weighed = table * np.sqrt(frequencies / frequencies.sum()).astype(np.float32)[:, None]
    energies, directions = np.linalg.eigh((weighed.T @ weighed).astype(np.float64))
    if not energies.mean() > 0:
        return None
    shares = np.maximum(energies / energies.mean(), _LEAST_ENERGY)
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=directions.shape))
    return np.asarray(directions * shares**-_WHITENING @ rotation)


def _named(layer: Value, owner: Value) -> Value:
    layer.module = f"{owner.module or ''}.basis".lstrip(".")
    return layer
