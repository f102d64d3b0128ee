"""Resizing and transposed convolutions, against ONNX Runtime."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node as node

import matloom
from matloom.export.checks.probes import float_agreement
from matloom.export.onnx.model import read_onnx
from tests.export.onnx.onnx_files import from_nodes, run

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 2, 10, 7)).astype(np.float32)
KERNEL = {"w": np.float32(RANDOM.normal(size=(2, 3, 3, 2))), "b": np.float32([1, -2, 3])}


def assert_translated(path):
    found = read_onnx(path).translated()(torch.tensor(X))
    np.testing.assert_allclose(found, run(path, X)[0], atol=1e-4)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("corners", ["align_corners", "half_pixel_symmetric"])
@pytest.mark.parametrize("scales", [(1.3, 2.5), (0.65, 0.62), (0.15, 2)])
def test_resize_at_a_scale_that_gives_a_fractional_size(tmp_path, mode, corners, scales):
    resize = node(
        "Resize", ["x", "", "s"], ["y"], mode=mode, coordinate_transformation_mode=corners
    )
    scales = np.float32([1, 1, *scales])
    assert_translated(from_nodes(tmp_path / "m.onnx", [resize], X.shape, opset=19, s=scales))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(
    ("op", "opset", "scales"), [("Upsample", 9, (2, 1.5)), ("Resize", 10, (0.7, 3))]
)
def test_the_older_forms_of_resize(tmp_path, mode, op, opset, scales):
    nodes, scales = [node(op, ["x", "s"], ["y"], mode=mode)], np.float32([1, 1, *scales])
    assert_translated(from_nodes(tmp_path / "m.onnx", nodes, X.shape, opset=opset, s=scales))


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("shape", [(20, 19), (21, 20), (22, 21)])
def test_a_transposed_convolution_with_an_output_shape(tmp_path, auto_pad, shape):
    options = {"strides": [2, 3], "output_shape": shape, "auto_pad": auto_pad}
    nodes = [node("ConvTranspose", ["x", "w", "b"], ["y"], **options)]
    assert_translated(from_nodes(tmp_path / "m.onnx", nodes, X.shape, **KERNEL))


def test_both_run_on_the_core(tmp_path):
    corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    nodes = [
        node("ConvTranspose", ["x", "w", "b"], ["up"], strides=[2, 3], output_shape=[20, 21]),
        node("Resize", ["up", "", "s"], ["y"], **corners),
    ]
    scales = np.float32([1, 1, 0.77, 1.1])
    path = from_nodes(tmp_path / "m.onnx", nodes, X.shape, s=scales, **KERNEL)
    with matloom.connect("emu") as device:
        found = device.load(matloom.export_model(path, X))(X[::-1] * 0.9)
    assert float_agreement(found, run(path, X[::-1] * 0.9)[0]) > 40
