"""A model's config, tokenizer and processor, made again by transformers from a bundle alone."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers

from matloom.data.description import Description
from matloom.data.limits import summary
from matloom.data.pretrained import CONFIG_FILE, TOKENIZER_FILE, Pretrained, portable
from matloom.data.sound import SOUND_INPUTS
from matloom.support.errors import MatloomError

#: Nothing is fetched, and no code that a file names is run.
_FROM_FILES_ALONE = {"local_files_only": True, "trust_remote_code": False}


def config_of(pretrained: Pretrained, labels: tuple[str, ...]) -> Any:
    """Return the config. `labels` are the bundle's, which the user may have given at export."""
    stored = json.loads(pretrained.files[CONFIG_FILE])
    if labels:
        stored["id2label"] = dict(enumerate(labels))
        stored["label2id"] = {label: number for number, label in enumerate(labels)}
    stored = {key: value for key, value in stored.items() if value is not None}
    kind = stored.get("model_type")
    # A config with a backbone may ask the hub about that. Its pipeline reads only the labels.
    has_backbone = any(key.startswith("backbone") for key in stored)
    if kind in transformers.CONFIG_MAPPING and not has_backbone:
        return transformers.CONFIG_MAPPING[kind].from_dict(stored)
    return transformers.PreTrainedConfig.from_dict(stored)


def parts_of(description: Description, pretrained: Pretrained) -> dict[str, Any]:
    """Return the tokenizer and the processor, by the names under which a pipeline takes them."""
    files = {name: text for name, text in pretrained.files.items() if name != CONFIG_FILE}
    if description.tokenizer:
        files[TOKENIZER_FILE] = description.tokenizer.definition
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                text = portable(text) if name.endswith(CONFIG_FILE) else text
                Path(folder, name).write_text(text, encoding="utf-8")
            return _loaded(folder, description, pretrained)
    except Exception as error:  # the library raises nothing narrower
        raise MatloomError(
            f"transformers cannot make the model's tokenizer or processor from the bundle "
            f"({description.unkept or summary(error)}). Prepare the inputs yourself, and call the "
            "net."
        ) from error


def _loaded(folder: str, description: Description, pretrained: Pretrained) -> dict[str, Any]:
    parts = {}
    if pretrained.main_input == "pixel_values":
        loader = transformers.AutoImageProcessor
        parts["image_processor"] = loader.from_pretrained(
            folder, backend="pil", **_FROM_FILES_ALONE
        )
        return parts
    if pretrained.main_input in SOUND_INPUTS:
        loader = transformers.AutoFeatureExtractor
        parts["feature_extractor"] = loader.from_pretrained(folder, **_FROM_FILES_ALONE)
        if description.labels:
            return parts
    config = config_of(pretrained, ())
    loader = transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(folder, config=config, **_FROM_FILES_ALONE)
    # With no vocabulary, transformers makes a tokenizer of the special tokens alone.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise ValueError("it has no vocabulary")
    if (ours := description.tokenizer) and ours.reads_text:
        tokenizer.model_input_names = list(ours.inputs)
        tokenizer.model_max_length = ours.max_length or tokenizer.model_max_length
    return parts | {"tokenizer": tokenizer}
