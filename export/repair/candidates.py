"""Which remedies would take away which losses, and the choice of the cheapest."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from matloom.spec.core.stream import ceil_div
from matloom.spec.model.fixed import CODE_MAX

from ..quantize import weights
from ..quantize.calibrate import is_average
from ..quantize.channels import CHANNEL_HEADROOM, NORM_SPREAD, is_summed
from ..quantize.groups import Group, groups, keeps_codes
from ..quantize.parts import keeps_scales
from ..quantize.ranges import HEADROOM
from ..quantize.remedies import Remedy, RemedyKind
from ..quantize.stage import Quantized
from ..quantize.weights import power_above
from ..quantize.zooms import WIDEST_UNCLIPPED
from ..real import views
from ..real.arithmetic import stored_weight
from ..real.asymptotes import Asymptotes, Form, asymptotes_of
from ..real.squares import SumOfSquares, sum_of_squares
from ..real.values import Value, order
from .losses import Cause, Losses, Source
from .prices import ARRAY_COLUMNS

#: Remedies are taken only while those on offer could still remove this share of the error: 1 dB.
_WORTHWHILE = 0.2
#: One that removes less than this share of what is left is not worth its line in the report.
_NOTICEABLE = 0.002
#: The price of a remedy that takes no time, so that such remedies rank by their gains.
_NEXT_TO_NOTHING = 1e-4
#: A remedy that may clip is ranked as if it doubled the time, so that it comes last.
_RISK_OF_CLIPPING = 1.0
#: A row of weights gets a second one if it loses this many times as much as the median row.
_OUTLIER = 4
#: Peaks are steady if that of the median sample, of so many at least, is this share of the highest.
#: The huge values of all-mpnet-base-v2 are within 8% of each other in every text.
_FEW_PEAKS, _STEADY = 3, 0.7
#: From this many rows on, a channel's peak is about as sure as a whole tensor's from a few texts.
_MANY_ROWS = 4096
#: The operators whose range is their peak times a headroom.
_RESCALED = ("linear", "add", "mul", "affine", "normalize")
#: A sum of squares whose floor is past this share of its peak spans too little to need bands.
_HIGHEST_FLOOR = 1 / 64
#: 8-bit weights put this share of a loud result's energy into the others: 45 dB under it.
_LEAKAGE = 10**-4.5
#: An error of this share of a flat function's bend leaves a result in the bend some 25 dB.
_BLUR = 1 / 16
#: So many rows of a layer tell its error closely enough.
_TRIED_ROWS = 64


class Candidate(NamedTuple):
    """Remedies that work only together, and how much they would remove of some losses."""

    remedies: tuple[Remedy, ...]
    removes: Mapping[Source, float]


class Candidates:
    """Lists what could be done for a model as it has been quantized."""

    def __init__(self, quantized: Quantized, losses: Losses, is_for_small_core: bool) -> None:
        self._quantized, self._losses = quantized, losses
        self._may_multiply = not is_for_small_core
        self._scales, self._ranges = quantized.scales, quantized.statistics.ranges
        self._given = quantized.scales.remedies
        values = quantized.values
        self._groups = groups(values, lambda value: keeps_codes(value) or keeps_scales(value))
        curves = [value for value in values if value.op == "table" and not keeps_scales(value)]
        totals = {table: total for table in curves if (total := sum_of_squares(table["x"]))}
        summed = {member for total in totals.values() for member in total.members}
        self._totals = {
            table: total
            for table, total in totals.items()
            if table not in summed and total.floor < _HIGHEST_FLOOR * self._ranges[table["x"]].peak
        }
        self._after_norms: set[Value] = set()
        for value in values:
            if value.op == "normalize" or not self._after_norms.isdisjoint(value.operands):
                self._after_norms.add(value)
        self._curves = {x: self._asymptotes(x) for x in curves if x not in summed}

    def __iter__(self) -> Iterator[Candidate]:
        for value in self._quantized.values:
            if stored_weight(value) is not None:
                yield from self._for_weights(value)
            elif value in self._curves:
                yield from self._for_table(value)
        for group in self._groups:
            yield from self._for_channels(group)
            yield from self._for_headroom(group)

    def harmless(self) -> Iterator[Remedy]:
        """Yield remedies that cost no time and risk no accuracy, and so need no measured loss.

        Clipping cannot change a flat function of what is past its bend already. Where that is an
        output, the operand's step sets the output's: a quarter of a pixel in DETR's boxes.
        """
        outputs = (views.beneath(x["x"]) for x in self._quantized.values if x.op == "dequantize")
        for table in filter(self._curves.get, outputs):
            parts, layer = self._curves[table], table["x"]
            assert parts
            is_own = any(
                each.sources == [layer] and each.readers == [table] for each in self._groups
            )
            if parts.form is Form.FLAT and is_own and layer in self._after_norms:
                if self._ranges[layer].peak > parts.limit:
                    yield Remedy(RemedyKind.LESS_HEADROOM, layer, True)

    def _asymptotes(self, table: Value) -> Asymptotes | None:
        if table in self._given.zooms:
            return self._given.zooms[table]
        reach, peak = self._range(table["x"]), self._ranges[table].peak
        return asymptotes_of(table["formula"], reach, peak, self._may_multiply)

    def _range(self, value: Value) -> float:
        return float(self._scales[value].max()) * CODE_MAX

    def _whole(self, cause: Cause, *values: Value) -> dict[Source, float]:
        return {(value, cause): float(self._losses[value, cause].sum()) for value in values}

    def _for_weights(self, value: Value) -> Iterator[Candidate]:
        if self._quantized.rounding[value].codes.dtype != np.int8 or value.args.get("exact"):
            return
        yield Candidate((Remedy(RemedyKind.WIDE_WEIGHTS, value),), self._whole(Cause.OWN, value))
        if value.args.get("groups") == 1 and value not in self._given.second_rows:
            # Large encoders keep a huge weight in one row of many layers.
            by_row = self._losses[value, Cause.OWN]
            worst = np.argsort(-by_row, kind="stable")[:ARRAY_COLUMNS]
            rows = np.sort(worst[by_row[worst] > _OUTLIER * np.median(by_row)])
            if rows.size:
                remedy = Remedy(RemedyKind.SECOND_ROWS, value, tuple(rows.tolist()))
                yield Candidate((remedy,), {(value, Cause.OWN): float(by_row[rows].sum())})

    def _for_table(self, table: Value) -> Iterator[Candidate]:
        segments, parts = self._whole(Cause.OWN, table), self._curves[table]
        if total := self._totals.get(table):
            lost = self._whole(Cause.OWN, *total.squares)
            lost |= self._whole(Cause.ROUNDING, *total.members)
            filters = self._filters_behind(table, total)
            lost |= self._whole(Cause.OWN, *filters)
            widened = (Remedy(RemedyKind.WIDE_FILTERS, layer) for layer in filters)
            yield Candidate((Remedy(RemedyKind.BANDS, table, total), *widened), segments | lost)
        elif self._given.is_one_table(table):
            # A function that goes on rising gains even unclipped: its table holds only the bend.
            is_wide = parts and self._range(table["x"]) > WIDEST_UNCLIPPED * parts.limit
            if parts and (is_wide or parts.form is not Form.FLAT):
                yield Candidate(self._zoom(table, parts), segments)
            else:
                yield Candidate((Remedy(RemedyKind.TWO_TABLES, table),), segments)

    def _zoom(self, table: Value, parts: Asymptotes) -> tuple[Remedy, ...]:
        """Return a zoom, with 16 bits for a layer whose error would show in a flat function's bend.

        A loud channel is so seldom in the bend that the calibration cannot measure that loss.
        """
        zoom, layer = Remedy(RemedyKind.ZOOM, table, parts), views.beneath(table["x"])
        error = self._ranges[table["x"]].peak * np.sqrt(_LEAKAGE)
        if parts.form is Form.FLAT and self._has_8_bits(layer) and error > _BLUR * parts.limit:
            return zoom, Remedy(RemedyKind.WIDE_FILTERS, layer)
        return (zoom,)

    def _filters_behind(self, table: Value, total: SumOfSquares) -> list[Value]:
        """Return the layers whose results are squared, if the function shows their weights' error.

        A logarithm does, in the bins beside a pure tone, though a calibration on noise has none.
        """
        energies = self._ranges[table["x"]].peak * np.array([1, _LEAKAGE, _LEAKAGE / 100])
        above, below = np.abs(np.diff(table["formula"](energies + total.floor)))
        if not below > above / 10:
            return []
        squared = dict.fromkeys(views.beneath(square["x"]) for square in total.squares)
        return [value for value in squared if value.op == "linear" and not value["exact"]]

    def _for_channels(self, group: Group) -> Iterator[Candidate]:
        """Offer scales for each channel, with the zooms without which tables need one for all."""
        if not self._given.own_scales.isdisjoint(group.members):
            yield from self._for_uneven_columns(group)
            return
        remedies: list[Remedy] = []
        removes: dict[Source, float] = {}
        for table in (reader for reader in group.readers if reader.op == "table"):
            if not (parts := self._zoomable(table)):
                return
            remedies += [*self._zoom(table, parts), Remedy(RemedyKind.CLIPPED_CHANNELS, table)]
            removes |= self._whole(Cause.OWN, table)
        gained = {source: self._gain_of_own_scales(source, group) for source in group.sources}
        layers = list(filter(self._has_8_bits, group.readers))
        evened = {(layer, Cause.OWN): self._gain_of_even_columns(layer) for layer in layers}
        # Finer scales for quiet channels make those columns of a layer smaller, and so coarser.
        weights_lose = sum(self._whole(Cause.OWN, *layers).values())
        if not any(evened.values()) and sum(gained.values()) < weights_lose:
            return
        removes |= evened
        for source in (x for x in group.sources if gained[x] or any(evened.values())):
            if source.op == "table":
                if not (parts := self._zoomable(source)) or parts.form is Form.FLAT:
                    continue
                remedies.append(Remedy(RemedyKind.ZOOM, source, parts))
                removes |= self._whole(Cause.OWN, source)
            remedies.append(Remedy(RemedyKind.OWN_SCALES, source))
            removes[source, Cause.ROUNDING] = gained[source]
        if any(remedy.kind is RemedyKind.OWN_SCALES for remedy in remedies):
            yield Candidate(tuple(remedies), removes)

    def _for_uneven_columns(self, group: Group) -> Iterator[Candidate]:
        """Offer 16 bits to the layers whose 8-bit weights keep a group from finer scales.

        A quiet channel's finer scale makes its column of weights smaller, and so coarser.
        """
        if layers := list(filter(self._has_8_bits, group.readers)):
            removes = self._whole(Cause.OWN, *layers)
            for source in self._given.own_scales.intersection(group.sources):
                removes[source, Cause.ROUNDING] = self._gain_of_own_scales(source, group)
            widened = (Remedy(RemedyKind.WIDE_WEIGHTS, layer) for layer in layers)
            yield Candidate(tuple(widened), removes)

    def _for_headroom(self, group: Group) -> Iterator[Candidate]:
        """Offer one more bit where peaks are steady, or where the signal is wide."""
        given, source = self._given, group.sources[0]
        peak = max(self._ranges[each].peak for each in group.sources)
        share = (HEADROOM / 2 * peak / self._range(source)) ** 2
        is_steady = all(map(self._has_steady_peak, group.sources))
        # Past a norm no input can scale a value, so steady peaks leave no risk of clipping.
        is_safe = is_steady and self._after_norms.issuperset(group.sources)
        is_wide = any(x in given.two_tables or x in given.bounded for x in group.readers)
        # A signal that needs bands is as wide in the layers around them.
        is_wide |= bool(given.bands) and not _has_state(group)
        if share < 0.5 and (is_steady or is_wide) and given.bounded.isdisjoint(group.members):
            # A table's result has the range that its operand can give it.
            tables = [x for x in group.readers if x.op == "table" and self._scales[x].size == 1]
            lost = self._whole(Cause.ROUNDING, *group.sources, *tables)
            remedy = Remedy(RemedyKind.LESS_HEADROOM, source, is_safe)
            yield Candidate((remedy,), {each: loss * (1 - share) for each, loss in lost.items()})

    def last_resort(self) -> Iterator[Remedy]:
        """Yield up to four more bits for the channels that have needed scales of their own.

        Their signal is as wide in the layers before them. A few samples cannot tell which of those
        loses most on other inputs, so all get less headroom at once.
        """
        sure = [group for group in self._groups if self._has_sure_peaks(group)]
        wide = [x for group in sure for x in group.sources if x in self._given.own_scales]
        yield from (Remedy(RemedyKind.TIGHT_CHANNELS, source) for source in wide)
        before = set(order(wide))
        for group in sure:
            if not before.isdisjoint(group.sources):
                yield Remedy(RemedyKind.LESS_HEADROOM, group.sources[0], False)

    def _has_sure_peaks(self, group: Group) -> bool:
        # An average has the range of what it averages.
        measured = [x["b"] if is_average(x) else x for x in group.sources]
        has_many_rows = any(self._ranges[x].rows >= _MANY_ROWS for x in measured)
        is_bounded = not self._given.bounded.isdisjoint(group.members)
        return has_many_rows and not is_bounded and not _has_state(group)

    def _has_steady_peak(self, source: Value) -> bool:
        """Tell a computed value that peaks alike in all samples."""
        peaks = self._losses.peaks.get(source, [])
        if source.op not in _RESCALED or len(peaks) < _FEW_PEAKS:
            return False
        return bool(np.median(peaks) >= _STEADY * self._ranges[source].peak)

    def _has_8_bits(self, reader: Value) -> bool:
        is_learned = reader.op == "linear" and reader["groups"] == 1 and not reader["exact"]
        return is_learned and self._quantized.rounding[reader].codes.dtype == np.int8

    def _gain_of_even_columns(self, layer: Value) -> float:
        """Return how much less a layer's weights would lose with columns of one size, if much."""
        if self._scales[layer["x"]].size > 1:
            return 0.0
        rows = layer["weight"][:: ceil_div(len(layer["weight"]), _TRIED_ROWS)]
        energy = self._quantized.statistics.moments[layer["x"]].energy
        columns = weights.column_sizes(weights.column_energy(rows))
        # At so fine a scale, only the weights' errors count.
        fine = np.full(len(columns), np.sqrt(energy.max()) * 1e-12 or 1)
        now, even = (
            weights.noise([(rows, 8)], x, energy) for x in (fine, fine * columns.min() / columns)
        )
        lost = float(self._losses[layer, Cause.OWN].sum())
        return lost * (1 - even / now) if even < now / 2 else 0.0

    def _zoomable(self, table: Value) -> Asymptotes | None:
        is_taken = table in self._given.two_tables or table in self._totals
        return None if is_taken else self._curves.get(table)

    def _gain_of_own_scales(self, source: Value, group: Group) -> float:
        """Return how much of a value's rounding loss lies in channels that could be finer."""
        peaks = self._ranges[source].peaks
        if parts := self._curves.get(source):
            peaks = np.maximum(peaks, parts.least_peaks(self._ranges[source["x"]].peaks))
        lost, scale = self._losses[source, Cause.ROUNDING], self._scales[source]
        if len(peaks) == 1 or len(peaks) != len(lost) or scale.ndim > 1:
            return 0.0
        own = peaks * CHANNEL_HEADROOM / CODE_MAX
        if is_summed(group):
            own = np.maximum(own, scale.max() / NORM_SPREAD)
        finer = np.minimum(power_above(own / scale), 1)
        return float(lost @ (1 - finer**2))


def _has_state(group: Group) -> bool:
    """A state may yet grow past its peak."""
    return any(source.op in ("state", "previous") for source in group.sources)


def cheapest(
    candidates: Sequence[Candidate],
    losses: Losses,
    cost: Callable[[Iterable[Remedy]], float],
    given: Sequence[Remedy],
    is_wanted: Callable[[float, Sequence[Remedy]], bool],
) -> tuple[list[Remedy], float]:
    """Take the candidates that remove most for their cost, one by one.

    `is_wanted` is asked, with the gain so far in decibels, whether the remedies may grow to a list.
    Returns the remedies that are new, and the gain that they promise.
    """
    chosen, total = dict.fromkeys(given), losses.total
    left = {source: float(loss.sum()) for source, loss in losses.items()}

    def removed(candidate: Candidate) -> float:
        return sum(min(left.get(source, 0), most) for source, most in candidate.removes.items())

    def worth(candidate: Candidate) -> float:
        new = [remedy for remedy in candidate.remedies if remedy not in chosen]
        price = cost(new) + _RISK_OF_CLIPPING * any(remedy.may_clip for remedy in new)
        return removed(candidate) / max(price, _NEXT_TO_NOTHING)

    def gain() -> float:
        return float(10 * np.log10(total / max(sum(left.values()), total * 1e-9)))

    offered = list(candidates) if total > 0 else []
    while True:
        remaining = sum(left.values())
        offered = [x for x in offered if not chosen.keys() >= set(x.remedies)]
        noticeable = [x for x in offered if removed(x) > _NOTICEABLE * remaining]
        curable = {source for each in noticeable for source in each.removes}
        if not noticeable or sum(left.get(x, 0) for x in curable) < _WORTHWHILE * remaining:
            return list(chosen)[len(given) :], gain() if total > 0 else 0.0
        best = max(noticeable, key=worth)
        offered.remove(best)
        if is_wanted(gain(), list(chosen | dict.fromkeys(best.remedies))):
            chosen |= dict.fromkeys(best.remedies)
            for source, most in best.removes.items():
                left[source] = max(left.get(source, 0) - most, 0)
