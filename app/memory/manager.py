"""The memory manager, which runs the work on each memory in order of arrival."""

import asyncio
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial

import torch

from ..errors import OverloadedError, UnavailableError
from ..service.calls import Call
from ..service.hooks import Hook
from ..service.model import Model
from ..service.resolve import Resolved
from ..service.workers import Workers
from .archive import dump_archive, largest_archive, load_archive
from .bulk import clean_up
from .database import Database
from .hook import MemoryHook
from .store import Address, Store

logger = logging.getLogger(__name__)

THREADS = 4  # for each owner's turns


class MemoryManager:
    """One model's memories: their store, a lock for each, and the threads that work on them."""

    def __init__(self, model: Model) -> None:
        settings, vectors = model.settings, model.backend.memory
        assert vectors
        url = settings.database_url and settings.database_url.get_secret_value()
        database = Database(url or None, settings.data_folder, 2 * vectors.initial.matrix.nbytes)
        rows, width = vectors.initial.matrix.shape
        name, limits = model.checkpoint.name, (settings.max_memories, settings.max_episodes)
        self.store = Store(database, name, vectors.fingerprint, (rows, width), *limits)
        self.model, self.vectors, self._most_waiting = model, vectors, settings.max_memory_queue
        self.largest_export = largest_archive((rows, width), settings.max_episodes)
        self._locks: dict[Address, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._users: Counter[Address] = Counter()
        # Apart, so that neither a database that hangs nor an import holds up other work.
        # More threads in torch would start a second OpenMP pool, which slows the engine's.
        self.arithmetic, self.queries, self._bulk = (
            Workers("memory", share, partial(torch.set_num_threads, 1))
            for share in (THREADS, THREADS, 1)
        )
        with suppress(UnavailableError), database.making_room():  # the next deletion tries again
            clean_up(database)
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

    async def delete(self, address: Address) -> None:
        async with self.locked(address):
            await self._bulk.run(address.owner, partial(self.store.delete, address))

    async def export(self, address: Address) -> bytes:
        return await self._bulk.run(address.owner, lambda: dump_archive(self.store.export(address)))

    async def replace(self, address: Address, data: bytes) -> None:
        """Import a memory. If that is cancelled, the old one stays."""
        store, cancelled = self.store, threading.Event()

        def check() -> None:
            if cancelled.is_set():
                raise UnavailableError("the import was cancelled")

        def work() -> None:
            store.replace(address, load_archive(data, store.shape, store.max_episodes), check)

        async with self.locked(address):
            await self._bulk.run(address.owner, work, on_cancel=cancelled.set)

    def close(self) -> None:
        for workers in (self.arithmetic, self.queries, self._bulk):
            workers.close()
        self.store.database.close()
