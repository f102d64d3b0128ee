"""The same model on one core of the host: in PyTorch, and in ONNX Runtime."""

import copy
import importlib.util
import io
import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .cpu_time import best_seconds

#: What an answer with no error counts as. Float32's own rounding is at about 140.
_MOST_DECIBELS = 200.0

Feed = Mapping[str, NDArray[Any]]
#: A model in ONNX Runtime. It returns its first output.
OnnxModel = Callable[[Feed], NDArray[Any]]


def has_onnx() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript")))


def decibels(expected: ArrayLike, found: ArrayLike) -> float:
    """Return the energy of an answer over that of its error."""
    right = np.asarray(expected, np.float64)
    error = np.square(right - np.asarray(found, np.float64)).sum()
    return 10 * math.log10(np.square(right).sum() / error) if error else _MOST_DECIBELS


@contextmanager
def one_core() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(threads)


def figures(
    model: torch.nn.Module, x: torch.Tensor, calibration: torch.Tensor | None = None
) -> dict[str, Any]:
    """Return the fields of a `Run` about its peers. See `onnx_models` for `calibration`."""
    with one_core():
        expected = model(x).numpy()
        found = {"torch_seconds": best_seconds(lambda: model(x))}
    if not has_onnx():
        return found
    feed = {"x": x.numpy()}
    samples = [] if calibration is None else [{"x": row[None].numpy()} for row in calibration]
    for name, peer in zip(("onnx", "onnx8"), onnx_models(model, {"x": x}, samples), strict=True):
        found[f"{name}_decibels"] = decibels(expected, peer(feed))
        found[f"{name}_seconds"] = best_seconds(partial(peer, feed))
    return found


def onnx_models(
    model: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    calibration: Sequence[Feed] = (),
    free_shapes: bool = False,
) -> tuple[OnnxModel, OnnxModel]:
    """Return a model in ONNX Runtime on one thread: in float32, and with 8-bit products.

    `inputs` are its positional arguments, under the names that a feed gives them. With
    `free_shapes` their axes may have other sizes later.

    Each channel of the weights has its own scale. ONNX Runtime finds the scales of activations in
    each call, unless there is a `calibration`. That is the quicker way for a convolutional network.
    """
    from onnxruntime import quantization

    free = [dict.fromkeys(range(x.ndim), torch.export.Dim.DYNAMIC) for x in inputs.values()]
    with tempfile.TemporaryDirectory(prefix="matloom-") as folder, _quietly():
        exact, prepared, narrow = (Path(folder, f"{n}.onnx") for n in ("exact", "prepared", "int8"))
        torch.onnx.export(
            _with_plain_attention(model),
            tuple(inputs.values()),
            exact,
            input_names=list(inputs),
            dynamic_shapes=free if free_shapes else None,
            verbose=False,
        )
        _prepare(exact, prepared)
        if calibration:
            unsigned = quantization.QuantType.QUInt8
            reader = _Samples(calibration)
            quantization.quantize_static(
                prepared, narrow, reader, per_channel=True, activation_type=unsigned
            )
        else:
            quantization.quantize_dynamic(prepared, narrow, per_channel=True)
        return _session(exact), _session(narrow)


def _with_plain_attention(model: torch.nn.Module) -> torch.nn.Module:
    """PyTorch's own attention is exported with guards against NaN, which slow ONNX Runtime."""
    plain = copy.deepcopy(model)
    for module in plain.modules():
        if choose := getattr(module, "set_attn_implementation", None):
            choose("eager")
    return plain


def _prepare(exported: Path, prepared: Path) -> None:
    """Drop the exporter's notes on shapes, which the quantizer contradicts as it moves weights."""
    import onnx

    model = onnx.load(exported)
    del model.graph.value_info[:]
    onnx.save(model, prepared)


class _Samples:
    """Calibration data, as ONNX Runtime reads it."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _session(path: Path) -> OnnxModel:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # On x86 with no VNNI its fastest 8-bit products overflow, which left a convolution 16 dB.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantizer print advice, which would spoil the command's own output."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
