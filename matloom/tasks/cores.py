"""Choosing a core for the emulator, when the user names none."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from matloom.data.limits import PathLike
from matloom.host.driver import Device, Net
from matloom.spec.core.arch import PRESETS, ArchLike, vary
from matloom.spec.model.bundle import Bundle
from matloom.support.errors import CapacityError
from matloom.targets import DEFAULT_ARCH, connect

_Result = TypeVar("_Result")

#: Each has more memory than the one before. The last is the largest that a core can be.
_GROWING_CORES: tuple[ArchLike, ...] = (
    DEFAULT_ARCH,
    "ecpix5-85f",
    "kv260",
    vary(PRESETS["kv260"], memory_bytes=2 << 30, scratchpad_bytes=2 << 20),
)


def cores_to_try(target: PathLike, arch: ArchLike | None) -> list[ArchLike | None]:
    """Return the cores in order. A board has only its own, and a simulator is slow to build."""
    return list(_GROWING_CORES) if target == "emu" and arch is None else [arch]


class FittedNet:
    """A bundle, loaded on the first of `cores_to_try` that has room for it.

    Every core gives the same bits, so a move to a larger one changes no answer.
    """

    net: Net

    def __init__(
        self,
        bundle: Bundle,
        target: PathLike,
        arch: ArchLike | None,
        *,
        waveform: PathLike | None = None,
        out_of_range: str = "error",
    ) -> None:
        self._bundle, self._out_of_range = bundle, out_of_range
        self._target, self._waveform = target, waveform
        self._untried = cores_to_try(target, arch)
        self._device: Device | None = None
        self._load_on_next()

    def do(self, work: Callable[[Net], _Result]) -> _Result:
        """Do some work with the net. If an input is too large, start again on a larger core."""
        while True:
            try:
                return work(self.net)
            except CapacityError:
                if not self._untried:
                    raise
            self._load_on_next()

    def _load_on_next(self) -> None:
        while True:
            device = connect(self._target, self._untried.pop(0), waveform=self._waveform)
            try:
                net = device.load(self._bundle, self._out_of_range)
            except BaseException as error:
                device.close()
                if isinstance(error, CapacityError) and self._untried:
                    continue
                raise
            self.close()
            self._device, self.net = device, net
            return

    def close(self) -> None:
        if self._device:
            self._device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()
