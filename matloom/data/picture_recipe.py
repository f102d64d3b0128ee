"""How a picture becomes a model's input. A bundle keeps it, and applying it needs only Pillow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.support.errors import MatloomError

#: The most pixels in a picture, before or after it is resized. Decoded, they take 320 MB.
MAX_PIXELS = 80_000_000
#: The longest side of a model's input.
MAX_SIDE = 4096
#: Pillow's number for its bilinear filter, and how many filters it has.
BILINEAR, _FILTERS = 2, 6
#: The shortest side at which DETR is trained. Its own 800 takes three times the work.
_CALIBRATION_SIDE = 480

CHANNELS_FIRST, CHANNELS_LAST, FLAT = LAYOUTS = ("channels first", "channels last", "flat")


def check_pixel_scale(mean: Sequence[float], deviation: Sequence[float]) -> None:
    """Refuse a mean or a deviation that the user gives for pixels of 0 to 255."""
    if max(map(abs, (*mean, *deviation))) > 1:
        means, deviations = (" ".join(f"{x / 255:.5g}" for x in each) for each in (mean, deviation))
        raise MatloomError(
            "--mean and --std are for pixels of 0 to 1, so neither can be above 1. If training "
            f"used these on pixels of 0 to 255, give --mean {means} --std {deviations}."
        )


class PicturePlace(NamedTuple):
    """Where a picture lies in the sample that is made of it. A size is a height and a width."""

    picture: tuple[int, int]
    resized: tuple[int, int]
    sample: tuple[int, int]
    #: The resized picture's corner in the sample. It is negative where the picture is cropped.
    top: int
    left: int

    def points(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """Map points of the sample, each an x and a y along the last axis, back to the picture."""
        factors = np.divide(self.picture, self.resized)[::-1]
        return np.asarray(
            np.clip((points - (self.left, self.top)) * factors, 0, self.picture[::-1])
        )

    def plane(self, values: NDArray[Any], is_smooth: bool) -> NDArray[np.float32]:
        """Map a plane that covers the sample, at any resolution, back to the picture's pixels."""
        from PIL import Image

        rows, columns = np.divide(values.shape, self.sample)
        bottom, right = self.top + self.resized[0], self.left + self.resized[1]
        part = self.left * columns, self.top * rows, right * columns, bottom * rows
        plane = Image.fromarray(np.asarray(values, np.float32))
        mixing = Image.Resampling.BILINEAR if is_smooth else Image.Resampling.NEAREST
        return np.asarray(plane.transform(self.picture[::-1], Image.Transform.EXTENT, part, mixing))


@dataclass(frozen=True)
class PictureRecipe:
    """Resize, crop the middle or pad around it, and compute (pixel / 255 - mean) / deviation."""

    #: The height and the width of the result. With `longest_side`, those of a square picture's.
    size: tuple[int, int]
    #: One number for a grey picture, or three for red, green and blue.
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    #: The height and the width to resize to. With `keeps_shape`, the picture just covers them.
    resized: tuple[int, int]
    keeps_shape: bool = True
    filter: int = BILINEAR
    #: Whether the model takes blue first.
    is_reversed: bool = False
    layout: str = CHANNELS_FIRST
    #: Whether half of an odd margin is rounded to even, as torchvision's crop does, and not down.
    rounds_margin: bool = False
    #: If set, the picture just fits within `resized`, and this grey level fills the rest.
    padding: int | None = None
    #: Whether a smaller picture averages all pixels. If not, each mixes four, as in OpenCV.
    antialiases: bool = True
    #: If set, the result has the picture's own shape, and no side longer than this.
    longest_side: int | None = None
    #: Whether the model also takes `pixel_mask`, which is 1 wherever there is a picture.
    has_mask: bool = False

    def __post_init__(self) -> None:
        sides = (*self.size, *self.resized, self.longest_side or 1)
        if len(sides) != 5 or not all(type(n) is int and 0 < n <= MAX_SIDE for n in sides):
            raise MatloomError(f"A picture's height and width must each be 1 to {MAX_SIDE:,}.")
        if len(self.mean) not in (1, 3) or len(self.deviation) != len(self.mean):
            raise MatloomError("Give one mean and one deviation for grey, or three for colour.")
        if not all(map(math.isfinite, self.mean + self.deviation)) or min(self.deviation) <= 0:
            raise MatloomError("A picture's mean must be finite, and its deviation above 0.")
        if self.layout not in LAYOUTS or self.filter not in range(_FILTERS):
            raise MatloomError("The picture's layout or filter is unknown. Upgrade matloom.")
        if self.padding not in (None, *range(256)):
            raise MatloomError("A picture's padding must be a grey level of 0 to 255.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample. With `longest_side`, that of a square picture."""
        return self._shape(*self.size)

    def _shape(self, height: int, width: int) -> tuple[int, ...]:
        channels = len(self.mean)
        if self.layout == FLAT:
            return (channels * height * width,)
        is_first = self.layout == CHANNELS_FIRST
        return (channels, height, width) if is_first else (height, width, channels)

    def for_calibration(self) -> "PictureRecipe":
        """A model that takes any size is calibrated on smaller pictures, which is much quicker."""
        if not self.longest_side or self.size[0] <= _CALIBRATION_SIDE:
            return self
        square, longest = (_CALIBRATION_SIDE,) * 2, self.longest_side * _CALIBRATION_SIDE
        return replace(self, size=square, resized=square, longest_side=longest // self.size[0])

    def inputs(self, samples: NDArray[np.float32]) -> Any:
        """Return the model's inputs for a stack of samples."""
        if not self.has_mask:
            return samples
        mask = np.broadcast_to(np.int64(1), (len(samples), *samples.shape[2:]))
        return {"pixel_values": samples, "pixel_mask": mask}

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        least_height, least_width = self.resized
        if not self.keeps_shape:
            return self.resized
        if self.longest_side:
            return _between(height, width, least_height, self.longest_side)
        if self.padding is not None:
            factor = min(least_height / height, least_width / width)
            return max(round(height * factor), 1), max(round(width * factor), 1)
        if least_height * width >= least_width * height:
            return least_height, least_height * width // height
        return least_width * height // width, least_width

    def placement(self, height: int, width: int) -> PicturePlace:
        """Return where a picture of this size lies in its sample."""
        resized = self.resized_size(height, width)
        sample = resized if self.longest_side else self.size
        margins = ((outer - inner) / 2 for outer, inner in zip(sample, resized, strict=True))
        # An odd pixel of padding goes after the picture, and one that is cropped comes off its end.
        whole = math.ceil if self.padding is None else math.floor
        top, left = (round(x) if self.rounds_margin else whole(x) for x in margins)
        return PicturePlace((height, width), resized, sample, top, left)

    def __call__(self, picture: Any) -> NDArray[np.float32]:
        """Return the sample for one of Pillow's pictures, in the mode RGB."""
        from PIL import Image

        picture = picture.convert("L") if len(self.mean) == 1 else picture
        place = self.placement(picture.height, picture.width)
        grey = (self.padding or 0,) * len(self.mean)
        sample = Image.new(picture.mode, place.sample[::-1], grey)
        sample.paste(self._resized(picture, *place.resized), (place.left, place.top))
        pixels = np.asarray(sample).reshape(*place.sample, -1)
        values = (pixels / 255 - self.mean) / self.deviation
        values = values[..., ::-1] if self.is_reversed else values
        values = values if self.layout == CHANNELS_LAST else np.moveaxis(values, -1, 0)
        return np.asarray(values, np.float32).reshape(self._shape(*place.sample))

    def _resized(self, picture: Any, height: int, width: int) -> Any:
        from PIL import Image

        if self.antialiases:
            return picture.resize((width, height), self.filter)
        whole = 0, 0, picture.width, picture.height
        return picture.transform((width, height), Image.Transform.EXTENT, whole, BILINEAR)


def _between(height: int, width: int, shortest: int, longest: int) -> tuple[int, int]:
    """Return the size at which the shorter side is `shortest`, or else the longer is `longest`."""
    short, long = sorted((height, width))
    exact = shortest if long / short * shortest <= longest else longest * short / long
    if round(exact) != short:
        short, long = max(round(exact), 1), int(exact * long / short)
    return (long, short) if width < height else (short, long)
