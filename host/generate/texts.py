"""One text of an engine: what was asked for, and its sequences in the cache."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from matloom.spec.model.signature import Arrays

from .beams import BeamSearch
from .cache import Entry, KVCache, TokenSequence
from .drafts import Drafter, Guess
from .sampling import Choices, Continuation
from .settings import EVERY_TOKEN, Settings


class TextRequest(NamedTuple):
    """A text to generate."""

    #: The prompt. With none, the text starts as the settings' `decoder_start` says.
    ids: Sequence[int]
    #: The most tokens to add.
    most: int
    settings: Settings = Settings()
    seed: int | None = None
    #: The encoder's inputs, for one sample.
    source: Arrays | None = None
    #: Whether guesses are checked beside each token. They change only the speed.
    drafts: bool = True
    #: What a `RangeError` calls it.
    number: int = 0

    @property
    def cells(self) -> int:
        """The most cells of the cache that it can need at once."""
        start = len(self.ids or self.settings.decoder_start)
        return start + self.settings.num_beams * max(self.most - 1, 0)


class Search(Protocol):
    """A way to choose tokens. It has some *hypotheses*: lists of ids that it would go on from."""

    #: The new tokens that are final, with any that ended the text.
    settled: list[int]
    stop_reason: str | None

    @property
    def hypotheses(self) -> list[list[int]]: ...

    @property
    def best(self) -> int:
        """How many of the best tokens after each hypothesis `extend` needs."""

    def extend(self, choices: Sequence[Choices]) -> list[int]:
        """Add a token. Return, for each new hypothesis, the place of the one that it grew from."""


class Opening:
    """The tokens that a decoder starts with. The model picks some, such as a language."""

    best = EVERY_TOKEN

    def __init__(self, places: Sequence[Sequence[int]]) -> None:
        self.settled: list[int] = []
        self.stop_reason: str | None = None
        self.hypotheses = [[places[0][0]]]
        self.rest = list(places[1:])
        self._add_fixed_tokens()

    def extend(self, choices: Sequence[Choices]) -> list[int]:
        [(tokens, _)], allowed = choices, self.rest.pop(0)
        self.hypotheses[0] += tokens[np.isin(tokens, allowed)][:1].tolist() or allowed[:1]
        self._add_fixed_tokens()
        return [0]

    def guessed(self, usual: int | None) -> "Opening":
        """Return the opening as it will be if the model picks as it last did, or else its first."""
        allowed = self.rest[0]
        pick = usual if usual is not None and usual in allowed else min(allowed)
        return Opening([*([token] for token in self.hypotheses[0]), [pick], *self.rest[1:]])

    def _add_fixed_tokens(self) -> None:
        while self.rest and len(self.rest[0]) == 1:
            self.hypotheses[0] += self.rest.pop(0)


class Text:
    """What `TextEngine.add` returns. Its `tokens` grow until it has a `stop_reason`."""

    def __init__(self, request: TextRequest) -> None:
        self.request = request
        #: Why the text failed, if it did. The other texts go on.
        self.error: Exception | None = None
        #: The tokens that the new ones follow, once the model has picked any that it may.
        self.prompt = list(request.ids)
        #: The rest is the engine's.
        self.search: Search
        self._begin(request.ids)
        self.is_cancelled = self.was_warned_of = False

    @property
    def tokens(self) -> list[int]:
        """The new tokens, with any that ended the text. Those of beams all come at the end."""
        return self.search.settled

    @property
    def stop_reason(self) -> str | None:
        """None, or "end", "length", "error" or "cancelled"."""
        if self.error:
            return "error"
        return self.search.stop_reason or ("cancelled" if self.is_cancelled else None)

    def extend(self, choices: Sequence[Choices]) -> list[int]:
        parents = self.search.extend(choices)
        if isinstance(self.search, Opening) and not self.search.rest:
            self._begin(self.search.hypotheses[0])
        return parents

    def search_after(self, ids: Sequence[int]) -> Search:
        _, most, settings, seed, *_ = self.request
        kind = BeamSearch if settings.num_beams > 1 else Continuation
        return kind(ids, most, settings, seed)

    def _begin(self, ids: Sequence[int]) -> None:
        if not ids:
            self.search = opening = Opening(self.request.settings.decoder_start)
            if opening.rest and self.request.most:
                return
            ids = opening.hypotheses[0]
        self.prompt, self.search = list(ids), self.search_after(ids)


class Running:
    """A text that has a place in the cache: a sequence for each hypothesis, and for each guess."""

    def __init__(
        self, text: Text, cache: KVCache, sequence: TokenSequence, drafter: Drafter | None
    ) -> None:
        self.text, self.sequences, self._drafter = text, [sequence], drafter
        self._cache = cache
        #: The sequences of this step's guesses, by their paths.
        self.guessed: dict[tuple[int, ...], TokenSequence] = {}

    @property
    def drafter(self) -> Drafter | None:
        return self._drafter if isinstance(self.text.search, Continuation) else None

    @property
    def unread(self) -> int:
        """The tokens before a hypothesis's last that the cache lacks, as it lacks a new prompt."""
        return len(self.text.search.hypotheses[0]) - 1 - len(self.sequences[0])

    def rewind(self) -> None:
        """Drop the guesses, and whatever a step that failed has left."""
        while self.guessed:
            self._cache.free(self.guessed.popitem()[1])
        for sequence, ids in zip(self.sequences, self.text.search.hypotheses, strict=True):
            self._cache.cut(sequence, len(ids) - 1)

    def entries(self, start: int, most: int) -> Iterator[Entry]:
        """Yield some of each hypothesis's tokens, from a position on. Its last asks for logits."""
        search = self.text.search
        for sequence, ids in zip(self.sequences, search.hypotheses, strict=True):
            for position in range(start, min(len(ids), start + most)):
                best = search.best if position == len(ids) - 1 else 0
                yield Entry(sequence, position, ids[position], best)

    def entry_of(self, guess: Guess) -> Entry:
        search, path = self.text.search, guess.path
        parent = self.guessed[path[:-1]] if path[:-1] else self.sequences[0]
        self.guessed[path] = self._cache.new(parent.source)
        position = len(search.hypotheses[0]) - 1 + len(path)
        # A rule may lower one more token for each guess.
        best = search.best + len(path) * self.text.request.settings.lowers_repeats
        return Entry(self.guessed[path], position, path[-1], best, parent)

    def guessed_opening(self, usual: int | None) -> Iterator[Entry]:
        """Yield a guess of the token that the model picks, and the fixed ones after it."""
        if not (isinstance(search := self.text.search, Opening) and self.text.request.drafts):
            return
        start, opening = len(search.hypotheses[0]), search.guessed(usual)
        ids = opening.hypotheses[0]
        best = opening.best if opening.rest else self.text.search_after(ids).best
        sequence = self.guessed[tuple(ids[start:])] = self._cache.new(self.sequences[0].source)
        for position in range(start, len(ids)):
            parent = self.sequences[0] if position == start else None
            yield Entry(
                sequence, position, ids[position], best * (position == len(ids) - 1), parent
            )

    def go_on_from(self, parents: Sequence[TokenSequence]) -> None:
        """Give each hypothesis a copy of its parent's sequence, and free all others."""
        copies = [self._cache.copy(parent) for parent in parents]
        self.leave()
        self.sequences = copies

    def leave(self) -> None:
        for sequence in (*self.sequences, *self.guessed.values()):
            self._cache.free(sequence)
        self.sequences, self.guessed = [], {}
