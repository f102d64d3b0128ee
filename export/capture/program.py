"""Running torch.export, with as many dimensions free as the model allows."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.nn.utils import rnn

from matloom.support.errors import MatloomError

from .batches import PACKED_SEQUENCES, Batch, Calibration, read_calibration
from .outputs import unwanted
from .precision import needs_float64
from .questions import Questions, listening
from .standin import Flat, private_copy, signature_of
from .substitutes import free_lengths, lengths_taken, traceable_torch

Axes = set[tuple[str, int]]


#: A model is traced at most this often to find all the modules that call `len` on a tensor.
_LENGTH_ROUNDS = 4


@dataclass
class Capture:
    """One trace of the model's private copy."""

    model: Flat
    calibration: Calibration
    #: The batch that was traced, and the axes that were left free in it.
    example: Batch
    free: Axes
    program: ExportedProgram
    questions: Questions
    #: The model's result for that batch, in its structure.
    result: Any
    #: Whether the copy rounds its own activations, to half precision or to 8 bits.
    coarse: bool


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the pages that torch prints about a trace that fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def capture(model: Any, flat: Flat, calibration: Calibration, first: Batch) -> Capture:
    """Trace the model on one of its calibration batches."""
    batches = calibration.batches
    varying = {
        (name, axis)
        for name, x in first.items()
        for axis in range(x.dim())
        if any(batch[name].shape[axis] != x.shape[axis] for batch in batches)
    }
    failure: Exception | None = None
    for example, free in _attempts(model, flat, first, varying):
        try:
            program, questions = trace(flat, example, free)
        except Exception as error:  # the model's own code runs here, and may raise anything
            failure = error
            continue
        if misfit := _misfit(program, batches):
            failure = ValueError(misfit)
            continue
        with flat.one_call():
            result = flat.structured(*(x.clone() for x in example.values()))
        coarse = _is_coarse(program)
        return Capture(flat, calibration, example, free, program, questions, result, coarse)
    if _is_about_packing(failure):
        raise MatloomError(f"The model packs a sequence.\n{_place(failure)}{PACKED_SEQUENCES}")
    raise MatloomError(
        f"torch.export cannot capture the model: {first_line(failure)}\n{_place(failure)}"
        "Its forward must not branch on the values of tensors, and must take every calibration "
        "batch down the same path. A setting that is a Python number is fixed at export."
    ) from failure


def trace(flat: Flat, example: Batch, free: Axes) -> tuple[ExportedProgram, Questions]:
    """Return a program, with `len` of a tensor left free if the model can do without an int."""
    namespaces: list[dict[str, Any]] = []
    with lengths_taken() as found:
        traced = _export(flat, example, free)
        with contextlib.suppress(Exception):  # the model may need a real int
            for _ in range(_LENGTH_ROUNDS):
                if len(found) > len(namespaces):
                    namespaces = list(found)
                    with free_lengths(namespaces):
                        traced = _export(flat, example, free)
    return traced


def _export(flat: Flat, example: Batch, free: Axes) -> tuple[ExportedProgram, Questions]:
    shapes = tuple(
        {axis: Dim.AUTO for axis in range(x.dim()) if (name, axis) in free}
        for name, x in example.items()
    )
    tensors = tuple(x.clone() for x in example.values())
    with traceable_torch(), listening() as questions:
        with flat.register_forward_pre_hook(
            lambda _, fakes: questions.note_inputs(flat.names, fakes)
        ):
            program = torch.export.export(flat, tensors, dynamic_shapes=(shapes,))
    return program, questions


def _is_about_packing(error: Exception | None) -> bool:
    """Tell a failure that came from packing a sequence, or from code that held a packed one."""
    for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None)):
        holds_one = any(isinstance(x, rnn.PackedSequence) for x in frame.f_locals.values())
        if holds_one or frame.f_code.co_filename == rnn.__file__:
            return True
    return False


def _place(error: Exception | None) -> str:
    """Name the last line of the model's own code that a failure came through."""
    libraries = Path(torch.__file__).parent, Path(__file__).parent
    for frame in reversed(traceback.extract_tb(getattr(error, "__traceback__", None))):
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries)):
            if Path(frame.filename).parent != Path(contextlib.__file__).parent:
                return f"  {frame.filename}:{frame.lineno}: {frame.line[:200]}\n"
    return ""


def first_line(error: Exception | None) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]


def runnable(model: Any, data: Any, outputs: Any) -> tuple[Flat, Calibration]:
    """Return a copy that runs on the calibration: in float32 if that will do, else as it is."""
    module = private_copy(model)
    signature = signature_of(module)
    calibration = read_calibration(data, signature)
    if "use_cache" in signature.parameters and hasattr(module, "config"):
        calibration.fix("use_cache", False)
    given, failure = calibration.batches, None
    own = {x.dtype for x in module.parameters() if x.is_floating_point()} - {torch.float32}
    for dtype, integers in [
        *([(torch.float64, False)] if needs_float64(model, calibration) else []),
        (torch.float32, False),
        (torch.float32, True),
        *((d, False) for d in own),
    ]:
        calibration.batches = list(_all_converted(given, dtype, integers))
        flat = Flat(module.float() if dtype == torch.float32 else private_copy(model), calibration)
        try:
            result = flat.structured(*(x.clone() for x in calibration.batches[0].values()))
        except Exception as error:  # the model's own code
            failure = failure or error
            continue
        flat.dropped = unwanted(result, outputs)
        calibration.unread = _all_converted(calibration.unread, dtype, integers)
        return flat, calibration
    shapes = ", ".join(f"{name} of shape {tuple(x.shape)}" for name, x in given[0].items())
    names = (
        f"; forward takes ({', '.join(signature.parameters)})" if calibration.form.packed else ""
    )
    raise MatloomError(
        f"PyTorch cannot run the model on the calibration ({shapes}): {first_line(failure)}\n"
        f"Give inputs that the model accepts{names}."
    ) from failure


def _all_converted(batches: Iterable[Batch], dtype: torch.dtype, integers: bool) -> Iterator[Batch]:
    for batch in batches:
        yield {name: _converted(x, dtype, integers) for name, x in batch.items()}


def _converted(x: torch.Tensor, dtype: torch.dtype, integers: bool) -> torch.Tensor:
    return x.to(dtype) if x.is_floating_point() or (integers and x.dtype != torch.bool) else x


def _attempts(model: Any, flat: Flat, first: Batch, varying: Axes) -> Iterator[tuple[Batch, Axes]]:
    """Yield examples and the axes to leave free in them, the most general first."""
    if flat.keeps_state:  # Its buffers have one shape, which broadcasting could hide.
        yield first, varying
        return
    every = {(name, axis) for name, x in first.items() for axis in range(x.dim())}
    leading = {(name, axis) for name, axis in every if axis == 0}
    if isinstance(model, ExportedProgram):
        # Its other sizes may have been folded into numbers when it was made.
        declared = zip(first, input_tensors(model), strict=False)
        every = leading | {
            (name, axis)
            for name, x in declared
            for axis, size in enumerate(x.shape)
            if not isinstance(size, int)
        }
    elif any(map(_convolves, flat.modules())):
        # Each strided layer nests the formula for an image's size, and tracing takes many minutes.
        images = [name for name, x in first.items() if x.dim() >= 4 and x.is_floating_point()]
        every -= {(name, axis) for name, axis in every if name in images and axis > 1} - varying
    widened = _widened(flat, first)
    seen = []
    for attempt in (
        (widened, every),
        (widened, leading | varying),
        (first, every),
        (first, varying),
    ):
        if (key := ([x.shape for x in attempt[0].values()], attempt[1])) not in seen:
            seen.append(key)
            yield attempt


def _convolves(module: torch.nn.Module) -> bool:
    """A step of a translated model says so itself."""
    is_layer = isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d)
    return is_layer or getattr(module, "convolves", None) is True


def _widened(flat: Flat, batch: Batch) -> Batch:
    """Repeat a batch or a sequence of size 1, because torch.export would fix it at that size."""
    main = next(iter(batch))
    for axis, copies in ((0, 3), (1, 5)):
        x = batch[main]
        if axis >= x.dim() - x.is_floating_point() or x.shape[axis] != 1:
            continue
        ones = {
            name: [a for a in (axis, 1 - axis) if a < x.dim() and x.shape[a] == 1][:1]
            for name, x in batch.items()
        }
        for names in (batch, [n for n in batch if batch[n].dim() == x.dim()], [main]):
            wider = {
                name: x.repeat_interleave(copies, *ones[name])
                if ones[name] and name in names
                else x
                for name, x in batch.items()
            }
            with contextlib.suppress(Exception):  # the model's own code
                flat.run(wider)
                batch = wider
                break
    return batch


def input_tensors(program: ExportedProgram) -> list[Any]:
    """Return the fake tensors, with their symbolic shapes, that stand for the user's inputs."""
    names = program.graph_signature.user_inputs
    found = (node.meta["val"] for node in program.graph.nodes if node.name in names)
    return [x for x in found if isinstance(x, torch.Tensor)]


def shape_env(program: ExportedProgram) -> Any:
    """Return torch's record of the free dimensions, or None if there are none."""
    sizes = (size for x in input_tensors(program) for size in x.shape)
    return next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)


def assumptions(program: ExportedProgram) -> list[Any]:
    """Return every comparison of sizes that the trace made, the way that it came out."""
    env = shape_env(program)
    return list(dict.fromkeys(env.replace(guard.expr) for guard in env.guards)) if env else []


def _misfit(program: ExportedProgram, batches: Sequence[Batch]) -> str | None:
    for batch in batches:
        for (name, x), traced in zip(batch.items(), input_tensors(program), strict=True):
            for axis, size in enumerate(traced.shape):
                fixed = not isinstance(size, torch.SymInt) or size.node.expr.is_number
                if fixed and int(size) != x.shape[axis]:
                    return f"it fixes axis {axis} of {name} at {size}, and a batch has {x.shape}"
    return None


def _is_coarse(program: ExportedProgram) -> bool:
    nodes = [
        node
        for module in program.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
    ]
    halves = (torch.float16, torch.bfloat16)
    return any(
        getattr(node.meta.get("val"), "dtype", None) in halves
        or "fake_quantize" in str(node.target)
        for node in nodes
    )
