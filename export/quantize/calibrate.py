"""What the calibration batches show of each activation."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from matloom.spec.model.fixed import CODE_MAX
from matloom.support.errors import MatloomError

from ..real import views
from ..real.evaluate import Dimensions, Inputs, evaluate, number, sizes_of
from ..real.values import Array, Size, Value, order
from .interface import is_input

#: Calibration sums the squares of values in float32, which larger ones would overflow.
_LARGEST = 1e16
#: Values that are kept of each table's input, to try tables on.
_SAMPLE = 1 << 13
#: Rows that are kept of each grouped layer's input, to try 8-bit weights on.
_SAMPLED_ROWS = 256
#: With fewer rows than this, one channel's peak or energy is too much a matter of chance to use.
#: Using the peaks of two rows costs a residual block 8 dB.
ENOUGH_ROWS = 32
#: This many tell a channel that is 16 times smaller than the others. Eight samples of a bell curve
#: seem so by chance a few times in a million.
FEWEST_ROWS = 8


class Range:
    """The calibration range of one tensor, channel by channel."""

    def __init__(self) -> None:
        self.peaks: Array = np.zeros(1)
        self.rows = 0
        #: The largest power of two that divides every value, or 0 if 16 bits cannot hold it.
        self.grid = np.inf

    @property
    def peak(self) -> float:
        return float(self.peaks.max())

    def add(self, rows: Array) -> None:
        self.peaks = np.maximum(self.peaks, np.maximum(rows.max(axis=0), -rows.min(axis=0)))
        self.rows += len(rows)
        if self.grid and 0 < self.peak < np.inf:
            finest = 2.0 ** np.ceil(np.log2(self.peak / (CODE_MAX + 1)))
            for part in (rows[:2], rows):  # most tensors fail on their first rows
                steps = part.astype(np.float64) / finest
                if np.any(steps != np.rint(steps)):
                    self.grid = 0.0
                    return
            if bits := int(np.bitwise_or.reduce(steps.astype(np.int32), axis=None)):
                self.grid = min(self.grid, finest * (bits & -bits))


class Extremes:
    """The lowest and the highest value at each place of a tensor's fixed axes."""

    def __init__(self, value: Value, only_last: bool = False) -> None:
        places = range(-min(value.rank, 1) if only_last else -value.rank, 0)
        #: The fixed axes of several places, counted from the end.
        self.axes = [a for a in places if isinstance(value.shape[a], int) and value.shape[a] > 1]
        self.count = 0
        self._low, self._high = np.asarray(np.inf), np.asarray(-np.inf)

    def add(self, array: Array) -> None:
        if array.size:
            others = tuple(axis for axis in range(-array.ndim, 0) if axis not in self.axes)
            self._low = np.minimum(self._low, array.min(others, keepdims=True), dtype=np.float64)
            self._high = np.maximum(self._high, array.max(others, keepdims=True), dtype=np.float64)
            self.count += array.size

    def along(self, axis: int | None) -> Array:
        """Return the lows and the highs of an axis's channels, or of the whole, as a pair."""
        if axis not in self.axes or not self.count:
            return np.array([self._low.min(), self._high.max()])
        others = tuple(each for each in range(-self._low.ndim, 0) if each != axis)
        pair = np.stack([self._low.min(others), self._high.max(others)])
        return pair.reshape(2, -1, *[1] * (-axis - 1))

    def rows(self, axis: int | None) -> int:
        """Return the number of values that each of those channels has had."""
        return self.count // self.along(axis)[0].size


def typical_sizes(energies: Array) -> Array:
    """Return weights that bring rows of much energy down to that of a typical one.

    A language model's first token is enormous, and would otherwise decide how every other token
    is rounded. That would cost SmolLM2 3 dB.
    """
    typical = np.quantile(energies, 0.75) or energies.max() or 1.0
    return np.asarray(typical / np.maximum(energies, typical))


class Moments:
    """The statistics of a linear layer's input, for each channel, with `typical_sizes`."""

    def __init__(self) -> None:
        #: The rows that the statistics are of, and the values that the calibration had in all.
        self.rows = self.values = 0
        self._weight = 1e-300
        self._sum = self._squares = np.zeros(1)

    def add(self, rows: Array) -> None:
        self.values += rows.size
        rows = rows[:: -(-len(rows) // 2039)].astype(np.float64)  # a prime, to meet every position
        squares = rows**2
        weights = typical_sizes(squares.sum(axis=1))
        self.rows += len(rows)
        self._weight += float(weights.sum())
        self._sum = self._sum + weights @ rows
        self._squares = self._squares + weights @ squares

    @property
    def energy(self) -> Array:
        """The mean square."""
        return self._squares / self._weight

    @property
    def mean(self) -> Array:
        """The part of the mean that is too large to be chance. All of one row would cost 3 dB."""
        mean = self._sum / self._weight
        if self.rows < 4:
            return np.zeros_like(mean)
        chance = 4 * (self.energy - mean**2) / (self.rows - 3)
        return np.asarray(mean * np.clip(1 - chance / np.maximum(mean**2, 1e-300), 0, 1))

    @property
    def spread(self) -> Array:
        """The mean square about that mean: what the weights' rounding errors are multiplied by."""
        return np.asarray(np.maximum(self.energy - self.mean**2, 0))


class Statistics:
    """Runs the real graph on the calibration batches, and keeps what choosing scales needs."""

    def __init__(self, outputs: Any, batches: Sequence[Inputs], dimensions: Dimensions) -> None:
        self.ranges: dict[Value, Range] = defaultdict(Range)
        self.moments: dict[Value, Moments] = defaultdict(Moments)
        self._samples: dict[Value, list[Array]] = defaultdict(list)
        self._rows: dict[Value, list[Array]] = defaultdict(list)
        values = order(outputs)
        self._multiplied = {value["x"] for value in values if value.op == "linear"}
        self._looked_up = {value["x"] for value in values if value.op == "table"}
        self._grouped = {value["x"] for value in values if value.args.get("groups", 1) > 1}
        self.input_extremes = {value: Extremes(value) for value in values if is_input(value)}
        self._averaged = {value["b"] for value in values if is_average(value)}
        self._share = -(-_SAMPLE // len(batches))
        self._share_of_rows = -(-_SAMPLED_ROWS // len(batches))
        self._random = np.random.default_rng(0)
        largest = max(batches, key=lambda batch: sum(x.size for x in batch.values()))
        self._sizes = sizes_of(largest, dimensions)
        for batch in batches:
            evaluate(outputs, batch, dimensions, self._observe)

    def size(self, size: Size) -> int:
        """Return a size in the largest batch."""
        return size if isinstance(size, int) else int(number(size, self._sizes))

    def results(self, value: Value) -> int:
        """Return how many elements a value has for one sample of the largest batch."""
        is_batched = bool(value.shape) and not isinstance(value.shape[0], int)
        return math.prod(map(self.size, value.shape[is_batched:]))

    def sample(self, value: Value) -> Array:
        """Return some of the values that a table reads."""
        return np.concatenate(self._samples[value]).astype(np.float64)

    def rows(self, value: Value) -> Array:
        """Return some of the rows that a grouped layer reads."""
        return np.concatenate(self._rows[value]).astype(np.float64)

    def _observe(self, value: Value, array: Any) -> None:
        if value.on_host or not array.size:
            return
        width = value.shape[-1] if value.rank and isinstance(value.shape[-1], int) else 1
        if value.op not in views.VIEWS or value in self._averaged or value in self._looked_up:
            self.ranges[value].add(array.reshape(-1, width))
            _check(value, array, self.ranges[value].peak)
        if value in self._multiplied:
            self.moments[value].add(array.reshape(-1, width))
        if value in self.input_extremes:
            self.input_extremes[value].add(array)
        if value in self._grouped:
            rows = array.reshape(-1, width)
            self._rows[value].append(
                rows[self._random.integers(len(rows), size=self._share_of_rows)]
            )
        if value in self._looked_up:
            flat = array.reshape(-1)
            picks = self._random.integers(len(flat), size=self._share)
            self._samples[value].append(flat[picks] if len(flat) > self._share else flat)


def _check(value: Value, array: Array, peak: float) -> None:
    place = value.module or "the model"
    if value.op == "affine":
        array = value["bias"]
    elif views.host_source(value) is None:
        array = np.zeros(1)
    if array.min() <= -1e8 and np.any(array == 0):
        raise MatloomError(
            f"A mask of {array.min():g} in {place} is not followed by a softmax, a maximum or an "
            "output, and 16 bits cannot hold it beside other values. Use a smaller one, or mask "
            "outside the model."
        )
    if not peak <= _LARGEST:
        is_given = value.op == "quantize" and value["x"].op == "input"
        what = f"the input {value['x']['name']}" if is_given else f"a result in {place}"
        held = f"a value of {peak:.0e}" if np.isfinite(peak) else "NaN or infinity"
        raise MatloomError(
            f"On the calibration data, {what} holds {held}, which fixed point cannot. "
            "Remove such samples, and check the weights."
        )


def is_average(value: Value) -> bool:
    """Tell a product whose result can be as large as its operand `b`, if one weight has it all."""
    if value.op != "matmul":
        return False
    weights = views.beneath(value["a"])
    return weights.op == "softmax" or views.are_weights(weights)
