"""Running a file in ONNX Runtime, which is the reference for its export."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray

from matloom.data.limits import summary
from matloom.support.errors import MatloomError

from .file import opset_of
from .qonnx import expand_qonnx

#: ONNX Runtime would print each error as well as raise it.
_ONLY_FATAL = 4
#: The first operator set in which `DequantizeLinear` takes a scale for each channel.
_SCALES_BY_CHANNEL = 13


class Runtime:
    """Gives any of a model's values, whether or not the file makes them outputs."""

    __slots__ = ("_proto", "_session", "_wanted")  # Its session is no state of the model.

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto = proto
        self._wanted: set[str] = set()
        self._session: Any = None

    @property
    def properties(self) -> dict[str, str]:
        """What the file's exporter noted in it."""
        return {each.key: each.value for each in self._proto.metadata_props}

    def run(self, wanted: Sequence[str], feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        quietly = onnxruntime.RunOptions()
        quietly.log_severity_level = _ONLY_FATAL
        try:
            if not self._wanted.issuperset(wanted):
                self._session, self._wanted = self._start(wanted), set(wanted)
            return [np.asarray(x) for x in self._session.run(list(wanted), dict(feed), quietly)]
        except Exception as error:  # Its errors share no narrower class.
            raise MatloomError(
                f"ONNX Runtime, against which a bundle is checked, cannot run the model "
                f"({summary(error)}). Check the data and the file, or upgrade onnxruntime."
            ) from error

    def _start(self, wanted: Sequence[str]) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL
        options.intra_op_num_threads = torch.get_num_threads()
        # Its fused kernels for quantized layers saturate on some processors.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        _make_runnable(self._proto)
        outputs = self._proto.graph.output
        own = [output.name for output in outputs]
        outputs.extend(onnx.ValueInfoProto(name=name) for name in set(wanted) - set(own))
        try:
            content = self._proto.SerializeToString()
        finally:
            del outputs[len(own) :]
        return onnxruntime.InferenceSession(
            content, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )


def _make_runnable(proto: onnx.ModelProto) -> None:
    """Replace the operators that ONNX Runtime lacks by equal ones that it has."""
    expand_qonnx(proto.graph)
    for node in proto.graph.node:
        has_axis = node.op_type == "DequantizeLinear" and len(node.attribute) > 0
        if has_axis and opset_of(proto) < _SCALES_BY_CHANNEL:
            node.domain = "com.microsoft"
