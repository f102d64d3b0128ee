"""Run trained PyTorch models on FPGAs.

Each public name is imported on first use, so that `import matloom` costs nothing and a host that
only drives a board never loads torch or Amaranth.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .boards.board import Board as Board
    from .data.tables.file import TableFile as TableFile
    from .export.images.writer import write_images as write_images
    from .host.driver import Device as Device
    from .host.driver import Net as Net
    from .host.driver import Stats as Stats
    from .host.verify.compare import Comparison as Comparison
    from .pipelines.factory import pipeline as pipeline
    from .spec.core.arch import Arch as Arch
    from .spec.model.bundle import Bundle as Bundle
    from .spec.model.bundle import load as load
    from .support.errors import CapacityError as CapacityError
    from .support.errors import DeviceError as DeviceError
    from .support.errors import MatloomError as MatloomError
    from .support.errors import RangeError as RangeError
    from .support.errors import SaturationWarning as SaturationWarning
    from .targets import connect as connect
    from .tasks.compare import compare as compare
    from .tasks.core_image import write_core_image as write_core_image
    from .tasks.export import export_model as export_model
    from .tasks.generate import generate as generate
    from .tasks.generate import generate_all as generate_all
    from .tasks.run import run as run

__version__ = "0.1.0"

_HOMES = {
    "Arch": ".spec.core.arch",
    "Board": ".boards.board",
    "Bundle": ".spec.model.bundle",
    "CapacityError": ".support.errors",
    "Comparison": ".host.verify.compare",
    "Device": ".host.driver",
    "DeviceError": ".support.errors",
    "MatloomError": ".support.errors",
    "Net": ".host.driver",
    "RangeError": ".support.errors",
    "SaturationWarning": ".support.errors",
    "Stats": ".host.driver",
    "TableFile": ".data.tables.file",
    "compare": ".tasks.compare",
    "connect": ".targets",
    "export_model": ".tasks.export",
    "generate": ".tasks.generate",
    "generate_all": ".tasks.generate",
    "load": ".spec.model.bundle",
    "pipeline": ".pipelines.factory",
    "run": ".tasks.run",
    "write_core_image": ".tasks.core_image",
    "write_images": ".export.images.writer",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "__version__"])
