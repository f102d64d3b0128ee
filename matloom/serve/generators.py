"""Models that generate text: after a prompt, in a chat, or from what an encoder has read."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from matloom.data import sound
from matloom.data.chat import TemplateProcess, checked_message
from matloom.data.subtitles import Cue
from matloom.host.driver import Net
from matloom.host.generate.drafts import Habits
from matloom.host.generate.engine import TextEngine
from matloom.host.generate.texts import Text
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.signature import Arrays
from matloom.support.errors import CapacityError
from matloom.tasks.answers import Answer
from matloom.tasks.generate_options import Options
from matloom.tasks.prompts import Prompt, PromptReader
from matloom.tasks.transcripts import Transcript

from .errors import HttpError, too_long
from .jobs import BoardJob
from .served import CHAT, COMPLETIONS, TRANSCRIPTIONS, Batcher, ServedModel, refuse_far_too_long

#: The tokens of one text, unless the user says. A chat that sets no limit reserves all of them.
USUAL_CONTEXT = 2048
#: A board that has no room for this many is refused.
_LEAST_CONTEXT = 64
#: The longest sound for an encoder that has no window of its own.
_SOUND_SECONDS = 30


class GeneratorJob(BoardJob):
    """One text. It always has a seed, so that another board can give it the same tokens."""

    def __init__(
        self, model: "GeneratorModel", prompt: Prompt, options: Options, number: int, streams: bool
    ) -> None:
        super().__init__(model.name)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        self.prompt, self.options, self.streams = prompt, replace(options, seed=seed), streams
        self.request = self.options.request(model.reader, prompt, number)
        #: The text so far.
        self.pieces: list[str] = []
        #: The rest is set when it finishes. `opening` has the tokens that the new ones followed.
        self.tokens = 0
        self.stop_reason: str | None = None
        self.opening: Sequence[int] = ()
        self.segments: Sequence[Cue] = ()

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class GeneratorModel(ServedModel):
    def __init__(self, name: str, bundle: Bundle, context: int | None) -> None:
        super().__init__(name, bundle)
        self.reader = reader = PromptReader(bundle)
        self.tokenizer = reader.check_tokenizer()
        description, has_encoder = reader.description, bool(reader.model.source)
        stated = description.decoder_positions if has_encoder else self.tokenizer.max_length
        hears = has_encoder and description.sound is not None
        if hears:  # With less than its whole decoder, a transcript would lose words.
            context = stated or USUAL_CONTEXT
        limits = reader.model.longest, stated, context or USUAL_CONTEXT
        #: The most tokens that the model reads for one text, on every board.
        self.context: int = min(limit for limit in limits if limit)
        self._is_context_fixed = context is not None
        self._beams = Options().settings(reader, as_text=True).num_beams

        self._template: TemplateProcess | None = None
        self.uses = (COMPLETIONS,)
        if hears:
            self.uses = (TRANSCRIPTIONS,)
        elif reader.template and not has_encoder:
            self.uses = (COMPLETIONS, CHAT)
            self._template = TemplateProcess(reader.template)

    @property
    def summary(self) -> str:
        return f"{super().summary}, with a context of {self.context:,} tokens"

    def close(self) -> None:
        if self._template:
            self._template.close()

    def batcher(self, net: Net, may_shrink: bool) -> "GeneratorBatcher":
        context, habits = self.context, Habits.read(self.reader.description.habits)
        while True:
            # Whisper's task may add a token to the start of its text.
            cells = self._beams * context + (TRANSCRIPTIONS in self.uses)
            try:
                engine = TextEngine(net, cells, source=self._largest_source(context), habits=habits)
            except CapacityError:
                if self._is_context_fixed or not may_shrink or context // 2 < _LEAST_CONTEXT:
                    raise
                context //= 2
            else:
                self.context = min(self.context, context)
                return GeneratorBatcher(self.reader, engine)

    def _largest_source(self, context: int) -> Arrays:
        reader, settings = self.reader, self.reader.description.sound
        if not reader.model.source:
            return {}
        given: Any = [self.tokenizer.pad_id] * self._source_tokens(context)
        if settings:
            silence = np.zeros(_SOUND_SECONDS * settings["sampling_rate"], np.float32)
            given = sound.features({"silence": silence}, settings).parts[0]
        return reader.read(given, 1)[0].source

    def _source_tokens(self, context: int) -> int:
        return min(self.tokenizer.max_length or context, context)

    def chat_prompt(self, messages: Sequence[Any], most: int | None) -> Prompt:
        assert self._template
        [text] = self._template.render([list(map(checked_message, messages))])
        refuse_far_too_long(text, self.context, "messages")
        ids = self.tokenizer.ids(text, marks=False)
        return Prompt(ids, {}, self._fitted(len(ids), most, "messages"), as_text=True, is_chat=True)

    def plain_prompt(self, given: str | list[int], most: int) -> Prompt:
        if isinstance(given, str):
            refuse_far_too_long(given, self.context, "prompt")
        ids = self.tokenizer.ids(given) if isinstance(given, str) else given
        if not ids:
            raise HttpError(400, "invalid_value", "prompt is empty. Give it a text.", "prompt")
        if not self.reader.model.source:
            return Prompt(ids, {}, self._fitted(len(ids), most, "prompt"), as_text=True)
        if len(ids) > (limit := self._source_tokens(self.context)):
            message = f"prompt has {len(ids):,} tokens, and the model takes {limit:,}. Shorten it."
            raise too_long(message, "prompt")
        [prompt] = self.reader.read(given, self._fitted(len(self.reader.start), most, "prompt"))
        return prompt._replace(as_text=True)

    def sound_prompts(self, path: Path) -> list[Prompt]:
        """Return one prompt, or one for each window if the model has no timestamps to follow."""
        most = self._fitted(len(self.reader.start), None, "file")
        return [prompt._replace(most=most) for prompt in self.reader.read(path, None)]

    def _fitted(self, length: int, most: int | None, param: str) -> int:
        """Return the most new tokens. The model never reads the last, so that takes no room."""
        room = self.context - length + 1
        if max(most or 0, 1) > room:
            remedy = f", or ask for at most {room:,} new tokens" if room > 0 else ""
            raise too_long(
                f"The model's maximum context length is {self.context:,} tokens here, and {param} "
                f"has {length:,}. Shorten it{remedy}.",
                param,
            )
        return room if most is None else most


@dataclass
class _Attempt:
    """A job's text on this board."""

    answer: Answer | Transcript
    first_text: Text
    pieces: int = 0

    @property
    def text(self) -> Text:
        return self.answer.text if isinstance(self.answer, Transcript) else self.first_text


class GeneratorBatcher(Batcher[GeneratorJob]):
    """Jobs join and leave the engine between its steps."""

    def __init__(self, reader: PromptReader, engine: TextEngine) -> None:
        super().__init__()
        self._reader, self._engine = reader, engine
        self._attempts: dict[GeneratorJob, _Attempt] = {}

    def has_room_for(self, job: GeneratorJob) -> bool:
        return self._engine.would_start(job.request)

    def add(self, job: GeneratorJob) -> None:
        if job.request.settings.timestamps:
            transcript = Transcript(
                self._engine, job.request, job.prompt, self._reader, job.options
            )
            self._attempts[job] = _Attempt(transcript, transcript.text)
        else:
            text = self._engine.add(job.request)
            answer = Answer(text, job.prompt, self._reader.tokenizer, job.options)
            self._attempts[job] = _Attempt(answer, text)
        super().add(job)

    def remove(self, job: GeneratorJob) -> None:
        super().remove(job)
        self._engine.cancel(self._attempts.pop(job).text)

    def step(self) -> None:
        self._engine.step()
        for job in list(self.jobs):
            self._follow(job, self._attempts[job])

    def _follow(self, job: GeneratorJob, attempt: _Attempt) -> None:
        answer = attempt.answer
        for piece in answer.new_pieces():
            attempt.pieces += 1
            # A board that was lost may have given the first pieces already.
            if attempt.pieces > len(job.pieces):
                job.pieces.append(piece)
                if job.streams:
                    job.give(piece)
        if answer.stop_reason:
            job.tokens, job.stop_reason = answer.tokens, answer.stop_reason
            job.opening, job.segments = attempt.text.prompt, answer.segments
            job.finish()
            self.remove(job)
        elif error := attempt.text.error:
            job.fail(error)
            self.remove(job)
