"""A recording as segments with times. Each window starts where the last segment ended."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from matloom.data.speech import FRAMES_A_SECOND, frames_of
from matloom.data.subtitles import Cue
from matloom.host.generate.engine import TextEngine
from matloom.host.generate.sampling import ENDED, LENGTH
from matloom.host.generate.texts import TextRequest

from .answers import StopStrings
from .generate_options import Options
from .prompts import Prompt, PromptReader


class Transcript:
    """As an `Answer`, which adds a text to the engine for each window. A piece is a segment."""

    def __init__(
        self,
        engine: TextEngine,
        request: TextRequest,
        prompt: Prompt,
        reader: PromptReader,
        options: Options,
    ) -> None:
        """`request` is that of the first window."""
        #: The text of the latest window.
        self.text = engine.add(request)
        self.tokens, self.stop_reason = 0, self.text.stop_reason
        self.segments: list[Cue] = []
        #: The segments' tokens with their timestamps, which start again in each window.
        self.ids: list[int] = []
        self._engine, self._recording = engine, prompt.source
        #: The frames that hold sound. A short recording's others are padding.
        self._frames = frames_of(prompt.source)
        if prompt.seconds is not None:
            self._frames = min(self._frames, math.ceil(prompt.seconds * FRAMES_A_SECOND))
        self._speech, self._tokenizer = reader.speech, reader.tokenizer
        self._stops = StopStrings(options.stop_strings)
        #: The segments that a stop string may yet cut, and as much of their text as is safe.
        self._unsure: deque[Cue] = deque()
        self._safe_text = ""
        #: The frame at which the window starts.
        self._start = 0
        self._has_lost_words = False

    def new_pieces(self) -> Iterator[Any]:
        text, speech = self.text, self._speech
        if text.stop_reason is None or text.error:
            return
        self.tokens += len(text.tokens)
        frames = min(self._frames - self._start, speech.window_frames)
        tokens = text.tokens[:-1] if text.stop_reason == ENDED else text.tokens
        found, settled = speech.segments(tokens, frames)
        self._has_lost_words |= text.stop_reason == LENGTH and settled == frames
        # As in transformers, the timestamp after them shows that a window ended within a segment.
        self.ids += tokens[: sum(len(ids) for _, _, ids in found) + 1]
        for start, end, ids in found:
            yield from self._pieces(self._start + start, self._start + end, ids)
            if self._stops.is_found:
                break

        self._start += settled
        if self._stops.is_found or self._start >= self._frames:
            if not self._stops.is_found:
                yield from self._release(self._stops.before("", is_last=True))
            self.stop_reason = LENGTH if self._has_lost_words else ENDED
            return
        # The language that the first window found holds for all.
        window = speech.window(self._recording, self._start)
        self.text = self._engine.add(text.request._replace(ids=text.prompt, source=window))

    def _pieces(self, start: int, end: int, ids: list[int]) -> Iterator[Any]:
        """With no tokenizer, a segment's ids stand for its text."""
        assert self._speech.first_timestamp
        words = [token for token in ids if token < self._speech.first_timestamp]
        times = start / FRAMES_A_SECOND, end / FRAMES_A_SECOND
        if self._tokenizer is None:
            self.segments.append(Cue(*times, " ".join(map(str, words))))
            yield from words
        else:
            self._unsure.append(Cue(*times, said := self._tokenizer.text(words)))
            yield from self._release(self._stops.before(said, is_last=False))

    def _release(self, safe: str) -> Iterator[str]:
        """Give out the segments that this further text completes, or that a stop string ends."""
        self._safe_text += safe
        while self._unsure:
            whole = self._unsure[0].text
            is_cut = self._stops.is_found and self._safe_text
            if len(whole) > len(self._safe_text) and not is_cut:
                return
            said, self._safe_text = self._safe_text[: len(whole)], self._safe_text[len(whole) :]
            self.segments.append(self._unsure.popleft()._replace(text=said))
            if said:
                yield said
