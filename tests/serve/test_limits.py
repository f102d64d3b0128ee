"""Who may use the server, and how much of it."""

import json
import signal
import socket
from contextlib import closing

import pytest
from starlette.datastructures import Headers

import matloom
from matloom.cli import serve
from matloom.serve import bodies, listening
from matloom.serve.access import AccessRules
from matloom.serve.errors import HttpError
from tests.serve.servers import PATIENCE, Client, command, reply_to, serving, wait_until


def test_the_loopback_refuses_other_names_and_web_pages(client):
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1", "[::1]:80"):
        assert client.ask("/v1/models", headers={"Host": host}).status == 200
    for host in ("a.example", "localhost.a.example", "127.0.0.1.a.example", "[", ""):
        assert client.ask("/health", headers={"Host": host}).problem == (403, "host_not_allowed")
    for origin in ("https://a.example", "null", "http://localhost:3000"):
        reply = client.ask("/v1/embeddings", {"input": "a"}, {"Origin": origin})
        assert reply.problem == (403, "origin_not_allowed")


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_any_other_address_needs_a_key(address):
    """The rules alone: nothing is bound."""
    with pytest.raises(matloom.MatloomError, match="needs a key"):
        AccessRules(address)
    with pytest.raises(matloom.MatloomError, match="not empty"):
        AccessRules(address, "")
    rules = AccessRules(address, "secret")
    rules.check_sender(Headers({"host": "board.example"}))
    with pytest.raises(HttpError, match="key is missing"):
        rules.check_key(Headers({"host": "localhost"}))


def test_the_rule_is_applied_before_there_is_a_socket(cli, monkeypatch):
    monkeypatch.delenv("MATLOOM_API_KEY", raising=False)
    monkeypatch.setattr(socket, "socket", None)
    outcome = cli("serve", "model.loom", "--host", "0.0.0.0")
    assert outcome.status == 2 and "needs a key" in outcome.err


def test_a_key_guards_all_but_the_health_check(bundles):
    with serving({"encoder": bundles["encoder"]}, key="secret") as client:
        for given in ("", "Bearer secre", "Basic secret", "Bearer s\xe9cret"):
            for path in ("/v1/models", "/metrics", "/elsewhere"):
                reply = client.ask(path, headers={"Authorization": given})
                assert reply.problem == (401, "invalid_api_key")
        right = {"Authorization": "Bearer secret"}
        assert client.ask("/v1/embeddings", {"input": "a"}, right).status == 200
        assert client.ask("/health").json == {"status": "ok", "boards": 1, "boards_up": 1}


def test_a_body_is_bounded_whether_or_not_it_states_its_size(client, monkeypatch):
    stated = {"Content-Length": str(1 << 40), "Content-Type": "multipart/form-data; boundary=x"}
    for path in ("/v1/embeddings", "/v1/audio/transcriptions"):
        assert client.ask(path, b"", stated).problem == (413, "request_too_large")
    monkeypatch.setattr(bodies, "MOST_JSON_BYTES", 1000)
    assert client.ask("/v1/embeddings", iter([b" " * 600] * 2)).problem == (
        413,
        "request_too_large",
    )


def test_a_silent_client_is_not_waited_for(client, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_BODY_SECONDS", 0.05)
    with closing(client.start("/v1/embeddings", b"{", {"Content-Length": "9"})) as connection:
        assert reply_to(connection).problem == (408, "request_timeout")
    monkeypatch.setattr(listening, "CLIENT_SECONDS", 0.2)
    with socket.create_connection(client.address, PATIENCE) as connection:
        connection.sendall(b"POST /v1/embeddings HTTP/1.1\r\n")
        assert connection.recv(1) == b""
    wait_until(lambda: client.service.queue.requests == 0)


def test_a_client_that_reads_nothing_is_dropped(client):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(client.address)
        connections = client.server.server_state.connections

        def ours():
            return [each for each in list(connections) if each.client == connection.getsockname()]

        wait_until(ours)
        [served] = ours()
        served.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        connection.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * 60)
        wait_until(lambda: served.flow.write_paused)

        def is_dropped_at_next_look():
            served.loop.call_soon_threadsafe(served._drop_if_stalled)
            return not ours()

        wait_until(is_dropped_at_next_look)


def test_a_models_name_shows_no_path(tmp_path):
    given = [f"hf:{tmp_path}", f"hf:{tmp_path}:AutoModel", "hf:org/name", "folder/model.loom"]
    assert serve._names(given) == [tmp_path.name, f"{tmp_path.name}:AutoModel", "org/name", "model"]


@pytest.mark.slow
def test_the_command_prints_its_url_first_and_stops_cleanly(encoder_file, alone, cli):
    with command("serve", encoder_file, "--port", 0) as (process, url):
        client = Client(url)
        assert url == f"http://127.0.0.1:{client.address[1]}/v1"
        body = b"\xef\xbb\xbf" + json.dumps({"model": "encoder", "input": "a"}).encode()
        [found] = client.ask("/v1/embeddings", body).json["data"]
        assert found["embedding"] == alone.embedding("a")
        assert (
            "Choose another --port" in cli("serve", encoder_file, "--port", client.address[1]).err
        )
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0


def test_what_cannot_be_served_is_refused_at_the_start(cli, encoder_file, bundles, tmp_path):
    matloom.Bundle(bundles["encoder"].graph).save(tmp_path / "bare.loom")
    assert "bare has no tokenizer" in cli("serve", tmp_path / "bare.loom", "--port", 0).err
    assert "named encoder" in cli("serve", encoder_file, encoder_file, "--port", 0).err
    outcome = cli("serve", encoder_file, "--port", 0, "--on", "emu", "--on", tmp_path / "absent")
    assert (outcome.status, outcome.out) == (2, "") and "Cannot open" in outcome.err
