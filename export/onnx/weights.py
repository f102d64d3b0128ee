"""The weights of an ONNX file as a PyTorch checkpoint would hold them, for image files."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .program import OnnxProgram, OnnxStep
from .steps import Interpreter
from .values import Bounded, Value
from .whole_weights import QUANTIZERS

#: What may stand between a stored tensor and the layer that reads it.
_PREPARATIONS = ("Cast", "DequantizeLinear", "Identity", "Mul", "QuantizeLinear", "Transpose")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def layer_weights(program: OnnxProgram) -> dict[str, NDArray[Any]]:
    """Return LAYER.weight as [out, in] and LAYER.bias, and other arrays by their own names."""
    constants: dict[str, Value] = dict(program.constants)
    readers: dict[str, list[OnnxStep]] = defaultdict(list)
    for step in program.steps:
        is_constant = all(name in constants for name in filter(None, step.inputs))
        if is_constant and step.op in QUANTIZERS:
            step = replace(step, attributes={**step.attributes, "is_constant": True})
        if is_constant and step.op in (*_PREPARATIONS, *QUANTIZERS):
            with Bounded():
                results = Interpreter(program.opset).results(step, constants)
            constants[step.outputs[0]] = results[0]
            continue
        for name in step.inputs:
            readers[name].append(step)
    arrays = {name: np.asarray(x) for name, x in constants.items() if name in readers}

    found: dict[str, NDArray[Any]] = {}
    taken: set[str] = set()
    for step in program.steps:
        if step.op in _LAYERS and step.inputs[1:2] and step.inputs[1] in arrays:
            weight, bias = step.inputs[1], _bias(step, readers, arrays)
            stems = (re.fullmatch(r"(.+)\.(weight|bias)", name) for name in (weight, bias))
            layer = next((stem[1] for stem in stems if stem), step.name)
            layer = step.name if f"{layer}.weight" in found else layer
            found[f"{layer}.weight"] = _as_in_pytorch(step, arrays[weight])
            if bias:
                found[f"{layer}.bias"] = arrays[bias].reshape(-1) * step.attributes.get("beta", 1)
            taken |= {weight, bias}
        for name in step.inputs:
            x = arrays.get(name)
            if name not in taken and x is not None and x.dtype.kind == "f" and x.size > 1:
                found.setdefault(name, x)
    return found


def _bias(
    step: OnnxStep, readers: dict[str, list[OnnxStep]], arrays: dict[str, NDArray[Any]]
) -> str:
    """Return the name of a layer's bias, or "". A MatMul's is added by the next operator."""
    after = readers[step.outputs[0]]
    is_added = step.op == "MatMul" and [each.op for each in after] == ["Add"]
    candidates = after[0].inputs if is_added else step.inputs[2:]
    rows = (name for name in candidates if name in arrays and np.squeeze(arrays[name]).ndim < 2)
    return next(rows, "")


def _as_in_pytorch(step: OnnxStep, weight: NDArray[Any]) -> NDArray[Any]:
    is_input_major = step.op in ("Gemm", "MatMul") and not step.attributes.get("transB")
    weight = weight.swapaxes(-1, -2) if is_input_major and weight.ndim > 1 else weight
    return np.asarray(weight * step.attributes.get("alpha", 1), order="C")
