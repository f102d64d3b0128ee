"""A classifier's outputs as its best classes, by name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from matloom.data.description import Description
from matloom.spec.model import fixed, operators
from matloom.spec.model.expansion import expanded
from matloom.spec.model.graph import Graph, named_outputs
from matloom.support.errors import MatloomError

#: What the one output of a classifier of two classes may be: the second's probability or logit.
PROBABILITY, LOGIT = SCORE_KINDS = ("probability", "logit")
#: The output in which a cross-encoder has applied its own activation.
_ACTIVATED = "scores"
#: A table's results may pass 0 or 1 by their rounding.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Classes:
    """How one output's values are read as classes. Without labels, a class goes by its number."""

    labels: Sequence[str]
    #: "softmax" or "sigmoid", if that turns the values into probabilities.
    activation: str | None = None
    #: One of `SCORE_KINDS` for an output of a single value, if that is known.
    kind: str | None = None

    @classmethod
    def of(cls, graph: Graph, description: Description, output: str, kind: str | None) -> Self:
        if kind not in (None, *SCORE_KINDS):
            raise MatloomError(f"A score is a {' or a '.join(SCORE_KINDS)}, not {kind!r}.")
        first, _ = next(named_outputs(graph.outputs))
        activation = description.scores if output == first != _ACTIVATED else None
        return cls(description.labels, activation, kind or _score_kind(graph, output))

    def is_binary(self, shape: Sequence[int]) -> bool:
        """Tell one value that stands for two classes. With one label, it is that label's score."""
        return math.prod(shape) == 1 and len(self.labels) in (0, 2)

    def fit(self, shape: Sequence[int]) -> bool:
        """Tell whether a sample of this shape gives a score for each class."""
        if self.is_binary(shape):
            return self.kind is not None
        is_row = math.prod(shape) == max(shape, default=1)
        return is_row and (not self.labels or math.prod(shape) == len(self.labels))

    def check(self, shape: tuple[int, ...]) -> None:
        if self.fit(shape):
            return
        if self.is_binary(shape):
            raise MatloomError(
                "The model gives one value for each sample, and its last operator does not show "
                "what that is. Pass --score probability or --score logit."
            )
        classes = f"each of {len(self.labels):,} labels" if self.labels else "each class"
        raise MatloomError(
            f"--top needs one score for {classes}, and a sample's output has the shape "
            f"{shape}. Choose another output with --select, or write it with -o."
        )

    def best(self, sample: NDArray[Any], count: int) -> list[dict[str, Any]]:
        self.check(sample.shape)
        values = np.asarray(sample, np.float64).reshape(-1)
        if self.is_binary(sample.shape):
            positive = _sigmoid(values) if self.kind == LOGIT else np.clip(values, 0, 1)
            values = scores = np.concatenate([1 - positive, positive])
        elif self.activation:
            scores = _softmax(values) if self.activation == "softmax" else _sigmoid(values)
        else:
            scores = values
        places = np.argsort(-values, kind="stable")[:count]
        return [{"label": self._label(n), "score": float(scores[n])} for n in places]

    def _label(self, place: int) -> str:
        return self.labels[place] if self.labels else str(place)


def _softmax(logits: NDArray[Any]) -> NDArray[Any]:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


def _sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _score_kind(graph: Graph, output: str) -> str | None:
    """A layer gives a logit. A softmax, or a curve from 0 to 1, gives a probability."""
    nodes = {node.name: node for node in expanded(graph).nodes}
    result = dict(named_outputs(graph.outputs)).get(output)  # A selection's result is not there.
    last = nodes.get(result.name) if result else None
    if last is None or last.op != "dequantize":
        return None
    source = nodes[last.args["x"].name]
    while source.op in ("reshape", "permute", "slice"):
        source = nodes[source.args["x"].name]
    if source.op == "linear":
        # A product that is not counted stands for something else, such as a mean of probabilities.
        return LOGIT if source.counted else None
    if source.op == "softmax":
        codes = np.array([0, fixed.CODE_MAX], np.int16)
    elif source.op == "table":
        codes = fixed.lookup(np.arange(fixed.CODE_MIN, fixed.CODE_MAX + 1), source.args["table"])
    else:
        return None
    scale, offset = last.args["scale"], last.args.get("offset")
    if scale.size > 1:
        return None
    values = operators.dequantize(codes, scale, offset)
    return PROBABILITY if values.min() >= -_ROUNDING and values.max() <= 1 + _ROUNDING else None
