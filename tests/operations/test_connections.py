"""Clients that hang up, stall or crowd in, on raw sockets."""

import http.client
import json
import select
import socket
import time
from contextlib import ExitStack

import pytest

from tests import faulty
from tests.serving import body, serve, user, wait_until

ENDLESS = body([faulty.ENDLESS])


def send(client, path, payload, declared=None, buffer=None):
    content = json.dumps(payload).encode()
    connection = socket.socket()
    if buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    connection.connect(("127.0.0.1", client.base_url.port))
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {declared or len(content)}"
    if key := client.headers.get("authorization"):
        head += f"\r\nauthorization: {key}"
    connection.sendall(f"{head}\r\n\r\n".encode() + content)
    return connection


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_hanging_up_frees_a_place_running_or_queued(serve_faulty, path):
    with serve_faulty(max_batch_size=1) as client:
        with send(client, path, ENDLESS):
            wait_until(lambda: client.metric("tokenmill_running_jobs") == 1)
            with send(client, path, ENDLESS):
                wait_until(lambda: client.metric("tokenmill_queue_length") == 1)
            wait_until(lambda: client.metric("tokenmill_queue_length") == 0)
        client.wait_idle()
        wait_until(lambda: client.metric("tokenmill_failures_total", kind="cancelled") == 2)
        client.assert_unharmed()


def test_32_chats_with_no_token_limit_run_together(serve_faulty):
    request = {"messages": user("a"), "ignore_eos": True}
    with serve_faulty(max_batch_total_tokens=5 * 512) as client, ExitStack() as stack:
        backend = client.llm.model.backend
        stack.enter_context(send(client, "/generate", body([faulty.HANGS])))
        backend.hanging.wait()  # until all have arrived
        for _ in range(32):
            stack.enter_context(send(client, "/v1/chat/completions", request))
        wait_until(lambda: client.metric("tokenmill_active_requests") == 33)
        backend.released.set()
        wait_until(lambda: backend.largest_batch == 33)


def test_a_stalled_reader_holds_up_nobody_and_is_dropped(checkpoint):
    flood = {
        "prompt": ["a"] * 32,
        "max_tokens": 500,
        "ignore_eos": True,
        "logprobs": 20,
        "stream": True,
    }
    with (
        serve(checkpoint("mistral"), client_timeout=2) as client,
        send(client, "/v1/completions", flood, buffer=1024),
    ):
        assert client.canary() == client.usual_answer
        wait_until(lambda: client.metric("tokenmill_failures_total", kind="cancelled") == 1)
        client.assert_unharmed()


def test_a_stalled_sender_is_dropped(checkpoint):
    with (
        serve(checkpoint("mistral"), client_timeout=2) as client,
        send(client, "/generate", {}, declared=99) as stalled,
    ):
        assert stalled.recv(99).startswith(b"HTTP/1.1 400")


def test_large_bodies_in_flight_are_capped(serve_faulty):
    with serve_faulty(payload_limit=100_000) as client, ExitStack() as stack:
        stalled = [
            stack.enter_context(send(client, "/generate", "x" * 99_000, declared=100_000))
            for _ in range(9)
        ]
        (refused,), _, _ = select.select(stalled, [], [], 60)
        assert refused.recv(99).startswith(b"HTTP/1.1 429")
        content = json.dumps(body([5])).ljust(99_000)
        assert client.canary() == client.usual_answer
        stack.close()
        wait_until(lambda: client.post("/generate", content=content).status_code == 200)


@pytest.mark.parametrize("pause", [0, 0.2])
@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "close, Upgrade"])
def test_an_offer_of_http2_is_declined_and_the_body_kept(shared, checkpoint, connection, pause):
    client, request = shared(checkpoint("mistral")), body([5, 6], max_new_tokens=4)
    content = json.dumps(request).encode()
    head = (
        f"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n"
        f"connection: {connection}\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n\r\n"
    ).encode()
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as peer:
        for _ in range(1 if "close" in connection else 2):
            for packet in [head, content] if pause else [head + content]:
                peer.sendall(packet)
                time.sleep(pause)
            (reply := http.client.HTTPResponse(peer)).begin()
            assert json.load(reply) == client.post("/generate", json=request).json()
