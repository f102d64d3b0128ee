"""What a user gives `generate`, as token ids and the encoder's inputs. This needs no device."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from matloom.data.chat import ChatTemplate, checked_message, checked_tools
from matloom.data.description import Description
from matloom.data.samples import as_arguments, read_input
from matloom.data.speech import frames_of
from matloom.data.tables.file import TableFile
from matloom.data.tables.texts import read_texts
from matloom.data.text import Tokenizer
from matloom.host.generate.settings import Settings
from matloom.reference.pickles import read_pickle
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.language import LanguageModel
from matloom.spec.model.nesting import is_array, is_tensor
from matloom.spec.model.signature import Arrays
from matloom.support.errors import MatloomError

#: The most tokens, unless the user says: of a continuation, and of an answer that ends by itself.
CONTINUATION_TOKENS, ANSWER_TOKENS = 32, 256
#: What the models do that are most often taken for ones that generate, by their tasks.
_DOES = {
    "fill-mask": "is a masked language model: it fills in the masked words of a text",
    "pretraining": "has only the heads with which it was pretrained",
    "feature-extraction": "has no head: it turns its input into vectors",
    "question-answering": "finds the place of an answer in a passage",
}


class Prompt(NamedTuple):
    """One text to generate."""

    #: The tokens that it starts with. An encoder-decoder model's own are added later.
    ids: list[int]
    #: The encoder's inputs, for one sample.
    source: Arrays
    #: The most tokens to add.
    most: int
    #: Whether the user wants text back, and not ids.
    as_text: bool
    is_chat: bool = False
    #: The file that the encoder's input is from, or its place in a file of texts.
    name: str | None = None
    #: Whether its text goes on from that of the prompt before, as a recording's next window does.
    continues: bool = False
    #: How long its sound lasts, if that is known.
    seconds: float | None = None


def count_answers(prompts: Sequence[Prompt]) -> int:
    return sum(not prompt.continues for prompt in prompts)


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [message("system", system)]


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def _refuse_other_task(task: str | None) -> None:
    if task is not None:
        raise MatloomError(
            f"This model {_DOES.get(task, f'is for {task}')}, and does not generate text. Get its "
            "results with `matloom run`, or export a causal or an encoder-decoder language model."
        )


class PromptReader:
    """Checks that a bundle can generate, and reads prompts for it."""

    def __init__(self, bundle: Bundle, trust: bool = False, tools: Any = None) -> None:
        """`tools` go to the chat template, with every conversation."""
        self.description = Description.from_metadata(bundle.metadata)
        _refuse_other_task(self.description.task)
        self.settings = Settings.read(self.description.generation)
        self.model = LanguageModel(bundle.graph)
        self.tokenizer = self.description.tokenizer
        self.template = self.description.template
        self._trust, self._tools = trust, checked_tools(tools)
        self.speech = self.description.speech
        self.start = self.settings.decoder_start if self.settings and self.model.source else ()
        if self.model.source and not (self.start and all(self.start)):
            raise MatloomError(
                "The bundle does not say which tokens its decoder starts with. Export it again, "
                "from a model of transformers that has a generate method."
            )

    def read(self, prompt: Any, most: int | None) -> list[Prompt]:
        """Return one prompt, or one for each sample of an encoder's input, such as each window."""
        if is_conversation(prompt):
            return self.conversations([prompt], most)
        if self._tools:
            raise MatloomError("tools need a conversation. Give the prompt as a list of messages.")
        if self.model.source and isinstance(prompt, os.PathLike):
            return self._from_file(prompt, most)
        if self.model.source:
            return self._for_encoder(*self._encoder_inputs(prompt), most)
        if isinstance(prompt, os.PathLike):
            raise MatloomError("This model has no encoder to read a file. Give it a prompt.")
        ids = self.check_tokenizer().ids(prompt) if isinstance(prompt, str) else token_ids(prompt)
        # Someone who writes the special tokens knows the template.
        if self.template and isinstance(prompt, str) and not self._has_marks(prompt):
            warnings.warn(
                "This model was tuned to chat, and may not continue a bare prompt. Try --chat, or "
                'in Python a list such as [{"role": "user", "content": PROMPT}].',
                stacklevel=3,
            )
        return [self._fitted(ids, {}, most, CONTINUATION_TOKENS, isinstance(prompt, str))]

    def read_all(
        self, prompts: Any, most: int | None, chat: bool = False, system: str | None = None
    ) -> list[Prompt]:
        """Read a list of prompts, or a file of them.

        With `chat`, each text is a user's message, which follows any `system` message.
        """
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, os.PathLike | Iterable):
            raise MatloomError("Give a list of prompts, or the pathlib.Path of a file of them.")
        if chat:
            self.check_chat()
        if isinstance(prompts, os.PathLike) and os.path.isdir(prompts):
            return self.read(prompts, most)
        given = self._lines(prompts) if isinstance(prompts, os.PathLike) else list(prompts)
        if not given:
            raise MatloomError("There is no prompt. Give at least one.")
        if chat:
            given = [
                [*opening(system), message("user", x)] if isinstance(x, str) else x for x in given
            ]
        if all(map(is_conversation, given)):
            return self.conversations(given, most)  # which renders them in one process
        return [prompt for each in given for prompt in self.read(each, most)]

    def _lines(self, path: os.PathLike[str]) -> list[Any]:
        samples = read_texts(TableFile.of(path), replace(self.check_tokenizer(), pairs=False))
        if samples is None:
            raise MatloomError(f"{path} holds only numbers. Put one prompt on each line.")
        return [text if isinstance(text, str) else "\t".join(text) for text in samples.values()]

    def _has_marks(self, text: str) -> bool:
        tokenizer = self.check_tokenizer()
        return not tokenizer.special_ids().isdisjoint(tokenizer.ids(text, marks=False))

    def conversations(self, conversations: Sequence[Any], most: int | None) -> list[Prompt]:
        tokenizer, template = self.check_tokenizer(), self.check_chat()
        checked = [list(map(checked_message, messages)) for messages in conversations]
        rendered = template.render(checked, self._tools)
        if self._tools and rendered[:1] == template.render(checked[:1]):
            warnings.warn(
                "The model's chat template has no place for tools, so they are left out.",
                stacklevel=4,
            )
        texts = (tokenizer.ids(text, marks=False) for text in rendered)
        prompts = (self._fitted(ids, {}, most, ANSWER_TOKENS, as_text=True) for ids in texts)
        return [prompt._replace(is_chat=True) for prompt in prompts]

    def check_chat(self) -> ChatTemplate:
        if self.template is None or self.model.source:
            raise MatloomError(
                "This bundle has no chat template. Give it a plain prompt, or export a model that "
                "was tuned to chat with `matloom export hf:NAME`."
            )
        return self.template

    def check_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None and self.description.unkept:
            raise MatloomError(
                f"This bundle has no tokenizer: {self.description.unkept}. Give "
                "`matloom.generate` the prompt as token ids."
            )
        if self.tokenizer is None:
            raise MatloomError(
                "This bundle has no tokenizer. Export the model with `matloom export hf:NAME`, or "
                "give `matloom.generate` the prompt as token ids."
            )
        return self.tokenizer

    @property
    def _follows_timestamps(self) -> bool:
        return bool(self.speech.first_timestamp)

    def is_long(self, source: Arrays) -> bool:
        """Tell a recording of several windows, each of which starts where a segment ended."""
        return self._follows_timestamps and frames_of(source) > self.speech.window_frames

    def _from_file(self, path: os.PathLike[str], most: int | None) -> list[Prompt]:
        """Each file of a folder, and each text of a file, has an answer of its own."""
        whole = replace(self.description, keeps_recordings_whole=self._follows_timestamps)
        dataset = read_input(path, whole, partial(read_pickle, trust=self._trust))
        names, prompts = [spec.name for spec in self.model.source], []
        for data in dataset.parts:
            positional, named = as_arguments(data, names, names[:1])
            given = named or dict(zip(names, positional, strict=False))
            prompts += self._for_encoder(given, self.tokenizer is not None, most)
        for sample, seconds in enumerate(dataset.seconds):
            prompts[sample] = prompts[sample]._replace(seconds=seconds)
        if dataset.names is None:
            return prompts
        owners = dataset.names
        if dataset.kind == "texts":
            owners = [dataset.place(sample) for sample in range(len(prompts))]
        return [
            prompt._replace(name=owner, continues=owner == before)
            for prompt, owner, before in zip(prompts, owners, [None, *owners], strict=False)
        ]

    def _for_encoder(
        self, given: Mapping[str, Any], as_text: bool, most: int | None
    ) -> list[Prompt]:
        first = self.model.source[0]
        arrays = {}
        for spec in self.model.source:
            if spec.name in given:
                x = given[spec.name]
                x = np.asarray(x.numpy(force=True) if is_tensor(x) else x)
                arrays[spec.name] = x[None] if x.ndim == len(spec.shape) - 1 else x
            elif spec.name == "attention_mask" and first.kind == "int" and first.name in arrays:
                arrays[spec.name] = np.ones_like(arrays[first.name])
            else:
                raise MatloomError(f"The model's encoder takes {spec.name}. Give that too.")
        if not (arrays[first.name].ndim and arrays[first.name].size):
            raise MatloomError("The encoder's input is empty. Give it a text, or a sound.")
        prompts = []
        for n in range(len(arrays[first.name])):
            source = {name: x[n : n + 1] if x.ndim else x for name, x in arrays.items()}
            first_window, usual = source, ANSWER_TOKENS
            if self.is_long(source):
                first_window = self.speech.window(source, 0)
                # As in transformers. A window that is cut short can lose the rest of its speech.
                usual = self.description.decoder_positions or usual
            self.model.inputs([], self.model.shortest, first_window)  # which checks their shapes
            prompt = self._fitted([], source, most, usual, as_text)
            prompts.append(prompt._replace(continues=n > 0))
        return prompts

    def _encoder_inputs(self, prompt: Any) -> tuple[Mapping[str, Any], bool]:
        """Return arrays by name, and whether the answer is to be text."""
        names, takes_ids = (
            [spec.name for spec in self.model.source],
            self.model.source[0].kind == "int",
        )
        has_tokenizer = self.tokenizer is not None
        if isinstance(prompt, str) and takes_ids:
            if not prompt.strip():
                raise MatloomError("The prompt is empty. Give the model a text.")
            readable = prompt.encode(errors="replace").decode()
            return self.check_tokenizer().encode({"the text": readable}, "The prompt"), True
        if isinstance(prompt, Mapping):
            return prompt, has_tokenizer and not takes_ids
        if takes_ids and (ids := token_ids(prompt)) is not None:
            return {names[0]: np.array([ids], np.int64)}, False
        if is_array(prompt) and not takes_ids:
            return {names[0]: prompt}, has_tokenizer
        raise MatloomError(
            f"This model's encoder takes {names[0]}. Give it an array, or a file: with --input "
            "FILE, or in Python as a pathlib.Path."
        )

    def _fitted(
        self, ids: list[int] | None, source: Arrays, most: int | None, usual: int, as_text: bool
    ) -> Prompt:
        """Check that the model has room for the tokens. An answer's default shrinks to fit."""
        if ids is None or not (ids or source):
            raise MatloomError(
                "The prompt must be text, one sequence of token ids or a list of messages, and "
                "not empty."
            )
        # The tokenizer of an encoder-decoder model has the encoder's limit.
        of_tokenizer = self.tokenizer.max_length if self.tokenizer else None
        limit = self.description.decoder_positions if source else of_tokenizer
        longest = min(n for n in (self.model.longest, limit, math.inf) if n)
        length = len(ids) + len(self.start)
        room = longest - length + 1
        if most is None:
            is_continuation = usual == CONTINUATION_TOKENS and not source
            most = usual if is_continuation else int(np.clip(room, 1, usual))
        if max(most, 1) > room:
            raise MatloomError(
                f"The model takes {longest} tokens, and the prompt has {length}. Shorten it"
                + (f", or ask for at most {room} new tokens." if room > 0 else ".")
            )
        return Prompt(ids, source, most, as_text)


def token_ids(sequence: Any) -> list[int] | None:
    """Return one sequence of integers as a list, or None for anything else."""
    try:
        ids = np.asarray(sequence.tolist() if is_tensor(sequence) else sequence)
    except ValueError:
        return None
    if (ids.size and ids.dtype.kind not in "iu") or ids.shape[-1:] != (ids.size,):
        return None
    return [int(token) for token in ids.ravel()]
