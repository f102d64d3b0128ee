"""Show a bundle's layers and formats, which boards it fits, and the time that it should take.
Cycles and times are the scheduler's estimates, at each core's nominal clock: nothing is run.
It also estimates what the core takes of an FPGA."""

import argparse
from typing import TYPE_CHECKING, Any

import matloom
from matloom.spec.core import isa
from matloom.spec.core.arch import PRESETS, Arch, describe, resolve_arch
from matloom.spec.core.machine import machine_of
from matloom.support.errors import CapacityError, MatloomError
from matloom.support.text_table import TextTable, duration_text, size_text

from . import fabric, options
from .output import progress, show

if TYPE_CHECKING:
    from matloom.host.forecast import Forecast, LayerForecast


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_bundle(parser)
    options.add_arch(parser)
    count: dict[str, Any] = {"type": options.positive, "metavar": "N"}
    parser.add_argument("--batch", default=1, help="samples in a call (default: 1)", **count)
    parser.add_argument(
        "--length",
        default=128,
        help="size of the other free dimensions, up to the model's limit (default: 128)",
        **count,
    )
    parser.add_argument(
        "--size",
        action="extend",
        nargs="+",
        default=[],
        type=_named_size,
        metavar="NAME=N",
        help="size of one free dimension, such as length2=64; the rest take --length",
    )
    parser.add_argument("--program", action="store_true", help="list one batch's instructions")
    fabric.add_family(parser)
    options.add_json(parser)


def _named_size(text: str) -> tuple[str, int]:
    name, equals, size = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=N, as in length=64")
    return name.strip(), options.positive(size.strip())


def run(args: argparse.Namespace) -> None:
    from matloom.host.forecast import forecast, input_shapes, layers, with_sizes

    graph, arch = matloom.load(args.bundle).graph, resolve_arch(args.arch)
    sizes = dict(args.size)
    samples = sizes.pop("batch", args.batch)
    graph = with_sizes(graph, sizes)
    forecasts: dict[str, Forecast] = {}
    cores: dict[str, dict[str, Any]] = {}
    candidates = PRESETS | {describe(arch): arch}
    with progress("scheduling", len(candidates), "core") as bar:
        for name, core in candidates.items():
            try:
                forecasts[name] = forecast(graph, core, samples, args.length)
                cores[name] = {"fits": True} | forecasts[name].figures()
            except CapacityError as error:
                cores[name] = {"fits": False, "reason": str(error)}
            except MatloomError as error:
                raise MatloomError(
                    f"{error} To inspect it at other sizes, give --batch, --length or --size."
                ) from error
            bar.update()
    name = describe(arch)
    by_layer = layers(graph, forecasts.get(name))
    shapes = input_shapes(graph, samples, args.length)
    figures = {"arch": name, "inputs": shapes, **cores[name], "cores": cores}
    figures["layers"] = [{"module": module, **vars(layer)} for module, layer in by_layer.items()]
    call = ", ".join(f"{key} {shape}" for key, shape in shapes.items())
    text: list[object] = [
        _layer_table(f"Layers, with estimates for {name} on {call}", by_layer, arch),
        _core_table(cores),
    ]
    if name not in forecasts:
        text.append(cores[name]["reason"])
    elif len(forecasts) < len(cores):
        text.append("Name a core with --arch to see why the model does not fit it.")
    needed = fabric.estimates(arch, args.family)
    figures["resources"] = fabric.figures(needed)
    text.append(fabric.table(arch, needed))
    if args.program and name in forecasts:
        figures["program"] = list(map(isa.disassemble, forecasts[name].plan.instructions))
        text.append("\n".join(f"{n:5}  {line}" for n, line in enumerate(figures["program"])))
    show(args, figures, *text)


def _layer_table(title: str, by_layer: dict[str, "LayerForecast"], arch: Arch) -> TextTable:
    link = machine_of(arch).link
    rows = [
        (
            module or "(model)",
            ", ".join(layer.weights) or None,
            layer.range and f"{layer.range:.3g}",
            layer.macs,
            layer.cycles,
            f"{layer.macs / (layer.cycles * arch.cells):.0%}"
            if layer.macs and layer.cycles
            else None,
            duration_text(layer.cycles and layer.cycles / (arch.clock_mhz * 1e6)),
            duration_text(link.seconds(layer.weight_bytes)),
        )
        for module, layer in by_layer.items()
    ]
    header = ("layer", "weights", "range", "MACs", "cycles", "busy", "latency", "upload")
    return TextTable(title, header, rows)


def _core_table(cores: dict[str, dict[str, Any]]) -> TextTable:
    rows: list[tuple[object, ...]] = []
    for name, core in cores.items():
        cells: list[object] = [None] * 7
        if core["fits"]:
            times = (
                duration_text(core[f"{part}_seconds"])
                for part in ("latency", "link", "call", "upload")
            )
            cells = [
                size_text(core["memory_bytes"]),
                core["cycles"],
                f"{core['utilization']:.0%}",
                *times,
            ]
        rows.append((name, "yes" if core["fits"] else "no", *cells))
    header = (
        "core",
        "fits",
        "memory",
        "cycles",
        "busy",
        "latency",
        "link",
        "call to result",
        "upload",
    )
    title = "Cores. A call takes the core's latency and the link's time. Weights are uploaded once."
    return TextTable(title, header, rows)
