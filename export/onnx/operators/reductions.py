"""Operators that combine the values along some axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .shapes import flatten
from .table import translates


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep else x.squeeze(axes)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
}


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return function(x.unsqueeze(-1), [-1], False)
        axes = [axes] if isinstance(axes, int) else axes or list(range(x.dim()))
        result = function(x, axes, bool(keepdims))
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return reduce


def _place_of(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def place(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return place


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def softmax(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # It went over all the axes from this one on.
        axis = 1 if axis is None else axis
        if axis in (-1, x.dim() - 1):
            return function(x, -1)
        return function(flatten(x, axis), -1).reshape(x.shape)

    return softmax


for _name, _function in _REDUCTIONS.items():
    translates(_name, settings=["axes"])(_reduction(_function))
translates("ArgMax")(_place_of(torch.argmax))
translates("ArgMin")(_place_of(torch.argmin))
translates("Softmax")(_softmax(torch.softmax))
translates("LogSoftmax")(_softmax(torch.log_softmax))


@translates("CumSum", settings=["axis"])
def _cumulative_sum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    sums = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    sums = sums if sums.dtype == x.dtype else sums.to(x.dtype)
    return sums - x if exclusive else sums
