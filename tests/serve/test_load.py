"""The command under load. With `-s`, these print the manual's figures."""

import gc
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import pytest

import matloom
from matloom.serve.models import ModelList
from tests.serve.references import said
from tests.serve.servers import Client, command, reply_to, serving, wait_until

pytestmark = pytest.mark.slow

EMBED, CHAT = "/v1/embeddings", "/v1/chat/completions"
MALFORMED = [b"{", {"input": 7}, {"input": [2, 999, 3]}, {"input": "a " * 99}, {"inputs": "a"}]


class Case(NamedTuple):
    path: str
    body: dict
    wanted: Any


def cases(alone, count=60, tokens=4, longest=12):
    """Embeddings, and chats that are greedy or sampled, whole or streamed."""
    rng, found = np.random.default_rng(0), []
    for n in range(count):
        text = " ".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), rng.integers(1, longest)))
        if n % 2:
            found.append(Case(EMBED, {"input": text}, alone.embedding(text)))
            continue
        sampling = {"temperature": 1.5, "seed": n} if n % 3 else {}
        body = {"messages": said(text), "max_tokens": tokens, "stream": n % 4 == 0, **sampling}
        found.append(Case(CHAT, body, alone.text(said(text), tokens, **sampling)))
    return found


def answer(client, case):
    reply = client.ask(case.path, case.body)
    assert reply.status == 200, reply.text
    if case.path == EMBED:
        return reply.json["data"][0]["embedding"]
    if not case.body["stream"]:
        return reply.json["choices"][0]["message"]["content"]
    *events, done = reply.events
    assert done == "[DONE]"
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


def resident_mib(process):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) / 1024


def test_16_clients_and_2000_requests(encoder_file, chatter_file, alone):
    known = cases(alone)
    with command("serve", encoder_file, chatter_file, "--port", 0) as (process, url):
        client, memory = Client(url), []

        def request(n):
            if n % 40 == 0:  # This client leaves at once, and the next in the middle of its text.
                client.start(CHAT, {"messages": said("a b")}).close()
            elif n % 40 == 20:
                with closing(client.start(CHAT, {"messages": said("c"), "stream": True})) as sent:
                    with closing(sent.getresponse()) as response:
                        assert response.readline().startswith(b"data: ")
            elif n % 20 == 10:
                assert client.ask(EMBED, MALFORMED[n // 20 % len(MALFORMED)]).status == 400
            else:
                case = known[n * 7919 % 61 % len(known)]
                assert answer(client, case) == case.wanted

        with ThreadPoolExecutor(16) as clients:
            for start in range(0, 2000, 250):
                list(clients.map(request, range(start, start + 250)))
                memory.append(resident_mib(process))
        wait_until(lambda: client.metric("matloom_requests_open") == 0)
        jobs, steps = (client.metric(f"matloom_board_{name}_total") for name in ("jobs", "steps"))
        print(f"\nMiB after each 250: {np.round(memory, 1)}; {jobs:.0f} jobs in {steps:.0f} steps")
        assert client.metric("matloom_requests_total", status="400") == 100
        assert client.metric("matloom_requests_total", status="500") == 0
    # The first requests fill the caches of programs.
    assert memory[-1] < 1.05 * memory[3]


def test_the_time_that_the_server_adds(encoder_file, chatter_file, bundles, alone):
    """Each request alternates with the same work in this process, on a net like the server's."""
    encoder = ModelList({"encoder": bundles["encoder"]}).named("encoder")
    net = matloom.connect("emu").load(encoder.bundle)
    inputs = encoder.tokenizer.pad(encoder.tokenizer.rows(["a b c"]))
    ids = alone.tokenizers["chatter"].ids("[CLS] u : a b c [CLS] a :", marks=False)
    chat = {"messages": said("a b c"), "max_tokens": 1}
    pairs = [
        (EMBED, {"input": "a b c"}, lambda: net(**inputs)),
        (CHAT, chat, lambda: list(matloom.generate(alone.nets["chatter"], ids, 1))),
    ]
    with command("serve", encoder_file, chatter_file, "--port", 0) as (_, url):
        client = Client(url)
        for path, body, direct in pairs:
            with closing(client.connect()) as connection:

                def served(path=path, body=body):
                    connection.request("POST", path, json.dumps(body))
                    assert reply_to(connection).status == 200

                served(), direct()  # which makes their programs
                before, own = client.metric("process_cpu_seconds_total"), 0
                for _ in range(100):
                    served()
                    start = time.process_time()
                    direct()
                    own += time.process_time() - start
            theirs = client.metric("process_cpu_seconds_total") - before
            print(f"\n{path}: {10 * theirs:.1f} CPU ms served, {10 * own:.1f} direct")


def test_a_request_leaves_nothing_behind(bundles):
    """With few shapes of passes, the caches of programs are full at once."""
    chat = {"messages": said("a b"), "max_tokens": 1}

    def objects_after(rounds):
        for n in range(rounds):
            assert client.ask(EMBED, {"input": "a b"}).status == 200
            assert client.ask(EMBED, MALFORMED[n % len(MALFORMED)]).status == 400
            assert client.ask(CHAT, chat | {"stream": n % 2 == 0}).status == 200
            client.start(EMBED, {"input": "a b"}).close()
            wait_until(lambda: not client.server.server_state.connections)
            wait_until(lambda: not client.service.boards[0]._is_busy)
        gc.collect()
        return len(gc.get_objects())

    with serving(bundles) as client:
        before = objects_after(10)
        assert objects_after(50) - before < 50


def test_two_virtual_boards_with_one_killed(encoder_file, alone, tmp_path):
    """The simulation carries about a kilobyte a second, so there is one model, in few shapes."""
    texts = [f"{first} {second}" for first in "abcdef" for second in "wxyz"]
    known = [Case(EMBED, {"input": text}, alone.embedding(text)) for text in texts]
    with ExitStack() as stack:
        boards, ports = [], [tmp_path / "first", tmp_path / "second"]
        for port in ports:
            process, terminal = stack.enter_context(
                command("virtual-board", "--board", "ulx3s-12f")
            )
            boards.append(process)
            # The link goes with the board. Its terminal's own name may be given out again.
            port.symlink_to(terminal)
        words = encoder_file, "--port", 0, "--on", ports[0], "--on", ports[1]
        client = Client(stack.enter_context(command("serve", *words))[1])

        def jobs(board):
            return client.metric("matloom_board_jobs_total", board=board)

        with ThreadPoolExecutor(3) as clients:
            answers = [clients.submit(answer, client, case) for case in known]
            answers[5].result()
            before = jobs("0")
            wait_until(lambda: jobs("0") > before)
            ports[0].unlink()
            boards[0].kill()
            assert [each.result() for each in answers] == [case.wanted for case in known]
        print(
            f"\n{len(answers)} requests; the boards took {jobs('0'):.0f} and {jobs('1'):.0f} jobs"
        )
        # Some were taken twice, so the board died with work in hand.
        assert jobs("0") + jobs("1") > len(answers)
        assert client.ask("/health").json == {"status": "degraded", "boards": 2, "boards_up": 1}
