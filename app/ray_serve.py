"""The same app as a Ray Serve deployment: `serve run deploy/ray-serve.yaml`."""

from contextlib import AsyncExitStack
from typing import Any

import ray
from ray import serve
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from .launcher import load_settings
from .main import create_app


def _ingress() -> Starlette:
    """An app that passes requests on to the replica's, since Ray wants one before that exists."""

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        await serve.get_replica_context().servable_object.tokenmill(scope, receive, send)

    return Starlette(routes=[Mount("", forward)])


@serve.deployment(name="tokenmill", max_ongoing_requests=128)
@serve.ingress(_ingress)
class Replica:
    """One copy of the server, as a Ray Serve deployment."""

    async def __init__(self, settings: dict[str, Any]) -> None:  # type: ignore[misc]
        """Load the model. Ray sends no request until this returns."""
        cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        self._lifespan = AsyncExitStack()
        self.tokenmill = app = create_app(load_settings({"threads": max(1, int(cores))} | settings))
        await self._lifespan.enter_async_context(app.router.lifespan_context(app))
        await app.state.loading

    async def check_health(self) -> None:
        if failure := self.tokenmill.state.llm.lifecycle.failure:
            raise RuntimeError(failure)

    async def __del__(self) -> None:
        """Stop the app. Ray has let the running requests finish by now."""
        await self._lifespan.aclose()


def build(settings: dict[str, Any]) -> Any:
    """Build the application from the config file's `args`, which are settings."""
    return Replica.bind(settings)  # type: ignore[attr-defined]
