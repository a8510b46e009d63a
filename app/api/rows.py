"""The rows of `map`: what can be a source of them, and how an event loop reads one."""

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

Result = TypeVar("Result")
Rows = Iterable[Any] | AsyncIterable[Any]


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
