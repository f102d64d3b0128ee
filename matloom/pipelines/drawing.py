"""Drawing answers on the picture that they are about: boxes, masks and their labels."""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from matloom.support.files import replacing

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
#: How much of a mask's colour shows, out of 255.
_MASK_OPACITY = 120
#: Letters are this share of the picture's longer side, and at least so many pixels.
_LETTER_SHARE, _SMALLEST_LETTERS = 1 / 36, 11
#: Steps of this share of the circle keep any number of hues apart.
_HUE_STEP = (5**0.5 - 1) / 2
_QUALITY = 90

Colour = tuple[int, ...]


def draw(picture: Any, answers: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Write a copy of one of Pillow's pictures. An answer with no box or mask is a caption."""
    from PIL import ImageDraw, ImageFont

    canvas = picture.convert("RGB")
    labels = list(dict.fromkeys(answer["label"] for answer in answers))
    colours = {label: _colour(number) for number, label in enumerate(labels)}
    for answer in answers:
        if "mask" in answer:
            shade = answer["mask"].point(lambda level: _MASK_OPACITY if level else 0)
            canvas.paste(colours[answer["label"]], mask=shade)
    size = max(round(max(canvas.size) * _LETTER_SHARE), _SMALLEST_LETTERS)
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(size)
    for answer in answers:
        if box := answer.get("box"):
            left, right = sorted((box["xmin"], box["xmax"]))
            top, bottom = sorted((box["ymin"], box["ymax"]))
            outline = colours[answer["label"]]
            pen.rectangle((left, top, right, bottom), outline=outline, width=max(size // 6, 2))
    height = round(size * 1.3)
    for row, answer in enumerate(answers):
        text = f" {answer['label']} ".replace("\n", " ")
        if answer.get("score") is not None:
            text += f"{answer['score']:.2f} "
        width = pen.textlength(text, font)
        left, top = _label_corner(answer, height) or (0, row * height)
        left = max(min(left, canvas.width - width), 0)
        top = max(min(top, canvas.height - height), 0)
        pen.rectangle((left, top, left + width, top + height), fill=colours[answer["label"]])
        pen.text((left, top), text, fill="black", font=font)
    with replacing(path) as draft:
        canvas.save(draft, quality=_QUALITY)


def _colour(number: int) -> Colour:
    """Return a colour that is bright enough for black letters."""
    shares = colorsys.hsv_to_rgb((1 / 3 + number * _HUE_STEP) % 1, 0.65, 1)
    return tuple(round(255 * share) for share in shares)


def _label_corner(answer: Mapping[str, Any], height: int) -> tuple[float, float] | None:
    if box := answer.get("box"):
        return box["xmin"], box["ymin"] - height
    if "mask" not in answer:
        return None
    # The middle one of the mask's own pixels lies in it, as its mean may not.
    rows, columns = np.nonzero(np.asarray(answer["mask"]))
    if not len(rows):
        return None
    row = rows[len(rows) // 2]
    inside = columns[rows == row]
    return int(inside[len(inside) // 2]), int(row)
