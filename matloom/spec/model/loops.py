"""Loops: the nodes of a recurrent layer, which are computed one step of a sequence at a time.

Every value in a loop has the steps along its first axis. A `previous` node holds, at each step,
what its `carry` held at the step before, and its `initial` codes at the first. The loop's *body* is
all that lies between them. So a bundle has each node once, and takes a sequence of any length.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from .graph import Node
from .walk import reads

#: The axes of a value in a loop: steps, samples and channels. An operand from outside the loop has
#: a part for each step if it has them all. Any other is the same at every step.
LOOP_RANK = 3


@dataclass(frozen=True, eq=False)
class StepLoop:
    #: In order, from the first `previous` to the last `carry`.
    body: Sequence[Node]

    @property
    def sequence(self) -> str:
        """The value whose first axis counts the steps."""
        return str(self.body[0].args["steps"].name)

    @cached_property
    def carries(self) -> dict[str, str]:
        """The name of the `carry` of each `previous`."""
        return {node.args["previous"].name: node.name for node in self.body if node.op == "carry"}

    @cached_property
    def operands(self) -> list[str]:
        """The values that it reads from outside."""
        inside = {node.name for node in self.body}
        names = (name for node in self.body for name in reads(node))
        return list(dict.fromkeys(name for name in names if name not in inside))


def with_loops(nodes: Iterable[Node]) -> Iterator[Node | StepLoop]:
    """Yield the nodes in order, with each loop whole in the place of its last node."""
    body: dict[str, Node] = {}
    uncarried: set[str] = set()
    for node in nodes:
        if node.op != "previous" and (not body or body.keys().isdisjoint(reads(node))):
            yield node
            continue
        body[node.name] = node
        if node.op == "previous":
            uncarried.add(node.name)
        elif node.op == "carry":
            uncarried.discard(node.args["previous"].name)
        if not uncarried:
            yield StepLoop(list(body.values()))
            body = {}
