"""Turning the graph of an older bundle into today's. Nothing else knows of older versions.

Version 2 added `by_position`, `separate`, `masking`, 4-bit weights, grouped layers and state, for
which version 1 gets the defaults. It also had a record of `ranges`, which is dropped. Version 3
added offsets, `tolerance`, `curves`, `remainders`, `exact_gains`, `marginal`, the large operators,
and the shapes of a fallback's results.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import curves, fixed
from .fixed import CODE_MAX, CODE_MIN, Codes
from .graph import Curve, Graph
from .recognition import with_large_operators

_WIDTH = 1 << fixed.FRACTION_BITS
#: A table's ends are continued from the slopes of its last two stretches of this many codes.
_STRETCH = 32 * _WIDTH
#: The continuation has a knot after each of these numbers of stretches.
_STRETCHES = 2.0 ** np.arange(-2, 28, 0.5)
#: It is kept within this many codes, which is far past any range.
_FARTHEST = 1e12


def without_old_records(content: Any) -> Any:
    """Return the JSON of an older bundle without the records that today's graph lacks."""
    for key, value in content["dict"] if isinstance(content, dict) else ():
        if key == "graph":
            value["graph"].pop("ranges", None)
    return content


def upgraded(graph: Graph) -> Graph:
    """Return an older graph, whose nodes have been validated, with all that today's has."""
    tables = {node.name: node.args["table"] for node in graph.nodes if node.op == "table"}
    graph = replace(graph, curves={name: curve_of(table) for name, table in tables.items()})
    return with_large_operators(graph)


def curve_of(table: Codes) -> Curve:
    """Estimate the function that a table was made from, which older bundles do not store.

    Where the table bends sharply the function is unknown. The curve then departs from the table by
    as much as the function may, so that a call which depends on those codes is measured as wrong.
    """
    starts, rises = table.astype(np.float64).T
    if not rises.any():
        return curves.of_steps(table)
    if curves.follows_rounding(table):
        return curves.of_rounding(table)
    bends = np.abs(np.diff(rises))
    # A corner between two straight runs, as ReLU has, is exact. A curve bends at several knots.
    padded = np.pad(bends, 1)
    bends = np.where(np.maximum(padded[:-2], padded[2:]) > 2, bends, 0)
    bends = np.maximum(np.pad(bends, (1, 0)), np.pad(bends, (0, 1)))
    # A segment that rises far more than its neighbours may hold a pole, of any depth.
    neighbours = np.maximum(np.abs(np.roll(rises, 1)), np.abs(np.roll(rises, -1)))
    errors = np.where(np.abs(rises) > 2 * neighbours, bends, bends / 4)

    firsts = np.arange(CODE_MIN, CODE_MAX, _WIDTH)[:, None]
    places = np.array([0, _WIDTH / 2, _WIDTH - 1])
    knots = (firsts + places).ravel()
    inside = starts[:, None] + rises[:, None] * places / _WIDTH
    values = (inside + np.where(errors > 4, errors, 0)[:, None]).ravel()

    # Past a result that is clipped the function goes on, though the table does not.
    unclipped = np.flatnonzero(np.abs(inside.ravel()) < CODE_MAX - 1)
    if len(unclipped) > 3 * _STRETCH // _WIDTH:
        kept = slice(unclipped[0], unclipped[-1] + 1)
        knots, values = knots[kept], values[kept]
    low_knots, low_values = _continued(-knots[::-1], values[::-1])
    high_knots, high_values = _continued(knots, values)
    knots = np.concatenate([-low_knots[::-1], knots, high_knots]).astype(np.float32)
    values = np.concatenate([low_values[::-1], values, high_values]).astype(np.float32)
    suspect = curves.suspect_slots(table, curves.table_errors(table, knots, values))
    return Curve(knots, values, suspect if suspect.any() else None)


def _continued(
    knots: NDArray[np.float64], values: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return knots and values past the last ones, with a slope that goes on growing or fading."""
    before, middle, last = np.interp(knots[-1] - _STRETCH * np.array([2, 1, 0]), knots, values)
    earlier, rise = middle - before, last - middle
    if abs(rise) <= 1:
        gained = 0 * _STRETCHES
    elif abs(rise - earlier) <= 2 or earlier * rise <= 0:
        gained = rise * _STRETCHES
    else:
        growth = rise / earlier
        with np.errstate(over="ignore"):
            gained = rise * growth * (growth**_STRETCHES - 1) / (growth - 1)
    return knots[-1] + _STRETCH * _STRETCHES, np.clip(last + gained, -_FARTHEST, _FARTHEST)
