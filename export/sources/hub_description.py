"""What a Hugging Face folder says of its model's inputs and outputs."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from matloom.data.chat import ChatTemplate
from matloom.data.description import Description
from matloom.data.sound import SOUND_INPUTS

from .generation_config import generation_settings
from .hub_files import find_file, whole_message
from .hub_settings import with_settings
from .hub_tasks import TRANSCRIPTION, with_task
from .hub_tokenizers import Unkept, kept_tokenizer
from .picture_processors import recipe_of

#: Enough characters of a message of transformers to hold the package that it asks for.
_QUOTED = 400


@dataclass(frozen=True)
class Folder:
    """A folder or a name on the hub, with what is known of the model that it describes."""

    name: str
    trust: bool
    #: The name of the model's class, and its config.
    kind: str
    config: Mapping[str, Any]
    #: The model's inputs, and the one that holds the text, the picture or the sound.
    inputs: Collection[str]
    main_input: str
    #: The model's `GenerationConfig`, if it generates.
    generation: Any = None
    #: Its tokenizer and processors, as they are loaded.
    parts: list[Any] = field(default_factory=list)


def describe(folder: Folder) -> Description:
    description = with_task(Description(), folder.config, folder.kind)
    readers: list[Callable[[Description, Folder], Description]] = []
    if folder.main_input == "pixel_values":
        readers.append(_with_pictures)
    if folder.main_input in SOUND_INPUTS:
        readers.append(_with_sound)
    if folder.main_input == "input_ids" or folder.generation:
        readers.append(_with_text)
    elif description.task == TRANSCRIPTION:
        readers.append(_with_letters)
    causes = []
    for reader in readers:
        try:
            description = reader(description, folder)
        except Unkept as cause:  # The model still takes arrays.
            causes.append(str(cause))
    generation = _generation(folder) if folder.generation else None
    if generation is not None:  # whatever its name suggests
        description = replace(description, generation=generation_settings(generation), task=None)
    description = replace(description, unkept="; ".join(causes) or None)
    kind, main_input = folder.kind, folder.main_input
    return with_settings(description, kind, main_input, folder.config, folder.parts, generation)


def _part(folder: Folder, auto_class: str, part: str, **options: Any) -> Any:
    import transformers

    try:
        loader = getattr(transformers, auto_class)
        loaded = loader.from_pretrained(folder.name, trust_remote_code=folder.trust, **options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = whole_message(error).replace(folder.name, "its folder")[:_QUOTED]
        raise Unkept(f"transformers cannot load its {part} ({cause})") from None
    folder.parts.append(loaded)
    return loaded


def _with_text(description: Description, folder: Folder) -> Description:
    theirs = _part(folder, "AutoTokenizer", "tokenizer")
    tokenizer = kept_tokenizer(theirs, folder.inputs, folder.config, bool(folder.generation))
    templates = theirs.chat_template
    source = templates.get("default") if isinstance(templates, dict) else templates
    is_chat = bool(source and folder.generation)
    template = ChatTemplate(str(source), theirs.special_tokens_map) if is_chat else None
    return replace(description, tokenizer=tokenizer, template=template)


def _with_letters(description: Description, folder: Folder) -> Description:
    """Only the pipeline reads a CTC model's tokenizer, so the model is whole without one."""
    with suppress(Unkept):
        _part(folder, "AutoTokenizer", "tokenizer")
    return description


def _with_sound(description: Description, folder: Folder) -> Description:
    extractor = _part(folder, "AutoFeatureExtractor", "feature extractor")
    return replace(description, sound=json.loads(extractor.to_json_string()))


def _with_pictures(description: Description, folder: Folder) -> Description:
    processor = _part(folder, "AutoImageProcessor", "image processor", backend="pil")
    if (recipe := recipe_of(processor)) is None:
        raise Unkept(
            f"its image processor, {type(processor).__name__}, does more than to resize, crop and "
            "normalize a picture to one size"
        )
    return replace(description, pictures=recipe)


def _generation(folder: Folder) -> Any:
    from transformers import GenerationConfig

    if find_file(folder.name, "generation_config.json"):
        # The model passes over a file that it cannot parse, and this does not.
        return GenerationConfig.from_pretrained(folder.name)
    return folder.generation
