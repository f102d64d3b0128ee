"""The tasks that a bundle can do, by transformers' names for them. This needs no torch."""

from matloom.data.description import Description
from matloom.spec.model.bundle import DECODER_IDS, Bundle
from matloom.support.errors import MatloomError

CLASSES, ZERO_SHOT = "text-classification", "zero-shot-classification"
ENTITIES, MASKS, QUESTIONS = "token-classification", "fill-mask", "question-answering"
FEATURES, TEXT = "feature-extraction", "text-generation"
BOXES, SEGMENTS = "object-detection", "image-segmentation"
SPEECH = "automatic-speech-recognition"

#: The class of each task's pipeline. That for questions is matloom's own.
PIPELINES = {
    CLASSES: "TextClassificationPipeline",
    ZERO_SHOT: "ZeroShotClassificationPipeline",
    ENTITIES: "TokenClassificationPipeline",
    MASKS: "FillMaskPipeline",
    QUESTIONS: "QuestionAnsweringPipeline",
    FEATURES: "FeatureExtractionPipeline",
    TEXT: "TextGenerationPipeline",
    "image-classification": "ImageClassificationPipeline",
    "image-feature-extraction": "ImageFeatureExtractionPipeline",
    BOXES: "ObjectDetectionPipeline",
    SEGMENTS: "ImageSegmentationPipeline",
    "depth-estimation": "DepthEstimationPipeline",
    "audio-classification": "AudioClassificationPipeline",
    SPEECH: "AutomaticSpeechRecognitionPipeline",
}
ALIASES = {"sentiment-analysis": CLASSES, "ner": ENTITIES}


def tasks_of(bundle: Bundle, description: Description) -> list[str]:
    """Return the tasks that have a pipeline for this model, with its usual one first."""
    if description.pretrained is None:
        return []
    task, takes = description.task, description.pretrained.main_input
    if description.generation is not None:
        has_encoder = any(spec.name == DECODER_IDS for spec in bundle.graph.inputs)
        if has_encoder:
            return [SPEECH] if description.sound is not None else []
        return [TEXT] if takes == "input_ids" else []
    if takes == "input_ids":
        return [CLASSES, ZERO_SHOT] if task == CLASSES else [task] if task in PIPELINES else []
    if takes == "pixel_values" and task == FEATURES:
        return ["image-feature-extraction"]
    if task == CLASSES:  # Classes for sound are also named ForSequenceClassification.
        return ["audio-classification"] if description.sound is not None else []
    return [task] if task in PIPELINES and task not in (FEATURES, ENTITIES) else []


def chosen_task(bundle: Bundle, description: Description, asked: str | None) -> str:
    """Return the task that was asked for, or else the usual one. Refuse one that does not suit."""
    if description.pretrained is None:
        raise MatloomError(
            "This bundle lacks the settings from which transformers makes a pipeline. Export the "
            "model as hf:NAME, with this release of matloom and with its own preprocessing."
        )
    kind, offered = description.pretrained.kind, tasks_of(bundle, description)
    if not offered:
        way = "Load it, and call the net."
        if description.generation is not None:
            way = "Use matloom.generate."
        raise MatloomError(f"There is no pipeline for a {kind or 'model of this kind'}. {way}")
    task = offered[0] if asked is None else ALIASES.get(str(asked), asked)
    if task not in offered:
        raise MatloomError(
            f"The model is a {kind}, which cannot do {asked!r}. Choose {' or '.join(offered)}."
        )
    return task
