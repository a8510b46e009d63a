"""`HandlerHost`, which takes the place of `AsyncLLM` when `BACKEND=handler`."""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ..errors import UnavailableError
from ..service.handler import Handler, load_handler
from ..service.info import ServerInfo, describe_handler
from ..service.lifecycle import Lifecycle
from ..settings import DEFAULT_PAYLOAD_LIMIT, Settings
from ..telemetry.metrics import Metrics

STOP_SECONDS = 5  # to wait for a call that is under way, which may be saving its state


class HandlerHost:
    """A `handler.py` on a thread of its own, which takes one call at a time in order of arrival."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.lifecycle = settings, Lifecycle(settings)
        self.metrics = Metrics(self._levels)
        self.payload_limit = self.import_limit = settings.payload_limit or DEFAULT_PAYLOAD_LIMIT
        self._thread = ThreadPoolExecutor(1, "handler")
        self._handler: Handler | None = None
        self._calls: set[Future[bytes]] = set()
        self._began: float | None = None  # of the call that is running
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._handler = await asyncio.wrap_future(self._thread.submit(load_handler, self.settings))
        self._watching = asyncio.create_task(self._watch())
        self.lifecycle.loaded = True

    async def stop(self) -> None:
        self.lifecycle.close()
        if self._watching:
            self._watching.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + STOP_SECONDS
        while self._began and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def call(self, body: Any, owner: str, arrived: float) -> bytes:
        """The handler's result as JSON. A call that has begun goes on even if this is cancelled."""

        def run() -> bytes:
            assert self._handler
            self._began = time.monotonic()
            self.metrics.observe_wait(self._began - arrived)
            try:
                return self._handler(body)
            finally:
                self._began = None

        async def in_turn() -> bytes:
            self._calls.add(call := self._thread.submit(run))
            call.add_done_callback(self._calls.discard)
            return await asyncio.wrap_future(call)

        return await self.lifecycle.run(owner, arrived, in_turn)

    @property
    def info(self) -> ServerInfo:
        if not self._handler:
            raise UnavailableError(self.lifecycle.unready)
        return describe_handler(self._handler, self.settings, self.payload_limit)

    async def _watch(self) -> None:
        patience = self.settings.step_timeout
        while time.monotonic() - (self._began or time.monotonic()) < patience:
            await asyncio.sleep(min(patience / 4, 5))
        self.lifecycle.fail(f"one call of the handler has lasted {patience:g} s")

    def _levels(self) -> dict[str, int]:
        running = int(self._began is not None)
        waiting = max(0, len(self._calls) - running)
        return {"active": self.lifecycle.active, "waiting": waiting, "running": running}
