"""The quantizing stage of an export: from the real graph to nodes in integers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TextIO

from matloom.spec.model.graph import Curve, Layer, Ref

from ..real.arithmetic import stored_weight
from ..real.evaluate import Dimensions, Inputs
from ..real.simplify import Rewriter
from ..real.values import Value, identity, order
from .calibrate import Statistics
from .curves import curves_of
from .emit import Emitter
from .language import prepare_language_model
from .layers import layers_of
from .remedies import Remedies
from .rounding import Rounding
from .scales import Scales


@dataclass(frozen=True)
class Widths:
    """The numbers of bits that the user asked for."""

    #: Of the weights of a layer or an embedding.
    weight_bits: Callable[[Value], int]
    #: Of every layer's sums. None leaves it to `sum_width`.
    sum_bits: int | None


@dataclass(frozen=True)
class Quantized:
    """The parts of a `Graph` that hold numbers."""

    #: Those of the real graph, in the order of computation.
    values: Sequence[Value]
    statistics: Statistics
    #: Has the nodes, and the reference that stands for each real value. It takes further nodes.
    emitter: Emitter
    #: One for each of the real graph's outputs that is no `put`.
    outputs: Sequence[Ref]
    scales: Scales
    rounding: Rounding
    layers: tuple[Layer, ...]
    curves: Mapping[str, Curve]


class Quantizer:
    """Calibrates once, on `steps`, and can then quantize the model with any remedies."""

    def __init__(
        self,
        real: Rewriter,
        steps: Sequence[Inputs],
        dimensions: Dimensions,
        widths: Widths,
        progress: TextIO,
    ) -> None:
        """A bar shows on `progress`, if that is a terminal."""
        self._real, self._steps, self._dimensions = real, steps, dimensions
        self._widths, self._progress = widths, progress
        self._language = prepare_language_model(real, steps, dimensions, widths.weight_bits)
        self.values = order(real.outputs)
        self.statistics = Statistics(real.outputs, steps, dimensions)
        self._last_rounding: Rounding | None = None

    def __call__(self, remedies: Remedies) -> Quantized:
        """Choose the scales, round the weights and write the nodes."""
        values, statistics, dimensions = self.values, self.statistics, self._dimensions
        wide = {identity(stored_weight(value)) for value in remedies.wide_weights}

        def bits(value: Value) -> int:
            is_wide = wide and identity(stored_weight(value)) in wide
            if is_wide:
                return 16
            asked = self._widths.weight_bits(value)
            return self._language.bits(value, asked) if self._language else asked

        scales = Scales(values, statistics, bits, remedies)
        rounding = Rounding(values, statistics, scales, bits, self._widths.sum_bits, self._language)
        if self._last_rounding:
            rounding.take_over(self._last_rounding)
        rounding.sweep(self._steps, dimensions, self._progress)
        self._last_rounding = rounding

        emitter = Emitter(values, statistics, scales, dimensions, rounding)
        for value in values:
            emitter.add(value)
        outputs = [emitter.output(value) for value in self._real.outputs if value.op != "put"]
        layers = layers_of(self._real, emitter, scales)
        roundings = {emitter.refs[value].name for value in values if value.op == "round"}
        curves = curves_of(emitter.nodes, emitter.lookups, roundings)
        return Quantized(values, statistics, emitter, outputs, scales, rounding, layers, curves)
