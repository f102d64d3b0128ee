"""Recurrent layers take any length, as loops: torch ~ the graph == the emulator == the RTL."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import matloom
from matloom.spec.model.validate import GraphError, validate
from tests.export.checks import Function, assert_close, check, decibels, device


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"batch_first": True}),
        slow(nn.GRU, {"bidirectional": True, "bias": False}),
        slow(nn.LSTM, {"bidirectional": True, "num_layers": 2, "dropout": 0.5}),
        slow(nn.RNN, {"num_layers": 2}),
        slow(nn.RNN, {"nonlinearity": "relu", "batch_first": True}),
    ],
)
def test_a_layer_takes_lengths_that_its_calibration_lacks(kind, options, tmp_path):
    layer = kind(6, 8, **options)
    bundle = check(layer, torch.randn(12, 12, 6), torch.randn(1, 1, 6), torch.randn(5, 3, 6))
    assert bundle.graph.inputs[0].batch_axis == (0 if layer.batch_first else 1)
    bundle.save(tmp_path / "layer.loom")
    assert_close(matloom.load(tmp_path / "layer.loom"), layer, torch.randn(2, 3, 6))


@pytest.mark.slow
def test_only_the_last_memory_is_read_from_a_given_state():
    model = Function(lambda x, h, c, lstm: lstm(x, (h, c))[1][1], lstm=nn.LSTM(6, 8))
    calibration, unseen = (
        (torch.randn(length, count, 6), *torch.randn(2, 1, count, 8))
        for length, count in ((3, 40), (9, 2))
    )
    check(model, calibration, unseen)


@pytest.mark.slow
def test_a_convolution_and_a_gru_classify_a_long_recording():
    def classify(x, convolution, gru, head):
        return head(gru(convolution(x).relu().mT)[0].mean(1))

    layers = {"convolution": nn.Conv1d(4, 8, 5, 2), "gru": nn.GRU(8, 16, batch_first=True)}
    model = Function(classify, **layers, head=nn.Linear(16, 5))
    net = device("emu").load(matloom.export_model(model, torch.randn(16, 4, 50)))
    x = torch.randn(2, 4, 1001)
    assert decibels(net(x), model(x).detach()) > 35
    assert matloom.compare(model, net, x[..., :77]).passed


@pytest.mark.slow
def test_a_plain_layer_runs_on_a_core_without_the_vector_unit():
    layer, x = nn.RNN(6, 8), torch.randn(20, 2, 6)
    with matloom.connect("emu", "icebreaker") as small:
        found = small.load(matloom.export_model(layer, torch.randn(8, 16, 6)))(x)[0]
    assert decibels(found, layer(x)[0].detach()) > 35


@pytest.mark.slow
def test_a_state_that_outgrows_its_calibration_is_refused():
    lstm = nn.LSTM(2, 4)
    lstm.bias_ih_l0.data[:12] = torch.tensor([12, 12, 1]).repeat_interleave(4)  # It only adds.
    model = Function(lambda x, lstm: lstm(x)[1][1], lstm=lstm)
    net = device("emu").load(matloom.export_model(model, torch.randn(4, 16, 2)))
    with pytest.raises(matloom.RangeError):
        net(torch.randn(200, 1, 2))


def test_a_file_whose_loop_has_no_end_is_refused():
    graph = matloom.export_model(nn.RNN(2, 2), torch.randn(4, 4, 2)).graph

    def opened(node):
        both = {"a": node.args["x"], "b": node.args["x"]}
        return replace(node, op="maximum", args=both)

    nodes = tuple(opened(node) if node.op == "carry" else node for node in graph.nodes)
    with pytest.raises(GraphError, match="lacks the other end of its loop"):
        validate(replace(graph, nodes=nodes))
