"""The tokenizer that a bundle carries."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matloom.support.errors import MatloomError

from .limits import listing, summary
from .text_stream import TextStream, tidied

#: Most tokens of one file, once every line is padded to the longest.
MAX_TOKENS = 1 << 28
_LINES_AT_ONCE = 1024
#: A tokenizer that was made for pairs puts a token before, between and after the two texts.
_MARKS_OF_A_PAIR = 3

#: One text, or a pair such as a query and a passage.
Sample = str | tuple[str, str]


@dataclass(frozen=True)
class Tokenizer:
    """All that it takes to turn text into a model's inputs, with only the `tokenizers` package."""

    #: The content of a tokenizer.json.
    definition: str
    #: Which of input_ids, token_type_ids and attention_mask the model takes.
    inputs: tuple[str, ...] = ("input_ids", "attention_mask")
    pad_id: int = 0
    #: Most tokens in a sample, if the model has a limit.
    max_length: int | None = None
    #: Whether a longer sample is cut to that, rather than refused, and which end of it goes.
    cuts: bool = False
    cut_side: str = "right"
    #: Text that goes before every sample.
    prefix: str = ""
    #: Whether a sample is a pair of texts, if the model's folder says.
    pairs: bool | None = None
    #: Whether a special token that a text spells out is read as ordinary characters.
    splits_special: bool = False
    #: Whether decoded text loses the spaces before punctuation and in English contractions.
    tidies_spaces: bool = False

    @property
    def reads_text(self) -> bool:
        """Whether the model takes text. A speech model only writes it."""
        return "input_ids" in self.inputs

    @property
    def takes_pairs(self) -> bool:
        """Whether the model is known to take pairs, or else its tokenizer marks two texts apart."""
        if self.pairs is not None:
            return self.pairs
        marks = self._backend.num_special_tokens_to_add(is_pair=True)
        return "token_type_ids" in self.inputs or marks >= _MARKS_OF_A_PAIR

    def encode(self, samples: Mapping[str, Sample], source: str) -> dict[str, NDArray[np.int64]]:
        """Tokenize samples, given by their places in `source`, such as "line 3"."""
        rows = self.rows(list(samples.values()), cut=False)
        lengths = dict(zip(samples, (row.shape[1] for row in rows), strict=True))
        too_long = [place for place, n in lengths.items() if n > (self.max_length or n)]
        if too_long and not self.cuts:
            raise MatloomError(
                f"{source}, {too_long[0]} has {lengths[too_long[0]]:,} tokens, and the model takes "
                f"at most {self.max_length:,}. Shorten the text or split it."
            )
        if too_long:
            warnings.warn(
                f"{source}: the model reads {self.max_length:,} tokens, so the rest of "
                f"{listing(too_long)} is cut off, as sentence-transformers does.",
                stacklevel=2,
            )
            rows = self.rows(list(samples.values()))
        if (total := len(rows) * max(row.shape[1] for row in rows)) > MAX_TOKENS:
            raise MatloomError(
                f"{source} pads to {total:,} tokens, and the limit is {MAX_TOKENS:,}. Split the "
                "file."
            )
        return self.pad(rows)

    def rows(
        self, samples: Sequence[Sample], cut: bool = True, marks: bool = True
    ) -> list[NDArray[np.int32]]:
        """Return the ids, token types and mask of each sample, as three rows."""
        backend = self._cutting_backend if cut and self.max_length else self._backend
        texts = [
            self.prefix + each if isinstance(each, str) else (self.prefix + each[0], each[1])
            for each in samples
        ]
        return [
            np.array([encoding.ids, encoding.type_ids, encoding.attention_mask], np.int32)
            for start in range(0, len(texts), _LINES_AT_ONCE)
            for encoding in backend.encode_batch(
                texts[start : start + _LINES_AT_ONCE], add_special_tokens=marks
            )
        ]

    def pad(self, rows: Sequence[NDArray[np.int32]]) -> dict[str, NDArray[np.int64]]:
        """Return the model's inputs, with each sample padded on the right to the longest."""
        padded = np.zeros((3, len(rows), max(row.shape[1] for row in rows)), np.int64)
        padded[0] = self.pad_id
        for index, row in enumerate(rows):
            padded[:, index, : row.shape[1]] = row
        named = zip(("input_ids", "token_type_ids", "attention_mask"), padded, strict=True)
        return {name: array for name, array in named if name in self.inputs}

    def ids(self, text: str, marks: bool = True) -> list[int]:
        """`marks` adds the special tokens around a text, which a chat template writes itself."""
        text = text.encode(errors="replace").decode()
        return list(self._backend.encode(text, add_special_tokens=marks).ids)

    def text(self, ids: Sequence[int]) -> str:
        text = str(self._backend.decode(ids))
        return tidied(text) if self.tidies_spaces else text

    def special_ids(self) -> set[int]:
        added = self._backend.get_added_tokens_decoder()
        return {number for number, token in added.items() if token.special}

    def special_ids_of(self, strings: Iterable[str]) -> set[int]:
        """Return the special tokens that are written as one of some strings."""
        return self.special_ids() & {self._backend.token_to_id(string) for string in strings}

    def stream(self, prompt: Iterable[int]) -> TextStream:
        """Return the text that follows a prompt, to which tokens are added one by one."""
        return TextStream(self._backend, prompt, self.tidies_spaces)

    @cached_property
    def _backend(self) -> Any:
        return self._new_backend()

    @cached_property
    def _cutting_backend(self) -> Any:
        backend = self._new_backend()
        backend.enable_truncation(self.max_length, direction=self.cut_side)
        return backend

    def _new_backend(self) -> Any:
        try:
            import tokenizers
        except ImportError as error:
            raise MatloomError(
                "Reading text needs the tokenizers package: `pip install tokenizers`."
            ) from error
        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing narrower
            raise _damaged(error) from error
        backend.encode_special_tokens = self.splits_special
        backend.no_padding()
        backend.no_truncation()
        return backend


def _damaged(error: Exception) -> MatloomError:
    return MatloomError(
        f"The bundle's tokenizer cannot be read ({summary(error)}). Upgrade the tokenizers "
        "package, or export the model again."
    )
