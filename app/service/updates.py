"""The channel from the task that runs a call to whoever reads its results."""

import asyncio
from collections.abc import AsyncIterator

from .calls import Call, Reply, Update
from .resolve import Resolved


class Updates:
    """A submitted call's results, as an asynchronous iterator.

    The call never waits for its reader, so one that stalls holds up nobody else.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self._accepted: asyncio.Future[Resolved] = asyncio.get_running_loop().create_future()
        self._queue: asyncio.Queue[Update | Exception] = asyncio.Queue()

    @property
    def resolved(self) -> Resolved:
        return self._accepted.result()

    async def accepted(self) -> None:
        """Wait until every prompt is checked and queued, or raise why one is refused."""
        await self._accepted

    async def replies(self) -> list[Reply]:
        """Wait for one reply for each prompt, in their order."""
        replies = {update.prompt: update.reply async for update in self if update.reply}
        return [replies[place] for place in range(len(replies))]

    async def __aiter__(self) -> AsyncIterator[Update]:
        unfinished = len(self.call.prompts)
        while unfinished:
            update = await self._queue.get()
            if isinstance(update, Exception):
                raise update
            unfinished -= update.reply is not None
            yield update

    def accept(self, resolved: Resolved) -> None:
        if not self._accepted.done():
            self._accepted.set_result(resolved)

    def put(self, update: Update) -> None:
        self._queue.put_nowait(update)

    def fail(self, error: Exception) -> None:
        if self._accepted.done():
            self._queue.put_nowait(error)
        else:
            self._accepted.set_exception(error)
