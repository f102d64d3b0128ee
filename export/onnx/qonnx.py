"""QONNX's operators in ONNX's own, so that ONNX Runtime can run a file that has them.

This follows their definitions step by step. `operators/qonnx.py` has the forms that suit the core.
"""

from typing import Any

import numpy as np
import onnx

from .rewriting import Rewriting, attributes_of

#: Brevitas and FINN wrote the same operators under earlier names of the domain.
DOMAIN, *_EARLIER = "qonnx.custom_op.general", "onnx.brevitas", "finn.custom_op.general"
#: Adding this in float64, and taking it away, rounds to the nearest whole number, and a tie to the
#: even one. ONNX's own `Round` is newer than many of these files.
_ROUNDER = 1.5 * 2**52
_MOST_AXES = 5


def channel_axis(rank: int, layout: str) -> int:
    """Return the axis that a MultiThreshold's rows belong to. With three axes it is the last."""
    if len(layout) == rank and "C" in layout:
        return layout.index("C")
    return rank - 1 if rank < 4 else 1


def rename_domains(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.domain in _EARLIER:
            node.domain = DOMAIN


def expand_qonnx(graph: onnx.GraphProto) -> None:
    if any(node.domain == DOMAIN for node in graph.node):
        expansion = _Expansion(graph)
        expansion.apply(expansion.replacement)


class _Expansion(Rewriting):
    def replacement(self, node: onnx.NodeProto) -> str | None:
        definitions: dict[str, Any] = {
            "Quant": self._quant,
            "IntQuant": self._quant,
            "BipolarQuant": self._bipolar,
            "Trunc": self._truncation if len(node.input) == 6 else self._older_truncation,
            "MultiThreshold": self._thresholds,
        }
        if node.domain != DOMAIN or node.op_type not in definitions:
            return None
        inputs = [self.add("Cast", x, to=onnx.TensorProto.FLOAT) for x in node.input]
        return str(definitions[node.op_type](*inputs, **attributes_of(node)))

    def _quant(
        self,
        x: str,
        scale: str,
        zero: str,
        bits: str,
        signed: int = 1,
        narrow: int = 1,
        rounding_mode: str = "ROUND",
    ) -> str:
        steps = self.add("Add", self.add("Div", x, scale), zero)
        codes = self._rounded(self._clipped(steps, bits, signed, narrow), rounding_mode)
        if signed:  # One bit then stands for -1 and 1.
            is_one_bit = self.add("Less", bits, self.number(1.5))
            codes = self.add("Where", is_one_bit, self._signs(steps), codes)
        return self.add("Mul", self.add("Sub", codes, zero), scale)

    def _bipolar(self, x: str, scale: str) -> str:
        return self.add("Mul", self._signs(x), scale)

    def _older_truncation(
        self, x: str, scale: str, zero: str, bits: str, new_bits: str, rounding_mode: str = "FLOOR"
    ) -> str:
        codes = self._rounded(self.add("Add", self.add("Div", x, scale), zero), "ROUND")
        divisor = self.add("Pow", self.number(2), self.add("Sub", bits, new_bits))
        codes = self._rounded(self.add("Div", codes, divisor), rounding_mode)
        return self.add("Mul", self.add("Sub", codes, zero), scale)

    def _truncation(
        self,
        x: str,
        scale: str,
        zero: str,
        bits: str,
        new_scale: str,
        new_bits: str,
        signed: int = 1,
        narrow: int = 0,
        rounding_mode: str = "FLOOR",
    ) -> str:
        codes = self._rounded(self.add("Add", self.add("Div", x, scale), zero), "ROUND")
        logarithm = self.add("Log", self.add("Div", new_scale, scale))
        shift = self._rounded(self.add("Div", logarithm, self.number(np.log(2))), "ROUND")
        divisor = self.add("Pow", self.number(2), shift)
        steps = self._clipped(self.add("Div", codes, divisor), new_bits, signed, narrow)
        codes = self.add("Sub", self._rounded(steps, rounding_mode), self.add("Div", zero, divisor))
        return self.add("Mul", codes, new_scale)

    def _thresholds(
        self,
        x: str,
        thresholds: str,
        out_scale: float = 1.0,
        out_bias: float = 0.0,
        out_dtype: str = "",
        data_layout: str = "",
    ) -> str:
        stored = self.constant(self.makers[thresholds].input[0])
        if stored is None:
            raise ValueError("the thresholds of a MultiThreshold are not stored")
        shape = self._shape_of_channels(x, data_layout)
        count = self.number(stored.shape[1])
        for column in stored.T:
            is_under = self.add("Less", x, self.add("Reshape", self.number(column), shape))
            count = self.add("Sub", count, self.add("Cast", is_under, to=onnx.TensorProto.FLOAT))
        scaled = self.add("Mul", count, self.number(out_scale))
        return self.add("Add", scaled, self.number(out_bias))

    def _shape_of_channels(self, x: str, layout: str) -> str:
        """Return the shape in which a number for each channel broadcasts with `x`."""
        # One row for each rank. Its entries past that rank are not read.
        table = np.ones((_MOST_AXES + 1, _MOST_AXES), np.int64)
        for rank in range(1, _MOST_AXES + 1):
            table[rank, channel_axis(rank, layout)] = -1
        sizes = self.add("Shape", x)
        row = self.add("Gather", self.number(table, np.int64), self.add("Size", sizes))
        one = onnx.numpy_helper.from_array(np.ones(1, np.float32))
        ones = self.add("ConstantOfShape", self.add("Shape", sizes), value=one)
        return self.add("Compress", row, self.add("Cast", ones, to=onnx.TensorProto.BOOL))

    def _signs(self, x: str) -> str:
        is_negative = self.add("Less", x, self.number(0))
        return self.add("Where", is_negative, self.number(-1), self.number(1))

    def _clipped(self, steps: str, bits: str, signed: int, narrow: int) -> str:
        span = self.add("Pow", self.number(2), self.add("Sub", bits, self.number(signed)))
        low = self.add("Sub", self.number(narrow), span) if signed else self.number(0)
        high = self.add("Sub", span, self.number(1 if signed else 1 + narrow))
        return self.add("Min", self.add("Max", steps, low), high)

    def _rounded(self, x: str, mode: str) -> str:
        mode = mode.upper()
        if mode in ("ROUND", "HALF_EVEN"):
            wide = self.add("Cast", x, to=onnx.TensorProto.DOUBLE)
            rounder = self.number(_ROUNDER, np.float64)
            whole = self.add("Sub", self.add("Add", wide, rounder), rounder)
            return self.add("Cast", whole, to=onnx.TensorProto.FLOAT)
        if mode in ("FLOOR", "CEIL"):
            return self.add(mode.title(), x)
        # The others treat both signs alike.
        op, shift = {
            "UP": ("Ceil", 0), "DOWN": ("Floor", 0),
            "HALF_UP": ("Floor", 0.5), "HALF_DOWN": ("Ceil", -0.5),
        }[mode]  # fmt: skip
        size = self.add(op, self.add("Add", self.add("Abs", x), self.number(shift)))
        return self.add("Mul", self._signs(x), size)
