"""Arguments that several commands share."""

import argparse
import os
from pathlib import Path
from typing import Any

from matloom.spec.core.arch import PRESETS

DEFAULT_ARCH = "ulx3s-85f"
DATA_FORMATS = (
    ".npy, .npz, .pt, .safetensors; tables in .csv, .xlsx or .parquet; texts in .txt, .tsv, .json "
    "or .jsonl; or pictures or sound, as a file or a folder"
)


def add_arch(parser: argparse.ArgumentParser, default: str | None = DEFAULT_ARCH) -> None:
    usual = default or f"a board's own, or {DEFAULT_ARCH}; `emu` takes a larger one if need be"
    parser.add_argument(
        "--arch",
        default=default,
        help=f"the core: {', '.join(PRESETS)}, or a TOML file (default: {usual})",
    )


def add_device(parser: argparse.ArgumentParser, default: str) -> None:
    """Add the arguments of `connect`: --on, --arch and --waveform."""
    add_target(parser, default)
    add_arch(parser, None)
    parser.add_argument("--waveform", type=Path, metavar="FILE.vcd", help="record the simulation")


def add_target(parser: argparse.ArgumentParser, default: str = "emu") -> None:
    parser.add_argument(
        "--on",
        default=default,
        metavar="TARGET",
        help="emu, sim, verilator, cxxrtl, cocotb, a serial port or udp://HOST "
        f"(default: {default})",
    )


def add_out_of_range(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out-of-range",
        choices=("error", "warn"),
        default="error",
        help="whether answers that are measured to be wrong stop the command, or are given with a "
        "warning (default: error)",
    )


def of_loading(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `FittedNet`, from those of `add_device` and `add_out_of_range`."""
    return {"waveform": args.waveform, "out_of_range": args.out_of_range}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a .pt2 or .onnx file, file.py:name, package.module:name, or hf:NAME",
    )
    parser.add_argument("--weights", metavar="FILE", help="a checkpoint to load into the model")
    add_trust(parser)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="let pickled code in a file run")


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a file that `matloom export` wrote")


def add_bundle_or_name(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundle",
        metavar="MODEL",
        help="a file that `matloom export` wrote, or hf:NAME, to export once into the cache",
    )


def add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="INPUT", help=DATA_FORMATS)


def add_output(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "-o", "--output", type=file_path, required=True, metavar=example, help="the file to write"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def positive(text: str) -> int:
    """The `type` of an argument that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def file_path(text: str) -> Path:
    """The `type` of a file to write. `Path` would drop the final slash of a folder's name."""
    if text.endswith(("/", os.sep)):
        raise argparse.ArgumentTypeError(f"{text} is a folder; give the name of a file in it")
    return Path(text)
