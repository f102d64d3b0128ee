"""Instructions that differ only in where their data lies in memory, and in what they wait for.

Those have one *form*. A model's blocks repeat, so a long program has few forms, and whatever
follows from the form alone need only be worked out once for each.
"""

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

from . import isa

_Result = TypeVar("_Result")

#: Forms that a function remembers. A pass of a language model has up to 2,000.
_REMEMBERED = 1 << 14
_NOT_OF_THE_FORM = ("wait", "memory", "stream")

_FORM_OF = {
    kind: attrgetter(
        "opcode", *(f.name for f in isa.layout(kind) if f.name not in _NOT_OF_THE_FORM)
    )
    for kind in isa.INSTRUCTIONS.values()
}


def once_for_each_form(
    function: Callable[[isa.Instruction], _Result],
) -> Callable[[isa.Instruction], _Result]:
    """Remember the results of a function that reads nothing but an instruction's form."""
    results: dict[Any, _Result] = {}

    @wraps(function)
    def remembering(i: isa.Instruction) -> _Result:
        form = _FORM_OF[type(i)](i)
        try:
            return results[form]
        except KeyError:
            if len(results) >= _REMEMBERED:
                results.clear()
            result = results[form] = function(i)
            return result

    return remembering
