"""Comparing a net with the PyTorch model that it came from.

Outputs are the target's own. The core keeps no intermediate result, so layers come from the
bundle's graph, evaluated in integers on the host; `Comparison.exact` tells that it ended in the
same bits as the target.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from matloom.reference.padding import Padding
from matloom.spec.model import fixed
from matloom.spec.model.accuracy import TOLERANCE, check_tolerance_value, decibels
from matloom.spec.model.evaluate import apply, evaluate
from matloom.spec.model.expansion import expanded
from matloom.spec.model.faintness import FloatInputs
from matloom.spec.model.graph import Graph, Layer, Node, named_outputs, refs
from matloom.spec.model.nesting import is_array
from matloom.spec.model.outputs import outputs_of
from matloom.spec.model.signature import Arrays, bind
from matloom.spec.model.walk import upstream
from matloom.support.errors import MatloomError

from ..chunks import Chunks, takes_steps
from .verdict import Comparison, Departure, Meter

if TYPE_CHECKING:
    from ..driver import Net
    from .recording import Captured

#: Bits of extra range with which a node is computed again, to see what clipping took from it.
_HEADROOM = 8
#: Saturation is blamed if it comes within this many decibels of explaining a layer's error.
_BLAME_MARGIN = 10.0


def compare(
    model: Any,
    net: "Net",
    inputs: Any,
    *,
    tolerance: float = TOLERANCE,
    progress: Callable[[int, int], object] | None = None,
) -> Comparison:
    """Run `model` and `net` on the same inputs, and measure the error of each output and layer.

    `inputs` is one batch, or a list or `DataLoader` of batches, as for `export_model`. The model
    runs in eval mode and is left as it was. `tolerance` is the lowest acceptable signal-to-error
    ratio in decibels. `progress` is called with a batch's samples done so far, and their total.
    A net that keeps state is reset first, and the batches are then its steps. `model` may be the
    path of an ONNX file, which ONNX Runtime runs. Of a model that ends in a selection, such as a
    top-k, the candidates are compared.
    """
    import torch

    from .recording import reference_to

    if isinstance(model, torch.jit.ScriptModule):
        raise MatloomError("compare cannot look inside TorchScript. Give the nn.Module itself.")
    if isinstance(inputs, torch.utils.data.Dataset):
        raise MatloomError("The inputs are a Dataset. Wrap it in a DataLoader, to make batches.")
    if not hasattr(net, "bundle"):
        raise MatloomError(
            f"compare takes what `device.load(bundle)` returns, not a {type(net).__name__}."
        )
    check_tolerance_value(tolerance)
    graph, selection = net.bundle.graph, net.bundle.selection
    tally = _Tally(graph)
    with reference_to(model, graph, selection.sources if selection else ()) as reference:
        if graph.keeps_state:
            net.reset()
        for args in _steps(_batches(inputs, graph), graph):
            arrays = bind(graph, args, {})
            call = reference.call_like(args, {})
            results = net.unchecked(arrays)
            chunks = Chunks(graph, arrays)
            for start, chunk in chunks:
                if all(array.size for array in chunk.values()):
                    if tally.is_empty and not graph.keeps_state:
                        tally.hidden_state = reference.hidden_state(call, chunk)
                    pairs = zip(results, chunks.output_axes, strict=True)
                    found = [chunks.cut(np.asarray(result), axis, start) for result, axis in pairs]
                    tally.add(chunk, found, chunks.output_axes, *reference(call, chunk))
                if progress:
                    progress(start + chunks.size(start), chunks.samples)
    return tally.comparison(tolerance)


def _batches(inputs: Any, graph: Graph) -> Iterator[tuple[Any, ...]]:
    """Yield the arguments with which the net takes each batch."""
    single = is_array(inputs) or isinstance(inputs, tuple | Mapping)
    names = {spec.name for spec in graph.inputs}
    # The parameters that hold the inputs. Several inputs may be parts of one.
    holders = {name.partition(".")[0] for name in names}
    labelled = not single and not isinstance(inputs, list)
    for batch in [inputs] if single or not isinstance(inputs, Iterable) else inputs:
        if isinstance(batch, Mapping):
            yield ({key: batch[key] for key in batch if key in names | holders or not labelled},)
        elif isinstance(batch, list | tuple):
            yield tuple(batch[: len(holders)] if labelled or isinstance(batch, list) else batch)
        else:
            yield (batch,)


def _steps(batches: Iterator[tuple[Any, ...]], graph: Graph) -> Iterator[tuple[Any, ...]]:
    """Cut the arrays of a file into the steps of a model that takes one sample at a time."""
    for args in batches:
        arrays = args[0] if args and isinstance(args[0], dict) else {}
        if all(isinstance(x, np.ndarray) for x in arrays.values()) and takes_steps(graph, arrays):
            yield from ((step,) for _, step in Chunks(graph, arrays))
        else:
            yield args


class _Tally:
    """What has been measured so far."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph = expanded(graph)
        self._outputs = [Meter(output.name, output=output) for output in outputs_of(graph)]
        self._layers = {layer: Meter(_label(layer), layer.kind) for layer in _distinct(graph)}
        self._peaks = dict.fromkeys(self._layers, 0)
        self._saturations: Counter[str] = Counter()
        #: By node: the energy of its unclipped result, and of the part that clipping removed.
        self._clipping: dict[str, np.ndarray] = {}
        self._inputs = FloatInputs(graph)
        self._exact = True
        self._states: dict[str, fixed.Codes] = {}
        self.hidden_state: str | None = None

    @property
    def is_empty(self) -> bool:
        return not any(meter.values or meter.skipped for meter in self._outputs)

    def add(
        self,
        arrays: Arrays,
        found: list[Any],
        batch_axes: Sequence[int | None],
        expected: list[Any],
        captured: "Captured",
    ) -> None:
        values = dict(arrays)
        padding = Padding(self._graph, arrays)

        def observe(node: Node, value: Any, clipped: int) -> None:
            values[node.name] = value
            padding.observe(node, value)
            if clipped:
                self._saturations[node.name] += clipped
                before = self._clipping.get(node.name, 0)
                self._clipping[node.name] = before + _clipped_energy(node, values)

        defined, _ = evaluate(self._graph, arrays, observe, self._states)
        sides = zip(expected, named_outputs(defined), found, batch_axes, strict=True)
        for meter, (theirs, (name, exact), ours, axis) in zip(self._outputs, sides, strict=True):
            if theirs.shape != ours.shape:
                raise MatloomError(
                    f"The model's {name} has shape {theirs.shape} and the bundle's {ours.shape}. "
                    "Pass the model that the bundle was exported from."
                )
            is_faint = self._inputs.faint_samples(arrays, 1 if axis is None else ours.shape[axis])
            meter.add(theirs, ours, axis, padding.real(ours.shape, axis), is_faint)
            self._exact &= np.array_equal(exact, ours)
        for layer, meter in self._layers.items():
            codes = values[layer.value.name]
            if alike := [tensor for tensor in captured[layer] if tensor.shape == codes.shape]:
                offset = 0 if layer.offset is None else layer.offset
                ours = (codes * layer.scale + offset).reshape(codes.shape)
                meter.add(_closest(alike, ours), ours, real=padding.real(ours.shape))
                peak = np.abs(codes, dtype=np.int32).max(initial=self._peaks[layer])
                self._peaks[layer] = min(int(peak), fixed.CODE_MAX)

    def comparison(self, tolerance: float) -> Comparison:
        if self.is_empty:
            raise MatloomError("There is nothing to compare: the input is empty.")
        outputs = [
            meter.result(self._count(upstream(self._graph.nodes, [ref.name])))
            for meter, ref in zip(self._outputs, refs(self._graph.outputs), strict=True)
        ]
        layers, departure = [], None
        unclaimed = dict.fromkeys(self._graph.nodes)
        for layer, meter in self._layers.items():
            if not meter.values:
                continue
            own = upstream(list(unclaimed), [layer.value.name])
            for node in own:
                del unclaimed[node]
            saturations = self._count(own)
            layers.append(meter.result(saturations, self._peaks[layer] / fixed.CODE_MAX))
            if departure is None and layers[-1].ser < tolerance:
                departure = self._departure(layer, layers[-1].ser)
        inputs = self._count([node for node in self._graph.nodes if node.op == "quantize"])
        return Comparison(
            outputs=tuple(outputs),
            layers=tuple(layers),
            departure=departure,
            tolerance=tolerance,
            clipped_inputs=inputs,
            exact=self._exact,
            padding=sum(meter.padding for meter in self._outputs),
            hidden_state=self.hidden_state,
        )

    def _departure(self, layer: Layer, ser: float) -> Departure:
        """Blame saturation only if it removed enough: a few clipped codes often do no harm."""
        before = upstream(self._graph.nodes, [layer.value.name])
        clipped = self._clipping.keys() & {node.name for node in before}
        blamed = any(decibels(*self._clipping[name]) < ser + _BLAME_MARGIN for name in clipped)
        return Departure(_label(layer), ser, "saturation" if blamed else "rounding")

    def _count(self, nodes: list[Node]) -> int:
        return sum(self._saturations[node.name] for node in nodes)


def _distinct(graph: Graph) -> list[Layer]:
    """Return the layers in order. Of those that share a value, keep the one that computes it."""
    places = {node.name: (index, node.module) for index, node in enumerate(graph.nodes)}

    def rank(layer: Layer) -> tuple[int, bool]:
        index, maker = places.get(layer.value.name, (-1, ""))
        return index, layer.module != maker

    first: dict[tuple[str, bytes], Layer] = {}
    for layer in sorted(graph.layers, key=rank):
        first.setdefault((layer.value.name, layer.scale.tobytes()), layer)
    return list(first.values())


def _closest(candidates: list[Any], ours: Any) -> Any:
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda theirs: np.nan_to_num(np.abs(theirs - ours)).max(initial=0))


def _label(layer: Layer) -> str:
    return (layer.module or "(model)") + (f" (call {layer.call + 1})" if layer.call else "")


def _clipped_energy(node: Node, values: Mapping[str, Any]) -> np.ndarray:
    """Return the energy that a node's result would have unclipped, and the part past the range."""
    if node.op == "quantize":
        coarser = {"scale": node.args["scale"] * 2.0**_HEADROOM}
    else:
        coarser = {"shift": np.asarray(node.args["shift"], np.int64) + _HEADROOM}
    codes, _ = apply(replace(node, args={**node.args, **coarser}), values)
    wide = np.abs(codes.astype(np.float64)).ravel() * 2.0**_HEADROOM
    beyond = np.maximum(wide + fixed.CODE_MIN, 0)
    return np.array([wide @ wide, beyond @ beyond])
