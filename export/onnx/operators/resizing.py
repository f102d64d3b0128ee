"""Resizing, one axis at a time, from the nearest place or between the two nearest."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..element_types import Refused
from ..values import is_known
from .table import translates

_ROUNDINGS = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda x: torch.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: torch.floor(x + 0.5),
}


@translates("Resize", settings=["scales", "sizes"], raw=["roi"])
def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = 0.0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if antialias or mode == "cubic" or keep_aspect_ratio_policy != "stretch":
        raise Refused("it is cubic, antialiased, or keeps the aspect ratio")
    if opset < 11:  # Its second input was its scales.
        if not is_known(roi):
            raise Refused("its scales must follow from constants and shapes, not from the data")
        return _upsample(x, roi.tolist(), mode=mode)
    for n, axis in enumerate(axes or range(x.dim())):
        if sizes[n] == x.shape[axis] if sizes else scales[n] == 1:
            continue
        old = int(x.shape[axis])
        new = int(sizes[n]) if sizes else _scaled_size(old, scales[n])
        scale = new / old if sizes else scales[n]
        places = _sources(old, new, scale, coordinate_transformation_mode)
        x = _at(x, axis, _ROUNDINGS[nearest_mode](places) if mode == "nearest" else places, mode)
    return x


@translates("Upsample", settings=["scales"])
def _upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    for axis, scale in enumerate(scales):
        if scale != 1:
            old = int(x.shape[axis])
            places = _sources(old, _scaled_size(old, scale), scale, "asymmetric")
            nearest = places.floor() if scale > 1 else places.ceil()
            x = _at(x, axis, nearest if mode == "nearest" else places, mode)
    return x


def _scaled_size(old: int, scale: float) -> int:
    """The product is in float32, in which 10 times a scale of 1.3 is 13, and not just under."""
    return math.floor(np.float32(old) * np.float32(scale))


def _at(x: Tensor, axis: int, places: Tensor, mode: str) -> Tensor:
    """Return the values at some places along an axis. A place may lie between two."""
    axis = range(x.dim())[axis]
    places = places.clamp(0, x.shape[axis] - 1)
    if axis < 2:
        return _picked(x, axis, places, mode)
    # The core keeps a picture's channels last, and moves whole pixels fastest.
    return _picked(x.movedim(1, -1), axis - 1, places, mode).movedim(-1, 1)


def _picked(x: Tensor, axis: int, places: Tensor, mode: str) -> Tensor:
    below = x.index_select(axis, places.floor().long())
    if mode == "nearest":
        return below
    share = (places - places.floor()).reshape(-1, *[1] * (x.dim() - 1 - axis))
    return below * (1 - share) + x.index_select(axis, places.ceil().long()) * share


def _sources(old: int, new: int, scale: float, mode: str) -> Tensor:
    """Return where each place of a resized axis lies on the old one."""
    places = torch.arange(new, dtype=torch.float32)
    if mode == "asymmetric":
        return places / scale
    if mode == "align_corners":
        # The corners are those of the whole result, as in ONNX Runtime and PyTorch, even where the
        # scale gives a fractional size.
        return places * (old - 1) / max(new - 1, 1)
    if mode == "tf_half_pixel_for_nn":
        return (places + 0.5) / scale
    if mode == "pytorch_half_pixel" and new == 1:
        return places
    centres = (places + 0.5) / scale - 0.5
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return centres
    if mode == "half_pixel_symmetric":
        return centres + (old - new / scale) / 2
    raise Refused(f"its coordinate_transformation_mode is {mode}")
