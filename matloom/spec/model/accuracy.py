"""The one measure of error, for export, `compare`, `verify` and the driver.

Accuracy is the energy of the right values over the energy of the error, in decibels. One such ratio
over a whole output is easy to fool, so the measure is the lowest of several:

* The whole output.
* Each *part*, which is one index along one axis, such as a channel or a position. So a loud part
  does not hide a quiet one.
* Each sample. So good samples do not hide a ruined one.

Values are always taken about their mean, which is not signal. The worst of many parts or samples
lies below the whole even if nothing is amiss, so each gets an allowance.
"""

import heapq
import math
from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from matloom.support.errors import MatloomError

Floats = NDArray[np.floating]
Mask = NDArray[np.bool_]
#: A way to cut a sample into parts: their shape, which has 1 along each axis that a part spans,
#: and whether they are positions along a length.
_Partition = tuple[tuple[int, ...], bool]

#: The accuracy, in decibels, below which a result counts as wrong: an error of 6%.
TOLERANCE = 24.0
#: A single sample may have twice the error that the whole may have.
SAMPLE_ALLOWANCE = 6.0
#: The worst part's allowance, for each factor of ten in the number of parts.
_PART_ALLOWANCE = 4.0
#: A sample of fewer values than this may be near zero by chance, however near. More values are
#: all under this share of the usual energy only once in thousands of millions of samples.
FEW_VALUES, _NO_CHANCE = 4, 1e-5
#: Whole numbers, such as indices, are equal or not, and two near scores may swap their places. With
#: this allowance, a tenth of them may differ at the default tolerance.
_INDEX_ALLOWANCE = 14.0
#: A few values may be small by chance. They get the benefit of the doubt down to this probability.
_CHANCE = 1e-4
#: Training leaves a few channels *dead*: all-mpnet-base-v2 has 4 of 768, at 5e-5 of the others and
#: less. Up to this share of the parts may be so small, both in itself and beside the median part.
DEAD_SHARE, DEAD_SIZE = 0.01, 3e-3
#: Attention can tip at single positions under any rounding: with 8-bit weights, one of Whisper's
#: 1,500 is at 6 dB, and a colon in a sentence of T5's at 0, and both answers are right. This share
#: of each sample's positions, its worst, count against the whole alone.
_FLUKES = 0.1
#: An output of up to this many values for a sample also has each of them judged as a part.
_MOST_CELLS = 1 << 12
#: The first steps of a slow signal hardly differ, and beside that spread any error is large. So the
#: first batches are kept, up to so many or so many values, and judged again when more are known.
_HELD_BATCHES, _HELD_VALUES = 1 << 10, 1 << 20

WHOLE = "the whole"


class Lowest(NamedTuple):
    """A ratio with its allowance, and what it is of."""

    decibels: float
    place: str
    #: The sample's number among all that were measured, if it is of one.
    sample: int | None = None


class _Batch(NamedTuple):
    """What it takes to judge a batch's samples."""

    #: The number of its first sample among all that were measured.
    first: int
    errors: "Errors"
    samples: "PartSums"
    partitions: list[_Partition]
    may_vanish: ArrayLike


def decibels(signal: ArrayLike, error: ArrayLike) -> Floats:
    """Return the ratio of energies: infinite with no error, and minus that if either is unknown."""
    with np.errstate(all="ignore"):
        ratio = 10 * np.log10(np.divide(signal, error, dtype=np.float64))
    return np.where(np.equal(error, 0), np.inf, np.where(np.isnan(ratio), -np.inf, ratio))


def accuracy(
    expected: ArrayLike, found: ArrayLike, sample_axis: int | None = None, least: ArrayLike = 0.0
) -> float:
    """Return the accuracy of one array, in decibels."""
    measure = Accuracy(least)
    measure.add(np.asarray(expected), np.asarray(found), sample_axis)
    return measure.lowest.decibels


def check_tolerance_value(tolerance: float) -> None:
    """Refuse what cannot be a number of decibels."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or math.isnan(tolerance):
        raise MatloomError("The tolerance must be a number of decibels, such as 30.")
    if 0 < tolerance < 1:
        meant = -20 * math.log10(tolerance)
        raise MatloomError(
            f"The tolerance is in decibels, and {tolerance:g} dB would pass almost anything. For "
            f"an RMS error of {tolerance:g} times the signal, give {meant:.3g}."
        )


class Accuracy:
    """Measures one output over any number of batches, in bounded memory.

    `least` is a size of signal below which no part is judged; it broadcasts against the output.
    `whole_only` suits a layer, whose parts matter only as far as they reach an output.
    """

    def __init__(self, least: ArrayLike = 0.0, whole_only: bool = False) -> None:
        self._least, self._whole_only = np.asarray(least, np.float64), whole_only
        self._parts: dict[_Partition, PartSums] = {}
        self._whole: PartSums | None = None
        self._sample = Lowest(math.inf, "every sample")
        #: The ratio of the worst sample, with its flukes and no allowance, as the driver has it.
        self.worst_sample = math.inf
        self._samples = self._indices = self._differing = self._held_values = 0
        #: A heap of the first batches: each one's worst sample, as of so many samples seen.
        self._held: list[tuple[Lowest, int, _Batch]] = []

    def add(
        self,
        expected: NDArray[Any],
        found: NDArray[Any],
        sample_axis: int | None = None,
        counted: Mask | None = None,
        lengthwise: Collection[int] = (),
        attended: int | None = None,
        may_vanish: ArrayLike = True,
    ) -> None:
        """Take in a batch. With no `sample_axis` it is one sample. Only `counted` values count.

        The `lengthwise` axes are those whose size the input sets, such as a text's positions.
        `attended` is the axis that the model's attention runs along, if the output has it.
        `may_vanish` tells, for each sample, whether its values can be near zero by chance.
        """
        if found.dtype.kind in "biu":
            self._indices += found.size
            self._differing += int(np.count_nonzero(found != expected))
            return
        known = np.isfinite(expected) if counted is None else np.isfinite(expected) & counted
        if not known.any():
            self._samples += 1 if sample_axis is None else expected.shape[sample_axis]
            return
        errors = Errors(expected, found, known, self._least, sample_axis)
        whole = errors.sums(())
        self._whole = whole.joined(self._whole)
        if self._whole_only:
            return
        samples, spread = errors.sums((0,)), self._whole.spread
        signals = sample_signals(samples, sample_sizes(samples, spread), spread)
        self.worst_sample = min(self.worst_sample, float(decibels(signals, samples.error).min()))
        if attended is not None:
            errors.leave_out_flukes(errors.axes.index(attended))
            samples = errors.sums((0,))
        partitions = []
        for axes in errors.partitions():
            if attended is not None and attended in (errors.axes[axis] for axis in axes):
                continue  # Norms give every position one size, and so none is a quiet part.
            sums = errors.sums(axes)
            key = sums.counts.shape, any(errors.axes[axis] in lengthwise for axis in axes)
            self._parts[key] = sums.joined(self._parts.get(key))
            partitions.append(key)
        batch = _Batch(self._samples, errors, samples, partitions, may_vanish)
        self._samples += len(batch.samples.counts)
        worst = self._worst_sample(batch)
        self._held_values += max(expected.size, _HELD_VALUES // _HELD_BATCHES)
        if self._held_values <= _HELD_VALUES:
            heapq.heappush(self._held, (worst, self._samples, batch))
        else:
            self._sample = min(self._sample, worst, key=lambda each: each.decibels)

    def _worst_sample(self, batch: _Batch) -> Lowest:
        """Judge a batch's samples against all that has been seen so far."""
        assert self._whole is not None
        samples, spread = batch.samples, self._whole.spread
        usual = spread * np.reshape(batch.may_vanish, (-1,) + (1,) * (samples.mean.ndim - 1))
        # Here the weights' errors count too, so somewhat larger samples may be small by chance.
        doubted = with_benefit(samples.energy, samples.nonzero, len(samples.counts), usual)
        sizes = np.where(samples.energy > _NO_CHANCE * usual, doubted, sample_sizes(samples, usual))
        signals = sample_signals(samples, sizes, least_spread=spread)
        ratios = _sample_ratios(signals, samples.error, samples.counts)
        for partition in batch.partitions:
            # With every part scaled to one size, a sample may be ruined in its quiet parts alone.
            shares = batch.errors.standardized(self._signals(partition))
            ratios = np.minimum(ratios, _sample_ratios(_loudness(samples), shares, samples.counts))
        number = batch.first + int(ratios.argmin())
        return Lowest(float(ratios.min()), f"sample {number}", number)

    def _worst_held_sample(self) -> Lowest:
        """Judge the worst of the first batches again, until the worst is up to date."""
        while self._held:
            worst, seen, batch = self._held[0]
            if seen == self._samples:
                return worst
            heapq.heapreplace(self._held, (self._worst_sample(batch), self._samples, batch))
        return self._sample

    @property
    def whole(self) -> float:
        """The ratio of the whole output alone."""
        if self._whole is None:  # One swap is forgiven, or a few samples could fail by chance.
            return decibels(self._indices, max(self._differing - 1, 0)).item() + _INDEX_ALLOWANCE
        return decibels(self._usual, self._whole.error).item()

    @property
    def lowest(self) -> Lowest:
        candidates = [Lowest(self.whole, WHOLE), *map(self._worst, self._parts)]
        candidates += [self._sample, self._worst_held_sample()]
        lowest = min(candidates, key=lambda each: each.decibels)
        # A part that is hardly worse than the whole is no place to look.
        return lowest if lowest.decibels < self.whole - 1 else Lowest(lowest.decibels, WHOLE)

    @property
    def worst_channel(self) -> float:
        """The ratio of the worst part that is no position, with no allowance."""
        channels = (partition for partition in self._parts if not partition[1])
        ratios = (decibels(self._signals(each), self._parts[each].error) for each in channels)
        return min([self.whole, *(float(each.min()) for each in ratios)])

    def importance(self, expected: NDArray[Any], sample_axis: int | None, by_parts: bool) -> Floats:
        """Return how much a squared error counts at each place of a batch: one over its signal.

        `by_parts`, quiet parts and faint samples count by their own, and the worst parts most.
        """
        if self._whole is None or not self._usual > 0:
            return np.zeros(expected.shape)
        values = expected[None] if sample_axis is None else np.moveaxis(expected, sample_axis, 0)
        weights = np.full(values.shape, 1 / self._usual)
        for partition in self._parts if by_parts else ():
            shape, is_lengthwise = partition
            if not is_lengthwise and len(shape) == values.ndim:
                signals = np.where((own := self._signals(partition)) > 0, own, self._usual)
                ratios = self._parts[partition].error / signals
                weights = np.maximum(weights, ratios / (ratios.mean() or np.inf) / signals)
        if by_parts and math.prod(values.shape[1:]) >= FEW_VALUES:
            squares = np.square(np.where(np.isfinite(values), values, 0), dtype=np.float64)
            energies = squares.mean(axis=tuple(range(1, values.ndim)), keepdims=True)
            weights *= np.maximum(self._usual / np.where(energies > 0, energies, np.inf), 1)
        return weights[0] if sample_axis is None else np.moveaxis(weights, 0, sample_axis)

    @property
    def _usual(self) -> Floats:
        """The signal of the whole. If the values hardly tell their spread, their mean counts."""
        assert self._whole is not None
        whole = self._whole
        signal = with_benefit(whole.spread, whole.freedom, 1, at_most=whole.energy)
        return np.maximum(signal, whole.least).reshape(())

    def _signals(self, partition: _Partition) -> Floats:
        """Return the energy against which each part's error is judged."""
        parts, (_, is_lengthwise) = self._parts[partition], partition
        total = parts.counts.size
        signals = with_benefit(parts.spread, parts.freedom, total, self._usual)
        if is_lengthwise:
            # Positions share their units, so how their means differ is signal too.
            signals = np.maximum(signals, np.minimum(parts.energy, self._usual))
        typical = float(np.median(parts.energy[parts.counts > 0]))
        is_dead = (parts.energy > 0) & (parts.energy < DEAD_SIZE**2 * min(typical, 1.0))
        if np.count_nonzero(is_dead) <= DEAD_SHARE * total:
            signals = np.where(is_dead, self._usual, signals)
        return np.maximum(signals, parts.least)

    def _worst(self, partition: _Partition) -> Lowest:
        """Judge the quietest part, the quietest two together, and so on up to all of them.

        Each part is also judged alone, unless it is a position: those share their weights.
        """
        parts, (_, is_lengthwise) = self._parts[partition], partition
        signals, errors = self._signals(partition).ravel(), parts.error.ravel()
        counts, total = parts.counts.ravel(), parts.counts.size
        order = np.argsort(signals, kind="stable")
        together = [np.cumsum((energy * counts)[order]) for energy in (signals, errors)]
        ratios = decibels(*together) + _allowance(total / np.arange(1, total + 1))
        last = int(ratios.argmin())
        culprit = order[np.argmax(errors[order[: last + 1]])]
        others = f" and {last:,} as quiet or nearly so" if last else ""
        worst = Lowest(float(ratios[last]), f"the part {_index(culprit, parts)}{others}")
        if is_lengthwise:
            return worst
        alone = decibels(signals, errors) + _allowance(total)
        channel = Lowest(float(alone.min()), f"the part {_index(alone.argmin(), parts)}")
        return min(worst, channel, key=lambda each: each.decibels)


class PartSums(NamedTuple):
    """Means over the counted values of each of some parts."""

    counts: Floats
    #: How many of the right values are not zero.
    nonzero: Floats
    mean: Floats
    #: The means of the second and fourth power of the right values' distance from their mean.
    spread: Floats
    fourth: Floats
    #: The mean squares of the error, and of the least signal that is judged.
    error: Floats
    least: Floats

    @property
    def energy(self) -> Floats:
        return self.spread + self.mean**2

    @property
    def freedom(self) -> Floats:
        """The degrees of freedom of `spread`: few if a few values make it, as after a ReLU."""
        with np.errstate(all="ignore"):
            share = np.nan_to_num(self.spread**2 / self.fourth)
        # The share is a third for values from a bell curve, and 1 / count for a lone peak.
        return np.maximum(np.minimum(3 * share, 1) * self.counts - 1, 0) * (self.spread > 0)

    def joined(self, other: "PartSums | None") -> "PartSums":
        if other is None:
            return self
        count = self.counts + other.counts
        share = self.counts / np.maximum(count, 1)

        def mixed(ours: Floats, theirs: Floats) -> Floats:
            return share * ours + (1 - share) * theirs

        mean = mixed(self.mean, other.mean)
        moved = [(side.mean - mean) ** 2 for side in (self, other)]
        spreads = [side.spread + far for side, far in zip((self, other), moved, strict=True)]
        fourths = [
            side.fourth + 6 * side.spread * far + far**2
            for side, far in zip((self, other), moved, strict=True)
        ]
        error, least = mixed(self.error, other.error), mixed(self.least, other.least)
        nonzero = self.nonzero + other.nonzero
        return PartSums(count, nonzero, mean, mixed(*spreads), mixed(*fourths), error, least)


class Errors:
    """One batch's right values and their errors, with the samples along the first axis."""

    def __init__(
        self,
        expected: NDArray[Any],
        found: NDArray[Any],
        counted: Mask,
        least: ArrayLike,
        sample_axis: int | None,
    ) -> None:
        def arranged(x: ArrayLike) -> NDArray[Any]:
            x = np.broadcast_to(x, expected.shape)
            return x[None] if sample_axis is None else np.moveaxis(x, sample_axis, 0)

        #: For each axis here, the output's own.
        self.axes = [sample_axis, *(n for n in range(expected.ndim) if n != sample_axis)]
        self._counted = None if np.all(counted) else arranged(counted)
        self._expected = self._only_counted(arranged(np.asarray(expected, np.float64)))
        with np.errstate(all="ignore"):
            self._squares = self._only_counted(arranged(found) - self._expected)
            self._squares *= self._squares
        self._least = arranged(np.square(least, dtype=np.float64)) if np.any(least) else None

    def leave_out_flukes(self, axis: int) -> None:
        """Stop counting the positions along an axis at which each sample errs most."""
        errors = self._squares.sum(self._spanned((0, axis)), keepdims=True)
        lengths = np.count_nonzero(self._count((0, axis)), axis=axis, keepdims=True)
        ranks = np.argsort(np.argsort(-errors, axis), axis)
        kept = np.broadcast_to(ranks >= np.rint(_FLUKES * lengths), self._squares.shape)
        self._counted = kept if self._counted is None else kept & self._counted
        self._expected, self._squares = map(self._only_counted, (self._expected, self._squares))

    def partitions(self) -> list[tuple[int, ...]]:
        """Return, for each way to cut a sample into parts, the axes that tell the parts apart."""
        shape = self._expected.shape
        axes = tuple(axis for axis in range(1, len(shape)) if shape[axis] > 1)
        has_cells = len(axes) > 1 and math.prod(shape[1:]) <= _MOST_CELLS
        return [(axis,) for axis in axes] + [axes] * has_cells

    def sums(self, kept: tuple[int, ...]) -> PartSums:
        """Return the sums of the parts that these axes tell apart."""
        count = self._count(kept)
        with np.errstate(all="ignore"):
            mean = self._mean(self._expected, kept, count)
            distance = self._only_counted(self._expected - mean)
            distance *= distance
            spread = self._mean(distance, kept, count)
            distance *= distance
            fourth = self._mean(distance, kept, count)
        error = self._mean(self._squares, kept, count)
        least = 0 * count
        if self._least is not None:
            least = self._mean(self._only_counted(self._least), kept, count)
        nonzero = (self._expected != 0).sum(self._spanned(kept), np.float64, keepdims=True)
        return PartSums(count, nonzero, mean, spread, fourth, error, least)

    def standardized(self, signals: Floats) -> Floats:
        """Return each sample's mean of its squared errors over their own parts' signals."""
        with np.errstate(all="ignore"):
            shares = np.where(self._squares == 0, 0, self._squares / signals)
        return self._mean(shares, (0,), self._count((0,)))

    def _only_counted(self, x: Floats) -> Floats:
        return x if self._counted is None else np.where(self._counted, x, 0)

    def _spanned(self, kept: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis for axis in range(self._expected.ndim) if axis not in kept)

    def _count(self, kept: tuple[int, ...]) -> Floats:
        shape, spanned = self._expected.shape, self._spanned(kept)
        if self._counted is not None:
            return np.asarray(self._counted.sum(spanned, np.float64, keepdims=True))
        parts = [size if axis in kept else 1 for axis, size in enumerate(shape)]
        return np.full(parts, float(math.prod(shape[axis] for axis in spanned)))

    def _mean(self, x: Floats, kept: tuple[int, ...], count: Floats) -> Floats:
        return np.asarray(x.sum(self._spanned(kept), keepdims=True) / np.maximum(count, 1))


def sample_sizes(samples: PartSums, usual: ArrayLike) -> Floats:
    """Return each sample's energy. One of few values is granted the `usual`, if that is more."""
    return np.maximum(samples.energy, np.where(samples.nonzero < FEW_VALUES, usual, 0))


def sample_signals(samples: PartSums, sizes: Floats, least_spread: ArrayLike) -> Floats:
    """Return the energy against which each sample's error is judged.

    That is its spread, or `least_spread` if its values are much alike. But it is never more than
    its size, with its mean: a faint sample is judged by that.
    """
    spread = np.maximum(with_benefit(samples.spread, samples.freedom, 1, sizes), least_spread)
    return np.asarray(np.maximum(np.minimum(sizes, spread), samples.least))


def _sample_ratios(signals: Floats, errors: Floats, counts: Floats) -> Floats:
    """Return the ratios of a batch's samples, with their allowance.

    The error of a few values may be several times the typical one by chance. Only what goes
    beyond that is the sample's own; the typical error counts against the whole.
    """
    typical = np.median(errors[counts > 0])
    # A squared error exceeds its median by more than this once in 100,000 (Laurent and Massart).
    with np.errstate(all="ignore"):
        by_chance = typical * (2 + 14 / np.sqrt(counts) + 46 / counts)
        own = np.minimum(errors, typical) + np.maximum(errors - by_chance, 0)
    return decibels(signals, np.where(counts > 0, own, 0)).ravel() + SAMPLE_ALLOWANCE


def _loudness(samples: PartSums) -> Floats:
    """Return how much louder than the median each sample is. It may err in proportion."""
    mean = np.average(samples.mean, weights=samples.counts)
    energy = samples.spread + (samples.mean - mean) ** 2
    return np.asarray(np.maximum(energy / (np.median(energy) or np.inf), 1))


def _allowance(parts: ArrayLike) -> Floats:
    """Return the allowance of the worst of so many parts."""
    return np.asarray(_PART_ALLOWANCE * np.log10(parts))


def _index(part: int | np.integer, parts: PartSums) -> str:
    """Return a part as an index into one sample, such as [4, :]."""
    shape = parts.counts.shape[1:]
    pairs = zip(np.unravel_index(part, shape), shape, strict=True)
    return f"[{', '.join(str(place) if size > 1 else ':' for place, size in pairs)}]"


def with_benefit(energy: Floats, freedom: Floats, parts: int, at_most: ArrayLike) -> Floats:
    """Return the largest true energy that could by chance look like `energy` in one of some parts.

    An estimate with k degrees of freedom is under q times the truth with a probability of at most
    (q * exp(1 - q)) ** (k / 2). That is Chernoff's bound, and it is solved here for q.
    """
    with np.errstate(all="ignore"):
        base = (_CHANCE / parts) ** (2 / freedom)
        # Start from the limit for many degrees of freedom, where iterating converges slowly.
        share = np.maximum(1 - np.sqrt(-2 * np.log(base)), 0)
        for _ in range(4):
            share = base * np.exp(share - 1)
        raised = np.where(share > 0, energy / share, np.inf)
    return np.asarray(np.maximum(energy, np.minimum(raised, at_most)))
