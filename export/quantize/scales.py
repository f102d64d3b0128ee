"""Choosing the real value of one code, its scale, for every activation.

1. `groups` gathers the values that must share a scale, since no code changes between them.
2. Each group gets one scale that covers its `ranges`, or a finer one from `table_scales`.
3. `channels` turns that into a scale for each channel, where every reader allows it and it helps.
4. `part_scales` does the same for channels along other axes, and through ReLUs, joins and splits.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from matloom.spec.model.fixed import CODE_MAX

from ..real.values import Array, Value, users
from . import lookups
from .calibrate import Statistics
from .channels import ChannelScales
from .groups import Group, groups, keeps_codes
from .part_scales import PartScales
from .parts import keeps_scales
from .ranges import HEADROOM, CodeRanges
from .remedies import Remedies
from .table_scales import scale_for_tables
from .weights import power_above


class Scales:
    """The scale of each activation: one number, or an array that broadcasts against it."""

    def __init__(
        self,
        values: Sequence[Value],
        statistics: Statistics,
        bits: Callable[[Value], int],
        remedies: Remedies,
    ) -> None:
        """`values` are in the order of computation, and `bits` gives a layer's weights' width."""
        readers = self._readers = users(values)
        self._statistics, self.remedies = statistics, remedies
        self._scales: dict[Value, Array] = {}
        self._code_ranges = CodeRanges(statistics, readers, self._scales, remedies)
        self._channels = ChannelScales(values, statistics, self._code_ranges, bits)
        for_parts = PartScales(values, statistics, self._code_ranges, self._channels)

        # A group that extends through ReLUs has its turn once all its members have scales.
        wider = groups(values, lambda value: keeps_codes(value) or keeps_scales(value))
        wider_group = {member: group for group in wider for member in group.members}
        for group in groups(values):
            scale = np.asarray(self._choose(group))
            self._scales.update(dict.fromkeys(group.members, scale))
            whole = wider_group[group.members[0]]
            is_complete = all(member in self._scales for member in whole.members)
            is_settled = self._is_rounded(whole) or not remedies.bounded.isdisjoint(whole.members)
            if is_complete and not is_settled:
                self._scales.update(for_parts(whole, self._scales))

    def __getitem__(self, value: Value) -> Array:
        return self._scales[value]

    def is_shared(self, value: Value) -> bool:
        """Tell whether other operators use this one's weights. They are then stored once."""
        return self._channels.is_shared(value)

    def _choose(self, group: Group) -> Array | float:
        if any(reader.op == "round" for reader in group.readers):
            return 1.0  # Becoming a code then does the rounding.
        if all(source.op == "round" for source in group.sources):
            return lookups.ROUNDED_SCALE
        if self._is_rounded(group):
            return self._before_rounding(group)

        if not self.remedies.bounded.isdisjoint(group.members):
            return self._range(group, HEADROOM) / CODE_MAX or 1.0

        tables = [reader for reader in group.readers if reader.op == "table"]
        is_mask = all(source.args.get("role") == "mask" for source in group.sources)
        # The gains of an `add` have 15 bits, so its operands' steps must not be far apart.
        if is_mask and not any(reader.op in ("table", "add") for reader in group.readers):
            return 1.0
        headroom = self.remedies.headroom(group.sources, HEADROOM)
        if plain := list(filter(self.remedies.is_one_table, tables)):
            return scale_for_tables(
                plain, partial(self._uniform, group), self._statistics, headroom
            )

        uniform = self._uniform(group, headroom)
        for reader in group.readers:
            # A row that is joined to a later value has no scale yet.
            if _centres(reader) and group.sources == [reader["b"]] and reader["a"] in self._scales:
                return self._for_mean(reader, uniform)
        return self._channels.for_group(group, uniform)

    def _is_rounded(self, group: Group) -> bool:
        """Tell a group that is only scaled, and then rounded to a grid of the model's own."""
        return bool(group.readers) and all(
            reader.op == "affine"
            and reader["gain"].size == 1
            and reader["gain"].all()
            and all(user.op == "round" for user in self._readers[reader])
            for reader in group.readers
        )

    def _before_rounding(self, group: Group) -> float:
        """Return the scale at which the fewest values tip to the next level of that grid."""
        first, *others = group.readers
        step, uniform = 1 / abs(first["gain"].item()), self._uniform(group, HEADROOM)
        if others or first["bias"].any():  # A value on the grid, or halfway, must stay there.
            return float(step * power_above(uniform / step))
        # With an odd number of codes to a step, no code lies across the border of two levels. With
        # one more than a multiple of 4, an input's tie also goes to the even level.
        codes = (step // uniform - 1) // 4 * 4 + 1
        return step / codes if codes > 0 else uniform

    def _for_mean(self, centring: Value, uniform: float) -> float:
        """Return a scale that holds the mean of equal codes exactly: a norm magnifies any rest."""
        steps = self._scales[centring["a"]] * np.abs(centring["gain_a"] / centring["gain_b"])
        # At the largest of these steps it has its row's own range, which no mean can leave.
        return float(min(steps.min() * power_above(uniform / steps.min()), steps.max()))

    def _uniform(self, group: Group, headroom: float) -> float:
        """Return one scale for a whole group."""
        # A group that was always zero is taken to peak at 1.
        scale = (self._range(group, headroom) or headroom) / CODE_MAX
        # Values that are all multiples of a power of two, such as pixels, can be held exactly.
        grid = min(self._statistics.ranges[source].grid for source in group.sources)
        if grid and self._range(group, headroom=1.0) <= grid * (CODE_MAX + 1):
            return min(float(power_above(scale)), grid)
        return scale

    def _range(self, group: Group, headroom: float) -> float:
        return max(self._code_ranges.of(source, headroom) for source in group.sources)


def _centres(value: Value) -> bool:
    """Tell an `add` that takes from each row its own mean."""
    if value.op != "add" or value["b"].op != "linear" or value["b"]["x"] != value["a"]:
        return False
    total = value["b"]
    if not total["exact"] or len(total["weight"]) > 1 or total["bias"].any():
        return False
    shares = total["weight"] * total["gain"] * value["a"].shape[-1]
    cancels = np.allclose(shares * value["gain_b"], -value["gain_a"], atol=0)
    return bool(cancels and value["gain_a"].all())
