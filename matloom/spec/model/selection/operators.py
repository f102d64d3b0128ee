"""The closed list of what a selection may do. It has no product, and so no layer.

Each operator has the name under which the model's own framework knows it.
"""

from collections.abc import Callable
from typing import Any

from . import onnx_operators, torch_operators

#: Takes one of the results of an operator that has several.
ITEM = "item"

#: These choose, and the core cannot.
SELECTS = onnx_operators.SELECTS | torch_operators.SELECTS
#: These read only the shapes of their operands.
MEASURES = onnx_operators.MEASURES | torch_operators.MEASURES
#: These copy values, and compute none.
MOVES: dict[str, Callable[..., Any]] = onnx_operators.MOVES | torch_operators.MOVES
MOVES[ITEM] = lambda results, place: results[place]

OPERATORS = SELECTS | MEASURES | MOVES | onnx_operators.ARITHMETIC | torch_operators.ARITHMETIC
