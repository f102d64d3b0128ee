"""Text that a language model writes itself, to add to its calibration.

Rounding to 4 bits needs some thousand tokens of many kinds, and users seldom have them at hand.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .real.evaluate import Inputs

#: The calibration is made up to this many tokens. Half as many are added in any case, for variety.
_ENOUGH_TOKENS = 4096
#: The tokens of each text, and how many of them are taken from the calibration to start it.
_LENGTH, _OPENING = 64, 2
#: Texts in one batch of the result, which bounds the memory that their logits take.
_BATCH = 8


def own_text(model: Any, batches: Sequence[Inputs]) -> list[Inputs]:
    """Return further batches like these, if the model is a causal one of transformers."""
    names = batches[0].keys()
    is_causal = hasattr(model, "can_generate") and model.can_generate()
    if not (is_causal and "input_ids" in names and names <= {"input_ids", "attention_mask"}):
        return []
    from transformers import GenerationConfig

    rows = []
    for batch in batches:
        shown = batch.get("attention_mask", np.ones_like(batch["input_ids"])) != 0
        rows += [ids[mask] for ids, mask in zip(batch["input_ids"], shown, strict=True)]
    openings = [row[:_OPENING] for row in rows if len(row) >= _OPENING]
    length = min(_LENGTH, getattr(model.config, "max_position_embeddings", None) or _LENGTH)
    if not openings or length <= _OPENING:
        return []
    count = max(_ENOUGH_TOKENS - sum(map(len, rows)), _ENOUGH_TOKENS // 2) // _LENGTH
    picks = np.random.default_rng(0).permutation(len(openings))
    first = torch.tensor(np.array(openings)[np.resize(picks, count)], device=model.device)

    # Draw from the model's whole distribution, whatever its own settings say, and never stop.
    plain = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "num_beams": 1}
    settings = GenerationConfig(**plain, min_length=length, max_length=length, use_cache=True)
    settings.pad_token_id = 0
    torch.default_generator.manual_seed(0)
    try:
        texts = model.generate(first, settings, attention_mask=torch.ones_like(first)).cpu().numpy()
    except Exception:  # the model's own code. The user's calibration will do.
        return []
    parts = np.array_split(texts, max(1, count // _BATCH))
    made = ({"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in parts)
    return [{name: each[name].astype(batches[0][name].dtype) for name in names} for each in made]
