"""The life of a server and of its calls: loading, admission, deadlines, draining and failure."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..errors import DeadlineError, OverloadedError, UnavailableError
from ..settings import Settings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Abort = Callable[[Exception], None]


class Lifecycle:
    """The gate that every call passes. It knows nothing of tokens, or of what a call does."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.loaded = self.draining = False
        self.failure: str | None = None  # why only a restart will help
        self._places = Quota(settings)
        self._calls: dict[Abort, asyncio.Task[None]] = {}  # those that are not yet aborted
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    @property
    def active(self) -> int:
        """How many calls are running or waiting."""
        return self._places.used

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
        self, owner: str, arrived: float, work: Callable[[], Awaitable[None]], on_error: Abort
    ) -> Iterator[None]:
        """Run `work` as one call, in a task that is cancelled when the block ends.

        `on_error` gets its exception, or the reason why it was aborted. Neither it nor the end of
        the block waits for the task, which may be stuck on a database.
        """
        self.check_ready()
        if not self._places.take(owner, 1, self._settings.max_concurrent_requests):
            raise OverloadedError("Model is overloaded")

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                on_error(error)

        def abort(error: Exception) -> None:
            if self._calls.pop(abort, None):  # a second cancellation would cut its clean-up short
                task.cancel()
                on_error(error)

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        self._calls[abort] = task
        timer = self._deadline(abort, arrived)
        try:
            yield
        finally:
            self._places.give_back(owner, 1)
            if self._calls.pop(abort, None):
                task.cancel()
            if timer:
                timer.cancel()

    async def run(
        self, owner: str, arrived: float, work: Callable[[], Awaitable[Result]]
    ) -> Result:
        """Run `work` as a call that has one result."""
        results: asyncio.Queue[Result | Exception] = asyncio.Queue()

        async def produce() -> None:
            results.put_nowait(await work())

        with self.admit(owner, arrived, produce, results.put_nowait):
            if isinstance(result := await results.get(), Exception):
                raise result
            return result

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
        for abort, task in list(self._calls.items()):
            if not task.get_loop().is_closed():
                abort(UnavailableError(reason))

    def _deadline(self, abort: Abort, arrived: float) -> asyncio.TimerHandle | None:
        if not (seconds := self._settings.request_timeout):
            return None
        left = arrived + seconds - time.monotonic()
        return asyncio.get_running_loop().call_later(left, abort, too_late(seconds))


def too_late(seconds: float) -> DeadlineError:
    return DeadlineError(f"the request took more than {seconds:g} s (REQUEST_TIMEOUT)")


class Quota:
    """A count of what each owner holds. Any owner may take all of the limit while it is free.

    Once it is full, the others can still take their equal shares, so the total stays under twice
    the limit.
    """

    def __init__(self, settings: Settings) -> None:
        self._owners = max(1, len(set(settings.api_keys.values())))
        self._held: Counter[str] = Counter()
        self.used = 0

    def take(self, owner: str, amount: int, limit: int) -> bool:
        share = max(1, limit // self._owners)
        if self.used + amount > limit and self._held[owner] + amount > share:
            return False
        self._held[owner] += amount
        self.used += amount
        return True

    def give_back(self, owner: str, amount: int) -> None:
        self._held[owner] -= amount
        self.used -= amount
