"""The same app as a Ray Serve deployment: `serve run deploy/ray-serve.yaml`."""

import logging
import os
import re
from contextlib import AsyncExitStack
from typing import Any

import ray
from ray import serve
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from .errors import StartupError
from .launcher import FOREIGN_NAMES, load_settings
from .main import create_app
from .settings import Settings

logger = logging.getLogger(__name__)

WHERE_VARIABLES_GO = (
    "set variables where `ray start` runs, since replicas do not inherit those of `serve run`"
)


def replica_settings(arguments: dict[str, Any], assigned: dict[str, float]) -> Settings:
    """A replica's settings, from the application's `args` and the resources that Ray gave it."""
    if unknown := arguments.keys() - {*Settings.model_fields, *FOREIGN_NAMES, "required_variables"}:
        raise StartupError(f"`args` has {', '.join(sorted(unknown))}, which is no setting")
    required = re.findall(r"\w+", str(arguments.get("required_variables", "")))  # a list or a text
    if missing := [name for name in required if not os.environ.get(name)]:
        raise StartupError(f"this replica lacks {', '.join(missing)}; {WHERE_VARIABLES_GO}")
    if not assigned.get("GPU"):  # Ray would let it use those of other actors
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    settings = load_settings({"threads": max(1, int(assigned.get("CPU", 1)))} | arguments)
    if settings.admits_anyone:
        logger.warning(
            "This replica has no API_KEY, so anyone who reaches Ray's proxy may call; %s",
            WHERE_VARIABLES_GO,
        )
    return settings


def _ingress() -> Starlette:
    """An app that passes requests on to the replica's, since Ray wants one before that exists."""

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        await serve.get_replica_context().servable_object.tokenmill(scope, receive, send)

    return Starlette(routes=[Mount("", forward)])


# Ray passes on more than MAX_CONCURRENT_REQUESTS, so that the excess gets our 429.
@serve.deployment(name="tokenmill", max_ongoing_requests=160, max_queued_requests=128)
@serve.ingress(_ingress)
class Replica:
    """One copy of the server, as a Ray Serve deployment."""

    async def __init__(self, settings: dict[str, Any]) -> None:  # type: ignore[misc]
        """Load the model. Ray sends no request until this returns."""
        self._lifespan = AsyncExitStack()
        assigned = ray.get_runtime_context().get_assigned_resources()
        self.tokenmill = app = create_app(replica_settings(settings, assigned))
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
