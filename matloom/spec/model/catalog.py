"""One record for each operator: all that the rest of matloom knows of it.

`operators` and `prepare` have the functions, and `arguments`, `shape_rules` and `axis_rules` have
the rules that the records pick from. `large` has the operators that are made of these.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import arguments as takes
from . import axis_rules as mixes
from . import fallback, operators, prepare, real_operators
from . import shape_rules as shapes
from .arguments import Rule, ValueKind
from .graph import FALLBACK
from .sizes import Shape


class Role(enum.Enum):
    """What kind of work an operator is, and who does it."""

    #: The core computes new codes.
    ARITHMETIC = enum.auto()
    #: The result is its operand `x` with other strides, which costs nothing.
    VIEW = enum.auto()
    #: The core copies codes, or holds them.
    MOVE = enum.auto()
    #: Codes that outlast a run, or a change to them.
    STATE = enum.auto()
    #: Codes that one step of a loop hands to the next. See `loops`.
    LOOP = enum.auto()
    #: The host computes it.
    HOST = enum.auto()


class Scaling(enum.Enum):
    """What an operator does to scales. A *scale* is the real value of one code."""

    #: The result's codes are among the operands', which all have the result's scale.
    KEEPS = enum.auto()
    #: `multiplier` and `shift` give the result a scale of its own, at which it may saturate.
    RESCALES = enum.auto()
    #: A table gives the result a scale of its own, and holds no code that is out of range.
    LOOKS_UP = enum.auto()
    #: The argument `scale` takes real values to codes, which may saturate, or back.
    CONVERTS = enum.auto()
    #: It reads no codes. The result's numbers are among the operands'.
    PICKS_NUMBERS = enum.auto()
    #: It reads no codes, and makes new numbers.
    NONE = enum.auto()


@dataclass(frozen=True, eq=False)
class Operator:
    """The record of one operator."""

    role: Role
    #: Defines every bit of the result. It takes a node's arguments as keywords.
    function: Callable[..., Any]
    #: What each argument may be.
    arguments: Mapping[str, Rule]
    #: The shape of the result.
    shape: Callable[..., Shape]
    #: Which axes of its operands it mixes, and where the others go.
    axes: Callable[[mixes.Use, int], int | None]
    scaling: Scaling = Scaling.NONE
    gives: ValueKind = ValueKind.CODES
    #: Whether it is there for what it does, though no node may read its value.
    has_effect: bool = False
    #: Given arguments that each keep their own rule, returns what is wrong with them together.
    check: Callable[[Mapping[str, Any], takes.Kinds], str | None] | None = None
    #: The same with nothing rounded or clipped. None if `function` does that to real numbers.
    real: Callable[..., Any] | None = None

    @property
    def only_picks(self) -> bool:
        """Whether each element of the result is one of the operands'."""
        return self.scaling in (Scaling.KEEPS, Scaling.PICKS_NUMBERS)


def _on_host(
    function: Callable[..., Any],
    arguments: Mapping[str, Rule],
    shape: Callable[..., Shape],
    axes: Callable[[mixes.Use, int], int | None],
    gives: ValueKind = ValueKind.ARRAY,
    **rest: Any,
) -> Operator:
    return Operator(Role.HOST, function, arguments, shape, axes, gives=gives, **rest)


_moved_on_host = partial(_on_host, scaling=Scaling.PICKS_NUMBERS)

_X = {"x": takes.CODES}
_A_AND_B = {"a": takes.CODES, "b": takes.CODES}
_GAINS = {"gain_a": takes.FACTORS, "gain_b": takes.FACTORS}
_SLICING = {"axis": takes.AXIS, "start": takes.BOUND, "stop": takes.BOUND, "step": takes.POSITIVE}
_PICKING = {"indices": takes.PICKS, "axis": takes.AXIS}

_ARITHMETIC = {
    "linear": Operator(
        Role.ARITHMETIC,
        operators.linear,
        _X
        | {"weight": takes.WEIGHTS, "bias": takes.BIASES, "groups": takes.COUNT}
        | takes.RESCALING,
        shapes.linear,
        mixes.last,
        Scaling.RESCALES,
        check=takes.sums_fit,
        real=real_operators.linear,
    ),
    "matmul": Operator(
        Role.ARITHMETIC,
        operators.matmul,
        _A_AND_B | takes.RESCALING | {"averages": takes.FLAG},
        shapes.matmul,
        mixes.summed,
        Scaling.RESCALES,
        real=real_operators.matmul,
    ),
    "add": Operator(
        Role.ARITHMETIC,
        operators.add,
        _A_AND_B | _GAINS | takes.RESCALING,
        shapes.elementwise,
        mixes.none,
        Scaling.RESCALES,
        real=real_operators.add,
    ),
    "mul": Operator(
        Role.ARITHMETIC,
        operators.mul,
        _A_AND_B | takes.RESCALING,
        shapes.elementwise,
        mixes.none,
        Scaling.RESCALES,
        real=real_operators.mul,
    ),
    "maximum": Operator(
        Role.ARITHMETIC, operators.maximum, _A_AND_B, shapes.elementwise, mixes.none, Scaling.KEEPS
    ),
    "affine": Operator(
        Role.ARITHMETIC,
        operators.affine,
        _X | {"bias": takes.BIASES} | takes.RESCALING,
        shapes.elementwise,
        mixes.none,
        Scaling.RESCALES,
        real=real_operators.affine,
    ),
    "table": Operator(
        Role.ARITHMETIC,
        operators.table,
        _X | {"table": takes.TABLE},
        shapes.elementwise,
        mixes.none,
        Scaling.LOOKS_UP,
        real=real_operators.table,
    ),
    "softmax": Operator(
        Role.ARITHMETIC,
        operators.softmax,
        _X
        | {"keep": takes.either(takes.CODES, takes.NONE), "table": takes.NATURAL_TABLE}
        | {"exp_multiplier": takes.FACTORS, "exp_shift": takes.SHIFTS}
        | takes.RESCALING,
        shapes.elementwise,
        mixes.last,
        Scaling.RESCALES,
        check=takes.rescales_or_not,
        real=real_operators.softmax,
    ),
    "normalize": Operator(
        Role.ARITHMETIC,
        operators.normalize,
        _X | {"weights": takes.NATURAL_FACTORS, "epsilon": takes.EPSILON} | takes.RESCALING,
        shapes.elementwise,
        mixes.last,
        Scaling.RESCALES,
        real=real_operators.normalize,
    ),
}

_MOVES = {
    "reshape": Operator(
        Role.VIEW,
        operators.reshape,
        _X | {"shape": takes.SHAPE},
        shapes.reshape,
        mixes.reshaped,
        Scaling.KEEPS,
    ),
    "permute": Operator(
        Role.VIEW,
        operators.permute,
        _X | {"axes": takes.AXES},
        shapes.permute,
        mixes.permuted,
        Scaling.KEEPS,
    ),
    "slice": Operator(
        Role.VIEW, operators.slice_, _X | _SLICING, shapes.slice_, mixes.named, Scaling.KEEPS
    ),
    "expand": Operator(
        Role.VIEW,
        operators.expand,
        _X | {"shape": takes.SHAPE},
        shapes.expand,
        mixes.none,
        Scaling.KEEPS,
    ),
    "windows": Operator(
        Role.VIEW,
        operators.windows,
        _X | {"axis": takes.AXIS} | dict.fromkeys(("size", "step", "dilation"), takes.POSITIVE),
        shapes.windows,
        mixes.named,
        Scaling.KEEPS,
    ),
    "concat": Operator(
        Role.MOVE,
        operators.concat,
        {"parts": takes.several(takes.CODES, least=1), "axis": takes.AXIS},
        shapes.concat,
        mixes.named,
        Scaling.KEEPS,
    ),
    "take": Operator(
        Role.MOVE,
        operators.take,
        {"x": takes.reference(ValueKind.CODES, ValueKind.NARROW)} | _PICKING,
        shapes.take,
        mixes.taken,
        Scaling.KEEPS,
        check=takes.narrow_codes_by_row,
        real=real_operators.take,
    ),
    "constant": Operator(
        Role.MOVE, operators.constant, {"codes": takes.STORED_CODES}, shapes.stored, mixes.none
    ),
    "state": Operator(
        Role.STATE,
        operators.state,
        {"shape": takes.FIXED_SHAPE, "initial": takes.INITIAL_CODES},
        shapes.declared,
        mixes.none,
        check=takes.initial_codes_fit,
    ),
    "put": Operator(
        Role.STATE,
        operators.put,
        _X
        | {
            "state": takes.CODES,
            "rows": takes.either(takes.COUNT, takes.reference(ValueKind.ARRAY)),
        },
        shapes.like_state,
        mixes.every,
        Scaling.KEEPS,
        has_effect=True,
        real=real_operators.put,
    ),
    "previous": Operator(
        Role.LOOP,
        operators.previous,
        {"initial": takes.CODES, "steps": takes.CODES},
        shapes.stepped,
        mixes.stepped,
    ),
    "carry": Operator(
        Role.LOOP,
        operators.carry,
        _X | {"previous": takes.CODES},
        shapes.elementwise,
        mixes.none,
        Scaling.KEEPS,
    ),
}

_HOST_X = {"x": takes.ARRAY}
_ON_HOST = {
    "quantize": _on_host(
        operators.quantize,
        {"x": takes.OPERAND, "scale": takes.DIVISORS, "diffuse": takes.FLAG, "offset": takes.REALS},
        shapes.like_x,
        mixes.last_if_diffused,
        ValueKind.CODES,
        scaling=Scaling.CONVERTS,
        real=real_operators.quantize,
    ),
    "dequantize": _on_host(
        operators.dequantize,
        _X | {"scale": takes.REALS, "offset": takes.REALS},
        shapes.like_x,
        mixes.none,
        scaling=Scaling.CONVERTS,
        real=real_operators.dequantize,
    ),
    "host.size": _on_host(
        prepare.size,
        {"x": takes.ANY_TENSOR, "axis": takes.AXIS},
        shapes.no_axes,
        mixes.every,
        ValueKind.NUMBER,
    ),
    "host.number": _on_host(
        prepare.number,
        {
            "function": takes.one_of(prepare.NUMBER_FUNCTIONS),
            "operands": takes.several(takes.NUMBER, least=1),
        },
        shapes.no_axes,
        mixes.every,
        ValueKind.NUMBER,
    ),
    "host.require": _on_host(
        prepare.require,
        {"condition": takes.NUMBER, "message": takes.TEXT},
        shapes.no_axes,
        mixes.every,
        ValueKind.NOTHING,
        has_effect=True,
    ),
    "host.constant": _on_host(prepare.constant, {"array": takes.STORED}, shapes.stored, mixes.none),
    "host.arange": _on_host(prepare.arange, {"count": takes.size(0)}, shapes.arange, mixes.none),
    "host.map": _on_host(
        prepare.map_,
        {
            "function": takes.one_of(prepare.FUNCTIONS),
            "operands": takes.several(takes.OPERAND, least=1),
            "kind": takes.DTYPE,
        },
        shapes.mapped,
        mixes.none,
        check=takes.operands_are_complete,
    ),
    "host.reduce": _on_host(
        prepare.reduce,
        _HOST_X | {"function": takes.TEXT, "axis": takes.AXIS, "kind": takes.DTYPE},
        shapes.reduced,
        mixes.named,
    ),
    "host.cumsum": _on_host(
        prepare.cumsum, _HOST_X | {"axis": takes.AXIS}, shapes.like_x, mixes.named
    ),
    "host.keep": _on_host(
        prepare.keep, {"bias": takes.ARRAY, "only_masks": takes.FLAG}, shapes.like_bias, mixes.last
    ),
    "host.finite": _on_host(prepare.finite, _HOST_X, shapes.like_x, mixes.none),
    "host.reshape": _moved_on_host(
        operators.reshape, _HOST_X | {"shape": takes.SHAPE}, shapes.reshape, mixes.reshaped
    ),
    "host.permute": _moved_on_host(
        operators.permute, _HOST_X | {"axes": takes.AXES}, shapes.permute, mixes.permuted
    ),
    "host.slice": _moved_on_host(operators.slice_, _HOST_X | _SLICING, shapes.slice_, mixes.named),
    "host.expand": _moved_on_host(
        prepare.expand, {"x": takes.OPERAND, "shape": takes.SHAPE}, shapes.expand, mixes.none
    ),
    "host.concat": _moved_on_host(
        prepare.concat,
        {"parts": takes.several(takes.ARRAY, least=1), "axis": takes.AXIS},
        shapes.concat,
        mixes.named,
    ),
    "host.take": _moved_on_host(prepare.take, _HOST_X | _PICKING, shapes.take, mixes.taken),
    "host.index": _moved_on_host(
        prepare.index,
        _HOST_X | {"indices": takes.several(takes.INDICES, most=takes.MAX_RANK)},
        shapes.index,
        mixes.indexed,
    ),
    FALLBACK: _on_host(
        fallback.run_on_host,
        {"operator": takes.TEXT, "overload": takes.TEXT}
        | {"args": takes.host_values(list, tuple), "kwargs": takes.host_values(dict)},
        shapes.no_axes,
        mixes.every,
        ValueKind.RESULTS,
    ),
    "host.item": _on_host(
        prepare.item,
        {"x": takes.reference(ValueKind.RESULTS), "position": takes.whole(0, takes.MAX_ELEMENTS)}
        | {"shape": takes.SHAPE},
        shapes.declared,
        mixes.every,
    ),
}

#: By the node's `op`.
OPERATORS: dict[str, Operator] = _ARITHMETIC | _MOVES | _ON_HOST


def with_role(*roles: Role) -> dict[str, Operator]:
    return {op: operator for op, operator in OPERATORS.items() if operator.role in roles}


ARITHMETIC, VIEWS = with_role(Role.ARITHMETIC), with_role(Role.VIEW)
ON_HOST = with_role(Role.HOST)
EFFECTS = {op for op, operator in OPERATORS.items() if operator.has_effect}
ELEMENTWISE = {op for op, operator in ARITHMETIC.items() if operator.axes is mixes.none}
