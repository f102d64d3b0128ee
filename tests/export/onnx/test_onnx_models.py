"""ONNX files from each exporter, against ONNX Runtime and on the RTL."""

import json
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import matloom
from matloom import MatloomError
from matloom.export.checks.probes import float_agreement
from matloom.export.onnx.operators import OPERATORS
from matloom.export.onnx.qlinear import QLINEAR
from matloom.export.onnx.steps import CONTROL
from matloom.spec.model.evaluate import evaluate
from tests.export.onnx import onnx_files
from tests.export.onnx.onnx_files import Encoder, Recurrent, from_nodes, from_torch
from tests.test_docs import ROOT

node = helper.make_node


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "m.onnx"


def assert_runs(path, calibration, x, wanted, target="emu", least=30):
    bundle = matloom.export_model(path, calibration)
    with matloom.connect(target) as device:
        net = device.load(bundle)
        found = net(np.asarray(x))
        comparison = matloom.compare(path, net, np.asarray(x), tolerance=least)
    found = found["output_probability"] if isinstance(found, dict) else found
    print(f"{float_agreement(found, wanted):.1f} dB")
    assert comparison.passed and comparison.reference == "ONNX Runtime"
    assert float_agreement(found, wanted) > least
    assert net.stats.host_ops == []
    return bundle, comparison


def scikit_model(path, estimator):
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    iris = load_iris()
    x = iris.data.astype(np.float32)
    with warnings.catch_warnings(action="ignore"):
        model = make_pipeline(StandardScaler(), estimator).fit(x, iris.target_names[iris.target])
    onnx.save(to_onnx(model, x[:1]), path)
    return x


@pytest.mark.filterwarnings("ignore:The output")
def test_a_label_that_is_not_the_best_score_is_not_left_out(path):
    from sklearn.neural_network import MLPClassifier

    x = scikit_model(path, MLPClassifier((4,), max_iter=5, random_state=0))
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "ArgMax").op_type = "ArgMin"
    onnx.save(model, path)
    with pytest.raises(matloom.MatloomError, match=r"not always the class.*--outputs"):
        matloom.export_model(path, x)


def test_an_mlp_from_skl2onnx_on_the_rtl_and_by_name(path, cli):
    from sklearn.neural_network import MLPClassifier

    x = scikit_model(path, MLPClassifier((16,), max_iter=300, random_state=0))
    labels, probabilities = onnx_files.run(path, x[1::10])
    with pytest.warns(UserWarning, match="output_label is left out"):
        wanted = [list(each.values()) for each in probabilities]
        assert_runs(path, x[::2], x[1::10], wanted, "verilator")
    data, bundle = path.with_suffix(".npy"), path.with_suffix(".loom")
    np.save(data, x[1::10])
    assert cli("export", path, "--calibrate", data, "-o", bundle).status == 0
    top = cli("run", bundle, data, "--top", 1, "--json").json["top"]
    assert [best["label"] for (best,) in top] == labels.tolist()
    assert cli("verify", path, bundle, data).status == 0


@pytest.mark.filterwarnings("ignore:The output output_label")
def test_a_logistic_regression_from_skl2onnx(path):
    from sklearn.linear_model import LogisticRegression

    x = scikit_model(path, LogisticRegression())
    assert_runs(path, x, x, [list(each.values()) for each in onnx_files.run(path, x)[1]])


def test_a_channels_last_cnn_on_the_rtl(path):
    x = np.random.default_rng(0).normal(size=(20, 16, 16, 3)).astype(np.float32)
    (wanted,) = onnx_files.run(onnx_files.channels_last_cnn(path), x[16:])
    _, comparison = assert_runs(path, {"image:0": x[:16]}, x[16:], wanted, "verilator")
    assert {"Clip", "MaxPool"} <= {layer.name for layer in comparison.layers if layer.ser > 30}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {}),
        pytest.param(nn.LSTM, {"bidirectional": True, "num_layers": 2}, marks=pytest.mark.slow),
        pytest.param(nn.GRU, {}, marks=pytest.mark.slow),
        pytest.param(nn.RNN, {}, marks=pytest.mark.slow),
    ],
)
def test_a_recurrent_layer_on_the_rtl(path, kind, options):
    x = torch.randn(20, 4, 6)
    from_torch(path, Recurrent(kind, **options), x[:1], {0: "batch", 1: "length"})
    shorter = x[16:, :3]
    assert_runs(path, x[:16], shorter, onnx_files.run(path, shorter)[0], "verilator")


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_named_sizes_stay_free(path, dynamo):
    ids = torch.randint(50, (8, 20))
    from_torch(path, Encoder(), ids[:2, :7], {0: "batch", 1: "length"}, dynamo)
    assert_runs(path, ids[:, :12], ids[:3], onnx_files.run(path, ids[:3])[0])


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_file_for_one_sample_takes_any_number(path, dynamo):
    model, x = onnx_files.cnn(), torch.randn(12, 3, 8, 8)
    from_torch(path, model, x[:1], dynamo=dynamo)
    assert_runs(path, x[:8], x[8:], model(x[8:]).detach())


def test_a_batch_that_mixes_its_samples_stays_fixed(path):
    from_nodes(path, [node("Softmax", ["x"], ["y"], axis=0)], [4, 6])
    x = np.random.default_rng(0).normal(size=(18, 6)).astype(np.float32)
    bundle, _ = assert_runs(path, x, x[:4], onnx_files.run(path, x[:4])[0])
    assert bundle.graph.inputs[0].shape == (4, 6)


def test_half_precision(path):
    model, x = onnx_files.mlp().half(), torch.randn(64, 12).half()
    from_torch(path, model, x, {0: "batch"})
    assert_runs(path, x, x, onnx_files.run(path, x)[0])


def test_quantize_dequantize_pairs(path):
    from onnxruntime import quantization

    x = torch.randn(64, 3, 8, 8)

    class Samples(quantization.CalibrationDataReader):
        batches = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    plain = from_torch(path.with_name("plain.onnx"), onnx_files.cnn(), x, {0: "batch"})
    quantization.quantize_static(plain, path, Samples(), per_channel=True)
    assert "QuantizeLinear" in {each.op_type for each in onnx.load(path).graph.node}
    assert_runs(path, x, x[:16], onnx_files.run(path, x[:16])[0])


def test_a_loop_of_a_known_length_is_unrolled(path):
    def declared(*names):
        types = {"n": TensorProto.INT64, "go": TensorProto.BOOL, "on": TensorProto.BOOL}
        return [
            helper.make_tensor_value_info(n, types.get(n, 1), [] if n in types else None)
            for n in names
        ]

    steps = [
        node("Gather", ["x", "n"], ["row"], axis=1),
        node("Add", ["row", "before"], ["sum"]),
        node("Tanh", ["sum"], ["after"]),
        node("Less", ["n", "two"], ["on"]),
    ]
    body = helper.make_graph(steps, "body", declared("n", "go", "before"), declared("on", "after"))
    nodes = [
        node("Gather", ["x", "two"], ["first"], axis=1),
        node("Loop", ["", "yes", "first"], ["y"], body=body),
    ]
    from_nodes(path, nodes, ["batch", 5, 4], two=np.int64(2), yes=True)
    x = torch.randn(30, 5, 4)
    assert_runs(path, x, x, onnx_files.run(path, x)[0])


def test_every_missing_operator_is_named_at_once(path):
    nodes = [
        node("Det", ["x"], ["a"], "first"),
        node("FusedMatMul", ["a", "a"], ["b"], domain="com.microsoft"),
        node("LSTM", ["b", "b", "b"], ["y"], clip=1.0),
    ]
    with pytest.raises(MatloomError, match=r"(?s)Det in first.*microsoft.FusedMatMul.*clip"):
        matloom.export_model(from_nodes(path, nodes, [2, 2]), np.eye(2))


def test_a_shape_past_the_limit_is_refused_before_it_is_made(path):
    from_nodes(path, [node("Tile", ["x", "n"], ["y"])], ["rows", 4], n=np.array([1 << 20, 1 << 20]))
    with pytest.raises(MatloomError, match=r"Tile.*limit"):
        matloom.export_model(path, np.ones((2, 4)))


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    x, path = torch.randn(16, 12), tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    whole = matloom.export_model(from_torch(path, onnx_files.mlp(), x, {0: "batch"}), x)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    apart = matloom.export_model(path, x)
    found, wanted = (evaluate(each.graph, {"x": x.numpy()})[0] for each in (apart, whole))
    np.testing.assert_array_equal(found, wanted)

    outside = path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    with pytest.raises(MatloomError, match=r"weights\.bin, which is missing"):
        matloom.export_model(path, x)
    path.with_name("link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        model = onnx.load(path, load_external_data=False)
        for entry in (each for x in model.graph.initializer for each in x.external_data):
            entry.value = location if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
        with pytest.raises(MatloomError, match="outside its own folder"):
            matloom.export_model(path, x)


def test_images_hold_the_weights_as_pytorch_does(path, cli):
    model, folder = onnx_files.mlp(), path.parent
    matloom.write_images(model, folder / "torch")
    # With three axes, the file has MatMul and Add, and its weights are transposed and renamed.
    from_torch(path, model, torch.randn(2, 3, 12))
    assert cli("images", path, "-o", folder / "onnx").status == 0
    files = json.loads((folder / "torch" / "manifest.json").read_text())["files"]
    assert len(files) == 4
    for image in (folder / "torch").glob("*.mem*"):
        assert (folder / "onnx" / image.name).read_text() == image.read_text()


def test_the_manual_lists_every_operator():
    table = (ROOT / "docs" / "onnx.md").read_text().partition("## Operators")[2].split("\n\n")[2]
    listed = set(re.findall(r"`(\w+)`", table))
    names = (name.rpartition(".")[2] for name in (*OPERATORS, *CONTROL, *QLINEAR))
    assert listed == set(filter(str.isidentifier, names))
