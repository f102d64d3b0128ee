"""Laying out the operands of a product of two activations, as the array reads them fastest."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matloom.spec.core.arch import describe
from matloom.spec.model import fixed
from matloom.support.errors import CapacityError

from .listing import Listing, Upload, Values
from .moves import through_the_array
from .queries import by_head
from .recipes import AVERAGE, RECIPES, recipe_of
from .transposing import stays_for_a_mean, transposes_on_the_array
from .views import View

#: A copy of a stationary operand costs about as much as this many blocks gain from it.
_MANY_BLOCKS = 4


def product_operands(listing: Listing, args: Values) -> tuple[View, View]:
    """Return both matrices with the same batch axes, and each with the terms along its rows."""
    a, b = listing.view(args["a"]), listing.view(args["b"])
    (rows, depth), cols = a.shape[-2:], b.shape[-1]
    if b.shape[-2] != depth or not depth:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    _check_sums(listing, a, depth)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left = a.through(np.broadcast_to, (*batch, rows, depth))
    if recipe_of(listing.node) is AVERAGE and left.matrix().row_stride == 0 and rows > 1:
        # Adding up a row again writes it back, so each needs a place of its own.
        left = listing.dense(left)
    right = b.through(np.swapaxes, -1, -2)
    if right.matrix().col_stride != 1:
        right = _transposed(listing, right, rows) or right
    if right.matrix().col_stride != 1 and _is_loaded_again(listing, rows, depth, cols):
        # A load that transposes is slow, so do that only once.
        right = listing.dense_before(right, math.prod(batch) * rows)
    right = right.through(np.broadcast_to, (*batch, cols, depth))
    left = _projected_by_head(listing, args["a"].name, left, cols) or left
    return left, right


def _check_sums(listing: Listing, a: View, depth: int) -> None:
    """Refuse a product whose sums could overflow.

    If the first operand is the weights of a sum, their values decide at each call. Those of a
    mean add up to the same at any length, so no length is too long for them.
    """
    (bits,) = RECIPES[listing.node.op].stationary_bits
    refusal = (
        f"A product of two activations over {depth} terms, in "
        f"{listing.node.module or 'the model'}, is too wide for {describe(listing.arch)}. "
        "Choose a core with weight_bits=16 and more accumulator_bits."
    )
    room, name = listing.arch.accumulator_bits, listing.node.args["a"].name
    # A product of a code and a weight, both signed, takes 15 bits more than the weight.
    always_fits = 15 + bits + depth.bit_length() <= room
    if bits > listing.arch.weight_bits or not (always_fits or name in listing.sum_weights):
        raise CapacityError(refusal)
    if always_fits:
        return
    place = [upload.buffer for upload in listing.uploads].index(a.buffer)
    content = listing.uploads[place].content

    def checked(values: Values) -> NDArray[Any]:
        if fixed.worst_sum(values[name], 0).bit_length() >= room:
            raise CapacityError(refusal)
        return content(values)

    listing.uploads[place] = Upload(a.buffer, checked)


def _projected_by_head(listing: Listing, name: str, queries: View, keys: int) -> View | None:
    """Move the layer that makes some queries here, cut into heads, if that is faster."""
    if len(listing.fusible.get(name, ())) != 1 or not listing.is_read_once(name):
        return None
    (layer,) = listing.fusible[name]
    found = by_head(listing.arch, layer, queries, keys)
    if found is None:
        return None
    listing.operations.remove(layer)
    listing.operations.append(found[0])
    return found[1]


def _transposed(listing: Listing, x: View, rows: int) -> View | None:
    """Return the same codes with their last axis consecutive, if the array should do that."""
    if not transposes_on_the_array(listing.arch, x, rows, _projecting_cycles(listing)):
        return None
    return through_the_array(listing, x, alone=stays_for_a_mean(listing.arch, x, rows))


def _projecting_cycles(listing: Listing) -> float:
    """Return the array's time for one head's queries, if the latest attention projects them."""
    for operation in reversed(listing.operations):
        if operation.by_head:
            return operation.period * operation.out.cols * operation.depth / listing.arch.cells
        if operation.recipe.weights:
            break
    return 0


def _is_loaded_again(listing: Listing, rows: int, depth: int, cols: int) -> bool:
    """Tell whether a product has many blocks, and no room to keep its stationary operand."""
    room = listing.arch.scratchpad_codes
    return depth * cols > room // 2 and rows * depth > _MANY_BLOCKS * room
