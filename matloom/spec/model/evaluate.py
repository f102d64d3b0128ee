"""The graph evaluated in integers: the reference that the emulator and the RTL must equal."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from matloom.support.errors import MatloomError

from .catalog import OPERATORS, Role
from .expansion import expanded
from .fixed import Codes
from .graph import Graph, Node, refs, substitute
from .loops import LOOP_RANK, StepLoop, with_loops

#: Called with each node of the expanded graph, its value, and how many of its codes saturated.
Observer = Callable[[Node, Any, int], None]
_Compute = Callable[[Node, Mapping[str, Any]], tuple[Any, int]]


def apply(node: Node, values: Mapping[str, Any]) -> tuple[Any, int]:
    """Return one small node's value, given those before it, and how many codes saturated."""
    operator = OPERATORS[node.op]
    args = substitute(node.args, lambda ref: values[ref.name])
    try:
        result = operator.function(**args)
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        raise misfit(node, error) from error
    if operator.role is Role.ARITHMETIC:
        codes, saturations = result
        # Parameters have an axis of channels, which a result of no axes must not gain.
        has_axes = any(np.ndim(values[ref.name]) for ref in refs(node.args))
        return codes if has_axes else np.reshape(codes, ()), saturations
    return result if node.op == "quantize" else (result, 0)


def misfit(node: Node, error: Exception) -> MatloomError:
    return MatloomError(
        f"The input's shape does not suit {node.op} in {node.module or 'the model'}: {error}. "
        "Give an input that the PyTorch model accepts."
    )


def evaluate(
    graph: Graph,
    inputs: Mapping[str, Any],
    observe: Observer | None = None,
    states: dict[str, Codes] | None = None,
) -> tuple[Any, int]:
    """Return the outputs for arrays given by input name, and how many codes saturated.

    `states` holds what earlier runs have put, by the name of the state, and this run adds to it.
    A state that is not there has its initial codes.
    """
    return run_nodes(graph, inputs, apply, observe, states)


def run_nodes(
    graph: Graph,
    inputs: Mapping[str, Any],
    compute: _Compute,
    observe: Observer | None,
    states: dict[str, Any] | None,
) -> tuple[Any, int]:
    """Do what `evaluate` says, with `compute` in the place of `apply`."""
    graph, states = expanded(graph), {} if states is None else states
    parts = list(with_loops(graph.nodes))
    nodes = (
        node for part in parts for node in (part.body if isinstance(part, StepLoop) else [part])
    )
    last_use = {ref.name: node for node in nodes for ref in refs(node.args)}
    for ref in refs(graph.outputs):
        last_use.pop(ref.name, None)
    values, saturations = dict(inputs), 0

    def results() -> Iterator[tuple[Node, Any, int]]:
        for part in parts:
            if isinstance(part, StepLoop):
                yield from _run_loop(part, values, compute)
            else:
                yield part, *compute(part, values)

    for node, value, clipped in results():
        values[node.name] = value
        saturations += clipped
        if node.op == "state" and node.name in states:
            values[node.name] = states[node.name]
        if node.op == "put":
            states[node.args["state"].name] = values[node.name]
        if observe:
            observe(node, values[node.name], clipped)
        for ref in refs(node.args):
            if last_use.get(ref.name) is node:
                values.pop(ref.name, None)
    return substitute(graph.outputs, lambda ref: values[ref.name]), saturations


def _run_loop(
    loop: StepLoop, values: Mapping[str, Any], compute: _Compute
) -> Iterator[tuple[Node, Any, int]]:
    """Yield each node of the body with its value at all steps, and how many codes saturated."""
    outside = {name: values[name] for name in loop.operands}
    steps: dict[str, list[Any]] = {node.name: [] for node in loop.body}
    saturations = dict.fromkeys(steps, 0)
    for step in range(len(outside[loop.sequence])):
        now = {n: x[step : step + 1] if np.ndim(x) == LOOP_RANK else x for n, x in outside.items()}
        for node in loop.body:
            if step and node.op == "previous":
                now[node.name] = steps[loop.carries[node.name]][step - 1]
            else:
                now[node.name], clipped = compute(node, now)
                saturations[node.name] += clipped
            steps[node.name].append(now[node.name])
    for node in loop.body:
        yield node, np.concatenate(steps.pop(node.name)), saturations[node.name]
