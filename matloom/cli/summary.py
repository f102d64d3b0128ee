"""What `export` says of a new bundle: its inputs, outputs and accuracy, and where it runs."""

import json
from collections.abc import Iterable
from typing import Any

from matloom.data.description import Description
from matloom.export.sources.builtin import HELD_BACK, builtin_samples
from matloom.host.forecast import forecast, input_shapes, with_sizes
from matloom.spec.core.arch import PRESETS, Arch
from matloom.spec.model.bundle import ACCURACY, Bundle
from matloom.spec.model.graph import Graph, named_outputs
from matloom.spec.model.language import LanguageModel
from matloom.spec.model.shapes import infer
from matloom.spec.model.signature import free_sizes
from matloom.support.errors import CapacityError, MatloomError
from matloom.support.text_table import TextTable, duration_text

from .output import progress

#: Times are for this size of a free length, such as a text's tokens.
_LENGTH = 128


def figures_of(bundle: Bundle) -> dict[str, Any]:
    graph = bundle.graph
    shapes, accuracy = infer(graph).shapes, json.loads(bundle.metadata[ACCURACY])
    figures = {
        "inputs": {spec.name: spec.shape for spec in graph.inputs},
        "outputs": {
            name: _plain_shape(shapes.get(value.name))
            for name, value in named_outputs(graph.outputs)
        },
        "accuracy": accuracy["decibels"],
        "held_back": accuracy["held_back"],
        "repairs": bundle.repairs,
        "selected": [name for name, _ in named_outputs(bundle.outputs) if bundle.selection],
    }
    try:
        timed, what = _timed_call(graph, Description.from_metadata(bundle.metadata))
        return figures | {"timed": what, "boards": _boards(timed)}
    except MatloomError:  # The model does not take that size. The bundle is whole all the same.
        return figures | {"timed": None, "boards": None}


def _plain_shape(shape: Iterable[Any] | None) -> list[int | str] | None:
    """A size that is not a number or one free dimension is too long to read."""
    if shape is None:
        return None
    return [n if isinstance(n, int) else str(n) if str(n).isidentifier() else "*" for n in shape]


def _timed_call(graph: Graph, description: Description) -> tuple[Graph, str]:
    """Return the graph at the sizes of a typical call, and what that call is."""
    sizes = {}
    has_free_size = any(isinstance(size, str) for size in graph.inputs[0].shape[1:])
    if has_free_size and (description.pictures or description.sound):
        sample: Any = builtin_samples(description, HELD_BACK).parts[0]
        arrays = sample if isinstance(sample, dict) else {graph.inputs[0].name: sample}
        shapes = input_shapes(graph, 1, _LENGTH)
        sizes = free_sizes(graph, shapes | {k: (1, *x.shape[1:]) for k, x in arrays.items()})
        decoder = LanguageModel(graph).lengths if description.generation is not None else ()
        sizes = {name: size for name, size in sizes.items() if name not in decoder}
    if description.generation is not None:
        model = LanguageModel(graph)
        sizes |= dict.fromkeys(model.lengths, max(model.shortest, 1))
        what = "the first token" if model.source else "one token, at the start of a text"
        return with_sizes(graph, sizes), what
    graph = with_sizes(graph, sizes)
    name, shape = next(iter(input_shapes(graph, 1, _LENGTH).items()))
    return graph, f"{name} of shape {shape}"


def _boards(graph: Graph) -> dict[str, dict[str, float | None] | None]:
    """Return the estimated times on each preset, or None if the model does not fit it."""
    times: dict[Arch, dict[str, float | None] | None] = dict.fromkeys(PRESETS.values())
    with progress("scheduling", len(times), "core") as bar:
        for arch in times:
            try:
                every = forecast(graph, arch, 1, _LENGTH).figures()
                times[arch] = {key: every[key] for key in ("latency_seconds", "call_seconds")}
            except CapacityError:
                pass
            bar.update()
    return {name: times[arch] for name, arch in PRESETS.items()}


def paragraphs(figures: dict[str, Any]) -> list[object]:
    rows: list[tuple[object, ...]] = [
        ("input", name, _shape_text(shape), "") for name, shape in figures["inputs"].items()
    ]
    for name, shape in figures["outputs"].items():
        decibels = figures["accuracy"].get(name)
        accuracy = "exact" if decibels is None else f"{decibels:.1f} dB"
        rows.append(("output", name, _shape_text(shape), accuracy))
    data = "built-in samples that were held back" if figures["held_back"] else "the calibration"
    title = f"Accuracy is the signal over its error, on {data}. 40 dB is an error of 1%."
    text: list[object] = [TextTable(title, ("", "name", "shape", "accuracy"), rows)]
    if figures["selected"]:
        text.append(f"From those outputs, the host selects {', '.join(figures['selected'])}.")
    if figures["repairs"]:
        text.append(TextTable("Repairs", (), [(x,) for x in figures["repairs"].splitlines()]))
    return [*text, _board_text(figures["boards"], figures["timed"])]


def _shape_text(shape: Iterable[Any] | None) -> str | None:
    return None if shape is None else f"({', '.join(map(str, shape))})"


def _board_text(boards: dict[str, Any] | None, timed: str | None) -> object:
    if boards is None:
        return "To see which boards it fits, give its sizes to `matloom inspect`."
    fitting = {name: times for name, times in boards.items() if times}
    if not fitting:
        return "It fits no board's preset. `matloom inspect` says why."
    rows = [
        (name, duration_text(times["latency_seconds"]), duration_text(times["call_seconds"]))
        for name, times in sorted(fitting.items(), key=lambda pair: pair[1]["latency_seconds"])
    ]
    title = f"It fits these boards. The times are estimates, for {timed}."
    return TextTable(title, ("board", "on the core", "with the link"), rows)
