"""The `generate` method that pipelines call, done by matloom's own generation on the core."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from matloom.data.description import Description
from matloom.data.limits import listing
from matloom.host.driver import Net
from matloom.host.generate.sampling import ENDED
from matloom.host.generate.settings import EVERY_TOKEN
from matloom.support.errors import MatloomError
from matloom.tasks.generate import Generated, Generation
from matloom.tasks.generate_options import Options
from matloom.tasks.prompts import PromptReader

#: What a call may set. Any other rule is applied only as the bundle has it.
_HONOURED = {
    *("max_new_tokens", "max_length", "num_return_sequences", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams"),
    *("language", "task", "return_timestamps", "use_cache", "transformers_version"),
}
#: transformers samples from so many tokens, unless it is told otherwise.
_TOP_K = 50


def generated_ids(net: Net, own: Any, given: Mapping[str, Any]) -> torch.Tensor:
    """Return a row of ids for each text, as transformers does. `own` is the model's config."""
    description = Description.from_metadata(net.bundle.metadata)
    assert description.pretrained
    given = {name: value for name, value in given.items() if value is not None}
    inputs, mask = (
        given.pop(description.pretrained.main_input, None),
        given.pop("attention_mask", None),
    )
    if inputs is None:
        raise MatloomError("The prompt is empty. Give the model a text.")
    settings = _settings(own, given)
    # With no tokenizer, the answers are ids.
    reader = PromptReader(
        replace(net.bundle, metadata=replace(description, tokenizer=None).to_metadata())
    )
    copies = settings.get("num_return_sequences", 1)
    if copies > 1 and not settings.get("do_sample"):
        raise MatloomError("num_return_sequences above 1 needs do_sample=True. Ask for one text.")
    rows = [row for row in range(len(inputs)) for _ in range(copies)]
    prompts = []
    for row in rows:
        prompt = _without_padding(inputs[row], None if mask is None else mask[row], reader)
        most = settings.get("max_new_tokens")
        if most is None and "max_length" in settings:
            most = settings["max_length"] - len(reader.start or inputs[row])
            if most < 1:
                raise MatloomError(
                    f"The prompt leaves no room within max_length={settings['max_length']}. "
                    "Pass max_new_tokens."
                )
        prompts += reader.read(prompt, most)
    # So `transformers.set_seed` makes the texts repeatable, and copies of a prompt still differ.
    seeds = torch.randint(1 << 31, (len(prompts),)).tolist() if settings.get("do_sample") else ()
    generation = Generation(net, reader, prompts, _options(settings), seeds)
    texts = generation.complete()

    ends = torch.tensor(settings.get("eos_token_id", [])).flatten().tolist()[:1]
    answers = [generation.timed_ids(n) or _ids(text, ends) for n, text in enumerate(texts)]
    if not reader.model.source:
        answers = [inputs[row].tolist() + ids for row, ids in zip(rows, answers, strict=True)]
    padding, width = settings.get("pad_token_id", [*ends, 0][0]), max(map(len, answers))
    return torch.tensor([ids + [padding] * (width - len(ids)) for ids in answers], dtype=torch.long)


def _settings(own: Any, given: dict[str, Any]) -> dict[str, Any]:
    usual: dict[str, Any] = own.to_diff_dict()
    if config := given.pop("generation_config", None):
        given = config.to_diff_dict() | given
    changed = [name for name, value in given.items() if value != usual.get(name)]
    if "return_segments" in changed:  # The speech pipeline passes it for these.
        raise MatloomError(
            'Generation on the core cannot apply return_language, or return_timestamps="word". '
            "Leave that out, or pass return_timestamps=True."
        )
    if unknown := [name for name in changed if name not in _HONOURED and name[0] != "_"]:
        raise MatloomError(
            f"Generation on the core cannot apply {listing(unknown)}. Leave that out, or see "
            "whether matloom.generate has it."
        )
    return usual | given


def _options(settings: Mapping[str, Any]) -> Options:
    samples, ends = settings.get("do_sample"), settings.get("eos_token_id")
    return Options(
        temperature=settings.get("temperature", 1.0) if samples else 0.0,
        top_k=settings.get("top_k", _TOP_K) or EVERY_TOKEN,
        top_p=settings.get("top_p"),
        repetition_penalty=settings.get("repetition_penalty"),
        stop=[ends] if isinstance(ends, int) else ends,
        num_beams=settings.get("num_beams"),
        language=settings.get("language"),
        task=settings.get("task"),
        timestamps=settings.get("return_timestamps"),
    )


def _without_padding(row: torch.Tensor, mask: torch.Tensor | None, reader: PromptReader) -> Any:
    if not reader.model.source:
        return (row if mask is None else row[mask != 0]).tolist()
    if mask is None:
        return row.numpy()
    if any(spec.name == "attention_mask" for spec in reader.model.source):
        return {reader.model.source[0].name: row.numpy(), "attention_mask": mask.numpy()}
    # Whisper takes a whole window, however short the sound.
    return row[..., : max(int(mask.sum()), reader.speech.window_frames)].numpy()


def _ids(text: Generated, ends: list[int]) -> list[int]:
    return [*map(int, text.text), *ends * (text.stop_reason == ENDED)]
