"""What a route is given, and gives back: JSON bodies, and the `AsyncLLM`."""

import json
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import to_json

from ..errors import InvalidRequestError
from ..handler import Host
from ..llm import AsyncLLM
from ..service.calls import form_of
from ..validation import check_json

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


class _JsonRoute(APIRoute):
    """A route that reads any body as JSON, since `curl -d` labels it as something else."""

    generates = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            scope = request.scope
            request.state.record.generates = self.generates and request.method == "POST"
            others = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handle(_JsonRequest(scope, request.receive))

        return handle_as_json


class _GeneratingRoute(_JsonRoute):
    """A JSON route whose calls count in metrics and traces."""

    generates = True


def json_router(*tags: str, generates: bool = False) -> APIRouter:
    return APIRouter(route_class=_GeneratingRoute if generates else _JsonRoute, tags=[*tags])


def json_response(content: Any, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), 200, headers, "application/json")


async def _llm(request: Request) -> AsyncLLM:
    llm: AsyncLLM = request.app.state.llm
    return llm


LlmDependency = Annotated[AsyncLLM, Depends(_llm)]
HostDependency = Annotated[Host, Depends(_llm)]
