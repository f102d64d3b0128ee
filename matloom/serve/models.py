"""The models that a server offers, by their names."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from matloom.data.description import Description
from matloom.spec.model.bundle import Bundle
from matloom.support.errors import MatloomError

from .encoders import EncoderModel, encoder_output
from .errors import HttpError
from .generators import GeneratorModel
from .served import CHAT, COMPLETIONS, ServedModel

_Model = TypeVar("_Model", bound=ServedModel)


class ModelList:
    def __init__(self, bundles: Mapping[str, Bundle], context: int | None = None) -> None:
        """`context` is the most tokens of a generated text, with its prompt."""
        self._models = {name: _served(name, bundle, context) for name, bundle in bundles.items()}
        self._created = int(time.time())

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def close(self) -> None:
        for model in self:
            model.close()

    def named(self, name: str) -> ServedModel:
        """A name is only ever looked up here. It is never opened or downloaded."""
        if model := self._models.get(name) or self._models.get(name.removeprefix("hf:")):
            return model
        message = f"There is no model {name!r:.80}. This server has {', '.join(self._models)}."
        raise HttpError(404, "model_not_found", message, "model")

    def for_use(self, name: str | None, use: str, kind: type[_Model]) -> _Model:
        """Return the model of a request. It may leave the name out if only one model would do."""
        offering = [model for model in self if use in model.uses]
        others = f"For {use}, this server has {', '.join(x.name for x in offering) or 'no model'}."
        if name is None and len(offering) != 1:
            raise HttpError(400, "missing_required_parameter", f"Name a model. {others}", "model")
        model = offering[0] if name is None else self.named(name)
        if use not in model.uses:
            lacks_template = use == CHAT and COMPLETIONS in model.uses
            cause = ", since it has no chat template" if lacks_template else ""
            message = f"{model.name} offers {' and '.join(model.uses)}, not {use}{cause}. {others}"
            raise HttpError(400, "model_not_supported", message, "model")
        assert isinstance(model, kind)
        return model

    def describe(self, model: ServedModel) -> dict[str, Any]:
        entry = {"id": model.name, "object": "model", "created": self._created}
        return entry | {"owned_by": "matloom"}


def _served(name: str, bundle: Bundle, context: int | None) -> ServedModel:
    description = Description.from_metadata(bundle.metadata)
    if output := encoder_output(bundle, description):
        return EncoderModel(name, bundle, description, output)
    if description.tokenizer is None or description.task:
        cause = f"is for {description.task}" if description.task else "has no tokenizer"
        raise MatloomError(
            f"{name} {cause}, and cannot be served. The interface is for models of hf:NAME that "
            "embed, rerank, generate or transcribe. Use `matloom run` for others."
        )
    try:
        return GeneratorModel(name, bundle, context)
    except MatloomError as error:
        raise MatloomError(f"{name} cannot be served. {error}") from error
