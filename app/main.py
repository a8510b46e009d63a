"""The app factory: the only place where the parts are wired together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from app import __version__
from app.routes import generate, operations, tokens
from app.routes.errors import handle_errors
from app.routes.middleware.connection import Connection
from app.routes.middleware.exchange import Exchanges
from app.service.facade import Service
from app.settings import Settings
from app.telemetry.logs import log_exchange


def create_app(settings: Settings | None = None) -> FastAPI:
    """The model loads in the background, so that `/live` answers meanwhile.

    `app.state.loading` is that task, and raises if the model cannot be loaded.
    """
    settings = settings or Settings()
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.loading = asyncio.create_task(service.start())
        yield
        app.state.loading.cancel()
        await service.stop()

    app = FastAPI(
        title="tokenmill",
        summary="Text generation with continuous batching, beam search and per-token timings.",
        version=__version__,
        lifespan=lifespan,
        redoc_url=None,
    )
    app.state.service = service
    for module in (generate, tokens, operations):
        app.include_router(module.router)
    handle_errors(app)
    # The last one added is the first to see a request.
    app.add_middleware(Connection, service=service)
    app.add_middleware(Exchanges, reporters=[log_exchange])
    return app
