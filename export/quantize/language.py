"""What a language model gets before its weights are rounded to 4 bits.

Its errors are judged by what they do to its predictions, and its head gets a better basis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from matloom.spec.model import packed

from ..real.arithmetic import stored_weight
from ..real.evaluate import Dimensions, Inputs
from ..real.simplify import Rewriter
from ..real.values import Value, order
from .basis import Rebased, rebase_head
from .interface import logits_of
from .sensitivity import Sensitivities


@dataclass(frozen=True)
class Language:
    """What is known of a language model besides its graph."""

    sensitivities: Sensitivities
    head: Rebased | None

    def is_whitened(self, layer: Value) -> bool:
        return self.head is not None and layer["weight"] is self.head.after["weight"]

    def bits(self, value: Value, asked: int) -> int:
        """Return the width of a value's weights, given the one that the user asked for."""
        inverses = self.head.inverses if self.head else ()
        return 8 if any(stored_weight(value) is inverse for inverse in inverses) else asked


def prepare_language_model(
    real: Rewriter, batches: Sequence[Inputs], dimensions: Dimensions, bits: Callable[[Value], int]
) -> Language | None:
    """Return None unless the model has 4-bit weights and one output of logits. May rewrite it."""

    def is_packed(value: Value) -> bool:
        return stored_weight(value) is not None and bits(value) == packed.CODE_BITS

    values = order(real.outputs)
    if not any(map(is_packed, values)) or len(found := logits_of(values)) != 1:
        return None
    (logits,) = found
    sensitivities = Sensitivities(logits, batches, dimensions)
    # The calibration's own check will say where a NaN comes from.
    if not sensitivities.tokens or np.isnan(sensitivities.frequencies).any():
        return None
    if head := rebase_head(real, logits, sensitivities.frequencies, is_packed):
        sensitivities.follow(head.before, head.after)
    return Language(sensitivities, head)
