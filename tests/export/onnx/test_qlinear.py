"""Files in ONNX Runtime's QOperator format, against its own kernels for those operators."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node as node
from onnxruntime import quantization

import matloom
from matloom.export.checks.probes import float_agreement
from matloom.export.onnx.model import read_onnx
from matloom.export.onnx.qlinear import QLINEAR
from matloom.export.onnx.weights import layer_weights
from tests.export.onnx.onnx_files import from_nodes, run

RANDOM = np.random.default_rng(0)
#: Each picture has a colour of its own, so that the answers differ by many levels.
CALIBRATION, X = np.float32(
    RANDOM.normal(size=(2, 64, 3, 8, 8)) + 4 * RANDOM.normal(size=(2, 64, 3, 1, 1))
)


def weights(*shape):
    return np.float32(RANDOM.normal(size=shape) / np.sqrt(np.prod(shape[1:]) or 1))


CONSTANTS = {
    "w1": weights(4, 3, 3, 3), "b1": weights(4), "w2": weights(6, 8), "b2": weights(6),
    "w3": weights(6, 5), "pads": np.array([0, 0, 1, 1] * 2), "scales": np.float32([1, 1, 2, 2]),
    "chosen": np.arange(4).reshape(4, 1, 1) % 2 == 0, "rows": np.array([-1, 8]),
}  # fmt: skip
EVERY_OPERATOR = [
    node("Conv", ["x", "w1", "b1"], ["a"], "conv", pads=[1] * 4),
    node("LeakyRelu", ["a"], ["b"], alpha=0.2),
    node("Sigmoid", ["a"], ["c"]),
    node("Mul", ["b", "c"], ["d"]),
    node("Add", ["d", "a"], ["e"]),
    node("Where", ["chosen", "e", "b"], ["f"]),
    node("Concat", ["f", "c"], ["g"], axis=1),
    node("Pad", ["g", "pads"], ["h"]),
    node("MaxPool", ["h"], ["i"], kernel_shape=[2, 2], strides=[2, 2]),
    node("Resize", ["i", "", "scales"], ["j"], mode="nearest"),
    node("AveragePool", ["j"], ["k"], kernel_shape=[3, 3], strides=[3, 3]),
    node("GlobalAveragePool", ["k"], ["l"]),
    node("Reshape", ["l", "rows"], ["m"]),
    node("Gemm", ["m", "w2", "b2"], ["n"], "dense", transB=1),
    node("MatMul", ["n", "w3"], ["o"]),
    node("Softmax", ["o"], ["p"], axis=-1),
    node("Add", ["p", "o"], ["y"]),
]


def quantized(folder, nodes, opset=17, **options):
    class Samples(quantization.CalibrationDataReader):
        batches = iter([{"x": CALIBRATION}])

        def get_next(self):
            return next(self.batches, None)

    used = {name: x for name, x in CONSTANTS.items() if any(name in n.input for n in nodes)}
    plain = from_nodes(folder / "plain.onnx", nodes, ["batch", 3, 8, 8], opset=opset, **used)
    # With 7 bits for a weight, no processor's kernels saturate.
    options |= {"reduce_range": True, "quant_format": quantization.QuantFormat.QOperator}
    options |= {"extra_options": {"ForceQuantizeNoInputCheck": True}}
    options.setdefault("activation_type", quantization.QuantType.QUInt8)
    quantization.quantize_static(plain, folder / "m.onnx", Samples(), **options)
    return folder / "m.onnx"


def share_of_equal(found, wanted):
    step = np.diff(np.unique(wanted)).min()
    return np.mean(np.abs(np.asarray(found) - wanted) < step / 4)


@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"activation_type": quantization.QuantType.QInt8},
        {"weight_type": quantization.QuantType.QUInt8},
    ],
    ids=["by channel", "signed", "weights with a zero point"],
)
def test_each_operator_gives_the_codes_of_its_kernel(tmp_path, options):
    path = quantized(tmp_path, EVERY_OPERATOR, **options)
    assert {each.op_type for each in onnx.load(path).graph.node} >= set(QLINEAR)
    model, (wanted,) = read_onnx(path), run(path, X)
    assert share_of_equal(model(torch.tensor(X)), wanted) > 0.95
    assert share_of_equal(model.translated()(torch.tensor(X)), wanted) > 0.95


def test_the_core_runs_every_operator(tmp_path):
    path = quantized(tmp_path, EVERY_OPERATOR, per_channel=True)
    with matloom.connect("emu") as device:
        net = device.load(matloom.export_model(path, CALIBRATION))
        found = net(X)
        assert matloom.compare(path, net, X).passed
    assert net.stats.host_ops == []
    assert share_of_equal(found, run(path, X)[0]) > 0.9


@pytest.mark.parametrize("opset", [11, 17])
def test_a_layer_keeps_its_integer_weights(tmp_path, opset):
    convolution = node("Conv", ["x", "w1", "b1"], ["y"], "conv")
    path = quantized(tmp_path, [convolution], opset, per_channel=True)
    bundle = matloom.export_model(path, CALIBRATION)
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}
    (ours,) = (each.args["weight"] for each in bundle.graph.nodes if "weight" in each.args)
    theirs = stored["w1_quantized"].transpose(0, 2, 3, 1).reshape(ours.shape)
    np.testing.assert_array_equal(ours / np.abs(ours).max(), theirs / np.abs(theirs).max())
    with matloom.connect("emu") as device:
        assert share_of_equal(device.load(bundle)(X), run(path, X)[0]) > 0.99

    imaged = layer_weights(read_onnx(path).contents.program)
    assert float_agreement(imaged["conv_quant.weight"], CONSTANTS["w1"]) > 35
    assert float_agreement(imaged["conv_quant.bias"], CONSTANTS["b1"]) > 35


def test_a_result_with_no_zero_point_is_signed_as_its_operand_is(tmp_path):
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["a"]),
        node("QLinearAdd", ["a", "s", "z", "a", "s", "z", "s"], ["b"], domain="com.microsoft"),
        node("DequantizeLinear", ["b", "s"], ["y"]),
    ]
    path = from_nodes(tmp_path / "m.onnx", nodes, [2], s=np.float32(0.5), z=np.int8(0))
    assert read_onnx(path).translated()(torch.tensor([1.0, -2.0])).tolist() == [2, -4]
