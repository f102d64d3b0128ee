"""Run a bundle on the emulator, a simulator or a board, and write its results."""

import argparse

import matloom
from matloom.support.errors import MatloomError

from . import options
from .output import note, progress, show

#: The driver sorts so many texts by length at a time. Their results are a row each, and so small.
_SORTED_TEXTS = 1024


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_bundle(parser)
    options.add_input(parser)
    options.add_output(parser, "out.npy")
    parser.add_argument(
        "--select",
        metavar="NAME",
        help="the output to write (default: the first to a .npy file, all to a .npz file)",
    )
    options.add_device(parser, "emu")
    options.add_trust(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from matloom.host.chunks import Chunks
    from matloom.host.results import writing_results
    from matloom.spec.graph import named_outputs

    from .inputs import read_inputs, release
    from .totals import CommandTotals

    options.check_output(args.output, args.bundle, args.input, args.arch)
    bundle = matloom.load(args.bundle)
    wanted = _wanted(args, [name for name, _ in named_outputs(bundle.graph.outputs)])
    arrays = read_inputs(args.input, bundle, args.trust)
    masking = bundle.graph.masking
    chunks = Chunks(bundle.graph, arrays, _SORTED_TEXTS if masking and masking.is_pooled else 1)
    with (
        writing_results(args.output, chunks.samples) as results,
        matloom.connect(args.on, args.arch, waveform=args.waveform) as device,
    ):
        net = device.load(bundle)
        totals = CommandTotals(args.on, net.arch)
        with progress("samples", chunks.samples, "") as bar:
            for start, chunk in chunks:
                outputs = named_outputs(net(chunk))
                for (name, part), axis in zip(outputs, chunks.output_axes, strict=True):
                    if name in wanted:
                        results.write(name, chunks.as_samples(part), axis, start)
                totals.add(net.stats)
                release(arrays)
                bar.update(chunks.size(start))
    written = ", ".join(f"{name} {shape}" for name, shape in results.shapes.items())
    text = totals.table(), f"Wrote {written} to {args.output}."
    show(args, totals.figures() | {"outputs": results.shapes}, *text)


def _wanted(args: argparse.Namespace, names: list[str]) -> list[str]:
    """Return the names of the outputs to write."""
    suffix = args.output.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise MatloomError(f"Results are NumPy files: name {args.output} *.npy or *.npz.")
    if args.select is not None:
        if args.select not in names:
            raise MatloomError(f"There is no output {args.select!r}. Choose {', '.join(names)}.")
        return [args.select]
    if suffix == ".npy" and len(names) > 1:
        note(
            f"A .npy file holds one output, so {', '.join(names[1:])} will be left out. "
            "Write a .npz file for all, or choose with --select."
        )
        return names[:1]
    return names
