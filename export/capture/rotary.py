"""Rotary factors that depend on the text's length, in a form that a trace can follow.

transformers compares the length with a limit in Python, and then overwrites a buffer. Here the
frequencies are a plain function of the positions, which the host computes for each call.
"""

from typing import Any

import torch
from torch import nn


def make_rotary_traceable(module: nn.Module) -> None:
    """Change a module of a private copy, if it is such a rotary embedding."""
    kind = getattr(module, "rope_type", None)
    if kind not in ("dynamic", "longrope") or not hasattr(module, "original_inv_freq"):
        return
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config, usual = module.config, module.original_inv_freq.clone()
    if kind == "dynamic":
        limit, factor = config.max_position_embeddings, config.rope_parameters["factor"]
        # The base grows with the length, by a power that leaves the first frequency as it is.
        powers = -torch.arange(len(usual)) / (len(usual) - 1)

        def frequencies(length: torch.Tensor) -> torch.Tensor:
            stretch = factor * length.clamp(min=limit).float() / limit - (factor - 1)
            return usual * stretch**powers

    else:
        limit = config.rope_parameters["original_max_position_embeddings"]
        for_long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=limit + 1)

        def frequencies(length: torch.Tensor) -> torch.Tensor:
            return torch.where(length > limit, for_long, usual)

    forward = module.forward

    def with_frequencies(x: torch.Tensor, position_ids: torch.Tensor, **rest: Any) -> Any:
        module.inv_freq = frequencies(position_ids.amax() + 1)
        try:
            return forward(x, position_ids, **rest)
        finally:
            module.inv_freq = None

    del module.inv_freq
    module.rope_type, module.inv_freq, module.forward = "default", None, with_frequencies
