"""The middleware, outermost first: each request's record, who may call, and its limits.

It is plain ASGI, since Starlette's `BaseHTTPMiddleware` would hide a client's disconnect.
"""

import asyncio
import hashlib
import hmac
import ipaddress
import math
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import (
    ForbiddenError,
    MalformedBodyError,
    OverloadedError,
    TooLargeError,
    UnauthorizedError,
)
from ..handler import Host
from ..protocols import PROTOCOLS
from ..service.lifecycle import Quota, too_late
from ..settings import Settings
from ..telemetry.latency import CallRecord
from .bodies import parse_fields
from .errors import ANTHROPIC_HEADER, error_response

_SAFE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)

SAGEMAKER_HEADER = "x-amzn-sagemaker-custom-attributes"  # it strips `Authorization`
_PROBES = frozenset({"/health", "/live", "/ping", "/metrics"})
_PAGES = re.compile(r"/|/(playground|docs)(/.*)?|/openapi\.json|/api-doc/openapi\.json|/languages")

BODIES_IN_FLIGHT = 8  # of the largest size
SMALL_BODY = 1 << 16  # bytes that are let in whatever else is in flight
KEYLESS_BODY = 1 << 18  # bytes that are read to find a key, about as many as a socket buffers
LAST_WORDS = 0.25  # seconds past the deadline, in which a stream can still send its error
_IMPORT = re.compile(r"/memories/[^/]+/state$")
_WITH_EMBEDDINGS = re.compile(r"/(generate|generate_stream|predict|invocations)?$")

_SEND_KEY = (
    "send a valid API key, as `Authorization: Bearer <key>` or `x-api-key: <key>`, "
    "or through SageMaker as the CustomAttributes `Bearer <key>`"
)
_SEND_KEY_FIELD = (
    "send a valid API key, as `api_key` in well-formed fields, or as `Authorization: Bearer <key>`"
)
_SEND_KEY_FIRST = (
    f"a body of over {KEYLESS_BODY} bytes needs a valid API key before it, as "
    "`Authorization: Bearer <key>` or as `api_key` in the query string"
)


class Recording:
    """The middleware that keeps each request's `CallRecord`."""

    def __init__(self, app: ASGIApp, reporters: Sequence[Callable[[CallRecord], None]]) -> None:
        self._app, self._reporters = app, reporters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        record = CallRecord(
            id=given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex,
            traceparent=headers.get("traceparent"),
            method=scope["method"],
        )
        scope["state"] = {**scope.get("state", {}), "record": record, "owner": ""}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
                if ANTHROPIC_HEADER in headers:
                    message["headers"].append((b"request-id", record.id.encode()))
                if (
                    count := sum(len(job.warnings) for job in record.jobs)
                ) and record.status == 200:
                    message["headers"].append((b"x-tokenmill-warnings", b"%d" % count))
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # The route's pattern, since the path itself is the caller's text.
            record.route = getattr(scope.get("route"), "path", "-")
            for report in self._reporters:
                report(record)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def needs_key(method: str, path: str) -> bool:
    return path not in _PROBES and not (method == "GET" and _PAGES.fullmatch(path))


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()  # of one length, which then gives nothing away


def _header_keys(headers: Headers) -> list[bytes]:
    """Anthropic's clients may fill both headers, one with a placeholder."""
    given = headers.get("authorization") or headers.get(SAGEMAKER_HEADER, "")
    scheme, _, token = given.partition(" ")
    secrets = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [each.encode("latin-1") for each in secrets]


def _field_keys(request: Request, body: bytes) -> list[bytes]:
    with suppress(HTTPException, MalformedBodyError):
        if isinstance(key := parse_fields(request, body, KEYLESS_BODY).get("api_key"), str):
            return [key.encode()]
    return []


def _again(body: bytes, receive: Receive) -> Receive:
    """A source that gives a body that has been read, and then whatever follows it."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def next_message() -> Message:
        return unread.pop() if unread else await receive()

    return next_message


class Access:
    """The middleware that checks who is calling, and notes the owner of the key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._origins = app, settings.cors_allow_origin
        self._keys = [(_digest(key.encode()), name) for key, name in settings.api_keys.items()]
        self._local_only = is_loopback(settings.hostname)
        self._patience = settings.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                receive = await self._check(Request(scope, receive))
            except (UnauthorizedError, ForbiddenError) as error:
                return await error_response(scope, error)(scope, receive, send)
        await self._app(scope, receive, send)

    async def _check(self, request: Request) -> Receive:
        """Raise if the caller is refused, or else return the source of the request's body."""
        scope, receive = request.scope, request.receive
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if not self._keys:
            self._check_site(request.headers)
        elif needs_key(scope["method"], path):
            owner = self._owner(_header_keys(request.headers))
            takes_forms = path in PROTOCOLS and PROTOCOLS[path].takes_forms
            if owner is None and takes_forms:
                owner = self._owner(_field_keys(request, b""))
            if owner is None and takes_forms:
                body = await self._keyless_body(request)
                owner, receive = self._owner(_field_keys(request, body)), _again(body, receive)
            if owner is None:
                raise UnauthorizedError(_SEND_KEY_FIELD if takes_forms else _SEND_KEY)
            scope["state"]["owner"] = owner
        elif path == "/languages":  # some clients send it a form
            receive = _again(await self._keyless_body(request), receive)
        return receive

    def _owner(self, secrets: Sequence[bytes]) -> str | None:
        """The name of the first of these that is a key."""
        offered = [_digest(each.strip()) for each in secrets if each]
        names = [
            name for each in offered for key, name in self._keys if hmac.compare_digest(key, each)
        ]
        return names[0] if names else None

    async def _keyless_body(self, request: Request) -> bytes:
        """The body of a caller who is not yet known, and so gets few bytes and little time."""

        async def read() -> bytes:
            body = bytearray()
            async for chunk in request.stream():
                if len(body) + len(chunk) > KEYLESS_BODY:
                    raise UnauthorizedError(_SEND_KEY_FIRST)
                body += chunk
            return bytes(body)

        if int(request.headers.get("content-length") or 0) > KEYLESS_BODY:
            raise UnauthorizedError(_SEND_KEY_FIRST)
        try:
            return await asyncio.wait_for(read(), self._patience)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise UnauthorizedError("the body did not arrive in time (CLIENT_TIMEOUT)") from None

    def _check_site(self, headers: Headers) -> None:
        """Refuse other sites. A page can send to loopback, and by DNS rebinding also read it."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if self._local_only and not is_loopback(re.sub(r":\d*$", "", host)):
            raise ForbiddenError(
                "this server answers only to localhost; behind a proxy, set API_KEY or HOSTNAME"
            )
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*self._origins}:
            raise ForbiddenError("this `Origin` is not in CORS_ALLOW_ORIGIN")


@dataclass(slots=True)
class _Sending:
    """How long a reply has waited for its client. A timer for each frame would cost a stream 7%."""

    patience: float
    since: float | None = None

    @property
    def seconds_left(self) -> float:
        return self.patience - (0 if self.since is None else time.monotonic() - self.since)


class RequestLimits:
    """The middleware that reads a body, then runs the handler until it ends or must be ended.

    A handler can leave work for afterwards on `request.state.cleanup`, an `AsyncExitStack`. With
    `request.state.hold(size)`, what a small request has made large counts as a body until then.
    """

    def __init__(self, app: ASGIApp, llm: Host) -> None:
        self._app, self._llm = app, llm
        self._patience, self._seconds = llm.settings.client_timeout, llm.settings.request_timeout
        self._bytes_in_flight = Quota(llm.settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record, started, answered = scope["state"]["record"], False, False
        deadline, sending = record.arrived + (self._seconds or math.inf), _Sending(self._patience)

        async def send_patiently(message: Message) -> None:
            nonlocal started, answered
            started = True
            try:
                large = len(message.get("body", b"")) > SMALL_BODY
                for part in _in_parts(message) if large else (message,):
                    sending.since = time.monotonic()
                    await send(part)
                answered = message["type"] == "http.response.body" and not message.get("more_body")
            finally:
                sending.since = None

        try:
            async with AsyncExitStack() as scope["state"]["cleanup"]:
                scope["state"]["hold"] = self._holder(scope)
                if messages := await self._read(scope, receive, deadline):
                    handler = asyncio.ensure_future(self._app(scope, messages.get, send_patiently))
                    await _until_hang_up(handler, receive, deadline + LAST_WORDS, sending)
            late = self._seconds if time.monotonic() > deadline else None
            if late and not started:
                raise too_late(late)
            if not answered:
                record.failure = "timeout" if late else "cancelled"
        except Exception as error:
            if started:
                raise
            await error_response(scope, error)(scope, receive, send)

    def _limit(self, scope: Scope) -> int:
        importing = scope["method"] == "PUT" and _IMPORT.search(scope["path"])
        return self._llm.import_limit if importing else self._llm.payload_limit

    def _holder(self, scope: Scope) -> Callable[[int], None]:
        """A function that adds to the bytes that one request has in flight."""
        owner, held, counted = scope["state"]["owner"], 0, 0
        scope["state"]["cleanup"].callback(lambda: self._bytes_in_flight.give_back(owner, counted))

        def hold(size: int) -> None:
            nonlocal held, counted
            if (held := held + size) > SMALL_BODY:
                most = BODIES_IN_FLIGHT * self._limit(scope)
                if not self._bytes_in_flight.take(owner, held - counted, most):
                    raise OverloadedError("too many large bodies are in flight")
                counted = held

        return hold

    async def _read(
        self, scope: Scope, receive: Receive, deadline: float
    ) -> asyncio.Queue[Message] | None:
        """A queue with the whole body as one message; None if the client or the time has gone."""
        limit, hold = self._limit(scope), scope["state"]["hold"]
        declared, body = int(Headers(scope=scope).get("content-length") or 0), bytearray()
        while max(declared, len(body)) <= limit:
            if (message := await self._next(receive, deadline)) is None:
                return None
            body += (chunk := message.get("body", b""))
            hold(len(chunk))
            if len(body) <= limit and not message.get("more_body"):
                messages: asyncio.Queue[Message] = asyncio.Queue()
                messages.put_nowait({"type": "http.request", "body": bytes(body)})
                return messages
        advice = "send less, or raise that limit"
        if _WITH_EMBEDDINGS.search(scope["path"]):
            advice = 'embeddings are far smaller as {"embeddings": "<base64 safetensors>"}'
        raise TooLargeError(f"the body must be at most {limit} bytes (PAYLOAD_LIMIT); {advice}")

    async def _next(self, receive: Receive, deadline: float) -> Message | None:
        left = deadline + LAST_WORDS - time.monotonic()
        try:
            message = await asyncio.wait_for(receive(), min(self._patience, left))
        except asyncio.TimeoutError:
            if left < self._patience:
                return None
            raise MalformedBodyError("the body stopped arriving (CLIENT_TIMEOUT)") from None
        return None if message["type"] == "http.disconnect" else message


def _in_parts(message: Message) -> Iterator[Message]:
    """The server buffers a message whole, and waits for its client only before the next one."""
    body = message["body"]
    for start in range(0, len(body), SMALL_BODY):
        yield {**message, "body": body[start : start + SMALL_BODY], "more_body": True}
    yield {**message, "body": b""}


async def _until_hang_up(
    handler: asyncio.Future[Any], receive: Receive, deadline: float, sending: _Sending
) -> None:
    # Once the body is read, nothing else can arrive.
    hang_up: asyncio.Future[Any] = asyncio.ensure_future(receive())
    try:
        while not (handler.done() or hang_up.done()):
            if (left := min(deadline - time.monotonic(), sending.seconds_left)) <= 0:
                break
            await asyncio.wait(
                [handler, hang_up], timeout=left, return_when=asyncio.FIRST_COMPLETED
            )
    finally:
        hang_up.cancel()
        handler.cancel()
        await asyncio.wait([handler])
    if not handler.cancelled():
        handler.result()
