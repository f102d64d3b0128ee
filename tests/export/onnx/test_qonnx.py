"""QONNX's operators, against values worked out from their definitions."""

from functools import partial

import numpy as np
import pytest
import torch
from onnx import helper

import matloom
from matloom.export.onnx.model import read_onnx
from tests.export.onnx.onnx_files import from_nodes

node = helper.make_node
custom = partial(node, domain="qonnx.custom_op.general")
#: The table of rounding modes in the specification of Quant.
VALUES = [5.5, 2.5, 1.6, 1.1, 1.0, -1.0, -1.1, -1.6, -2.5, -5.5]
MODES = {
    "ROUND": [6, 2, 2, 1, 1, -1, -1, -2, -2, -6],
    "CEIL": [6, 3, 2, 2, 1, -1, -1, -1, -2, -5],
    "FLOOR": [5, 2, 1, 1, 1, -1, -2, -2, -3, -6],
    "UP": [6, 3, 2, 2, 1, -1, -2, -2, -3, -6],
    "DOWN": [5, 2, 1, 1, 1, -1, -1, -1, -2, -5],
    "HALF_UP": [6, 3, 2, 1, 1, -1, -1, -2, -3, -6],
    "HALF_DOWN": [5, 2, 2, 1, 1, -1, -1, -2, -2, -5],
}


def assert_gives(folder, operator, x, wanted, **constants):
    """Check both the reference and the translation, in an operator set as old as such files."""
    x, constants = np.float32(x), {name: np.float32(c) for name, c in constants.items()}
    model = read_onnx(from_nodes(folder / "m.onnx", [operator], x.shape, opset=9, **constants))
    for form in (model, model.translated()):
        np.testing.assert_allclose(form(torch.tensor(x)), wanted, atol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_rounding_modes(tmp_path, mode):
    quant = custom("Quant", ["x", "s", "z", "b"], ["y"], signed=1, narrow=0, rounding_mode=mode)
    x, wanted = np.array([VALUES, MODES[mode]]) / 4
    assert_gives(tmp_path, quant, x, wanted, s=0.25, z=0, b=4)


@pytest.mark.parametrize(
    ("signed", "narrow", "bits", "zero", "wanted"),
    [
        (1, 0, 3, 0, [-4, 0, 0, 3]),
        (1, 1, 3, 0, [-3, 0, 0, 3]),
        (0, 0, 3, 2, [-2, 0, 0, 5]),
        (0, 1, 3, 0, [0, 0, 0, 6]),
        (1, 0, 1, 0, [-1, -1, 1, 1]),
        (0, 0, 1, 0, [0, 0, 0, 1]),
    ],
)
def test_ranges(tmp_path, signed, narrow, bits, zero, wanted):
    options = {"signed": signed, "narrow": narrow, "domain": "onnx.brevitas"}
    quant, scales = node("Quant", ["x", "s", "z", "b"], ["y"], **options), np.array([[0.3], [2]])
    assert_gives(
        tmp_path, quant, scales * [-9, -0.1, 0, 9], scales * wanted, s=scales, z=zero, b=bits
    )


def test_bipolar(tmp_path):
    bipolar = custom("BipolarQuant", ["x", "s"], ["y"])
    assert_gives(tmp_path, bipolar, [-3, -0.001, 0, 0.2], [-2, -2, 2, 2], s=2)


def test_both_forms_of_truncation(tmp_path):
    x = np.array([-5, -0.2, 3, 3.6, 7, 30]) / 2
    older = custom("Trunc", ["x", "s", "z", "b", "n"], ["y"], rounding_mode="FLOOR")
    assert_gives(tmp_path, older, x, np.array([-2, 0, 0, 1, 1, 7]) / 2, s=0.5, z=0, b=6, n=4)
    newer = custom("Trunc", ["x", "s", "z", "b", "t", "n"], ["y"], rounding_mode="FLOOR")
    assert_gives(tmp_path, newer, x, [-4, 0, 0, 2, 2, 6], s=0.5, z=0, b=6, t=2, n=3)


@pytest.mark.parametrize("thresholds", [[[-1, 1, 3], [0, 0.5, 1]], [[-1, 1, 4], [0, 0, 1]]])
@pytest.mark.parametrize("layout", ["", "NHWC"])
def test_thresholds(tmp_path, thresholds, layout):
    options = {"out_scale": 2.0, "out_bias": -3.0, "out_dtype": "INT4", "data_layout": layout}
    x = np.resize(np.arange(-4, 11) / 2, (4, 2, 2, 2))
    reached = x[..., None] >= np.reshape(thresholds, (2, 3) if layout else (2, 1, 1, 3))
    operator = custom("MultiThreshold", ["x", "t"], ["y"], **options)
    assert_gives(tmp_path, operator, x, 2 * reached.sum(-1) - 3, t=thresholds)


@pytest.mark.parametrize(
    ("bits", "scale", "mode"),
    [
        (4, 0.37, "ROUND"),
        (4, 0.25, "ROUND"),
        pytest.param(4, 0.25, "FLOOR", marks=pytest.mark.slow),
        (1, 1, "ROUND"),
    ],
)
def test_the_core_gives_the_codes_of_a_network_of_few_bits(tmp_path, bits, scale, mode):
    """A code that tips is a large error at so few bits, and a scale of 0.25 makes many ties."""
    random = np.random.default_rng(0)
    quant = partial(custom, "Quant", narrow=0, rounding_mode=mode)
    nodes, source = [quant(["x", "s", "z", "b"], ["a0"], signed=1, rounding_mode="ROUND")], "a0"
    constants = {"s": scale, "z": 0, "b": bits, "t": scale / 2}
    for n in range(3):
        constants |= {
            f"w{n}": random.normal(size=(16, 16)) / 3,
            f"c{n}": random.integers(-2, 3, 16) / 4,
        }
        nodes += [
            quant([f"w{n}", "t", "z", "b"], [f"q{n}"], signed=1),
            node("Gemm", [source, f"q{n}", f"c{n}"], [f"h{n}" if n < 2 else "y"], transB=1),
        ]
        if n < 2:
            source = f"a{n + 1}"
            nodes += [
                node("Relu" if bits > 1 else "Identity", [f"h{n}"], [f"r{n}"]),
                quant([f"r{n}", "s", "z", "b"], [source], signed=int(bits == 1)),
            ]
    constants = {name: np.float32(x) for name, x in constants.items()}
    path = from_nodes(tmp_path / "m.onnx", nodes, [1, 16], **constants)
    calibration, x = np.float32(random.normal(size=(2, 256, 16)))
    with matloom.connect("emu") as device:
        found = device.load(matloom.export_model(path, calibration))(x)
    wanted = read_onnx(path).with_free_batch()(torch.tensor(x)).numpy()
    is_equal = np.abs(found - wanted).max(axis=1) < 0.01
    assert is_equal.mean() > 0.97
