"""Requests that share passes and boards: clients that leave, queues that fill, boards that fail."""

import itertools
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from matloom.host.generate import engine
from matloom.host.ranges.calls import Suspects
from matloom.host.ranges.measuring import Referee, Wrong
from matloom.serve import boards, listening
from matloom.sim.emulator import Emulator
from matloom.spec.core.arch import PRESETS
from matloom.support.errors import CapacityError, DeviceError
from tests.serve.references import said
from tests.serve.servers import PATIENCE, Reply, reply_to, serving, wait_until

EMBED, CHAT = "/v1/embeddings", "/v1/chat/completions"


class Unreliable(Emulator):
    """An emulator whose runs can be held up, and whose link can be cut."""

    def __init__(self, arch, state):
        super().__init__(arch)
        self._state = state
        self._check_link()

    def run(self, *arguments):
        assert self._state.may_run.wait(PATIENCE)
        self._state.runs_left -= 1
        self._check_link()
        return super().run(*arguments)

    def read(self, *arguments):
        self._check_link()
        return super().read(*arguments)

    def _check_link(self):
        if self._state.runs_left < 0:
            raise DeviceError("The cable is out.")


@contextmanager
def unreliable(monkeypatch, bundles, **options):
    """Yield a client, and the state of each board's `Unreliable`."""
    states = {}

    def open_port(target, arch):
        state = states.setdefault(threading.current_thread(), SimpleNamespace())
        if not vars(state):
            state.may_run, state.runs_left = threading.Event(), float("inf")
            state.may_run.set()
        return Unreliable(PRESETS["ulx3s-85f"], state)

    monkeypatch.setattr(boards, "open_port", open_port)
    monkeypatch.setattr(boards, "_CHECK_SECONDS", 0.02)
    with serving(bundles, **options) as client:
        try:
            yield client, [states[board._thread] for board in client.service.boards]
        finally:
            for state in states.values():
                state.may_run.set()


def hold(client, state):
    """Keep the one board in the middle of a request, and return that request's connection."""
    [board], jobs = client.service.boards, client.service.boards[0].jobs
    state.may_run.clear()
    connection = client.start(EMBED, {"input": "a"})
    wait_until(lambda: board.jobs > jobs)
    return connection


def together(client, state, requests):
    """Queue some requests while the board is held, so that they meet. Return their replies."""
    connections = [hold(client, state)]
    for count, request in enumerate(requests, 1):
        connections.append(client.start(*request))
        wait_until(lambda count=count: client.service.queue.waiting_requests == count)
    state.may_run.set()
    replies = [reply_to(connection) for connection in connections]
    for connection in connections:
        connection.close()
    return replies[1:]


def vector(reply):
    return reply.json["data"][0]["embedding"]


def content(reply):
    return reply.json["choices"][0]["message"]["content"]


def streamed(events):
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


@pytest.fixture(scope="module")
def board(bundles):
    with pytest.MonkeyPatch.context() as patch, unreliable(patch, bundles, queue=6) as found:
        client, [state] = found
        yield client, state


def test_requests_share_steps(board, alone):
    (client, state), texts = board, ["b", "c d e f g h i j k l"]
    steps = client.metric("matloom_board_steps_total")
    requests = [(EMBED, {"input": text}) for text in texts]
    requests += [(CHAT, {"messages": said(text), "max_tokens": 1}) for text in texts]
    replies = together(client, state, requests)
    assert list(map(vector, replies[:2])) == [alone.embedding(text) for text in texts]
    assert list(map(content, replies[2:])) == [alone.text(said(text), 1) for text in texts]
    wait_until(lambda: client.metric("matloom_board_steps_total") >= steps + 3)
    assert client.metric("matloom_board_steps_total") == steps + 3


def test_an_id_that_fails_a_pass_fails_only_its_own_request(board, alone):
    requests = [(EMBED, {"input": given}) for given in ("b", [2, 999, 3], "c d")]
    before, bad, after = together(*board, requests)
    assert bad.problem == (400, "invalid_value") and "999" in bad.message
    assert [vector(before), vector(after)] == [alone.embedding("b"), alone.embedding("c d")]


def test_a_wrong_embedding_fails_only_its_own_request(board, alone, monkeypatch):
    wanted, z = alone.embedding("b"), alone.tokenizers["encoder"].ids("z")[1]

    def wrong(self, referee, inputs, outputs):
        return [Wrong(n, 0.0, "Why.") for n, ids in enumerate(inputs["input_ids"]) if z in ids]

    monkeypatch.setattr(Suspects, "wrong", wrong)
    requests = [(EMBED, {"input": given}) for given in ("b", ["c", "d", "z"], "b")]
    before, bad, after = together(*board, requests)
    assert bad.problem == (422, "out_of_range") and "answer to input[2] is wrong" in bad.message
    assert vector(before) == vector(after) == wanted


def test_wrong_logits_fail_only_their_own_request(board, alone, monkeypatch):
    """Every row is measured, and the second of the three in the first pass is found wrong."""
    wanted, measure, calls = alone.text(said("b"), 3), Referee.of_logits, []

    def of_logits(self, expected, found):
        calls.append(found)
        return measure(self, expected, -found if len(calls) == 2 else found)

    monkeypatch.setattr("matloom.host.generate.decoder.Decoder._cause", lambda *_: "Why.")
    monkeypatch.setattr(Referee, "of_logits", of_logits)
    requests = [(CHAT, {"messages": said(text), "max_tokens": 3}) for text in "bzb"]
    before, bad, after = together(*board, requests)
    assert bad.problem == (422, "out_of_range")
    assert content(before) == content(after) == wanted


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(board):
    client, state = board
    [served], queue = client.service.boards, client.service.queue
    with closing(hold(client, state)) as held:
        jobs = served.jobs
        waiting = [client.start(CHAT, {"messages": said("a"), "stream": n > 2}) for n in range(5)]
        wait_until(lambda: queue.waiting_requests == 5)
        refused = client.ask(EMBED, {"input": "a"})
        assert refused.problem == (429, "queue_full") and refused.headers["Retry-After"]
        assert client.ask("/health").status == 200
        for connection in waiting:
            connection.close()
        wait_until(lambda: client.metric("matloom_requests_total", status="499") == 5)
        assert queue.requests == 1
        state.may_run.set()
        assert reply_to(held).status == 200
    assert served.jobs == jobs


def test_a_text_stops_when_its_client_leaves(board):
    client, state = board
    [served], request = client.service.boards, {"messages": said("a"), "stream": True}
    jobs, steps = served.jobs, served.steps
    state.may_run.clear()
    with closing(client.start(CHAT, request)):
        wait_until(lambda: served.jobs > jobs)
    wait_until(lambda: client.service.queue.requests == 0)
    state.may_run.set()
    wait_until(lambda: not served._is_busy)
    assert served.steps <= steps + 2


def test_a_wait_for_a_turn_is_bounded_and_a_running_request_is_not_cut(board, monkeypatch):
    client, state = board
    monkeypatch.setattr(client.service.queue, "most_seconds", 0.5)
    with closing(hold(client, state)) as held:
        assert client.ask(EMBED, {"input": "b"}).problem == (503, "queue_timeout")
        state.may_run.set()
        assert reply_to(held).status == 200


def test_a_stream_goes_on_from_another_board_and_lost_boards_come_back(bundles, alone, monkeypatch):
    seeds = itertools.count(5)  # The request has none, so the server draws one.
    monkeypatch.setattr("secrets.randbits", lambda bits: next(seeds))
    request = {"messages": said("a b"), "max_tokens": 12, "temperature": 2, "stream": True}
    with unreliable(monkeypatch, {"chatter": bundles["chatter"]}, boards=2) as (client, states):
        served = client.service.boards
        for state in states:
            state.may_run.clear()
        with closing(client.start(CHAT, request)) as connection:
            wait_until(lambda: any(board.jobs for board in served))
            first, second = states if served[0].jobs else states[::-1]
            first.runs_left = 2
            first.may_run.set()
            response = connection.getresponse()  # which comes with the first piece
            wait_until(lambda: all(board.jobs for board in served))
            second.may_run.set()
            *events, done = Reply(200, {}, response.read().decode()).events
        assert (streamed(events), done) == (
            alone.text(said("a b"), 12, temperature=2, seed=5),
            "[DONE]",
        )
        assert client.ask("/health").json["status"] == "degraded"

        second.runs_left = 2
        *events, last = client.ask(CHAT, request).events
        assert events and last["error"]["code"] == "board_lost"
        assert client.ask(CHAT, request).problem == (503, "board_lost")
        assert client.ask("/health").status == 503

        first.runs_left = second.runs_left = float("inf")
        wait_until(lambda: client.service.queue._boards == 2)
        assert client.ask(CHAT, {"messages": said("a"), "max_tokens": 1}).status == 200
        first.runs_left = -1  # while it is idle
        wait_until(lambda: client.metric("matloom_board_up") == 1)


def test_a_request_that_fails_every_board_is_given_up(bundles, monkeypatch):
    def fault(*_):
        raise DeviceError("The core stopped with a fault.")

    with serving({"encoder": bundles["encoder"]}) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Emulator, "run", fault)
            reply = client.ask(EMBED, {"input": "a"})
        assert reply.problem == (503, "board_lost") and "4 times" in reply.message
        assert client.ask(EMBED, {"input": "a"}).status == 200


@pytest.mark.parametrize(("grace", "status"), [(PATIENCE, 200), (0, 503)])
def test_a_server_that_stops_ends_its_requests(bundles, monkeypatch, grace, status):
    with unreliable(monkeypatch, {"encoder": bundles["encoder"]}) as (client, [state]):
        monkeypatch.setattr(listening, "GRACE_SECONDS", grace)
        with closing(hold(client, state)) as held:
            client.server.should_exit = True
            wait_until(lambda: not client.server.servers[0].is_serving())
            if grace:
                state.may_run.set()
            assert reply_to(held).status == status


def test_the_context_shrinks_to_the_memory_unless_it_was_chosen(bundles, monkeypatch):
    def decoder_for(session, steps, tokens, *others, real=engine.decoder_for):
        if tokens > 40:
            raise CapacityError("The keys and values do not fit.")
        return real(session, steps, tokens, *others)

    monkeypatch.setattr(engine, "decoder_for", decoder_for)
    monkeypatch.setattr("matloom.serve.generators._LEAST_CONTEXT", 8)
    chatter = {"chatter": bundles["chatter"]}
    with serving(chatter, arch="ulx3s-85f") as client:
        reply = client.ask(CHAT, {"messages": said("a"), "max_tokens": 40})
    assert "context length is 32 tokens" in reply.message
    with pytest.raises(CapacityError), serving(chatter, arch="ulx3s-85f", context=64):
        pass
