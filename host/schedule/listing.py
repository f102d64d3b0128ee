"""The operations that lowering has listed so far, and the steps that all operators share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core.arch import describe
from matloom.spec.core.machine import machine_of
from matloom.spec.model.catalog import VIEWS
from matloom.spec.model.graph import Node, Ref, substitute
from matloom.spec.model.walk import users
from matloom.support.errors import CapacityError

from .constants import Constants
from .operation import Operation
from .recipes import COPY
from .segments import Segment
from .views import Buffer, Matrix, Origin, View

Values = Mapping[str, Any]
#: The byte address of each state, by name.
States = Mapping[str, int]


class Upload(NamedTuple):
    """A buffer that the host writes before each run."""

    buffer: Buffer
    #: Returns the buffer's content, given the host's values for one call.
    content: Callable[[Values], NDArray[Any]]


class Listing:
    """A segment's operations in order, with a view of each value that has been lowered."""

    #: The node that is being lowered.
    node: Node

    def __init__(
        self,
        segment: Segment,
        nodes: Sequence[Node],
        constants: Constants,
        values: Values,
        states: States,
    ) -> None:
        """`nodes` are those of the segment that the core computes."""
        self.constants, self.arch, self.values = constants, constants.arch, values
        self.states = states
        self.abilities = machine_of(self.arch).abilities
        self.operations: list[Operation] = []
        self.uploads: list[Upload] = []
        self.views: dict[str, View] = {}
        self.row_lists: dict[tuple[Ref, tuple[int, ...]], Buffer] = {}
        #: The operations behind a value that nothing else has read yet, so that a table can fuse.
        self.fusible: dict[str, list[Operation]] = {}
        self.sum_weights = segment.sum_weights
        #: By a buffer and the length of its rows: the buffer that holds its transpose.
        self.transposes: dict[tuple[Buffer, int], Buffer] = {}
        self.users, self.read_back = users(nodes), set(segment.downloads)
        self.open_keys = {
            mask: count
            for mask, count in segment.open_keys.items()
            if all(user.op == "softmax" for user in self.users[mask])
        }

    def is_read_once(self, name: str) -> bool:
        return len(self.users[name]) == 1 and name not in self.read_back

    def need_vector_unit(self) -> None:
        if not self.abilities.vector_unit:
            raise CapacityError(
                f"{self.node.op} in {self.node.module or 'the model'} needs the vector unit, which "
                f"{describe(self.arch)} lacks: it runs layers, pools and additions. "
                "Choose a larger core."
            )

    def host(self, arg: Any) -> Any:
        return substitute(arg, lambda ref: self.values[ref.name])

    def view(self, ref: Ref) -> View:
        if ref.name not in self.views:
            left_out = self.open_keys.get(ref.name)

            def sent(values: Values) -> Any:
                return values[ref.name][..., left_out:] if left_out else values[ref.name]

            shape = np.shape(sent(self.values))
            buffer = Buffer(ref.name, math.prod(shape), Origin.UPLOAD)
            self.uploads.append(Upload(buffer, lambda values: np.asarray(sent(values), "<i2")))
            self.views[ref.name] = View.whole(buffer, shape)
        return self.views[ref.name]

    def new(self, shape: tuple[int, ...]) -> View:
        return View.whole(Buffer(self.node.name, math.prod(shape)), shape)

    def strided(self, node: Node, x: View) -> Any:
        """Return a view of x, or None for a reshape that strides cannot express."""
        args = {name: self.host(arg) for name, arg in node.args.items() if name != "x"}
        if node.op != "reshape":
            return x.through(VIEWS[node.op].function, **args)
        shape = np.broadcast_to(0, x.shape).reshape(args["shape"]).shape
        try:
            return x.through(np.reshape, shape, copy=False)
        except ValueError:
            return None

    def dense(self, x: View) -> View:
        out = self.new(x.shape)
        self.copy(x, out)
        return out

    def dense_before(self, x: View, rows: int) -> View:
        """Copy ahead of the latest operations on so many rows, so as not to cut their stage."""
        later: list[Operation] = []
        while self.operations:
            last = self.operations[-1]
            if last.rows != rows or last.out.buffer is x.buffer:
                break
            later.append(self.operations.pop())
        out = self.dense(x)
        self.operations += reversed(later)
        return out

    def copy(self, source: View, target: View) -> None:
        if not target.array.size:
            return
        # The DMA moves two axes at once, so make those two as large as they can be.
        axes: list[tuple[int, int, int]] = []
        for size, read, write in zip(
            target.shape, source.array.strides, target.array.strides, strict=True
        ):
            if size > 1 and axes and axes[-1][1:] == (size * read, size * write):
                axes[-1] = (axes[-1][0] * size, read, write)
            elif size > 1:
                axes.append((size, read, write))
        cols, col_stride, _ = axes.pop() if axes and axes[-1][2] == 1 else (1, 1, 1)
        axes = sorted(axes, key=lambda axis: axis[0]) or [(1, 0, 0)]
        reads = tuple((size, stride) for size, stride, _ in axes)
        writes = tuple((size, stride) for size, _, stride in axes)
        self.move(
            Matrix(source.buffer, source.offset, reads, cols, col_stride),
            Matrix(target.buffer, target.offset, writes, cols, 1),
        )

    def move(self, source: Matrix, out: Matrix) -> None:
        rows = math.prod(size for size, _ in out.row_axes)
        streams = (self.constants.identity,)
        self.operations.append(Operation(COPY, self.node, rows, out, (source,), streams, rows))
