"""Rounding the weights of every layer, in one sweep through the model.

The calibration batches go through the real graph side by side, an operator at a time. So only one
layer's inputs and their covariance are held at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np
from tqdm import tqdm

from matloom.spec.model import fixed, packed
from matloom.spec.model.packed import PackedWeights, Weights

from ..real.arithmetic import stored_weight
from ..real.evaluate import Dimensions, Inputs, one_by_one
from ..real.values import Array, Value, identity, order
from . import sum_width, weights
from .calibrate import Statistics, typical_sizes
from .compensation import Compensation, RowGroup
from .folding import fold
from .grids import grid_for
from .language import Language
from .scales import Scales

#: Batches are left out if the inputs of one layer would have more values than this, 128 MiB.
_MOST_VALUES = 1 << 25
#: Rows past this many tell little more of a covariance.
_MOST_ROWS = 1 << 14
#: The rows on which a 4-bit layer's error is measured.
_TRIED_ROWS = 256
#: This share of a 4-bit model's weights may keep 8 bits. It costs 0.3 bits a weight.
_WIDER_SHARE = 1 / 12
#: Every input of a layer is taken to have this share of the mean energy as noise. Otherwise a quiet
#: one would take on huge errors to make good those of a loud one. It is worth up to 1.7 dB.
_NOISE = 0.01
#: An embedding is read row by row, where errors cannot cancel. So a head that shares its weights
#: is rounded as if its inputs had this much noise. At 4 bits that is worth 1 dB on distilgpt2.
#: A head in a whitened basis has no loud input, and needs none of it.
_TIED_NOISE = 0.3


class Rounded(NamedTuple):
    """Weights as the core holds them."""

    codes: Weights
    #: The value of one code, for each row.
    steps: Array
    #: Of weights that are looked up or shared: each step is a whole number of these.
    step_unit: float
    #: With 4 bits: a language model's divergence, or else the error's energy over the result's.
    error: float


class Rounding:
    """The rounded weights of each layer and embedding. Those that share weights get the same."""

    def __init__(
        self,
        values: Sequence[Value],
        statistics: Statistics,
        scales: Scales,
        bits: Callable[[Value], int],
        sum_bits: int | None = None,
        language: Language | None = None,
    ) -> None:
        """`bits` gives the width that the user asked of each weight, and `sum_bits` of the sums."""
        self._statistics, self._scales, self._asked_bits = statistics, scales, bits
        self._language = language
        self.sum_bits = int(
            sum_bits or sum_width.default_sum_bits(values, statistics, scales, bits)
        )
        self._users: dict[Any, list[Value]] = defaultdict(list)
        for value in values:
            if stored_weight(value) is not None:
                self._users[self._key(value)].append(value)
        self._rounded: dict[Any, Rounded] = {}
        #: The 4-bit layers that keep 8 bits.
        self._widened: dict[Any, Rounded] = {}

    def __getitem__(self, value: Value) -> Rounded:
        key = self._key(value)
        return self._widened.get(key) or self._rounded[key]

    def take_over(self, earlier: "Rounding") -> None:
        """Keep the weights of an earlier sweep wherever their widths and scales are the same."""
        if earlier.sum_bits != self.sum_bits:
            return
        for key, users in self._users.items():
            around = [x for user in users if user.op == "linear" for x in (user, user["x"])]
            has_same_scales = all(
                np.array_equal(self._scales[x], earlier._scales[x]) for x in around
            )
            has_same_bits = self._bits(users[0]) == earlier._bits(users[0])
            if has_same_scales and has_same_bits and earlier._users.get(key) == users:
                self._rounded[key] = earlier._rounded[key]

    def sweep(self, batches: Sequence[Inputs], dimensions: Dimensions, progress: TextIO) -> None:
        """Round all weights. A bar shows on `progress`, if that is a terminal."""
        readers: dict[Value, list[Value]] = defaultdict(list)
        for key, users in self._users.items():
            if key not in self._rounded and (layer := self._compensable(users)):
                readers[layer["x"]].append(layer)
        total = len(self._users) - len(self._rounded)
        with tqdm(
            desc="rounding", total=total, delay=1, disable=None, leave=False, file=progress
        ) as shown:
            for x, rows in self._inputs(list(readers), batches, dimensions):
                self._round_readers(readers[x], rows)
                shown.update(len(readers[x]))
            for key, (first, *_) in self._users.items():
                if key not in self._rounded:
                    self._rounded[key] = self._round(first, self._bits(first))
                    shown.update()
        self._widen_the_worst()

    def _bits(self, value: Value) -> int:
        return sum_width.widened_bits(value, self._asked_bits(value), self.sum_bits)

    def _key(self, value: Value) -> Any:
        if value.op == "linear" and not self._scales.is_shared(value):
            return value
        # A layer drops the rows that it multiplies by zero, so it cannot share with all others.
        dropped = np.flatnonzero(value["gain"] == 0) if value.op == "linear" else ()
        return identity(stored_weight(value)), self._bits(value), tuple(dropped)

    def _matrix(self, value: Value) -> Array:
        is_layer = value.op == "linear"
        return fold(value, self._scales).weight if is_layer else np.asarray(value["table"])

    def _compensable(self, users: Sequence[Value]) -> Value | None:
        """Return the one layer by whose inputs these weights can be rounded."""
        layers = [user for user in users if user.op == "linear"]
        if len(layers) != 1 or self._bits(layers[0]) == 16 or layers[0]["groups"] > 1:
            return None
        return layers[0] if self._statistics.moments[layers[0]["x"]].rows else None

    def _inputs(
        self, wanted: Sequence[Value], batches: Sequence[Inputs], dimensions: Dimensions
    ) -> Iterator[tuple[Value, Array]]:
        """Yield each value, in the order of computation, with its rows from all batches."""
        moments = self._statistics.moments
        largest = max((moments[x].values for x in wanted), default=1)
        chosen = batches[:: -(-largest // _MOST_VALUES)]
        values, is_wanted = order(wanted), set(wanted)
        runs = [one_by_one(values, batch, dimensions) for batch in chosen]
        random = np.random.default_rng(0)
        for value, *arrays in zip(values, *runs, strict=True):
            if value in is_wanted:
                rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in arrays])
                if len(rows) > _MOST_ROWS:
                    rows = rows[np.sort(random.choice(len(rows), _MOST_ROWS, replace=False))]
                yield value, rows

    def _round_readers(self, layers: Sequence[Value], rows: Array) -> None:
        x = layers[0]["x"]
        weighing = np.sqrt(typical_sizes(np.square(rows).sum(axis=1, dtype=np.float64)))
        known: dict[tuple[bool, bool], tuple[Compensation, Array]] = {}
        for layer in layers:
            key = self._key(layer)
            is_whitened = self._language is not None and self._language.is_whitened(layer)
            is_tied = len(self._users[key]) > 1 and not is_whitened
            has_bias = bool(layer["bias"].any())
            kind = has_bias, is_tied
            if kind not in known:
                mean = self._statistics.moments[x].mean * has_bias
                codes = (rows - mean.astype(np.float32)) / self._scales[x].astype(np.float32)
                codes *= weighing.astype(np.float32)[:, None]
                tried = codes[:: -(-len(codes) // _TRIED_ROWS)]
                compensation = Compensation(codes, _TIED_NOISE if is_tied else _NOISE)
                known[kind] = compensation, tried
            self._rounded[key] = self._round(layer, self._bits(layer), *known[kind])

    def _round(
        self,
        value: Value,
        bits: int,
        compensation: Compensation | None = None,
        tried: Array | None = None,
    ) -> Rounded:
        weight = self._matrix(value)
        steps = self._steps(value, weight, bits)
        while True:
            step_unit = 0.0
            if self._key(value) is not value:
                coded, step_unit = weights.coded_steps(weight, steps)
                steps = coded * step_unit
            wanted = weights.in_steps(weight, steps, bits)
            if stages := self._stages(value, bits):
                rounded, codes = _round_in_stages(wanted, steps, stages, compensation)
            else:
                rounded, codes = _round_rows(wanted, bits, compensation)
            # Rounding may make a row's sums larger than its step allowed for.
            excess = self._finest_steps(value, rounded, bits, steps) * (1 - weights.SUM_MARGIN / 2)
            if np.all(excess <= 1):
                break
            steps = np.where(excess > 1, steps * excess * (1 + weights.SUM_MARGIN), steps)
        if bits != packed.CODE_BITS:
            error = 0.0
        elif self._language:
            error = self._divergence(self._language, value, rounded - wanted, steps, tried)
        else:
            error = _error(wanted, rounded, steps, tried)
        return Rounded(codes, steps, step_unit, error)

    def _stages(self, value: Value, bits: int) -> list[RowGroup]:
        """Return the stages of a 4-bit layer whose rows can make up for each other."""
        is_own = self._key(value) is value
        if not (self._language and is_own and bits == packed.CODE_BITS):
            return []
        sensitivity = self._language.sensitivities.of(value)
        by_gradients = sensitivity.compensation if sensitivity else None
        return list(by_gradients.stages()) if by_gradients else []

    def _divergence(
        self, language: Language, value: Value, errors: Array, steps: Array, inputs: Array | None
    ) -> float:
        """Return what a token loses by some weights' errors, which are in units of `steps`."""
        if (sensitivity := language.sensitivities.of(value)) is None:
            return 0.0
        if value.op == "embedding":
            picked = slice(None, None, -(-len(errors) // _TRIED_ROWS))
            rows = errors[picked] * steps[picked, None]
            return sensitivity.divergence(rows.T / np.sqrt(len(rows)))
        input_scales = self._scales[value["x"]]
        if inputs is None:
            codes = self._statistics.moments[value["x"]].energy / input_scales**2
            results = errors * np.float32(np.sqrt(codes.mean()))
        else:
            results = errors @ inputs.T / np.float32(np.sqrt(len(inputs)))
        units = (steps * input_scales.min()).astype(np.float32)  # as `fold` has them, less the gain
        return sensitivity.divergence(results * units[:, None])

    def _steps(self, value: Value, weight: Array, bits: int) -> Array:
        """Return the quantization step of each row."""
        if self._key(value) is not value:
            steps, exact = weights.row_steps(weight, bits)
        else:
            _, _, bias, resolution = fold(value, self._scales)
            # A row of whole numbers keeps a step that is fine enough for its bias.
            coarsest = np.where(bias == 0, np.inf, resolution / 16)
            steps, exact = weights.row_steps(weight, bits, coarsest)
            # A bias that dwarfs its weights coarsens them, so that it fits its own bits.
            code_bits = packed.PRODUCT_BITS if bits == packed.CODE_BITS else bits
            steps = np.maximum(steps, weights.power_above(np.abs(bias) / 2.0 ** (22 + code_bits)))
        finest = self._finest_steps(value, weight, bits)
        return np.maximum(steps, np.where(exact, weights.power_above(finest), finest))

    def _finest_steps(self, value: Value, weight: Array, bits: int, unit: Any = 1.0) -> Array:
        """Return the steps that keep the sums within their bits, for weights in some unit."""
        layers = [user for user in self._users[self._key(value)] if user.op == "linear"]
        if not layers or (self.sum_bits == fixed.SUM_BITS and bits < 16):
            return np.zeros(len(weight))  # A layer would need 33 million terms to pass 48 bits.
        bias = np.max([np.abs(fold(layer, self._scales).bias) for layer in layers], axis=0)
        return weights.steps_within(self.sum_bits, weight, bias / unit)

    def _widen_the_worst(self) -> None:
        """Give 8 bits to the 4-bit layers that lose most for their size."""
        narrow = {
            key: each
            for key, each in self._rounded.items()
            if isinstance(each.codes, PackedWeights)
        }
        room = _WIDER_SHARE * sum(each.codes.size for each in narrow.values())
        for key in sorted(narrow, key=lambda key: -narrow[key].error / narrow[key].codes.size):
            if narrow[key].error and narrow[key].codes.size <= room:
                room -= narrow[key].codes.size
                self._widened[key] = self._round(self._users[key][0], 8)


def _round_rows(wanted: Array, bits: int, by_inputs: Compensation | None) -> tuple[Array, Weights]:
    """Return weights on their grid: as numbers, and as a bundle holds them."""
    grid = grid_for(wanted, bits, by_inputs.energy if by_inputs else None)
    rounded = by_inputs.round(wanted, grid) if by_inputs else grid.nearest(wanted)
    return rounded, grid.stored(rounded)


def _round_in_stages(
    wanted: Array, steps: Array, stages: Sequence[RowGroup], by_inputs: Compensation | None
) -> tuple[Array, Weights]:
    """Round to 4 bits as `_round_rows` does, with each stage making good those before it."""
    rounded, parts = np.empty_like(wanted), []
    for stage in stages:
        targets = stage.targets(wanted, rounded, steps)
        rounded[stage.rows], codes = _round_rows(targets, packed.CODE_BITS, by_inputs)
        parts.append(packed.stored_arrays(codes))
    places = np.argsort(np.concatenate([stage.rows for stage in stages]))
    pairs, factors = (np.concatenate(arrays)[places] for arrays in zip(*parts, strict=True))
    return rounded, PackedWeights(pairs, factors, wanted.shape[1])


def _error(wanted: Array, rounded: Array, steps: Array, inputs: Array | None) -> float:
    """Return the error's share of the result, on some inputs or else in the weights themselves."""

    def energy(matrix: Array) -> float:
        results = matrix if inputs is None else matrix @ inputs.T
        return float(np.square(results).sum(axis=1, dtype=np.float64) @ np.square(steps))

    return energy(rounded - wanted) / max(energy(wanted), 1e-300)
