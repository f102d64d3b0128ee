"""Writing each value of the real graph as nodes of the fixed-point graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch

from matloom.spec.model import fixed
from matloom.spec.model.fixed import CODE_MAX
from matloom.spec.model.graph import FALLBACK, Node, Ref, Remainder
from matloom.spec.model.packed import PackedWeights
from matloom.support.errors import MatloomError

from ..real import broadcasts, views
from ..real.arithmetic import weighed
from ..real.evaluate import Dimensions
from ..real.recurrence import RECURRENCE
from ..real.values import Array, Value, transform
from . import levels, lookups, zooms
from .bands import Bands
from .calibrate import Statistics
from .circuits import Circuit, Scaled, rescaling, vector
from .embeddings import packed_rows
from .folding import fold
from .gains import AddGains
from .groups import keeps_codes
from .lookups import Tabulated
from .rounding import Rounding
from .scales import Scales
from .sizes import Sizes
from .sum_width import NARROW_SUM_BITS
from .weights import row_steps, steps_within

#: A model of up to this many weights keeps what rounding took from them, in 512 KiB at most. Few
#: terms in a sum leave their errors no chance to cancel: a filter's may miss its stop band.
_MOST_REMAINDERS = 1 << 18
#: These keep their codes, but their nodes have other arguments than their real values.
_ENDS = ("put", "carry")


def _conversion(value: Value, scale: Array) -> dict[str, Array]:
    """Return the arguments of a `quantize` or a `dequantize` that take real values to codes."""
    conversion = {"scale": np.atleast_1d(broadcasts.squeezed(scale))}
    if "offset" in value.args:
        conversion["offset"] = np.atleast_1d(value["offset"])
    return conversion


class Emitter:
    """Collects the fixed-point graph's nodes. It has a method for each real operator."""

    def __init__(
        self,
        values: Sequence[Value],
        statistics: Statistics,
        scales: Scales,
        dimensions: Dimensions,
        rounding: Rounding,
    ) -> None:
        self._statistics, self._scales, self._rounding = statistics, scales, rounding
        self._remedies = scales.remedies
        is_narrow = rounding.sum_bits == NARROW_SUM_BITS
        self._gains = AddGains(values, keep_small=is_narrow)
        self._sizes = Sizes(dimensions, self.node)
        self._module = ""
        self.nodes: list[Node] = []
        #: What stands for each value in the arguments of later nodes.
        self.refs: dict[Value, Any] = {}
        #: By node. With them the driver sees a call that the weights' rounding spoils.
        self.remainders: dict[str, Remainder] = {}
        weights = sum(value["weight"].size for value in values if value.op == "linear")
        self._keeps_remainders = weights <= _MOST_REMAINDERS
        self._states: dict[Value, Ref] = {}
        #: By node: what each table stands for.
        self.lookups: dict[str, Tabulated] = {}
        self._circuit = Circuit(self.node, self.lookups, keep_gains_small=is_narrow)
        self.exact_gains = self._circuit.exact_gains
        #: The tables that a function such as 1 / x is the sum of, each at a scale of its own.
        self.shrinking_terms: dict[Value, list[Scaled]] = {}

    def node(self, op: str, /, **args: Any) -> Ref:
        counted = args.pop("counted", True)
        args = transform(args, self._argument)
        self.nodes.append(Node(f"%{len(self.nodes)}", op, args, self._module, counted))
        return Ref(self.nodes[-1].name)

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return self.refs[leaf]
        return self._sizes(leaf) if isinstance(leaf, sympy.Basic) else leaf

    def add(self, value: Value) -> None:
        self._module = value.module or ""
        if value.op == "input":
            self.refs[value] = Ref(value["name"])
        elif value.is_constant:
            self.refs[value] = value["array"]
        elif value.op == RECURRENCE:
            self.refs[value] = None  # The loop's own operators take its place.
        elif value.op == FALLBACK:
            self.refs[value] = self._fallback(**value.args)
        elif value.op.startswith("host.") or (keeps_codes(value) and value.op not in _ENDS):
            self.refs[value] = self.node(value.op, **value.args)
        elif value.op == "dequantize":
            conversion = _conversion(value, self._scales[value["x"]])
            self.refs[value] = self.node("dequantize", x=value["x"], **conversion)
        else:
            self.refs[value] = getattr(self, f"_{value.op}")(value, self._scales[value])

    def output(self, value: Value) -> Ref:
        found: Ref = self.refs[value]
        return self.node("host.constant", array=found) if value.is_constant else found

    def _quantize(self, value: Value, scale: Array) -> Ref:
        x = value["x"]
        if x.kind == "float" and x.op != "input":
            x = self.node("host.finite", x=x)
        if value["role"] == "bias":
            lowest = float(scale) * -CODE_MAX
            x = self.node("host.map", function="maximum", operands=[x, lowest], kind="float")
        diffuse = views.are_weights(value)
        return self.node("quantize", x=x, **_conversion(value, scale), diffuse=diffuse)

    def _constant(self, value: Value, scale: Array) -> Ref:
        return self.node("constant", codes=np.asarray(fixed.quantize(value["values"], scale)[0]))

    def _state(self, value: Value, scale: Array) -> Ref:
        """The model reads a copy, since the `put` overwrites the state where it lies."""
        codes, _ = fixed.quantize(value["initial"] - value.args.get("offset", 0.0), scale)
        codes = codes.reshape(-1)
        self._states[value] = self.node("state", shape=codes.shape, initial=codes)
        copy = self.node("concat", parts=[self._states[value]], axis=0)
        return self.node("reshape", x=copy, shape=value.shape)

    def _put(self, value: Value, scale: Array) -> Ref:
        size = views.elements(value.shape)
        row = self.node("reshape", x=value["x"], shape=(size,))
        return self.node("put", state=self._states[value["state"]], x=row, rows=size)

    def _previous(self, value: Value, scale: Array) -> Ref:
        layer = value["states"]
        return self.node("previous", initial=layer["initial"][value["number"]], steps=layer["x"])

    def _carry(self, value: Value, scale: Array) -> Ref:
        return self.node("carry", x=value["x"], previous=value["previous"])

    def _matmul(self, value: Value, scale: Array) -> Ref:
        a, b = value["a"], value["b"]
        if isinstance(depth := a.shape[-1], int) and depth << 30 >= 1 << (fixed.SUM_BITS - 1):
            raise self._too_wide(depth)
        factor = self._scales[a] * self._scales[b] * value["gain"] / scale
        return self.node("matmul", counted=value["counted"], a=a, b=b, **rescaling(factor))

    def _mul(self, value: Value, scale: Array) -> Ref:
        a, b = value["a"], value["b"]
        for x, divisor in ((a, b), (b, a)):
            if divisor in self.shrinking_terms:
                # The inverse of a wide value is too wide for 16 bits, though a quotient is not.
                whole = Scaled(self.refs[x], self._scales[x] * value["gain"])
                parts = [self._circuit.mul(whole, y, scale) for y in self.shrinking_terms[divisor]]
                return levels.total(self._circuit, parts, scale).ref
        factor = self._scales[a] * self._scales[b] * value["gain"] / scale
        return self.node("mul", a=a, b=b, **rescaling(factor))

    def _add(self, value: Value, scale: Array) -> Ref:
        worths = (self._scales[value[name]] * value[f"gain_{name}"] / scale for name in "ab")
        a, b = self.refs[value["a"]], self.refs[value["b"]]
        return self._circuit.weighted_sum(a, b, self._gains(value, *worths))

    def _affine(self, value: Value, scale: Array) -> Ref:
        unit = self._scales[value["x"]] * value["gain"] / (1 << fixed.AFFINE_POINT)
        # A channel whose bias dwarfs its input is given a gain that is larger, and still too
        # small to show, so that the bias fits.
        least = np.maximum(np.abs(value["bias"]) / (1 << (fixed.BIAS_BITS - 2)), 1e-300)
        unit = np.where(np.abs(unit) < least, least, unit)
        bias = vector(np.rint(value["bias"] / unit).astype(np.int64))
        return self.node("affine", x=value["x"], bias=bias, **rescaling(unit / scale))

    def _table(self, value: Value, scale: Array) -> Ref:
        x, sample = self._scaled(value["x"]), self._statistics.sample(value["x"])
        if value in self._remedies.zooms:
            return zooms.zoomed(self._circuit, self._remedies.zooms[value], x, scale, sample)
        # Where channels have their own scales, the function is one that any of them will serve.
        steps = float(x.scale.max()), float(scale.max())
        peak, results = self._statistics.ranges[value].peak, self._statistics.results(value)
        lookup = Tabulated(value["formula"], *steps, peak, results)
        if value in self._remedies.bands:
            nodes = {node.name: node for node in self.nodes}
            bands = Bands(self._circuit, self._remedies.bands[value], self._scaled, nodes)
            stack, blur = bands.levels(), bands.blur
        elif value in self._remedies.two_tables:
            whole = levels.Level(Scaled(x.ref, lookup.step), np.inf)
            stack, blur = [whole, levels.finer(self._circuit, whole)], lookup.step / 2
        else:
            return self._circuit.table(x.ref, lookup, sample).ref
        # With no count of results, the driver looks for a term's clipped ones however many it has.
        terms = levels.terms(self._circuit, stack, lookup._replace(blur=blur, results=0), sample)
        if levels.shrinks(lookup.function, stack):
            self.shrinking_terms[value] = terms
        return levels.total(self._circuit, terms, scale).ref

    def _scaled(self, value: Value) -> Scaled:
        return Scaled(self.refs[value], self._scales[value])

    def _round(self, value: Value, scale: Array) -> Ref:
        return self.node("table", x=value["x"], table=lookups.spreading())

    def _softmax(self, value: Value, scale: Array) -> Ref:
        x = value["x"]
        return self.node(
            "softmax",
            x=x,
            keep=value["keep"],
            table=lookups.exponential(),
            **rescaling(self._scales[x] * value["gain"] / lookups.EXP_STEP, "exp_"),
            **rescaling(2.0**-fixed.MANTISSA_POINT / scale),
        )

    def _normalize(self, value: Value, scale: Array) -> Ref:
        steps = self._scales[value["x"]]
        ratios, epsilon = steps / steps.min(), value["epsilon"] / steps.min() ** 2
        # If the epsilon is too large to store, the squares shrink with it.
        stored = min(round(float(epsilon)), (1 << fixed.EPSILON_BITS) - 1)
        excess = np.sqrt(stored / epsilon) if epsilon > stored + 1 else 1.0
        factor = ratios * value["gain"] * excess * 2.0**-fixed.MANTISSA_POINT / scale
        squares = vector(np.rint((ratios * excess) ** 2).astype(np.int16))
        return self.node(
            "normalize", x=value["x"], weights=squares, epsilon=stored, **rescaling(factor)
        )

    def _embedding(self, value: Value, scale: Array) -> Ref:
        (codes, steps, unit, _), ids = self._rounding[value], value["ids"]

        def rows_of(table: Array) -> Ref:
            return self.node("take", x=self.node("constant", codes=table), indices=ids, axis=0)

        b = rows_of(np.rint(steps / unit).astype(np.int16)[:, None])
        if isinstance(codes, PackedWeights):
            a = packed_rows(self.node, codes, ids, ids.shape)
        else:
            a = rows_of(codes)
        return self.node("mul", a=a, b=b, **rescaling(unit * value["gain"] / scale))

    def _linear(self, value: Value, scale: Array) -> Ref:
        x, bias = value["x"], value["bias"]
        weight, unit, folded_bias, resolution = fold(value, self._scales)
        stored, steps, _, _ = self._rounding[value]
        codes = np.asarray(stored)
        # Bias correction: rounding the weights shifts a result by their error times the mean input.
        # Taking that back is worth 2 to 7 dB. A layer with no bias must keep its zero for a row of
        # padding, which may be about to be normalized.
        mean = (self._statistics.moments[x].mean / self._scales[x]).astype(np.float32)
        errors = weight - codes * steps.astype(np.float32)[:, None]
        correction = weighed(value, errors, mean) if bias.any() else 0
        steps = np.where(codes.any(axis=1), steps, resolution / 256)
        sums = np.rint((folded_bias + correction) / steps)
        if np.abs(sums).max() >= 1 << (fixed.BIAS_BITS - 1):
            raise MatloomError(
                f"A bias in {self._module or 'the model'} is too large beside its shared weights. "
                "Give that layer a weight of its own."
            )
        if fixed.worst_sum(codes, sums) >= 1 << (self._rounding.sum_bits - 1):
            raise self._too_wide(weight.shape[1])
        product = self.node(
            "linear",
            counted=not value["exact"],
            x=x,
            weight=stored,
            bias=vector(sums.astype(np.int64)),
            **rescaling(steps * unit / scale),
            **({"groups": value["groups"]} if value["groups"] > 1 else {}),
        )
        is_rounded = codes.dtype == np.int8 and not value["exact"]
        if self._keeps_remainders and is_rounded and value not in self._remedies.second_rows:
            lost = (errors / steps[:, None]).astype(np.float16)
            self.remainders[product.name] = Remainder(
                lost, (folded_bias / steps - sums).astype(np.float32)
            )
        rows = list(self._remedies.second_rows.get(value, ()))
        if codes.dtype != np.int8 or not errors[rows].any():
            return product
        # A second product computes what rounding took from some rows. The layer's bias has had
        # their correction already.
        bias, gain = (np.broadcast_to(x, len(codes))[rows] for x in (-correction, unit / scale))
        lost = self._few_columns(x, errors[rows], bias, gain)
        places = np.arange(len(codes))[:, None] == rows
        if len(rows) > 1:  # A single column spreads by itself.
            spreading = {"weight": places.astype(np.int8), "bias": np.zeros(1, np.int64)}
            lost = self.node("linear", counted=False, x=lost, **spreading, **rescaling(1.0))
        gains = {"gain_a": np.ones(1, np.int16), "gain_b": places.any(axis=1).astype(np.int16)}
        return self.node("add", a=product, b=lost, **gains, **rescaling(1.0))

    def _few_columns(self, x: Value, weight: Array, bias: Array, gain: Array) -> Ref:
        """Return the codes (x @ weight.T + bias) * gain, by 8-bit weights."""
        finest = steps_within(self._rounding.sum_bits, weight, bias)
        step = np.maximum(row_steps(weight, 8)[0], finest)
        codes = np.rint(weight / step[:, None]).astype(np.int8)
        sums = np.rint(bias / step).astype(np.int64)
        factor = rescaling(step * gain)
        return self.node("linear", counted=False, x=x, weight=codes, bias=sums, **factor)

    def _too_wide(self, depth: int) -> MatloomError:
        return MatloomError(
            f"A sum of {depth} products in {self._module or 'the model'} could exceed "
            f"{self._rounding.sum_bits} bits. Split it into shorter sums."
        )

    def _fallback(self, target: Any, args: Any, kwargs: Any) -> Ref:
        def stored(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return {"dtype": str(leaf).removeprefix("torch.")}
            return (
                None
                if isinstance(leaf, torch.device | torch.layout | torch.memory_format)
                else leaf
            )

        args, kwargs = transform((args, kwargs), stored)
        name = str(target.overloadpacket)
        return self.node(
            FALLBACK, operator=name, overload=target._overloadname, args=args, kwargs=kwargs
        )
