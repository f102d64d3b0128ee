"""A detector's or a segmenter's outputs as boxes and masks, in the pixels of the user's picture.

The answers have the form that transformers' pipelines give. A model of transformers needs none of
this, since its own pipeline reads its outputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matloom.spec.model.selection.arrays import unsuppressed
from matloom.support.errors import MatloomError

from .arrays import Array
from .description import Description
from .picture_recipe import CHANNELS_LAST, PicturePlace

DETECTION, SEGMENTATION = TASKS = "object-detection", "image-segmentation"
#: Ultralytics' own defaults: the least score, the most overlap within a class, and the most boxes.
THRESHOLD, _OVERLAP, _MOST_BOXES = 0.25, 0.7, 300
#: A probability may pass 0 or 1 by its rounding.
_ROUNDING = 1e-3

Answer = dict[str, Any]


class _Boxes(NamedTuple):
    #: Left, top, right and bottom, in the pixels of the model's input.
    corners: Array
    scores: Array
    classes: Array
    #: How much of each prototype a box's mask has. A plain detector has no prototypes.
    mixtures: Array


def finds(description: Description) -> bool:
    """Tell whether `find` reads a model's outputs."""
    recipe = description.pictures
    return description.task in TASKS and recipe is not None and recipe.padding is not None


def host_operators(description: Description, is_selected: bool) -> list[str]:
    """Return what `find` computes, for `stats.host_ops`."""
    return (
        [] if is_selected else ["NonMaxSuppression" if description.task == DETECTION else "ArgMax"]
    )


def find(
    outputs: Sequence[Array],
    description: Description,
    size: tuple[int, int],
    is_selected: bool,
    threshold: float = THRESHOLD,
) -> list[Answer]:
    """Return what a model found in a picture of this height and width, given its outputs for it.

    `is_selected` tells that the model ends in a selection of its own.
    """
    assert description.pictures is not None
    place, labels = description.pictures.placement(*size), description.labels
    if description.task == SEGMENTATION:
        is_last = description.pictures.layout == CHANNELS_LAST and outputs[0].ndim == 3
        return _segments(np.moveaxis(outputs[0], -1, 0) if is_last else outputs[0], labels, place)
    prototypes = outputs[1] if len(outputs) > 1 and outputs[1].ndim == 3 else np.zeros((0, 1, 1))
    if is_selected:
        boxes = _selected(outputs[0], len(prototypes))
    else:
        boxes = _suppressed(outputs[0], len(labels), len(prototypes), threshold)
    return [
        _object(_Boxes(*each), labels, place, prototypes)
        for each in zip(*boxes, strict=True)
        if each[1] > threshold
    ]


def _selected(rows: Array, prototypes: int) -> _Boxes:
    if rows.ndim != 2 or rows.shape[1] != 6 + prototypes:
        raise MatloomError(
            "A detector that selects its own boxes must give a row for each, of its left, top, "
            f"right, bottom, score and class. This one gives the shape {rows.shape} for a picture. "
            "Export it without --task, and read its outputs yourself."
        )
    return _Boxes(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64), rows[:, 6:])


def _suppressed(table: Array, classes: int, prototypes: int, threshold: float) -> _Boxes:
    """Each candidate has its centre, its size, and a score for each class."""
    rows, has_objectness = _by_candidate(table, classes, prototypes)
    start = 4 + has_objectness
    scores = rows[:, start : start + classes] * (rows[:, 4:5] if has_objectness else 1)
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    corners = np.hstack([centres - halves, centres + halves])
    boxes = _Boxes(corners, scores.max(axis=1), scores.argmax(axis=1), rows[:, start + classes :])
    kept, is_likely = [], boxes.scores > threshold
    for number in np.unique(boxes.classes[is_likely]):
        own = np.flatnonzero(is_likely & (boxes.classes == number))
        kept += own[unsuppressed(corners[own], boxes.scores[own], _OVERLAP, _MOST_BOXES)].tolist()
    best = sorted(kept, key=lambda each: -boxes.scores[each])[:_MOST_BOXES]
    return _Boxes(*(each[best] for each in boxes))


def _by_candidate(table: Array, classes: int, prototypes: int) -> tuple[Array, bool]:
    """Return a row for each candidate. YOLOv5's also has a score for there being any object."""
    width = 4 + classes + prototypes
    if table.ndim == 2 and len(table) == width:
        return table.T, False
    if table.ndim == 2 and table.shape[1] in (width, width + 1):
        return table, table.shape[1] > width
    raise MatloomError(
        f"With {classes:,} labels, a YOLO head gives the shape ({width}, places) or (places, "
        f"{width + 1}) for a picture, and this model gives {table.shape}. Check the labels, or "
        "export it without --task."
    )


def _object(box: _Boxes, labels: Sequence[str], place: PicturePlace, prototypes: Array) -> Answer:
    """`box` holds one box."""
    corners = place.points(box.corners.reshape(2, 2)).ravel()
    left, top, right, bottom = (round(each) for each in corners.tolist())
    answer: Answer = {"score": float(box.scores), "label": _label(labels, int(box.classes))}
    answer["box"] = {"xmin": left, "ymin": top, "xmax": right, "ymax": bottom}
    if len(prototypes):
        logits = place.plane(np.tensordot(box.mixtures, prototypes, 1), is_smooth=True)
        mask = np.zeros(place.picture, bool)
        mask[top:bottom, left:right] = logits[top:bottom, left:right] > 0
        answer["mask"] = _picture(mask)
    return answer


def _segments(planes: Array, labels: Sequence[str], place: PicturePlace) -> list[Answer]:
    """A segmenter gives each pixel its class, a score for each class, or one score in all."""
    planes = planes[None] if planes.ndim == 2 else planes
    is_scored = planes.dtype.kind == "f"
    if planes.ndim != 3 or (len(planes) > 1 and len(labels) not in (0, len(planes))):
        raise MatloomError(
            f"A segmenter gives a plane for each of its labels, or one in all. This has "
            f"{len(labels):,} labels, and gives the shape {planes.shape} for a picture. Check the "
            "labels, or export it without --task."
        )
    if len(planes) > 1:
        classes = _best_classes(planes, place)
    elif is_scored and np.any(planes != np.rint(planes)):
        is_probability = planes.min() >= -_ROUNDING and planes.max() <= 1 + _ROUNDING
        classes = place.plane(planes[0], is_smooth=True) > (0.5 if is_probability else 0)
    else:
        classes = place.plane(planes[0], is_smooth=False)
    if len(planes) == len(labels) == 1:  # The one label is that of the foreground.
        labels = ["background", *labels]
    return [
        {"score": None, "label": _label(labels, int(number)), "mask": _picture(classes == number)}
        for number in np.unique(classes)
    ]


def _best_classes(planes: Array, place: PicturePlace) -> Array:
    """Take one class at a time, since a large picture's scores could fill the memory."""
    classes, best = np.zeros(place.picture, np.int32), np.full(place.picture, -np.inf, np.float32)
    for number, plane in enumerate(planes):
        scores = place.plane(plane, is_smooth=True)
        classes[scores > best] = number
        np.maximum(best, scores, out=best)
    return classes


def _label(labels: Sequence[str], number: int) -> str:
    return labels[number] if 0 <= number < len(labels) else str(number)


def _picture(mask: Array) -> Any:
    from PIL import Image

    return Image.fromarray(mask.astype(np.uint8) * 255)
