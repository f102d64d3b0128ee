"""Describing a detector or a segmenter: from what Ultralytics stores, or from the user's word."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from matloom.data import detections
from matloom.data.description import Description
from matloom.data.detections import DETECTION, SEGMENTATION, TASKS
from matloom.data.picture_recipe import PictureRecipe
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.graph import refs
from matloom.spec.model.shapes import infer
from matloom.support.errors import MatloomError

from ..capture.foreign import Foreign

#: The grey with which YOLO is trained to find its pictures padded.
_GREY = 114
#: Ultralytics' tasks whose outputs `detections` reads. Its poses and turned boxes stay arrays.
_TASKS = {"detect": DETECTION, "segment": DETECTION, "semantic": SEGMENTATION}
_CLASSES = {"ClassificationModel": "classify", "SegmentationModel": "segment"}
_CLASSES |= {"DetectionModel": "detect", "YOLOv10DetectionModel": "detect"}
_USUAL_SIDE = 640
#: Python's parser is given no more than this of a file's metadata.
_MOST_CHARACTERS = 1 << 20


def of_ultralytics(model: Any, size: int | Sequence[int] | None) -> Description | None:
    """Return what Ultralytics' model, or its ONNX file, says of itself, at any `size` given."""
    try:
        settings = _of_file(model) if isinstance(model, Foreign) else _of_module(model)
        if not settings:
            return None
        names = settings["names"]
        labels = tuple(str(names[number]) for number in range(len(names)))
        sides = np.atleast_1d(size or settings.get("imgsz") or _USUAL_SIDE).tolist()
        channels, task = settings.get("channels", 3), settings.get("task", "detect")
        square = sides[0], sides[-1]
        recipe = PictureRecipe(square, (0.0,) * channels, (1.0,) * channels, square)
    except (LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None  # The same names mean something else here, and the model still takes arrays.
    if isinstance(model, Foreign) and size is None and not model.takes_samples(recipe.shape):
        return Description(labels=labels)
    if task == "classify":
        return Description(pictures=replace(recipe, rounds_margin=True), labels=labels)
    if settings.get("head") == "RTDETRDecoder":  # It is trained on pictures that are stretched.
        stretched = replace(recipe, keeps_shape=False, antialiases=False)
        return Description(pictures=stretched, labels=labels)
    padded = replace(recipe, padding=_GREY, antialiases=False)
    return Description(pictures=padded, labels=labels, task=_TASKS.get(task))


def _of_file(model: Any) -> dict[str, Any]:
    """YOLOv5's exporter notes only the stride and the names. A fixed input gives the size."""
    properties, shape = model.contents.runtime.properties, model.contents.interface.inputs[0].shape
    if not properties.keys() >= {"stride", "names"}:
        return {}
    settings = dict(properties)
    for key in properties.keys() & {"names", "imgsz", "channels"}:
        settings[key] = ast.literal_eval(properties[key][:_MOST_CHARACTERS])
    if all(type(side) is int for side in shape[2:]):
        settings["imgsz"] = shape[2:]
    return settings


def _of_module(model: Any) -> dict[str, Any]:
    if not type(model).__module__.startswith("ultralytics.nn.") or not hasattr(model, "yaml"):
        return {}
    training = getattr(model, "args", {})
    return {
        "names": model.names,
        "imgsz": dict(training).get("imgsz"),
        "channels": model.yaml.get("channels", 3),
        "task": _CLASSES.get(type(model).__name__),
        "head": type(model.model[-1]).__name__,
    }


def with_stated_task(description: Description, task: str | None) -> Description:
    """A model that finds things must see the whole picture, so that is padded and not cropped."""
    if task is None:
        return description
    if task not in TASKS:
        raise MatloomError(f"task is {' or '.join(map(repr, TASKS))}, not {task!r}.")
    if description.task == task and (description.pretrained or detections.finds(description)):
        return description
    if description.pictures is None or description.pictures.longest_side:
        raise MatloomError("--task describes a model of pictures. Add --picture-size.")
    if task == DETECTION and not description.labels:
        raise MatloomError("A detector needs --labels, which tell how many classes its head has.")
    recipe = description.pictures
    recipe = replace(recipe, resized=recipe.size, keeps_shape=True, rounds_margin=False)
    recipe = replace(recipe, padding=_GREY, antialiases=task != DETECTION)
    return replace(description, pictures=recipe, task=task)


def check_outputs(description: Description, bundle: Bundle) -> None:
    """Refuse a task or labels that the model's outputs do not fit, if their shapes are known."""
    known = infer(bundle.graph).shapes
    shapes: list[Any] = [known.get(output.name) for output in refs(bundle.graph.outputs)]
    is_known = all(x is not None and all(type(n) is int for n in x[1:]) for x in shapes)
    if is_known and not bundle.selection:
        outputs = [np.zeros(shape[1:], np.float32) for shape in shapes]
        detections.find(outputs, description, (1, 1), is_selected=False)
