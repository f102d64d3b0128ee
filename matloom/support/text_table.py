"""Tables that print well in a terminal and in a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from numbers import Integral


@dataclass(frozen=True)
class TextTable:
    """Columns that start with a digit in every row are aligned right, the others left."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def _cells(self) -> list[list[str]]:
        return [[_text(cell) for cell in row] for row in self.rows]

    def _numeric(self) -> list[bool]:
        columns = zip(*self._cells(), strict=True) if self.rows else [()] * len(self.header)
        return [
            all(c.lstrip("+-")[:1] in "0123456789" or c == "inf" for c in col) for col in columns
        ]

    def __str__(self) -> str:
        lines = ([list(self.header)] if self.header else []) + self._cells()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.rjust if numeric else str.ljust for numeric in self._numeric()]
        body = [
            "  ".join(pad(c, w) for pad, c, w in zip(pads, line, widths, strict=True)).rstrip()
            for line in lines
        ]
        return "\n".join(([self.title] if self.title else []) + body)

    def _repr_html_(self) -> str:
        sides = ["right" if numeric else "left" for numeric in self._numeric()]

        def row(tag: str, cells: Sequence[str]) -> str:
            pairs = zip(sides, cells, strict=True)
            inner = (f'<{tag} style="text-align:{side}">{escape(c)}</{tag}>' for side, c in pairs)
            return f"<tr>{''.join(inner)}</tr>"

        caption = f"<caption>{escape(self.title)}</caption>" if self.title else ""
        head = row("th", self.header) if self.header else ""
        return f"<table>{caption}{head}{''.join(row('td', c) for c in self._cells())}</table>"


def _text(cell: object) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, Integral) and not isinstance(cell, bool):
        return f"{int(cell):,}"
    # A name from a model must not steer the terminal.
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(cell))


def size_text(count: int) -> str:
    """Return a number of bytes as people read it."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def duration_text(seconds: float | None) -> str | None:
    if not seconds:
        return None
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:,.1f} {unit}"
