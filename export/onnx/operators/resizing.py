"""Resizing, one axis at a time, from the nearest place or between the two nearest."""

import math
from typing import Any

import torch
from torch import Tensor

from ..element_types import Refused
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
    if antialias or mode == "cubic" or keep_aspect_ratio_policy != "stretch" or opset < 11:
        raise Refused("it is cubic, antialiased, keeps the aspect ratio, or is of operator set 10")
    for n, axis in enumerate(axes or range(x.dim())):
        if sizes[n] == x.shape[axis] if sizes else scales[n] == 1:
            continue
        old = int(x.shape[axis])
        new = int(sizes[n]) if sizes else math.floor(old * scales[n])
        scale = new / old if sizes else scales[n]
        places = _sources(old, new, scale, coordinate_transformation_mode).clamp(0, old - 1)
        if mode == "nearest":
            x = x.index_select(axis, _ROUNDINGS[nearest_mode](places).long())
            continue
        below, above = (x.index_select(axis, p.long()) for p in (places.floor(), places.ceil()))
        share = (places - places.floor()).reshape(-1, *[1] * len(x.shape[axis:][1:]))
        x = below * (1 - share) + above * share
    return x


def _sources(old: int, new: int, scale: float, mode: str) -> Tensor:
    """Return where each place of a resized axis lies on the old one."""
    places = torch.arange(new, dtype=torch.float32)
    if mode == "asymmetric":
        return places / scale
    if mode == "align_corners" and new == old * scale:
        return places * (old - 1) / max(new - 1, 1)
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (places + 0.5) / scale - 0.5 if new > 1 or mode == "half_pixel" else places
    raise Refused(f"its coordinate_transformation_mode is {mode}")
