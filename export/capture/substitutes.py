"""Stand-ins for the parts of torch and Python that a trace cannot follow, or that fix a size."""

import contextlib
import inspect
import math
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.backends import mha
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .patches import TorchPatch, applied
from .recurrent import RECURRENT_LAYERS
from .spectra import SHORT_TIME_TRANSFORMS

functional = torch.nn.functional
_average_pool1d = functional.avg_pool1d


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Turn off what would hide operators, tie them to a size, or touch the caller's state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


def traceable_torch() -> contextlib.AbstractContextManager[None]:
    """Put the stand-ins in place, for one trace. The user's own model never runs with them."""
    return applied(FOR_A_TRACE)


def without_rounding() -> contextlib.AbstractContextManager[None]:
    """Skip a quantized model's rounding. Other threads keep theirs, since it changes results."""
    thread = threading.get_ident()

    def skipping(name: str) -> TorchPatch:
        original = getattr(torch, name)

        def rounded(x: Any, *args: Any, **kwargs: Any) -> Any:
            return x.clone() if threading.get_ident() == thread else original(x, *args, **kwargs)

        return TorchPatch(
            torch, name, rounded, ("2.13", "2.14"), "it is traced only at fixed sizes"
        )

    kinds = ("tensor", "channel")
    return applied(skipping(f"fake_quantize_per_{kind}_affine") for kind in kinds)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Take no mask for causal unless it is declared so. The mask itself does the same job."""
    return is_causal is True


def _spans(x: Any, kernel: Any, padding: Any) -> bool:
    """Tell a pool whose one window is the whole of a free length."""
    kernel = kernel[0] if isinstance(kernel, list | tuple) else kernel
    free = isinstance(kernel, torch.SymInt) and padding == 0
    return free and statically_known_true(kernel == x.shape[-1])


def _max_pool1d(
    x: Any,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    if _spans(x, kernel_size, padding):
        return x.amax(-1, keepdim=True)
    settings = zip(
        (1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True
    )
    pairs = [(first, n[0] if isinstance(n, list | tuple) else n) for first, n in settings]
    return torch.max_pool2d(x.unsqueeze(-2), *pairs, ceil_mode).squeeze(-2)


def _avg_pool1d(
    input: Any, kernel_size: Any, stride: Any = (), padding: Any = 0, *args: Any, **kwargs: Any
) -> Any:
    if _spans(input, kernel_size, padding):
        return input.mean(-1, keepdim=True)
    return _average_pool1d(input, kernel_size, stride, padding, *args, **kwargs)


_BAG = inspect.signature(functional.embedding_bag)


def _embedding_bag(*args: Any, **kwargs: Any) -> Any:
    """A lookup and a pool."""
    bound = _BAG.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    ids, offsets, padding = given["input"], given["offsets"], given["padding_idx"]
    rows = functional.embedding(
        ids, given["weight"], max_norm=given["max_norm"], norm_type=given["norm_type"]
    )
    if given["per_sample_weights"] is not None:
        rows = rows * given["per_sample_weights"].unsqueeze(-1)
    inside = torch.ones_like(ids, dtype=torch.bool)
    if padding is not None:
        inside = ids != padding % given["weight"].shape[0]
    if offsets is not None:
        bags = (torch.arange(ids.shape[0]) >= offsets.unsqueeze(-1)).sum(0) - 1
        count = offsets.shape[0] - given["include_last_offset"]
        inside = inside & (bags == torch.arange(count).unsqueeze(-1))
    if given["mode"] == "max":
        any_inside = inside.any(-1, keepdim=True)
        return (
            rows.masked_fill((any_inside & ~inside).unsqueeze(-1), -math.inf).amax(-2) * any_inside
        )
    shares = inside.to(rows.dtype)
    if given["mode"] == "mean":
        shares = shares / shares.sum(-1, keepdim=True).clamp(min=1)
    return shares @ rows if offsets is not None else (shares.unsqueeze(-2) @ rows).squeeze(-2)


FOR_A_TRACE = (
    TorchPatch(
        torch.Tensor,
        "data",
        property(lambda x: x.detach(), torch.Tensor.data.__set__),
        needed_by=("2.13", "2.14"),
        reason="a trace loses sight of `x.data`, but not of `x.detach()`",
    ),
    TorchPatch(
        torch.distributions.Distribution,
        "_validate_args",
        False,
        needed_by=("2.13", "2.14"),
        reason="a distribution branches on the values of its arguments, to check them",
    ),
    TorchPatch(
        torch.nn.modules.transformer,
        "_detect_is_causal_mask",
        _is_declared_causal,
        needed_by=("2.13", "2.14"),
        reason="it compares the mask's values, which a trace lacks",
    ),
    TorchPatch(
        torch,
        "max_pool1d",
        _max_pool1d,
        needed_by=("2.13", "2.14"),
        reason="it fixes the sizes of its input",
    ),
    TorchPatch(
        functional,
        "avg_pool1d",
        _avg_pool1d,
        needed_by=("2.13", "2.14"),
        reason="a window as long as a free length fixes that length",
    ),
    TorchPatch(
        functional,
        "embedding_bag",
        _embedding_bag,
        needed_by=("2.13", "2.14"),
        reason="it flattens the batch, which hides that the samples are independent",
    ),
    *RECURRENT_LAYERS,
    *SHORT_TIME_TRANSFORMS,
)


@contextlib.contextmanager
def lengths_taken() -> Iterator[list[dict[str, Any]]]:
    """Collect the globals of each module that asks `len` for a free size, which fixes that size."""
    found: list[dict[str, Any]] = []
    original = torch.Tensor.__len__

    def length(x: torch.Tensor) -> int:
        names = sys._getframe(1).f_globals
        if x.dim() and isinstance(x.shape[0], torch.SymInt) and "len" not in names:
            found.append(names)
        return original(x)

    reason = "`len` of a tensor fixes its first size, and does not say who asked"
    with applied([TorchPatch(torch.Tensor, "__len__", length, ("2.13", "2.14"), reason)]):
        yield found


@contextlib.contextmanager
def free_lengths(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Give some modules a `len` that returns a tensor's size as it is. Python's makes an int."""

    def length(x: Any, /) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.dim() else len(x)

    with contextlib.ExitStack() as undo:
        for names in namespaces:
            if "len" not in names:
                names["len"] = length
                undo.callback(names.pop, "len")
        yield
