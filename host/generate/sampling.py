"""Choosing a text's tokens, one after another."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .settings import Settings

#: Tokens, best first, and their logits.
Choices = tuple[NDArray[np.intp], NDArray[np.float32]]

#: Why a text stopped: a token ended it, or it has as many tokens as were allowed.
ENDED, LENGTH = "end", "length"


class Continuation:
    """A text that grows by up to `most` tokens."""

    def __init__(self, ids: Sequence[int], most: int, settings: Settings, seed: int | None) -> None:
        self.ids = list(ids)
        #: How many of the ids were generated. One that ends the text is the last.
        self.new = 0
        self.stop_reason: str | None = None if most else LENGTH
        self._most, self._settings = most, settings
        self._generator = np.random.default_rng(seed)

    def extend(self, choices: Choices) -> int:
        """Choose the next token among the model's best, and return it."""
        settings, (tokens, logits) = self._settings, choices
        is_last = self.new == self._most - 1
        scores = settings.adjust(tokens, logits, self.ids, self.new, is_last)
        # Best first. Of equal scores, the earliest in the vocabulary wins.
        order = np.lexsort((tokens, -scores))[: settings.top_k]
        choice = 0
        if settings.do_sample:
            probabilities = _probabilities(scores[order], settings)
            choice = int(self._generator.choice(len(order), p=probabilities))
        token = int(tokens[order[choice]])
        self.ids.append(token)
        self.new += 1
        if token in settings.eos_token_id:
            self.stop_reason = ENDED
        elif is_last:
            self.stop_reason = LENGTH
        return token


def _probabilities(scores: NDArray[np.float32], settings: Settings) -> NDArray[np.float64]:
    """Return the chance of each token, given their scores, best first."""
    with np.errstate(over="ignore"):
        odds = np.exp((scores.astype(np.float64) - scores[0]) / settings.temperature)
    kept = odds >= settings.min_p
    if settings.top_p < 1:
        share_of_better = (np.cumsum(odds) - odds) / odds.sum()
        kept &= share_of_better < settings.top_p
    kept[0] = True
    odds = np.where(kept, odds, 0)
    return np.asarray(odds / odds.sum())
