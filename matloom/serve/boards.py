"""A thread for each board. It takes jobs from the queue, and hands them back if the board fails."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from matloom.host.driver import Device
from matloom.spec.core.arch import ArchLike
from matloom.spec.link.port import Port
from matloom.support.errors import CapacityError, DeviceError, MatloomError
from matloom.targets import open_port
from matloom.tasks.cores import cores_to_try

from .errors import HttpError, log
from .jobs import BoardJob, JobQueue
from .served import Batcher, ServedModel

#: How often an idle board is asked for a few bytes, and a lost one is looked for.
_CHECK_SECONDS = 2
_CHECK_BYTES = 32
#: A job that has seen so many boards fail may be the cause, and is not tried again.
_MOST_LOST_BOARDS = 4


class ServedBoard:
    """Holds every model on one target, which may be the emulator or a simulator too."""

    def __init__(
        self,
        target: str,
        arch: ArchLike | None,
        models: Sequence[ServedModel],
        queue: JobQueue,
        out_of_range: str = "error",
    ) -> None:
        self.target, self.is_up = target, False
        #: Totals, for the metrics.
        self.jobs = self.steps = self.failures = 0
        self.busy_seconds = 0.0
        self._archs, self._models, self._queue = cores_to_try(target, arch), models, queue
        self._out_of_range = out_of_range
        self._port: Port | None = None
        self._batchers: dict[str, Batcher[Any]] = {}
        self._started: Future[None] = Future()
        # As a daemon, it cannot keep the server from stopping in the middle of an upload.
        self._thread = threading.Thread(target=self._run, name=f"board {target}", daemon=True)

    def start(self) -> "Future[None]":
        """Connect and upload. The result tells when the board is ready, or why it is not."""
        self._thread.start()
        return self._started

    def join(self, seconds: float) -> None:
        """Once the queue is closed, wait for the board to be released."""
        if self._thread.is_alive():
            self._thread.join(seconds)

    def _run(self) -> None:
        try:
            self._connect(is_first=True)
        except BaseException as error:
            self._started.set_exception(error)
            return
        self._queue.add_board()
        self._started.set_result(None)
        while not self._queue.is_closed:
            try:
                self._work()
            except Exception as error:  # Whatever it was, the jobs must not be left here.
                self._recover(error)
        self._disconnect()

    def _connect(self, is_first: bool = False) -> None:
        for tried, arch in enumerate(self._archs, 1):
            is_last = tried == len(self._archs)
            try:
                self._port = open_port(self.target, arch)
                # Clients rely on the context by the time that a board comes back.
                self._load(Device(self._port), may_shrink=is_first and is_last)
            except BaseException as error:
                self._disconnect()
                if is_last or not isinstance(error, CapacityError):
                    raise
            else:
                self.is_up = True
                return

    def _load(self, device: Device, may_shrink: bool) -> None:
        # All weights find their places first, so that each cache is sized for the room between.
        nets = [device.load(model.bundle, self._out_of_range) for model in self._models]
        for model, net in zip(self._models, nets, strict=True):
            self._batchers[model.name] = model.batcher(net, may_shrink)

    def _disconnect(self) -> None:
        port, self._port, self._batchers, self.is_up = self._port, None, {}, False
        if port:
            with suppress(MatloomError, OSError):
                port.close()

    @property
    def _is_busy(self) -> bool:
        return any(batcher.jobs for batcher in self._batchers.values())

    def _work(self) -> None:
        assert self._port
        if not (self._is_busy or self._queue.wait_for_job(_CHECK_SECONDS)):
            self._port.read(0, _CHECK_BYTES)  # so that the health check knows of a loss
        for model in self._batchers:
            # Models that do not fit the memory together are uploaded again at each turn. A turn
            # lasts twice its first step, so that uploads take at most half of the time.
            start = time.monotonic()
            has_stepped = self._step(model)
            end = start + 2 * (time.monotonic() - start)
            while has_stepped and time.monotonic() < end:
                has_stepped = self._step(model)

    def _step(self, model: str) -> bool:
        """Take a model's jobs one step on. Return False if it has none."""
        batcher, start = self._batchers[model], time.monotonic()
        for job in [job for job in batcher.jobs if job.ticket.is_closed]:
            batcher.remove(job)
        self._fill(model, batcher)
        if not batcher.jobs:
            return False
        try:
            batcher.step()
        except DeviceError:
            raise
        except Exception as error:
            self._find_job_at_fault(batcher, error)
        self.steps += 1
        self.busy_seconds += time.monotonic() - start
        return True

    def _fill(self, model: str, batcher: Batcher[Any]) -> None:
        while job := self._queue.take(model, self._is_busy):
            try:
                may_share = not any(each.runs_alone for each in (*batcher.jobs, job))
                if batcher.jobs and not (may_share and batcher.has_room_for(job)):
                    self._queue.put_back([job])
                    return
                batcher.add(job)
                self.jobs += 1
            except Exception as error:
                job.fail(error)

    def _find_job_at_fault(self, batcher: Batcher[Any], error: Exception) -> None:
        """A step that fails is the fault of a job only if that job had the step to itself."""
        jobs = list(batcher.jobs)
        for job in jobs:
            batcher.remove(job)
            job.runs_alone = True
        if len(jobs) == 1:
            jobs[0].fail(error)
        else:
            self._queue.put_back(jobs)

    def _recover(self, error: Exception) -> None:
        """Jobs wait for one try to connect again, since a single fault need not end a board."""
        is_expected = isinstance(error, DeviceError)
        log.warning("lost %s: %s", self.target, error, exc_info=not is_expected)
        self.is_up = False
        self.failures += 1
        self._hand_back([job for batcher in self._batchers.values() for job in batcher.jobs])
        self._disconnect()
        if not self._reconnect():
            self._queue.remove_board()
            while not self._reconnect():
                if self._queue.wait_for_close(_CHECK_SECONDS):
                    return
            self._queue.add_board()
        log.warning("%s is back.", self.target)

    def _reconnect(self) -> bool:
        with suppress(Exception):
            self._connect()
        return self.is_up

    def _hand_back(self, jobs: Sequence[BoardJob]) -> None:
        for job in jobs:
            job.lost_boards += 1
            if job.lost_boards == _MOST_LOST_BOARDS:
                message = (
                    f"A board failed {_MOST_LOST_BOARDS} times during this request. The server's "
                    "log has the cause."
                )
                job.fail(HttpError(503, "board_lost", message))
        self._queue.put_back([job for job in jobs if job.lost_boards < _MOST_LOST_BOARDS])
