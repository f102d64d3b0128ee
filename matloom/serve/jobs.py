"""The queue between the requests, on the event loop, and the boards, each on its own thread."""

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from .errors import HttpError, as_http_error


class BoardJob:
    """A part of a request that one board does. It gives the same result on any, at any time."""

    #: Its request's ticket, and its place among that request's jobs.
    ticket: "Ticket"
    index: int

    def __init__(self, model: str) -> None:
        self.model = model
        #: How many boards have failed while they had it.
        self.lost_boards = 0
        #: Whether a pass that it shared has failed, so that the job at fault must be found.
        self.runs_alone = False

    def give(self, piece: str) -> None:
        self.ticket.post(JobUpdate(self.index, piece))

    def finish(self) -> None:
        self.ticket.post(JobUpdate(self.index, None))

    def fail(self, error: Exception) -> None:
        self.ticket.post(as_http_error(error))


class JobUpdate(NamedTuple):
    job: int
    #: More of the job's text, or None when the job is finished.
    piece: str | None


class Ticket:
    """One request's place in the server, from its headers to the end of its answer."""

    def __init__(self, queue: "JobQueue") -> None:
        #: Its jobs that no board has.
        self.waiting: deque[BoardJob] = deque()
        #: Whether it has queued any.
        self.has_jobs = False
        #: Whether the request is over, so that boards should drop its jobs.
        self.is_closed = False
        self._queue, self._loop = queue, asyncio.get_running_loop()
        self._updates: asyncio.Queue[JobUpdate | HttpError] = asyncio.Queue()
        self._held = ExitStack()

    async def hold(self, places: asyncio.Semaphore) -> None:
        """Wait for one of some places, and keep it until the request is over."""
        try:
            async with asyncio.timeout(self._queue.most_seconds):
                await places.acquire()
        except TimeoutError:
            raise self._queue.waited_too_long() from None
        self._held.callback(places.release)

    def close(self) -> None:
        self.is_closed = True
        self.waiting.clear()
        self._held.close()

    def post(self, update: JobUpdate | HttpError) -> None:
        """Any thread may call this."""
        with suppress(RuntimeError):  # The server has stopped, and its loop is closed.
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def run(self, jobs: Sequence[BoardJob]) -> None:
        """Queue some jobs, and wait until all are finished. Raise the first failure."""
        async for _ in self.follow(jobs):
            pass

    async def follow(self, jobs: Sequence[BoardJob]) -> AsyncIterator[JobUpdate]:
        """Do the same, and yield each update."""
        for index, job in enumerate(jobs):
            job.ticket, job.index = self, index
        self._queue.put(self, jobs)
        unfinished = len(jobs)
        while unfinished:
            try:
                async with asyncio.timeout(self._queue.most_seconds):
                    update = await self._updates.get()
            except TimeoutError:
                if len(self.waiting) == unfinished:
                    raise self._queue.waited_too_long() from None
                continue  # A board has a job, and the driver bounds each of its waits.
            if isinstance(update, HttpError):
                raise update
            unfinished -= update.piece is None
            yield update


class JobQueue:
    """Admits requests, and hands their jobs to boards.

    Requests take turns, a job at a time, so that a large one does not hold up those behind it.
    """

    def __init__(self, most_requests: int, most_seconds: float) -> None:
        self.most_requests, self.most_seconds = most_requests, most_seconds
        self.is_closed = False
        self._changed = threading.Condition()
        self._tickets: set[Ticket] = set()
        #: The tickets that have waiting jobs, in the order of their turns.
        self._turns: OrderedDict[Ticket, None] = OrderedDict()
        self._boards = self._idle_boards = 0

    @property
    def requests(self) -> int:
        return len(self._tickets)

    @property
    def waiting_requests(self) -> int:
        return len(self._turns)

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        """Hold a place for a request. Leaving gives up whichever of its jobs are unfinished."""
        with self._changed:
            if len(self._tickets) >= self.most_requests:
                message = f"The queue is full, with {self.most_requests} requests. Try again soon."
                raise HttpError(429, "queue_full", message)
            self._tickets.add(ticket := Ticket(self))
        try:
            yield ticket
        finally:
            with self._changed:
                ticket.close()
                self._tickets.remove(ticket)
                self._turns.pop(ticket, None)

    def put(self, ticket: Ticket, jobs: Sequence[BoardJob]) -> None:
        with self._changed:
            if self.is_closed or not self._boards:
                raise self._unavailable()
            ticket.has_jobs = True
            ticket.waiting.extend(jobs)
            self._turns[ticket] = None
            self._changed.notify_all()

    def put_back(self, jobs: Sequence[BoardJob]) -> None:
        """Return jobs that a board took. They have the next turns."""
        with self._changed:
            for job in reversed(jobs):
                if not job.ticket.is_closed:
                    job.ticket.waiting.appendleft(job)
                    self._turns[job.ticket] = None
                    self._turns.move_to_end(job.ticket, last=False)
            self._changed.notify_all()

    def take(self, model: str, is_busy: bool) -> BoardJob | None:
        """Return a model's next job. A board that is busy leaves it to one that is idle."""
        with self._changed:
            ticket = next((each for each in self._turns if each.waiting[0].model == model), None)
            if ticket is None or (is_busy and self._idle_boards):
                return None
            job = ticket.waiting.popleft()
            del self._turns[ticket]
            if ticket.waiting:
                self._turns[ticket] = None
            return job

    def wait_for_job(self, seconds: float) -> bool:
        """Let an idle board wait. Return False if nothing has happened in that time."""
        with self._changed:
            self._idle_boards += 1
            has_news = self._changed.wait_for(lambda: bool(self._turns) or self.is_closed, seconds)
            self._idle_boards -= 1
            return has_news

    def wait_for_close(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.is_closed, seconds)

    def add_board(self) -> None:
        with self._changed:
            self._boards += 1

    def remove_board(self) -> None:
        """With no board left, requests fail at once and do not wait."""
        with self._changed:
            self._boards -= 1
            if not self._boards:
                self._fail_all()

    def close(self) -> None:
        """Fail the requests that are left, and let the boards stop."""
        with self._changed:
            self.is_closed = True
            self._fail_all()
            self._changed.notify_all()

    def waited_too_long(self) -> HttpError:
        message = (
            f"The request waited {self.most_seconds:g} seconds for its turn. Try again later, or "
            "start the server with a longer --timeout."
        )
        return HttpError(503, "queue_timeout", message)

    def _fail_all(self) -> None:
        for ticket in self._tickets:
            if ticket.has_jobs:  # For the others, a board may be back in time.
                ticket.post(self._unavailable())

    def _unavailable(self) -> HttpError:
        if self.is_closed:
            return HttpError(503, "shutting_down", "The server is stopping. Try again later.")
        message = (
            "The server has lost every board, and keeps trying to connect again. Check their "
            "cables and power. Its log has the cause."
        )
        return HttpError(503, "board_lost", message)
