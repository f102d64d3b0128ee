"""Products, norms and attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..element_types import Refused
from .quantized import in_whole_numbers, rescaled
from .table import translates

#: ONNX's default for every norm.
_EPSILON = 1e-5


@translates("MatMul")
def _matmul(a: Tensor, b: Tensor, *, weight_scales: Any = None) -> Tensor:
    if weight_scales is None:
        return a @ b
    return rescaled(a @ in_whole_numbers(b, weight_scales, -1), weight_scales, -1)


@translates("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    weight_scales: Any = None,
) -> Tensor:
    y = _matmul(a.t() if transA else a, b.t() if transB else b, weight_scales=weight_scales)
    y = y if alpha == 1 else y * alpha
    return y if c is None else y + (c if beta == 1 else c * beta)


@translates("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@translates("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = _EPSILON,
    momentum: float = 0.0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise Refused("it is in training mode, or has statistics for each place")
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@translates("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = _EPSILON) -> Tensor:
    return functional.group_norm(x, len(scale), scale, bias, epsilon)


@translates("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> Tensor:
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


@translates("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> Tensor:
    y = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return y if bias is None else y + bias


@translates("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], eps=epsilon) * scale


@translates("LpNormalization")
def _lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return functional.normalize(x, p, axis)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """Return [batch, head, position, channel]. An input of three axes has its heads in the last."""
    return x if x.dim() == 4 else x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _like(y: Tensor, x: Tensor) -> Tensor:
    return y if x.dim() == 4 else y.transpose(1, 2).flatten(2)


@translates("Attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *cache: Tensor | None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    if cache or softcap:
        raise Refused("it has a cache of keys and values, or a softcap")
    q = _by_head(query, q_num_heads)
    k, v = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    if mask is not None and mask.shape[-1] != k.shape[2]:
        raise Refused("its mask is shorter than its keys")
    if mask is not None and is_causal:
        earlier = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        mask = mask & earlier if mask.dtype == torch.bool else mask.where(earlier, -math.inf)
    y = functional.scaled_dot_product_attention(
        q,
        k,
        v,
        mask,
        is_causal=bool(is_causal) and mask is None,
        scale=scale,
        enable_gqa=bool(q.shape[1] != k.shape[1]),
    )
    return _like(y, query)


@translates("RotaryEmbedding")
def _rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        cosines, sines = cosines[positions], sines[positions]
    cosines, sines = cosines.unsqueeze(1), sines.unsqueeze(1)
    turned = heads[..., :width]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    parts = [a * cosines - b * sines, a * sines + b * cosines]
    turned = torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)
    return _like(torch.cat([turned, heads[..., width:]], -1), x)
