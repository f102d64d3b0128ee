"""A rough price for each remedy, as a share of the model's time, by which to rank them.

A bundle knows no core, and its calls may have any number of rows. With few rows the time goes to
reading weights, and with many to computing. So a remedy adds a share to each, and the price of
some remedies is the larger of their two shares.
"""

from collections.abc import Iterable
from functools import cache

from ..quantize.remedies import Remedy, RemedyKind
from ..quantize.stage import Quantized
from ..real import views
from ..real.arithmetic import stored_weight
from ..real.asymptotes import Form
from ..real.values import Value

#: A pass of the vector unit takes as long for each result as this many multiply-accumulates do on
#: an array of 16 x 16 cells with 4 lanes.
_PASS = 64
#: A product occupies all columns of that array, however few it has.
ARRAY_COLUMNS = 16
_TABLE_BYTES = 4096
#: A call reads few rows of an embedding. Its size counts a little all the same, since it must fit.
_READ_SHARE = 0.01
#: The passes of an operator, if not one. A table is mostly applied by the operator before it.
_PASSES = {"softmax": 3, "normalize": 2}
_PASSES |= dict.fromkeys(("table", "constant", "previous", "carry", *views.VIEWS), 0)
#: The passes that a zoom adds, and those that clip an operand which has a scale for each channel.
_ZOOM_PASSES, _CLIPPING_PASSES = {Form.FLAT: 1, Form.GATED: 3, Form.HINGED: 4}, 2
#: Of the bands of a sum: the copies of each of its operators, and the passes that join them.
_COPIES, _JOINING_PASSES = 5, 20


class Prices:
    def __init__(self, quantized: Quantized) -> None:
        """`quantized` is the model with no remedy."""
        self._quantized, self._results = quantized, quantized.statistics.results
        on_core = [value for value in quantized.values if not value.on_host]
        self._work = max(sum(map(self._work_of, on_core)), 1)
        self._bytes = max(sum(map(self._bytes_of, on_core)), _TABLE_BYTES)
        self._shares = cache(self._find_shares)

    def __call__(self, remedies: Iterable[Remedy]) -> float:
        shares = [self._shares(remedy) for remedy in remedies]
        return max(sum(work for work, _ in shares), sum(read for _, read in shares))

    def _find_shares(self, remedy: Remedy) -> tuple[float, float]:
        """Return what a remedy adds to the time of computing, and to that of reading."""
        kind, value, detail = remedy
        one_pass, work, read = _PASS * self._results(value), 0.0, 0.0
        if kind in (RemedyKind.WIDE_WEIGHTS, RemedyKind.WIDE_FILTERS):
            weight = stored_weight(value)
            read = sum(
                self._bytes_of(x) for x in self._quantized.values if stored_weight(x) is weight
            )
        elif kind is RemedyKind.SECOND_ROWS:
            read = ARRAY_COLUMNS * value["weight"].shape[1]
            work = one_pass * min(len(detail), 2) + read * self._results(value) / len(
                value["weight"]
            )
        elif kind is RemedyKind.ZOOM:
            work, read = one_pass * _ZOOM_PASSES[detail.form], _TABLE_BYTES
        elif kind is RemedyKind.CLIPPED_CHANNELS:
            work, read = one_pass * _CLIPPING_PASSES, _TABLE_BYTES
        elif kind is RemedyKind.TWO_TABLES:
            work, read = 4 * one_pass, 2 * _TABLE_BYTES
        elif kind is RemedyKind.BANDS:
            squares = _PASS * sum(map(self._results, detail.squares))
            work = _COPIES * (squares + sum(map(self._work_of, detail.sums)))
            work, read = work + _JOINING_PASSES * one_pass, _JOINING_PASSES * _TABLE_BYTES
        return work / self._work, read / self._bytes

    def _work_of(self, value: Value) -> float:
        """Return an operator's time on one sample, in multiply-accumulates."""
        results, terms = self._results(value), 0
        if value.op == "linear":
            terms = value["weight"].shape[1]
        elif value.op == "matmul":
            terms = self._quantized.statistics.size(value["a"].shape[-1])
        return float(results * max(terms, _PASS * _PASSES.get(value.op, 1)))

    def _bytes_of(self, value: Value) -> float:
        """Return what a call reads of an operator's weights or table."""
        if stored_weight(value) is None:
            return _TABLE_BYTES * (value.op == "table")
        share = _READ_SHARE if value.op == "embedding" else 1.0
        return self._quantized.rounding[value].codes.nbytes * share
