"""Recording the function behind each table, so that the driver can measure a call."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from matloom.spec.model import curves, fixed
from matloom.spec.model.fixed import CODE_MAX, CODE_MIN, Codes
from matloom.spec.model.graph import Curve, Node

from ..real.values import Array
from .lookups import Tabulated

#: The knots that a curve starts from: the table's own, and powers of two from far below one code
#: to far above the range.
_POWERS = 2.0 ** np.r_[-16:6, 16:41]
_FIRST_KNOTS = np.union1d(np.arange(CODE_MIN, CODE_MAX + 2, 256), np.r_[-_POWERS, _POWERS])
#: A curve is within a quarter of a code of its function, and small or clipped results within this
#: share of themselves. So it is finer than any table.
_RELATIVE_ERROR, _CODES_OF_ERROR, _NEGLIGIBLE = 1e-3, 0.25, 2.0**-12
#: A jump or a pole is never met, so a stretch is halved this many times at most.
_HALVINGS = 12
#: 32 KiB. The usual functions take 400 to 1,500.
_MOST_KNOTS = 4096
#: An argument may leave a function's domain by this many rounding errors, as a variance does.
_DOMAIN_SLACK = 4.0
_LARGEST = 1e30

#: A table's results are read back if it errs somewhere by this share of their calibrated peak.
#: A function of bounded slope, such as GELU, errs by 5 times less.
_NOTABLE_ERROR = 0.01
#: A table whose only fault is that it clips, at 32 times its calibrated peak, is read back if a
#: sample has at most this many results: 32 KiB, or a ninth of a second at 3 Mbaud. The layers of a
#: larger model saturate on such a result, which the core counts.
_FEW_RESULTS = 1 << 14


def curves_of(
    nodes: Sequence[Node], lookups: Mapping[str, Tabulated], roundings: Collection[str]
) -> dict[str, Curve]:
    """Return `Graph.curves`. `roundings` names the tables that follow the model's own rounding."""
    found = {}
    for node in (node for node in nodes if node.op == "table"):
        table = node.args["table"]
        if node.name in lookups:
            # A code stands for all that rounds to it, unless the model has done the rounding.
            least_blur = 0.0 if node.args["x"].name in roundings else 0.5
            found[node.name] = _curve(lookups[node.name], table, least_blur)
        elif node.name in roundings:
            found[node.name] = curves.of_rounding(table)
        else:  # It stands for no function of the model's: it unpacks 4-bit weights.
            found[node.name] = curves.of_steps(table)
    return found


def _curve(lookup: Tabulated, table: Codes, least_blur: float) -> Curve:
    formula, step, result_step, peak, results, _ = lookup
    blur = max(lookup.blur / step, least_blur)

    def function(codes: Array) -> Array:
        found = formula(codes * step)
        for nearby in (codes + _DOMAIN_SLACK * blur, codes - _DOMAIN_SLACK * blur):
            if np.isnan(found).any():
                found = np.where(np.isnan(found), formula(nearby * step), found)
        return np.clip(found / result_step, -_LARGEST, _LARGEST)

    with np.errstate(all="ignore"):
        knots, values = _refined(function)
    errors = curves.table_errors(table, knots, values, blur)
    if results > _FEW_RESULTS:
        is_clipped = np.abs(fixed.lookup(curves.TRIED_CODES, table).astype(int)) >= CODE_MAX - 1
        errors = np.where(is_clipped, 0, errors)
    suspect = curves.suspect_slots(table, errors)
    is_notable = errors.max() > _NOTABLE_ERROR * peak / result_step and suspect.any()
    return Curve(knots, values, suspect if is_notable else None)


def _refined(function: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return knots and values, having halved each stretch until a straight line follows it."""
    knots = _FIRST_KNOTS
    values = function(knots)
    for _ in range(_HALVINGS):
        middles = ((knots[:-1] + knots[1:]) / 2).astype(np.float32).astype(np.float64)
        wanted, line = function(middles), (values[:-1] + values[1:]) / 2
        allowed = _RELATIVE_ERROR * np.abs(wanted) + _NEGLIGIBLE
        is_held = (np.abs(wanted) <= CODE_MAX) & (np.abs(middles) <= CODE_MAX)
        allowed = np.where(is_held, np.minimum(allowed, _CODES_OF_ERROR), allowed)
        is_edge = np.isnan(values[:-1]) != np.isnan(values[1:])
        is_new = (middles > knots[:-1]) & (middles < knots[1:])
        (places,) = np.nonzero(((np.abs(wanted - line) > allowed) | is_edge) & is_new)
        nearest_first = places[np.argsort(np.abs(middles[places]), kind="stable")]
        places = np.sort(nearest_first[: _MOST_KNOTS - len(knots)])
        if not len(places):
            break
        knots = np.insert(knots, places + 1, middles[places])
        values = np.insert(values, places + 1, wanted[places])
    return knots.astype(np.float32), values.astype(np.float32)
