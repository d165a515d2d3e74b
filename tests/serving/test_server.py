"""The protocol, who may connect, and clients that misbehave."""

import http.client
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from tests.serving.adapters import Doubling
from tests.serving.clients import HANG_SECONDS, ask, client_of, packed, paused, serving, wait_until, working
from tests.support.runs import refusal
from vla_rl.config.schema import ServeConfig
from vla_rl.serving.access import KEY_VARIABLE, Gate

DOUBLING = "adapter=tests.serving.adapters:Doubling"
GOOD, DOUBLED = {"state": [1, 2]}, [[2, 4]]
HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
)


def health(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=HANG_SECONDS)
    connection.request("GET", "/healthz")
    with connection.getresponse() as response:
        return response.status


def status(server, **options):
    try:
        with client_of(server.url, **options) as client:
            assert client.send(GOOD).actions().tolist() == DOUBLED
            return client.connection.response.status_code
    except InvalidStatus as refused:
        return refused.response.status_code


def raw(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), HANG_SECONDS)
    connection.sendall(data)
    return connection


def test_a_reply_has_a_chunk_its_timing_and_the_adapter_s_other_outputs():
    with serving(DOUBLING, "serve.prompt=rest") as server, client_of(server.url, compression="deflate") as client:
        assert server.url == f"ws://127.0.0.1:{server.port}"
        assert "Sec-WebSocket-Extensions" not in client.connection.response.headers
        assert client.metadata["default_prompt"] == "rest"
        actions = client.send(GOOD).actions()
        assert (actions.dtype, actions.tolist(), client.reply["heard"]) == (np.float32, DOUBLED, "rest")
        assert client.reply["server_timing"]["infer_ms"] > 0 and client.reply["server_timing"]["batch_size"] == 1


def test_health_and_new_clients_are_answered_during_an_inference():
    with serving(DOUBLING) as server, client_of(server.url) as slow:
        try:
            slow.send(GOOD | {"prompt": "slow"})
            assert Doubling.entered.wait(HANG_SECONDS) and health(server) == 200
            with client_of(server.url) as other:
                assert other.metadata == slow.metadata
            server.batcher.stop()
        finally:
            Doubling.released.set()
        assert slow.actions().tolist() == DOUBLED


def test_bad_messages_and_leaving_clients_disturb_nobody_in_their_batch(server_log):
    bad = [
        (b"\xc1", "not valid msgpack"),
        (b"", "not msgpack"),
        ([1, 2], "must be a map"),
        ({"state": np.array([1j, 2])}, "dtype '<c16' is refused"),
        (GOOD | {"noise_seed": -1}, "'noise_seed' must be a whole number"),
        ({"state": [1, 2, 3]}, "failed on this observation with RuntimeError"),
        (GOOD | {"prompt": "crash"}, "RuntimeError: the arm fell off"),
        (GOOD | {"prompt": "nan"}, "not finite"),
        (GOOD | {"prompt": "talk"}, "gives completion, not actions"),
    ]
    with paused(DOUBLING) as server, ExitStack() as stack:

        def sent(message):
            return stack.enter_context(client_of(server.url)).send(message)

        pairs = [(sent({"state": [row, 1]}), sent(message)) for row, (message, _) in enumerate(bad)]
        leaving = sent(GOOD)
        wait_until(lambda: server.batcher.waiting == 2 * len(bad) + 1)
        leaving.connection.socket.shutdown(socket.SHUT_RDWR)
        with working(server):
            for row, (good, other) in enumerate(pairs):
                assert bad[row][1] in other.error()
                assert good.actions().tolist() == [[2 * row, 2]]
                assert good.reply["server_timing"]["batch_size"] == 2 * len(bad) + 1
                assert good.send(GOOD).actions().tolist() == DOUBLED
            assert "not a text frame" in sent("{}").error()
    assert "adapters.py, line" in server_log() and "Traceback" not in server_log()


def test_a_batch_is_no_larger_than_its_setting_and_the_oldest_go_first():
    with paused(DOUBLING, "serve.batch=2") as server, ExitStack() as stack:
        clients = []
        for _ in range(3):
            clients.append(stack.enter_context(client_of(server.url)).send(GOOD))
            wait_until(lambda: server.batcher.waiting == len(clients))
        with working(server):
            assert [client.actions().tolist() for client in clients] == [DOUBLED] * 3
        assert [client.reply["server_timing"]["batch_size"] for client in clients] == [2, 2, 1]


def test_a_message_over_the_limit_is_refused_by_its_header():
    with serving(DOUBLING, "serve.max_message_mb=1") as server:
        assert ask(server, GOOD | {"spare": bytes(2**20 - 100)}).tolist() == [DOUBLED]
        with client_of(server.url) as client:
            client.connection.socket.sendall(b"\x82\xff" + (2**20 + 1).to_bytes(8) + bytes(4))
            assert client.close_code() == 1009


def test_stalled_clients_hold_up_neither_others_nor_the_end(monkeypatch):
    monkeypatch.setattr("vla_rl.serving.server.CLOSING_SECONDS", 0.05)
    message = packed(GOOD)
    frame = bytes([0x82, 0x80 + len(message), 0, 0, 0, 0]) + message
    with ExitStack() as stack:
        with serving(DOUBLING) as server:
            starts = (b"", HANDSHAKE, HANDSHAKE + b"\r\n" + frame[:9], HANDSHAKE + b"\r\n" + frame * 200)
            stalled = [stack.enter_context(raw(server, data)) for data in starts]
            assert ask(server, GOOD).tolist() == [DOUBLED]
        assert stalled[2].makefile("rb").read().startswith(b"HTTP/1.1 101")


@pytest.mark.parametrize("in_settings", [True, False])
def test_the_key_is_checked_before_the_handshake_ends_and_never_told(monkeypatch, server_log, in_settings):
    monkeypatch.setenv(KEY_VARIABLE, "other" if in_settings else "sesame")
    with serving(DOUBLING, *["serve.api_key=sesame"] * in_settings) as server:
        for values in ([], ["Api-Key other"], ["Api-Key sesam"], ["Api-Key sesame1"], ["Basic sesame"], ["Api-Key é"]):
            assert status(server, additional_headers=[("Authorization", value) for value in values]) == 401
        assert (
            status(server, additional_headers=[("Authorization", f"Api-Key {key}") for key in ("a", "sesame")]) == 401
        )
        assert status(server, additional_headers={"Authorization": "Api-Key sesame"}) == 101
        with client_of(server.url, additional_headers={"Authorization": "Api-Key sesame"}) as client:
            assert "sesame" not in str(client.metadata)
        with raw(server, HANDSHAKE + b"Authorization: Api-Key sesame\x00\r\n\r\n") as garbled:
            assert b"101" not in garbled.recv(20)
        assert health(server) == 200
    assert "Refused" in server_log() and "sesame" not in server_log() and "Traceback" not in server_log()


def test_an_empty_key_does_not_open_the_server(monkeypatch, tmp_path):
    (tmp_path / "serve.yaml").write_text("serve:\n  api_key: #sesame\n")
    for empty in ("serve.api_key=", "serve={api_key: }", f"config={tmp_path}/serve.yaml"):
        assert "serve.api_key must be printable ASCII, not empty" in refusal("serve", DOUBLING, "port=0", empty)
    assert "clé" not in refusal("serve", DOUBLING, "port=0", "serve.api_key=clé")
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert f"{KEY_VARIABLE} must be" in refusal("serve", DOUBLING, "port=0")


def test_a_web_page_connects_only_if_it_is_listed():
    with serving(DOUBLING, "serve.origins=http://localhost:3000/") as server:
        pages = [None, "http://localhost:3000", "https://example.com", "null", f"http://127.0.0.1:{server.port}"]
        assert [status(server, origin=page) for page in pages] == [101, 101, 403, 403, 403]


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", "k", False), ("127.0.0.1", None, False)],
)
def test_an_address_beyond_loopback_with_no_key_gets_a_warning(server_log, address, key, warns):
    Gate(ServeConfig(api_key=key)).warn_if_open(address)
    assert ("with no API key" in server_log()) == warns
