"""The range of each activation: the largest magnitude that its codes must hold.

For most that is the calibration's peak times a *headroom*. For some, the operator itself gives a
bound, or the calibration's peak is known to be too low.
"""

from collections.abc import Mapping

import numpy as np

from matloom.spec.model.fixed import CODE_MAX, CODE_MIN, EXP_STEP

from ..real import views
from ..real.arithmetic import weighed
from ..real.squares import largest_total
from ..real.values import Array, Uses, Value
from . import lookups
from .calibrate import ENOUGH_ROWS, Statistics, is_average
from .remedies import Remedies

#: The usual headroom. It costs 2 of the 16 bits, and leaves an activation some 78 dB above its
#: rounding. Without it, unseen inputs cost a trained network 11 to 30 dB.
HEADROOM = 4.0

#: A rounded embedding may pass the table's largest entry by one step in 127. That would be counted
#: as a saturation, and make the driver measure the call.
_EMBEDDING_MARGIN = 1.01
#: From this many entries on, a typical probability is under 32 codes of the range 0 to 1. Such a
#: softmax gets its range from the calibration, which is worth 14 dB on 4,096 entries.
_LONG_SOFTMAX = 1024
#: Its peak is exponential in its input, so it gets this much more headroom. That is worth 14 dB on
#: scores of twice the calibration's.
_SOFTMAX_MARGIN = 16
#: The weights of a norm's mean over thousands of steps would be a code or two of the range 0 to 1,
#: so uneven that wav2vec2 could fall to 25 dB. They get room for a sequence this much shorter.
_TIMES_SHORTER = 1024
#: Attention's scores grow with the distance between positions: at 1,024 tokens distilgpt2's are six
#: times those of a sentence. They get this much more headroom, up to a range of this many nats,
#: whose step still leaves each probability 53 dB above its error.
_SCORE_MARGIN, _MOST_SCORES = 4, 256
#: A score this far below its row's peak has a probability of code 0.
_VANISHING_DISTANCE = -CODE_MIN * EXP_STEP
#: A table's result may take this much more headroom. On an exponential, having none costs 28 dB
#: by clipping, and having no limit 49 dB by rounding.
_TABLE_MARGIN = 8.0
#: Room above a bound, for the rounding of the terms of a sum and of their weights.
_BOUND_MARGIN = 1.002
#: The range of a layer that is always zero. It must be positive, and coarsen nothing in its group.
_NEGLIGIBLE = 1e-12
#: From few rows, a layer's peak is raised to two standard deviations, which most samples are
#: within. Otherwise two results that happen to be small ruin all others.
_UNTRUSTED_DEVIATIONS = 2.0
#: From enough rows, it is raised to this share of one. Rounding 8-bit weights errs by some 1/200 of
#: one, and sums that cancel on the calibration need room for that. It is worth 19 dB on such sums.
_TRUSTED_DEVIATIONS = 1 / 32
#: The peak of an `add` is at least 1/256 of an operand's range, which is this many of its steps.
#: That is worth 36 dB on a difference of two sensors that agreed throughout the calibration.
_OPERAND_STEPS = CODE_MAX / 256


class CodeRanges:
    """Tells the range of each value that computes codes."""

    def __init__(
        self,
        statistics: Statistics,
        readers: Uses,
        chosen: Mapping[Value, Array],
        remedies: Remedies,
    ) -> None:
        """`chosen` holds the scales so far. It grows as the caller works through the graph."""
        self._statistics, self._readers, self._chosen = statistics, readers, chosen
        self.remedies = remedies

    def of(self, source: Value, headroom: float) -> float:
        """Return a value's range. `headroom` multiplies whatever part of it is only a sample."""
        peak = self._statistics.ranges[source].peak
        if source in self.remedies.bounded:
            return self._bound(source) * _BOUND_MARGIN
        match source.op:
            case "constant":
                return peak
            case "embedding":
                # Any id may come, not only those of the calibration.
                largest = np.abs(source["table"]).max() * np.abs(source["gain"]).max()
                return float(largest * _EMBEDDING_MARGIN)
            case "softmax" if _is_long(source):
                return min(1.0, peak * _SOFTMAX_MARGIN * headroom)
            case "softmax":
                return 1.0
            case "normalize" if not isinstance(source.shape[-1], int):
                # The shorter the row, the larger each share of it, up to the whole.
                return float(np.abs(source["gain"]).max() * _BOUND_MARGIN)
            case "quantize" if _is_bias(source):
                return self._of_bias(source, headroom)
            case "add" if _is_bias(bias := views.beneath(source["b"])):
                # The host clips the bias at its lowest code, which a power of two may put lower.
                clipped_at = 2 * self._of_bias(bias, headroom)
                if bias in self._chosen:
                    clipped_at = float(self._chosen[bias]) * CODE_MAX
                return clipped_at + self._peak_of_scores(source) * headroom
            case "quantize" if source["role"] == "centring":
                return min(peak * _TIMES_SHORTER, 1.0)
            case "quantize" if source["role"] not in ("input", "data"):
                # A mask, or the weights of a mean, are at most 1.
                return peak * headroom if peak > 1 else 1.0
            case "matmul" if softmax := self._softmax_of(source):
                usual = peak * headroom
                affordable = _MOST_SCORES / (np.abs(softmax["gain"]).max() or 1)
                return float(max(usual, min(usual * _SCORE_MARGIN, affordable)))
            case "table" if not self.remedies.writes_channels(source):
                return self._of_table(source, headroom)
            case "linear" if not source["weight"].any() and not source["bias"].any():
                return _NEGLIGIBLE
        return float(self.peaks(source).max() * headroom)

    def _bound(self, value: Value) -> float:
        """Return the most that a square, or a sum of squares, can be on any codes."""
        if any(value in total.squares for total in self.remedies.bands.values()):
            return lookups.largest_result(value["formula"], float(self._chosen[value["x"]].max()))
        return largest_total(value, self._of_term)

    def _of_term(self, term: Value) -> float:
        if term in self._chosen:
            return float(self._chosen[term]) * CODE_MAX
        return self._bound(term) * _BOUND_MARGIN  # It is joined to a later value.

    def _softmax_of(self, scores: Value) -> Value | None:
        """Return the softmax over a free length that alone reads a product, past any views."""
        readers = self._readers.get(scores, [])
        if len(readers) != 1:
            return None
        (reader,) = readers
        if reader.op in views.VIEWS:
            return self._softmax_of(reader)
        return reader if reader.op == "softmax" and not isinstance(reader.shape[-1], int) else None

    def _of_bias(self, bias: Value, headroom: float) -> float:
        """A bias is never positive. The host clips it where no score can make up for it."""
        scores = max(self._peak_of_scores(reader) for reader in self._readers[bias])
        return _VANISHING_DISTANCE + 2 * scores * headroom

    def _peak_of_scores(self, reader: Value) -> float:
        """Return the peak of what a bias is added to, by this reader or past its views."""
        if reader.op != "add":
            return max(self._peak_of_scores(later) for later in self._readers[reader])
        scores = self._statistics.ranges[views.beneath(reader["a"])]
        return float(scores.peak * np.abs(reader["gain_a"]).max())

    def _of_table(self, table: Value, headroom: float) -> float:
        """A table counts no saturation, so it covers its function on every code, if it can."""
        x, peak = table["x"], self._statistics.ranges[table].peak
        usual_step = np.abs(self._statistics.sample(x)).max() * HEADROOM / CODE_MAX
        step = float(np.max(self._chosen.get(x, usual_step)))
        largest = lookups.largest_result(table["formula"], step)
        is_counted = self.remedies.counts_saturations(table)
        affordable = (peak or 1) * headroom * (1 if is_counted else _TABLE_MARGIN)
        largest *= _BOUND_MARGIN if is_counted else 1
        return max(peak, min(largest, affordable))

    def peaks(self, source: Value) -> Array:
        """Return each channel's peak, raised where the calibration's may be too low."""
        seen = self._statistics.ranges[source].peaks
        if is_average(source):
            # A short sequence, or a sharp attention, passes its operand through.
            least = self._statistics.ranges[source["b"]].peaks * np.abs(source["gain"])
        elif source.op == "linear":
            least = self._least_sums(source)
        elif self.remedies.writes_channels(source):
            operand = self._statistics.ranges[source["x"]]
            least = self.remedies.zooms[source].least_peaks(operand.peaks)
        elif source.op == "add":
            step_a = self._chosen.get(source["a"], 0) * np.abs(source["gain_a"])
            step_b = self._chosen.get(source["b"], 0) * np.abs(source["gain_b"])
            least = np.maximum(step_a, step_b) * _OPERAND_STEPS
        else:
            return seen
        return np.asarray(np.maximum(seen, least))

    def _least_sums(self, layer: Value) -> Array:
        """Return a floor for a layer's peaks, from what its sums would be on unrelated channels."""
        moments = self._statistics.moments[layer["x"]]
        # A few sums may all be small by luck, and a mean of centred values is zero by design.
        if self._statistics.ranges[layer].rows < ENOUGH_ROWS or layer["exact"]:
            energy, deviations = moments.energy, _UNTRUSTED_DEVIATIONS
        else:
            energy, deviations = moments.spread, _TRUSTED_DEVIATIONS
        variance = weighed(layer, np.square(layer["weight"]), energy)
        return np.asarray(np.sqrt(variance) * np.abs(layer["gain"]) * deviations)


def _is_bias(value: Value) -> bool:
    """Tell a value that the host prepares from positions, to be added to attention's scores."""
    return value.args.get("role") == "bias"


def _is_long(softmax: Value) -> bool:
    length = softmax.shape[-1]
    return isinstance(length, int) and length >= _LONG_SOFTMAX
