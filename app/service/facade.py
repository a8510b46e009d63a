"""`Service`, the released way to generate in process. New programs use `tokenmill.AsyncLLM`."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from ..api import AsyncLLM
from ..settings import Settings
from .calls import Call, Reply, Update


class Service:
    """An `AsyncLLM` that takes `Call`s and returns `Reply`s."""

    def __init__(self, settings: Settings, llm: AsyncLLM | None = None) -> None:
        self.settings, self._llm = settings, llm or AsyncLLM(settings)

    async def start(self) -> None:
        """Returns once the model is ready, or raises why it cannot be."""
        await self._llm.start()

    async def generate(self, call: Call) -> list[Reply]:
        """One reply for each prompt, in their order."""
        async with self._llm.submit(_with_owner(call)) as updates:
            return await updates.replies()

    async def run(self, call: Call) -> AsyncGenerator[Update, None]:
        """A call's updates. Closing the generator cancels it, and a bad call raises first."""
        async with self._llm.submit(_with_owner(call)) as updates:
            async for update in updates:
                yield update

    async def drain(self, hurried: Callable[[], bool] = lambda: False) -> None:
        """Refuse new calls, and give the running ones the grace time."""
        await self._llm.lifecycle.drain(hurried)

    async def stop(self) -> None:
        await self._llm.stop()


def _with_owner(call: Call) -> Call:
    return replace(call, owner=call.owner or call.exchange.owner)
