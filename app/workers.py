"""Threads for work that would hold up the event loop, with a share for each owner."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")

LONG_TEXT = 4096  # characters, beyond which tokenizing counts as heavy
LARGE_REPLY = 512  # tokens, beyond which writing a reply does
_UNBOUNDED = 1 << 20  # the shares are the bound, and a thread starts only when none is idle


class Workers:
    """A pool of threads of which no owner can take more than `share`, whatever it sends."""

    def __init__(
        self, name: str, share: int, initializer: Callable[[], None] | None = None
    ) -> None:
        self._pool = ThreadPoolExecutor(_UNBOUNDED, name, initializer)
        self._share = share
        # Each lasts only while it is in use, since it belongs to the loop that first waits on it.
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(
        self,
        owner: str,
        work: Callable[[], Result],
        heavy: bool = True,
        on_cancel: Callable[[], None] = lambda: None,
    ) -> Result:
        """Run `work` on a thread if it is heavy. Light work costs less than the hop would.

        Work that has begun can only be asked to stop, by `on_cancel`, so cancelling waits for it.
        It thus keeps its share, and any lock that the caller holds.
        """
        if not heavy:
            return work()
        async with self._shares.setdefault(owner, asyncio.Semaphore(self._share)):
            future = self._pool.submit(work)
            try:
                return await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                on_cancel()
                if not future.done():
                    with suppress(Exception):
                        await asyncio.wrap_future(future)
                raise

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
