"""The app factory, which puts the routes and the middleware around a model or a handler."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from . import __version__
from .errors import StartupError, needs_extra
from .handler import HandlerHost, Host
from .launcher import load_settings
from .llm import AsyncLLM
from .routes import (
    episodes,
    generation,
    handler,
    languages,
    memories,
    operations,
    pages,
    responses,
    tokens,
)
from .routes.errors import handle_errors
from .routes.middleware import Access, Recording, RequestLimits, is_loopback
from .routes.pages.schema import fit_schema
from .settings import Settings
from .telemetry.logs import log_call

if TYPE_CHECKING:
    from .telemetry.tracing import Tracing

logger = logging.getLogger(__name__)


def create_app(settings: Settings | None = None, listens_on: str | None = None) -> FastAPI:
    """Make the ASGI app. Its model loads in the background, so that `/live` answers meanwhile.

    `app.state.loading` is that task, and raises if the model cannot be loaded. `listens_on` is the
    address that the app's server binds. Without it, other machines are taken to reach the app.
    """
    settings = settings or load_settings()
    if listens_on is None:
        settings = settings.exposed("another server decides where it listens")
    elif not is_loopback(listens_on):
        settings = settings.exposed(f"it would listen on {listens_on or 'every address'}")
    if settings.backend == "memory":  # `auto` is checked when it has chosen
        settings.check_memories_are_guarded()
    llm: Host = HandlerHost(settings) if settings.backend == "handler" else AsyncLLM(settings)
    tracing = _tracing(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.loading = asyncio.create_task(llm.start())
        if listens_on is None:
            app.state.loading.add_done_callback(partial(_report_failure, llm))
        yield
        app.state.loading.cancel()
        await llm.stop()
        if tracing:
            await asyncio.to_thread(tracing.close)

    app = FastAPI(
        title="tokenmill",
        summary="Text generation with continuous batching, beam search and per-token timings.",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.llm, routers = llm, [handler.router]
    if isinstance(llm, AsyncLLM):
        routers = [generation.router, languages.router, responses.router, tokens.router]
        routers += [memories.router, episodes.router, operations.model_router]
    for router in (*routers, operations.router, pages.router):
        app.include_router(router)
    fit_schema(app, llm)
    handle_errors(app)
    # The last one added is the first to see a request.
    app.add_middleware(RequestLimits, llm=llm)
    app.add_middleware(Access, settings=settings)
    if origins := settings.cors_allow_origin:
        anything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **anything)  # type: ignore[arg-type]
    observers = [observer.observe_call for observer in (llm.metrics, tracing) if observer]
    app.add_middleware(Recording, reporters=[log_call, *observers])
    return app


def _report_failure(llm: Host, loading: "asyncio.Task[None]") -> None:
    """Another server knows nothing of the task, and would go on without a word."""
    if not loading.cancelled() and (error := loading.exception()):
        llm.lifecycle.failure = "the model was not loaded; the server's log says why"
        logger.error("%s", error, exc_info=None if isinstance(error, StartupError) else error)


def _tracing(settings: Settings) -> "Tracing | None":
    if not settings.otlp_endpoint:
        return None
    try:
        from .telemetry.tracing import Tracing

        return Tracing(settings.otlp_endpoint, settings.otlp_service_name)
    except ImportError as error:
        raise StartupError(needs_extra("OTLP_ENDPOINT", "otlp")) from error
    except ValueError as error:
        raise StartupError(f"OTLP_ENDPOINT is not an address: {error}") from error
