"""Checking a call's arguments against what the graph was exported for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matloom.support.errors import MatloomError

from .graph import Graph, Input
from .nesting import flatten, is_array, is_tensor

Arrays = dict[str, NDArray[Any]]


def parameter_names(graph: Graph) -> tuple[str, ...]:
    """Return the names that positional arguments take."""
    return graph.parameters or tuple(spec.name for spec in graph.inputs)


def is_by_name(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Tell `net(mapping)`, where the mapping holds the arguments and is not itself the first."""
    if len(args) != 1 or kwargs or not isinstance(args[0], Mapping):
        return False
    as_first = flatten(args[0], prefix=f"{parameter_names(graph)[0]}.")
    return not any(spec.name in as_first for spec in graph.inputs)


def by_name(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by the names of their parameters."""
    if is_by_name(graph, args, kwargs):
        return dict(args[0])
    names = parameter_names(graph)
    if len(args) > len(names):
        raise MatloomError(f"The model takes ({', '.join(names)}), but got {len(args)} arguments.")
    if graph.by_position not in (None, len(args)):
        leading = ", ".join(names[: graph.by_position]) or "nothing"
        raise MatloomError(
            "The model's answer depends on which arguments it gets by position, as it does when a "
            f"hook changes them. Pass {leading} by position, as at export, and the rest by name."
        )
    given = dict(zip(names, args, strict=False))
    for name in given.keys() & kwargs.keys():
        raise MatloomError(f"The argument {name} is given twice. Give it once.")
    return given | dict(kwargs)


def bind(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arrays:
    """Return the graph's inputs, by name, from arguments as the model's `forward` takes them."""
    named = by_name(graph, args, kwargs)
    # An input may also be a list of rows, which is one array and not a nest of them.
    whole = {spec.name: named.pop(spec.name) for spec in graph.inputs if spec.name in named}
    given = whole | flatten(named)
    for first, second in graph.separate:
        if is_array(given.get(first)) and given[first] is given.get(second):
            raise MatloomError(
                f"The model answers differently when {first} and {second} are the same tensor, "
                "and the bundle holds its answer for two. Pass a copy as one of them."
            )
    wanted = ", ".join(spec.name for spec in graph.inputs)
    arrays: Arrays = {}
    sizes: dict[str, tuple[int, str]] = {}
    for spec in graph.inputs:
        if (value := given.pop(spec.name, None)) is None:
            raise MatloomError(
                f"The input {spec.name} is missing: the model was exported with ({wanted}). "
                "Pass it, or export again without it."
            )
        arrays[spec.name] = _as_array(spec, value)
        _check_shape(graph, spec, arrays[spec.name].shape, sizes)
    for name, value in given.items():
        baked = graph.fixed.get(name)
        if not is_same_setting(value, baked):
            was = f"{name}={baked!r}" if name in graph.fixed else f"({wanted}) and no {name}"
            raise MatloomError(
                f"The model was exported with {was}. Call it that way, or export it again with "
                f"this {name} in the calibration batches."
            )
    return arrays


def is_same_setting(value: Any, fixed: Any) -> bool:
    """A number may come as an array of one, and in float32, as an ONNX file takes its settings."""
    if is_array(value):
        if np.prod(value.shape) != 1:
            return False
        value = value.item()
    if isinstance(value, float | np.floating) and isinstance(fixed, float):
        with np.errstate(over="ignore"):
            rounded = np.array([value, fixed], np.float32).tolist()
        return fixed in (float(value), rounded[0]) or float(value) == rounded[1]
    return bool(value == fixed)


def _as_array(spec: Input, value: Any) -> NDArray[Any]:
    try:
        if is_tensor(value):
            # NumPy has no bfloat16.
            narrow = value.is_floating_point() and value.itemsize < 4
            value = (value.float() if narrow else value).numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MatloomError(f"The input {spec.name} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise MatloomError(
            f"The input {spec.name} holds {array.dtype}. Give a tensor or array of real numbers."
        )
    if spec.kind == "float":
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(np.int64 if spec.kind == "int" else np.bool_, copy=False)
    if converted is not array and not np.array_equal(converted, array):
        wanted = "integers" if spec.kind == "int" else "booleans"
        raise MatloomError(f"The input {spec.name} must hold {wanted}, as it did at export.")
    return converted


def _check_shape(
    graph: Graph, spec: Input, shape: tuple[int, ...], sizes: dict[str, tuple[int, str]]
) -> None:
    wanted, found = (spec.shape[-1:], shape[-1:]) if graph.rowwise else (spec.shape, shape)
    pairs = list(zip(wanted, found, strict=False))
    if len(wanted) != len(found) or any(isinstance(w, int) and w != n for w, n in pairs):
        text = ", ".join(["..."] * graph.rowwise + [str(size) for size in wanted])
        raise MatloomError(
            f"The input {spec.name} has shape {shape}, but the model takes ({text}). "
            "Reshape it, or export with calibration data of this shape."
        )
    for name, size in pairs:
        if isinstance(name, int):
            continue
        earlier, where = sizes.setdefault(name, (size, spec.name))
        if size != earlier:
            raise MatloomError(
                f"The input {spec.name} has shape {shape}: its dimension {name} is {size}, but "
                f"is {earlier} in {where}. Make them equal."
            )
        low, high = graph.limits.get(name, (0, None))
        empty_batch = size == 0 and spec.batch_axis is not None and wanted[spec.batch_axis] == name
        if (size < low and not empty_batch) or (high is not None and size > high):
            bound = f"at least {low}" if size < low else f"at most {high}"
            raise MatloomError(
                f"The input {spec.name} has shape {shape}, but the model needs dimension {name} "
                f"to be {bound}. Pad or shorten the input."
            )


def example_shapes(graph: Graph, batch: int, length: int) -> dict[str, list[int]]:
    """Return a valid shape for each input. `length` sizes all other free dimensions."""
    batch_names = {s.shape[s.batch_axis] for s in graph.inputs if s.batch_axis is not None}

    def size(dimension: int | str) -> int:
        if isinstance(dimension, int):
            return dimension
        low, high = graph.limits.get(dimension, (0, None))
        wanted = max(low, batch if dimension in batch_names else length)
        return wanted if high is None else min(wanted, high)

    return {s.name: [size(d) for d in s.shape] for s in graph.inputs}


def free_sizes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Return the size of each free dimension, given the shapes of the inputs."""
    return {
        name: size
        for spec in graph.inputs
        for name, size in zip(spec.shape, shapes[spec.name], strict=False)
        if isinstance(name, str)
    }


def example_inputs(graph: Graph, batch: int = 1, length: int = 128) -> Arrays:
    """Return zeros of `example_shapes`, for planning."""
    shapes = example_shapes(graph, batch, length)
    kinds = {"float": np.float32, "int": np.int64, "bool": np.bool_}
    return {s.name: np.zeros(shapes[s.name], kinds[s.kind]) for s in graph.inputs}
