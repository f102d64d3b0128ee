"""A run's answers as lines for the screen, as JSON, and as the rows of a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .output import without_controls

Answers = Sequence[Sequence[Mapping[str, Any]]]

#: A sample's text is cut to this many characters on the screen.
_SHOWN = 100
#: The keys that say what an answer is, in the order in which they are printed.
_WORDS = ("entity_group", "label", "word", "token_str", "answer", "text")


def as_lines(names: Sequence[str], answers: Answers) -> str:
    lines = []
    for name, found in zip(names, answers, strict=True):
        lines.append(name if len(name) <= _SHOWN else f"{name[: _SHOWN - 3]}...")
        has_masks = any(each.get("mask_index") for each in found)
        lines += [_line(each, has_masks) for each in map(plain, found)] or [
            "    Nothing was found."
        ]
    return "\n".join(without_controls(line.replace("\n", " ")) for line in lines)


def _line(answer: Mapping[str, Any], has_masks: bool) -> str:
    parts = [str(answer[key]) for key in _WORDS if key in answer]
    if has_masks:
        parts.append(f"(mask {answer['mask_index'] + 1})")
    if box := answer.get("box"):
        parts.append("({xmin}, {ymin}) to ({xmax}, {ymax})".format(**box))
    if "share" in answer:
        parts.append(f"{answer['share']:.1%} of the picture")
    if "embedding" in answer:
        parts.append(" ".join(f"{value:.5g}" for value in answer["embedding"]))
    score = answer.get("score")
    return ("    " if score is None else f"{score:10.4f}  ") + "  ".join(parts)


def plain(answer: Mapping[str, Any]) -> dict[str, Any]:
    """Return an answer with, in place of any mask, the share of the picture that it covers."""
    rest = {key: value for key, value in answer.items() if key != "mask"}
    if "mask" not in answer:
        return rest
    return rest | {"share": float(np.mean(np.asarray(answer["mask"]) > 0))}


def as_rows(names: Sequence[str], answers: Answers) -> Iterator[list[Any]]:
    """Yield a header, and a row for each answer. A sample that has none gets a row of its name."""
    records = []
    for name, found in zip(names, answers, strict=True):
        for answer in list(map(plain, found)) or [{}]:
            box = answer.pop("box", {})
            records.append({"name": name, **answer, **box})
    header = list(dict.fromkeys(key for record in records for key in record))
    yield header
    yield from ([record.get(key) for key in header] for record in records)
