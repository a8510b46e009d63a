"""What a route is given, and gives back: JSON bodies or forms, and the `AsyncLLM`."""

import json
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import to_json

from ..errors import InvalidRequestError
from ..handler import Host
from ..llm import AsyncLLM
from ..service.inputs import form_of
from ..validation import check_json
from ..workers import LONG_TEXT
from .forms import form_fields

# Parsing each of these costs far more than its bytes, so they are counted first.
MOST_BRACKETS = 1_000_000  # opening ones, and colons
MOST_COMMAS = 4_000_000  # and quotes; one for every 8 bytes of PAYLOAD_LIMIT, if that is more


def parse_json(body: bytes, payload_limit: int) -> Any:
    for marks, most, name in (
        (b"[{:", MOST_BRACKETS, "brackets and keys"),
        (b',"', max(MOST_COMMAS, payload_limit // 8), "commas and quotes"),
    ):
        if len(body) > most and sum(map(body.count, marks)) > most:
            raise HTTPException(413, f"the body must have at most {most} {name}")
    try:
        return check_json(json.loads(body))
    except (ValueError, RecursionError, InvalidRequestError) as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from error


def parse_fields(request: Request, body: bytes, payload_limit: int) -> dict[str, Any]:
    """The fields of a query string, and over them those of a body, which is JSON or a form."""
    kind, query = request.headers.get("content-type", ""), request.scope["query_string"]
    if not (body and ("json" in kind.partition(";")[0] or body[:64].lstrip().startswith(b"{"))):
        return form_fields(query) | (form_fields(body, kind) if body else {})
    if not isinstance(fields := parse_json(body, payload_limit), dict):
        raise HTTPException(400, "the body must be a JSON object")
    return form_fields(query) | fields


def _count_conversations(body: Any, most: int) -> None:
    """Refuse too many before validation, which makes an object of a kilobyte of each message."""
    inputs = body.get("inputs") if isinstance(body, dict) else None
    if isinstance(inputs, list) and len(inputs) > most and form_of(inputs) == "<conversations>":
        raise HTTPException(
            422, f"`inputs` must have at most {most} prompts (MAX_CLIENT_BATCH_SIZE)"
        )


class _JsonRequest(Request):
    """A request whose JSON is held to our limits."""

    async def json(self) -> Any:
        if not hasattr(self, "_json"):
            llm = self.app.state.llm
            self._json = parse_json(await self.body(), llm.payload_limit)
            _count_conversations(self._json, llm.settings.max_client_batch_size)
        return self._json


class _ParsedRequest(Request):
    """A request whose fields FastAPI takes for its JSON, wherever they came from."""

    fields: dict[str, Any]

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Any:
        return self.fields


class _JsonRoute(APIRoute):
    """A route that reads any body as JSON, since `curl -d` labels it as something else."""

    generates = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            scope = request.scope
            request.state.record.generates = self.generates and request.method == "POST"
            parsed = await self._parsed(request)
            others = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handle(parsed)

        return handle_as_json

    async def _parsed(self, request: Request) -> Request:
        return _JsonRequest(request.scope, request.receive)


class _GeneratingRoute(_JsonRoute):
    """A JSON route whose calls count in metrics and traces."""

    generates = True


class FormRoute(_GeneratingRoute):
    """A route that also takes its fields as a form or a query string."""

    async def _parsed(self, request: Request) -> Request:
        llm, body = request.app.state.llm, await request.body()
        parse = partial(parse_fields, request, body, llm.payload_limit)
        parsed = _ParsedRequest(request.scope, request.receive)
        parsed.fields = await llm.workers.run(request.state.owner, parse, len(body) > LONG_TEXT)
        return parsed


def json_router(*tags: str, generates: bool = False) -> APIRouter:
    return APIRouter(route_class=_GeneratingRoute if generates else _JsonRoute, tags=[*tags])


def json_response(content: Any, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), 200, headers, "application/json")


async def _llm(request: Request) -> AsyncLLM:
    llm: AsyncLLM = request.app.state.llm
    return llm


LlmDependency = Annotated[AsyncLLM, Depends(_llm)]
HostDependency = Annotated[Host, Depends(_llm)]
