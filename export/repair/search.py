"""While a model is under its target, give remedies to the operators that lose most, and measure."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from matloom.spec.model.accuracy import TOLERANCE
from matloom.spec.model.graph import Graph

from ..checks.tolerance import Measurement, work_of
from ..quantize.parts import keeps_scales
from ..quantize.remedies import FOR_SMALL_CORES, OF_WEIGHTS, Remedies, Remedy, RemedyKind
from ..quantize.stage import Quantized
from ..quantize.sum_width import NARROW_SUM_BITS
from ..real.evaluate import Dimensions, Inputs
from .candidates import Candidates, cheapest
from .losses import Losses, find_losses
from .prices import Prices

#: A model that is this accurate, in decibels, gets no remedy. One under it gets any that it needs.
TARGET = 32.0
#: While they are cheap, remedies go on this far past the target, and this far in the worst channel.
#: Whisper's encoder is 5 dB less accurate on speech than on a calibration that is mostly silence.
_MARGIN, _MARGIN_IN_DETAIL = 9.0, 3.0
#: They are cheap up to this share of the model's time, or up to a quarter more than is needed.
_BUDGET, _FURTHER = 0.05, 1.25
#: The calibration flatters rounded weights by up to this much: all-mpnet-base-v2's by 4.2 dB.
_MOST_FLATTERY = 4.5
#: The worst part or sample may be this far under the target, which is where `verify` fails. A part
#: that hardly varies, such as the logit of a class that never wins, is far under the whole.
_SLACK = 8.0
#: If it is this far under the whole, the search is for what harms it, and not the whole.
_APART = 4.0
#: A sample's allowance is 6 dB, of which this much is not granted in a model without attention.
_STRICTER = 3.0
#: Large errors mislead the search for small ones, so a round aims at this gain at most.
_MOST_GAIN_OF_A_ROUND = 15.0
#: Each round measures the model again. A small one gets the most rounds, and a large one as many
#: as this much work allows, which is about a minute's, but no fewer than a repair mostly needs.
#: One that is still under its target goes on.
_MOST_ROUNDS, _MOST_WORK, _FEWEST_ROUNDS = 8, 3e11, 3
#: A round is kept if it gains this much, and the search ends after so many in a row that do not.
_LEAST_GAIN, _PATIENCE = 0.3, 2
#: The last resort makes ordinary calls clip, so it must gain more. It gains wav2vec2 7.8 dB.
_GAIN_OF_A_LAST_RESORT = 1.5
#: A model is also repaired if its worst channel is under this, and finer functions would gain that
#: much. Weights alone leave the worst of a classifier's 1,000 channels some 6 dB under the whole.
_CHANNEL_TARGET, _CLEAR_GAIN = 36.0, 3.0


@dataclass(frozen=True)
class Goal:
    """How accurate a model is to be, and by which remedies."""

    kinds: Collection[RemedyKind]
    #: If given: the accuracy that will do on the calibration, in place of `TARGET`.
    tolerance: float | None = None

    @property
    def is_for_small_core(self) -> bool:
        return FOR_SMALL_CORES.issuperset(self.kinds)


@dataclass(frozen=True)
class Attempt:
    """The model, quantized with some remedies and measured."""

    quantized: Quantized
    #: As it was emitted, and with its large operators.
    small: Graph
    graph: Graph
    measurement: Measurement
    goal: Goal
    #: The calibration's batches, each with its real states.
    steps: Sequence[Inputs]
    dimensions: Dimensions
    #: Whether the measurement is of samples that were held back, and not of the calibration.
    is_held_back: bool = False

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return self.quantized.scales.remedies.all

    @cached_property
    def _has_attention(self) -> bool:
        return any(node.op == "attention" for node in self.graph.nodes)

    @property
    def is_judged_in_detail(self) -> bool:
        """Samples that were held back are too few to tell the accuracy of each channel."""
        return self.goal.tolerance is None and not self._has_attention and not self.is_held_back

    @cached_property
    def lowest(self) -> float:
        return self.measurement.meters.lowest[0].decibels

    @cached_property
    def overall(self) -> float:
        """The accuracy of the outputs as wholes, unless a part is far worse."""
        if self.goal.tolerance is not None:
            return self.lowest
        return min(self.measurement.meters.whole, self.lowest + _SLACK)

    @cached_property
    def in_detail(self) -> float:
        """The accuracy of the worst channel or sample, where that is asked for too."""
        if not self.is_judged_in_detail:
            return self.overall
        meters = self.measurement.meters
        is_part = self.lowest < meters.whole - 1
        return min(self.overall, meters.worst_channel, self.lowest - _STRICTER * is_part)

    @cached_property
    def losses(self) -> Losses:
        by_parts = self.in_detail < self.measurement.meters.whole - _APART
        return find_losses(
            self.small, self.quantized, self.measurement, by_parts, self.steps, self.dimensions
        )

    def shortfall(self, accuracy: float, margin: float = 0.0) -> float:
        """Return how far a measured accuracy will be under the target, on new inputs."""
        if self.goal.tolerance is not None:
            return self.goal.tolerance - accuracy
        short = TARGET + margin - accuracy
        # Most models are far enough above it, and are spared the search for losses.
        if short <= -_MOST_FLATTERY or self.is_held_back:
            return short
        return short + min(self.losses.flattery, _MOST_FLATTERY)


def repaired(attempt_with: Callable[[Remedies], Attempt]) -> tuple[Attempt, Attempt]:
    """Return the attempt with no remedy, and the best one. A good enough model has only one."""
    plain = attempt_with(Remedies())
    return plain, improved(plain, plain, attempt_with)


def improved(
    plain: Attempt, first: Attempt, attempt_with: Callable[[Remedies], Attempt]
) -> Attempt:
    """Return the best attempt that adds to the remedies of `first`. `plain` has none."""
    if not _needs_repair(first):
        return first
    best = latest = first
    prices, failures = Prices(plain.quantized), 0
    affordable = int(_MOST_WORK / work_of(first.graph, first.measurement))
    for done in range(_MOST_ROUNDS):
        if done >= max(affordable, _FEWEST_ROUNDS) and best.shortfall(best.overall) <= 0:
            break
        further = _next_remedies(latest, prices)
        if not further:
            break
        latest = attempt_with(Remedies([*latest.remedies, *further]))
        # Where several operators each ruin the result, only the last remedy shows a gain.
        best, failures = (latest, 0) if _is_better(latest, best) else (best, failures + 1)
        if failures == _PATIENCE:
            break
    return _tightened(best, attempt_with) if best.shortfall(best.overall) > 0 else best


def _tightened(best: Attempt, attempt_with: Callable[[Remedies], Attempt]) -> Attempt:
    """Try the remedies that leave a loud input least room, once the others have not sufficed."""
    offered = Candidates(best.quantized, best.losses, best.goal.is_for_small_core).last_resort()
    further = [x for x in offered if x.kind in best.goal.kinds and x not in best.remedies]
    if not further:
        return best
    latest = attempt_with(Remedies([*best.remedies, *further]))
    return latest if _is_better(latest, best, _GAIN_OF_A_LAST_RESORT) else best


def _is_better(latest: Attempt, best: Attempt, least_gain: float = _LEAST_GAIN) -> bool:
    # No gain elsewhere is worth a refusal of a model that had passed.
    still_passes = latest.lowest >= min(best.lowest, latest.goal.tolerance or TOLERANCE)
    # Other scales can widen the sums, which a small core would refuse.
    still_fits = not latest.goal.is_for_small_core or latest.graph.sum_bits == NARROW_SUM_BITS
    return _score(latest) >= _score(best) + least_gain and still_passes and still_fits


def _score(attempt: Attempt) -> float:
    """A gain in the whole counts too, since the worst part may have a cause that comes next."""
    return (attempt.in_detail + min(attempt.measurement.meters.whole, 2 * TARGET)) / 2


def _needs_repair(attempt: Attempt) -> bool:
    if attempt.shortfall(attempt.overall) > 0:
        return True
    values = attempt.quantized.values
    has_curves = any(value.op == "table" and not keeps_scales(value) for value in values)
    if not attempt.is_judged_in_detail or attempt.in_detail >= _CHANNEL_TARGET or not has_curves:
        return False
    kinds = [kind for kind in attempt.goal.kinds if kind not in OF_WEIGHTS]
    _, gain = _choose(attempt, kinds, lambda _: 1.0, lambda *_: True)
    return gain >= _CLEAR_GAIN


def _next_remedies(attempt: Attempt, prices: Prices) -> list[Remedy]:
    wanted = max(
        attempt.shortfall(attempt.overall, _MARGIN),
        attempt.shortfall(attempt.in_detail, _MARGIN_IN_DETAIL),
    )
    needed = attempt.shortfall(attempt.in_detail)
    if not attempt.remedies and attempt.shortfall(attempt.overall) <= 0:
        needed = max(needed, _CLEAR_GAIN)  # which is what it is repaired for
    if max(wanted, needed) <= 0:
        return []
    budget = max(_BUDGET, prices(attempt.remedies))
    # A risk of clipping is taken only to reach the target, and never for the margin.
    risks = {remedy for remedy in attempt.remedies if remedy.may_clip}

    def is_wanted(gain: float, remedies: Sequence[Remedy]) -> bool:
        nonlocal budget
        cost, risky = prices(remedies), {remedy for remedy in remedies if remedy.may_clip}
        if gain >= _MOST_GAIN_OF_A_ROUND:
            return False
        if needed > 0 and gain < needed + 1:  # A decibel more, since a gain is only an estimate.
            budget = _BUDGET if cost <= _BUDGET else cost * _FURTHER
            risks.update(risky)
            return True
        return gain < wanted and cost <= budget and risky <= risks

    remedies, gain = _choose(attempt, attempt.goal.kinds, prices, is_wanted)
    # A round that only adds to the margin must promise enough to be kept.
    return remedies if needed > 0 or gain >= _LEAST_GAIN else []


def _choose(
    attempt: Attempt,
    kinds: Collection[RemedyKind],
    cost: Callable[[Iterable[Remedy]], float],
    is_wanted: Callable[[float, Sequence[Remedy]], bool],
) -> tuple[list[Remedy], float]:
    offered = Candidates(attempt.quantized, attempt.losses, attempt.goal.is_for_small_core)
    allowed = [each for each in offered if all(x.kind in kinds for x in each.remedies)]
    remedies, gain = cheapest(allowed, attempt.losses, cost, attempt.remedies, is_wanted)
    if remedies:  # Those alone are not worth a round.
        remedies += [each for each in offered.harmless() if each.kind in kinds]
    return remedies, gain
