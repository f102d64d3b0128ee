"""Taking the mean out of an attention's keys, where it makes the scores enormous.

What all keys have in common adds the same to each score of a query, and a softmax ignores that. So
nothing in training holds it down, but the scores' 16 bits must hold it. In wav2vec2's last block,
scores of 18,000 nats differ by only 140.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import views
from .arithmetic import ONE, affine, channels
from .evaluate import Dimensions, Inputs, evaluate
from .simplify import Rewriter
from .values import Array, Uses, Value, order, rewrite, users

#: Scores under this many nats leave each probability 53 dB above its error, and stay as they are.
_LOUD_SCORES = 64
#: Centring must shrink the scores this much, which is a bit, to be worth a change to the layer.
_LEAST_SHRINKING = 2
#: Float32 computes a score to about this share of the loudest. A larger change is no rounding.
_FLOAT_NOISE = 1e-5


class _Attention(NamedTuple):
    #: The linear layer that makes the keys. Nothing but the softmax depends on it.
    layer: Value
    scores: Value
    #: The values that centring changes, from the scores up to the softmax's operand.
    shifted: Sequence[Value]
    softmax: Value

    def loudness(self, scores: Array) -> float:
        return float(np.abs(scores).max(initial=0) * np.abs(self.softmax["gain"]).max())


def centre_keys(real: Rewriter, steps: Sequence[Inputs], dimensions: Dimensions) -> None:
    """Change the bias of each layer of keys whose scores are loud for no purpose."""
    values = order(real.outputs)
    uses = users(values)
    found = [each for value in values if (each := _attention_of(value, uses))]
    scores = evaluate([each.scores for each in found], steps[0], dimensions)
    loud = [each for each, x in zip(found, scores, strict=True) if each.loudness(x) > _LOUD_SCORES]
    if not loud:
        return
    middles = _middles([each.layer for each in loud], steps, dimensions)
    # From the last one back, so that no change renames a layer that is still to come.
    for attention, middle in reversed(list(zip(loud, middles, strict=True))):
        layer = attention.layer
        centred = layer.replace(bias=channels(layer["bias"] - middle))
        if _only_quietens(attention, centred, steps[0], dimensions):
            _replace(real, attention, centred, middle)


def _attention_of(softmax: Value, uses: Uses) -> _Attention | None:
    if softmax.op != "softmax":
        return None
    shifted = _through_views(softmax["x"])
    if shifted[-1].op == "add":  # a bias or a mask
        shifted += _through_views(shifted[-1]["a"])
    scores = shifted[-1]
    if scores.op != "matmul" or not all(map(_treats_keys_alike, [softmax, *shifted])):
        return None
    *_, layer = keys = _through_views(scores["b"])
    if layer.op != "linear" or layer["exact"] or any(len(uses[x]) > 1 for x in (*shifted, *keys)):
        return None
    return _Attention(layer, scores, shifted, softmax)


def _treats_keys_alike(value: Value) -> bool:
    """Tell a step that leaves the keys along the last axis, and gives them all one gain."""
    if views.is_view(value):
        return views.keeps_channels(value)
    return bool(value["gain_a" if value.op == "add" else "gain"].size == 1)


def _through_views(x: Value) -> list[Value]:
    is_view = views.is_view(x, "reshape", "permute", "expand")
    return [x, *_through_views(x["x"])] if is_view else [x]


def _middles(
    layers: Sequence[Value], steps: Sequence[Inputs], dimensions: Dimensions
) -> list[Array]:
    """Return the middle of each layer's channels. A few rows of padding do not move a median."""
    medians = [
        [np.median(x.reshape(-1, x.shape[-1]), axis=0) for x in evaluate(layers, step, dimensions)]
        for step in steps
    ]
    return [np.array(each, np.float64).mean(axis=0) for each in zip(*medians, strict=True)]


def _only_quietens(
    attention: _Attention, centred: Value, step: Inputs, dimensions: Dimensions
) -> bool:
    """Tell whether the scores shrink, by one amount for all keys. Views could mix channels."""
    scores = attention.scores
    became = rewrite(scores, lambda value, _: centred if value == attention.layer else None)
    before, after = evaluate([scores, became[scores]], step, dimensions)
    shrinks = _LEAST_SHRINKING * attention.loudness(after) <= attention.loudness(before)
    is_even = np.ptp(after - before, axis=-1).max() <= _FLOAT_NOISE * np.abs(before).max()
    return bool(shrinks and is_even and before.shape[-1] > 1)


def _replace(real: Rewriter, attention: _Attention, centred: Value, middle: Array) -> None:
    """`compare` then finds the layer's own output with an offset, and leaves out the scores."""
    real.followed = {
        key: value
        for key, value in real.followed.items()
        if _source_of(value) not in attention.shifted
    }
    real.apply(lambda value, _: centred if value == attention.layer else None)
    real.follow({centred: affine(centred, ONE, middle)})


def _source_of(value: Value) -> Value:
    """Return what a followed value is a view or a scaling of."""
    return _source_of(value["x"]) if views.is_view(value) or value.op == "affine" else value
