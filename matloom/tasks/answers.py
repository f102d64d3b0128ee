"""An engine's tokens as a user gets them: pieces of text up to any stop string, or else ids."""

from collections.abc import Iterator, Sequence
from typing import Any

from matloom.data.subtitles import Cue
from matloom.data.text import Tokenizer
from matloom.host.generate.sampling import ENDED
from matloom.host.generate.texts import Text

from .generate_options import Options
from .prompts import Prompt


class Answer:
    """Follows one text. It can stop before the text does, which should then be cancelled."""

    def __init__(
        self, text: Text, prompt: Prompt, tokenizer: Tokenizer | None, options: Options
    ) -> None:
        #: How many of the text's tokens have been given out, and why no more will be.
        self.tokens, self.stop_reason = 0, text.stop_reason
        #: Only a `Transcript` has any.
        self.segments: list[Cue] = []
        self._text, self._stops = text, StopStrings(options.stop_strings)
        self._stream, self._hidden = None, text.request.settings.eos_token_id
        #: Special tokens never show in the text, so stop strings could not find them there.
        self._stop_tokens: set[int] = set()
        if prompt.as_text and tokenizer:
            self._stop_tokens = tokenizer.special_ids_of(options.stop_strings)
            # An answer is a text of its own, and does not go on from the prompt's last word.
            self._stream = tokenizer.stream([] if prompt.is_chat or prompt.source else prompt.ids)
            # As in transformers, the model's own end is in its text unless it is a special token.
            self._hidden = options.stop_ids or ()

    def new_pieces(self) -> Iterator[Any]:
        """Yield what the user gets for the tokens that have come since the last call."""
        text = self._text
        while self.stop_reason is None and self.tokens < len(text.tokens):
            token = text.tokens[self.tokens]
            self.tokens += 1
            is_newest = self.tokens == len(text.tokens)
            reason = text.stop_reason if is_newest and not text.error else None
            reason = ENDED if token in self._stop_tokens else reason
            piece = self._piece(token, is_last=reason is not None)
            self.stop_reason = ENDED if self._stops.is_found else reason
            if piece not in (None, ""):
                yield piece

    def _piece(self, token: int, is_last: bool) -> Any:
        if self._stream is None:
            return None if token in self._hidden else token
        piece = "" if token in self._hidden else self._stream.add(token)
        return self._stops.before(piece + self._stream.finish() if is_last else piece, is_last)


class StopStrings:
    """Lets text through up to the first of some strings, which may span several pieces."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.is_found = False
        self._strings, self._held = strings, ""

    def before(self, piece: str, is_last: bool) -> str:
        """Return the text that is now sure to come before any of the strings."""
        text = self._held + piece
        if starts := [text.index(string) for string in self._strings if string in text]:
            self.is_found = True
            return text[: min(starts)]
        unsure = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in self._strings))
        sure = len(text) if is_last else next(unsure, len(text))
        self._held = text[sure:]
        return text[:sure]
