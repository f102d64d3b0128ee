"""QONNX's quantizers, which Brevitas, hls4ml and FINN use."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...real.arithmetic import ROUND_LIMIT
from ..element_types import Refused
from ..qonnx import DOMAIN, channel_axis
from ..values import is_known, number_or_tensor, tensor
from .rounding import nearest_even, reaches, whole
from .table import translates

#: Thresholds count as evenly spaced if none is further off than this share of their distance.
_EVEN = 1e-3
#: Each uneven threshold costs the core three passes.
_MOST_UNEVEN = 15
#: Rounding a constant, which is exact at any width, by the names of QONNX's modes.
_EXACT = {
    "ROUND": torch.round,
    "HALF_EVEN": torch.round,
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "DOWN": torch.trunc,
    "UP": lambda x: x.sign() * x.abs().ceil(),
    "HALF_UP": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "HALF_DOWN": lambda x: x.sign() * (x.abs() - 0.5).ceil(),
}


def _one(setting: Any, name: str) -> float:
    """Return the number that a setting holds, however often it repeats it."""
    numbers = set(np.ravel(setting).tolist())
    if len(numbers) != 1:
        raise Refused(f"its {name} differs between channels")
    return float(numbers.pop())


def _limits(bits: Any, signed: int, narrow: int) -> tuple[float, float]:
    span = 2.0 ** (_one(bits, "bit width") - signed)
    return (narrow - span, span - 1) if signed else (0, span - 1 - narrow)


def _operand(value: Any) -> Any:
    """A single number leaves the result's shape alone, as QONNX's own scales do."""
    is_single = is_known(value) and value.size == 1
    return number_or_tensor(value.reshape(()) if is_single else value)


def _has_ties(scale: Any, span: float) -> bool:
    """Between scales that are powers of two, as in hls4ml's models, many values lie halfway."""
    return isinstance(scale, float) and math.frexp(scale)[0] == 0.5 and span <= ROUND_LIMIT


def _signs(x: Tensor, is_constant: bool) -> Tensor:
    return torch.where(x < 0, -1.0, 1.0) if is_constant else 2 * reaches(x) - 1


@translates(f"{DOMAIN}.Quant", settings=["bits"], raw=["scale", "zero"])
@translates(f"{DOMAIN}.IntQuant", settings=["bits"], raw=["scale", "zero"])
def _quant(
    x: Tensor,
    scale: Any,
    zero: Any,
    bits: Any,
    signed: int = 1,
    narrow: int = 1,
    rounding_mode: str = "ROUND",
    is_constant: bool = False,
    reads_input: bool = False,
    rectifies: bool = False,
) -> Tensor:
    """The last three parameters are what `fusions` found."""
    scale, zero, mode = _operand(scale), _operand(zero), rounding_mode.upper()
    low, high = _limits(bits, signed, narrow)
    is_bipolar = signed and _one(bits, "bit width") == 1
    if rectifies and not is_bipolar and isinstance(zero, float) and zero == 0:
        low = 0
    elif rectifies:
        x = x.relu()
    steps = x / scale + zero
    if is_bipolar:
        codes = _signs(steps, is_constant)
    elif is_constant and mode in _EXACT:
        codes = _EXACT[mode](steps.clamp(low, high))
    elif mode in ("ROUND", "HALF_EVEN") and _has_ties(scale, high - low) and not reads_input:
        codes = nearest_even(steps, low, high)  # The host rounds an input so by itself.
    else:
        codes = whole(steps, low, high, rounding_mode)
    return (codes - zero) * scale


@translates(f"{DOMAIN}.BipolarQuant", raw=["scale"])
def _bipolar(x: Tensor, scale: Any, is_constant: bool = False) -> Tensor:
    return _signs(x, is_constant) * _operand(scale)


@translates(f"{DOMAIN}.Trunc", settings=["scale", "zero", "bits", "fifth", "sixth"])
def _truncation(
    x: Tensor,
    scale: Any,
    zero: Any,
    bits: Any,
    fifth: Any,
    sixth: Any = None,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "FLOOR",
) -> Tensor:
    """Drop the low bits of some codes. The newer form has a scale for its result, and clips."""
    scale, zero, mode = _one(scale, "scale"), _one(zero, "zero point"), rounding_mode.upper()
    if sixth is None:
        divisor = 2.0 ** (_one(bits, "bit width") - _one(fifth, "bit width"))
        new_scale, new_zero, high = scale, zero, 2.0 ** _one(fifth, "bit width")
        low = -high
    else:
        new_scale = _one(fifth, "scale")
        divisor = 2.0 ** round(math.log2(new_scale / scale))
        new_zero, (low, high) = zero / divisor, _limits(sixth, signed, narrow)
    codes = x / scale + zero
    if mode in ("FLOOR", "CEIL"):
        # To round to a code and then down is to round down from half a code more.
        codes = codes + (0.5 if mode == "FLOOR" else -0.5)
    else:
        most = 2.0 ** _one(bits, "bit width") - 1
        codes = whole(codes, -most, most)
    return (whole(codes / divisor, low, high, mode) - new_zero) * new_scale


@translates(f"{DOMAIN}.MultiThreshold")
def _multi_threshold(
    x: Tensor,
    _: Tensor,
    *,
    thresholds: Any = None,
    out_scale: float = 1.0,
    out_bias: float = 0.0,
    out_dtype: str = "",
    data_layout: str = "",
) -> Tensor:
    """Count the thresholds that each value reaches. They have a row for each channel, or one."""
    if thresholds is None:
        raise Refused("its thresholds are not stored in the file")
    later_axes = x.dim() - 1 - channel_axis(x.dim(), data_layout)

    def by_channel(column: Any) -> Tensor:
        return tensor(column.astype(np.float32).reshape(-1, *[1] * later_axes))

    rising = np.sort(thresholds.astype(np.float64), axis=1)
    count, first = rising.shape[1], rising[:, :1]
    distance = (rising[:, -1:] - first) / max(count - 1, 1)
    if np.all(np.abs(first + distance * np.arange(count) - rising) < _EVEN * distance):
        reached = whole((x - by_channel(first)) / by_channel(distance) + 1, 0, count, "FLOOR")
    elif count <= _MOST_UNEVEN:
        reached = sum((reaches(x - by_channel(column)) for column in rising.T), torch.zeros(()))
    else:
        raise Refused(f"it has over {_MOST_UNEVEN} thresholds, which are not evenly spaced")
    return reached * out_scale + out_bias
