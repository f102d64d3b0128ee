"""Finding the inputs of an ONNX file that are states: each takes an output of the call before."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from matloom.data.limits import listing
from matloom.support.errors import MatloomError

from .element_types import torch_type
from .interface import OnnxInput, OnnxState

#: The words by which the two names of one state differ.
_ENDS = {
    *("in", "input", "out", "output", "old", "new", "prev", "previous", "next", "past", "present"),
    *("init", "initial", "final", "last", "updated"),
}
#: Runs the file on zeros of some shapes, by input. Returns the shapes of some outputs.
Trial = Callable[[Mapping[str, tuple[int, ...]], Sequence[str]], Sequence[tuple[int, ...]]]


def paired_by_name(absent: Sequence[OnnxInput], outputs: Sequence[str]) -> dict[str, str]:
    """Return the output of each input that has just one of a like name, as `h0` has in `hn`."""
    pairs = {}
    for x in (x for x in absent if torch_type(x.element_type).is_floating_point):
        stem = _stem(x.name)
        # A first step may be numbered 0, and the last n.
        stems = stem, f"{stem}n", f"{stem.removesuffix('0')}n"
        alike = [name for name in outputs if _stem(name) in stems]
        if len(alike) == 1 and any(map(str.isalpha, stem)):
            pairs[x.name] = alike[0]
    return pairs


def _stem(name: str) -> str:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    return "".join(word for word in map(str.lower, words) if word not in _ENDS)


def stated_pairs(
    stated: Mapping[str, str], inputs: Sequence[OnnxInput], outputs: Sequence[str]
) -> dict[str, str]:
    """Check the user's own pairs, and return them with the file's spelling."""
    floats = [x for x in inputs if torch_type(x.element_type).is_floating_point]
    names = {spelling: x.name for x in floats for spelling in (x.name, x.argument)}
    is_valid = isinstance(stated, Mapping) and all(map(names.__contains__, stated))
    if not is_valid or not all(output in outputs for output in stated.values()):
        raise MatloomError(
            f"state has {stated!r:.200}. It must pair floating-point inputs, among "
            f"{listing([x.name for x in floats], 20)}, with outputs, among "
            f"{listing([*outputs], 20)}."
        )
    return {names[name]: output for name, output in stated.items()}


def with_shapes(
    pairs: Mapping[str, str],
    inputs: Sequence[OnnxInput],
    step: Mapping[str, torch.Tensor],
    trial: Trial,
) -> tuple[OnnxState, ...]:
    """Return the states, at the shapes that the file gives back unchanged for one `step`."""
    declared = [x for x in inputs if x.name in pairs]
    outputs = [pairs[x.name] for x in declared]
    for shapes in _possible_shapes(declared, inputs, step):
        try:
            if list(trial(shapes, outputs)) == list(shapes.values()):
                return tuple(OnnxState(x, pairs[x.name], shapes[x.name]) for x in declared)
        except MatloomError:  # The file does not run at these.
            continue
    raise MatloomError(
        f"The ONNX model does not give {listing(outputs)} in the shape in which it takes "
        f"{listing([x.name for x in declared])}, and only a state of one shape can stay on the "
        "core. Give those inputs in the calibration, and pass them at each call."
    )


def _possible_shapes(
    states: Sequence[OnnxInput], inputs: Sequence[OnnxInput], step: Mapping[str, torch.Tensor]
) -> Iterator[dict[str, tuple[int, ...]]]:
    """A free size is that of an input's axis of the same name, or else the number of streams."""
    given = [x for x in inputs if x.argument in step]
    named = {
        name: size
        for x in given
        for name, size in zip(x.shape or (), step[x.argument].shape, strict=False)
        if isinstance(name, str) and name != "?"
    }
    for streams in dict.fromkeys([*np.shape(step[given[0].argument])[:2], 1]):
        yield {
            x.name: tuple(n if isinstance(n, int) else named.get(n, streams) for n in x.shape or ())
            for x in states
        }
