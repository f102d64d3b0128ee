"""The special tokens of a Whisper model: its languages, its tasks and its timestamps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from matloom.support.errors import MatloomError

from .arrays import Array
from .limits import listing

#: Features come at this rate. A timestamp counts pairs of them.
FRAMES_A_SECOND, _FRAMES_A_TIMESTAMP = 100, 2

#: For each position that a decoder's text starts with, its token, or several to pick from.
Start = tuple[tuple[int, ...], ...]


class TimedTokens(NamedTuple):
    #: In frames, from the window's start.
    start: int
    end: int
    tokens: list[int]


def frames_of(features: Mapping[str, Array]) -> int:
    return int(next(iter(features.values())).shape[-1])


@dataclass(frozen=True)
class Speech:
    """The defaults describe a model that has none of these."""

    #: Tokens by name. A language has several names, such as "fr" and "french".
    languages: Mapping[str, int] = field(default_factory=dict)
    tasks: Mapping[str, int] = field(default_factory=dict)
    #: The token that asks for no timestamps.
    no_timestamps: int | None = None
    #: The token of time zero. Each later token is a later time.
    first_timestamp: int | None = None
    #: How many of those a window's first segment may start after.
    longest_silence: int | None = None
    window_frames: int = 0

    def start(
        self, usual: Start, language: str | None, task: str | None, timestamps: bool
    ) -> Start:
        """Return the tokens that the decoder starts with, as transformers chooses them."""
        if timestamps and not self.first_timestamp:
            raise _lacks("timestamps")
        if language is not None or task is not None:
            tasks = [place for place in usual[1:] if place[0] in self.tasks.values()]
            languages = [place for place in usual[1:] if place[0] in self.languages.values()]
            if language is not None:
                languages = [(_look_up("language", language, self.languages),)]
            if task is not None or (self.tasks and not tasks):
                tasks = [(_look_up("task", task or "transcribe", self.tasks),)]
            usual = (usual[0], *languages, *tasks)
        if self.no_timestamps is None:
            return usual
        others = tuple(place for place in usual if place != (self.no_timestamps,))
        return others if timestamps else (*others, (self.no_timestamps,))

    def window(self, features: Mapping[str, Array], start: int) -> dict[str, Array]:
        """Return the window that starts at a frame. Past the recording's end it has zeros."""
        parts = {name: x[..., start : start + self.window_frames] for name, x in features.items()}
        padding = 0, self.window_frames - frames_of(parts)
        return {name: np.pad(x, [(0, 0)] * (x.ndim - 1) + [padding]) for name, x in parts.items()}

    def segments(self, tokens: Sequence[int], frames: int) -> tuple[list[TimedTokens], int]:
        """Cut a window's answer where two timestamps meet. Also return the frames that it settles.

        If the window ends within a segment, that is left out, for the next window to start with.
        """
        assert self.first_timestamp
        times = [(token - self.first_timestamp) * _FRAMES_A_TIMESTAMP for token in tokens]
        is_time = [time >= 0 for time in times]
        cuts = [n for n in range(1, len(tokens)) if is_time[n - 1] and is_time[n]]
        if not cuts:
            last = next((time for time in reversed(times) if time >= 0), 0)
            return [TimedTokens(0, last or frames, list(tokens))], frames
        is_closed = is_time[-2:] == [False, True]
        spans = pairwise([0, *cuts, len(tokens)] if is_closed else [0, *cuts])
        found = [TimedTokens(times[a], times[b - 1], list(tokens[a:b])) for a, b in spans]
        # A window that settled nothing would come again for ever.
        return found, frames if is_closed else found[-1].end or frames


def _look_up(kind: str, name: object, tokens: Mapping[str, int]) -> int:
    if not tokens:
        raise _lacks(f"a choice of {kind}")
    key = str(name).lower().removeprefix("<|").removesuffix("|>")
    if key not in tokens:
        raise MatloomError(f"The model has no {kind} {name!r:.40}. It has {listing([*tokens])}.")
    return tokens[key]


def _lacks(what: str) -> MatloomError:
    return MatloomError(
        f"This bundle does not offer {what}. Only Whisper's models do, and those for English alone "
        "have no language or task. If this one should, export it again."
    )
