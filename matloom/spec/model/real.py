"""The graph in real numbers: what a bundle means, with no activation rounded or clipped.

The driver measures a suspect call against this. It is never what a call returns.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .catalog import OPERATORS
from .evaluate import Observer, apply, misfit, run_nodes
from .graph import Graph, Node, substitute


def evaluate(
    graph: Graph,
    inputs: Mapping[str, Any],
    observe: Observer | None = None,
    states: dict[str, Any] | None = None,
    with_remainders: bool = False,
) -> Any:
    """Return the outputs, as `evaluate.evaluate` does. Where a function is undefined, NaN.

    `with_remainders` also undoes the rounding of those weights whose remainders the graph has.
    """

    def in_real_numbers(node: Node, values: Mapping[str, Any]) -> tuple[Any, int]:
        function = OPERATORS[node.op].real
        if function is None:
            return apply(node, values)
        args = substitute(node.args, lambda ref: values[ref.name])
        if node.name in graph.curves:
            args["table"] = graph.curves[node.name]
        if node.name in graph.exact_gains:
            args["gain_a"], args["gain_b"] = graph.exact_gains[node.name]
        if with_remainders and (remainder := graph.remainders.get(node.name)):
            args["weight"] = args["weight"] + remainder.weight.astype(np.float32)
            args["bias"] = args["bias"] + remainder.bias
        try:
            return function(**args), 0
        except (ValueError, IndexError, TypeError) as error:
            raise misfit(node, error) from error

    with np.errstate(all="ignore"):
        outputs, _ = run_nodes(graph, inputs, in_real_numbers, observe, states)
    return outputs
