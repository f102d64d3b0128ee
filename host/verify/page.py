"""The report's text and tables. Every name from the model is escaped here or in `charts`."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files

from . import charts
from .verdict import Comparison, Deviation

#: The signal-to-error ratio that fills a bar. 16-bit codes reach about 90 dB.
_FULL_BAR = 80.0
#: Outputs that get plots, the worst first.
_MOST_PLOTS = 8


def report(
    comparison: Comparison,
    title: str,
    subtitle: str,
    facts: Mapping[str, str],
    spans: Sequence[charts.Span],
) -> str:
    """Return the page. `facts` describe the run; `spans` are the scheduler's estimate of it."""
    findings = "".join(f"<p>{escape(line)}</p>" for line in comparison.findings())
    figures = "".join(
        f"<div><dt>{escape(name)}</dt><dd>{escape(value)}</dd></div>"
        for name, value in facts.items()
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title>
<style>{files(__package__).joinpath("style.css").read_text(encoding="utf-8")}</style>
<h1>{escape(title)}</h1>
<p class="note">{escape(subtitle)}</p>
<div class="verdict{"" if comparison.passed else " bad"}">{findings}</div>
<dl>{figures}</dl>
{_outputs(comparison)}
{_saturation(comparison)}
{_timeline(spans)}
{_layers(comparison)}
</html>
"""


def _section(heading: str, note: str, body: str = "") -> str:
    return f'<h2>{heading}</h2>\n<p class="note">{note}</p>\n{body}'


def _table(header: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{cell}</th>" for cell in header)
    return f'<div class="scroll"><table><tr>{head}</tr>{"".join(rows)}</table></div>'


def _row(deviation: Deviation, bad: bool, bar: str, *cells: object) -> str:
    name = f"<td>{escape(deviation.name)} <small>{escape(deviation.kind)}</small></td>"
    rest = "".join(f"<td>{cell}</td>" for cell in cells)
    return f'<tr class="{"bad" if bad else ""}">{name}<td class="bar">{bar}</td>{rest}</tr>\n'


def _bar(share: float, mark: float | None = None) -> str:
    def percent(value: float) -> str:
        return f"{min(max(value, 0), 1):.1%}"

    line = "" if mark is None else f'<i style="left:{percent(mark)}"></i>'
    return f'<div><b style="width:{percent(share)}"></b>{line}</div>'


def _error_row(deviation: Deviation, tolerance: float, *more: str) -> str:
    bar = _bar(deviation.ser / _FULL_BAR, tolerance / _FULL_BAR)
    return _row(deviation, deviation.ser < tolerance, bar, *deviation.cells(), *more)


def _outputs(comparison: Comparison) -> str:
    rows = (
        _error_row(output, comparison.tolerance, output.top_class_text)
        for output in comparison.outputs
    )
    body = _table(("output", "", *Deviation.HEADER, "same top class"), rows)
    reference = comparison.reference
    plotted = [output for output in comparison.outputs if len(output.pairs)]
    for output in sorted(plotted, key=lambda output: output.ser)[:_MOST_PLOTS]:
        theirs, ours = output.pairs.T
        plots = (
            charts.scatter(theirs, ours, "Ours", reference, ideal_slope=1),
            charts.scatter(
                theirs, ours - theirs, f"Ours minus {reference}", reference, ideal_slope=0
            ),
        )
        body += f'<h3>{escape(output.name)}</h3><div class="plots">{"".join(plots)}</div>\n'
    note = (
        "What the target returned. A bar is the signal-to-error ratio, and its mark the tolerance. "
        "The plots show a sample of the values, with the worst among them."
    )
    return _section(f"Ours against {reference}", note, body)


def _layers(comparison: Comparison) -> str:
    if not comparison.layers:
        return _section("Error by layer", "No module of this model has an output to compare.")
    rows = (_error_row(layer, comparison.tolerance) for layer in comparison.layers)
    note = (
        "The core keeps no intermediate result, so these come from the bundle's integer graph, "
        f"whose outputs {'equal' if comparison.exact else 'differ from'} the target's."
    )
    return _section("Error by layer", note, _table(("layer", "", *Deviation.HEADER), rows))


def _saturation(comparison: Comparison) -> str:
    fullest = sorted(comparison.layers, key=lambda layer: (layer.saturations, layer.range_used))
    shown = fullest[::-1][: max(8, sum(layer.saturations > 0 for layer in fullest))]
    rows = []
    for layer in shown:
        used = layer.range_used or 0
        cells = f"{used:.0%}", f"{layer.saturations:,}"
        rows.append(_row(layer, layer.saturations > 0, _bar(used), *cells))
    note = "No value was clipped."
    if any(output.saturations for output in comparison.outputs):
        note = (
            "A value past its calibrated range is clipped, and counted at the next layer. "
            f"Input values clipped: {comparison.clipped_inputs:,}."
        )
    if not rows:
        return _section("Saturation", note)
    table = _table(("layer", "", "range used", "saturations"), rows)
    return _section("Saturation", f"{note} These layers came closest to their limits.", table)


def _timeline(spans: Sequence[charts.Span]) -> str:
    if not spans:
        return _section("Timeline", "The core had nothing to do.")
    cycles = max(span[3] for span in spans)
    note = (
        f"The scheduler's estimate for one batch, {cycles:,.0f} cycles; "
        "it is not a trace of the hardware. Height is the share of the time that a unit is busy. "
        "Memory shows loads and stores; weights stream from it while the array is busy."
    )
    return _section("Timeline", note, f'<div class="scroll">{charts.timeline(spans, cycles)}</div>')
