"""The dearer ways in which an operator can be quantized. `repair` chooses who gets them."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..real.asymptotes import Asymptotes, Form
from ..real.squares import SumOfSquares
from ..real.values import Value


class RemedyKind(enum.Enum):
    """Each is named as a report has it."""

    WIDE_WEIGHTS = "16-bit weights"
    SECOND_ROWS = "second rows of weights for its worst outputs"
    OWN_SCALES = "a scale for each channel"
    ZOOM = "a table of only the range in which it bends"
    CLIPPED_CHANNELS = "each channel clipped to that range"
    TWO_TABLES = "a finer table near zero"
    BANDS = "its sum of squares at several scales"
    WIDE_FILTERS = "16-bit weights, since their error would drown its faint results"
    LESS_HEADROOM = "half the usual headroom"
    TIGHT_CHANNELS = "a range of twice its own peak for each channel"


OF_WEIGHTS = frozenset({RemedyKind.WIDE_WEIGHTS, RemedyKind.SECOND_ROWS})
#: Those that a core without the vector unit, and with 8-bit weights, can run.
FOR_SMALL_CORES = frozenset({RemedyKind.OWN_SCALES, RemedyKind.ZOOM, RemedyKind.CLIPPED_CHANNELS})


class Remedy(NamedTuple):
    kind: RemedyKind
    value: Value
    #: The rows of `SECOND_ROWS`, the `Asymptotes` of a `ZOOM`, or the `SumOfSquares` of `BANDS`.
    #: Of `LESS_HEADROOM`, whether that risks no wrong answer.
    detail: Any = None

    @property
    def may_clip(self) -> bool:
        """Whether it takes no time, but leaves a loud input less room."""
        is_tighter = self.kind in (RemedyKind.LESS_HEADROOM, RemedyKind.TIGHT_CHANNELS)
        return is_tighter and not self.detail


class Remedies:
    """Some remedies, as the steps of quantization look them up."""

    def __init__(self, remedies: Iterable[Remedy] = ()) -> None:
        self.all = tuple(dict.fromkeys(remedies))

        def of(kind: RemedyKind) -> dict[Value, Any]:
            return {each.value: each.detail for each in self.all if each.kind is kind}

        self.second_rows: dict[Value, tuple[int, ...]] = of(RemedyKind.SECOND_ROWS)
        self.own_scales = set(of(RemedyKind.OWN_SCALES))
        self.zooms: dict[Value, Asymptotes] = of(RemedyKind.ZOOM)
        self._clipped = set(of(RemedyKind.CLIPPED_CHANNELS))
        self.less_headroom = set(of(RemedyKind.LESS_HEADROOM))
        self.tight_channels = set(of(RemedyKind.TIGHT_CHANNELS))
        self.two_tables = set(of(RemedyKind.TWO_TABLES))
        self.bands: dict[Value, SumOfSquares] = of(RemedyKind.BANDS)
        #: The values whose range is the most that they can be, so that no band of them saturates.
        self.bounded = {value for total in self.bands.values() for value in total.members}
        # In front of a logarithm, the smallest weight of a filter counts as much as the largest.
        self.wide_weights = {value for value in self.bounded if value.op == "linear"}
        self.wide_weights |= {*of(RemedyKind.WIDE_WEIGHTS), *of(RemedyKind.WIDE_FILTERS)}

    @property
    def need_vector_unit(self) -> bool:
        multiplies = any(parts.form is Form.GATED for parts in self.zooms.values())
        return bool(multiplies or self.two_tables or self.bands)

    def is_one_table(self, value: Value) -> bool:
        """Tell a table whose segments are spread over the whole range of its operand."""
        is_remedied = value in self.zooms or value in self.two_tables or value in self.bands
        return value.op == "table" and not is_remedied

    def counts_saturations(self, table: Value) -> bool:
        """Tell a function that ends in a sum or a product, and not in a table."""
        if table in self.zooms:
            return self.zooms[table].form is not Form.FLAT
        return table in self.two_tables or table in self.bands

    def headroom(self, sources: Iterable[Value], usual: float) -> float:
        """Return the headroom of the scale that some values share."""
        return usual if self.less_headroom.isdisjoint(sources) else usual / 2

    def reads_channels(self, reader: Value) -> bool:
        """Tell a table that can take a scale for each channel of its operand."""
        return reader in self._clipped

    def writes_channels(self, source: Value) -> bool:
        """Tell a table that can give each channel of its result a scale."""
        return source in self.zooms and source in self.own_scales
