"""The values that pass between steps, which are of three kinds.

| Kind    | Held as                               | What it is                                |
| ------- | ------------------------------------- | ----------------------------------------- |
| Tensor  | `torch.Tensor`                        | An activation, or a large constant        |
| Numbers | An array                              | A small constant                          |
| Sizes   | An array of objects, with `SymInt`s   | A shape with a free size, in a trace only |

The last two are *known*: Python can read them while torch traces, as `Reshape` must read a shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .element_types import Refused, torch_type, type_code

Value: TypeAlias = torch.Tensor | NDArray[Any]

#: A constant of up to this many values is known. No list of axes, sizes or margins is longer.
MOST_KNOWN = 256
#: Most values in one tensor: 1 GiB of float32. A damaged shape can ask for any number.
MOST_VALUES = 1 << 28


def is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def has_free_sizes(value: Any) -> bool:
    return is_known(value) and value.dtype == object


def known(items: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return whole numbers or truth values, some of which may be free sizes, as an array."""
    items = list(items)
    if not any(isinstance(item, torch.SymInt) for item in items):
        return np.array(items, type(items[0]) if items else np.int64).reshape(shape)
    array = np.empty(len(items), object)
    for place, item in enumerate(items):
        array[place] = item
    return array.reshape(shape)


def tensor(value: Value) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if value.dtype == object:
        sizes = [torch.full((), size, dtype=torch.int64) for size in value.flat]
        return torch.stack(sizes).reshape(value.shape)
    return torch.tensor(value, dtype=torch_type(type_code(value)))


def number_or_tensor(value: Value) -> Any:
    """Return a known scalar as Python's own number, which a trace records in place."""
    is_scalar = isinstance(value, np.ndarray) and not value.ndim
    return value.item() if is_scalar else tensor(value)


@contextmanager
def untraced() -> Iterator[None]:
    """Compute with real tensors in the middle of a trace, which records none of it."""
    if not torch.compiler.is_exporting():
        yield
        return
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class Bounded(TorchDispatchMode):
    """While this is active, an operator is refused before it makes too large a tensor."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(size > MOST_VALUES for size in self._sizes(op, args, kwargs)):
            raise Refused(
                f"it makes a tensor of over {MOST_VALUES:,} values, which is the limit; if the "
                "file is sound, calibrate in smaller batches"
            )
        return op(*args, **kwargs)

    def _sizes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[int]:
        """Return the sizes of an operator's results, from a run on tensors that have no data."""
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        if any(argument.name == "device" for argument in op._schema.arguments):
            kwargs = kwargs | {"device": "meta"}
        try:
            results = op(*args, **kwargs)
        except (NotImplementedError, RuntimeError):  # It needs the data, or the real run says why.
            return []
        return [x.numel() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
