"""What every reader gives: the samples of a file, and what the user knows each of them as."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .arrays import Array

#: One input, positional inputs, or inputs by name. A positional one may be a nest of arrays. The
#: parts of a named one have dotted names, such as "hx.0".
Data = Array | tuple[Any, ...] | dict[str, Array]


@dataclass(frozen=True)
class Dataset:
    """The samples of a file or a folder, in order."""

    kind: Literal["arrays", "table", "texts", "pictures", "sound"]
    #: One part, unless the samples have several shapes, as clips of sound may. None is padded.
    parts: Sequence[Data]
    #: Says where a sample is, given its index from 0: "line 7", "x.npy[6]" or "talk.wav at 30.0 s".
    place: Callable[[int], str]
    #: Each sample's text, or the name of its file. The windows of a long recording share one.
    names: Sequence[str] | None = None
    #: The names of a table's columns, if each has its own.
    columns: tuple[str, ...] = ()
    #: How long each sample of sound lasts. Its features may be padded to a whole window.
    seconds: Sequence[float] = ()
