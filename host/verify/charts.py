"""The report's charts, as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: (unit, module, start, end), in cycles.
Span = tuple[str, str, float, float]

UNITS = {"array": "Array", "vector": "Vector unit", "memory": "Memory"}


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` to the pixels from `first` to `last`."""

    low: float
    high: float
    first: float
    last: float

    @classmethod
    def around(cls, values: NDArray[Any], first: float, last: float) -> "Axis":
        low, high = float(values.min()), float(values.max())
        margin = 0.05 * ((high - low) or abs(high) or 1)
        return cls(low - margin, high + margin, first, last)

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.first + share * (self.last - self.first), 1)

    def ticks(self) -> list[float]:
        """Return about five round values."""
        rough = (self.high - self.low) / 7
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(n * decade for n in (1, 2, 5, 10) if n * decade >= rough)
        return [n * step for n in range(math.ceil(self.low / step), int(self.high // step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, label: str, parts: Iterable[str]) -> str:
    opening = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">'
    return f"{opening}{''.join(parts)}</svg>"


def scatter(
    xs: NDArray[Any], ys: NDArray[Any], title: str, reference: str, ideal_slope: int
) -> str:
    """Plot `ys` against the reference's `xs`, with the line on which exact results would lie."""
    x = Axis.around(xs, 64, 470)
    y = Axis.around(np.concatenate([ys, xs * ideal_slope]), 260, 24)
    parts = [_text(64, 14, title, "start"), _text(267, 296, reference)]
    for tick in x.ticks():
        parts += f'<path class="grid" d="M{x(tick)} 24V260"/>', _text(x(tick), 277, f"{tick:g}")
    for tick in y.ticks():
        label = _text(58, y(tick) + 4, f"{tick:g}", "end")
        parts += f'<path class="grid" d="M64 {y(tick)}H470"/>', label
    dots = "".join(f"M{x(a)} {y(b)}h0" for a, b in zip(xs.tolist(), ys.tolist(), strict=True))
    ends = [f"{x(value)} {y(value * ideal_slope)}" for value in (xs.min(), xs.max())]
    parts += f'<path class="dots" d="{dots}"/>', f'<path class="ideal" d="M{"L".join(ends)}"/>'
    return _svg(480, 300, f"{title} against {reference}", parts)


def busy_shares(spans: Sequence[tuple[float, float]], cycles: float, bins: int) -> NDArray[Any]:
    """Return how much of each of `bins` equal stretches of time some span covers."""
    times, busy = [0.0], [0.0]
    for start, end in sorted(spans):
        if end > (start := max(start, times[-1])):
            times += start, end
            busy += busy[-1], busy[-1] + end - start
    return np.diff(np.interp(np.linspace(0, cycles, bins + 1), times, busy)) * bins / cycles


def timeline(spans: Sequence[Span], cycles: float) -> str:
    """Draw a lane for each unit, filled to the share of the time for which it is busy."""
    left, right, height, pitch = 84, 940, 34, 42
    x = Axis(0, cycles, left, right)
    parts = [_text(left - 8, 16, "Layer", "end"), *_layer_strip(spans, x)]
    for row, (unit, label) in enumerate(UNITS.items()):
        base = 30 + row * pitch + height
        shares = busy_shares([span[2:] for span in spans if span[0] == unit], cycles, right - left)
        steps = "".join(
            f"V{base - level}h{len(list(run))}"
            for level, run in groupby(np.rint(shares * height).astype(int).tolist())
        )
        parts += (
            f'<path class="lane" d="M{left} {base}v-{height}H{right}V{base}z"/>',
            f'<path class="{unit}" d="M{left} {base}{steps}V{base}z"/>',
            _text(left - 8, base - 12, label, "end"),
            _text(right + 8, base - 12, f"{shares.mean():.0%}", "start"),
        )
    parts += (_text(x(tick), base + 18, f"{tick:,.0f}") for tick in x.ticks())
    parts.append(_text((left + right) / 2, base + 36, "cycles"))
    return _svg(990, base + 42, "When the array, the vector unit and memory are busy", parts)


def _layer_strip(spans: Sequence[Span], x: Axis) -> Iterable[str]:
    """Yield a box for each stretch that the compute unit spends on one module."""
    computing = sorted((span for span in spans if span[0] != "memory"), key=lambda span: span[2])
    for module, group in groupby(computing, key=lambda span: span[1] or "(model)"):
        run = list(group)
        start, width = x(run[0][2]), round(x(run[-1][3]) - x(run[0][2]), 1)
        if width >= 1:
            box = f'class="span" x="{start}" width="{width}" height="22"'
            yield f"<rect {box}><title>{escape(module)}</title></rect>"
        if width >= 7 * len(module) + 4:
            yield _text(start + width / 2, 16, module)
