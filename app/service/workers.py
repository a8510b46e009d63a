"""Threads for work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

LONG_TEXT = 4096  # characters, beyond which tokenizing counts as heavy
LARGE_REPLY = 512  # tokens, beyond which writing a reply does


class Workers:
    """A pool of threads of our own, so that a host program's pool is left to it."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(thread_name_prefix="tokenmill")

    async def run(self, work: Callable[[], Result], heavy: bool = True) -> Result:
        """Run `work` on a thread if it is heavy. Light work costs less than the hop would."""
        return await asyncio.wrap_future(self._pool.submit(work)) if heavy else work()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
