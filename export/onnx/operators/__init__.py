"""ONNX's operators, each as a function of tensors. Importing a module adds its own to the table."""

from . import (  # noqa: F401
    elementwise,
    fourier,
    layers,
    qonnx,
    quantized,
    recurrent,
    reductions,
    resizing,
    scikit,
    shapes,
    windows,
)
from .table import OPERATORS as OPERATORS
