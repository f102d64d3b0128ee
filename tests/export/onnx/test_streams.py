"""ONNX files of sound models: settings that they branch on, states, and Fourier transforms."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import matloom
from matloom import MatloomError
from matloom.spec.model.signature import is_same_setting
from tests.export.checks import decibels, device
from tests.export.onnx import onnx_files

node = helper.make_node
RANDOM = np.random.default_rng(0)
FRAMES = RANDOM.normal(size=(60, 6)).astype(np.float32)


def detector(path, state="state", new_state="stateN"):
    """Save a file that is laid out as Silero's detector is. Another rate takes another layer."""

    def tensor(name, shape=None, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, shape)

    def branch(weight):
        product = node("MatMul", ["input", weight], [f"by_{weight}"])
        return helper.make_graph([product], weight, [], [tensor(f"by_{weight}")])

    nodes = [
        node("Equal", ["sr", "usual"], ["is_usual"]),
        node("If", ["is_usual"], ["a"], then_branch=branch("w"), else_branch=branch("v")),
        node("MatMul", [state, "r"], ["b"]),
        node("Add", ["a", "b"], ["c"]),
        node("Tanh", ["c"], [new_state]),
        node("MatMul", [new_state, "head"], ["output"]),
    ]
    shapes = {"w": (6, 8), "v": (6, 8), "r": (8, 8), "head": (8, 4)}
    random = np.random.default_rng(1)
    stored = {name: random.normal(0, 0.25, size).astype("f4") for name, size in shapes.items()}
    inputs = [tensor("input", [None, 6]), tensor(state, [None, 8])]
    graph = helper.make_graph(
        nodes,
        "detector",
        [*inputs, tensor("sr", [], TensorProto.INT64)],
        [tensor("output"), tensor(new_state)],
        [numpy_helper.from_array(x, n) for n, x in (stored | {"usual": np.array(16000)}).items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def streamed(path, frames, rate):
    session, state, results = onnxruntime.InferenceSession(path), np.zeros((1, 8), "f4"), []
    names = [x.name for x in session.get_inputs()]
    for frame in frames:
        feed = dict(zip(names, (frame[None], state, np.array(rate)), strict=True))
        result, state = session.run(None, feed)
        results.append(result)
    return np.concatenate(results)


def test_a_state_that_the_calibration_leaves_out_stays_on_the_core(tmp_path):
    path = detector(tmp_path / "model.onnx")
    bundle = matloom.export_model(path, {"input": FRAMES[:40], "sr": np.array(8000)})
    assert [spec.name for spec in bundle.graph.inputs] == ["input"]
    net = device("emu").load(bundle)
    found = [net(frame[None], sr=np.array(8000)) for frame in FRAMES[40:]]
    assert decibels(np.concatenate(found), streamed(path, FRAMES[40:], 8000)) > 35
    assert matloom.compare(path, net, list(FRAMES[40:, None]), tolerance=30).passed
    with pytest.raises(MatloomError, match="exported with sr=8000"):
        net(FRAMES[:1], sr=np.array(16000))


@pytest.mark.slow
def test_a_state_that_the_calibration_has_is_passed_in_and_out(tmp_path):
    path, state = detector(tmp_path / "model.onnx"), np.tanh(RANDOM.normal(size=(60, 8)))
    net = device("emu").load(matloom.export_model(path, (FRAMES, state, 16000)))
    feed = {"input": FRAMES[:3], "state": state[3:6].astype("f4"), "sr": np.array(16000)}
    wanted = onnxruntime.InferenceSession(path).run(None, feed)
    for found, right in zip(net(*feed.values()).values(), wanted, strict=True):
        assert decibels(found, right) > 35
    assert matloom.compare(path, net, feed).passed


@pytest.mark.slow
def test_the_commands_pair_names_that_are_not_alike(cli, tmp_path):
    path, bundle = detector(tmp_path / "model.onnx", "input_3", "Identity_1"), tmp_path / "m.loom"
    np.savez(data := tmp_path / "x.npz", input=FRAMES, sr=16000)
    export = "export", path, "--calibrate", data, "-o", bundle
    assert "lacks input_3" in cli(*export).err
    assert "must pair" in cli(*export, "--state", "input_3=nothing").err
    assert "in the shape in which it takes" in cli(*export, "--state", "input_3=output").err
    assert cli(*export, "--state", "input_3=Identity_1", "--batch-size", 1).status == 0
    assert cli("run", bundle, data, "-o", tmp_path / "y.npy").status == 0
    assert decibels(np.load(tmp_path / "y.npy"), streamed(path, FRAMES, 16000)) > 35
    assert cli("verify", path, bundle, data).status == 0
    np.savez(data, input=FRAMES, sr=8000)
    assert "exported with sr=16000" in cli("run", bundle, data, "--top", 1).err


def test_a_setting_must_not_vary(tmp_path):
    steps = [{"input": FRAMES[:1], "sr": np.array(rate)} for rate in (8000, 16000)]
    with pytest.raises(MatloomError, match=r"branches on sr.*Export a bundle for each"):
        matloom.export_model(detector(tmp_path / "model.onnx"), steps)


@pytest.mark.slow
def test_a_spectrogram_of_any_length(tmp_path):
    nodes = [
        node("HannWindow", ["size"], ["window"]),
        node("STFT", ["x", "hop", "window"], ["spectra"]),
        node("ReduceSumSquare", ["spectra"], ["power"], axes=[-1], keepdims=0),
        node("MelWeightMatrix", ["bands", "size", "rate", "low", "high"], ["filters"]),
        node("MatMul", ["power", "filters"], ["y"]),
    ]
    constants = {"size": 32, "hop": 8, "bands": 4, "rate": 8000}
    constants |= {"low": np.float32(0), "high": np.float32(4000)}
    path = onnx_files.from_nodes(tmp_path / "m.onnx", nodes, ["batch", "length", 1], **constants)
    calibration, x = (RANDOM.normal(size=(4, n, 1)).astype("f4") for n in (200, 77))
    net = device("emu").load(matloom.export_model(path, calibration))
    assert decibels(net(x), onnx_files.run(path, x)[0]) > 30


def test_a_real_setting_is_the_same_in_either_precision():
    single = np.float32(0.1)
    for fixed in (0.1, float(single)):
        assert all(is_same_setting(x, fixed) for x in (0.1, single, np.array([single])))
        assert not any(is_same_setting(x, fixed) for x in (0.1001, np.full(2, single), None))
