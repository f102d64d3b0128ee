"""`compare`, for a model or for its name, such as the path of an ONNX file."""

import os
from dataclasses import replace
from functools import wraps
from typing import Any

from matloom.host.verify import compare as comparing


@wraps(comparing.compare)
def compare(model: Any, net: Any, inputs: Any, **options: Any) -> comparing.Comparison:
    from matloom.export.capture.foreign import Foreign
    from matloom.export.sources.models import open_model

    if isinstance(model, str | os.PathLike):
        model = open_model(model, untrained=True).model
    if not (isinstance(model, Foreign) and hasattr(net, "bundle")):
        return comparing.compare(model, net, inputs, **options)
    if net.bundle.selection:
        from matloom.export.selection.of_onnx import head_of

        model = head_of(model, list(net.bundle.graph.outputs))
    comparison = comparing.compare(model.as_exported(net.bundle), net, inputs, **options)
    return replace(comparison, reference=model.framework)
