"""`hf:NAME`: a Hugging Face model as its folder defines it, with its description."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from matloom.data.description import Description
from matloom.data.limits import PathLike
from matloom.data.pretrained import split_reference
from matloom.support.errors import MatloomError

from .checkpoints import load_weights
from .hub_description import Folder, describe
from .hub_files import find_file, library, quietly, read_json
from .hub_settings import with_settings
from .hub_tasks import config_of, with_task
from .hub_weights import Checkpoint
from .sentence_models import SentenceModel
from .unused_weights import drop_unused

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
#: Entries of config.json by which sentence-transformers marked a cross-encoder, before it wrote a
#: modules.json for one.
_CROSS_ENCODER_MARKS = {"sentence_transformers", "sbert_ce_default_activation_function"}


def load_pretrained(
    reference: str, weights: PathLike | None, trust: bool
) -> tuple[torch.nn.Module, Description]:
    """Load `NAME` or `NAME:Class`, where NAME is on the hub or a folder."""
    transformers = library("An hf: model")
    name, head = split_reference(reference)
    with quietly(name):
        if head and not hasattr(getattr(transformers, head, None), "from_pretrained"):
            raise MatloomError(f"transformers has no model class {head}. Try hf:{name}:AutoModel.")
        _refuse_unread_adapter(transformers, name)
        # To name a class is to ask for that class alone.
        if not head and (sentences := _sentence_model(name, trust)):
            return _from_sentence_model(name, sentences, weights, trust)
        if head:
            checkpoint = Checkpoint.load(name, getattr(transformers, head), trust)
        else:
            checkpoint = _as_saved(transformers, name, trust)
        description = describe(_folder(name, checkpoint.model, trust))
        if weights is None:
            checkpoint = drop_unused(checkpoint.without_missing_pooler(), description)
        _complete(checkpoint, weights, is_chosen=bool(head))
        if weights is None and not head:
            checkpoint.refuse_dropped_head()
        return checkpoint.model, description


def _as_saved(transformers: Any, name: str, trust: bool) -> Checkpoint:
    """Load the class that saved the checkpoint. If the config does not say, the weights do."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    # Custom code is reached through an Auto class.
    custom = {str(v).rpartition(".")[2]: k for k, v in getattr(config, "auto_map", {}).items()}
    for saved in config.architectures or ():
        for kind in (saved, custom.get(saved, "")):
            if hasattr(getattr(transformers, kind, None), "from_pretrained"):
                return Checkpoint.load(name, getattr(transformers, kind), trust)
    headless = Checkpoint.load(name, transformers.AutoModel, trust)
    # A head that is tied to the embeddings leaves no weight over.
    return headless.with_its_head() if headless.left or config.architectures else headless


def _folder(name: str, model: Any, trust: bool) -> Folder:
    return Folder(
        name,
        trust,
        kind=type(model).__name__,
        config=config_of(model),
        inputs=inspect.signature(model.forward).parameters,
        main_input=model.main_input_name,
        generation=model.generation_config if model.can_generate() else None,
    )


def _complete(checkpoint: Checkpoint, weights: PathLike | None, is_chosen: bool) -> None:
    # A cache of keys and values is not a tensor, and a single forward pass has no use for one.
    checkpoint.model.config.use_cache = False
    if weights is None or checkpoint.resized:
        checkpoint.check(is_chosen)
    else:
        load_weights(checkpoint.model, weights, trust=checkpoint.trust)


def _sentence_model(name: str, trust: bool) -> SentenceModel | None:
    """Load the folder with sentence-transformers, if that library saved it."""
    if modules := read_json(name, "modules.json"):
        settings = read_json(name, "config_sentence_transformers.json")
        kind = settings.get("model_type", "SentenceTransformer")
        return SentenceModel(name, kind, modules, trust)
    config = read_json(name, "config.json")
    classifies = any("SequenceClassification" in each for each in config.get("architectures") or ())
    if classifies and _CROSS_ENCODER_MARKS & config.keys():
        return SentenceModel(name, "CrossEncoder", [], trust)
    return None


def _from_sentence_model(
    name: str, sentences: SentenceModel, weights: PathLike | None, trust: bool
) -> tuple[torch.nn.Module, Description]:
    model = sentences.transformer
    # It is loaded again, since sentence-transformers keeps no report of loading it.
    place = {"config": model.config, "subfolder": sentences.subfolder}
    checkpoint = replace(Checkpoint.load(name, type(model), trust, **place), model=model)
    _complete(checkpoint.without_missing_pooler(), weights, is_chosen=False)
    description = Description(sentences.complete())
    config, kind = config_of(model), type(model).__name__
    description = with_task(description, config, kind)
    description = with_settings(description, kind, "input_ids", config, [sentences.text_tokenizer])
    # The library's own activation has the last word on scores.
    return model, replace(description, scores=None) if sentences.adds_output else description


def _refuse_unread_adapter(transformers: Any, name: str) -> None:
    """transformers passes over an adapter, unless it has both peft and the adapter's config."""
    found = [file for file in _ADAPTER_FILES if find_file(name, file)]
    if found and not (found[0] == _ADAPTER_FILES[0] and transformers.utils.is_peft_available()):
        raise MatloomError(
            f"{name} has an adapter, in {', '.join(found)}, which cannot be applied without its "
            "config and the peft package. Merge it into the weights with peft's "
            "merge_and_unload(), and save the result in a new folder."
        )
