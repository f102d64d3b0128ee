"""The graph's operators on codes, each defined by the integers that it returns.

A *channel parameter* (`multiplier`, `shift`, `bias`, `gain_a`, `gain_b`, `weights`) is an integer
array with either one element or one for each channel of the result's last axis. Multipliers, gains
and weights fit int16, a shift is 0 to 63, and a bias fits `fixed.BIAS_BITS`. Operands broadcast
as in NumPy. An arithmetic operator returns its codes and the number of them that saturated.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from matloom.support.errors import MatloomError

from . import fixed
from .fixed import Codes
from .packed import Weights

Result = tuple[Codes, int]
Integers = NDArray[np.integer]
Floats = NDArray[np.float64]

#: Most weights that `linear` converts to floating point at once.
_SLAB = 1 << 22


def linear(
    x: Codes,
    weight: Weights,
    bias: Integers,
    multiplier: Integers,
    shift: Integers,
    groups: int = 1,
) -> Result:
    """x @ weight.T + bias, for an int8, int16 or packed `weight` of shape [out, in].

    With `groups`, a row of x has that many parts of `in` terms, each for its share of the outputs.
    """
    if groups > 1:
        parts = x.reshape(-1, groups, weight.shape[1]).swapaxes(0, 1)
        blocks = np.asarray(weight).reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
        total = fixed.product(parts, blocks).swapaxes(0, 1).reshape(*x.shape[:-1], len(weight))
        return fixed.rescale(total + bias, multiplier, shift)
    rows = x.reshape(-1, x.shape[-1])
    step = max(1, _SLAB // weight.shape[1])
    slabs = [fixed.product(rows, weight[n : n + step].T) for n in range(0, len(weight), step)]
    total = np.concatenate(slabs, axis=-1).reshape(*x.shape[:-1], len(weight))
    return fixed.rescale(total + bias, multiplier, shift)


def matmul(
    a: Codes, b: Codes, multiplier: Integers, shift: Integers, averages: bool = False
) -> Result:
    """a @ b, for activations of shapes [..., M, K] and [..., K, N].

    With `averages`, a holds a softmax's exponentials, and each row of the result is also divided by
    twice the total of its row of a. A total of zero gives zeros.
    """
    total = fixed.product(a, b)
    if not averages:
        return fixed.rescale(total, multiplier, shift)
    mantissa, exponent = fixed.invert_rows(a.sum(-1, np.int64, keepdims=True), root=False)
    return fixed.rescale(total, fixed.row_multiplier(mantissa, multiplier), shift + exponent)


def add(
    a: Codes, b: Codes, gain_a: Integers, gain_b: Integers, multiplier: Integers, shift: Integers
) -> Result:
    """a * gain_a + b * gain_b: the gains bring both to one scale."""
    total = a.astype(np.int64) * gain_a + b.astype(np.int64) * gain_b
    return fixed.rescale(total, multiplier, shift)


def mul(a: Codes, b: Codes, multiplier: Integers, shift: Integers) -> Result:
    return fixed.rescale(a.astype(np.int64) * b, multiplier, shift)


def maximum(a: Codes, b: Codes) -> Result:
    """The larger of two codes of the same scale."""
    return np.maximum(a, b), 0


def affine(x: Codes, bias: Integers, multiplier: Integers, shift: Integers) -> Result:
    """x * 2**AFFINE_POINT + bias: the bias has that many bits below the last place of x."""
    return fixed.rescale((x.astype(np.int64) << fixed.AFFINE_POINT) + bias, multiplier, shift)


def table(x: Codes, table: Codes) -> Result:
    """Any function of one code; see `fixed.lookup`."""
    return fixed.lookup(x, table), 0


def softmax(
    x: Codes,
    keep: Codes | None,
    table: Codes,
    exp_multiplier: Integers,
    exp_shift: Integers,
    multiplier: Integers | None = None,
    shift: Integers | None = None,
) -> Result:
    """Softmax along the last axis, over the places where `keep` is not zero.

    Each code's distance below its row's peak is rescaled by the `exp_` parameters, and `table`,
    which is never negative, gives its exponential. The result is exponential / total *
    2**MANTISSA_POINT * multiplier / 2**shift. It is exactly zero where `keep` is zero.

    Without `multiplier` and `shift` the result is the exponentials, for a `matmul` that `averages`.
    """
    kept = np.broadcast_to(True if keep is None else keep != 0, x.shape)
    peak = np.max(x, axis=-1, keepdims=True, where=kept, initial=fixed.CODE_MIN)
    distance, _ = fixed.rescale(x.astype(np.int64) - peak, exp_multiplier, exp_shift)
    powers = np.where(kept, fixed.lookup(distance, table), 0).astype(np.int64)
    if multiplier is None or shift is None:
        return powers.astype(np.int16), 0
    mantissa, exponent = fixed.invert_rows(powers.sum(axis=-1, keepdims=True), root=False)
    return fixed.rescale(powers * mantissa, multiplier, shift + exponent)


def normalize(
    x: Codes, weights: Integers, epsilon: int, multiplier: Integers, shift: Integers
) -> Result:
    """x / sqrt(sum(weights * x**2) + epsilon) * 2**MANTISSA_POINT * multiplier / 2**shift.

    The sum runs along the last axis. The weights, which are not negative, undo per-channel scales.
    """
    wide = x.astype(np.int64)
    totals = (wide * wide * weights).sum(axis=-1, keepdims=True) + epsilon
    mantissa, exponent = fixed.invert_rows(totals, root=True)
    return fixed.rescale(wide * mantissa, multiplier, shift + exponent)


def quantize(
    x: ArrayLike, scale: Floats, diffuse: bool = False, offset: Floats | None = None
) -> Result:
    """Send a host value to the core, as the codes nearest to (x - offset) / scale.

    `scale` and `offset` broadcast against x from the right. So a row gives each place of the last
    axis its own, and the shape [C, 1, 1] each channel of a picture.
    """
    if not np.isfinite(x).all():
        raise MatloomError(
            "The input holds NaN or infinity, which fixed point cannot represent. "
            "Replace those values, with `numpy.nan_to_num` for example."
        )
    if offset is not None:
        x = np.asarray(x, np.float64) - fitted(offset, np.shape(x))
    return fixed.quantize(x, fitted(scale, np.shape(x)), diffuse)


def dequantize(x: Codes, scale: Floats, offset: Floats | None = None) -> NDArray[np.floating]:
    """Bring codes back to the host, as x * scale + offset. Both broadcast as in `quantize`.

    The result is float32, or float64 if the offset is.
    """
    values = x * fitted(scale, x.shape)
    if offset is None:
        return np.asarray(values, np.float32)
    return np.asarray(values + fitted(offset, x.shape), np.promote_types(offset.dtype, np.float32))


def fitted(parameter: Floats, shape: Sequence[int]) -> Floats:
    """Return a scale or an offset in a form that adds no axis to a tensor of this shape."""
    if parameter.size == 1:
        return parameter.reshape(())
    return np.broadcast_to(parameter, shape)


def constant(codes: Integers) -> Integers:
    """Stored int16 codes; or int8 codes of shape [rows, width] that only `take` on axis 0 reads."""
    return codes


def reshape(x: Codes, shape: Sequence[int]) -> Codes:
    """One size may be -1."""
    return x.reshape(shape)


def permute(x: Codes, axes: Sequence[int]) -> Codes:
    return x.transpose(axes)


def slice_(x: Codes, axis: int, start: int | None, stop: int | None, step: int = 1) -> Codes:
    """A Python slice of one axis, with a positive step."""
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)]


def expand(x: Codes, shape: Sequence[int]) -> Codes:
    """Broadcast to `shape`, in which -1 keeps a size."""
    old = (1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(x, [o if n == -1 else n for o, n in zip(old, shape, strict=True)])


def windows(x: Codes, axis: int, size: int, step: int, dilation: int = 1) -> Codes:
    """Sliding windows, as in `Tensor.unfold`: `axis` counts them; a new last axis spans one."""
    axis %= x.ndim
    every = sliding_window_view(x, (size - 1) * dilation + 1, axis=axis)
    return slice_(every[..., ::dilation], axis, None, None, step)


def concat(parts: Sequence[Codes], axis: int) -> Codes:
    return np.concatenate(parts, axis=axis)


def take(x: Integers, indices: Integers, axis: int) -> Codes:
    """`numpy.take`, with indices that are a host value or an array, and are not negative."""
    check_indices(indices, x.shape[axis])
    return np.asarray(np.take(x, indices, axis=axis), np.int16)


def state(shape: Sequence[int], initial: int | Codes) -> Codes:
    """Codes that outlast a run. Until the first `put` they are `initial`: one code, or them all."""
    return np.full(shape, initial, np.int16)


def previous(initial: Codes, steps: Codes) -> Codes:
    """A loop's state before each of some steps, as far as it is known without the loop: `initial`.

    That is right for the first step. `loops` says what the later ones hold.
    """
    return np.broadcast_to(initial, (len(steps), *initial.shape))


def carry(x: Codes, previous: Codes) -> Codes:
    """A loop's state after each step, which its `previous` holds at the next."""
    return x


def put(state: Codes, x: Codes, rows: int | Integers) -> Codes:
    """A state with `x` in some of its rows. This is also what the state holds in the next run.

    `rows` is a count of the first rows, to which `x` is broadcast. Or it is a host value that lists
    different rows of a matrix, one for each row of `x`. In a stack of matrices, it lists the same
    rows of each, and `x` has the shape (listed rows, matrices, columns).
    """
    changed = state.copy()
    if isinstance(rows, int):
        changed[:rows] = x
    else:
        check_indices(rows, state.shape[-2])
        np.moveaxis(changed, -2, 0)[rows] = x
    return changed


def check_indices(indices: ArrayLike, size: int) -> None:
    indices = np.asarray(indices)
    outside = indices[(indices < 0) | (indices >= size)]
    if outside.size:
        raise MatloomError(
            f"Index {outside[0]} is outside a table of {size} rows. Check that the ids come from "
            "this model's tokenizer, and that the input is no longer than the model allows."
        )
