"""The onnx package's own test of each operator that has a translation."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch

import matloom
from matloom.export.checks.probes import float_agreement
from matloom.export.onnx.element_types import as_computed
from matloom.export.onnx.model import read_onnx
from matloom.export.onnx.operators import OPERATORS
from matloom.export.onnx.qlinear import QLINEAR
from matloom.export.onnx.steps import CONTROL
from matloom.export.onnx.translation import refuse_what_is_missing
from matloom.reference.original import tensors_in
from matloom.spec.model.graph import named_outputs

#: This one puts a corner at a fractional size. The specification's text, ONNX Runtime and PyTorch
#: all use the whole size, and `test_resizing.py` checks that.
DISPUTED = {"test_resize_downsample_scales_linear_align_corners"}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases()
    listed = {*OPERATORS, *CONTROL, *QLINEAR}
    single = [case for case in every if len(case.model.graph.node) == 1]
    single = [case for case in single if case.name not in DISPUTED]
    return [case for case in single if case.model.graph.node[0].op_type in listed]


def array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def as_a_model(case, path):
    """Save a case with its first input as the data and the rest as weights. Return its arrays."""
    inputs, outputs = case.data_sets[0]
    if not all(isinstance(x, np.ndarray | np.generic | onnx.TensorProto) for x in inputs + outputs):
        return None  # a sequence or an optional value
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, arrays = model.graph, list(map(array, inputs))
    floats = (n for n, x in enumerate(arrays) if x.dtype.kind == "f")
    data = next(floats, 0) if graph.node[0].op_type == "Where" else 0
    for n, (value, x) in enumerate(zip(graph.input, arrays, strict=True)):
        if n != data:
            graph.initializer.append(onnx.numpy_helper.from_array(x, value.name))
    onnx.save(model, path)
    return as_computed(arrays[data]), [as_computed(array(x)) for x in outputs]


def outcomes(cases, path, is_right):
    """Count the cases that are right and refused, and name the others."""
    counts, faults = Counter(), []
    for case in cases:
        if (arrays := as_a_model(case, path)) is None:
            counts["not of tensors"] += 1
            continue
        try:
            verdict = is_right(*arrays)
        except matloom.MatloomError as error:
            verdict = "refused"
            print(case.name, str(error).replace("\n", " ")[:260])
            if re.search("translation of|own result", str(error)):
                verdict = "refused, as it differs from ONNX Runtime"
        counts[verdict] += 1
        faults += [case.name] * (verdict == "wrong")
    print(dict(counts))
    assert not faults
    return counts


def test_each_translation_is_right_or_refused(cases, tmp_path):
    def is_right(x, expected):
        model = read_onnx(tmp_path / "m.onnx")
        refuse_what_is_missing(model.contents.program, model.contents.interface)
        found = [y.numpy() for y in tensors_in(model.translated()(torch.tensor(x)))]
        # Half precision is computed in float32, and bfloat16 has 8 bits.
        tolerance = 2e-2 if model.rounds and x.dtype.kind == "f" else 1e-3
        fit = all(
            a.shape == b.shape and np.allclose(a, b, tolerance, 1e-5, equal_nan=True)
            for a, b in zip(found, expected, strict=True)
        )
        return "right" if fit else "wrong"

    counts = outcomes(cases, tmp_path / "m.onnx", is_right)
    assert counts["right"] > 600


@pytest.mark.slow
def test_each_bundle_is_right_or_refused(cases, tmp_path):
    def is_right(x, expected):
        bundle = matloom.export_model(tmp_path / "m.onnx", x)
        with matloom.connect("emu") as device:
            found = [y for _, y in named_outputs(device.load(bundle)(x))]
        return "right" if min(map(float_agreement, found, expected)) > 30 else "wrong"

    counts = outcomes(cases, tmp_path / "m.onnx", is_right)
    assert counts["right"] > 500


def test_a_calibration_in_8_bit_floats_gives_the_bundle_of_its_values():
    float8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E5M2)
    model, x = torch.nn.ReLU(), np.linspace(-4, 4, 64).reshape(16, 4).astype(float8)
    with matloom.connect("emu") as device:
        found = device.load(matloom.export_model(model, x))(x.astype(np.float32))
    np.testing.assert_allclose(found, x.astype(np.float32).clip(0), atol=1e-3)
