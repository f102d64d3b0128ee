"""The models, the boards and the queue of one server."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import as_completed

from matloom.spec.core.arch import ArchLike

from .boards import ServedBoard
from .jobs import JobQueue
from .metrics import ServerMetrics
from .models import ModelList

#: How long the boards may take to end their steps, when the server stops.
_RELEASE_SECONDS = 5
#: Requests whose sound is in memory at once, for each board. Half an hour takes 55 MiB.
_RECORDINGS_A_BOARD = 8


class Service:
    """What the endpoints work with."""

    def __init__(
        self,
        models: ModelList,
        targets: Sequence[str],
        arch: ArchLike | None,
        queue: JobQueue,
        out_of_range: str = "error",
    ) -> None:
        self.models, self.queue = models, queue
        self.boards = [
            ServedBoard(target, arch, list(models), queue, out_of_range) for target in targets
        ]
        self.metrics = ServerMetrics(queue, self.boards)
        self.recordings = asyncio.Semaphore(_RECORDINGS_A_BOARD * len(targets))

    def start(self) -> None:
        """Upload the models to all boards at once. Every board must work at the start."""
        for started in as_completed([board.start() for board in self.boards]):
            started.result()

    def close(self) -> None:
        self.queue.close()
        deadline = time.monotonic() + _RELEASE_SECONDS
        for board in self.boards:
            board.join(max(deadline - time.monotonic(), 0))
        self.models.close()
