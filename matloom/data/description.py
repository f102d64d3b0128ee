"""What a bundle knows of its model beside the graph. Only this file knows how that is stored."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self, TypeVar, get_args

from matloom.support.errors import MatloomError

from .chat import ChatTemplate
from .limits import summary
from .picture_recipe import PictureRecipe
from .pretrained import Pretrained
from .speech import Speech
from .text import Tokenizer

Scores = Literal["softmax", "sigmoid"]
_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Description:
    """How a user's data becomes a model's inputs, and how its outputs become answers.

    Every part is optional. `Bundle.metadata` stores them as text, under keys that never change.
    """

    tokenizer: Tokenizer | None = None
    template: ChatTemplate | None = None
    #: How a picture becomes an input.
    pictures: PictureRecipe | None = None
    #: How sound does: the settings of a feature extractor of transformers.
    sound: Mapping[str, Any] | None = None
    speech: Speech = field(default_factory=Speech)
    #: Whether a recording is read as one sample, however long. A bundle does not store this.
    keeps_recordings_whole: bool = False
    #: The names of a table's columns, in the order in which the model takes them.
    columns: tuple[str, ...] = ()
    #: The name of each class.
    labels: tuple[str, ...] = ()
    #: What turns a classifier's outputs into probabilities. With None they are shown as they are.
    #: A sigmoid scores each label by itself, even if there is only one.
    scores: Scores | None = None
    #: The settings that change generated text, under the names that transformers gives them.
    generation: Mapping[str, Any] | None = None
    #: The most tokens that the decoder of an encoder-decoder model takes, if it has a limit.
    decoder_positions: int | None = None
    #: What a language model thought likely in texts of its own, as JSON. Drafts start from it.
    habits: str | None = None
    #: What the model does if it is known not to generate, such as transformers' "fill-mask".
    task: str | None = None
    #: Why the bundle lacks the model's own tokenizer or preprocessing, if it had one to keep.
    unkept: str | None = None
    #: What transformers needs to make its pipeline for the model.
    pretrained: Pretrained | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        def part(key: str, read: Callable[[str], _Part]) -> _Part | None:
            if key not in metadata:
                return None
            try:
                return read(metadata[key])
            except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
                raise MatloomError(
                    f"The bundle's entry {key!r} is damaged ({summary(error)}). Export the model "
                    "again."
                ) from error

        return cls(
            tokenizer=part("tokenizer", lambda text: _tokenizer(text, metadata)),
            template=part("chat_template", _template),
            pictures=part("pictures", _picture_recipe),
            sound=part("feature_extractor", _settings),
            speech=part("speech", _speech) or Speech(),
            columns=part("columns", _names) or (),
            labels=part("labels", _names) or (),
            scores=part("scores", _scores),
            generation=part("generation", _settings),
            decoder_positions=part("decoder_positions", int),
            habits=metadata.get("habits"),
            task=metadata.get("task"),
            unkept=metadata.get("unkept"),
            pretrained=part("pretrained", lambda text: Pretrained(**json.loads(text))),
        )

    def to_metadata(self) -> dict[str, str]:
        metadata = {}
        if self.tokenizer:
            settings = asdict(self.tokenizer)
            metadata["tokenizer"] = settings.pop("definition")
            metadata["tokenizer_settings"] = json.dumps(settings)
        if self.template:
            metadata["chat_template"] = json.dumps(asdict(self.template), default=str)
        if self.pictures:
            metadata["pictures"] = json.dumps(asdict(self.pictures))
        if self.sound is not None:
            metadata["feature_extractor"] = json.dumps(self.sound, sort_keys=True)
        if self.speech != Speech():
            metadata["speech"] = json.dumps(asdict(self.speech))
        if self.columns:
            metadata["columns"] = json.dumps(self.columns)
        if self.labels:
            metadata["labels"] = json.dumps(self.labels)
        if self.scores:
            metadata["scores"] = self.scores
        if self.generation is not None:
            metadata["generation"] = json.dumps(self.generation, sort_keys=True)
        if self.decoder_positions:
            metadata["decoder_positions"] = str(self.decoder_positions)
        if self.habits:
            metadata["habits"] = self.habits
        if self.task:
            metadata["task"] = self.task
        if self.unkept:
            metadata["unkept"] = self.unkept
        if self.pretrained:
            metadata["pretrained"] = json.dumps(asdict(self.pretrained))
        return metadata


def _tokenizer(definition: str, metadata: Mapping[str, str]) -> Tokenizer:
    stored = json.loads(metadata["tokenizer_settings"])
    limit, pairs = stored["max_length"], stored.get("pairs")
    return Tokenizer(
        definition,
        inputs=tuple(map(str, stored["inputs"])),
        pad_id=int(stored["pad_id"]),
        max_length=limit and int(limit),
        cuts=bool(stored.get("cuts")),
        cut_side="left" if stored.get("cut_side") == "left" else "right",
        prefix=str(stored.get("prefix", "")),
        pairs=None if pairs is None else bool(pairs),
        splits_special=bool(stored.get("splits_special")),
        tidies_spaces=bool(stored.get("tidies_spaces")),
    )


def _template(text: str) -> ChatTemplate:
    stored = json.loads(text)
    return ChatTemplate(str(stored["source"]), dict(stored["variables"]))


def _picture_recipe(text: str) -> PictureRecipe:
    stored = json.loads(text).items()
    fields: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in stored}
    return PictureRecipe(**fields)


def _speech(text: str) -> Speech:
    fields: dict[str, Any] = {}
    for key, stored in json.loads(text).items():
        if key in ("languages", "tasks"):
            fields[key] = {name: int(token) for name, token in stored.items()}
        elif stored is not None:
            fields[key] = int(stored)
    return Speech(**fields)


def _settings(text: str) -> dict[str, Any]:
    return dict(json.loads(text).items())


def _names(text: str) -> tuple[str, ...]:
    return tuple(map(str, json.loads(text)))


def _scores(text: Any) -> Any:
    if text not in get_args(Scores):
        raise ValueError(f"{text!r} is not known")
    return text
