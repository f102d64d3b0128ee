"""A net, as the model that a pipeline of transformers expects."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import ModelOutput

from matloom.data.description import Description
from matloom.data.pretrained import Pretrained
from matloom.host.driver import Net
from matloom.host.stats import Stats
from matloom.spec.model.graph import named_outputs
from matloom.tasks.cores import FittedNet

from .generating import generated_ids
from .parts import config_of

#: Inputs that a model may be exported without, and the value that it then takes for all of each.
_IMPLIED = {"attention_mask": 1, "pixel_mask": 1, "token_type_ids": 0}

#: Computes a net's outputs for its inputs, by their names.
Compute = Callable[[Net, dict[str, Any]], Any]


class CoreModel(torch.nn.Module):
    """Has the attributes that pipelines read, no weights, and a `forward` that runs on the core."""

    device, dtype = torch.device("cpu"), torch.float32
    base_model_prefix = "model"
    input_modalities = output_modalities = None

    def __init__(
        self, source: FittedNet | Net, description: Description, pretrained: Pretrained
    ) -> None:
        super().__init__()
        self.config = config_of(pretrained, description.labels)
        self.main_input_name = pretrained.main_input
        settings = dict(description.generation or {})
        settings.pop("decoder_start", None)
        self.generation_config = GenerationConfig(**pretrained.generation_defaults | settings)
        self.compute: Compute = lambda net, inputs: net(**inputs)
        self._source, self._description = source, description

    @classmethod
    def named(cls, kind: str) -> type["CoreModel"]:
        """Return a subclass with the name of the model's own class, by which pipelines know it."""
        return type(kind, (cls,), {})

    @property
    def net(self) -> Net:
        return self._source if isinstance(self._source, Net) else self._source.net

    @property
    def stats(self) -> Stats:
        return self.net.stats

    def close(self) -> None:
        """Release the core, if it was opened for this model."""
        if isinstance(self._source, FittedNet):
            self._source.close()

    def can_generate(self) -> bool:
        return self._description.generation is not None

    def forward(self, **inputs: Any) -> ModelOutput:
        taken = {spec.name for spec in self.net.bundle.graph.inputs}
        given = {name: x for name, x in inputs.items() if name in taken or _says_more(name, x)}
        outputs = self._do(lambda net: self.compute(net, given))
        return ModelOutput(
            dict(outputs if isinstance(outputs, Mapping) else named_outputs(outputs))
        )

    def generate(self, **options: Any) -> torch.Tensor:
        own = self.generation_config
        rows: torch.Tensor = self._do(lambda net: generated_ids(net, own, options))
        return rows

    def _do(self, work: Callable[[Net], Any]) -> Any:
        return work(self._source) if isinstance(self._source, Net) else self._source.do(work)


def _says_more(name: str, value: Any) -> bool:
    """Tell an input that the model would answer differently without. The net refuses that."""
    return value is not None and not (name in _IMPLIED and bool((value == _IMPLIED[name]).all()))
