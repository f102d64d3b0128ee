"""Lowering what only moves codes: joins, gathers, state, and transposes on the array."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core import stream
from matloom.spec.model import operators
from matloom.spec.model.graph import Node, substitute
from matloom.support.errors import MatloomError

from .listing import Listing, Upload, Values
from .operation import Operation
from .recipes import TRANSPOSE
from .transposing import by_columns, can_transpose, identity_side
from .views import Buffer, Gather, Matrix, Origin, View


def concat(listing: Listing, args: Values) -> View:
    parts, axis = [listing.view(part) for part in args["parts"]], args["axis"]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out, start = listing.new(tuple(shape)), 0
    for part in parts:
        place = out.through(operators.slice_, axis, start, start + part.shape[axis])
        if place.shape != part.shape:
            raise ValueError(f"shapes {parts[0].shape} and {part.shape} cannot be joined")
        listing.copy(part, place)
        start += part.shape[axis]
    return out


def take(listing: Listing, args: Values) -> View:
    listing.need_vector_unit()
    x, indices = listing.view(args["x"]), args["indices"]
    axis = range(x.array.ndim)[args["axis"]]
    shape = (*x.shape[:axis], *np.shape(listing.host(indices)), *x.shape[axis + 1 :])
    out = listing.new(shape)
    if not out.array.size:
        return out
    if axis == x.array.ndim - 1:
        x = x.through(np.expand_dims, -1)
    elif x.matrix().col_stride != 1:
        x = listing.dense(x)
    cols = x.shape[-1]
    starts, narrow, piece_cols, piece_starts = _row_starts(listing, x)

    def offsets(values: Values) -> NDArray[Any]:
        chosen = substitute(indices, lambda ref: values[ref.name])
        operators.check_indices(chosen, starts.shape[axis])
        return np.asarray(np.take(starts, chosen, axis), "<u4")

    rows = out.array.size // cols
    listing.uploads.append(Upload(Buffer(listing.node.name, 2 * rows, Origin.UPLOAD), offsets))
    gather = Gather(listing.uploads[-1].buffer, narrow, piece_cols, piece_starts)
    source = Matrix(x.buffer, 0, ((rows, cols),), cols, 1, gather)
    listing.move(source, out.through(np.reshape, (rows, cols)).matrix())
    return out


def state(listing: Listing, args: Values) -> View:
    name, shape = listing.node.name, tuple(args["shape"])
    if name not in listing.states:
        raise MatloomError(
            f"The bundle lacks the first codes of its state {name}. Export the model again."
        )
    return View.whole(Buffer(name, math.prod(shape), Origin.STATE, listing.states[name]), shape)


def put(listing: Listing, args: Values) -> View:
    """Change a state in place."""
    target, x, rows = listing.view(args["state"]), listing.view(args["x"]), args["rows"]
    if target.buffer.origin is not Origin.STATE:
        raise ValueError("the host computes a part of what it keeps as state")
    if isinstance(rows, int):
        first = target.through(operators.slice_, 0, 0, rows)
        if _can_be_made_in_place(listing, args, x, first):
            x.buffer.origin, x.buffer.fixed_address = Origin.STATE, target.buffer.fixed_address
        else:
            listing.copy(x.through(np.broadcast_to, first.shape), first)
        return target
    listing.need_vector_unit()
    *stack, height, cols = target.shape
    listed = np.shape(listing.values[rows.name])
    if x.shape != (*listed, *stack, cols):
        raise ValueError(f"shape {x.shape} is not one row of {cols} for each listed row")
    count, matrices = math.prod(listed), math.prod(stack)
    if stack:
        joined = Node(listing.node.name, "reshape", {"shape": [count, matrices * cols]})
        x = listing.strided(joined, x) or listing.strided(joined, listing.dense(x))
    elif x.matrix().col_stride > 1:
        x = through_the_array(listing, x) or x

    def offsets(values: Values) -> NDArray[Any]:
        operators.check_indices(values[rows.name], height)
        return np.asarray(values[rows.name] * 2 * cols, "<u4")

    # States of one shape share a list.
    key = rows, target.shape
    if key not in listing.row_lists:
        listing.row_lists[key] = Buffer(rows.name, 2 * count, Origin.UPLOAD)
        listing.uploads.append(Upload(listing.row_lists[key], offsets))
    starts = tuple(2 * matrix * height * cols for matrix in range(matrices))
    gather, width = Gather(listing.row_lists[key], False, cols, starts), matrices * cols
    listing.move(x.matrix(), Matrix(target.buffer, 0, ((count, width),), width, 1, gather))
    return target


def _can_be_made_in_place(listing: Listing, put: Values, x: View, target: View) -> bool:
    """Tell whether a result can go straight to a state, which this program never reads."""
    source, name = put["x"].name, listing.node.name
    is_only_put = source in listing.fusible and listing.is_read_once(source)
    is_whole = x.array.flags.c_contiguous and x.buffer.size == x.array.size == target.array.size
    is_read = listing.users[name] or name in listing.read_back
    return is_only_put and is_whole and listing.is_read_once(put["state"].name) and not is_read


def _row_starts(listing: Listing, x: View) -> tuple[NDArray[np.int64], bool, int, tuple[int, ...]]:
    """Return each row's byte offset in its buffer, and the other fields of a `Gather`."""
    name, cols = x.buffer.name, x.shape[-1]
    if x.buffer.origin is Origin.CONSTANT and name in listing.constants.narrow:
        if x.array.ndim != 2 or x.array.size != x.buffer.size or x.matrix().col_stride != 1:
            raise ValueError("8-bit codes are read by whole rows")
        rows = np.arange(x.shape[0])
        if name not in listing.constants.tied:
            return rows * (cols + cols % 2), True, cols, (0,)
        layer = listing.constants.tied[name]
        group, place = np.divmod(rows, listing.arch.cols)
        starts = group * layer.group_bytes + place * stream.column_bytes(listing.arch, layer.source)
        piece_cols = listing.arch.rows * stream.WEIGHT_BITS[layer.source] // 8
        terms = (n * listing.arch.rows for n in range(stream.ceil_div(cols, piece_cols)))
        pieces = tuple(stream.tile_start(listing.arch, term, layer.source) for term in terms)
        return starts, True, piece_cols, pieces
    grid = np.indices(x.shape[:-1], sparse=True)
    steps = (index * stride for index, stride in zip(grid, x.array.strides, strict=False))
    return 2 * (x.offset + np.asarray(sum(steps))), False, cols, (0,)


def through_the_array(listing: Listing, x: View, alone: bool = False) -> View | None:
    """Return the same codes with their last axis consecutive, if the array can do that."""
    buffer, cols = x.buffer, x.array.strides[-1]
    if buffer.origin is not Origin.COMPUTED or not can_transpose(listing.arch, x):
        return None
    is_new = (buffer, cols) not in listing.transposes
    target = listing.transposes.get((buffer, cols)) or Buffer(listing.node.name, buffer.size)
    view = by_columns(x, target)
    if view and is_new:
        listing.transposes[buffer, cols] = target
        _transpose(listing, buffer, cols, target, alone)
    return view


def _transpose(listing: Listing, source: Buffer, cols: int, target: Buffer, alone: bool) -> None:
    """Do it right after the operation that makes the codes, while they are on the chip."""
    rows, side = source.size // cols, identity_side(listing.arch)
    ones = Buffer("identity", side * side, Origin.CONSTANT, listing.constants.identity_matrix)
    operands = (
        View.whole(source, (rows, cols)).matrix(),
        View.whole(ones, (side, side)).matrix(),
    )
    out = View.whole(target, (cols, rows)).matrix().transposed()
    streams = (listing.constants.identity,)
    position = len(listing.operations)
    while listing.operations[position - 1].out.buffer is not source:
        position -= 1
    operation = Operation(TRANSPOSE, listing.node, rows, out, operands, streams, rows, alone=alone)
    listing.operations.insert(position, operation)
