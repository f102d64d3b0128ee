"""Exporting a model that may end in a selection."""

from dataclasses import replace
from typing import Any

from matloom.reference.original import borrowed
from matloom.spec.model.bundle import Bundle

from .. import exporter
from ..capture.foreign import Foreign
from ..capture.program import quiet
from ..capture.substitutes import plain_torch
from ..lowering.program import Unlowered
from .of_torch import split_module


def export_model(model: Any, calibration: Any, **options: Any) -> Bundle:
    """Do as `exporter.export_model` does, and leave a last selection to the host."""
    if options.get("state"):
        return exporter.export_model(model, calibration, **options)
    if isinstance(model, Foreign):
        from .of_onnx import split_file

        model, selection, calibration = split_file(model, calibration, options.get("outputs"))
        if selection is None:
            return exporter.export_model(model, calibration, **options)
    else:
        try:
            return exporter.export_model(model, calibration, **options)
        except Unlowered as refusal:
            with plain_torch(), quiet(), borrowed(refusal.capture.model):
                split = split_module(model, refusal.capture)
            if split is None:
                raise
            (model, selection), calibration = split, refusal.capture.calibration
    options["outputs"] = None  # The selection has only those that were asked for.
    head = exporter.export_model(model, calibration, **options)
    return replace(head, selection=selection)
