"""Operators that make, read or rearrange shapes, and compute nothing."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..element_types import Refused, torch_type, type_code
from ..values import has_free_sizes, is_known, known, tensor
from .table import translates

_PADDINGS = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
#: Most parts of a split. Each is a tensor of its own.
_MOST_PARTS = 4096


def _listed(setting: Any) -> list[Any]:
    return setting if isinstance(setting, list) else [setting]


def _axis(axis: int, rank: int) -> int:
    return range(rank)[axis]


@translates("Shape", raw=["x"])
def _shape(x: Any, start: int = 0, end: int | None = None) -> Any:
    sizes = list(x.shape)[start:end]
    return known(sizes, (len(sizes),))


@translates("Size", raw=["x"])
def _size(x: Any) -> Any:
    return known([math.prod(x.shape)], ())


@translates("ConstantOfShape", settings=["shape"])
def _constant_of_shape(shape: list[Any], value: Any = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return torch.full(shape, value.item(), dtype=torch_type(type_code(value)))


@translates("Range", settings=["start", "limit", "delta"])
def _range(start: Any, limit: Any, delta: Any, stash_type: int = 1) -> Tensor:
    return torch.arange(*(_listed(each)[0] for each in (start, limit, delta)))


@translates("Reshape", settings=["shape"])
def _reshape(x: Tensor, shape: list[Any], allowzero: int = 0) -> Tensor:
    kept = [not allowzero and type(size) is int and size == 0 for size in shape]
    return x.reshape([x.shape[n] if kept[n] else size for n, size in enumerate(shape)])


@translates("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@translates("Squeeze", settings=["axes"])
def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(_listed(axes))


@translates("Unsqueeze", settings=["axes"])
def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.dim() + len(_listed(axes))
    for axis in sorted(_axis(axis, rank) for axis in _listed(axes)):
        x = x.unsqueeze(axis)
    return x


@translates("Transpose")
def _transpose(x: Tensor, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.dim()))))


@translates("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@translates("Split", settings=["split"])
def _split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Any:
    if outputs > _MOST_PARTS:
        raise Refused(f"it has over {_MOST_PARTS} parts")
    return x.split(split or (x.shape[axis] + outputs - 1) // outputs, axis)


@translates("Slice", settings=["starts", "ends", "axes", "steps"])
def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:
            # Counted from the other end, place n is -1 - n, whatever its sign.
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


@translates("Gather", raw=["indices"])
def _gather(x: Tensor, indices: Any, axis: int = 0) -> Tensor:
    axis = _axis(axis, x.dim())
    if is_known(indices) and not indices.ndim:
        return x.select(axis, indices.item())
    if is_known(indices) and not has_free_sizes(indices) and np.any(indices < 0):
        indices = np.where(indices < 0, indices + int(x.shape[axis]), indices)
    indices = tensor(indices).long()
    if x.dim() == 2 and axis == 0 and x.is_floating_point():
        return functional.embedding(indices, x)
    return x[(slice(None),) * axis + (indices,)]


@translates("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, torch.where(indices < 0, indices + x.shape[axis], indices).long())


@translates("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise Refused("it has batch_dims")
    return x[indices.unbind(-1)]


@translates("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise Refused(f"its reduction is {reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


@translates("Expand", settings=["shape"])
def _expand(x: Tensor, shape: list[Any]) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@translates("Tile", settings=["repeats"])
def _tile(x: Tensor, repeats: list[Any]) -> Tensor:
    return x.repeat(repeats)


@translates("Trilu", settings=["k"])
def _triangle(x: Tensor, k: Any = 0, upper: int = 1) -> Tensor:
    return x.triu(_listed(k)[0]) if upper else x.tril(_listed(k)[0])


@translates("Pad", settings=["pads", "value", "axes"])
def _pad(
    x: Tensor, pads: list[Any], value: Any = None, axes: Any = None, mode: str = "constant"
) -> Tensor:
    axes = axes or range(x.dim())
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = padded(x, axis, before, after, _PADDINGS[mode], _listed(value or 0)[0])
    return x


def padded(x: Tensor, axis: int, before: Any, after: Any, mode: str, value: Any = 0) -> Tensor:
    """Pad one axis. torch itself reflects and repeats only the last axes of some ranks."""
    if before == 0 and after == 0:
        return x
    axis = _axis(axis, x.dim())
    if mode == "constant":
        return functional.pad(x, (0, 0) * (x.dim() - 1 - axis) + (before, after), value=value)
    if before < 0 or after < 0:
        raise Refused("it crops, in another mode than constant")
    rows = x.movedim(axis, -1)
    flat = functional.pad(rows.reshape(1, -1, rows.shape[-1]), (before, after), mode)
    return flat.reshape(*rows.shape[:-1], -1).movedim(-1, axis)


@translates("DepthToSpace")
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize * blocksize, -1)).transpose(1, 2).flatten(1, 2)
    blocks = x.unflatten(1, (-1, blocksize, blocksize))
    return blocks.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)


@translates("SpaceToDepth")
def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


@translates("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    x = x.transpose(0, 1) if batch_axis else x
    places, lengths = torch.arange(x.shape[1]), lengths.unsqueeze(-1)
    sources = torch.where(places < lengths, lengths - 1 - places, places)
    y = x[torch.arange(x.shape[0]).unsqueeze(-1), sources]
    return y.transpose(0, 1) if batch_axis else y
