"""Rounding a layer's weights so that their errors cancel on inputs like the calibration's.

A layer's inputs are correlated. So the error of one rounded column can be partly made good by the
columns that are still to be rounded. This is the method of GPTQ (Frantar and others, 2022), in
the form that needs one Cholesky factor of the inputs' covariance, and no inverse.

The same holds for rows, if the gradients of the layer's results are known and are correlated: a
query's error does no harm in a direction that no key has.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..real.values import Array
from .grids import Grid

#: Columns make up for each other within parts of at most this many, which bounds the memory.
_MOST_TERMS = 6144
#: Columns are rounded in blocks of this many. One product passes a block's errors on.
_BLOCK = 64
#: Correlations are shrunk by a share, the *damping*, or errors would grow in directions that the
#: calibration lacks. The damping is this power of the share of the correlations that is chance.
#: Over 18 pretrained layers and calibrations of 64 to 8,192 rows, compensation then gains 3.0 dB on
#: inputs of the calibration's kind and 1.3 dB on others. Powers of 0.35 to 0.5 are within 0.1 dB.
_DAMPING_POWER = 0.4
#: A term with less than this share of the mean energy counts as silent.
_SILENT = 1e-9
#: This share of the terms, those with the least energy, count as quiet.
_QUIET_SHARE = 0.25
#: Rows are rounded in this many stages, each of which goes through all columns.
_STAGES = 4


class _Part(NamedTuple):
    #: Terms of the sum, the one with the most energy last.
    terms: Array
    #: [i, j] is the share of term j's error that term i makes good, for j after i.
    feedback: Array


class Compensation:
    """What a layer's inputs allow, worked out once for all layers that read them."""

    def __init__(self, rows: Array, noise: float) -> None:
        """`rows` are the inputs, less any mean that a bias takes back.

        Every term is taken to have independent `noise` too, as a share of the mean energy, or more
        if the samples differ in which terms they excite. The rows of a sample must lie together.
        """
        squares = np.square(rows)
        self._seen = squares.mean(axis=0, dtype=np.float64)
        waking = _waking(*np.array_split(squares, 2))
        # Every second row is of the same samples as the rest, so what wakes there is chance.
        beyond_chance = waking - _waking(squares[0::2], squares[1::2])
        added = max(noise * self._seen.mean(), beyond_chance)
        #: The mean square of each term, as it may be on new samples.
        self.energy = np.maximum(self._seen + added, waking)
        # A term that the calibration never wakes has no say.
        terms = np.flatnonzero(self._seen > _SILENT * self._seen.mean())
        pieces = np.array_split(terms, max(1, -(-len(terms) // _MOST_TERMS)))
        self._parts = list(filter(None, (self._part(rows, piece) for piece in pieces)))

    def _part(self, rows: Array, terms: Array) -> _Part | None:
        if len(terms) < 2:
            return None
        terms = terms[np.argsort(self._seen[terms], kind="stable")]
        sizes = np.sqrt(self._seen[terms]).astype(np.float32)
        units = rows.take(terms, axis=1) / sizes
        correlations = units.T @ units / len(rows)
        damping = max(_chance_share(units, correlations), 0) ** _DAMPING_POWER
        if damping >= 1:
            return None
        correlations *= 1 - damping
        np.fill_diagonal(correlations, self.energy[terms] / self._seen[terms])
        # NumPy would work in double precision, which takes twice the time and the memory.
        lower = torch.linalg.cholesky(torch.from_numpy(correlations)).numpy()
        lower *= sizes[:, None]
        return _Part(terms, np.ascontiguousarray((lower / lower.diagonal()).T))

    def round(self, weights: Array, grid: Grid) -> Array:
        """Return weights on the grid. Those that are zero stay so."""
        rounded = grid.nearest(weights)
        for terms, feedback in self._parts:
            # A row for each term. Each becomes that term's errors, once it has been rounded.
            columns = weights.T[terms].astype(np.float32, order="C")
            results = np.empty_like(columns)
            for stop in range(len(terms), 0, -_BLOCK):
                start = max(stop - _BLOCK, 0)
                owed = feedback[start:stop, stop:] @ columns[stop:]
                for i in reversed(range(start, stop)):
                    nearby = feedback[i, i + 1 : stop] @ columns[i + 1 : stop]
                    wanted = np.where(columns[i] == 0, 0, columns[i] + owed[i - start] + nearby)
                    results[i] = grid.nearest(wanted, terms[i])
                    columns[i] -= results[i]
            rounded[:, terms] = results.T
        return rounded

    def stages(self) -> Iterator["RowGroup"]:
        """Yield all terms in a few groups. For a compensation by gradients, they are rows."""
        alone = np.ones(len(self.energy), bool)
        for terms, feedback in self._parts:
            alone[terms] = False
            size = -(-len(terms) // _STAGES)
            for stop in range(len(terms), 0, -size):
                own = slice(max(stop - size, 0), stop)
                within, across = (torch.tensor(feedback[own, x]) for x in (own, slice(stop, None)))
                shares = torch.linalg.solve_triangular(within, across, upper=True).numpy()
                yield RowGroup(terms[own], terms[stop:], shares)
        if alone.any():
            yield RowGroup.alone(np.flatnonzero(alone))


class RowGroup(NamedTuple):
    """Rows of weights that are rounded together."""

    rows: Array
    #: Rows of earlier stages, and [i, j]: the share of the j-th one's error that row i makes good.
    earlier: Array
    shares: Array

    @classmethod
    def alone(cls, rows: Array) -> "RowGroup":
        return cls(rows, rows[:0], np.zeros((len(rows), 0), np.float32))

    def targets(self, weights: Array, rounded: Array, steps: Array) -> Array:
        """Return what these rows are to be rounded to. All are in units of their rows' `steps`."""
        own = weights[self.rows]
        if not len(self.earlier):
            return np.asarray(own)
        shares = (self.shares * steps[self.earlier] / steps[self.rows, None]).astype(np.float32)
        owed = shares @ (weights[self.earlier] - rounded[self.earlier])
        return np.where(own == 0, 0, own + owed)


def _waking(some: Array, others: Array) -> float:
    """Return the energy that the terms which are quiet in one half of the rows gain in the other.

    A late layer of a classifier has features that only some kinds of sample excite. Taken for
    quiet, they would be given the others' errors, which a new sample would then bring out.
    """
    if not (len(some) and len(others)):
        return 0.0
    first, second = (squares.mean(axis=0, dtype=np.float64) for squares in (some, others))
    gains = []
    for seen, unseen in ((first, second), (second, first)):
        is_quiet = seen <= np.quantile(seen, _QUIET_SHARE)
        gains.append(np.mean(unseen[is_quiet] - seen[is_quiet]))
    return float(np.mean(gains))


def _chance_share(units: Array, correlations: Array) -> float:
    """Return how much of the correlations' energy is chance (Schäfer and Strimmer, 2005).

    It is near 1 for independent inputs, however few the rows.
    """
    count, terms = units.shape
    squares = np.square(units)
    # Over all pairs of different terms: their products' mean square, and their squared mean.
    every_pair = np.square(squares.sum(axis=1, dtype=np.float64)).sum()
    products = (every_pair - np.square(squares).sum(dtype=np.float64)) / count
    found = np.square(correlations).sum(dtype=np.float64) - terms
    return float((products - found) / ((count - 1) * found)) if count > 2 and found > 0 else 1.0
