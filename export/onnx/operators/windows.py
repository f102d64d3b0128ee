"""Convolution and pooling. Their tensors are [batch, channel, places...]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..element_types import Refused
from .quantized import in_whole_numbers, rescaled
from .shapes import padded
from .table import translates

Numbers = Sequence[int] | None


@dataclass(frozen=True)
class _Windows:
    """How a kernel slides along each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Any]
    after: list[Any]

    @property
    def spans(self) -> list[int]:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def suit_torchs_pools(self) -> bool:
        is_narrow = all(2 * n <= k for n, k in zip(self.before, self.kernel, strict=True))
        return self.before == self.after and is_narrow and set(self.dilations) == {1}

    def function(self, name: str) -> Any:
        """Return torch's function for this many axes, such as conv2d for "conv"."""
        return getattr(functional, f"{name}{len(self.kernel)}d")

    def overhang(self, x: Tensor, ceil_mode: int) -> list[Any]:
        """Return how far the last window reaches past the padding. It must start before that."""
        found = []
        for n, (span, stride) in enumerate(zip(self.spans, self.strides, strict=True)):
            start_of_padding = x.shape[2 + n] + self.before[n]
            length = start_of_padding + self.after[n]
            extra = (span - length) % stride if ceil_mode else 0
            found.append(extra if length + extra - span < start_of_padding else 0)
        return found


def _windows(
    x: Tensor, kernel: Any, strides: Numbers, dilations: Numbers, pads: Numbers, auto_pad: str
) -> _Windows:
    count = len(kernel)
    if count != x.dim() - 2 or count > 3:
        raise Refused(f"its kernel has {count} axes, and its input has the shape {tuple(x.shape)}")
    pads = list(pads or [0] * 2 * count)
    strides, dilations = list(strides or [1] * count), list(dilations or [1] * count)
    found = _Windows(list(kernel), strides, dilations, pads[:count], pads[count:])
    if auto_pad.startswith("SAME"):
        for n, (span, stride) in enumerate(zip(found.spans, found.strides, strict=True)):
            total = max(span - stride + -x.shape[2 + n] % stride, 0)
            found.before[n], found.after[n] = _halves(total, auto_pad)
    return found


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _with_margins(x: Tensor, before: Any, after: Any, mode: str, value: float = 0) -> Tensor:
    """Pad with the channels last, as the core keeps them, so that the windows are not copied."""
    x = x.movedim(1, -1)
    for n, margins in enumerate(zip(before, after, strict=True)):
        x = padded(x, 1 + n, *margins, mode, value)
    return x.movedim(-1, 1)


@translates("Conv")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
    weight_scales: Any = None,
) -> Tensor:
    windows = _windows(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = windows.before
    if windows.before != windows.after:
        x, padding = _with_margins(x, windows.before, windows.after, "constant"), [0] * len(padding)
    convolve = windows.function("conv")
    geometry = windows.strides, padding, windows.dilations, group
    if weight_scales is None:
        return convolve(x, weight, bias, *geometry)
    sums = convolve(x, in_whole_numbers(weight, weight_scales, 0), None, *geometry)
    return rescaled(sums, weight_scales, 1, bias)


@translates("ConvTranspose")
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
    weight_scales: Any = None,
) -> Tensor:
    windows = _windows(x, weight.shape[2:], strides, dilations, pads, "NOTSET")
    count = len(windows.kernel)
    if weight_scales is not None:
        weight = in_whole_numbers(weight, weight_scales, 1)
    convolve = windows.function("conv_transpose")
    extra = output_padding or [0] * count
    y = convolve(x, weight, None, windows.strides, 0, extra, group, windows.dilations)
    for n, stride in enumerate(windows.strides):
        before, after, size = windows.before[n], windows.after[n], y.shape[2 + n]
        if output_shape:
            # Places that no input reaches are added at the end, and hold only the bias.
            wanted = output_shape[n - count]
            y = padded(y, 2 + n, 0, max(wanted - size, 0), "constant")
            before, after = _halves(max(size - wanted, 0), auto_pad)
        elif auto_pad.startswith("SAME"):
            before, after = _halves(size - x.shape[2 + n] * stride, auto_pad)
        if min(before, after) < 0:
            raise Refused("its kernel is narrower than its stride")
        y = y.narrow(2 + n, before, y.shape[2 + n] - before - after)
    if weight_scales is not None:
        return rescaled(y, weight_scales, 1, bias)
    return y if bias is None else (y.movedim(1, -1) + bias).movedim(-1, 1)


@translates("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    storage_order: int = 0,
    strides: Numbers = None,
) -> Tensor:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool = windows.function("max_pool")
    if windows.suit_torchs_pools:
        return pool(x, kernel_shape, windows.strides, windows.before, 1, bool(ceil_mode))
    after = [a + b for a, b in zip(windows.after, windows.overhang(x, ceil_mode), strict=True)]
    if set(windows.dilations) != {1} and any([*windows.before, *after]):
        raise Refused("it is both dilated and padded")
    # A copy of the edge never wins over the edge, which is in the same window.
    x = _with_margins(x, windows.before, after, "replicate")
    return pool(x, kernel_shape, windows.strides, 0, windows.dilations)


@translates("AveragePool")
def _average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    if windows.suit_torchs_pools:
        settings = windows.strides, windows.before, bool(ceil_mode), bool(count_include_pad)
        return windows.function("avg_pool")(x, kernel_shape, *settings)
    overhang = windows.overhang(x, ceil_mode)
    if count_include_pad and any(overhang):  # ONNX and ONNX Runtime disagree on this count.
        raise Refused("it counts its padding, and its last window reaches past that")

    def sums(x: Tensor, margin: float) -> Tensor:
        x = _with_margins(x, windows.before, windows.after, "constant", margin)
        x = _with_margins(x, [0] * len(overhang), overhang, "constant")
        channels = int(x.shape[1])
        ones = torch.ones(channels, 1, *kernel_shape)
        convolve = windows.function("conv")
        return convolve(x, ones, None, windows.strides, 0, windows.dilations, channels)

    counts = sums(torch.ones(1, 1, *map(int, x.shape[2:])), count_include_pad)
    return sums(x, 0) / counts


@translates("GlobalAveragePool")
def _global_average_pool(x: Tensor) -> Tensor:
    return getattr(functional, f"adaptive_avg_pool{x.dim() - 2}d")(x, 1)


@translates("GlobalMaxPool")
def _global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)
