"""A norm over time, of any length, and evening out the channels that it reads.

That norm divides each channel by its own spread, so nothing in training keeps their sizes alike,
and the rounding of the quietest counts as much as that of the loudest. On the core each channel is
a row, and all rows have one scale. So the layer before the norm gives them all one peak, which
changes no result. wav2vec2's first convolution has peaks from 0.3 to 14.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import host, views
from .arithmetic import add, affine, channels, matmul, mul, normalize
from .evaluate import Dimensions, Inputs, evaluate
from .simplify import Rewriter
from .values import Array, Uses, Value, order, users

#: A norm's row must fit the scratchpad, and the largest holds the square of this many codes.
_ROOT_OF_THE_LONGEST = 1024.0
#: A dead channel's gain stops where its guard, in the longest row, is this many times the peak.
_ROOM = 4
#: A channel may wake, so it is taken to peak at no less than this share of what its weights and
#: the median channel's peak suggest. None of wav2vec2's is under 0.63.
_LEAST_SHARE = 0.5


def standardized_in_time(x: Value, epsilon: float) -> Value:
    """Standardize each channel of a [sample, step, channel] tensor by the core's own norm.

    That divides by the root of a row's total, where the mean is wanted, and has a fixed epsilon.
    So the host sends the root of the length. It multiplies the result, and it makes the *guard*:
    one more element for each row, whose square is the total of the epsilons.
    """
    samples, length, width = x.shape
    count = host.cast(length, "float")
    root = host.apply("sqrt", "float", count)
    share = views.send(host.apply("divide", "float", root, _ROOT_OF_THE_LONGEST), "share")
    shares = views.expand(share, (samples, width, 1))
    guard = affine(shares, _ROOT_OF_THE_LONGEST * math.sqrt(epsilon))
    weights = views.expand(host.apply("divide", "float", 1.0, count), (1, length))
    mean = matmul(views.send(weights, "centring"), x, False)
    centred = add(x, mean, 1.0, -1.0)
    rows = views.concat([views.move_axis(centred, 1, 2), guard], 2)
    rows = views.narrow(normalize(rows, 0.0, 1.0), 2, 0, length)
    return mul(views.move_axis(rows, 2, 1), share, _ROOT_OF_THE_LONGEST)


class _TimeNorm(NamedTuple):
    """The parts of what `standardized_in_time` returns."""

    #: The linear layer that makes the channels. Nothing but the norm depends on it.
    layer: Value
    #: A row for each channel, with its guard.
    rows: Value

    @property
    def guard(self) -> Value:
        guard: Value = self.rows["parts"][1]
        return guard


def even_out_time_norms(real: Rewriter, steps: Sequence[Inputs], dimensions: Dimensions) -> None:
    values = order(real.outputs)
    uses = users(values)
    norms = [norm for value in values if (norm := _time_norm_of(value, uses))]
    # From the last one back, so that no change renames a value that is still to come.
    for norm in reversed(norms):
        peaks = _expected_peaks(norm, steps, dimensions)
        if np.isfinite(peaks).all() and peaks.all():
            _apply_gains(real, norm, peaks.max() / peaks)


def _time_norm_of(value: Value, uses: Uses) -> _TimeNorm | None:
    if value.op != "normalize" or value["epsilon"] or (rows := value["x"]).op != "concat":
        return None
    if [part.op for part in rows["parts"]] != ["permute", "affine"] or rows["axis"] != 2:
        return None
    turned, guard = rows["parts"]
    if tuple(turned["axes"]) != (0, 2, 1) or guard["gain"].size > 1 or guard["bias"].any():
        return None
    if (centred := turned["x"]).op != "add" or (mean := centred["b"]).op != "matmul":
        return None
    layer = centred["a"]
    if layer.op != "linear" or layer["exact"] or mean["b"] != layer:
        return None
    is_private = set(uses[layer]) == {mean, centred}
    is_private &= all(len(uses[x]) == 1 for x in (mean, centred, turned, rows))
    return _TimeNorm(layer, rows) if is_private else None


def _expected_peaks(norm: _TimeNorm, steps: Sequence[Inputs], dimensions: Dimensions) -> Array:
    layer = norm.layer.replace(bias=channels(0))
    seen = [np.abs(evaluate(layer, step, dimensions)).max(axis=(0, 1)) for step in steps]
    peaks = np.max(seen, axis=0)
    lengths = np.linalg.norm(layer["weight"], axis=1) * np.abs(layer["gain"])
    usual = np.median(peaks[lengths > 0] / lengths[lengths > 0]) if lengths.any() else 0.0
    least = np.maximum(_LEAST_SHARE * usual * lengths, norm.guard["gain"] / _ROOM)
    return np.asarray(np.maximum(peaks, least))


def _apply_gains(real: Rewriter, norm: _TimeNorm, gains: Array) -> None:
    """Multiply each channel and its guard, and drop the bias, which the norm would subtract."""
    layer = norm.layer
    evened = layer.replace(gain=channels(layer["gain"] * gains), bias=channels(0))
    shares = views.move_axis(norm.guard["x"], 1, 2)
    guard = views.move_axis(affine(shares, norm.guard["gain"] * gains), 2, 1)
    rows = norm.rows.replace(parts=[norm.rows["parts"][0], guard])
    real.apply(lambda value, _: rows if value == norm.rows else None)
    real.apply(lambda value, _: evened if value == layer else None)
    # `compare` must still find the layer's own output.
    real.follow({evened: affine(evened, 1 / gains, layer["bias"])})
