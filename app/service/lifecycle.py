"""The life of a server and of its calls: loading, admission, deadlines, draining and failure."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import DeadlineError, OverloadedError, UnavailableError
from ..settings import Settings

logger = logging.getLogger(__name__)

Abort = Callable[[Exception], None]


class Lifecycle:
    """The gate that every call passes. It knows nothing of tokens, or of what a call does."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.loaded = self.draining = False
        self.failure: str | None = None  # why only a restart will help
        self._calls: set[Abort] = set()
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    @property
    def active(self) -> int:
        """How many calls are running or waiting."""
        return len(self._calls)

    @property
    def unready(self) -> str | None:
        """Why no call can be taken now, if that is so."""
        if self.failure or self.draining:
            return self.failure or "the server is shutting down"
        return None if self.loaded else "the model is still loading"

    def check_ready(self) -> None:
        if reason := self.unready:
            raise UnavailableError(reason)

    @contextmanager
    def admit(
        self, work: Callable[[], Coroutine[Any, Any, None]], on_error: Abort, arrived: float
    ) -> Iterator[None]:
        """Run `work` as one call, in a task that is cancelled when the block ends.

        `on_error` gets its exception, or the reason why it was aborted.
        """
        self.check_ready()
        if self.active >= self._settings.max_concurrent_requests:
            raise OverloadedError("Model is overloaded")

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                on_error(error)

        def abort(error: Exception) -> None:
            task.cancel()
            on_error(error)

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        self._calls.add(abort)
        timer = self._deadline(abort, arrived)
        try:
            yield
        finally:
            self._calls.remove(abort)
            task.cancel()
            if timer:
                timer.cancel()

    async def drain(self, hurried: Callable[[], bool] = lambda: False) -> None:
        """Refuse new calls, give the others the grace time, and then abort those that are left."""
        self.draining = True
        deadline = time.monotonic() + self._settings.graceful_termination_timeout
        while self.active and time.monotonic() < deadline and not hurried():
            await asyncio.sleep(0.05)
        self.close()

    def close(self) -> None:
        """Abort every call at once, and take no more."""
        self.draining = True
        self._abort_all("the server shut down before this request finished")

    def fail(self, reason: str, cause: BaseException | None = None) -> None:
        """Note that only a restart will help, and abort every call."""
        self.failure = reason
        logger.critical("%s; restart the server", reason.capitalize(), exc_info=cause)
        self._abort_all(reason)

    def _abort_all(self, reason: str) -> None:
        for abort in self._calls:
            abort(UnavailableError(reason))

    def _deadline(self, abort: Abort, arrived: float) -> asyncio.TimerHandle | None:
        if not (seconds := self._settings.request_timeout):
            return None
        late = DeadlineError(f"the request took more than {seconds:g} s (REQUEST_TIMEOUT)")
        left = arrived + seconds - time.monotonic()
        return asyncio.get_running_loop().call_later(left, abort, late)
