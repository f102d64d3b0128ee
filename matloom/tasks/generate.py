"""`generate`: a language model's continuation of a prompt, or its answer, streamed."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from matloom.data.subtitles import Cue
from matloom.host.driver import Net
from matloom.host.generate.drafts import Habits
from matloom.host.generate.engine import TextEngine
from matloom.host.generate.sampling import ENDED, LENGTH
from matloom.host.generate.sizing import MOST_TEXTS
from matloom.host.generate.texts import TextRequest
from matloom.support.errors import MatloomError

from .answers import Answer
from .generate_options import Options, whole_number
from .prompts import Prompt, PromptReader, count_answers
from .transcripts import Transcript

#: A conversation's cache has room for so many times its first turn, if memory allows.
_GROWTH = 4


def generate(
    net: Net,
    prompt: Any,
    max_new_tokens: int | None = None,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int | None = None,
    stop: Collection[int | str] | str | None = None,
    cache: bool = True,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    num_beams: int | None = None,
    drafts: bool = True,
    tools: Sequence[Mapping[str, Any]] | None = None,
    language: str | None = None,
    task: str | None = None,
    timestamps: bool | None = None,
) -> "TokenStream":
    """Yield what follows `prompt`: pieces of text for a string, or ids for a sequence of ids.

    A list of messages, each a dict with a "role" and a "content", goes through the model's chat
    template, with any `tools`. For an encoder-decoder model the prompt is the encoder's input:
    text, ids, an array, or the `pathlib.Path` of a file such as a recording. Unless
    `max_new_tokens` is given, these answers have up to 256 tokens, and a plain continuation has 32.
    Each window of a long recording has as many as Whisper has room for.

    A `temperature` of 0 takes the best token; above 0 it samples from the `top_k` best, and of
    those the fewest whose probability reaches `top_p`. A `repetition_penalty` above 1 lowers the
    tokens that the text has already. `num_beams` above 1 is beam search, whose text comes all at
    once. A token or a string in `stop` ends the text.

    With `cache`, keys and values stay on the core, from one turn of a chat to the next too. With
    `drafts`, a pass also checks guesses of the tokens after the next. Neither changes any token.
    `net.stats` adds up the work so far.

    Whisper takes a `language`, such as "fr", and a `task`, "transcribe" or "translate". With
    `timestamps`, each piece is a segment, and the iterator's `segments` has their times.

    A bundle of a Hugging Face model follows its generation_config.json, which also gives the
    defaults. With any other, `top_k` is 40 and text ends at the tokenizer's special tokens.

    The iterator counts its `tokens`. At its end, its `stop_reason` is "end" or "length".
    """
    sampling = temperature, top_k, top_p, repetition_penalty, seed
    options = Options(*sampling, stop, cache, num_beams, drafts, language, task, timestamps)
    reader = _reader(net, tools)
    prompts = reader.read(prompt, _most(max_new_tokens))
    if (count := count_answers(prompts)) > 1:
        raise MatloomError(
            f"{prompt} holds {count:,} inputs, and generate gives one text. For a text for each, "
            "call generate_all."
        )
    return TokenStream(Generation(net, reader, prompts, options))


def generate_all(
    net: Net,
    prompts: Any,
    max_new_tokens: int | None = None,
    *,
    chat: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    **options: Any,
) -> list["Generated"]:
    """Return what follows each of several prompts, which share each pass over the weights.

    `prompts` is a list of what `generate` takes, or the `pathlib.Path` of a file of texts or of a
    folder of recordings. With `chat`, each text is a user's message. The other options are those
    of `generate`.
    """
    choices = Options(**options)
    reader = _reader(net, tools)
    read = reader.read_all(prompts, _most(max_new_tokens), chat)
    return Generation(net, reader, read, choices).complete()


def _reader(net: Net, tools: Any) -> PromptReader:
    if not isinstance(net, Net):
        raise MatloomError(
            f"generate takes a Net, not {type(net).__name__}. Get one from `device.load(bundle)`."
        )
    return PromptReader(net.bundle, tools=tools)


def _most(max_new_tokens: int | None) -> int | None:
    return (
        None if max_new_tokens is None else whole_number("max_new_tokens", max_new_tokens, least=0)
    )


@dataclass(frozen=True)
class Generated:
    """What followed one prompt."""

    #: Text, or a list of ids if the prompt was ids.
    text: str | list[int]
    #: How many tokens were generated, and why no more: "end" or "length".
    tokens: int
    stop_reason: str | None
    #: The name of the file that the encoder read, or the place of a text in it, such as "line 3".
    name: str | None = None
    #: With timestamps: each segment's `start`, `end` and `text`.
    segments: tuple[Cue, ...] = ()


class Generation:
    """The texts of some prompts. Iterating yields a prompt's number, and a piece of its text."""

    def __init__(
        self,
        net: Net,
        reader: PromptReader,
        prompts: Sequence[Prompt],
        options: Options,
        seeds: Sequence[int] = (),
    ) -> None:
        """With `seeds`, each prompt has its own in place of that of the options."""
        self._net, self._prompts, self._keeps_engine = net, prompts, options.cache
        requests = [
            options.request(reader, prompt, number) for number, prompt in enumerate(prompts)
        ]
        for number, seed in enumerate(seeds):
            requests[number] = requests[number]._replace(seed=seed)
        self._engine = _engine_for(net, reader, requests, prompts[0].is_chat, options.cache)
        self._answers = [
            Transcript(self._engine, request, prompt, reader, options)
            if request.settings.timestamps
            else Answer(self._engine.add(request), prompt, reader.tokenizer, options)
            for request, prompt in zip(requests, prompts, strict=True)
        ]

    @property
    def tokens(self) -> int:
        return sum(answer.tokens for answer in self._answers)

    @property
    def stop_reason(self) -> str | None:
        """None until all texts have stopped, and then LENGTH if any was cut short."""
        return _joined_reason(self._answers)

    @property
    def segments(self) -> list[Cue]:
        return [segment for answer in self._answers for segment in answer.segments]

    def timed_ids(self, number: int) -> list[int] | None:
        """Return `Transcript.ids` for a prompt that is answered with timestamps."""
        answer = self._answers[number]
        return answer.ids if isinstance(answer, Transcript) else None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        try:
            yield from self._pieces()
        finally:
            # A reader who stops early leaves the cache to the next generation too.
            self._engine.cancel_all()
            if self._keeps_engine:
                self._net.kept = self._engine

    def _pieces(self) -> Iterator[tuple[int, Any]]:
        engine, answers = self._engine, self._answers
        while engine.is_busy:
            for text in engine.step():
                answer = answers[text.request.number]
                for piece in answer.new_pieces():
                    yield text.request.number, piece
                if answer.stop_reason:
                    engine.cancel(text)
                elif text.error:
                    # With drafts, the step that failed may have given right tokens first.
                    raise text.error

    def in_order(self) -> Iterator[tuple[int, Any]]:
        """Yield the same, and hold a text's pieces back until all texts before it have stopped."""
        held: list[list[Any]] = [[] for _ in self._answers]
        current = 0
        for number, piece in self:
            held[number].append(piece)
            while True:
                yield from ((current, each) for each in held[current])
                held[current].clear()
                if current == len(held) - 1 or self._answers[current].stop_reason is None:
                    break
                current += 1
        yield from ((number, piece) for number, pieces in enumerate(held) for piece in pieces)

    def complete(self, progress: Callable[[int], object] | None = None) -> list[Generated]:
        """Generate every text to its end. `progress` is told the number of tokens so far."""
        pieces: list[list[Any]] = [[] for _ in self._prompts]
        for number, piece in self:
            pieces[number].append(piece)
            if progress:
                progress(self.tokens)
        starts = [number for number, prompt in enumerate(self._prompts) if not prompt.continues]
        results = []
        for start, end in pairwise([*starts, len(self._prompts)]):
            prompt, answers = self._prompts[start], self._answers[start:end]
            joined = list(_joined((n, piece) for n in range(start, end) for piece in pieces[n]))
            text = "".join(joined) if prompt.as_text else joined
            tokens = sum(answer.tokens for answer in answers)
            segments = tuple(segment for answer in answers for segment in answer.segments)
            results.append(Generated(text, tokens, _joined_reason(answers), prompt.name, segments))
        return results


def _joined_reason(answers: Sequence[Answer | Transcript]) -> str | None:
    reasons = [answer.stop_reason for answer in answers]
    return None if None in reasons else LENGTH if LENGTH in reasons else ENDED


def _engine_for(
    net: Net, reader: PromptReader, requests: Sequence[TextRequest], is_chat: bool, cache: bool
) -> TextEngine:
    """Take the engine that the net's last generation left, if its cache is large enough."""
    sources = (request.source or {} for request in requests)
    source = max(sources, key=lambda inputs: sum(array.size for array in inputs.values()))
    largest = max(requests, key=lambda request: request.cells)._replace(source=source)
    texts = min(len(requests), MOST_TEXTS)
    if not cache:
        return TextEngine(net, largest.cells, 1, source, cache=False)
    kept: TextEngine | None = net.kept
    net.kept = None
    if kept and kept.has_room_for(largest, texts):
        kept.restart_stats()
        return kept
    habits = kept.habits if kept else Habits.read(reader.description.habits)
    return TextEngine(net, largest.cells, max(texts, _GROWTH * is_chat), source, habits=habits)


class TokenStream(Generator[Any, None, None]):
    """What `generate` returns. The samples of an encoder's input follow one another."""

    def __init__(self, generation: Generation) -> None:
        self._generation, self._pieces = generation, _joined(generation.in_order())

    @property
    def tokens(self) -> int:
        """How many tokens have been generated, with any that ended the text."""
        return self._generation.tokens

    @property
    def stop_reason(self) -> str | None:
        """Why the text stopped: "end" at a token that ends it, "length" at the most tokens."""
        return self._generation.stop_reason

    @property
    def segments(self) -> list[Cue]:
        """With timestamps: the `start`, `end` and `text` of each segment so far."""
        return self._generation.segments

    def send(self, value: None) -> Any:
        return next(self._pieces)

    def throw(self, *error: Any) -> Any:
        return self._pieces.throw(*error)


def _joined(pieces: Iterable[tuple[int, Any]]) -> Generator[Any, None, None]:
    """Given each piece with its prompt's number, put a space between the texts of two."""
    last = None
    for number, piece in pieces:
        needs_space = last not in (None, number) and isinstance(piece, str)
        yield f" {piece}" if needs_space and not piece[:1].isspace() else piece
        last = number
