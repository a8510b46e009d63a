"""`tokenmill serve`: the app under uvicorn, from binding its port to draining it."""

import asyncio
import gc
import json
import logging
import math
import socket
import sys
import time
from types import FrameType
from typing import Any

import psutil
import uvicorn

from ..errors import StartupError
from ..handler import Host
from ..machine import release_garbage
from ..main import create_app
from ..routes.middleware import is_loopback
from ..routes.pages.schema import first_request
from ..settings import Settings
from .connections import GRACE, Http, Listener, RequestTracker, raise_descriptor_limit
from .forks import supervised

logger = logging.getLogger(__name__)

TRIM_AFTER_BYTES = 50_000_000  # of growth, so that ordinary requests keep their warm pages


class Server(uvicorn.Server):
    """Uvicorn's server, which here listens on while it drains, so that callers get a 503."""

    def __init__(self, settings: Settings, began: float | None = None) -> None:
        self._began = began or time.monotonic()
        self._trimmed_size, self._hurried = 0, False
        self._app = create_app(settings, settings.hostname)
        self._listener = _listen(settings.hostname, settings.port)
        self.llm: Host = self._app.state.llm
        host, port = self._listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            RequestTracker(self._app),
            log_config=None,
            access_log=False,
            http=Http,
            ws="none",
            timeout_keep_alive=math.ceil(GRACE * settings.client_timeout),
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    def run_until_stopped(self) -> None:
        raise_descriptor_limit()
        # The engine takes the GIL back dozens of times in a step. At the usual 5 ms for each, one
        # busy worker thread would stall every stream.
        sys.setswitchinterval(0.0005)
        with self._listener, supervised(self._sockets):
            self.run()
        loading = self._app.state.loading
        if loading.done() and not loading.cancelled():
            loading.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # our own loop accepts the connections
        listener = Listener(self._listener, self.llm.settings)
        self._accepting = asyncio.create_task(listener.serve(self._protocol))
        logger.info("Listening on %s; loading the model", self.url)
        settings = self.llm.settings
        if settings.admits_anyone and not is_loopback(settings.hostname):
            logger.warning("Listening on %s with no API_KEY: anyone may call", settings.hostname)
        self._app.state.loading.add_done_callback(self._loaded)

    async def on_tick(self, counter: int) -> bool:
        """Once a second, if at rest, give back the memory that a burst of large requests took."""
        if counter % 10 == 0 and self.llm.lifecycle.loaded and not self.server_state.tasks:
            process = psutil.Process()
            if process.memory_info().rss > self._trimmed_size + TRIM_AFTER_BYTES:
                release_garbage()
                self._trimmed_size = process.memory_info().rss
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.llm.lifecycle.loaded:
            logger.info("Shutting down, with %d requests to finish", self.llm.lifecycle.active)
        await self.llm.lifecycle.drain(hurried=lambda: self._hurried)
        self._accepting.cancel()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Uvicorn's own handler raises the signal again at the end, which spoils the exit code.
        # And its `force_exit` would cancel the app's own shutdown, which is short.
        self._hurried, self.should_exit = self.should_exit, True

    def _sockets(self) -> list[int]:
        connections = [x.transport.get_extra_info("socket") for x in self.server_state.connections]
        return [fd for x in (self._listener, *connections) if x and (fd := x.fileno()) >= 0]

    def _protocol(self, state: dict[str, Any]) -> asyncio.Protocol:
        make: Any = self.config.http_protocol_class
        protocol: asyncio.Protocol = make(
            config=self.config,
            server_state=self.server_state,
            app_state=self.lifespan.state | state,
        )
        return protocol

    def _loaded(self, loading: "asyncio.Task[None]") -> None:
        if loading.cancelled() or loading.exception():
            self.should_exit = True
            return
        gc.freeze()  # a full collection over torch and transformers would stall a step
        info = self.llm.info
        path, body = first_request(info)
        owners = [*self.llm.settings.api_keys.values()]
        secret = "$API_KEY" if owners == [""] else "ONE_OF_THE_SECRETS"
        key = f' -H "Authorization: Bearer {secret}"' if owners else ""
        logger.info(
            "Ready in %.1f s: %s on the %s backend, %s. Open %s, or try:\n  curl %s%s%s -d '%s'",
            time.monotonic() - self._began,
            *(info.model_id, info.backend, info.runtime),
            " or ".join(f"{self.url}/{page}" for page in ("playground", "docs")),
            *(self.url, path, key),
            json.dumps(body),
        )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another PORT or HOSTNAME"
        ) from error
    # Accepted sockets inherit this. Without it, small frames wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
