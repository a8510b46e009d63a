"""The routes of `BACKEND=handler`, which pass a body to the handler and return its result."""

from typing import Annotated, Any

from fastapi import Body, Request, Response

from ..errors import InvalidRequestError
from ..handler import HandlerHost
from ..service.info import ServerInfo
from .bodies import json_router
from .errors import documented

router = json_router("handler", generates=True)

_RESULT = {200: {"description": "What the handler returned.", "content": {"application/json": {}}}}
_RESPONSES = documented(400, 401, 403, 413, 422, 424, 429, 503, 504) | _RESULT
_FLAGS = {"true": True, "false": False}


@router.post("/generate", responses=_RESPONSES)
@router.post("/", responses=_RESPONSES)
@router.post("/predict", responses=_RESPONSES)
@router.post("/invocations", responses=_RESPONSES)
async def call_handler(
    body: Annotated[dict[str, Any], Body(examples=[{"inputs": "Good morning."}])], request: Request
) -> Response:
    """The body goes to the handler as it is. Without `parameters`, the query string gives them."""
    host: HandlerHost = request.app.state.llm
    inputs, most = body.get("inputs"), host.settings.max_client_batch_size
    if isinstance(inputs, list) and len(inputs) > most and isinstance(inputs[0], str):
        raise InvalidRequestError(
            f"`inputs` must have at most {most} prompts (MAX_CLIENT_BATCH_SIZE)"
        )
    if request.query_params and "parameters" not in body:
        body["parameters"] = {name: _typed(text) for name, text in request.query_params.items()}
    result = await host.call(body, request.state.owner, request.state.record.arrived)
    return Response(result, media_type="application/json")


@router.get("/info", tags=["operations"], responses=documented(401, 403, 503))
async def info(request: Request) -> ServerInfo:
    """The handler and the limits in force."""
    host: HandlerHost = request.app.state.llm
    return host.info


def _typed(text: str) -> Any:
    """A query's value as the toolkit reads it, which leaves fractions as text."""
    return int(text) if text.isdecimal() and len(text) < 20 else _FLAGS.get(text, text)
