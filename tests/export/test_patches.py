"""Each patch of torch is needed by the versions that it names."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matloom
from matloom.export.capture import substitutes
from matloom.export.capture.program import assumptions, input_tensors
from tests.export.checks import Function

VERSION = ".".join(torch.__version__.split(".")[:2])
WINDOW = torch.hann_window(8)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)


def causal(x, layers):
    return layers(x, mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))


def recurrent(kind, **options):
    return Function(lambda x, layer: layer(x)[0], layer=kind(8, 4, batch_first=True, **options))


def spectrogram(x, **options):
    return torch.stft(x.flatten(1), 8, window=WINDOW, return_complex=True, **options)


#: For each patch, a model that needs it to export with a free batch, a free length and no copy.
MODELS = {
    "data": lambda: Function(lambda x: x.data.tanh()),
    "_validate_args": lambda: Function(lambda x: torch.distributions.Normal(x, 2.0).mean.tanh()),
    "_detect_is_causal_mask": lambda: Function(causal, layers=encoder()),
    "max_pool1d": lambda: Function(lambda x: F.max_pool1d(x.mT, x.shape[1])),
    "avg_pool1d": lambda: Function(lambda x: F.avg_pool1d(x.mT, x.shape[1])),
    "embedding_bag": lambda: nn.EmbeddingBag(9, 4),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "rnn_tanh": lambda: recurrent(nn.RNN),
    "rnn_relu": lambda: recurrent(nn.RNN, nonlinearity="relu"),
    "stft": lambda: Function(lambda x: spectrogram(x, center=False).real),
    "istft": lambda: Function(lambda x: torch.istft(spectrogram(x) / 2, 8, window=WINDOW)),
}


def exports_well(name):
    x = torch.randint(9, (4, 6)) if name == "embedding_bag" else torch.randn(4, 6, 8)
    graph = matloom.export_model(MODELS[name](), x).graph
    is_free = all(isinstance(size, str) for size in graph.inputs[0].shape[:2])
    copies_spectra = name == "stft" and any(node.op == "concat" for node in graph.nodes)
    return is_free and graph.output_batch_axes is not None and not copies_spectra


@pytest.mark.slow
@pytest.mark.parametrize("patch", substitutes.FOR_A_TRACE, ids=lambda patch: patch.name)
def test_a_patch_is_needed(patch, monkeypatch):
    assert exports_well(patch.name)
    others = [each for each in substitutes.FOR_A_TRACE if each is not patch]
    monkeypatch.setattr(substitutes, "FOR_A_TRACE", others)
    try:
        is_needed = not exports_well(patch.name)
    except matloom.MatloomError:
        is_needed = True
    assert is_needed == (VERSION in patch.needed_by), "Correct its versions, or delete it."


def traced(function):
    free_batch = (({0: torch.export.Dim.AUTO},),)
    return torch.export.export(Function(function), (torch.randn(4, 3),), dynamic_shapes=free_batch)


@pytest.mark.slow
def test_the_patches_that_are_made_for_each_trace_are_needed():
    assert input_tensors(traced(lambda x: x * len(x)))[0].shape[0].node.expr == 4
    assert assumptions(traced(lambda x: x if x.shape[0] > 1 else -x)) == []
    with pytest.raises(RuntimeError, match="fake_quantize"):
        traced(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 9))


def test_another_thread_still_rounds_during_an_export():
    results = []

    def rounded():
        results.append(torch.fake_quantize_per_tensor_affine(torch.tensor(0.75), 1.0, 0, 0, 9))

    with substitutes.without_rounding():
        rounded()
        thread = threading.Thread(target=rounded)
        thread.start()
        thread.join()
    assert results == [0.75, 1.0]
