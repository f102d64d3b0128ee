"""What a user may choose about an export, checked before any work is done."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from matloom.spec.model.accuracy import TOLERANCE, check_tolerance_value
from matloom.spec.model.graph import Graph
from matloom.support.errors import MatloomError

from .checks.tolerance import Meters
from .quantize.interface import logits_of
from .quantize.remedies import FOR_SMALL_CORES, OF_WEIGHTS, RemedyKind
from .quantize.stage import Widths
from .quantize.sum_width import NARROW_SUM_BITS, check_sum_bits, suits_a_small_core
from .real.arithmetic import stored_weight
from .real.values import Value, identity
from .repair.search import Goal

#: The default tolerance with 4-bit weights, each of which is itself only 22 dB above its error.
_TOLERANCE_IF_PACKED = 10.0
#: That of a model with attention. Whisper-tiny's logits and T5-small's encoder lie at 26 dB, and
#: their texts are PyTorch's. On a few samples that figure varies by several decibels.
_TOLERANCE_WITH_ATTENTION = 20.0


@dataclass(frozen=True)
class ExportOptions:
    """The keywords of `matloom.export_model`, which describes them."""

    wide_weights: bool | str | Iterable[str] = False
    host_fallback: bool = False
    outputs: str | Iterable[str] | None = None
    weight_bits: int = 8
    sum_bits: int | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.weight_bits not in (4, 8):
            raise MatloomError(
                f"weight_bits must be 4 or 8, not {self.weight_bits!r}. For 16 bits, use "
                "wide_weights."
            )
        check_sum_bits(self.sum_bits)
        if self.tolerance is not None:
            check_tolerance_value(self.tolerance)

    def least_accuracy(self, graph: Graph) -> float:
        """Return the bar for the bundle against the user's model, on the calibration."""
        if self.tolerance is not None:
            return float(self.tolerance)
        if self.weight_bits == 4:
            return _TOLERANCE_IF_PACKED
        has_attention = any(node.op == "attention" for node in graph.nodes)
        return _TOLERANCE_WITH_ATTENTION if has_attention else TOLERANCE

    @property
    def least_accuracy_of_calls(self) -> float:
        """The bar for a call against the bundle in real numbers, which has the same weights."""
        return TOLERANCE if self.tolerance is None else min(float(self.tolerance), TOLERANCE)

    def goal(self, values: Sequence[Value], graph: Graph, meters: Meters) -> Goal:
        """Return what a repair aims at, and what it may use, given the model with no remedy."""
        kinds = set(RemedyKind)
        # A model that is good enough for a small core is not taken off it for a few decibels.
        is_good_enough = meters.lowest[0].decibels >= self.least_accuracy(graph)
        stays_small = is_good_enough and suits_a_small_core(values, graph.sum_bits)
        if self.sum_bits == NARROW_SUM_BITS or stays_small:
            kinds = set(FOR_SMALL_CORES)
        if self.weight_bits == 4:
            kinds -= OF_WEIGHTS
        # Only a language model's best tokens matter, and each token takes a read of every weight.
        if self.tolerance is not None or self.weight_bits == 4 or logits_of(values):
            return Goal(kinds, self.least_accuracy(graph))
        return Goal(kinds)

    def widths(self, modules: Sequence[str], values: Sequence[Value]) -> Widths:
        """Return the bits of each layer among `values`. `modules` are the model's own paths."""
        weighted = [value for value in values if stored_weight(value) is not None]
        paths = [*modules, *(value.module for value in weighted)]
        wide = set()
        for pattern in self._patterns():
            covers = _covering(pattern)
            if not any(map(covers, paths)):
                example = next((value.module for value in weighted if value.module), "")
                raise MatloomError(
                    f"wide_weights names {pattern!r}, but the model has no such module. Use a path "
                    f"from model.named_modules(), such as {example!r}."
                )
            wide |= {identity(stored_weight(x)) for x in weighted if covers(x.module)}

        def bits(x: Value) -> int:
            is_wide = x.args.get("exact") or identity(stored_weight(x)) in wide
            return 16 if is_wide else int(self.weight_bits)

        return Widths(bits, self.sum_bits)

    def _patterns(self) -> Iterable[str]:
        if self.wide_weights is True:
            return ["*"]
        if isinstance(self.wide_weights, str):
            return [self.wide_weights]
        return self.wide_weights or ()


def _covering(pattern: str) -> Callable[[str | None], bool]:
    """Return a test of whether a module's path is one that a pattern names, or lies inside one."""
    return lambda path: not pattern or fnmatchcase(f"{path}.", f"{pattern}.*")
