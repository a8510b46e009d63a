"""The memory manager, which runs the work on each memory in order of arrival."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import TypeVar

import torch

from ..errors import OverloadedError
from ..service.calls import Call
from ..service.hooks import Hook
from ..service.model import Model
from ..service.resolve import Resolved
from .archive import dump_archive, load_archive
from .database import Database
from .hook import MemoryHook
from .store import Address, Store

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

THREADS = 4


class MemoryManager:
    """One model's memories: their store, a lock for each, and the threads that work on them."""

    def __init__(self, model: Model) -> None:
        settings, vectors = model.settings, model.backend.memory
        assert vectors
        url = settings.database_url and settings.database_url.get_secret_value()
        database = Database(url or None, settings.data_folder)
        rows, width = vectors.initial.matrix.shape
        name, limits = model.checkpoint.name, (settings.max_memories, settings.max_episodes)
        self.store = Store(database, name, vectors.fingerprint, (rows, width), *limits)
        self.model, self.vectors, self._most_waiting = model, vectors, settings.max_memory_queue
        self._locks: dict[Address, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._users: Counter[Address] = Counter()
        # More threads in torch would start a second OpenMP pool, which slows the engine's.
        self._pool = ThreadPoolExecutor(THREADS, "memory", torch.set_num_threads, (1,))
        logger.info("Memories are stored in %s", database.name)

    @asynccontextmanager
    async def open_hook(self, call: Call, resolved: Resolved) -> AsyncIterator[Hook]:
        """The hook for one call, which has its memory to itself for as long as the block lasts."""
        if resolved.merged.use_memory is False:
            yield Hook()
            return
        hook = MemoryHook(self, call, resolved)
        async with self.locked(hook.address) if hook.address else nullcontext():
            yield hook

    @asynccontextmanager
    async def locked(self, address: Address) -> AsyncIterator[None]:
        if self._users[address] > self._most_waiting:
            raise OverloadedError(
                f"{self._most_waiting} requests already wait for this memory (MAX_MEMORY_QUEUE)"
            )
        self._users[address] += 1
        try:
            async with self._locks[address]:
                yield
        finally:
            self._users[address] -= 1
            if not self._users[address]:
                del self._users[address], self._locks[address]

    async def run(self, work: Callable[[], Result]) -> Result:
        """Run `work` on a thread. Cancelling waits for it, so that no later turn overtakes it."""
        job = self._pool.submit(work)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            with suppress(Exception):
                await asyncio.wrap_future(job)
            raise

    async def delete(self, address: Address) -> None:
        async with self.locked(address):
            await self.run(lambda: self.store.delete(address))

    async def export(self, address: Address) -> bytes:
        return await self.run(lambda: dump_archive(self.store.export(address)))

    async def replace(self, address: Address, data: bytes) -> None:
        store = self.store
        async with self.locked(address):
            await self.run(lambda: store.replace(address, load_archive(data, store.shape)))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self.store.database.close()
