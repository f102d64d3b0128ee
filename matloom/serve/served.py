"""What the boards and the endpoints need of every kind of model."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from matloom.host.driver import Net
from matloom.spec.model.bundle import Bundle

from .errors import too_long
from .jobs import BoardJob

Job = TypeVar("Job", bound=BoardJob)

#: What a model can be asked for.
EMBEDDINGS, RERANKING = "embeddings", "reranking"
COMPLETIONS, CHAT, TRANSCRIPTIONS = "completions", "chat", "transcriptions"

#: Text has about four characters a token. Tokenizing megabytes of it would take seconds.
_MOST_CHARACTERS_A_TOKEN = 100


class Batcher(ABC, Generic[Job]):
    """One model on one board, with the jobs that share its passes. Only that board calls it."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []

    @abstractmethod
    def has_room_for(self, job: Job) -> bool:
        """Tell whether a job could run beside those that are here."""

    def add(self, job: Job) -> None:
        self.jobs.append(job)

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)

    @abstractmethod
    def step(self) -> None:
        """Take all jobs on, and remove those that finish or fail."""


class ServedModel(ABC):
    """A bundle under a name. It turns a request's input into jobs, with no board."""

    #: Which of EMBEDDINGS, CHAT and the rest it offers.
    uses: tuple[str, ...]

    def __init__(self, name: str, bundle: Bundle) -> None:
        self.name, self.bundle = name, bundle

    @property
    def summary(self) -> str:
        return " and ".join(self.uses)

    @abstractmethod
    def batcher(self, net: Net, may_shrink: bool) -> Batcher[Any]:
        """With `may_shrink`, the model takes shorter texts if the board's memory needs that."""

    def close(self) -> None:  # noqa: B027
        """Release whatever the model holds on the host."""


def refuse_far_too_long(text: str, tokens: int, param: str) -> None:
    """Refuse, without tokenizing it, a text that has no chance to fit so many tokens."""
    if len(text) > _MOST_CHARACTERS_A_TOKEN * tokens:
        raise too_long(
            f"{param} has {len(text):,} characters, and the model takes {tokens:,} tokens. Shorten "
            "it or split it.",
            param,
        )
