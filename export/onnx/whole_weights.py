"""Finding the layers whose weights are whole numbers times a scale for each output.

Such a layer multiplies by the whole numbers and then by the scales, so that export need not round
its weights again. A second rounding would tip many of the activations that the model rounds itself.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .program import OnnxStep
from .qonnx import DOMAIN

Constants = Mapping[str, NDArray[Any]]

INTEGER_QUANTIZERS = f"{DOMAIN}.Quant", f"{DOMAIN}.IntQuant"
QUANTIZERS = *INTEGER_QUANTIZERS, f"{DOMAIN}.BipolarQuant"
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def with_weight_scales(
    step: OnnxStep, makers: Mapping[str, OnnxStep], constants: Constants
) -> OnnxStep:
    """Give such a layer the attribute `weight_scales`."""
    if step.op not in _LAYERS or len(step.inputs) < 2:
        return step
    scales = _scales(step.inputs[1], makers, constants)
    if scales is None or scales.ndim < 2 or not np.all(scales):
        return step
    is_transposed = step.op == "Gemm" and step.attributes.get("transB")
    axis = 0 if step.op == "Conv" or is_transposed else -1 if step.op == "MatMul" else 1
    by_output = np.moveaxis(scales, axis, 0).reshape(scales.shape[axis], -1)
    if np.any(by_output != by_output[:, :1]):
        return step
    column = by_output[:, 0].astype(np.float32)
    if np.all(column == column[0]):
        column = column[:1]
    elif step.op == "ConvTranspose" and step.attributes.get("group", 1) > 1:
        return step
    return replace(step, attributes={**step.attributes, "weight_scales": column})


def _scales(name: str, makers: Mapping[str, OnnxStep], constants: Constants) -> NDArray[Any] | None:
    """Return the scale of each of a stored tensor's values, if they are multiples of it."""
    step = makers.get(name)
    if step is None:
        return None
    if step.op in ("Identity", "Transpose"):
        scales = _scales(step.inputs[0], makers, constants)
        if step.op == "Identity" or scales is None:
            return scales
        return scales.transpose(step.attributes.get("perm"))
    if step.op not in ("DequantizeLinear", *QUANTIZERS) or step.attributes.get("block_size"):
        return None
    source, *grid = filter(None, step.inputs[:3])
    while source in makers and makers[source].op in ("Cast", "QuantizeLinear"):
        source = makers[source].inputs[0]
    if not constants.keys() >= {source, *grid}:
        return None
    weight, scale, *zero = (constants[each] for each in (source, *grid))
    if step.op == "DequantizeLinear" and scale.size > 1:
        later_axes = len(weight.shape[step.attributes.get("axis", 1) :]) - 1
        scale = scale.reshape(-1, *[1] * later_axes)
    if any(np.any(each != np.rint(each)) for each in zero):
        return None
    try:
        return np.broadcast_to(scale, weight.shape)
    except ValueError:  # The operator itself then says what is wrong.
        return None
