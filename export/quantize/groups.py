"""Groups of values that share a scale, because the operators between them change no code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from matloom.spec.model.catalog import OPERATORS, Scaling

from ..real import views
from ..real.recurrence import RECURRENCE
from ..real.values import Value


@dataclass(eq=False)
class Group:
    members: list[Value]
    #: The members that compute their codes.
    sources: list[Value]
    readers: list[Value] = field(default_factory=list)


def keeps_codes(value: Value) -> bool:
    """Tell an operator whose result's codes are among its operands'."""
    return value.op in OPERATORS and OPERATORS[value.op].scaling is Scaling.KEEPS


def groups(values: Sequence[Value], carries: Callable[[Value], bool] = keeps_codes) -> list[Group]:
    """Return the groups, in the order of their last sources. A value that `carries` joins one."""
    group_of: dict[Value, Group] = {}
    for value in values:
        if value.op == RECURRENCE:  # It is no part of the bundle, and so reads no codes.
            continue
        operands = [operand for operand in value.operands if not operand.on_host]
        if carries(value):
            # Zero is zero at any scale. Every padding is the same zero, which must join nothing.
            operands = [x for x in operands if not views.is_zero(x)] or operands
            group = group_of[operands[0]]
            for operand in operands[1:]:
                if (other := group_of[operand]) is not group:
                    group.members += other.members
                    group.sources += other.sources
                    group.readers += other.readers
                    group_of.update(dict.fromkeys(other.members, group))
            group.members.append(value)
            group_of[value] = group
            continue
        for operand in operands:
            group_of[operand].readers.append(value)
        if not value.on_host:
            group_of[value] = Group([value], [value])
    latest = dict.fromkeys(group_of[v] for v in reversed(group_of) if v in group_of[v].sources)
    return list(reversed(latest))
