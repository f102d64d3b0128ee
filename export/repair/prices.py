"""A rough price for each remedy, as a share of the model's time, by which to rank them.

A bundle knows no core, and its calls may have any number of rows. With few rows the time goes to
reading weights, and with many to computing. So a remedy adds a share to each, and the price of
some remedies is the larger of their two shares. The fewest rows are those of one sample: a text of
one token, or a picture or a sound as large as the calibration's.
"""

import math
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
#: One that a remedy adds takes half as long again in Whisper's encoder: it parts two stages.
_ADDED_PASS = 96
#: A product occupies all columns of that array, however few it has.
ARRAY_COLUMNS = 16
#: That array does this many multiply-accumulates while the ECPIX-5's memory reads a byte.
_WORK_OF_A_BYTE = 60
#: Weights are read again for each block: this many rows, or as many as fit in so many codes.
_BLOCK_ROWS, _ROOM = 128, 1 << 17
#: Reading that hides under computing still takes this share of its time, in Whisper's encoder.
_UNHIDDEN = 0.3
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
        inputs = [value for value in quantized.values if value.op == "input"]
        self._takes_text = all(value.kind != "float" for value in inputs)
        on_core = [value for value in quantized.values if not value.on_host]
        self._work = max(sum(map(self._work_of, on_core)), 1)
        self._bytes = max(sum(map(self._least_time_of, on_core)), _TABLE_BYTES)
        self._shares = cache(self._find_shares)

    def __call__(self, remedies: Iterable[Remedy]) -> float:
        shares = [self._shares(remedy) for remedy in remedies]
        return max(sum(work for work, _ in shares), sum(read for _, read in shares))

    def _find_shares(self, remedy: Remedy) -> tuple[float, float]:
        """Return what a remedy adds to the time of computing, and to that of reading."""
        kind, value, detail = remedy
        one_pass, work, read = _ADDED_PASS * self._results(value), 0.0, 0.0
        if kind in (RemedyKind.WIDE_WEIGHTS, RemedyKind.WIDE_FILTERS):
            weight = stored_weight(value)
            sharing = (x for x in self._quantized.values if stored_weight(x) is weight)
            read = sum(map(self._time_of_wider_weights, sharing))
        elif kind is RemedyKind.SECOND_ROWS:
            columns, terms = value["weight"].shape
            added, rows = ARRAY_COLUMNS * terms, self._results(value) / columns
            work, read = one_pass * min(len(detail), 2) + added * rows, added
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
        read += work * self._least_share(value) / _WORK_OF_A_BYTE
        return work / self._work, read / self._bytes

    def _work_of(self, value: Value) -> float:
        """Return an operator's time on one sample, in multiply-accumulates."""
        results, terms = self._results(value), 0
        if value.op == "linear":
            terms = value["weight"].shape[1]
        elif value.op == "matmul":
            terms = self._quantized.statistics.size(value["a"].shape[-1])
        return float(results * max(terms, _PASS * _PASSES.get(value.op, 1)))

    def _least_share(self, value: Value) -> float:
        """Return the share of an operator's work on one sample that is left on the fewest rows."""
        if not self._takes_text:
            return 1.0
        fewest = math.prod(size for size in value.shape if isinstance(size, int))
        return min(fewest / max(self._results(value), 1), 1.0)

    def _least_time_of(self, value: Value, widening: int = 1) -> float:
        """Return an operator's time on the fewest rows, as the bytes that take as long to read."""
        computing = self._work_of(value) * self._least_share(value) / _WORK_OF_A_BYTE
        return max(widening * self._bytes_of(value), computing)

    def _time_of_wider_weights(self, value: Value) -> float:
        exposed = self._least_time_of(value, widening=2) - self._least_time_of(value)
        return max(exposed, _UNHIDDEN * self._bytes_of(value))

    def _bytes_of(self, value: Value) -> float:
        """Return what a call reads of an operator's weights or table."""
        if stored_weight(value) is None:
            return _TABLE_BYTES * (value.op == "table")
        reads = _READ_SHARE if value.op == "embedding" else self._blocks(value)
        return self._quantized.rounding[value].codes.nbytes * reads

    def _blocks(self, layer: Value) -> int:
        rows = self._results(layer) * self._least_share(layer) / len(layer["weight"])
        fitting = max(_ROOM // sum(layer["weight"].shape), 1)
        return math.ceil(rows / min(fitting, _BLOCK_ROWS))
