"""How much an error in each layer's result changes a language model's predictions.

A token is drawn from each prediction, and the gradient of its log-probability is taken back through
the real graph. The mean square of `gradient @ error` is then twice the Kullback-Leibler divergence
that a small error causes: the gradients' covariance is the Fisher information.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..real import gradients, views
from ..real.arithmetic import stored_weight
from ..real.evaluate import Dimensions, Inputs, number, one_by_one, sizes_of
from ..real.values import Array, Value, identity, order, transform
from .calibrate import typical_sizes
from .compensation import Compensation

#: Batches are taken until they have this many predictions.
_ENOUGH_TOKENS = 2048
#: All values of a batch are held at once, so one with more than this many is left out: 2 GiB.
_MOST_VALUES = 1 << 29
#: The narrowest layers keep all their gradients, up to this many in all: 512 MiB. Their rows can
#: then make up for each other. That gains SmolLM2's queries and keys 4 dB, and its widest
#: layers only 0.1.
_MOST_GRADIENTS = 1 << 27
#: One gradient in this many is set aside, to judge the errors that the others have shaped.
_TRIED_STRIDE = 8
#: Every result is taken to matter at least this share as much as the mean one.
_NOISE = 0.01
#: A table's slope is taken over this share of its operand's peak, as one of its segments would be.
_SLOPE_STEP = 2.0**-9


class Sensitivity(NamedTuple):
    """Of the results of one matrix of weights, before any gain."""

    #: Some gradients, scaled so that their squares add up to those of an average token.
    tried: Array
    #: How the errors of some results can be made good by others.
    compensation: Compensation | None

    def divergence(self, errors: Array) -> float:
        """Return the nats that a token loses. The squares of `errors`' columns add up to a mean."""
        return float(np.square(self.tried @ errors).sum(dtype=np.float64) / 2)


class Sensitivities:
    """Those of every layer and embedding that a model's `logits` depend on."""

    def __init__(self, logits: Value, batches: Sequence[Inputs], dimensions: Dimensions) -> None:
        self._values, self._dimensions = order(logits), dimensions
        self._random = np.random.default_rng(0)
        #: The number of predictions that were made. It is 0 if every batch was too large.
        self.tokens = 0
        #: The sum of each token's probabilities.
        self.frequencies = np.zeros(logits.shape[-1])

        kept = _narrowest(self._values)
        rows: dict[Any, list[Array]] = defaultdict(list)
        energies: dict[Any, float] = defaultdict(float)
        for place in self._random.permutation(len(batches)):
            if self.tokens >= _ENOUGH_TOKENS or not self._fits(batches[place]):
                continue
            for value, gradient in self._gradients(batches[place]):
                key = _key(value)
                energies[key] += float(np.vdot(gradient, gradient))
                rows[key].append(gradient if key in kept else gradient[::_TRIED_STRIDE].copy())
        self._found = {
            key: _sensitivity(np.concatenate(rows.pop(key)), energy / self.tokens, key in kept)
            for key, energy in energies.items()
            if 0 < energy < np.inf
        }

    def of(self, value: Value) -> Sensitivity | None:
        return self._found.get(_key(value))

    def follow(self, layer: Value, successor: Value) -> None:
        """Hand a layer's sensitivity on to one that computes the same results by other weights."""
        if found := self.of(layer):
            self._found[_key(successor)] = found

    def _fits(self, batch: Inputs) -> bool:
        sizes = sizes_of(batch, self._dimensions)
        shapes = [x.shape for x in self._values if not x.on_host and x.op not in views.VIEWS]
        total = sum(map(views.elements, shapes))
        return bool((total if isinstance(total, int) else number(total, sizes)) <= _MOST_VALUES)

    def _gradients(self, batch: Inputs) -> Iterator[tuple[Value, Array]]:
        """Yield each layer and embedding, the last first, with a gradient for each of its rows."""
        values, sizes = self._values, sizes_of(batch, self._dimensions)
        arrays = dict(zip(values, one_by_one(values, batch, self._dimensions), strict=True))
        size = cache(lambda expression: number(expression, sizes))

        def resolved(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return arrays[leaf]
            return size(leaf) if hasattr(leaf, "free_symbols") else leaf

        known = {values[-1]["x"]: self._of_logits(arrays[values[-1]])}
        for value in reversed(values):
            result, gradient = arrays.pop(value), known.pop(value, None)
            if gradient is None or value.on_host:
                continue
            if stored_weight(value) is not None:
                before_gain = gradient * value["gain"].astype(np.float32)
                yield value, before_gain.reshape(-1, value.shape[-1])
            args = transform(value.args, resolved)
            with np.errstate(all="ignore"):
                for operand, found in _of_operands(value, args, result, gradient):
                    known[operand] = known[operand] + found if operand in known else found

    def _of_logits(self, logits: Array) -> Array:
        """Count the predictions, draw a token from each, and return the gradient of its loss."""
        rows = torch.tensor(logits.reshape(-1, logits.shape[-1]), dtype=torch.float32)
        probabilities = rows.softmax(dim=1).numpy()
        self.tokens += len(probabilities)
        self.frequencies += probabilities.sum(axis=0)
        for row in probabilities:
            totals = row.cumsum()
            row[np.searchsorted(totals[:-1], totals[-1] * np.float32(self._random.random()))] -= 1
        return np.asarray(probabilities.reshape(logits.shape))


def _key(value: Value) -> Any:
    return value.op, value.shape[-1], identity(stored_weight(value))


def _narrowest(values: Sequence[Value]) -> set[Any]:
    """Return the keys of the layers whose gradients there is room for."""
    layers = sorted((x for x in values if x.op == "linear"), key=lambda x: x.shape[-1])
    totals = np.cumsum([layer.shape[-1] for layer in layers]) * _ENOUGH_TOKENS
    return {_key(x) for x, total in zip(layers, totals, strict=True) if total <= _MOST_GRADIENTS}


def _of_operands(
    value: Value, args: gradients.Arguments, result: Array, gradient: Array
) -> gradients.Gradients:
    if value.op == "table":
        step = np.abs(args["x"]).max() * np.float32(_SLOPE_STEP)
        yield value["x"], gradients.of_table(value, args["x"], gradient, step)
    else:
        yield from gradients.of_operands(value, args, result, gradient)


def _sensitivity(rows: Array, energy: float, has_all_rows: bool) -> Sensitivity:
    """`energy` is the squared length of an average token's gradient."""
    # A few tokens have most of the energy. Their directions say no more than any other's.
    weighing = np.sqrt(typical_sizes(np.square(rows).sum(axis=1, dtype=np.float64)))
    rows *= weighing.astype(np.float32)[:, None]
    compensation = None
    if has_all_rows:
        is_tried = np.arange(len(rows)) % _TRIED_STRIDE == 0
        rows, others = rows[is_tried], rows[~is_tried]
        compensation = Compensation(others, _NOISE) if len(others) else None
    length = float(np.linalg.norm(rows)) or 1.0
    return Sensitivity(rows * np.float32(np.sqrt(energy) / length), compensation)
