"""The flags of `export` that let `run` take pictures and answer with labels."""

import argparse
import re
from pathlib import Path

from .options import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a classifier's labels: one on each line, or JSON (default: the model's own)",
    )
    add = parser.add_argument_group(
        "pictures, for a model that brings no preprocessing"
    ).add_argument
    add("--picture-size", type=_size, metavar="HxW", help="height and width, such as 224 or 96x128")
    add(
        "--mean",
        type=float,
        nargs="+",
        metavar="M",
        help="what training took from pixels of 0 to 1",
    )
    add("--std", type=float, nargs="+", metavar="S", help="what it then divided them by")
    add(
        "--task",
        choices=("object-detection", "image-segmentation"),
        help="the model has a YOLO head, or scores each pixel: pad pictures, and let `run` give "
        "boxes or masks",
    )


def _size(text: str) -> tuple[int, int]:
    sides = [positive(side) for side in re.split(r"[xX,\u00d7]", text)]
    if len(sides) > 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not one side, or a height and a width")
    return sides[0], sides[-1]
