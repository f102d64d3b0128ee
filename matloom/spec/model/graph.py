"""The fixed-point graph: what a bundle stores, free of any core and of any input size.

A node computes one value, of one of two kinds:

* *Codes* are int16 arrays that live on the core. `operators` defines the nodes that make them.
* *Host values* are NumPy arrays and numbers: the inputs, whatever is prepared from ids, masks and
  shapes (the "host.*" nodes of `prepare`), and the outputs.

`quantize` takes a host value to codes and `dequantize` takes codes back.

A `state` node holds codes that last from one run to the next, and a `put` node changes them. Graphs
share a state by giving it the same name. `evaluate` defines what both mean.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .accuracy import TOLERANCE

#: The node that runs an operator on the host, in floating point, when the user allowed it.
#: Its argument `operator` is the name that `stats.host_ops` lists.
FALLBACK = "host.fallback"


@dataclass(frozen=True)
class Ref:
    """The value of an input, or of an earlier node."""

    name: str


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    #: The operator's keyword arguments: None, bools, numbers, strings, arrays and `Ref`s, and
    #: lists, tuples and string-keyed dicts of them. Any integer may be a `Ref` to a host value.
    args: Mapping[str, Any]
    #: Path of the module that it came from, for messages and reports.
    module: str = ""
    #: False for a node that stands in for something else: a product that is a mean, which `macs`
    #: omits, or an addition that joins the tables of one function.
    counted: bool = True


@dataclass(frozen=True)
class Input:
    """One tensor that the model's `forward` takes. `nesting` names those in a tuple or dict."""

    name: str
    #: "float", "int" or "bool".
    kind: str
    #: A size, or the name of a free dimension. Dimensions that share a name are equal.
    shape: tuple[int | str, ...]
    #: The axis that holds independent samples, or None if every sample shares this input.
    batch_axis: int | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    """Where the output of one call of a module is, for comparison with PyTorch."""

    module: str
    #: The module's class name.
    kind: str
    #: Which call of that module in a forward pass, from 0.
    call: int
    value: Ref
    #: The real value of one code. Like the offset, it broadcasts against the codes from the right.
    scale: NDArray[np.float64]
    #: What the module's output has besides: its mean, or a bias that the graph adds elsewhere.
    offset: NDArray[np.float64] | None = None


@dataclass(frozen=True, eq=False)
class Curve:
    """The function that a table stands for, from codes to codes, past both their ranges too."""

    #: The curve is straight between its knots, which rise. A value is NaN where it is undefined.
    knots: NDArray[np.float32]
    values: NDArray[np.float32]
    #: For each run of 2**FRACTION_BITS results: whether the table can be far from the curve there,
    #: as at a pole. The host reads such a table's results back. None if it is close everywhere.
    suspect: NDArray[np.bool_] | None = None


@dataclass(frozen=True, eq=False)
class Remainder:
    """What rounding took from a layer's weights and from its bias, in the units of those."""

    weight: NDArray[np.float16]
    bias: NDArray[np.float32]


@dataclass(frozen=True)
class Masking:
    """Says that no result depends on how much padding follows a text, nor on what it holds."""

    #: The input, of a row for each sample, that marks the padding; and its value there, 0 or 1.
    mask: str
    hidden: int
    #: The free dimension that is the texts' length, and the largest size for which this holds.
    dimension: str
    longest: int
    #: For each output in `refs(outputs)`: its axis along that dimension, if it has one.
    output_axes: tuple[int | None, ...]

    @property
    def is_pooled(self) -> bool:
        """Whether no output has values for single positions, so that padding can be cut off."""
        return all(axis is None for axis in self.output_axes)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Input, ...]
    #: In an order in which they can be computed.
    nodes: tuple[Node, ...]
    #: The model's result: a `Ref` to a host value, or tuples, lists and dicts of them and None.
    outputs: Any
    #: The names of `forward`'s positional parameters, in order, whether or not they are inputs.
    parameters: tuple[str, ...] = ()
    #: Parameters that were not tensors at export, with the values that they are fixed to.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: The smallest and largest size of a free dimension, where the model limits it.
    limits: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    #: The batch axis of each output in `refs(outputs)`. None if samples are not independent,
    #: and so cannot be run in separate batches.
    output_batch_axes: tuple[int, ...] | None = None
    #: Whether every node works along the last axis alone, so that any leading axes will do.
    rowwise: bool = False
    layers: tuple[Layer, ...] = ()
    #: By the name of each `table` node. They change no result: `real.evaluate` reads them.
    curves: Mapping[str, Curve] = field(default_factory=dict)
    #: By the name of a `linear` node, in a small model. They too are only for measuring calls.
    remainders: Mapping[str, Remainder] = field(default_factory=dict)
    #: By the name of an `add` in which one operand is worth so little that its gain is a few units,
    #: or none: a row for each gain, unrounded. The core loses under a code by that, but a root or a
    #: norm can make much of it, so `real.evaluate` must not lose it too.
    exact_gains: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    #: The accuracy, in decibels, below which the driver takes a call's answer to be wrong.
    tolerance: float = TOLERANCE
    #: Whether the calibration came so near that, in a small model, that every call is measured.
    marginal: bool = False
    #: How many arguments a call passes by position, if that changes the model's answer. It does
    #: where a hook on the model sees only those.
    by_position: int | None = None
    #: Pairs of inputs for which the model answers differently if they are one and the same tensor.
    separate: tuple[tuple[str, str], ...] = ()
    masking: Masking | None = None
    #: The bits within which export kept every layer's sums. Earlier formats did not record it.
    sum_bits: int | None = None

    @property
    def keeps_state(self) -> bool:
        """Whether a call's result depends on the calls before it."""
        return any(node.op == "state" for node in self.nodes)


#: What most arguments are. To tell that is much quicker than to tell that they are no `Mapping`.
_PLAIN = int, float, str, np.ndarray, type(None)


def refs(value: Any) -> Iterator[Ref]:
    """Yield every `Ref` in a nested argument, in order."""
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, _PLAIN):
                yield from refs(item)
    elif isinstance(value, Mapping):
        yield from refs(list(value.values()))


def substitute(value: Any, replace: Callable[[Ref], Any]) -> Any:
    """Copy a nested argument with each `Ref` replaced."""
    if isinstance(value, Ref):
        return replace(value)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        return {key: substitute(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(substitute(item, replace) for item in value)
    return value


def named_outputs(outputs: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each tensor of a result with its name: "output", "logits", "0", "hidden.1"."""
    if isinstance(outputs, Mapping | list | tuple):
        for key, item in outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs):
            yield from named_outputs(item, f"{name}.{key}" if name else str(key))
    elif outputs is not None:
        yield name or "output", outputs
