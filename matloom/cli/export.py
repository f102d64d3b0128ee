"""Turn a trained PyTorch or ONNX model into a bundle: one file in fixed point, for any core."""

import argparse

import matloom
from matloom.support.files import check_output
from matloom.support.text_table import size_text

from . import describing, options, tables
from .output import note, show

#: The arguments that `export_model` takes as they are.
_OPTIONS = (
    "host_fallback", "outputs", "weight_bits", "tolerance", "weights", "untrained", "trust",
    "sum_bits", "batch_size", "labels", "picture_size", "mean", "std", "task",
)  # fmt: skip


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--untrained", action="store_true", help="export a model whose weights are random"
    )
    parser.add_argument(
        "--calibrate",
        metavar="DATA",
        help=f"typical inputs, which set each layer's range: {options.DATA_FORMATS} (default: "
        "built-in texts, pictures or sound)",
    )
    parser.add_argument(
        "--batch-size",
        type=options.positive,
        metavar="N",
        help="calibrate on N samples at a time, along the first axis: to save memory, or as the "
        "steps of a model that keeps state",
    )
    parser.add_argument(
        "--weight-bits",
        type=int,
        choices=(4, 8),
        default=8,
        help="4 halves a language model's memory, and its time for a token (default: 8)",
    )
    parser.add_argument(
        "--wide-weights",
        action="extend",
        nargs="*",
        metavar="MODULE",
        help="give these modules 16-bit weights; with none named, all",
    )
    parser.add_argument(
        "--sum-bits",
        type=int,
        metavar="N",
        help="keep every layer's sums within N bits; 32 suits a core without the vector unit "
        "(default: 32 where that costs next to nothing, and else 48)",
    )
    parser.add_argument(
        "--host-fallback",
        action="store_true",
        help="let the host compute the operators that the core lacks",
    )
    parser.add_argument(
        "--outputs",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="keep only these outputs, and compute nothing else (default: all)",
    )
    parser.add_argument(
        "--state",
        action="extend",
        nargs="+",
        default=[],
        metavar="INPUT=OUTPUT",
        help="keep an input of an ONNX file on the core, where this output feeds it",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="DB",
        help="the least accuracy on the calibration at which there is a bundle, in decibels "
        "(default: 24; 20 with attention; 10 with 4-bit weights)",
    )
    describing.add_arguments(parser)
    tables.add_arguments(parser)
    options.add_output(parser, "model.loom")
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from . import summary

    checkpoint = (args.weights or "").rpartition(":")[0]  # if it is given as FILE:KEY
    check_output(args.output, args.model, args.weights, checkpoint, args.calibrate, args.labels)
    note("Loading, capturing and calibrating the model")
    bundle = matloom.export_model(
        args.model,
        None if args.calibrate is None else tables.data_file(args, args.calibrate),
        wide_weights=args.wide_weights or args.wide_weights is not None,
        state=dict(pair.partition("=")[::2] for pair in args.state),
        **{name: getattr(args, name) for name in _OPTIONS},
    )
    bundle.save(args.output)
    written = args.output.stat().st_size
    figures = {"bundle": str(args.output.absolute()), "bytes": written} | summary.figures_of(bundle)
    text = summary.paragraphs(figures)
    show(args, figures, *text, f"Wrote {size_text(written)} to {args.output}.")
