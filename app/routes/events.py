"""Responses that stream server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from ..sse import event
from .errors import error_body

_EVENT = {"type": "object", "properties": {"data": {"type": "string"}}, "required": ["data"]}
EVENTS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {"schema": _EVENT}}}
}
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


async def event_stream(
    request: Request, chunks: AsyncGenerator[bytes, None], headers: dict[str, str]
) -> Response:
    """Stream events. The status waits for the first, and a later failure is the last event."""
    request.state.cleanup.push_async_callback(chunks.aclose)  # Starlette would leave it open
    first = await anext(chunks)

    async def body() -> AsyncIterator[bytes]:
        yield first
        try:
            async for chunk in chunks:
                yield chunk
                # Starlette cancels only a stream that is waiting, which a busy one never is.
                await checkpoint_if_cancelled()
        except Exception as error:
            yield event(error_body(request.scope, error)[1])

    return StreamingResponse(body(), 200, headers | _UNBUFFERED, "text/event-stream")
