"""What a model of transformers is for: its task, and a classifier's labels and scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from matloom.data.description import Description, Scores

#: The task of a model with no head.
FEATURES = "feature-extraction"
TRANSCRIPTION = "automatic-speech-recognition"
#: transformers' pipeline for each head that does not generate, by the end of its classes' names.
_TASKS = {
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "pretraining",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
    "ForObjectDetection": "object-detection",
    "Segmentation": "image-segmentation",
    "ForDepthEstimation": "depth-estimation",
    "ForCTC": TRANSCRIPTION,
}


def config_of(model: Any) -> dict[str, Any]:
    """Return a model's config. `to_dict` leaves out entries that a family stores by other names."""
    renamed = ("id2label", "max_position_embeddings")
    return dict(model.config.to_dict(), **{x: getattr(model.config, x, None) for x in renamed})


def task_of(kind: str) -> str | None:
    """Return the task of a class, given its name, if that shows a task other than to generate."""
    if kind.endswith("Model") and "Head" not in kind:
        return FEATURES
    return next((task for end, task in _TASKS.items() if kind.endswith(end)), None)


def with_task(description: Description, config: Mapping[str, Any], kind: str) -> Description:
    """Add the task and the classes of a model, given its config and the name of its class."""
    description = replace(description, task=task_of(kind))
    named = {str(number): str(label) for number, label in (config.get("id2label") or {}).items()}
    numbers = [str(number) for number in range(len(named))]
    if "Classification" not in kind or not named or set(numbers) != set(named):
        return description
    labels = tuple(named[number] for number in numbers)
    return replace(description, labels=labels, scores=_scores(config, len(labels)))


def _scores(config: Mapping[str, Any], count: int) -> Scores | None:
    """Return what the pipeline applies to the logits."""
    problem = config.get("problem_type")
    if problem == "regression":
        return None
    return "sigmoid" if problem == "multi_label_classification" or count == 1 else "softmax"
