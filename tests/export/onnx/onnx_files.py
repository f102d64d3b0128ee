"""Small ONNX files, as each exporter writes them."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn


def from_torch(path, model, x, free=None, dynamo=False):
    """Export a model of one input, `x`. `free` names some of its axes."""
    sizes = {"dynamic_axes": {"x": free}} if free else {}
    if dynamo and free:
        sizes = {"dynamic_shapes": [{axis: torch.export.Dim(name) for axis, name in free.items()}]}
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamo": dynamo, "verbose": False}
        torch.onnx.export(model.eval(), (x,), path, **options, **sizes)
    return path


def from_nodes(path, nodes, shape, name="x", element_type=TensorProto.FLOAT, opset=17, **weights):
    """Save nodes that take one input and give `y`."""
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info(name, element_type, shape)],
        [helper.make_tensor_value_info("y", element_type, None)],
        [numpy_helper.from_array(np.asarray(x), key) for key, x in weights.items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(domain, 1) for domain in {x.domain for x in nodes} - {""}]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def run(path, x):
    options = onnxruntime.SessionOptions()
    # Its fused kernels for quantized layers saturate on some processors.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: np.asarray(x)})


def channels_last_cnn(path):
    """What tf2onnx writes for Keras: transposes around the layers, and uneven padding."""
    random, node = np.random.default_rng(0), helper.make_node

    def weights(*shape):
        return (random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    nodes = [
        node("Transpose", ["image:0"], ["a"], perm=[0, 3, 1, 2]),
        node("Conv", ["a", "w1", "b1"], ["b"], "conv2d/BiasAdd", strides=[2, 2], pads=[0, 0, 1, 1]),
        node("Clip", ["b", "low", "high"], ["c"]),
        node("Conv", ["c", "w2"], ["d"], group=8, auto_pad="SAME_UPPER"),
        node("MaxPool", ["d"], ["e"], kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]),
        node("Transpose", ["e"], ["f"], perm=[0, 2, 3, 1]),
        node("Reshape", ["f", "flat"], ["g"]),
        node("MatMul", ["g", "w3"], ["h"], "dense/MatMul"),
        node("Add", ["h", "b3"], ["y"]),
    ]
    constants = {"low": np.float32(0), "high": np.float32(6), "flat": np.array([-1, 128])}
    constants |= {"w1": weights(8, 3, 3, 3), "b1": weights(8), "w2": weights(8, 1, 3, 3)}
    constants |= {"w3": weights(5, 128).T.copy(), "b3": weights(5)}
    return from_nodes(path, nodes, ["unk__1", 16, 16, 3], "image:0", **constants)


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, **options):
        super().__init__()
        self.layer = kind(6, 8, batch_first=True, **options)
        self.head = nn.LazyLinear(3)
        self(torch.zeros(1, 1, 6))

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1])


def cnn():
    features = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


class Encoder(nn.Module):
    """Its heads are split by arithmetic on the input's shape."""

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(50, 16), nn.Embedding(32, 16)
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        batch, length = x.shape
        x = self.norm(self.table(x) + self.places(torch.arange(length)))
        heads = self.qkv(x).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + nn.functional.gelu(self.out(mixed.transpose(1, 2).reshape(batch, length, -1)))


def mlp():
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 5))
