"""Runs the work on each memory in order of arrival, off the event loop and the engine's thread."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import torch

from ..errors import OverloadedError
from ..memory.archive import dump_archive, load_archive
from ..memory.database import Database
from ..memory.rules import VectorMemory
from ..memory.store import Address, Store
from ..settings import Settings

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

THREADS = 4


class Memories:
    def __init__(self, settings: Settings, model: str, vectors: VectorMemory) -> None:
        url = settings.database_url and settings.database_url.get_secret_value()
        database = Database(url or None, settings.data_folder)
        rows, width = vectors.initial.matrix.shape
        limits = (settings.max_memories, settings.max_episodes)
        self.store = Store(database, model, vectors.fingerprint, (rows, width), *limits)
        self.vectors, self._most_waiting = vectors, settings.max_memory_queue
        self._locks: dict[Address, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._users: Counter[Address] = Counter()
        # More threads in torch would start a second OpenMP pool, which slows the engine's.
        self._pool = ThreadPoolExecutor(THREADS, "memory", torch.set_num_threads, (1,))
        logger.info("Memories are stored in %s", database.name)

    @asynccontextmanager
    async def alone_with(self, address: Address) -> AsyncIterator[None]:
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

    async def call(self, work: Callable[[], Result]) -> Result:
        """If cancelled, waits for work that has begun, so that the next turn cannot overtake it."""
        job = self._pool.submit(work)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            with suppress(Exception):
                await asyncio.wrap_future(job)
            raise

    async def delete(self, address: Address) -> None:
        async with self.alone_with(address):
            await self.call(lambda: self.store.delete(address))

    async def export(self, address: Address) -> bytes:
        return await self.call(lambda: dump_archive(self.store.export(address)))

    async def replace(self, address: Address, data: bytes) -> None:
        store = self.store
        async with self.alone_with(address):
            await self.call(lambda: store.replace(address, load_archive(data, store.shape)))

    def close(self) -> None:
        self._pool.shutdown()
        self.store.database.close()
