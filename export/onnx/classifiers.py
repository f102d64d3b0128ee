"""The ending that skl2onnx gives a classifier: the best label, and a dictionary of probabilities.

The core gives the probabilities as an array, and the bundle keeps the labels.
"""

import onnx

#: What may stand between the choice of a class and the output that names it.
_CARRIERS = ("Cast", "Identity", "Reshape")


def take_labels(graph: onnx.GraphProto) -> tuple[list[str], list[str]]:
    """Change a graph to give only arrays. Return the classes, and the outputs that it has lost."""
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            _forget_type(graph, node.output[0])
    found = {output.name: _classes(graph, output.name) for output in graph.output}
    lost = [name for name, classes in found.items() if classes]
    if len(lost) in (0, len(found)):
        return [], []
    for output in [output for output in graph.output if output.name in lost]:
        graph.output.remove(output)
    return found[lost[0]], lost


def _forget_type(graph: onnx.GraphProto, name: str) -> None:
    array = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, None])
    for value in (*graph.output, *graph.value_info):
        if value.name == name:
            value.CopyFrom(array)


def _classes(graph: onnx.GraphProto, name: str) -> list[str]:
    """Return the labels among which a value is the best, if it is that."""
    for node in reversed(graph.node):
        if name not in node.output[:1]:
            continue
        if node.op_type in _CARRIERS:
            name = node.input[0]
        elif node.op_type == "ArrayFeatureExtractor":
            tables = [each for each in graph.initializer if each.name == node.input[0]]
            return [str(x) for each in tables for x in onnx.numpy_helper.to_array(each).flat]
        else:
            lists = [each for each in node.attribute if each.name.startswith("classlabels")]
            numbers = [str(number) for each in lists for number in each.ints]
            return numbers or [text.decode() for each in lists for text in each.strings]
    return []
