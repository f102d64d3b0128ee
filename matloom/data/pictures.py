"""Picture files, as a viewer shows them, and as a model takes them. This needs no torch."""

import itertools
import math
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from matloom.support.errors import MatloomError

from .arrays import Array
from .dataset import Data, Dataset
from .limits import check_file, reading
from .picture_recipe import MAX_PIXELS, PictureRecipe

#: Pictures that Pillow does not decode. To skip one in a folder would lose a sample.
_UNREAD_SUFFIXES = (
    ".arw",
    ".cr2",
    ".cr3",
    ".dcm",
    ".dng",
    ".heic",
    ".heif",
    ".jxl",
    ".nef",
    ".svg",
)
SUFFIXES = (
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".pjpeg",
    ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp", *_UNREAD_SUFFIXES,
)  # fmt: skip
#: A file may be any of these, whatever its suffix. Pillow's other decoders are never tried.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
#: The most pictures in a folder. Their samples wait in a temporary file.
MAX_PICTURES = 100_000
#: Two tags of TIFF, and a value of the second. Pillow follows them only up to 8 bits.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0


def read_pictures(files: Sequence[Path], recipe: PictureRecipe | None) -> Dataset:
    if recipe is None:
        raise MatloomError(
            f"{files[0]} is a picture, and it is not known how the model takes them. Export it "
            "with --picture-size, --mean and --std, or save its inputs as .npy."
        )
    if len(files) > MAX_PICTURES:
        raise MatloomError(f"{files[0].parent} has over {MAX_PICTURES:,} pictures. Split it.")
    names = [file.name for file in files]
    parts = _parts((recipe(opened(file, recipe)) for file in files), recipe)
    return Dataset("pictures", parts, names.__getitem__, names)


def parts_of(pictures: Iterable[Any], recipe: PictureRecipe) -> list[Data]:
    """Return the parts of a data set of Pillow's pictures."""
    return _parts((recipe(_as_shown(picture)) for picture in pictures), recipe)


def with_other_sizes(calibration: Dataset, recipe: PictureRecipe | None) -> Dataset:
    """Add the middle of the first picture, if the model takes any size.

    Export leaves a picture's height and width free only if they vary in the calibration.
    """
    if calibration.kind != "pictures" or not (recipe and recipe.longest_side):
        return calibration
    first: Any = calibration.parts[0]
    samples = first["pixel_values"] if recipe.has_mask else first
    height, width = samples.shape[2:]
    middle = samples[:1, :, height // 4 : -(height // 4), width // 5 : -(width // 5)]
    return replace(calibration, parts=[recipe.inputs(middle), *calibration.parts])


def _parts(samples: Iterable[Array], recipe: PictureRecipe) -> list[Data]:
    """Stack each run of samples of one shape. They wait in a temporary file, and take no memory."""
    shapes = []
    with tempfile.TemporaryFile() as file:
        for sample in samples:
            file.write(sample.tobytes())
            shapes.append(sample.shape)
        file.flush()
        values = np.asarray(np.memmap(file, np.float32, "r"))
    parts = []
    for shape, run in itertools.groupby(shapes):
        stack, values = np.split(values, [len(list(run)) * math.prod(shape)])
        parts.append(recipe.inputs(stack.reshape(-1, *shape)))
    return parts


def opened(path: Path, recipe: PictureRecipe | None = None) -> Any:
    """Return a file as one of Pillow's pictures. It must not be too large for the recipe."""
    from PIL import Image

    check_file(path)
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise MatloomError(
            f"{path} is a picture of a kind that is not read. Save it as JPEG or PNG."
        )
    with reading(path, "a picture"), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=_FORMATS) as header:
                _check_size(path, header.height, header.width)
                _check_one_picture(path, header)
            with Image.open(path, formats=_FORMATS) as header:
                header.verify()  # Decoding does not check a PNG's checksums.
        except Image.DecompressionBombError as error:
            raise _too_large(path) from error
        # Given a path, Pillow maps a grey TIFF file, and scrambles it if it is stored on its side.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as stored:
            if recipe:
                _check_size(path, *recipe.resized_size(stored.height, stored.width))
            return _as_shown(stored)


def _check_one_picture(path: Path, header: Any) -> None:
    # A phone's JPEG may hold further pictures, but they are previews or depth maps.
    if getattr(header, "is_animated", False) and header.format != "MPO":
        raise MatloomError(
            f"{path} has several frames or pages, and a sample is one picture. Save each that is "
            "wanted as a file of its own."
        )
    if header.mode == "F" or (header.mode == "I" and header.format == "TIFF"):
        raise MatloomError(
            f"{path} has signed or 32-bit pixels, and does not say which value is white. Save it "
            "with 8 or 16 bits, or save the model's inputs as .npy."
        )


def _as_shown(stored: Any) -> Any:
    """Return a picture upright, in 8-bit RGB, with white behind whatever is transparent."""
    from PIL import Image, ImageOps

    picture = _with_eight_bits(ImageOps.exif_transpose(stored), getattr(stored, "tag_v2", {}))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")


def _with_eight_bits(picture: Any, tiff_tags: Mapping[int, Any]) -> Any:
    """Scale deep grey, which Pillow's own conversion would clip. It scales 16-bit colour."""
    from PIL import Image

    if not picture.mode.startswith("I"):
        return picture
    levels = np.asarray(picture)
    [bits, *_] = tiff_tags.get(_BITS_PER_SAMPLE, [16])
    grey = np.rint(levels * (255 / (2**bits - 1))).astype(np.uint8)
    if tiff_tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    grey[levels == picture.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _check_size(path: Path, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(path)


def _too_large(path: Path) -> MatloomError:
    return MatloomError(
        f"{path} has over {MAX_PIXELS // 10**6} million pixels, as it is or once it is resized, "
        "which is the limit. Save it smaller, or crop it if it is very narrow."
    )
