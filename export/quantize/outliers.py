"""Finding the one row of a layer whose rounding errors outweigh those of the others.

Large encoders keep a huge weight in one row of many layers. That row's step is then some 30 times
the usual, and most of the model's error comes from it. A second product, of one column, computes
what that row's rounding lost, and an `add` puts it back.
"""

import numpy as np

from ..real.values import Array

#: The two further passes take about 16 / outputs + 64 / inputs of the layer's own time. From this
#: many weights on, that is some 5%; in a smaller layer, wide weights cost less.
_FEWEST_WEIGHTS = 1 << 21
#: A row is corrected if it has this share of the layer's error, far past what chance gives one.
_LEAST_SHARE = 0.1


def outlier_row(codes: Array, steps: Array) -> int | None:
    """`steps` has the real worth of one code of each row."""
    if codes.dtype != np.int8 or codes.size < _FEWEST_WEIGHTS:
        return None
    energies = np.square(steps) * codes.any(axis=1)
    row = int(energies.argmax())
    return row if energies[row] > _LEAST_SHARE * energies.sum() else None
