"""The operators that skl2onnx writes for scikit-learn's scalers and linear models."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..element_types import Refused
from .table import translates

_TRANSFORMS = {"NONE": lambda x: x, "LOGISTIC": torch.sigmoid, "SOFTMAX": lambda x: x.softmax(-1)}


@translates("Scaler")
def _scaler(x: Tensor, *, offset: list[float], scale: list[float]) -> Tensor:
    return (x - torch.tensor(offset)) * torch.tensor(scale)


@translates("Normalizer")
def _normalizer(x: Tensor, norm: str = "MAX") -> Tensor:
    if norm == "MAX":
        return x / x.amax(-1, keepdim=True)
    return functional.normalize(x, {"L1": 1, "L2": 2}[norm], -1)


@translates("LinearRegressor")
def _linear_regressor(
    x: Tensor,
    *,
    coefficients: list[float],
    intercepts: list[float] | None = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    if post_transform not in _TRANSFORMS:
        raise Refused(f"its post_transform is {post_transform}")
    weight = torch.tensor(coefficients).reshape(targets, -1)
    bias = torch.tensor(intercepts) if intercepts else None
    return _TRANSFORMS[post_transform](functional.linear(x.float(), weight, bias))


@translates("LinearClassifier")
def _linear_classifier(
    x: Tensor,
    *,
    coefficients: list[float],
    intercepts: list[float],
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Any]:
    """Its first output, the best label, has been taken out of the graph."""
    if len(intercepts) != len(classlabels_ints or classlabels_strings):
        raise Refused("it does not have a row of coefficients for each class")
    settings: dict[str, Any] = {"post_transform": post_transform, "targets": len(intercepts)}
    return [
        None,
        _linear_regressor(x, coefficients=coefficients, intercepts=intercepts, **settings),
    ]
