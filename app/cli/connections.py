"""The server's sockets, which stalled and idle clients can neither keep nor use up.

ASGI shows an app nothing of a connection before a request's headers or after its reply, so this
works one level down, between the event loop and uvicorn's HTTP protocol.
"""

import asyncio
import logging
import math
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..settings import Settings

logger = logging.getLogger(__name__)

SPARE_DESCRIPTORS = 48  # for the model's files, the database and pipes
MOST_CONNECTIONS = 10_000
# Silence is allowed a little longer than CLIENT_TIMEOUT. So the app's 400 comes first, and by
# default an idle connection outlasts the 60 s for which load balancers keep theirs.
GRACE = 1.25
WARN_SECONDS = 60
HEADER_BYTES = 64 << 10
_TOO_LONG = f"The headers must be at most {HEADER_BYTES} bytes."

# Makes an HTTP protocol that puts these keys into each request's state.
MakeProtocol = Callable[[dict[str, Any]], asyncio.Protocol]


class Listener:
    """The loop that accepts connections. With too many, it closes the longest idle."""

    def __init__(self, listener: socket.socket, settings: Settings) -> None:
        self._socket, self._settings = listener, settings
        self._open: set[Connection] = set()
        self._warned = -math.inf

    async def serve(self, make_protocol: MakeProtocol) -> None:
        loop = asyncio.get_running_loop()
        self._socket.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(self._socket)
            except OSError as error:  # such as having no descriptor left
                self._make_room(f"cannot accept a connection ({error.strerror})")
                await asyncio.sleep(0.01)
                continue
            if len(self._open) >= (most := _most_connections()):
                self._make_room(f"{most} connections are open")
            with suppress(OSError):  # it has gone already
                await loop.connect_accepted_socket(
                    lambda: Connection(make_protocol, self._settings, self._open), accepted
                )

    def _make_room(self, reason: str) -> None:
        if time.monotonic() > self._warned + WARN_SECONDS:
            self._warned = time.monotonic()
            logger.warning("Closing idle connections, since %s; see `ulimit -n`", reason)
        if idle := [each for each in self._open if each.waits_for_client]:
            min(idle, key=lambda connection: connection.last_progress).abort()


def raise_descriptor_limit() -> None:
    """Take as many descriptors as the system allows. The usual soft limit is 1,024 or less."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = MOST_CONNECTIONS + SPARE_DESCRIPTORS
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))


def _most_connections() -> int:
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63  # no limit is -1
    return min(MOST_CONNECTIONS, max(soft // 2, soft - SPARE_DESCRIPTORS))


class Connection(asyncio.Protocol):
    """One client's socket. It passes everything on to HTTP's protocol, and watches the clock."""

    def __init__(
        self, make_protocol: MakeProtocol, settings: Settings, peers: set["Connection"]
    ) -> None:
        self._http, self._peers = make_protocol({"connection": self}), peers
        self._patience, self._request_seconds = settings.client_timeout, settings.request_timeout
        self.last_progress = time.monotonic()
        self.working: Scope | None = None  # the request that has arrived whole, until its reply
        self.deadline = math.inf  # for the last byte of the latest reply
        self._unsent = 0

    @property
    def waits_for_client(self) -> bool:
        return self.working is None or self._transport.get_write_buffer_size() > 0

    def begin_request(self) -> None:
        self.last_progress = time.monotonic()
        self.deadline = self.last_progress + (self._request_seconds or math.inf)

    def abort(self) -> None:
        self._peers.discard(self)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peers.add(self)
        self._http.connection_made(transport)
        self._check()

    def connection_lost(self, error: Exception | None) -> None:
        self._peers.discard(self)
        self._timer.cancel()
        self._http.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)  # no progress in itself, or headers could drip for ever

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self.last_progress = time.monotonic()
        self._http.resume_writing()

    def _check(self) -> None:
        now, unsent = time.monotonic(), self._transport.get_write_buffer_size()
        if unsent != self._unsent or not self.waits_for_client:
            self.last_progress, self._unsent = now, unsent
        interval = min(self._patience, self._request_seconds or math.inf) / 8
        self._timer = asyncio.get_running_loop().call_later(interval, self._check)
        if now > self.last_progress + GRACE * self._patience or (unsent and now > self.deadline):
            self.abort()


class Http(HttpToolsProtocol):
    """Uvicorn's quick parser, with two gaps closed.

    By itself it buffers headers and trailers of any length. And it drops the body of a request
    that offers an upgrade, as Java's client and `curl --http2` do.
    """

    _unparsed = 0  # bytes since the headers ended or a piece of a body came
    _too_long = False
    _offer_ends: int | None = None  # where such a request's headers end, in the data being parsed

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        while self._offer_ends is not None:
            data, self._offer_ends = self._head_without_offer() + data[self._offer_ends :], None
            self.parser = httptools.HttpRequestParser(self)
            super().data_received(data)
        if self._unparsed > HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(_TOO_LONG)

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(_TOO_LONG if self._too_long else msg)

    def _should_upgrade(self) -> bool:
        """True keeps uvicorn from starting the request, and leads to the method below."""
        return self.parser.get_method() != b"CONNECT"

    def handle_websocket_upgrade(self) -> None:
        (self._offer_ends,) = cast(httptools.HttpParserUpgrade, sys.exc_info()[1]).args

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        if len(self.url) + sum(len(name + value) for name, value in self.headers) > HEADER_BYTES:
            self._too_long = True  # they came in few reads
            raise ValueError(_TOO_LONG)  # which stops the parser, and uvicorn then sends a 400
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)


class RequestTracker:
    """The outermost ASGI layer, which tells each `Connection` how far its request has come."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        connection: Connection = scope["state"]["connection"]
        connection.begin_request()
        answered = False

        async def receive_and_note() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                connection.last_progress = time.monotonic()
                connection.working = None if message.get("more_body") else scope
            return message

        async def send_and_note(message: Message) -> None:
            nonlocal answered
            await send(message)
            answered = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._app(scope, receive_and_note, send_and_note)
        finally:
            if connection.working is scope:  # or else a pipelined request has taken over
                connection.working, connection.last_progress = None, time.monotonic()
        if not answered:
            connection.abort()
            await asyncio.sleep(0)  # for uvicorn to notice, or it would log a missing reply
