"""From graph nodes to operations on matrices, for one input shape. Views cost nothing here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core import stream
from matloom.spec.core.arch import describe
from matloom.spec.core.machine import machine_of
from matloom.spec.model import fixed, operators
from matloom.spec.model.catalog import VIEWS
from matloom.spec.model.evaluate import misfit
from matloom.spec.model.graph import Node, Ref, substitute
from matloom.spec.model.loops import LOOP_RANK, StepLoop, with_loops
from matloom.spec.model.walk import alive, users
from matloom.support.errors import CapacityError, MatloomError

from .constants import Constants
from .masks import is_causal_view, takes_corners
from .operation import Kernel, Operation
from .panels import lay_in_panels
from .queries import by_head
from .recipes import AVERAGE, COPY, POOL, RECIPES, TRANSPOSE, Worker, recipe_of
from .segments import Segment
from .sliding.kernels import Sliding
from .sliding.operands import as_images, parts, result_shape
from .transposing import (
    by_columns,
    can_transpose,
    identity_side,
    stays_for_a_mean,
    transposes_on_the_array,
)
from .views import Buffer, Gather, Matrix, Origin, View

Values = Mapping[str, Any]
#: The byte address of each state, by name.
States = Mapping[str, int]

#: A copy of a stationary operand costs about as much as this many blocks gain from it.
_MANY_BLOCKS = 4


class Upload(NamedTuple):
    """A buffer that the host writes before each run."""

    buffer: Buffer
    #: Returns the buffer's content, given the host's values for one call.
    content: Callable[[Values], NDArray[Any]]


class LoweredSegment(NamedTuple):
    """A segment as operations, with what the host sends and reads back."""

    operations: list[Operation]
    uploads: list[Upload]
    #: By the name of the value that the host reads.
    downloads: dict[str, View]


def lower(segment: Segment, constants: Constants, values: Values, states: States) -> LoweredSegment:
    """Only the shapes of the arrays in `values` matter, and its integers."""
    lowering = _Lowering(segment, constants, values, states)
    for index, operation in enumerate(lowering.operations):
        operation.out.buffer.writers.append(index)
        for operand in operation.operands:
            operand.buffer.readers.append(index)
    lay_in_panels(machine_of(constants.arch), lowering.operations)
    return LoweredSegment(lowering.operations, lowering.uploads, lowering.downloads)


def _as_computed(node: Node, constants: Constants) -> Node:
    """Return a node that reads what the core will: for one that slides, not its expansion."""
    sliding = constants.sliding.get(node.name)
    return replace(node, args={"x": sliding.sources}) if sliding else node


class _Lowering:
    """One walk over a segment's nodes, which gives each a view and adds its operations."""

    def __init__(
        self,
        segment: Segment,
        constants: Constants,
        values: Values,
        states: States,
    ) -> None:
        self.constants, self.arch, self.values = constants, constants.arch, values
        self.states = states
        self.abilities = machine_of(self.arch).abilities
        self.operations: list[Operation] = []
        self.uploads: list[Upload] = []
        self.downloads: dict[str, View] = {}
        self.views: dict[str, View] = {}
        self.row_lists: dict[tuple[Ref, tuple[int, ...]], Buffer] = {}
        #: The operations behind a value that nothing else has read yet, so that a table can fuse.
        self.fusible: dict[str, list[Operation]] = {}
        needed = alive([_as_computed(node, constants) for node in segment.core], segment.downloads)
        #: The values that would be causal as a softmax's mask.
        self.causal_masks = set(segment.causal_masks(values))
        self.sum_weights = segment.sum_weights
        #: By a buffer and the length of its rows: the buffer that holds its transpose.
        self.transposes: dict[tuple[Buffer, int], Buffer] = {}
        self.constant_codes: dict[Buffer, NDArray[Any]] = {}
        self.users, self.read_back = users(needed), set(segment.downloads)
        self.open_keys = {
            mask: count
            for mask, count in segment.open_keys.items()
            if all(user.op == "softmax" for user in self.users[mask])
        }
        whole = {node.name: node for node in segment.core}
        for part in with_loops(whole[each.name] for each in needed):
            if isinstance(part, StepLoop):
                self._loop(part)
            else:
                self._add(part)
        for name in segment.downloads:
            view = self.views[name]
            if view.array.size < view.buffer.size or view.buffer.origin is not Origin.COMPUTED:
                view = self._dense(view)
            view.buffer.downloaded = True
            self.downloads[name] = view

    def _add(self, node: Node) -> None:
        self.node = node
        try:
            self.views[node.name] = self._lower(node)
        except (ValueError, IndexError) as error:
            raise misfit(node, error) from error

    def _loop(self, loop: StepLoop) -> None:
        """Write the body once for each step. What is read after the loop is gathered as it goes."""
        outside = {name: self._view(Ref(name)) for name in loop.operands}
        sequences = {name: x for name, x in outside.items() if len(x.shape) == LOOP_RANK}
        inside = {node.name for node in loop.body}
        kept = [
            name
            for name in (node.name for node in loop.body)
            if name in self.read_back or any(user.name not in inside for user in self.users[name])
        ]
        count, gathered = outside[loop.sequence].shape[0], dict[str, View]()
        for step in range(count):
            before = {name: self.views[carry] for name, carry in loop.carries.items() if step}
            self.fusible.clear()
            for name, x in sequences.items():
                self.views[name] = x.through(operators.slice_, 0, step, step + 1)
            for node in loop.body:
                if node.name in before:
                    self.views[node.name] = before[node.name]
                else:
                    self._add(node)
            for name in kept:
                if not step:
                    gathered[name] = self._new((count, *self.views[name].shape[1:]))
                place = gathered[name].through(operators.slice_, 0, step, step + 1)
                self._copy(self.views[name], place)
        self.fusible.clear()
        self.views |= outside | gathered

    def _lower(self, node: Node) -> View:
        if layer := self.constants.sliding.get(node.name):
            inputs = [self._view(source) for source in layer.sources]
            if layer.axes or layer.channels > 1:
                return self._sliding(layer, inputs)
            # One channel's weights serve rows of any width, a code at a time.
            codes = [x.through(np.expand_dims, -1) for x in inputs]
            return self._sliding(layer, codes).through(np.squeeze, -1)
        if node.op in VIEWS:
            if self._is_read_once(source := node.args["x"].name) and source in self.fusible:
                self.fusible[node.name] = self.fusible[source]
            x = self._view(node.args["x"])
            return self._strided(node, x) or self._strided(node, self._dense(x))
        moves = {
            "constant": self._constant,
            "concat": self._concat,
            "take": self._take,
            "state": self._state,
            "put": self._put,
            "previous": lambda args: self._view(args["initial"]).through(np.expand_dims, 0),
            "carry": lambda args: self._view(args["x"]),
        }
        if node.op in moves:
            return moves[node.op](node.args)
        if node.op == "table":
            return self._table(node.args)
        recipe = RECIPES[node.op]
        if recipe.weights:
            return self._linear(node.args)
        self._need_vector_unit()
        if recipe.unit is Worker.ARRAY:
            return self._matmul(node.args)
        return self._elementwise(node.args)

    def _is_read_once(self, name: str) -> bool:
        return len(self.users[name]) == 1 and name not in self.read_back

    def _need_vector_unit(self) -> None:
        if not self.abilities.vector_unit:
            raise CapacityError(
                f"{self.node.op} in {self.node.module or 'the model'} needs the vector unit, which "
                f"{describe(self.arch)} lacks: it runs layers, pools and additions. "
                "Choose a larger core."
            )

    def _host(self, arg: Any) -> Any:
        return substitute(arg, lambda ref: self.values[ref.name])

    def _view(self, ref: Ref) -> View:
        if ref.name not in self.views:
            left_out = self.open_keys.get(ref.name)

            def sent(values: Values) -> Any:
                return values[ref.name][..., left_out:] if left_out else values[ref.name]

            shape = np.shape(sent(self.values))
            buffer = Buffer(ref.name, math.prod(shape), Origin.UPLOAD)
            self.uploads.append(Upload(buffer, lambda values: np.asarray(sent(values), "<i2")))
            self.views[ref.name] = View.whole(buffer, shape)
        return self.views[ref.name]

    def _new(self, shape: tuple[int, ...]) -> View:
        return View.whole(Buffer(self.node.name, math.prod(shape)), shape)

    def _compute(self, shape: tuple[int, ...], operands: Sequence[View], period: int = 0) -> View:
        node = self.node
        for name, arg in node.args.items():
            is_channels = isinstance(arg, np.ndarray) and arg.ndim == 1 and arg.size > 1
            if is_channels and arg.shape != shape[-1:]:
                raise ValueError(
                    f"its result has shape {shape}, but {name} has {arg.size} channels"
                )
        order = self._best_order(shape)
        out = self._new(tuple(shape[axis] for axis in order))
        out = out.through(np.transpose, np.argsort(order).tolist())
        if out.array.size:
            rows = math.prod(shape[:-1])
            matrices = tuple(operand.matrix() for operand in operands)
            recipe, streams = recipe_of(node), self.constants.streams[node.name]
            table = self.constants.addresses.get(node.name)
            self.operations.append(
                Operation(
                    recipe, node, rows, out.matrix(), matrices, streams, period or rows, table
                )
            )
            if table is None:
                self.fusible[node.name] = self.operations[-1:]
            if node.args.get("keep"):
                self.operations[-1].causal = self._is_causal(operands[1])
        return out

    def _is_causal(self, mask: View) -> bool:
        """Tell whether a softmax's mask is made of square matrices that are known to be causal."""
        buffer = mask.buffer
        if buffer in self.constant_codes:
            return is_causal_view(mask, self.constant_codes[buffer])
        if buffer.origin is not Origin.UPLOAD or buffer.name not in self.causal_masks:
            return False
        return takes_corners(mask, side=np.shape(self.values[buffer.name])[-1])

    def _constant(self, args: Values) -> View:
        name, codes = self.node.name, args["codes"]
        tied = self.constants.tied.get(name)
        address = tied.address if tied else self.constants.addresses[name]
        buffer = Buffer(name, codes.size, Origin.CONSTANT, address)
        self.constant_codes[buffer] = codes
        return View.whole(buffer, codes.shape)

    def _linear(self, args: Values) -> View:
        x, (cols, terms) = self._view(args["x"]), args["weight"].shape
        depth = terms * args.get("groups", 1)
        if x.shape[-1:] != (depth,):
            raise ValueError(f"it gets shape {x.shape} and takes (..., {depth})")
        return self._compute((*x.shape[:-1], cols), [x])

    def _sliding(self, layer: Sliding, inputs: Sequence[View]) -> View:
        node, constants = self.node, self.constants
        x = inputs[0] if layer.axes else self._stacked(inputs, layer.channels)
        out = self._new(result_shape(layer, x))
        if not out.array.size:
            return out
        images, result = as_images(layer, x, out.shape)
        bands, table = constants.bands.get(node.name), constants.addresses.get(node.name)
        recipe, streams = RECIPES["linear"] if bands else POOL, constants.streams[node.name]
        terms = node.args["weight"].shape[1] if node.op == "linear" else 0
        fill = None
        if layer.fill in constants.fills:
            fill = Buffer("padding", 0, Origin.CONSTANT, constants.fills[layer.fill])

        rows, period, first = math.prod(out.shape[:-1]), math.prod(result), len(self.operations)
        for part in parts(self.arch, layer, bands, images, result):
            source = images.through(operators.slice_, -1, part.inputs.start, part.inputs.stop)
            target = out.through(operators.slice_, -1, part.outputs.start, part.outputs.stop)
            kernel = Kernel(
                part.slide, bands, part.sweeps, terms, layer.largest, fill, constants.identity
            )
            matrices = target.matrix(), (source.matrix(),)
            self.operations.append(
                Operation(recipe, node, rows, *matrices, streams, period, table, kernel)
            )
        if table is None:
            self.fusible[node.name] = self.operations[first:]
        return out

    def _stacked(self, inputs: Sequence[View], channels: int) -> View:
        """Return some operands along a new first axis, with evenly spaced rows."""
        shape = np.broadcast_shapes(*(x.shape for x in inputs), (channels,))
        inputs = [x.through(np.broadcast_to, (1, *shape)) for x in inputs]
        if len(inputs) == 1 and len(inputs[0].matrix().row_axes) == 1:
            return inputs[0]
        stack = self._new((len(inputs), *shape))
        for index, x in enumerate(inputs):
            self._copy(x, stack.through(operators.slice_, 0, index, index + 1))
        return stack

    def _check_sums(self, a: View, depth: int) -> None:
        """Refuse a product whose sums could overflow.

        If the first operand is the weights of a sum, their values decide at each call. Those of a
        mean add up to the same at any length, so no length is too long for them.
        """
        (bits,) = RECIPES[self.node.op].stationary_bits
        refusal = (
            f"A product of two activations over {depth} terms, in "
            f"{self.node.module or 'the model'}, is too wide for {describe(self.arch)}. "
            "Choose a core with weight_bits=16 and more accumulator_bits."
        )
        room, name = self.arch.accumulator_bits, self.node.args["a"].name
        # A product of a code and a weight, both signed, takes 15 bits more than the weight.
        always_fits = 15 + bits + depth.bit_length() <= room
        if bits > self.arch.weight_bits or not (always_fits or name in self.sum_weights):
            raise CapacityError(refusal)
        if always_fits:
            return
        place = [upload.buffer for upload in self.uploads].index(a.buffer)
        content = self.uploads[place].content

        def checked(values: Values) -> NDArray[Any]:
            if fixed.worst_sum(values[name], 0).bit_length() >= room:
                raise CapacityError(refusal)
            return content(values)

        self.uploads[place] = Upload(a.buffer, checked)

    def _matmul(self, args: Values) -> View:
        a, b = self._view(args["a"]), self._view(args["b"])
        (rows, depth), cols = a.shape[-2:], b.shape[-1]
        if b.shape[-2] != depth or not depth:
            raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
        self._check_sums(a, depth)
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left = a.through(np.broadcast_to, (*batch, rows, depth))
        if recipe_of(self.node) is AVERAGE and left.matrix().row_stride == 0 and rows > 1:
            # Adding up a row again writes it back, so each needs a place of its own.
            left = self._dense(left)
        right = b.through(np.swapaxes, -1, -2)
        if right.matrix().col_stride != 1:
            right = self._transposed(right, rows) or right
        if right.matrix().col_stride != 1 and self._is_loaded_again(rows, depth, cols):
            # A load that transposes is slow, so do that only once.
            right = self._dense_before(right, math.prod(batch) * rows)
        right = right.through(np.broadcast_to, (*batch, cols, depth))
        left = self._projected_by_head(args["a"].name, left, cols) or left
        return self._compute((*batch, rows, cols), [left, right], period=rows)

    def _projected_by_head(self, name: str, queries: View, keys: int) -> View | None:
        """Move the layer that makes some queries here, cut into heads, if that is faster."""
        if len(self.fusible.get(name, ())) != 1 or not self._is_read_once(name):
            return None
        (layer,) = self.fusible[name]
        found = by_head(self.arch, layer, queries, keys)
        if found is None:
            return None
        self.operations.remove(layer)
        self.operations.append(found[0])
        return found[1]

    def _transposed(self, x: View, rows: int) -> View | None:
        """Return the same codes with their last axis consecutive, if the array should do that."""
        if not transposes_on_the_array(self.arch, x, rows, self._projecting_cycles()):
            return None
        return self._through_the_array(x, alone=stays_for_a_mean(self.arch, x, rows))

    def _through_the_array(self, x: View, alone: bool = False) -> View | None:
        """As `_transposed`, wherever the array can do it."""
        buffer, cols = x.buffer, x.array.strides[-1]
        if buffer.origin is not Origin.COMPUTED or not can_transpose(self.arch, x):
            return None
        is_new = (buffer, cols) not in self.transposes
        target = self.transposes.get((buffer, cols)) or Buffer(self.node.name, buffer.size)
        view = by_columns(x, target)
        if view and is_new:
            self.transposes[buffer, cols] = target
            self._transpose(buffer, cols, target, alone)
        return view

    def _projecting_cycles(self) -> float:
        """Return the array's time for one head's queries, if the latest attention projects them."""
        for operation in reversed(self.operations):
            if operation.by_head:
                return operation.period * operation.out.cols * operation.depth / self.arch.cells
            if operation.recipe.weights:
                break
        return 0

    def _transpose(self, source: Buffer, cols: int, target: Buffer, alone: bool) -> None:
        """Do it right after the operation that makes the codes, while they are on the chip."""
        rows, side = source.size // cols, identity_side(self.arch)
        ones = Buffer("identity", side * side, Origin.CONSTANT, self.constants.identity_matrix)
        operands = (
            View.whole(source, (rows, cols)).matrix(),
            View.whole(ones, (side, side)).matrix(),
        )
        out = View.whole(target, (cols, rows)).matrix().transposed()
        streams = (self.constants.identity,)
        position = len(self.operations)
        while self.operations[position - 1].out.buffer is not source:
            position -= 1
        operation = Operation(TRANSPOSE, self.node, rows, out, operands, streams, rows, alone=alone)
        self.operations.insert(position, operation)

    def _is_loaded_again(self, rows: int, depth: int, cols: int) -> bool:
        """Tell whether a product has many blocks, and no room to keep its stationary operand."""
        room = self.arch.scratchpad_codes
        return depth * cols > room // 2 and rows * depth > _MANY_BLOCKS * room

    def _table(self, args: Values) -> View:
        source = args["x"].name
        if self._is_read_once(source) and source in self.fusible:
            for operation in self.fusible[source]:
                operation.table = self.constants.addresses[self.node.name]
            return self.views[source]
        if self._view(args["x"]).array.size:
            self._need_vector_unit()
        return self._elementwise(args)

    def _elementwise(self, args: Values) -> View:
        names = RECIPES[self.node.op].operands
        operands = [self._view(args[name]) for name in names if args.get(name)]
        if args.get("keep") and args["keep"].name in self.open_keys:
            x, mask = operands
            mask = mask.through(np.broadcast_to, (*x.shape[:-1], mask.shape[-1]))
            return self._compute(x.shape, [x, mask])
        channels = [
            np.shape(arg)
            for name, arg in args.items()
            if isinstance(arg, np.ndarray) and name != "table" and arg.size > 1
        ]
        shape = np.broadcast_shapes(*(operand.shape for operand in operands), *channels)
        for name in names:
            if args.get(name):
                self._fetch_shortcut(args[name].name)
        return self._compute(shape, [view.through(np.broadcast_to, shape) for view in operands])

    def _fetch_shortcut(self, name: str) -> None:
        """Move a layer past the convolutions that lie between it and its only reader."""
        if len(self.fusible.get(name, ())) != 1 or not self._is_read_once(name):
            return
        (layer,) = self.fusible[name]
        later = self.operations[self.operations.index(layer) + 1 :]
        is_plain = layer.recipe.weights and not layer.kernel
        if is_plain and later and all(operation.kernel for operation in later):
            self.operations.remove(layer)
            self.operations.append(layer)

    def _strided(self, node: Node, x: View) -> Any:
        """Return a view of x, or None for a reshape that strides cannot express."""
        args = {name: self._host(arg) for name, arg in node.args.items() if name != "x"}
        if node.op != "reshape":
            return x.through(VIEWS[node.op].function, **args)
        shape = np.broadcast_to(0, x.shape).reshape(args["shape"]).shape
        try:
            return x.through(np.reshape, shape, copy=False)
        except ValueError:
            return None

    def _best_order(self, shape: tuple[int, ...]) -> Sequence[int]:
        """Return the order in memory of a result's axes, which spares a later reshape its copy.

        Storing attention's heads side by side, for one, saves the copy that would merge them.
        """
        result = self._new(shape)
        axes = list(zip(shape, result.array.strides, strict=True))
        for x in self._copied_views(self.node.name, result, fusible="table" not in self.node.args):
            wanted = [a for a in zip(x.shape, x.array.strides, strict=True) if a[0] > 1]
            if wanted[-1] == axes[-1] and sorted(wanted) == sorted(a for a in axes if a[0] > 1):
                ones = [index for index, (size, _) in enumerate(axes) if size == 1]
                return ones + [axes.index(axis) for axis in wanted]
        return range(len(shape))

    def _copied_views(self, name: str, x: View, fusible: bool) -> Iterator[View]:
        """Yield the views of a value that later reshapes would copy, the last first."""
        fusible = fusible and self._is_read_once(name)
        for user in reversed(self.users[name]):
            if user.op == "table" and fusible and user.name not in self.constants.sliding:
                yield from self._copied_views(user.name, x, fusible=False)
            elif user.op in VIEWS and (view := self._strided(user, x)):
                yield from self._copied_views(user.name, view, fusible)
            elif user.op in VIEWS:
                yield x

    def _dense(self, x: View) -> View:
        out = self._new(x.shape)
        self._copy(x, out)
        return out

    def _dense_before(self, x: View, rows: int) -> View:
        """Copy ahead of the latest operations on so many rows, so as not to cut their stage."""
        later: list[Operation] = []
        while self.operations:
            last = self.operations[-1]
            if last.rows != rows or last.out.buffer is x.buffer:
                break
            later.append(self.operations.pop())
        out = self._dense(x)
        self.operations += reversed(later)
        return out

    def _concat(self, args: Values) -> View:
        parts, axis = [self._view(part) for part in args["parts"]], args["axis"]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        out, start = self._new(tuple(shape)), 0
        for part in parts:
            place = out.through(operators.slice_, axis, start, start + part.shape[axis])
            if place.shape != part.shape:
                raise ValueError(f"shapes {parts[0].shape} and {part.shape} cannot be joined")
            self._copy(part, place)
            start += part.shape[axis]
        return out

    def _copy(self, source: View, target: View) -> None:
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
        self._move(
            Matrix(source.buffer, source.offset, reads, cols, col_stride),
            Matrix(target.buffer, target.offset, writes, cols, 1),
        )

    def _move(self, source: Matrix, out: Matrix) -> None:
        rows = math.prod(size for size, _ in out.row_axes)
        streams = (self.constants.identity,)
        self.operations.append(Operation(COPY, self.node, rows, out, (source,), streams, rows))

    def _take(self, args: Values) -> View:
        self._need_vector_unit()
        x, indices = self._view(args["x"]), args["indices"]
        axis = range(x.array.ndim)[args["axis"]]
        shape = (*x.shape[:axis], *np.shape(self._host(indices)), *x.shape[axis + 1 :])
        out = self._new(shape)
        if not out.array.size:
            return out
        if axis == x.array.ndim - 1:
            x = x.through(np.expand_dims, -1)
        elif x.matrix().col_stride != 1:
            x = self._dense(x)
        cols = x.shape[-1]
        starts, narrow, piece_cols, piece_starts = self._row_starts(x)

        def offsets(values: Values) -> NDArray[Any]:
            chosen = substitute(indices, lambda ref: values[ref.name])
            operators.check_indices(chosen, starts.shape[axis])
            return np.asarray(np.take(starts, chosen, axis), "<u4")

        rows = out.array.size // cols
        self.uploads.append(Upload(Buffer(self.node.name, 2 * rows, Origin.UPLOAD), offsets))
        gather = Gather(self.uploads[-1].buffer, narrow, piece_cols, piece_starts)
        source = Matrix(x.buffer, 0, ((rows, cols),), cols, 1, gather)
        self._move(source, out.through(np.reshape, (rows, cols)).matrix())
        return out

    def _state(self, args: Values) -> View:
        name, shape = self.node.name, tuple(args["shape"])
        if name not in self.states:
            raise MatloomError(
                f"The bundle lacks the first codes of its state {name}. Export the model again."
            )
        return View.whole(Buffer(name, math.prod(shape), Origin.STATE, self.states[name]), shape)

    def _put(self, args: Values) -> View:
        """Change a state in place."""
        target, x, rows = self._view(args["state"]), self._view(args["x"]), args["rows"]
        if target.buffer.origin is not Origin.STATE:
            raise ValueError("the host computes a part of what it keeps as state")
        if isinstance(rows, int):
            first = target.through(operators.slice_, 0, 0, rows)
            if self._can_be_made_in_place(args, x, first):
                x.buffer.origin, x.buffer.fixed_address = Origin.STATE, target.buffer.fixed_address
            else:
                self._copy(x.through(np.broadcast_to, first.shape), first)
            return target
        self._need_vector_unit()
        *stack, height, cols = target.shape
        listed = np.shape(self.values[rows.name])
        if x.shape != (*listed, *stack, cols):
            raise ValueError(f"shape {x.shape} is not one row of {cols} for each listed row")
        count, matrices = math.prod(listed), math.prod(stack)
        if stack:
            joined = Node(self.node.name, "reshape", {"shape": [count, matrices * cols]})
            x = self._strided(joined, x) or self._strided(joined, self._dense(x))
        elif x.matrix().col_stride > 1:
            x = self._through_the_array(x) or x

        def offsets(values: Values) -> NDArray[Any]:
            operators.check_indices(values[rows.name], height)
            return np.asarray(values[rows.name] * 2 * cols, "<u4")

        # States of one shape share a list.
        key = rows, target.shape
        if key not in self.row_lists:
            self.row_lists[key] = Buffer(rows.name, 2 * count, Origin.UPLOAD)
            self.uploads.append(Upload(self.row_lists[key], offsets))
        starts = tuple(2 * matrix * height * cols for matrix in range(matrices))
        gather, width = Gather(self.row_lists[key], False, cols, starts), matrices * cols
        self._move(x.matrix(), Matrix(target.buffer, 0, ((count, width),), width, 1, gather))
        return target

    def _can_be_made_in_place(self, put: Values, x: View, target: View) -> bool:
        """Tell whether a result can go straight to a state, which this program never reads."""
        source, name = put["x"].name, self.node.name
        is_only_put = source in self.fusible and self._is_read_once(source)
        is_whole = x.array.flags.c_contiguous and x.buffer.size == x.array.size == target.array.size
        is_read = self.users[name] or name in self.read_back
        return is_only_put and is_whole and self._is_read_once(put["state"].name) and not is_read

    def _row_starts(self, x: View) -> tuple[NDArray[np.int64], bool, int, tuple[int, ...]]:
        """Return each row's byte offset in its buffer, and the other fields of a `Gather`."""
        name, cols = x.buffer.name, x.shape[-1]
        if x.buffer.origin is Origin.CONSTANT and name in self.constants.narrow:
            if x.array.ndim != 2 or x.array.size != x.buffer.size or x.matrix().col_stride != 1:
                raise ValueError("8-bit codes are read by whole rows")
            rows = np.arange(x.shape[0])
            if name not in self.constants.tied:
                return rows * (cols + cols % 2), True, cols, (0,)
            layer = self.constants.tied[name]
            group, place = np.divmod(rows, self.arch.cols)
            starts = group * layer.group_bytes + place * stream.column_bytes(
                self.arch, layer.source
            )
            piece_cols = self.arch.rows * stream.WEIGHT_BITS[layer.source] // 8
            terms = (n * self.arch.rows for n in range(stream.ceil_div(cols, piece_cols)))
            pieces = tuple(stream.tile_start(self.arch, term, layer.source) for term in terms)
            return starts, True, piece_cols, pieces
        grid = np.indices(x.shape[:-1], sparse=True)
        steps = (index * stride for index, stride in zip(grid, x.array.strides, strict=False))
        return 2 * (x.offset + np.asarray(sum(steps))), False, cols, (0,)
