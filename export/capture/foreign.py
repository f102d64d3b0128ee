"""Models of another framework, as the exporter sees them."""

from typing import Any

from torch import nn

from matloom.spec.model.bundle import Bundle


class Foreign(nn.Module):
    """Calling it runs the model's own framework, against which an export is checked."""

    #: The name of what runs it.
    framework: str
    #: Whether that framework rounds activations, to half precision or to 8 bits.
    rounds = False

    @property
    def metadata(self) -> dict[str, str]:
        """What a bundle must keep for `as_exported`."""
        return {}

    def translated(self) -> nn.Module:
        """Return the same function in torch's operators, which is what gets traced."""
        raise NotImplementedError

    def prepared(self, calibration: Any, outputs: Any, state: Any) -> tuple["Foreign", Any]:
        """Return the model with these outputs and states, and the calibration as it takes it."""
        raise NotImplementedError

    def takes_samples(self, shape: tuple[int, ...]) -> bool:
        """Tell whether the model has one input, whose samples may have this shape."""
        raise NotImplementedError

    def as_exported(self, bundle: Bundle) -> "Foreign":
        """Return the model as `prepared` made it, when it was exported to this bundle."""
        raise NotImplementedError
