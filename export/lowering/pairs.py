"""Complex numbers, as spectra and rotary positions have them: a real and an imaginary part."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..real import arithmetic, host, views
from ..real.values import Unsupported, Value, transform
from .table import LOWERINGS, Call

aten = torch.ops.aten

#: Operators that do to each part what they would do to a real tensor.
_BY_PART = {
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "transpose", "slice", "select", "narrow", "index", "index_select", "repeat"),
    *("cat", "stack", "clone", "contiguous", "detach", "alias", "to", "_to_copy", "neg"),
    *("mT", "movedim", "flip", "roll", "unfold", "resolve_conj", "sum", "mean"),
}


@dataclass(frozen=True)
class Pair:
    real: Value
    imaginary: Value


def lower_complex(call: Call, *args: Any) -> Value | Pair:
    """Lower an operator that reads or returns complex numbers."""

    def plain(name: str, *operands: Any) -> Value:
        result: Value = LOWERINGS[name](replace(call, target=_named(name), options={}), *operands)
        return result

    x, y = (*args, None)[:2]
    match call.name, x, y:
        case "view_as_complex", Value(), _:
            return Pair(*(views.reshape(views.narrow(x, -1, n, 1), call.shape) for n in (0, 1)))
        case "view_as_real", Pair(), _:
            parts = (views.reshape(part, (*part.shape, 1)) for part in (x.real, x.imaginary))
            return views.concat(list(parts), -1)
        case "real" | "imag", Pair(), _:
            return x.real if call.name == "real" else x.imaginary
        case "complex", Value(), Value():
            return Pair(views.expand(x, call.shape), views.expand(y, call.shape))
        case "polar", Value(), Value():
            return Pair(plain("mul", x, _wave("cos", y)), plain("mul", x, _wave("sin", y)))
        case "mul", Pair(), Pair():
            a, b, c, d = x.real, x.imaginary, y.real, y.imaginary
            real = plain("sub", plain("mul", a, c), plain("mul", b, d))
            return Pair(real, plain("add", plain("mul", a, d), plain("mul", b, c)))
        case "mul" | "div", Pair(), _ if _is_real(y):
            return Pair(plain(call.name, x.real, y), plain(call.name, x.imaginary, y))
        case "mul", Value(), Pair():
            return Pair(plain("mul", x, y.real), plain("mul", x, y.imaginary))
        case "add" | "sub", Pair(), Pair() if call.options.get("alpha", 1) == 1:
            return Pair(*(plain(call.name, part(x), part(y)) for part in _PARTS))
        case "conj" | "_conj" | "conj_physical", Pair(), _:
            return Pair(x.real, plain("mul", x.imaginary, -1.0))
        case "abs", Pair(), _:
            a, b = (arithmetic.function(aten.square.default, part(x)) for part in _PARTS)
            return arithmetic.function(aten.sqrt.default, arithmetic.add(a, b))
        case name, _, _ if "fft_" in name and name in LOWERINGS:
            transformed: Value | Pair = LOWERINGS[name](call, *args)
            return transformed
        case name, _, _ if name in _BY_PART and _all_complex(x) and _stays_complex(call, args):
            return Pair(*(LOWERINGS[name](call, *transform(args, part)) for part in _PARTS))
    raise Unsupported("it works on complex numbers")


def _is_real(x: Any) -> bool:
    return isinstance(x, Value | int | float)


def _stays_complex(call: Call, args: Any) -> bool:
    """A cast to a real type drops the imaginary part."""
    types = (x for x in (*args, *call.options.values()) if isinstance(x, torch.dtype))
    return all(each.is_complex for each in types)


def _named(name: str) -> Any:
    return getattr(aten, name).Tensor


def _wave(name: str, angles: Value) -> Value:
    if angles.on_host:
        return host.apply(name, "float", angles)
    return arithmetic.function(getattr(aten, name).default, angles)


def _all_complex(x: Any) -> bool:
    return all(isinstance(each, Pair) for each in (x if isinstance(x, list) else [x]))


_PARTS: tuple[Callable[[Any], Any], ...] = (
    lambda leaf: leaf.real if isinstance(leaf, Pair) else leaf,
    lambda leaf: leaf.imaginary if isinstance(leaf, Pair) else leaf,
)
