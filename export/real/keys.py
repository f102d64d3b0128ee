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
#: Float32 holds scores of 18,000 to 0.002 nats. A larger change in a probability is no rounding.
_SAME_PROBABILITY = 0.01


class _Attention(NamedTuple):
    #: The linear layer that makes the keys. Nothing but the softmax depends on it.
    layer: Value
    scores: Value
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
    means = _means([each.layer for each in loud], steps, dimensions)
    for attention, mean in reversed(list(zip(loud, means, strict=True))):
        # From the last one back, so that no change renames a layer that is still to come.
        layer = attention.layer
        centred = layer.replace(bias=channels(layer["bias"] - mean))
        if _only_quietens(attention, centred, steps[0], dimensions):
            _replace(real, layer, centred, mean)


def _attention_of(softmax: Value, uses: Uses) -> _Attention | None:
    if softmax.op != "softmax":
        return None
    path = _through_views(softmax["x"])
    if path[-1].op == "add":  # a bias or a mask
        path += _through_views(path[-1]["a"])
    scores = path[-1]
    if scores.op != "matmul":
        return None
    path += _through_views(scores["b"])
    layer = path[-1]
    if layer.op != "linear" or layer["exact"] or any(len(uses[x]) > 1 for x in path):
        return None
    return _Attention(layer, scores, softmax)


def _through_views(x: Value) -> list[Value]:
    is_view = views.is_view(x, "reshape", "permute", "expand")
    return [x, *_through_views(x["x"])] if is_view else [x]


def _means(layers: Sequence[Value], steps: Sequence[Inputs], dimensions: Dimensions) -> list[Array]:
    """Return the middle of each layer's channels. A few rows of padding do not move a median."""
    medians = [
        [np.median(x.reshape(-1, x.shape[-1]), axis=0) for x in evaluate(layers, step, dimensions)]
        for step in steps
    ]
    return [np.array(each, np.float64).mean(axis=0) for each in zip(*medians, strict=True)]


def _only_quietens(
    attention: _Attention, centred: Value, step: Inputs, dimensions: Dimensions
) -> bool:
    """Tell whether the scores shrink, and the softmax stays. Views could mix channels and keys."""
    before = [attention.scores, attention.softmax]
    became = rewrite(before, lambda value, _: centred if value == attention.layer else None)
    after = [became[value] for value in before]
    scores, probabilities, new_scores, new_probabilities = evaluate(
        [*before, *after], step, dimensions
    )
    shrinks = _LEAST_SHRINKING * attention.loudness(new_scores) <= attention.loudness(scores)
    is_same = np.allclose(probabilities, new_probabilities, rtol=0, atol=_SAME_PROBABILITY)
    return shrinks and is_same and probabilities.shape[-1] > 1


def _replace(real: Rewriter, layer: Value, centred: Value, mean: Array) -> None:
    real.apply(lambda value, _: centred if value == layer else None)
    # `compare` still finds the module's own output, as the new layer's plus the mean.
    real.follow({centred: affine(centred, ONE, mean)})
