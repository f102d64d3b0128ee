"""Replacing some nodes of an ONNX graph by others that compute the same."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    return {name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()}


class Rewriting:
    """One pass over a graph's own nodes. It does not enter the bodies of branches and loops."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._nodes: list[onnx.NodeProto] = []
        self._stored = {each.name: each for each in graph.initializer}
        #: The node that gives each value, among those that have been passed.
        self.makers: dict[str, onnx.NodeProto] = {}
        self._taken = {name for node in graph.node for name in (*node.input, *node.output)}
        self._stem = ""

    def apply(self, replacement: Callable[[onnx.NodeProto], str | None]) -> None:
        """`replacement` adds the nodes for one, and returns their result; or None to keep it."""
        for node in self._graph.node:
            self._stem = node.name or node.op_type
            if (result := replacement(node)) is None:
                self._append(node)
            else:
                name = f"{self._stem}_result"
                self._append(onnx.helper.make_node("Identity", [result], node.output[:1], name))
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in self._nodes]
        del self._graph.node[:]
        self._graph.node.extend(nodes)
        _make_names_unique(self._graph)

    def add(self, op: str, /, *inputs: str, named: str = "", **attributes: Any) -> str:
        """Add a node of one output, and return that. It is named after the one that it replaces."""
        node = onnx.helper.make_node(op, inputs, [""], named, **attributes)
        return self.add_like(node, *inputs)[0]

    def add_like(self, model: onnx.NodeProto, *inputs: str) -> list[str]:
        """Add a copy of a node with other inputs, and return its outputs."""
        outputs = [self._new_name() for _ in model.output]
        name = model.name or f"{self._stem}_{model.op_type}"
        node = onnx.helper.make_node(model.op_type, inputs, outputs, name)
        node.attribute.extend(model.attribute)
        self._append(node)
        return outputs

    def number(self, value: Any, dtype: type = np.float32) -> str:
        """Add a constant, and return its name."""
        tensor = onnx.numpy_helper.from_array(np.asarray(value, dtype), self._new_name())
        self._graph.initializer.append(tensor)
        self._stored[tensor.name] = tensor
        return str(tensor.name)

    def constant(self, name: str) -> NDArray[Any] | None:
        """Return a value if the file stores it."""
        maker = self.makers.get(name)
        if maker and maker.op_type == "Constant" and "value" in attributes_of(maker):
            return onnx.numpy_helper.to_array(attributes_of(maker)["value"])
        return onnx.numpy_helper.to_array(self._stored[name]) if name in self._stored else None

    def _append(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)
        self.makers.update(dict.fromkeys(filter(None, node.output), node))

    def _new_name(self) -> str:
        name = f"{self._stem}:{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _make_names_unique(graph: onnx.GraphProto) -> None:
    """ONNX Runtime refuses two nodes of one name."""
    seen = set()
    for number, node in enumerate(graph.node):
        while node.name and node.name in seen:
            node.name += f"_{number}"
        seen.add(node.name)
