"""Health, liveness and what this server is."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import generate_latest

from ..service.info import Info
from .dependencies import HostDependency, LlmDependency
from .errors import documented

router = APIRouter(tags=["operations"])
model_router = APIRouter(tags=["operations"])  # a handler has its own


def _unhealthy() -> Response:
    return JSONResponse({"error": "unhealthy", "error_type": "healthcheck"}, 503)


@router.get("/health", response_class=Response, responses=documented(503))
@router.get("/", response_class=Response, responses=documented(503))
@router.get("/ping", response_class=Response, responses=documented(503))
@router.post("/ping", response_class=Response, responses=documented(503))
async def health(llm: HostDependency) -> Response:
    """200 when ready to generate, however busy."""
    return _unhealthy() if llm.lifecycle.unready else Response()


@router.get("/live", response_class=Response, responses=documented(503))
async def live(llm: HostDependency) -> Response:
    """200 unless the engine has died or is stuck; also while loading and draining."""
    return _unhealthy() if llm.lifecycle.failure else Response()


@router.get("/metrics", response_class=PlainTextResponse, responses=documented(403))
async def metrics(llm: HostDependency) -> Response:
    """In Prometheus's text format."""
    return PlainTextResponse(generate_latest(llm.metrics.registry))


@model_router.get("/info", responses=documented(401, 403, 503))
async def info(llm: LlmDependency) -> Info:
    """The model, its backend and the limits in force."""
    return llm.info
