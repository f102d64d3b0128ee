"""Keeping a model's config, tokenizer and processor, as transformers saves them."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from matloom.data.description import Description
from matloom.data.pretrained import (
    CONFIG_FILE,
    FILE_NAME,
    GENERATION_FILE,
    PIPELINE_DEFAULTS,
    TOKENIZER_FILE,
    Pretrained,
    portable,
)


def with_settings(
    description: Description,
    kind: str,
    main_input: str,
    config: Mapping[str, Any],
    parts: Iterable[Any],
    generation: Any = None,
) -> Description:
    """`parts` are the model's tokenizer, image processor or feature extractor.

    `generation` is its `GenerationConfig`, if it generates.
    """
    files, mask_token = {CONFIG_FILE: json.dumps(config, default=str)}, None
    if generation is not None:
        stated = generation.to_diff_dict().items()
        files[GENERATION_FILE] = json.dumps({k: x for k, x in stated if k in PIPELINE_DEFAULTS})
    for part in parts:
        files |= _saved(part)
        mask_token = mask_token or getattr(part, "special_tokens_map", {}).get("mask_token")
    if description.tokenizer:
        files.pop(TOKENIZER_FILE, None)
    for name in files:
        if name.endswith(CONFIG_FILE):
            files[name] = portable(files[name])
    return replace(description, pretrained=Pretrained(kind, main_input, files, mask_token))


def _saved(part: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        part.save_pretrained(folder)
        kept = [path for path in sorted(Path(folder).iterdir()) if FILE_NAME.fullmatch(path.name)]
        return {path.name: path.read_text(encoding="utf-8") for path in kept}
