"""Clients that stall at each stage of a connection, against a real process."""

import json
import socket
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.limits.conftest import served
from tests.serving import Client, wait_until

pytestmark = pytest.mark.slow

PROBE = b"GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n"


def post(path, payload, declared=None):
    content = json.dumps(payload).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {declared or len(content)}"
    return f"{head}\r\n\r\n".encode() + content


_LARGE = {"prompt": "a " * 2**21, "truncate_prompt_tokens": 2, "echo": True, "n": 4}
STALLS = {
    "nothing": b"",
    "half a header": PROBE[:20],
    "half a body": post("/generate", {}, declared=99),
    "a refused body": post("/generate", {}, declared=10**9),
    "idle after a reply": PROBE,
    "half a second request": PROBE + PROBE[:20],
    "an unread reply": post("/v1/completions", _LARGE),
    "an unread stream": post("/v1/completions", _LARGE | {"stream": True}),
}


def connect(server, data=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.client.base_url.port))
    connection.sendall(data)
    return connection


def is_open(server, connection):
    peers = [each.raddr for each in server.process.net_connections()]
    return connection.getsockname() in peers


def assert_gets_closed(server, connection, meanwhile=lambda: None):
    with Client(server.client.url) as later:
        later.get("/live")  # it is accepted after `connection`

    def closed():
        meanwhile()
        return not is_open(server, connection)

    wait_until(closed, seconds=30)


@pytest.fixture(scope="module")
def impatient(checkpoint):
    with served(checkpoint("mistral"), client_timeout=1) as server:
        server.client.headers["connection"] = "close"
        yield server
        assert " ERROR " not in server.server.log


@pytest.mark.parametrize("stage", STALLS)
def test_a_stalled_client_is_dropped(impatient, stage):
    with impatient.capped(), connect(impatient, STALLS[stage]) as connection:
        assert_gets_closed(impatient, connection)
    impatient.client.assert_unharmed()


def drip(connection):
    time.sleep(0.1)
    with suppress(OSError):
        connection.send(b" ")


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        PROBE[:-2] + b"x: ",
        b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: ",
    ],
    ids=["path", "header", "trailer"],
)
def test_endless_headers_are_not_buffered(small, start):
    address = ("127.0.0.1", small.base_url.port)
    with socket.create_connection(address) as connection, pytest.raises(ConnectionError):
        connection.sendall(start + b"a" * (64 << 20))


def test_long_headers_are_refused_even_in_one_read(small):
    assert small.get("/health", headers={"x": "a" * 60_000}).status_code == 200
    refusal = small.get("/health", headers={"x": "a" * 70_000})
    assert (refusal.status_code, refusal.text) == (400, "The headers must be at most 65536 bytes.")


def test_headers_that_drip_are_dropped(impatient):
    with connect(impatient, PROBE[:-4]) as connection:
        assert_gets_closed(impatient, connection, lambda: drip(connection))


def test_one_deadline_runs_from_the_first_byte_to_the_last(checkpoint):
    with served(checkpoint("mistral"), request_timeout=3) as server:
        with connect(server, post("/generate", {}, declared=10**6)) as connection:
            connection.settimeout(0.1)

            def answer():
                drip(connection)
                with suppress(TimeoutError):
                    return connection.recv(999)

            assert wait_until(answer, seconds=30).startswith(b"HTTP/1.1 504")
        for stage in ("an unread reply", "an unread stream"):
            with connect(server, STALLS[stage]) as connection:
                assert_gets_closed(server, connection)


@pytest.mark.parametrize("stage", ["nothing", "half a header", "half a body"])
def test_idle_connections_neither_stop_the_probe_nor_flood_the_log(checkpoint, stage):
    with served(checkpoint("mistral")) as server, ExitStack() as stack:
        server.process.rlimit(psutil.RLIMIT_NOFILE, (128, 128))
        for _ in range(400):
            stack.enter_context(connect(server, STALLS[stage]))
        with Client(server.client.url) as client:
            assert client.get("/live", timeout=10).status_code == 200
            assert client.text("a", grammar={"type": "regex", "value": "tea"}) == "tea"
        assert server.server.log.count("Closing idle connections") == 1
        assert len(server.server.log) < 100_000
