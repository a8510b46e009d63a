"""A request's limits on size and time, and its cancelling when the client goes away."""

import asyncio
import math
import re
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api import Host
from ...errors import MalformedBodyError, OverloadedError, TooLargeError
from ...service.lifecycle import too_late
from ...service.quota import Quota
from ..errors import error_response

BODIES_IN_FLIGHT = 8  # of the largest size
SMALL_BODY = 1 << 16  # bytes that are let in whatever else is in flight
LAST_WORDS = 0.25  # seconds past the deadline, in which a stream can still send its error
_IMPORT = re.compile(r"/memories/[^/]+/state$")


@dataclass(slots=True)
class _Sending:
    """How long a reply has waited for its client. A timer for each frame would cost a stream 7%."""

    patience: float
    since: float | None = None

    @property
    def seconds_left(self) -> float:
        return self.patience - (0 if self.since is None else time.monotonic() - self.since)


class Limits:
    """The middleware that reads a body, then runs the handler until it ends or must be ended.

    A handler can leave work for afterwards on `request.state.cleanup`, an `AsyncExitStack`.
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
            started, sending.since = True, time.monotonic()
            try:
                await send(message)
                answered = message["type"] == "http.response.body" and not message.get("more_body")
            finally:
                sending.since = None

        try:
            async with AsyncExitStack() as scope["state"]["cleanup"]:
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

    async def _read(
        self, scope: Scope, receive: Receive, deadline: float
    ) -> asyncio.Queue[Message] | None:
        """A queue with the whole body as one message; None if the client or the time has gone."""
        importing = scope["method"] == "PUT" and _IMPORT.search(scope["path"])
        limit = self._llm.import_limit if importing else self._llm.payload_limit
        declared, body = int(Headers(scope=scope).get("content-length") or 0), bytearray()
        owner, counted = scope["state"]["owner"], 0
        scope["state"]["cleanup"].callback(lambda: self._bytes_in_flight.give_back(owner, counted))
        while max(declared, len(body)) <= limit:
            if (message := await self._next(receive, deadline)) is None:
                return None
            body += message.get("body", b"")
            if len(body) > SMALL_BODY:
                more = len(body) - counted
                if not self._bytes_in_flight.take(owner, more, BODIES_IN_FLIGHT * limit):
                    raise OverloadedError("too many large bodies are in flight")
                counted += more
            if len(body) <= limit and not message.get("more_body"):
                messages: asyncio.Queue[Message] = asyncio.Queue()
                messages.put_nowait({"type": "http.request", "body": bytes(body)})
                return messages
        raise TooLargeError(
            f"the body must be at most {limit} bytes (PAYLOAD_LIMIT); "
            'embeddings are far smaller as {"embeddings": "<base64 safetensors>"}'
        )

    async def _next(self, receive: Receive, deadline: float) -> Message | None:
        left = deadline + LAST_WORDS - time.monotonic()
        try:
            message = await asyncio.wait_for(receive(), min(self._patience, left))
        except asyncio.TimeoutError:
            if left < self._patience:
                return None
            raise MalformedBodyError("the body stopped arriving (CLIENT_TIMEOUT)") from None
        return None if message["type"] == "http.disconnect" else message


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
