"""Quantize and dequantize. A pair of them is a rounding, which the core keeps."""

from typing import Any

import torch
from torch import Tensor

from ..element_types import Refused, torch_type
from ..fusions import ROUNDING
from ..values import is_known, tensor
from .rounding import whole
from .table import translates


def _along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shape a scale or a zero point to broadcast with `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    return parameter.reshape(-1, *[1] * len(x.shape[axis:][1:]))


def _code_type(zero: Tensor | None, output_dtype: int) -> torch.dtype:
    if zero is not None:
        return zero.dtype
    return torch_type(output_dtype) if output_dtype else torch.uint8


@translates("QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if block_size:
        raise Refused("it has a scale for each block")
    dtype = _code_type(zero, output_dtype)
    codes = torch.round(x / _along(scale, x, axis))
    codes = codes if zero is None else codes + _along(zero, x, axis).float()
    return codes.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@translates("DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if block_size:
        raise Refused("it has a scale for each block")
    codes = x.float() if zero is None else x.float() - _along(zero, x, axis).float()
    return codes * _along(scale, x, axis)


@translates(ROUNDING, raw=["scale", "zero", "scale_back", "zero_back"])
def _rounding(
    x: Tensor,
    scale: Any,
    zero: Any,
    scale_back: Any,
    zero_back: Any = None,
    *,
    there: dict[str, Any],
    back: dict[str, Any],
    rectifies: bool = False,
) -> Tensor:
    grids = scale, zero, scale_back, zero_back
    tensors: list[Any] = [None if each is None else tensor(each) for each in grids]
    if all(each is None or (is_known(each) and each.size == 1) for each in grids):
        step, offset, *other = (0 if each is None else each.item() for each in grids)
        if other == [step, offset]:
            codes = torch.iinfo(_code_type(tensors[1], there.get("output_dtype", 0)))
            low = 0 if rectifies else codes.min - offset
            return whole(x / step, low, codes.max - offset) * step
    codes = _quantize(x.relu() if rectifies else x, tensors[0], tensors[1], **there)
    return _dequantize(codes, tensors[2], tensors[3], **back)


def in_whole_numbers(weight: Tensor, scales: Any, axis: int) -> Tensor:
    """Return a layer's weights over the `scales` that `whole_weights` found for its outputs."""
    return torch.round(weight / _along(tensor(scales), weight, axis))


def rescaled(sums: Tensor, scales: Any, axis: int, bias: Tensor | None = None) -> Tensor:
    """Return that layer's result, given its sums."""
    y = sums.movedim(axis, -1) * _along(tensor(scales), sums, -1)
    return (y if bias is None else y + bias).movedim(-1, axis)
