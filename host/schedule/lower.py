"""From graph nodes to operations on matrices, for one input shape. Views cost nothing here."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core.machine import machine_of
from matloom.spec.model import operators
from matloom.spec.model.catalog import VIEWS
from matloom.spec.model.evaluate import misfit
from matloom.spec.model.graph import Node, Ref
from matloom.spec.model.loops import LOOP_RANK, StepLoop, with_loops
from matloom.spec.model.walk import alive

from . import moves
from .constants import Constants
from .listing import Listing, States, Upload, Values
from .masks import is_causal_view, takes_corners
from .operation import Kernel, Operation
from .panels import lay_in_panels
from .products import product_operands
from .recipes import POOL, RECIPES, Worker, recipe_of
from .segments import Segment
from .sliding.kernels import Sliding
from .sliding.operands import as_images, parts, result_shape
from .views import Buffer, Origin, View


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


class _Lowering(Listing):
    """One walk over a segment's nodes, which gives each a view and adds its operations."""

    def __init__(
        self,
        segment: Segment,
        constants: Constants,
        values: Values,
        states: States,
    ) -> None:
        needed = alive([_as_computed(node, constants) for node in segment.core], segment.downloads)
        super().__init__(segment, needed, constants, values, states)
        self.downloads: dict[str, View] = {}
        #: The values that would be causal as a softmax's mask.
        self.causal_masks = set(segment.causal_masks(values))
        self.constant_codes: dict[Buffer, NDArray[Any]] = {}
        whole = {node.name: node for node in segment.core}
        for part in with_loops(whole[each.name] for each in needed):
            if isinstance(part, StepLoop):
                self._loop(part)
            else:
                self._add(part)
        for name in segment.downloads:
            view = self.views[name]
            if view.array.size < view.buffer.size or view.buffer.origin is not Origin.COMPUTED:
                view = self.dense(view)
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
        outside = {name: self.view(Ref(name)) for name in loop.operands}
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
                    gathered[name] = self.new((count, *self.views[name].shape[1:]))
                place = gathered[name].through(operators.slice_, 0, step, step + 1)
                self.copy(self.views[name], place)
        self.fusible.clear()
        self.views |= outside | gathered

    def _lower(self, node: Node) -> View:
        if layer := self.constants.sliding.get(node.name):
            inputs = [self.view(source) for source in layer.sources]
            if layer.axes or layer.channels > 1:
                return self._sliding(layer, inputs)
            # One channel's weights serve rows of any width, a code at a time.
            codes = [x.through(np.expand_dims, -1) for x in inputs]
            return self._sliding(layer, codes).through(np.squeeze, -1)
        if node.op in VIEWS:
            if self.is_read_once(source := node.args["x"].name) and source in self.fusible:
                self.fusible[node.name] = self.fusible[source]
            x = self.view(node.args["x"])
            return self.strided(node, x) or self.strided(node, self.dense(x))
        without_arithmetic: dict[str, Callable[[Values], View]] = {
            "constant": self._constant,
            "concat": partial(moves.concat, self),
            "take": partial(moves.take, self),
            "state": partial(moves.state, self),
            "put": partial(moves.put, self),
            "previous": lambda args: self.view(args["initial"]).through(np.expand_dims, 0),
            "carry": lambda args: self.view(args["x"]),
        }
        if node.op in without_arithmetic:
            return without_arithmetic[node.op](node.args)
        if node.op == "table":
            return self._table(node.args)
        recipe = RECIPES[node.op]
        if recipe.weights:
            return self._linear(node.args)
        self.need_vector_unit()
        if recipe.unit is Worker.ARRAY:
            return self._matmul(node.args)
        return self._elementwise(node.args)

    def _compute(self, shape: tuple[int, ...], operands: Sequence[View], period: int = 0) -> View:
        node = self.node
        for name, arg in node.args.items():
            is_channels = isinstance(arg, np.ndarray) and arg.ndim == 1 and arg.size > 1
            if is_channels and arg.shape != shape[-1:]:
                raise ValueError(
                    f"its result has shape {shape}, but {name} has {arg.size} channels"
                )
        order = self._best_order(shape)
        out = self.new(tuple(shape[axis] for axis in order))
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
        x, (cols, terms) = self.view(args["x"]), args["weight"].shape
        depth = terms * args.get("groups", 1)
        if x.shape[-1:] != (depth,):
            raise ValueError(f"it gets shape {x.shape} and takes (..., {depth})")
        return self._compute((*x.shape[:-1], cols), [x])

    def _sliding(self, layer: Sliding, inputs: Sequence[View]) -> View:
        node, constants = self.node, self.constants
        x = inputs[0] if layer.axes else self._stacked(inputs, layer.channels)
        out = self.new(result_shape(layer, x))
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
        stack = self.new((len(inputs), *shape))
        for index, x in enumerate(inputs):
            self.copy(x, stack.through(operators.slice_, 0, index, index + 1))
        return stack

    def _matmul(self, args: Values) -> View:
        left, right = product_operands(self, args)
        shape = (*left.shape[:-1], right.shape[-2])
        return self._compute(shape, [left, right], period=left.shape[-2])

    def _table(self, args: Values) -> View:
        source = args["x"].name
        if self.is_read_once(source) and source in self.fusible:
            for operation in self.fusible[source]:
                operation.table = self.constants.addresses[self.node.name]
            return self.views[source]
        if self.view(args["x"]).array.size:
            self.need_vector_unit()
        return self._elementwise(args)

    def _elementwise(self, args: Values) -> View:
        names = RECIPES[self.node.op].operands
        operands = [self.view(args[name]) for name in names if args.get(name)]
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
        if len(self.fusible.get(name, ())) != 1 or not self.is_read_once(name):
            return
        (layer,) = self.fusible[name]
        later = self.operations[self.operations.index(layer) + 1 :]
        is_plain = layer.recipe.weights and not layer.kernel
        if is_plain and later and all(operation.kernel for operation in later):
            self.operations.remove(layer)
            self.operations.append(layer)

    def _best_order(self, shape: tuple[int, ...]) -> Sequence[int]:
        """Return the order in memory of a result's axes, which spares a later reshape its copy.

        Storing attention's heads side by side, for one, saves the copy that would merge them.
        """
        result = self.new(shape)
        axes = list(zip(shape, result.array.strides, strict=True))
        for x in self._copied_views(self.node.name, result, fusible="table" not in self.node.args):
            wanted = [a for a in zip(x.shape, x.array.strides, strict=True) if a[0] > 1]
            if wanted[-1] == axes[-1] and sorted(wanted) == sorted(a for a in axes if a[0] > 1):
                ones = [index for index, (size, _) in enumerate(axes) if size == 1]
                return ones + [axes.index(axis) for axis in wanted]
        return range(len(shape))

    def _copied_views(self, name: str, x: View, fusible: bool) -> Iterator[View]:
        """Yield the views of a value that later reshapes would copy, the last first."""
        fusible = fusible and self.is_read_once(name)
        for user in reversed(self.users[name]):
            if user.op == "table" and fusible and user.name not in self.constants.sliding:
                yield from self._copied_views(user.name, x, fusible=False)
            elif user.op in VIEWS and (view := self.strided(user, x)):
                yield from self._copied_views(user.name, view, fusible)
            elif user.op in VIEWS:
                yield x
