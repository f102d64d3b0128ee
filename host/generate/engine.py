"""Generating many texts at once. They join and leave between steps."""

import heapq
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, repeat

import numpy as np

from matloom.spec.core.stream import ceil_div
from matloom.spec.model.language import LanguageModel
from matloom.spec.model.signature import Arrays
from matloom.support.errors import CapacityError, MatloomError, RangeError, SaturationWarning

from ..driver import Net, Session
from .cache import PAGE, EncoderInput, Entry, KVCache, TokenSequence
from .decoder import Decoder, Prediction, SuspectLogits
from .drafts import Drafter, Guess, Habits
from .incremental import PassShape
from .passes import MOST_ROWS, ROW_COUNTS, PassRow, padded_rows, window_over
from .sampling import Choices
from .sizing import MOST_TEXTS, decoder_for
from .steps import Steps
from .texts import Opening, Running, Text, TextRequest
from .whole_texts import whole_text_step

#: The most guesses for one text in one step.
_MOST_GUESSES = 15
#: The share by which guesses must gain more, if their pass needs a new program.
_NEW_SHAPE_COST = 0.03
#: Past 16 rows a pass grows dearer for all of its texts, and a batch lasts as long as its slowest
#: text. So further guesses need this chance. With any chance, drafts slowed 16 open-ended texts.
_LIKELY = 0.6
#: The best tokens after each row are remembered as the model's habits: at most so many.
_HABITS_OF_A_ROW = 4

Predictions = Mapping[TokenSequence, Prediction]


class TextEngine:
    """Generates the texts that are added to it, each with the tokens that it would get alone.

        engine = TextEngine(net, tokens=1024)
        text = engine.add(TextRequest(ids, most=100))
        while engine.is_busy:
            for text in engine.step():
                print(text.tokens, text.stop_reason)

    A step reads a part of any new prompts, and takes each other text on by a token or more. Texts
    wait for their turn while the cache is full. One thread at a time may use an engine, and other
    calls may use the core between its steps. `net.stats` adds up its work.
    """

    def __init__(
        self,
        net: Net,
        tokens: int,
        texts: int = MOST_TEXTS,
        source: Arrays | None = None,
        cache: bool = True,
        habits: Habits | None = None,
    ) -> None:
        """Make room for one text of `tokens` cells, and for up to `texts` as the memory allows.

        `source` is the encoder's largest input, if there is an encoder. With no `cache`, each token
        computes its whole text. `habits` is what drafts start from.
        """
        self.habits = habits or Habits()
        self._net, self._session = net, Session(net)
        self._model = LanguageModel(net.bundle.graph)
        self._most_texts = min(texts, MOST_TEXTS)
        self._decoder: Decoder | None = None
        if cache:
            steps = Steps(self._model, source)
            self._decoder = decoder_for(self._session, steps, tokens, texts, source or {})
        self._cache = self._decoder.cache if self._decoder else KVCache(tokens * self._most_texts)
        self._waiting: deque[tuple[Text, EncoderInput]] = deque()
        self._running: list[Running] = []
        #: The sequence of the last text to finish, for a next turn that starts with its tokens.
        self._finished: TokenSequence | None = None
        #: The token that the model last picked to start a text with, such as a language.
        self._last_pick: int | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def has_room_for(self, request: TextRequest, texts: int = 1) -> bool:
        """Tell whether so many texts like this one could run at once."""
        pages = ceil_div(self._source(request).length, PAGE)
        fits = texts * request.cells <= self._cache.capacity and texts <= self._most_texts
        return fits and texts * pages <= self._cache.source_pages

    def would_start(self, request: TextRequest) -> bool:
        """Tell whether a text could run beside all those that the engine has, and need not wait."""
        requests = [request, *(text.request for text, _ in self._waiting)]
        requests += [running.text.request for running in self._running]
        pages = sum(ceil_div(self._source(each).length, PAGE) for each in requests)
        fits = sum(each.cells for each in requests) <= self._cache.capacity
        return fits and len(requests) <= self._most_texts and pages <= self._cache.source_pages

    def add(self, request: TextRequest) -> Text:
        """Queue a text. A request that could never run is refused here, and harms no other."""
        if not (request.ids or request.settings.decoder_start):
            raise MatloomError("The prompt is empty. Give at least one token.")
        if not self.has_room_for(request):
            raise CapacityError(
                f"The text may need {request.cells:,} tokens of a cache that has "
                f"{self._cache.capacity:,}, or its encoder's input is too long. Shorten it, or ask "
                "for fewer tokens."
            )
        text = Text(request)
        longest = len(request.ids or request.settings.decoder_start) + request.most - 1
        if longest > (self._model.longest or longest):
            raise MatloomError(
                f"The model takes {self._model.longest:,} tokens, and the text may reach "
                f"{longest:,}. Shorten it, or ask for fewer tokens."
            )
        if self._decoder:
            self._decoder.steps.check(text.search.hypotheses[0], request.source or {})
        if text.stop_reason is None:
            self._waiting.append((text, self._source(request)))
        return text

    def cancel(self, text: Text) -> None:
        """Stop a text, and give its room to others. One that has stopped stays as it is."""
        text.is_cancelled = True
        self._waiting = deque(each for each in self._waiting if each[0] is not text)
        self._retire()

    def cancel_all(self) -> None:
        for text in [text for text, _ in self._waiting] + [each.text for each in self._running]:
            text.is_cancelled = True
        self._waiting.clear()
        self._retire()

    def restart_stats(self) -> None:
        """Let `net.stats` count from here on."""
        self._session = Session(self._net)

    def step(self) -> list[Text]:
        """Take the texts on. Return those that got tokens or stopped.

        If it raises, as it does when the link fails, the texts are as they were, and can go on.
        """
        for running in self._running:
            running.rewind()
        self._admit()
        if not (entries := self._entries()):
            return []
        entries += self._guessed_openings(entries)
        predictions = self._predict([*entries, *self._drafts(entries)])
        before = [(running.text, len(running.text.tokens)) for running in self._running]
        for running in self._running:
            if running.sequences[0] in predictions:
                self._advance(running, predictions)
        self._retire()
        return [text for text, count in before if text.stop_reason or len(text.tokens) > count]

    def _source(self, request: TextRequest) -> EncoderInput:
        inputs = request.source or {}
        return EncoderInput(
            inputs, self._decoder.steps.source_length(inputs) if self._decoder else 0
        )

    def _admit(self) -> None:
        """Start the texts that are sure of their cells, in the order in which they came."""
        while self._waiting and len(self._running) < self._most_texts:
            text, source = self._waiting[0]
            promised = sum(running.text.request.cells for running in self._running)
            if promised + text.request.cells > self._cache.capacity:
                break
            if not self._cache.has_room_for(source):
                break
            self._waiting.popleft()
            sequence, self._finished = self._finished, None
            if sequence is None:
                sequence = self._cache.new(source if source.inputs else None)
            ids = text.search.hypotheses[0]
            self._cache.cut(sequence, _shared_length(self._cache.tokens_of(sequence), ids[:-1]))
            drafter = Drafter(self.habits) if text.request.drafts and self._decoder else None
            self._running.append(Running(text, self._cache, sequence, drafter))

    def _retire(self) -> None:
        stopped = [running for running in self._running if running.text.stop_reason]
        self._running = [running for running in self._running if running not in stopped]
        # Beside other texts, a finished one would widen the window that they attend over.
        if stopped and not (self._running or self._model.source) and stopped[-1].sequences:
            self._finished = self._cache.copy(stopped[-1].sequences[0])
        for running in stopped:
            running.leave()

    def _entries(self) -> list[Entry]:
        """List each text's last token, and only a part of new prompts, so that none waits long."""
        entries: list[Entry] = []
        listed: dict[TokenSequence, list[int]] = {}
        budget = MOST_ROWS if self._decoder else self._cache.capacity
        for running in sorted(self._running, key=lambda each: each.unread > 0):
            sequence, ids = running.sequences[0], running.text.search.hypotheses[0]
            parent, start = None, len(sequence)
            if start == 0:
                parent, start = self._worth_sharing(ids, listed)
            most = budget - len(entries) if running.unread else 1
            if own := list(running.entries(start, most)):
                entries += [own[0]._replace(branches_from=parent), *own[1:]]
                listed[sequence] = ids[: own[-1].position + 1]
        return entries

    def _worth_sharing(
        self, ids: list[int], others: Mapping[TokenSequence, list[int]]
    ) -> tuple[TokenSequence | None, int]:
        """Return a sequence that a new prompt should start from, and how many tokens it takes."""
        if self._decoder is None or self._model.source or not others:
            return None, 0
        lengths = {other: _shared_length(known, ids[:-1]) for other, known in others.items()}
        parent = max(lengths, key=lengths.__getitem__)
        rest, cycles = len(ids) - lengths[parent], self._decoder.costs.cycles
        # The rest of the prompt then attends over all the cells that lie between.
        between = max(self._cache.end, sum(map(len, others.values())))
        sharing = PassShape(rest, 1, range(between + rest))
        alone = PassShape(len(ids), 1, range(len(ids)))
        return (parent, lengths[parent]) if cycles(sharing) < cycles(alone) else (None, 0)

    def _guessed_openings(self, entries: Sequence[Entry]) -> list[Entry]:
        """If Whisper finds the language that is guessed, one pass also gives its first token."""
        if self._decoder is None or self._decoder.most_rows_with_logits == 1:
            return []
        asking = {entry.sequence for entry in entries if entry.best}
        texts = (running for running in self._running if running.sequences[0] in asking)
        return [entry for running in texts for entry in running.guessed_opening(self._last_pick)]

    def _drafts(self, entries: Sequence[Entry]) -> list[Entry]:
        """List the guesses that are expected to save more time than they take."""
        decoder, cache, rows = self._decoder, self._cache, len(entries)
        if decoder is None or not all(entry.best for entry in entries):
            return []
        spare = min(decoder.most_rows_with_logits, cache.capacity - cache.used) - rows
        each = (zip(self._guesses(running), repeat(running)) for running in self._running)
        merged = heapq.merge(*each, key=lambda pair: -pair[0].chance)
        guesses = list(islice(merged, max(spare, 0)))
        while rows + len(guesses) > ROW_COUNTS[-1] and guesses and guesses[-1][0].chance < _LIKELY:
            guesses.pop()
        chances = (guess.chance for guess, _ in guesses)
        tokens = list(accumulate(chances, initial=len(self._running)))
        sources = range(sum(running.sequences[0].source.length for running in self._running))

        def speed(count: int) -> float:
            window = window_over(0, max(cache.end, cache.used + rows + count), cache.capacity)
            padded = padded_rows(rows + count)
            cycles = decoder.costs.cycles(PassShape(padded, padded, window, sources))
            # Scheduling takes the host's time, so a shape that has a program is preferred.
            is_new = (padded, padded, window) not in decoder.shapes_run
            return tokens[count] / (cycles * (1 + _NEW_SHAPE_COST * is_new * (count > 0)))

        count = max(range(len(guesses) + 1), key=speed)
        return [running.entry_of(guess) for guess, running in guesses[:count]]

    def _guesses(self, running: Running) -> Iterator[Guess]:
        assert self._decoder
        steps, text, sequence = self._decoder.steps, running.text, running.sequences[0]
        ids, depth = text.search.hypotheses[0], text.request.most - len(text.tokens) - 1
        depth = min(depth, _MOST_GUESSES)
        if not (running.drafter and depth and steps.are_alike(len(ids), len(ids) + depth)):
            return
        # The host measures every row of a suspect text, which takes far longer than a pass.
        if not self._decoder.is_suspect(PassRow(sequence, len(sequence) - 1)):
            yield from islice(running.drafter.guesses(ids, depth), _MOST_GUESSES)

    def _predict(self, entries: Sequence[Entry]) -> Predictions:
        with self._session.turn(self._decoder.workspace if self._decoder else None):
            if self._decoder:
                found = self._decoder.step(entries)
            else:
                found = whole_text_step(self._session, self._model, self._cache, entries)
        if self._model.ends_in_softmax:
            found = [each._replace(choices=_logarithms(each.choices)) for each in found]
        return dict(zip((entry.sequence for entry in entries if entry.best), found, strict=True))

    def _advance(self, running: Running, predictions: Predictions) -> None:
        """Choose a text's next token, and one more for each guess that proves right."""
        text, drafter, sequences = running.text, running.drafter, running.sequences
        ids = list(text.search.hypotheses[0])
        path: tuple[int, ...] = ()
        while self._is_right(text, [predictions[sequence].suspect for sequence in sequences]):
            was_opening = isinstance(text.search, Opening)
            parents = text.extend([predictions[sequence].choices for sequence in sequences])
            sequences = [sequences[parent] for parent in parents]
            if drafter:
                drafter.observe([*ids, *path], text.tokens[-1])
            if text.stop_reason:
                break
            known, path = len(path), tuple(text.search.hypotheses[0][len(ids) :])
            if was_opening:
                self._last_pick = path[known]
            if path not in running.guessed:
                break
            sequences = [running.guessed[path]]
        if drafter:
            for guess, sequence in [((), running.sequences[0]), *running.guessed.items()]:
                self._learn([*ids, *guess], predictions[sequence].choices)
        running.go_on_from(sequences)

    def _learn(self, ids: list[int], choices: Choices) -> None:
        tokens, logits = (column[:_HABITS_OF_A_ROW] for column in choices)
        odds = np.exp(logits - logits[0])
        self.habits.learn(ids, tokens.tolist(), (odds / odds.sum()).tolist())

    def _is_right(self, text: Text, suspects: Sequence[SuspectLogits | None]) -> bool:
        """Fail a text whose logits are measured to be wrong, or else warn of it once."""
        referee, number = self._session.referee, text.request.number
        for suspect in filter(None, suspects):
            ratios = referee.of_logits(suspect.expected, suspect.found)
            if not text.was_warned_of and (
                wrong := referee.wrong([number], ratios, [suspect.cause])
            ):
                try:
                    referee.report(wrong, {number: suspect.found})
                except (RangeError, SaturationWarning) as error:
                    text.error = error
                    return False
                text.was_warned_of = True
        return True


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _logarithms(choices: Choices) -> Choices:
    tokens, shares = choices
    return tokens, np.log(np.maximum(shares, np.finfo(np.float32).tiny))
