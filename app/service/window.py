"""The window of rows in flight that keeps the engine full while results leave in input order."""

import asyncio
import concurrent.futures
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from ..settings import Settings

Future = TypeVar("Future", bound=asyncio.Future[Any] | concurrent.futures.Future[Any])

ROWS_AT_ONCE = 32  # more would not be faster, and would leave more to repeat after an interruption
SPARE = 8  # times as many rows may wait, so that one long reply does not leave the engine idle


def rows_at_once(settings: Settings) -> int:
    return min(settings.max_concurrent_requests, settings.max_batch_size or ROWS_AT_ONCE)


class Window(Generic[Future]):
    """A bounded queue of futures. Leaving its block cancels those that are still in it."""

    def __init__(self, settings: Settings) -> None:
        self._size = SPARE * rows_at_once(settings)
        self._futures: deque[Future] = deque()

    def __enter__(self) -> "Window[Future]":
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._futures:
            future.cancel()

    def push(self, future: Future) -> Iterator[Future]:
        """Add a future, and yield those that are due: the finished, or the oldest when full."""
        self._futures.append(future)
        while self._futures and (len(self._futures) >= self._size or self._futures[0].done()):
            yield from self._oldest()

    def rest(self) -> Iterator[Future]:
        while self._futures:
            yield from self._oldest()

    def _oldest(self) -> Iterator[Future]:
        yield self._futures[0]  # it stays in the window while the caller waits for it
        self._futures.popleft()
