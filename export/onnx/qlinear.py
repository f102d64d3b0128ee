"""The QLinear operators and QGemm, as the operators on real numbers that define them.

Each becomes a `DequantizeLinear` of its operands, its plain operator, and a `QuantizeLinear`. ONNX
Runtime then runs that form too, since its own kernels for these saturate on some processors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from matloom.support.errors import MatloomError

from .rewriting import Rewriting, attributes_of

_DOMAINS = ("", "ai.onnx", "com.microsoft")
#: The operators that take some operands, each with a scale and a zero point, and then the result's.
_OPERANDS = {
    "QLinearAdd": 2, "QLinearMul": 2, "QLinearMatMul": 2, "QLinearSigmoid": 1, "QLinearSoftmax": 1,
    "QLinearLeakyRelu": 1, "QLinearAveragePool": 1, "QLinearGlobalAveragePool": 1,
}  # fmt: skip
QLINEAR = (*_OPERANDS, "QLinearConv", "QLinearConcat", "QLinearWhere", "QGemm")
#: These only choose among the codes of their first input, so they can choose among real values.
_CHOOSERS = (
    "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Pad", "Reshape",
    "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
)  # fmt: skip


class _Codes(NamedTuple):
    """The names of some codes, of their scale, and of their zero point."""

    x: str
    scale: str
    zero: str = ""


def expand_qlinear(graph: onnx.GraphProto) -> None:
    if any(map(_is_qlinear, graph.node)):
        expansion = _Expansion(graph)
        expansion.apply(expansion.replacement)


def _is_qlinear(node: onnx.NodeProto) -> bool:
    return node.op_type in QLINEAR and node.domain in _DOMAINS


def _triples(names: Sequence[str]) -> list[_Codes]:
    return [_Codes(*names[start : start + 3]) for start in range(0, len(names), 3)]


class _Expansion(Rewriting):
    def __init__(self, graph: onnx.GraphProto) -> None:
        super().__init__(graph)
        self._reals: dict[tuple[_Codes, int], str] = {}

    def replacement(self, node: onnx.NodeProto) -> str | None:
        if node.op_type == "DequantizeLinear" and self._is_uniform(node.input[1]):
            return self._real(_Codes(*node.input))
        if not _is_qlinear(node):
            return None
        inputs = [*node.input, "", "", ""]
        match node.op_type:
            case "QLinearConv":
                y, grid = self._convolution(node, inputs), inputs[6:8]
            case "QGemm":
                y, grid = self._gemm(node, inputs), inputs[7:9]
            case "QLinearConcat":
                parts = map(self._real, _triples(node.input[2:]))
                y, grid = self._plain(node, *parts), inputs[:2]
            case "QLinearWhere":
                choices = map(self._real, _triples(inputs[1:7]))
                y, grid = self._plain(node, inputs[0], *choices), inputs[7:9]
            case op:
                end = 3 * _OPERANDS[op]
                # Only a product's operands may have several scales: by row, and by column.
                operands = map(self._real, _triples(inputs[:end]), (-2, -1))
                y, grid = self._plain(node, *operands), inputs[end : end + 2]
        scale, zero = grid
        if not scale:  # QGemm then gives real numbers.
            return y
        return self.add("QuantizeLinear", y, scale, zero or self._zero_like(node, inputs[2]))

    def _zero_like(self, node: onnx.NodeProto, operands_zero: str) -> str:
        """A result with no zero point has the type of the first operand."""
        if (stored := self.constant(operands_zero)) is None:
            raise MatloomError(
                f"The ONNX operator {node.op_type} in {node.name or 'the model'} stores no zero "
                "point that shows the type of its codes. Give its result a zero point."
            )
        return self.number(0, stored.dtype.type)

    def _convolution(self, node: onnx.NodeProto, inputs: list[str]) -> str:
        x, weight = _triples(inputs[:6])
        bias = [self._bias(inputs[8], x, weight, axis=0)] if inputs[8] else []
        return self._plain(node, self._real(x), self._real(weight, axis=0), *bias)

    def _gemm(self, node: onnx.NodeProto, inputs: list[str]) -> str:
        (x, weight), attributes = _triples(inputs[:6]), attributes_of(node)
        columns = 0 if attributes.get("transB") else 1
        bias = self._bias(inputs[6], x, weight, axis=-1) if inputs[6] else self.number(0)
        operands = self._real(x), self._real(weight, columns), bias
        # Its bias is added to the integer sums, and so `alpha` scales that too.
        attributes["beta"] = attributes.get("alpha", 1.0)
        return self.add("Gemm", *operands, named=node.name, **attributes)

    def _bias(self, sums: str, x: _Codes, weight: _Codes, axis: int) -> str:
        return self._real(_Codes(sums, self.add("Mul", x.scale, weight.scale)), axis)

    def _plain(self, node: onnx.NodeProto, *operands: str) -> str:
        attributes = attributes_of(node)
        attributes.pop("opset", None)  # QLinearSoftmax repeats the file's own.
        if attributes.get("channels_last") == 0:  # Any other value is refused with the attribute.
            del attributes["channels_last"]
        op = node.op_type.removeprefix("QLinear")
        return self.add(op, *operands, named=node.name, **attributes)

    def _real(self, codes: _Codes, axis: int = 1) -> str:
        """Return the real values of some codes. Their scales, if several, lie along `axis`."""
        if (codes, axis) not in self._reals:
            self._reals[codes, axis] = self._new_real(codes, axis)
        return self._reals[codes, axis]

    def _new_real(self, codes: _Codes, axis: int) -> str:
        if not self._is_uniform(codes.scale):
            return self.add("DequantizeLinear", *filter(None, codes), axis=axis)
        maker = self.makers.get(codes.x)
        if maker is None or maker.op_type not in _CHOOSERS:
            return self.add("DequantizeLinear", *filter(None, codes))
        # The core can keep a rounding only if no operator stands between its two halves.
        source = self._real(codes._replace(x=maker.input[0]))
        if maker.op_type == "Identity":
            return source
        settings, mode = list(maker.input[1:]), attributes_of(maker).get("mode")
        if maker.op_type == "Pad" and mode in (None, "constant"):
            if not "".join(settings[1:2]):
                return self.add("DequantizeLinear", *filter(None, codes))
            settings[1] = self._real(codes._replace(x=settings[1]))
        real = self.add_like(maker, source, *settings)[list(maker.output).index(codes.x)]
        if maker.op_type == "Resize" and mode not in (None, "nearest"):
            rounded = self.add("QuantizeLinear", real, *filter(None, codes[1:]))
            return self._real(codes._replace(x=rounded))
        return real

    def _is_uniform(self, scale: str) -> bool:
        stored = self.constant(scale)
        return stored is not None and stored.size == 1
