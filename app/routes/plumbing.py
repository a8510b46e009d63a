"""What all routes share: their dependencies, how bodies are parsed, and event streams."""

import json
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json, to_json
from starlette.types import Receive, Scope, Send

from ..service.facade import Service
from .errors import error_body

MOST_JSON_PARTS = 1_000_000  # arrays, objects and keys: parsing each costs far more than its bytes
_EVENT = {"type": "object", "properties": {"data": {"type": "string"}}, "required": ["data"]}
EVENTS: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {"schema": _EVENT}}}
}


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_service)]


def parse_json(body: bytes) -> Any:
    """Takes a byte-order mark and UTF-16. Refuses half a surrogate pair, and nesting over 200."""
    if len(body) > MOST_JSON_PARTS and sum(map(body.count, b"[{:")) > MOST_JSON_PARTS:
        raise HTTPException(413, f"the body must have at most {MOST_JSON_PARTS} brackets and keys")
    try:
        encoding = json.detect_encoding(body)
        return from_json(body if encoding == "utf-8" else body.decode(encoding))
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from error


class _JsonRequest(Request):
    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            self._json = parse_json(await self.body())
        return self._json


class _JsonRoute(APIRoute):
    """Reads every body as JSON, since `curl -d` and many clients label it as something else."""

    generates = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            scope = request.scope
            request.state.exchange.generates = self.generates and request.method == "POST"
            others = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handle(_JsonRequest(scope, request.receive))

        return handle_as_json


class _GeneratingRoute(_JsonRoute):
    generates = True


def json_router(tag: str, generates: bool = False) -> APIRouter:
    return APIRouter(route_class=_GeneratingRoute if generates else _JsonRoute, tags=[tag])


def json_response(content: Any, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), 200, headers, "application/json")


def frame(content: Any) -> bytes:
    # Clients that split lines as Python does would also split at these three.
    line = to_json(content, inf_nan_mode="null").replace(b"\xc2\x85", b"\\u0085")
    line = line.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")
    return b"data: " + line + b"\n\n"


class EventStream(Response):
    """Server-sent events. The status waits for the first, so that a bad request gets its 4xx."""

    media_type = "text/event-stream"

    def __init__(self, frames: AsyncGenerator[bytes, None], headers: dict[str, str]) -> None:
        self._frames, self.status_code, self.background = frames, 200, None
        self.init_headers(headers | {"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def put(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._frames) as frames:
            first, last = await anext(frames), b""
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await put(first)
            try:
                async for chunk in frames:
                    await put(chunk)
            except Exception as error:
                last = frame(error_body(scope, error)[1])
        await put(last, more=False)
