"""Giving the parts of a group scales of their own, where they are in different units.

`channels` serves a tensor that is read as it was computed. This serves the rest: channels that lie
along another axis, pass through a ReLU, a pool or a convolution's windows, or are joined or split.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np

from matloom.spec.model.accuracy import DEAD_SHARE, DEAD_SIZE
from matloom.spec.model.fixed import CODE_MAX

from ..real.broadcasts import squeezed
from ..real.values import Array, Value
from . import weights
from .calibrate import FEWEST_ROWS, Statistics
from .channels import ChannelScales, channel_headroom, covering, writes_channels
from .groups import Group
from .interface import is_input, logits_of
from .parts import Parts
from .ranges import HEADROOM, CodeRanges
from .table_scales import scale_for_tables
from .weights import power_above

#: A quiet part may be louder on other inputs, so a scale of its own must give it two more bits.
_WORTHWHILE_REFINEMENT = 4
#: In front of layers they must cut the error to this share, 3 dB. Taking any gain at all costs 4 dB
#: on a channel that wakes.
_CLEAR_GAIN = 1 / 2


class PartScales:
    """Decides where the parts of a group get their own scales, and what they are."""

    def __init__(
        self,
        values: Sequence[Value],
        statistics: Statistics,
        code_ranges: CodeRanges,
        channels: ChannelScales,
    ) -> None:
        self._statistics, self._code_ranges, self._channels = statistics, code_ranges, channels
        self._logits, self._remedies = logits_of(values), code_ranges.remedies

    def __call__(self, group: Group, chosen: Mapping[Value, Array]) -> dict[Value, Array]:
        """Return new scales for the members of a group, or none if those `chosen` will do."""
        if any(chosen[source].size > 1 for source in group.sources):
            return {}
        if any(x.op == "round" or x in self._logits for x in (*group.sources, *group.readers)):
            return {}
        parts, ranges = self._most_unequal(group)
        if parts.count == 1 or not ranges(HEADROOM).any():
            return {}
        layers = [reader for reader in group.readers if self._channels.folds(reader)]
        if layers and all(x in layers or x.op == "dequantize" for x in group.readers):
            shares = (0.0,) if any(map(self._may_wake, group.sources)) else (0.0, 0.5, 1.0)
            roomy = ranges(channel_headroom(group, self._remedies))
            return self._for_layers(parts, roomy, shares, layers, chosen)
        return self._for_ranges(group, parts, ranges, float(chosen[group.sources[0]]))

    def _most_unequal(self, group: Group) -> tuple[Parts, Callable[[float], Array]]:
        """Return the parts, and their ranges at any headroom.

        Nothing says along which axis an input or an output has its channels, so each is tried.
        """
        ends = [*filter(is_input, group.sources), *_outputs(group)]
        found = []
        for axis in range(-1, -1 - max((1, *(end.rank for end in ends))), -1):
            peaks = {source: self._channel_peaks(source, axis) for source in group.sources}
            layouts = {x: () if each is None else each.shape for x, each in peaks.items()}
            parts = Parts(group, layouts, axis, self._channels.is_shared, self._remedies)
            found.append((parts, partial(self._ranges, parts, peaks)))
        return max(found, key=lambda each: _inequality(each[1](HEADROOM)))

    def _channel_peaks(self, source: Value, axis: int) -> Array | None:
        """Return the peak of each channel of a source that can give each its own scale."""
        if is_input(source):
            extremes = self._statistics.input_extremes[source]
            if -axis > source.rank or extremes.rows(axis) < FEWEST_ROWS:
                return None
            return np.asarray(np.abs(extremes.along(axis)).max(axis=0))
        # A layer's weights tell the sizes of its channels, however few the rows.
        is_known = source.op == "linear" or self._statistics.ranges[source].rows >= FEWEST_ROWS
        if is_known and writes_channels(source, self._remedies):
            return self._code_ranges.peaks(source)
        return None

    def _ranges(self, parts: Parts, peaks: Mapping[Value, Array | None], headroom: float) -> Array:
        ranges = np.zeros(parts.count)
        for source, each in peaks.items():
            own = self._code_ranges.of(source, headroom) if each is None else each * headroom
            np.maximum.at(ranges, parts.of(source), own)
        return ranges

    def _may_wake(self, source: Value) -> bool:
        """Tell features that sum up a whole sample, such as those of a pool.

        Each answers to a few kinds of sample, so its peak says only which kinds the calibration
        had. Scales that follow such peaks clip some 20 of ResNet-50's on each other picture.
        """
        is_layer = source.op == "linear" and not source["exact"]
        if is_input(source) or is_layer or not source.rank:
            return False
        return self._statistics.results(source) == source.shape[-1]

    def _for_layers(
        self,
        parts: Parts,
        ranges: Array,
        shares: Sequence[float],
        layers: Sequence[Value],
        chosen: Mapping[Value, Array],
    ) -> dict[Value, Array]:
        """Try scales that even out the columns of the layers, or the parts, or a little of both.

        A ReLU commutes with any positive factor, so training leaves each hidden unit at some size,
        and its column in the next layer at the inverse. Inputs in different units do the same.
        Each of the `shares` is a trial: 0 evens out only the columns, and 1 only the parts.
        """
        energies, counts = np.zeros((2, parts.count))
        for layer in layers:
            read = np.broadcast_to(squeezed(parts.of(layer["x"])), layer["weight"].shape[1:])
            np.add.at(energies, read, weights.column_energy(layer["weight"]))
            np.add.at(counts, read, 1)
        if not energies.any():
            return {}
        columns = weights.column_sizes(energies / np.maximum(counts, 1))
        ranges = np.where(ranges > 0, ranges, np.median(ranges[ranges > 0]))

        best, to_beat = {}, self._worst_error(layers, chosen) * _CLEAR_GAIN
        for share in shares:
            even = covering(ranges**share / columns ** (1 - share), ranges * (energies > 0))
            scales = parts.spread(np.where(energies > 0, even, ranges / CODE_MAX))
            error = self._worst_error(layers, scales)
            if error < to_beat:
                best, to_beat = scales, error
        return best

    def _worst_error(self, layers: Sequence[Value], scales: Mapping[Value, Array]) -> float:
        return max(self._channels.error([layer], scales[layer["x"]]) for layer in layers)

    def _for_ranges(
        self, group: Group, parts: Parts, ranges: Callable[[float], Array], shared: float
    ) -> dict[Value, Array]:
        """Give each part that is far quieter than the loudest a scale by its own range."""
        tables = [reader for reader in group.readers if reader.op == "table"]
        is_given = any(is_input(x) or x.op in ("state", "previous") for x in group.sources)
        is_remedied = not self._remedies.own_scales.isdisjoint(group.members)
        if not is_given and not is_remedied and group.readers != _outputs(group):
            # Inside a model a quiet channel may wake, so only what a table reads is set apart.
            looked_up = [parts.of(table["x"]).flat[0] for table in tables]
            apart = {x: np.isin(parts.of(x), looked_up) for x in group.sources}
            for source in group.sources:
                parts.unite(source, ~apart[source])
        ranges = cache(ranges)

        def scale_of(part: int, headroom: float) -> float:
            return float(power_above(ranges(headroom)[part] / CODE_MAX))

        headroom = self._remedies.headroom(group.sources, HEADROOM)
        usual = max(shared, ranges(headroom).max() / CODE_MAX)
        own = power_above(ranges(channel_headroom(group, self._remedies)) / CODE_MAX)
        is_live = _are_live(ranges(1.0))
        scales = np.where(is_live & (own * _WORTHWHILE_REFINEMENT <= usual), own, usual)
        tables = [table for table in tables if not self._remedies.reads_channels(table)]
        for part in {int(parts.of(table["x"]).flat[0]) for table in tables}:
            if is_live[part]:
                its = [table for table in tables if parts.of(table["x"]).flat[0] == part]
                plain, scale_at = (
                    list(filter(self._remedies.is_one_table, its)),
                    partial(scale_of, part),
                )
                scales[part] = scale_for_tables(plain, scale_at, self._statistics, headroom)
        return parts.spread(scales) if scales.min() * _WORTHWHILE_REFINEMENT <= shared else {}


def _outputs(group: Group) -> list[Value]:
    return [reader for reader in group.readers if reader.op == "dequantize"]


def _are_live(peaks: Array) -> Array:
    """Tell the parts that count in the measure of error. Training leaves a few all but zero."""
    is_dead = (peaks > 0) & (peaks < DEAD_SIZE * min(np.median(peaks), 1.0))
    are_few = np.count_nonzero(is_dead) <= DEAD_SHARE * len(peaks)
    return np.asarray((peaks > 0) & ~(is_dead & are_few))


def _inequality(ranges: Array) -> float:
    live = ranges[ranges > 0]
    return float(live.max() / live.min()) if live.size else 1.0
