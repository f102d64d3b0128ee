"""ONNX's element types in torch. Every floating-point type is computed in float32."""

from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

_Proto = onnx.TensorProto
HALVES = (_Proto.FLOAT16, _Proto.BFLOAT16)
TYPES = dict.fromkeys((_Proto.FLOAT, _Proto.DOUBLE, *HALVES), torch.float32) | {
    _Proto.BOOL: torch.bool,
    _Proto.UINT8: torch.uint8,
    _Proto.INT8: torch.int8,
    _Proto.INT16: torch.int16,
    _Proto.INT32: torch.int32,
    _Proto.INT64: torch.int64,
}


class Refused(Exception):
    """A use of an operator that has no translation. The message says what is special about it."""


def type_code(array: NDArray[Any]) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))


def type_name(code: int) -> str:
    return _Proto.DataType.Name(code) if code in _Proto.DataType.values() else str(code)


def torch_type(code: int) -> torch.dtype:
    if code not in TYPES:
        raise Refused(f"values of the type {type_name(code)} are not supported")
    return TYPES[code]


def as_computed(array: NDArray[Any]) -> NDArray[Any]:
    """Return floating point of any width as float32, and other arrays as they are."""
    if array.dtype.name in ("float64", "float16", "bfloat16"):
        with np.errstate(all="ignore"):
            return array.astype(np.float32)
    return array
