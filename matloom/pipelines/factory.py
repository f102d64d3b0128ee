"""`pipeline`: transformers' own pipeline for a model, computing on the core."""

from typing import Any

from matloom.data.description import Description
from matloom.data.limits import PathLike
from matloom.export.sources.hub_files import library, silenced
from matloom.host.driver import Net
from matloom.spec.core.arch import ArchLike
from matloom.spec.model.bundle import Bundle
from matloom.support.errors import MatloomError
from matloom.tasks.bundles import bundle_of
from matloom.tasks.cores import FittedNet

from .tasks import ALIASES, PIPELINES, QUESTIONS, chosen_task


def pipeline(
    model: Bundle | Net | PathLike,
    task: str | None = None,
    *,
    on: PathLike = "emu",
    arch: ArchLike | None = None,
    out_of_range: str = "error",
    trust: bool = False,
    **options: Any,
) -> Any:
    """Return transformers' pipeline for a model, whose arithmetic is done on a core.

    The pipeline's `model` has the `net`, its `stats`, and `close()`, which releases the core.

    Args:
        model: A bundle of a Hugging Face model, or its path; "hf:NAME", which is exported once into
            the cache; or a net that is loaded already.
        task: One of transformers' names, such as "ner". The default is the model's usual task.
        on: The target, as `connect` takes it.
        arch: The core. By default a board has its own, and the emulator one that the model fits.
        out_of_range: As for `Device.load`.
        trust: Let a Hugging Face model's own Python run, at export.
        options: The pipeline's own, such as `aggregation_strategy` or `top_k`.
    """
    if isinstance(model, str) and model in PIPELINES | ALIASES:
        raise MatloomError(f'The model comes first, as in pipeline("hf:NAME", "{model}").')
    if isinstance(model, Net) and (on, arch, out_of_range) != ("emu", None, "error"):
        raise MatloomError("A net has its core already. Leave out on, arch and out_of_range.")
    if str(options.pop("device", "cpu")) not in ("cpu", "-1"):
        raise MatloomError("The model runs on a core. Leave out device, and choose one with on.")
    transformers = library("A pipeline")
    bundle = model.bundle if isinstance(model, Net) else bundle_of(model, trust=trust)
    description = Description.from_metadata(bundle.metadata)
    task = chosen_task(bundle, description, task)
    assert description.pretrained
    with silenced():
        from .model import CoreModel
        from .parts import parts_of
        from .questions import QuestionAnsweringPipeline

        parts = parts_of(description, description.pretrained)
        kind = QuestionAnsweringPipeline
        if task != QUESTIONS:
            kind = getattr(transformers, PIPELINES[task])
    source = (
        model if isinstance(model, Net) else FittedNet(bundle, on, arch, out_of_range=out_of_range)
    )
    stand_in = CoreModel.named(description.pretrained.kind)(
        source, description, description.pretrained
    )
    try:
        return kind(model=stand_in, task=task, device="cpu", **parts, **options)
    except BaseException:
        stand_in.close()
        raise
