"""torch's rounding to a quantized grid, as an operator that a trace takes at free sizes."""

import torch

NAMESPACE = "matloom"


# It has the name of torch's own operator, and so the same lowering.
@torch.library.custom_op(f"{NAMESPACE}::fake_quantize_per_tensor_affine", mutates_args=())
def fake_quantize(x: torch.Tensor, step: float, zero: int, low: int, high: int) -> torch.Tensor:
    return torch.fake_quantize_per_tensor_affine(x, step, zero, low, high)


@fake_quantize.register_fake
def _(x: torch.Tensor, step: float, zero: int, low: int, high: int) -> torch.Tensor:
    return torch.empty_like(x)
