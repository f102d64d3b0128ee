"""Models that end in a selection, which the host computes with no option."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node as node
from torch import nn

import matloom
from matloom import MatloomError
from matloom.export.selection.cut import with_samples_tried
from tests.export.onnx import onnx_files


class Ending(nn.Module):
    """Scores six places for five classes, and then ends as it is told."""

    def __init__(self, ending):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.ending = nn.Linear(4, 30), ending
        self.dynamic, self.anchors, self.shape = False, None, None

    def forward(self, x):
        y = self.layer(x)
        if self.dynamic or self.shape != y.shape:  # As YOLO does, it keeps a grid.
            self.anchors, self.shape = torch.arange(30).type_as(y) + 0.5, y.shape
        return self.ending((y + self.anchors / 100).view(-1, 6, 5))


def best_places(y):
    """The ending of YOLOv10: the best places, and then the best classes among those."""
    places = y.max(-1).values.topk(3).indices.unsqueeze(-1)
    scores, order = y.gather(1, places.expand(-1, -1, 5)).flatten(1).topk(3)
    return {"scores": scores, "classes": order % 5, "places": places[..., 0].gather(1, order // 5)}


def over_a_threshold(y):
    """A loop over the samples, sizes that depend on the data, and writes in place."""
    rows = y.new_zeros(y.shape[0], 6, 2)
    for n in range(y.shape[0]):
        scores, classes = y[n].max(-1)
        found = torch.stack([scores, classes.float()], 1)[scores > 0.8]
        rows[n] = nn.functional.pad(found, (0, 0, 0, 6 - found.shape[0]))
    return rows


CALIBRATION, X = torch.randn(2, 40, 4, generator=torch.Generator().manual_seed(1))


def loaded(device, bundle, folder):
    bundle.save(folder / "m.loom")
    return device.load(matloom.load(folder / "m.loom"))


def share_of_equal_samples(found, wanted):
    """A sample may differ, where two scores are nearly equal."""
    pairs = zip(*(y.values() if isinstance(y, dict) else [y] for y in (found, wanted)), strict=True)
    is_equal = True
    for ours, theirs in ((np.asarray(a), np.asarray(b)) for a, b in pairs):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        is_equal &= np.isclose(ours, theirs, atol=0.03).reshape(len(ours), -1).all(axis=1)
    return is_equal.mean()


@pytest.mark.parametrize(
    ("ending", "operator"),
    [
        (best_places, "aten.topk"),
        pytest.param(over_a_threshold, "aten.index", marks=pytest.mark.slow),
        pytest.param(lambda y: y.argmax(1), "aten.argmax", marks=pytest.mark.slow),
        pytest.param(lambda y: y[:, :2].sigmoid() > 0.5, "aten.gt", marks=pytest.mark.slow),
    ],
)
def test_endings_in_pytorch(tmp_path, ending, operator):
    model = Ending(ending).requires_grad_(False)
    with matloom.connect("emu") as device:
        net = loaded(device, matloom.export_model(model, list(CALIBRATION.split(2))), tmp_path)
        assert share_of_equal_samples(net(X[:39]), model(X[:39])) > 0.85
        assert operator in net.stats.host_ops and net.stats.macs == 39 * 120
        comparison = matloom.compare(model, net, X, tolerance=35)
    assert comparison.passed and [each.name for each in comparison.outputs] == ["candidates"]


@pytest.mark.slow
def test_a_program_may_end_in_a_selection():
    model = Ending(best_places)
    program = torch.export.export(model, (X,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    with matloom.connect("emu") as device:
        net = device.load(matloom.export_model(program, CALIBRATION))
        assert share_of_equal_samples(net(X), model.requires_grad_(False)(X)) > 0.85
        assert matloom.compare(program, net, X).passed


@pytest.mark.slow
def test_a_selection_among_the_samples_is_never_cut_into_batches(tmp_path):
    model = Ending(lambda y: y[:, 0].argsort(0)[:, 0]).requires_grad_(False)
    bundle = matloom.export_model(model, CALIBRATION)
    assert not bundle.selection.by_sample
    np.save(tmp_path / "x.npy", X[:5])
    with matloom.connect("emu") as device:
        answers = matloom.run(device.load(bundle), tmp_path / "x.npy")
    np.testing.assert_array_equal(answers.outputs["output"], model(X[:5]))


@pytest.mark.slow
def test_a_branch_of_the_selection_fixes_the_size_that_it_asks_about():
    class Branching(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.argmax(-1) if x.shape[1] < 8 else y.argmin(-1)

    with matloom.connect("emu") as device:
        net = device.load(matloom.export_model(Branching(4, 3), CALIBRATION.view(8, 5, 4)))
        assert net(X.view(8, 5, 4)[:3]).shape == (3, 5)
        with pytest.raises(MatloomError, match=r"exported for x of shape \(any, 5, 4\)"):
            net(X.view(4, 10, 4))


def test_a_selection_before_a_layer_is_still_refused():
    model = Ending(lambda y: y.topk(3).values @ torch.ones(3, 2))
    with pytest.raises(MatloomError, match=r"(?s)aten\.topk.*host_fallback"):
        matloom.export_model(model, CALIBRATION)


@pytest.fixture(scope="module")
def suppression(tmp_path_factory):
    """A file for one sample, whose result has a row for each box that it keeps."""
    nodes = [
        node("MatMul", ["x", "w"], ["flat"]),
        node("Reshape", ["flat", "rows"], ["table"]),
        node("Split", ["table", "parts"], ["raw", "logits"], axis=2),
        node("Add", ["raw", "usual"], ["boxes"]),
        node("Transpose", ["logits"], ["scores"], perm=[0, 2, 1]),
        node("NonMaxSuppression", ["boxes", "scores", "most", "overlap", "least"], ["kept"]),
        node("Cast", ["kept"], ["y"], to=TensorProto.FLOAT),
    ]
    constants = {"w": np.float32(np.random.default_rng(0).normal(size=(4, 36)) / 2)}
    constants |= {"rows": [1, 6, 6], "parts": [4, 2], "usual": np.float32([0, 0, 5, 5])}
    constants |= {"most": [3], "overlap": np.float32([0.5]), "least": np.float32([0.1])}
    path = onnx_files.from_nodes(
        tmp_path_factory.mktemp("m") / "m.onnx", nodes, [1, 4], **constants
    )
    return path, matloom.export_model(path, CALIBRATION)


def test_suppression_in_an_onnx_file(tmp_path, suppression):
    path, bundle = suppression
    with matloom.connect("emu") as device:
        net = loaded(device, bundle, tmp_path)
        pairs = [(net(x), onnx_files.run(path, x)[0]) for x in X.numpy()[:20, None]]
        assert net.stats.host_ops == ["NonMaxSuppression"]
        assert matloom.compare(path, net, X, tolerance=35).passed
        with pytest.raises(MatloomError, match="takes 1 sample at a time"):
            net(X)
    assert len({len(theirs) for _, theirs in pairs}) > 1
    assert sum(np.array_equal(*pair) for pair in pairs) >= 18


def test_one_box_that_is_kept_is_not_taken_for_a_row_for_each_sample(suppression):
    inputs, logits = {"x": X[:1].numpy()}, np.float32([[[1, -1]] + [[-1, -1]] * 5])
    candidates = [logits, np.float32([[[0, 0, 5, 5]] * 6])]
    tried = with_samples_tried(suppression[1].selection, inputs, candidates)
    assert len(tried(inputs, candidates)[0]) == 1 and not tried.by_sample


def test_candidates_may_have_lost_their_axis_of_samples(tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["row"]),
        node("Squeeze", ["row"], ["logits"]),
        node("Sigmoid", ["logits"], ["scores"]),
        node("TopK", ["scores", "k"], ["y", "places"], axis=0),
    ]
    path = onnx_files.from_nodes(tmp_path / "m.onnx", nodes, [1, 4], w=X[:6].numpy().T, k=[1])
    with matloom.connect("emu") as device:
        found = device.load(matloom.export_model(path, CALIBRATION))(X[:1].numpy())
    np.testing.assert_allclose(found, onnx_files.run(path, X[:1])[0], atol=0.01, strict=True)


def test_a_damaged_selection_is_refused(tmp_path, suppression):
    _, bundle = suppression
    first, *others = bundle.selection.nodes
    for nodes in ([replace(first, op="load"), *others], others):
        replace(bundle, selection=replace(bundle.selection, nodes=nodes)).save(tmp_path / "m.loom")
        with pytest.raises(MatloomError, match="selection is not well formed"):
            matloom.load(tmp_path / "m.loom")
