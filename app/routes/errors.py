"""Errors on the wire: TGI's flat body, or OpenAI's nested one under /v1."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.types import Scope

from .. import errors
from ..validation import invalid_request

logger = logging.getLogger(__name__)

STATUSES: dict[type[errors.TokenmillError], tuple[int, str]] = {
    errors.MalformedBodyError: (400, "The body cannot be read."),
    errors.UnauthorizedError: (401, "The API key is missing or wrong."),
    errors.ForbiddenError: (403, "Without API keys: a foreign `Origin` or `Host`."),
    errors.NotFoundError: (404, "There is no such thing."),
    errors.ConflictError: (409, "Another replica wrote this memory first; send the request again."),
    errors.TooLargeError: (413, "The body is over `PAYLOAD_LIMIT`."),
    errors.InvalidRequestError: (422, "A value is invalid, or beyond this server or its backend."),
    errors.GenerationError: (424, "The model failed on this request."),
    errors.OverloadedError: (429, "The queue is full; see `Retry-After`."),
    errors.UnavailableError: (503, "Loading, shutting down, or the engine or database is down."),
    errors.DeadlineError: (504, "`REQUEST_TIMEOUT` has passed."),
}
_OPENAI_STATUSES = {422: 400, 424: 500}
_TGI_OPENINGS = {
    "validation": "Input validation error: ",
    "generation": "Request failed during generation: ",
}


class ErrorBody(BaseModel):
    """An error, as TGI sends it."""

    error: str = Field(description="What went wrong, naming the field and its limit.")
    error_type: str = Field(description="Such as `validation`, `overloaded` or `generation`.")


class OpenAIError(BaseModel):
    """What went wrong."""

    message: str = Field(description="What went wrong, naming the field and its limit.")
    type: str = Field(description="`invalid_request_error`, `server_error` and the like.")
    param: str | None = Field(description="The field at fault.")
    code: str | None = Field(description="Such as `context_length_exceeded`.")


class OpenAIErrorBody(BaseModel):
    """An error, as OpenAI sends it."""

    error: OpenAIError = Field(description="The error.")


def documented(*statuses: int, openai: bool = False) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that can fail with these statuses; with none, with any."""
    replies: dict[int | str, dict[str, Any]] = {}
    for status, meaning in STATUSES.values():
        if status in statuses or not statuses:
            status = _OPENAI_STATUSES.get(status, status) if openai else status
            replies[status] = {
                "model": OpenAIErrorBody if openai else ErrorBody,
                "description": meaning,
            }
    return replies


def speaks_openai(scope: Scope) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    return bool(scope["state"].get("openai") or path.startswith("/v1/"))


def error_body(scope: Scope, error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and body for an error, which is also noted for the log and the metrics."""
    if isinstance(error, RequestValidationError):
        error = invalid_request(error.errors())
    if isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail)
        kind = (
            "validation" if status in (400, 413, 422) else "not_found" if status == 404 else "http"
        )
    elif isinstance(error, errors.TokenmillError):
        status = next((STATUSES[kind][0] for kind in type(error).__mro__ if kind in STATUSES), 424)
        kind, message = error.kind, str(error)
    else:
        logger.error("Unexpected error", exc_info=error)
        status, kind, message = 500, "internal", "internal error; the server's log has the details"
    scope["state"]["record"].failure = kind
    if not speaks_openai(scope):
        return status, {"error": _TGI_OPENINGS.get(kind, "") + message, "error_type": kind}
    status = _OPENAI_STATUSES.get(status, status)
    names, field = scope["state"].get("field_names", {}), None
    if isinstance(error, errors.TokenmillError):
        message, field = error.message(names), error.field
    family = "server" if status >= 500 else "rate_limit" if status == 429 else "invalid_request"
    detail = OpenAIError(
        message=message,
        type=f"{family}_error",
        param=names.get(field, field),
        code="context_length_exceeded" if isinstance(error, errors.ContextLengthError) else kind,
    )
    return status, OpenAIErrorBody(error=detail).model_dump()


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
            error = errors.NotFoundError(f"Not Found; {whose}the routes are {paths}")
        return error_response(request.scope, error)

    for kind in (errors.TokenmillError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handler)
