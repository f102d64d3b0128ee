"""The result of a call, where the model returns a mapping."""

from collections import OrderedDict
from typing import Any


class NamedOutputs(dict[Any, Any]):
    """A dict that is also read as transformers' outputs are: `outputs.logits` or `outputs[0]`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(
                f"There is no output {name!r}. There are {', '.join(map(str, self))}."
            )
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(value for value in self.values() if value is not None)[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as a class that `torch.load` accepts, and that needs no matloom."""
        return OrderedDict, (), None, None, iter(self.items())
