"""The small files of a Hugging Face folder, which a bundle keeps for transformers' pipelines."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: The files that are kept: settings, vocabularies and templates. None has a folder, or holds code.
FILE_NAME = re.compile(r"[a-z_]+\.(json|txt|jinja)")
CONFIG_FILE, TOKENIZER_FILE = "config.json", "tokenizer.json"
GENERATION_FILE = "generation_config.json"
#: A pipeline has defaults of its own for these, unless the model states them.
PIPELINE_DEFAULTS = ("do_sample", "temperature", "num_beams", "max_length", "max_new_tokens")
#: Entries that say where the model lay, or how it was fetched.
_LOCAL_ENTRIES = ("_name_or_path", "name_or_path", "is_local", "local_files_only")


@dataclass(frozen=True)
class Pretrained:
    """All but the weights of a model of transformers."""

    #: The name of the model's class, and of the input that holds the text, picture or sound.
    kind: str
    main_input: str
    #: The text of each file, by its name. A tokenizer.json that the bundle has anyway is left out.
    files: Mapping[str, str]
    #: What stands in a text for a word that the model is to fill in.
    mask_token: str | None = None

    def __post_init__(self) -> None:
        for name, text in self.files.items():
            if not (FILE_NAME.fullmatch(name) and isinstance(text, str)):
                raise ValueError(f"{name!r:.40} is not a file of settings")
        if CONFIG_FILE not in self.files:
            raise ValueError(f"it has no {CONFIG_FILE}")

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """Those of `PIPELINE_DEFAULTS` that the model states, even if they turn something off."""
        stated = json.loads(self.files.get(GENERATION_FILE, "{}"))
        return {name: stated[name] for name in PIPELINE_DEFAULTS if name in stated}


def portable(settings: str) -> str:
    """Return a file of settings with no entry that names a path. Bundles are passed on."""

    def without_paths(entries: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in entries.items()
            if key not in _LOCAL_ENTRIES and not (key.endswith("_file") and isinstance(value, str))
        }

    return json.dumps(json.loads(settings, object_hook=without_paths), sort_keys=True)


def split_reference(reference: str) -> tuple[str, str]:
    """Return the two parts of `NAME:Class`. The second may be empty."""
    name, _, head = reference.rpartition(":")
    if not name or not head.isidentifier():
        name, head = reference, ""
    return str(Path(name).expanduser()) if name.startswith("~") else name, head
