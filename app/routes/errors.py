"""Errors as responses, each in the shape of its route's protocol."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ..errors import NotFoundError, TokenmillError
from ..protocols import PROTOCOLS
from ..protocols.anthropic import Messages
from ..protocols.base import STATUSES, Failure, Operation
from ..protocols.libretranslate import Translate
from ..protocols.openai import Chat
from ..protocols.tgi import Generate
from ..validation import invalid_request

logger = logging.getLogger(__name__)

ANTHROPIC_HEADER = "anthropic-version"  # its clients send it with every request
_KINDS = {400: "validation", 404: "not_found", 413: "validation", 422: "validation"}


def documented(
    *statuses: int, protocol: type[Operation] = Generate
) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that can fail with these statuses; with none, with any."""
    return {
        protocol.status(status): {"model": protocol.error_type, "description": text}
        for status, text in STATUSES.values()
        if status in statuses or not statuses
    }


def _protocol(scope: Scope) -> type[Operation]:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    anthropic = path.startswith("/v1/messages") or ANTHROPIC_HEADER in Headers(scope=scope)
    under_v1: type[Operation] = Messages if anthropic else Chat
    others: type[Operation] = Translate if path == "/languages" else Generate
    by_path = PROTOCOLS.get(path, under_v1 if path.startswith("/v1/") else others)
    protocol: type[Operation] = scope["state"].get("protocol", by_path)
    return protocol


def error_body(scope: Scope, error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for an error, which is also noted for the log and the metrics."""
    if isinstance(error, RequestValidationError):
        error = invalid_request(error.errors())
    if isinstance(error, HTTPException):
        failure = Failure(error.status_code, _KINDS.get(error.status_code, "http"), error.detail)
    elif isinstance(error, TokenmillError):
        failure = Failure.of(error, scope["state"].get("field_names", {}))
    else:
        logger.error("Unexpected error", exc_info=error)
        failure = Failure(500, "internal", "internal error; the server's log has the details")
    scope["state"]["record"].failure, protocol = failure.kind, _protocol(scope)
    return protocol.status(failure.status), protocol.error(failure).model_dump()


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    status, body = error_body(scope, error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status in (409, 429, 503):
        headers["Retry-After"] = "1"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(body, status, headers)


def handle_errors(app: FastAPI) -> None:
    async def handler(request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, HTTPException) and error.status_code == 404:
            paths = ", ".join([*app.openapi()["paths"], "/docs", "/playground"])
            handled = app.state.llm.settings.backend == "handler"
            whose = "with BACKEND=handler, " if handled else ""
            error = NotFoundError(f"Not Found; {whose}the routes are {paths}")
        return error_response(request.scope, error)

    for kind in (TokenmillError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handler)
