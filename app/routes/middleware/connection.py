"""Reads each body within its limits, and cancels the handler when its client goes away."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...api import AsyncLLM
from ...errors import MalformedBodyError, OverloadedError, TooLargeError
from ..errors import error_response

BODIES_IN_FLIGHT = 8  # of the largest size
SMALL_BODY = 1 << 16  # bytes that are let in whatever else is in flight


class Connection:
    """The middleware that looks after a request's connection, and runs its `cleanup`."""

    def __init__(self, app: ASGIApp, llm: AsyncLLM) -> None:
        self._app, self._llm = app, llm
        self._patience = llm.settings.client_timeout
        self._bytes_in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body, started, answered = bytearray(), False, False

        async def send_patiently(message: Message) -> None:
            nonlocal started, answered
            started = True
            stalled = asyncio.get_running_loop().call_later(self._patience, handler.cancel)
            try:
                await send(message)
                answered = message["type"] == "http.response.body" and not message.get("more_body")
            finally:
                stalled.cancel()

        try:
            if await self._read(scope, receive, body):
                messages: asyncio.Queue[Message] = asyncio.Queue()
                messages.put_nowait({"type": "http.request", "body": bytes(body)})
                handler = asyncio.ensure_future(self._app(scope, messages.get, send_patiently))
                async with AsyncExitStack() as scope["state"]["cleanup"]:
                    await _until_hang_up(handler, receive)
            if not answered:
                scope["state"]["record"].failure = "cancelled"
        except Exception as error:
            if started:
                raise
            await error_response(scope, error)(scope, receive, send)
        finally:
            self._bytes_in_flight -= len(body)

    async def _read(self, scope: Scope, receive: Receive, body: bytearray) -> bool:
        """Fill `body`, and return whether the client is still there."""
        limit = self._llm.payload_limit
        declared = int(Headers(scope=scope).get("content-length") or 0)
        while max(declared, len(body)) <= limit:
            try:
                message = await asyncio.wait_for(receive(), self._patience)
            except asyncio.TimeoutError:
                raise MalformedBodyError("the body stopped arriving (CLIENT_TIMEOUT)") from None
            if message["type"] == "http.disconnect":
                return False
            body += message.get("body", b"")
            self._bytes_in_flight += len(message.get("body", b""))
            if len(body) > SMALL_BODY and self._bytes_in_flight > BODIES_IN_FLIGHT * limit:
                raise OverloadedError("too many large bodies are in flight")
            if len(body) <= limit and not message.get("more_body"):
                return True
        raise TooLargeError(
            f"the body must be at most {limit} bytes (PAYLOAD_LIMIT); "
            'embeddings are far smaller as {"embeddings": "<base64 safetensors>"}'
        )


async def _until_hang_up(handler: "asyncio.Future[Any]", receive: Receive) -> None:
    # Once the body is read, nothing else can arrive.
    hang_up: asyncio.Future[Any] = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([handler, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        handler.cancel()
        await asyncio.wait([handler])
    if not handler.cancelled():
        handler.result()
