"""What the server counts, in Prometheus's format."""

from collections.abc import Iterator, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .boards import ServedBoard
from .jobs import JobQueue

#: From an embedding on a fast board to a long answer on a slow one.
_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
#: Each counter of a board: its attribute, and what it counts.
_OF_A_BOARD = {
    "jobs": "Jobs that the board has taken",
    "steps": "Steps, each of which took all jobs of one model on",
    "busy_seconds": "Time in steps, with the host's share",
    "failures": "Times that the board was lost",
}


class ServerMetrics(Collector):
    def __init__(self, queue: JobQueue, boards: Sequence[ServedBoard]) -> None:
        self._queue, self._boards = queue, boards
        self.registry = registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "matloom_requests", "Requests that have ended", ["path", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "matloom_request_seconds",
            "Time from a request's headers to the end of its answer",
            ["path"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = prometheus.Counter(
            "matloom_tokens", "Tokens of answered requests", ["model", "kind"], registry=registry
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def count_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        self._seconds.labels(path).observe(seconds)

    def count_tokens(self, model: str, prompt: int, completion: int = 0) -> None:
        self._tokens.labels(model, "prompt").inc(prompt)
        self._tokens.labels(model, "completion").inc(completion)

    def collect(self) -> Iterator[Metric]:
        """Yield the figures that the queue and the boards keep themselves."""
        queue, labels = self._queue, ["board", "target"]
        yield GaugeMetricFamily("matloom_requests_open", "Requests with a place", queue.requests)
        yield GaugeMetricFamily(
            "matloom_requests_waiting", "Requests with a job in the queue", queue.waiting_requests
        )
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            "is_up": GaugeMetricFamily("matloom_board_up", "1 if the board works", labels=labels)
        }
        for name, meaning in _OF_A_BOARD.items():
            families[name] = CounterMetricFamily(f"matloom_board_{name}", meaning, labels=labels)
        for attribute, family in families.items():
            for number, board in enumerate(self._boards):
                family.add_metric([str(number), board.target], float(getattr(board, attribute)))
            yield family
