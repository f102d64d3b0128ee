"""Operators that compute each value from those at the same place."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..element_types import Refused, torch_type
from ..fusions import NAN_GUARD
from ..values import number_or_tensor, tensor
from .table import translates

_UNARY = {
    "Abs": torch.abs,
    "Atan": torch.atan,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "HardSwish": functional.hardswish,
    "Log": torch.log,
    "Mish": functional.mish,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Tanh": torch.tanh,
}
#: Those that take more than two operands go through them from the left.
_BINARY = {
    "Add": torch.add,
    "And": torch.logical_and,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}
#: The constants of SELU, as ONNX rounds them.
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: reduce(function, operands)


for _name, _function in _UNARY.items():
    translates(_name)(_unary(_function))
for _name, _function in _BINARY.items():
    translates(_name)(_binary(_function))


@translates("Identity", raw=["x"])
def _identity(x: Any) -> Any:
    return x


@translates("Dropout", settings=["training_mode"])
def _dropout(x: Tensor, ratio: Any = None, training_mode: bool = False, seed: int = 0) -> Tensor:
    if training_mode:
        raise Refused("it is in training mode")
    return x


@translates("Cast")
def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = torch_type(to)
    return x if x.dtype == dtype else x.to(dtype)


@translates("CastLike", raw=["like"])
def _cast_like(x: Tensor, like: Any, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = tensor(like).dtype
    return x if x.dtype == dtype else x.to(dtype)


@translates("Div")
def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@translates("Mod")
def _modulo(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@translates("Pow", raw=["exponent"])
def _power(x: Tensor, exponent: Any) -> Tensor:
    result = torch.pow(x, number_or_tensor(exponent))
    return result if result.dtype == x.dtype else result.to(x.dtype)


@translates("Mean")
def _mean(*operands: Tensor) -> Tensor:
    return reduce(torch.add, operands) / len(operands)


@translates("Where")
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@translates(NAN_GUARD, settings=["value"])
def _without_nan(value: Any, x: Tensor) -> Tensor:
    return torch.nan_to_num(x, value[0] if isinstance(value, list) else value)


@translates("Clip", raw=["min", "max"])
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (n if n is None or type(n) is float else number_or_tensor(n) for n in (min, max))
    x = x if low is None else torch.clamp_min(x, low)
    return x if high is None else torch.clamp_max(x, high)


@translates("LeakyRelu")
def _leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@translates("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.relu(x) + slope * torch.clamp_max(x, 0)


@translates("ThresholdedRelu")
def _thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.threshold(x, alpha, 0.0)


@translates("Elu")
def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@translates("Selu")
def _selu(x: Tensor, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return functional.elu(x, alpha) * gamma


@translates("Celu")
def _celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@translates("Gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@translates("Swish")
def _swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@translates("HardSigmoid")
def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return torch.clamp(alpha * x + beta, 0, 1)
