"""The calibration that export uses when it is given none. CREDITS.md says where it is from.

Each kind of data has two sets. One sets the ranges, and the other is held back to check the result.
"""

import tomllib
from collections.abc import Sequence
from pathlib import Path

from matloom.data.dataset import Dataset
from matloom.data.description import Description
from matloom.data.samples import read_calibration_file
from matloom.data.text import Sample, Tokenizer

from ..hub_tasks import FEATURES

_FOLDER = Path(__file__).parent
CALIBRATION, HELD_BACK = "calibration", "held_back"
_PICTURES = {
    CALIBRATION: (
        *("astronaut.jpg", "coffee.jpg", "rocket.jpg", "camera.jpg"),
        *("chart.png", "galaxies.jpg", "gravel.jpg", "retina.jpg"),
    ),
    HELD_BACK: ("cat.jpg", "coins.jpg"),
}
_RECORDINGS = {
    CALIBRATION: (
        *("reader-long.opus", "reader-short.opus"),
        *("synthetic-clean.opus", "synthetic-noisy.opus"),
    ),
    HELD_BACK: ("reader-other.opus", "synthetic-other.opus"),
}
#: A batch of texts holds this many tokens at most, padding included, unless one text is longer.
_BATCH_TOKENS = 320
#: Of a batch's longest text, its shortest has at least this share. Padding teaches nothing.
_LEAST_SHARE = 0.6


def builtin_samples(description: Description, which: str) -> Dataset:
    """Return `CALIBRATION` or `HELD_BACK` as the model's inputs."""
    tokenizer = description.tokenizer
    if tokenizer and tokenizer.reads_text:
        return _tokenized(_texts(description, tokenizer, which), tokenizer)
    names = (_PICTURES if description.sound is None else _RECORDINGS)[which]
    return read_calibration_file([_FOLDER / name for name in names], description)


def _texts(description: Description, tokenizer: Tokenizer, which: str) -> Sequence[Sample]:
    stored = tomllib.loads((_FOLDER / "texts.toml").read_text(encoding="utf-8"))
    texts: list[str] = stored[which]
    pairs = [(first, second) for first, second in stored["pairs"][which]]
    if tokenizer.pairs or description.task == "question-answering":
        # Most passages that are searched do not answer the question.
        questions = [first for first, _ in pairs]
        passages = texts if which == CALIBRATION else []
        return pairs + [(questions[n % len(pairs)], text) for n, text in enumerate(passages)]
    mask = description.pretrained and description.pretrained.mask_token
    if mask and description.task == "fill-mask":
        return [_with_mask(text, mask, place) for place, text in enumerate(texts)]
    # A classifier's folder does not say whether it was trained on single texts or on pairs. Half
    # of the single texts are enough for its few outputs, and make its export quicker.
    if description.task == "text-classification" and tokenizer.takes_pairs:
        return [*texts[::2], *pairs] if which == CALIBRATION else [*texts, *pairs]
    # Every channel of an embedding counts, so it is worth the longer export.
    if description.task == FEATURES and which == CALIBRATION:
        return [*texts, *stored["further"]]
    return texts


def _with_mask(text: str, mask: str, place: int) -> str:
    words = text.split(" ")
    words[place % len(words)] = mask
    return " ".join(words)


def _tokenized(texts: Sequence[Sample], tokenizer: Tokenizer) -> Dataset:
    """Return batches of texts of like lengths. A text that is too long for the model is cut."""
    # A model that takes no mask would read padding as text.
    least_share = _LEAST_SHARE if "attention_mask" in tokenizer.inputs else 1
    rows = sorted(tokenizer.rows(texts), key=lambda row: -row.shape[1])
    groups = [[rows[0]]]
    for row in rows[1:]:
        longest = groups[-1][0].shape[1]
        has_room = (len(groups[-1]) + 1) * longest <= _BATCH_TOKENS
        if has_room and row.shape[1] >= least_share * longest:
            groups[-1].append(row)
        elif row.shape[1]:  # A tokenizer with no token for unknown words may leave nothing.
            groups.append([row])
    # Export runs the first batch several times, so that is the one of short texts.
    return Dataset("texts", [tokenizer.pad(group) for group in reversed(groups)], str)
