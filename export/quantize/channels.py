"""Giving each channel of an activation a scale of its own, where that is more accurate.

Where no layer reads it, each channel's scale follows its own peak. That is worth 5 dB on MiniLM and
10 dB on distilgpt2, whose residual streams have a few enormous channels.

A linear layer takes its input's scales into the columns of its weights before they are rounded.
Activations have 16 bits and weights 8, so it pays to choose scales that *equalize* the columns,
though some channels then use only a part of their codes.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from matloom.spec.core.stream import ceil_div
from matloom.spec.model.catalog import OPERATORS, Scaling
from matloom.spec.model.fixed import CODE_MAX

from ..real import views
from ..real.arithmetic import stored_weight, stored_weights
from ..real.values import Array, Value, identity
from . import weights
from .calibrate import ENOUGH_ROWS, Statistics
from .groups import Group
from .interface import is_input
from .ranges import HEADROOM, CodeRanges
from .remedies import Remedies
from .weights import power_above

#: One channel's peak is less certain than a whole tensor's, so it gets two more bits of room.
#: They are worth 9 dB on a gated residual block.
CHANNEL_HEADROOM = 4 * HEADROOM
#: What `TIGHT_CHANNELS` leaves a channel: as much as `LESS_HEADROOM` leaves a whole tensor.
TIGHT_HEADROOM = HEADROOM / 2
#: `normalize` weighs channels by their squared scales in 15 bits, and 128**2 is the most that fits.
NORM_SPREAD = 128.0
#: The core reads a record for each scale, so scales for each channel must give one a whole bit.
_WORTHWHILE_REFINEMENT = 2

#: For the same reason, in front of a layer they must cut its squared error to this share: 1 dB.
_CLEAR_GAIN = 0.8
#: The error is a mean over a layer's rows, and this many of them give it closely enough.
_TRIED_ROWS = 128

#: A channel's peak is rare if it is past this multiple of the median; chance alone stays below it.
#: Making room for such peaks is worth 2 dB on SmolLM2.
_RARE_PEAK = 4

#: The operators that can take a scale for each channel of their operands.
_READ_CHANNELS = ("add", "mul", "affine", "normalize", "dequantize")


class ChannelScales:
    """Decides where the channels of an activation get their own scales, and what they are."""

    def __init__(
        self,
        values: Sequence[Value],
        statistics: Statistics,
        code_ranges: CodeRanges,
        bits: Callable[[Value], int],
    ) -> None:
        self._statistics, self._code_ranges = statistics, code_ranges
        self._bits, self._remedies = bits, code_ranges.remedies
        self._weight_uses = stored_weights(values)

    def is_shared(self, value: Value) -> bool:
        """Tell whether other operators use this one's weights. They are then stored once."""
        if value.args.get("exact"):
            return False
        return self._weight_uses[identity(stored_weight(value))] > 1

    def folds(self, value: Value) -> bool:
        """Tell a layer whose weights can take on the scales of its input's channels."""
        return _is_learned_layer(value) and not self.is_shared(value)

    def for_group(self, group: Group, uniform: float) -> Array | float:
        """Return a scale for each channel if that is possible and helps, or else `uniform`."""
        if not self._allows_channels(group):
            return uniform
        peaks = self._code_ranges.peaks(group.sources[0])
        if not peaks.any():
            return uniform
        if any(map(_is_learned_layer, group.readers)):
            return self._for_layers(group, peaks, uniform)
        return self._for_peaks(group, peaks, uniform)

    def _allows_channels(self, group: Group) -> bool:
        source, *others = group.sources
        if others or not writes_channels(source, self._remedies):
            return False
        if not all(views.keeps_channels(view) for view in group.members if view is not source):
            return False
        return all(self._reads_channels(reader, group) for reader in group.readers)

    def _reads_channels(self, reader: Value, group: Group) -> bool:
        if reader.op == "matmul":
            # The first operand's channels are summed, with no weights to take their scales.
            return reader["a"] not in group.members
        if reader.op == "linear":
            return not self.is_shared(reader) and reader["groups"] == 1
        return reader.op in _READ_CHANNELS or self._remedies.reads_channels(reader)

    def _for_peaks(self, group: Group, peaks: Array, uniform: float) -> Array | float:
        """Give each channel a scale by its own peak, where no layer reads the group."""
        source, live = group.sources[0], peaks[peaks > 0]
        if self._statistics.ranges[source].rows < ENOUGH_ROWS:
            return uniform
        if is_input(source) or all(reader.op == "dequantize" for reader in group.readers):
            return uniform  # Those may have units of their own, which `part_scales` sees to.
        # A quiet channel may wake. So none is finer than the median one, unless that loses much.
        expected = np.maximum(peaks, np.median(live))
        if not self._remedies.own_scales.isdisjoint(group.members):
            expected = np.where(peaks > 0, peaks, expected)
        scale = expected * channel_headroom(group, self._remedies) / CODE_MAX
        if self._remedies.tight_channels.isdisjoint(group.members) or is_summed(group):
            scale = _fit_to_readers(scale, group, uniform)
        else:  # A power of two would give back up to a bit.
            scale = np.minimum(scale, uniform)
        return scale if scale.min() * _WORTHWHILE_REFINEMENT < uniform else uniform

    def _for_layers(self, group: Group, peaks: Array, uniform: float) -> Array | float:
        """Try scales that even out the columns of the layers that read the group."""
        layers = [reader for reader in group.readers if _is_learned_layer(reader)]
        energy = self._input_energy(layers[0])
        column_energies = [weights.column_energy(layer["weight"]) for layer in layers]
        if not np.any(column_energies) or not energy.any():
            return uniform
        columns = weights.column_sizes(np.mean(column_energies, axis=0))

        best: Array | float = uniform
        to_beat = self.error(layers, np.asarray(uniform)) * _CLEAR_GAIN
        for sizes in self._column_sizes(layers[0], columns, peaks):
            scale = _fit_to_readers(covering(sizes / columns, peaks * HEADROOM), group, uniform)
            error = self.error(layers, scale)
            if error < to_beat:
                best, to_beat = scale, error
        return best

    def error(self, layers: Sequence[Value], scale: Array) -> float:
        """Return the relative squared error of layers that read one input at this scale."""
        energy = self._input_energy(layers[0])
        tried = [self._some_rows(layer) for layer in layers]
        return weights.noise(tried, np.broadcast_to(scale, energy.shape), energy)

    def _column_sizes(self, layer: Value, columns: Array, peaks: Array) -> Iterator[Array]:
        """Yield the sizes that a layer's columns might be given, starting with equal ones.

        A larger column is rounded more finely, and its channel of the input more coarsely. Each
        candidate enlarges the columns of the loud channels by some power of their excess.
        """
        yield np.ones(1)  # Every column uses the weights' whole range.
        if self._statistics.moments[layer["x"]].rows < ENOUGH_ROWS:
            return
        # The channels that contribute most also multiply their weights' errors most.
        usual = _excess(np.sqrt(self._input_energy(layer)) * columns, 1)
        yield usual**0.25
        yield usual**0.5
        # A channel with rare peaks would otherwise decide the input's range for all the others.
        rare = _excess(peaks * columns, _RARE_PEAK)
        if rare.max() > 1:
            for power in (0.25, 0.5, 1.0):
                yield np.maximum(usual**0.25, rare**power)

    def _input_energy(self, layer: Value) -> Array:
        """Return what multiplies the weights' errors. A bias takes back the part of the mean."""
        moments = self._statistics.moments[layer["x"]]
        return moments.spread if layer["bias"].any() else moments.energy

    def _some_rows(self, layer: Value) -> tuple[Array, int]:
        """Return enough of a layer's weights to try scales on, and their bits."""
        stride = ceil_div(len(layer["weight"]), _TRIED_ROWS)
        return layer["weight"][::stride], self._bits(layer)


def _is_learned_layer(value: Value) -> bool:
    """Tell a linear layer of the model's own from one that defines an operator, such as a sum.

    A grouped layer is left out too: the steps of its own rows even out its channels.
    """
    return value.op == "linear" and not value["exact"] and value["groups"] == 1


def writes_channels(source: Value, remedies: Remedies) -> bool:
    """Tell an operator that can give each place of its last axis a scale."""
    width = source.shape[-1] if source.rank else 1
    if not isinstance(width, int) or width <= 1:
        return False
    if remedies.writes_channels(source):
        return True
    rescales = source.op in OPERATORS and OPERATORS[source.op].scaling is Scaling.RESCALES
    is_given = is_input(source) or source.op in ("state", "previous")
    return is_given or (rescales and source.op != "softmax")


def channel_headroom(group: Group, remedies: Remedies) -> float:
    return CHANNEL_HEADROOM if remedies.tight_channels.isdisjoint(group.members) else TIGHT_HEADROOM


def covering(proportions: Array, ranges: Array) -> Array:
    """Return the finest scales in these proportions that give every channel its range."""
    return np.asarray(proportions * np.max(ranges / proportions) / CODE_MAX)


def is_summed(group: Group) -> bool:
    """Tell a group whose channels a norm or a mean adds up, with no learned weights."""
    return any(reader.op == "normalize" or reader.args.get("exact") for reader in group.readers)


def _fit_to_readers(scale: Array, group: Group, uniform: float) -> Array:
    """Limit the scales of a group's channels to those that all its readers can use."""
    layers = [reader for reader in group.readers if _is_learned_layer(reader)]
    input_of_layers = group.sources[0].op == "quantize" and len(layers) == len(group.readers)
    if not input_of_layers:
        # No other reader may lose by it, and nor may whoever compares this tensor with PyTorch's.
        scale = np.minimum(scale, uniform)
    # A norm or a sum must undo the scales exactly, which it can for powers of two.
    summed = is_summed(group)
    if summed or not layers:
        scale = uniform * power_above(scale / uniform)
    if summed:
        scale = np.maximum(scale, uniform / NORM_SPREAD)
    return scale


def _excess(sizes: Array, margin: float) -> Array:
    """Return how many times each size exceeds `margin` times the median, or 1 if it does not."""
    return np.asarray(np.maximum(sizes / (margin * np.median(sizes[sizes > 0])), 1))
