"""The rows of `map` and of a batch: what can be a source of them, and how many run at once."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
)
from typing import Any, TypeVar

from ..errors import InvalidRequestError
from ..settings import Settings

Result = TypeVar("Result")
Rows = Iterable[Any] | AsyncIterable[Any]

ROWS_AT_ONCE = 32  # more would not be faster, and would leave more to repeat after an interruption
SPARE = 8  # times as many rows may wait, so that one long reply does not leave the engine idle


def check_rows(rows: object, asynchronous: bool = False) -> None:
    """Refuse what is not iterable, or would give characters, keys or columns in place of rows."""
    kind = type(rows)  # a series has an attribute for each of its labels
    if hasattr(kind, "columns") or hasattr(kind, "column_names"):
        raise InvalidRequestError(
            f"`map` takes an iterable of prompts, got a whole {kind.__name__}; give one of its "
            'columns, as in table["text"]'
        )
    iterable = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
    if isinstance(rows, str | bytes | Mapping) or not (
        iterable or (asynchronous and isinstance(rows, AsyncIterable))
    ):
        raise InvalidRequestError(f"`map` takes an iterable of prompts, got {kind.__name__}")


async def in_order(
    rows: Rows, run: Callable[[Any], Coroutine[Any, Any, Result]], window: int
) -> AsyncGenerator[Result, None]:
    """Each row's result, with at most `window` rows read and not yet handed over.

    The source has a task of its own, since its next row may depend on a result. If it raises,
    that comes after the results of the rows that it gave.
    """
    started: asyncio.Queue[asyncio.Task[Result] | None] = asyncio.Queue()
    room = asyncio.Semaphore(window - 1)

    async def read() -> None:
        try:
            async for row in _each(rows):
                started.put_nowait(asyncio.create_task(run(row)))
                await room.acquire()
        finally:
            started.put_nowait(None)

    reading = asyncio.create_task(read())
    try:
        while task := await started.get():
            yield await task
            room.release()
        await reading
    finally:
        reading.cancel()
        while not started.empty():
            if task := started.get_nowait():
                task.cancel()


async def _each(rows: Rows) -> AsyncIterator[Any]:
    if isinstance(rows, AsyncIterable):
        async for row in rows:
            yield row
    else:
        for row in rows:
            yield row


def rows_at_once(settings: Settings) -> int:
    return min(settings.max_concurrent_requests, settings.max_batch_size or ROWS_AT_ONCE)


def rows_ahead(settings: Settings) -> int:
    """How many rows may be read and not yet handed over, since results leave in input order."""
    return SPARE * rows_at_once(settings)
