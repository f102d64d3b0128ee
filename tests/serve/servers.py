"""Servers for tests, on the loopback: in this process, or as the command."""

import http.client
import json
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from matloom.serve.jobs import JobQueue
from matloom.serve.listening import HttpServer, Listener
from matloom.serve.models import ModelList
from matloom.serve.service import Service

#: No test waits longer for anything. It is there to end a test that would hang.
PATIENCE = 300


class Reply(NamedTuple):
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def problem(self):
        return self.status, self.json["error"]["code"]

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def events(self):
        lines = [line.removeprefix("data: ") for line in self.text.split("\n\n") if line]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]


def reply_to(connection):
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read().decode())


class Client:
    """Plain HTTP, for what a well-behaved library would not send."""

    def __init__(self, url):
        self.url, self.address = url, (urlsplit(url).hostname, urlsplit(url).port)

    def connect(self):
        return http.client.HTTPConnection(*self.address, timeout=PATIENCE)

    def start(self, path, body=None, headers=None):
        """Send a request, and return its connection. With no body, it is a GET."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        with closing(self.start(path, body, headers)) as connection:
            return reply_to(connection)

    def metric(self, name, **labels):
        """Return the sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.ask("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(bundles, boards=1, key=None, queue=64, timeout=PATIENCE, arch=None, **options):
    """Yield a client of a server in this process. Its `service` and `server` can be looked into."""
    service = Service(
        ModelList(bundles, **options), ["emu"] * boards, arch, JobQueue(queue, timeout)
    )
    with closing(Listener("127.0.0.1", 0, key)) as listener, closing(service):
        service.start()
        client = Client(listener.url)
        client.service, client.server = service, HttpServer(service, listener.rules)
        thread = threading.Thread(target=client.server.run, args=([listener.socket],))
        thread.start()
        try:
            yield client
        finally:
            client.server.should_exit = True
            thread.join()


@contextmanager
def command(*words):
    """Run `matloom`, and yield its process and the first line that it prints."""
    words = [sys.executable, "-m", "matloom", *map(str, words)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()
