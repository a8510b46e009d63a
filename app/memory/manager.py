"""The memory manager, which runs the work on each memory in order of arrival."""

import asyncio
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Literal

from ..errors import InvalidRequestError, OverloadedError, UnavailableError
from ..models.memory import has_own_memory
from ..service.bridge import Bridge
from ..service.calls import Call
from ..service.hooks import Hook
from ..service.model import Model
from ..service.resolve import Resolved
from .archive import dump_archive, largest_archive, load_archive, refusal
from .bulk import clean_up
from .database import Database
from .episodes import Episode
from .hook import MemoryHook
from .learned import Learner
from .recall.search import Found, Search, load_encoders
from .recall.service import Recall
from .slots import Teacher
from .store import Address, Store
from .threads import Threads
from .turns import Said, Scribe

logger = logging.getLogger(__name__)

EPISODES_AT_ONCE = 128  # in one transaction of `add`, so that other callers' turns pass between


class MemoryManager:
    """One model's memories: their store, a lock for each, and the threads that work on them."""

    def __init__(self, model: Model, bridge: Bridge) -> None:
        settings, matrix = model.settings, model.backend.memory
        assert matrix
        self.model, self.bridge, self.matrix = model, bridge, matrix
        settings.check_memories_are_guarded()  # a plug-in's backend may not have
        defaults = {**model.backend_defaults, **model.operator_defaults}
        self.rule: str = defaults.get("update_rule") or "ema"  # where a call names none
        self.model_has_memory = has_own_memory(model.checkpoint)
        embedder, reranker = load_encoders(settings)
        url = settings.database_url and settings.database_url.get_secret_value()
        database = Database(url or None, settings.data_folder, 2 * matrix.initial.matrix.nbytes)
        learner = Learner(matrix.fingerprint, *matrix.initial.matrix.shape)
        limits = settings.max_episodes, settings.memory_slots
        self.store = Store(database, model.name, learner, settings.max_memories, *limits)
        self.largest_export = largest_archive(learner, *limits)
        self.threads = threads = Threads()
        self.teacher = Teacher(model, bridge, threads)
        self.scribe = Scribe(settings, self.teacher, embedder, threads)
        search = Search(database, embedder, reranker, settings.memory_min_relevance)
        self.recall = Recall(search, threads)
        self._locks: dict[Address, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._users: Counter[Address] = Counter()
        with suppress(UnavailableError), database.making_room():  # the next deletion tries again
            clean_up(database)
        logger.info("Memories are stored in %s", database.name)
        _warn_of_sharing(model, self.rule)

    @property
    def recalls_by(self) -> Literal["meaning", "words"] | None:
        if self.recall.search.embedder:
            return "meaning"
        return "words" if self.model.settings.memory_episodes else None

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
        if self._users[address] > (most := self.model.settings.max_memory_queue):
            raise OverloadedError(
                f"{most} requests already wait for this memory (MAX_MEMORY_QUEUE)"
            )
        self._users[address] += 1
        try:
            async with self._locks[address]:
                yield
        finally:
            self._users[address] -= 1
            if not self._users[address]:
                del self._users[address], self._locks[address]

    async def search(self, address: Address, text: str, limit: int) -> Found:
        row = await self.threads.queries.run(address.owner, partial(self.store.row, address))
        return await self.recall.find(address.owner, row.key, text, limit)

    async def add(self, address: Address, texts: Sequence[str], rule: str | None = None) -> Any:
        """Keep each text as a turn would, and return the memory's row.

        If that is cut short, the first texts are kept.
        """
        store, settings = self.store, self.model.settings
        teach = (rule or self.rule) == "associative"
        if not (teach or settings.memory_episodes):
            raise InvalidRequestError.about(
                'MEMORY_EPISODES is false, so only {update_rule} "associative" could keep {texts}'
            )
        query = partial(self.threads.queries.run, address.owner)
        read = partial(store.read, address, with_learned=False)
        async with self.locked(address):
            turns = await self.threads.bulk.run(address.owner, partial(self._turns, texts, teach))
            episodes = [episode for turn in turns for episode in turn.episodes]
            await query(partial(store.check_room, address, await query(read), episodes))
            for some in _portions(turns):
                change = await self.scribe.change(address.owner, some)
                await query(partial(store.write, address, await query(read), change))
            return await query(partial(store.row, address))

    async def erase_episode(self, address: Address, number: int) -> None:
        async with self.locked(address):
            erase = partial(self.store.erase_episode, address, number)
            await self.threads.queries.run(address.owner, erase)

    async def put_back(
        self, address: Address, number: int, text: str, created: float, rule: str | None = None
    ) -> None:
        """Keep an erased episode again, with its id and its time, and so in its old place."""
        if not self.model.settings.memory_episodes:
            raise InvalidRequestError("MEMORY_EPISODES is false, so no episode can be put back")
        teach = (rule or self.rule) == "associative"
        said = Said([text], self.teacher.tokens(text) if teach else [])
        async with self.locked(address):
            change = await self.scribe.change(address.owner, [said])
            write = partial(self.store.put_back, address, Episode(number, text, created), change)
            await self.threads.queries.run(address.owner, write)

    async def delete(self, address: Address) -> None:
        async with self.locked(address):
            await self.threads.bulk.run(address.owner, partial(self.store.delete, address))

    async def export(self, address: Address) -> bytes:
        bulk = self.threads.bulk
        return await bulk.run(address.owner, lambda: dump_archive(self.store.export(address)))

    async def replace(self, address: Address, data: bytes) -> None:
        """Import a memory. If that is cancelled, the old one stays."""
        store, cancelled = self.store, threading.Event()

        def check() -> None:
            if cancelled.is_set():
                raise UnavailableError("the import was cancelled")

        def work() -> int:
            archive = load_archive(data, store.max_episodes)
            if archive.episodes and not self.model.settings.memory_episodes:
                raise refusal("it has episodes, and MEMORY_EPISODES is false")
            return store.replace(address, archive, check)

        async with self.locked(address):
            key = await self.threads.bulk.run(address.owner, work, on_cancel=cancelled.set)
        self.recall.catch_up(address.owner, key)

    def close(self) -> None:
        self.recall.close()
        self.threads.close()
        self.store.database.close()

    def _turns(self, texts: Sequence[str], teach: bool) -> list[Said]:
        """Only the last texts are taught, since their slots would push out the others'."""
        turns, room = [], self.model.settings.memory_slots
        for text in reversed(texts):
            turns.append(said := self.scribe.said(text, teach and room > 0))
            room -= max(0, len(said.tokens) - 1)
        return turns[::-1]


def _portions(turns: Sequence[Said]) -> Iterator[Sequence[Said]]:
    start = episodes = 0
    for end, turn in enumerate(turns, 1):
        episodes += len(turn.episodes)
        if episodes >= EPISODES_AT_ONCE or end == len(turns):
            yield turns[start:end]
            start, episodes = end, 0


def _warn_of_sharing(model: Model, rule: str) -> None:
    keeps_text = model.settings.memory_episodes or rule == "associative"
    if model.operator_defaults.get("memory_id") and keeps_text:
        logger.warning(
            "GENERATION_DEFAULTS has a memory_id, so what one caller says can appear in replies "
            "to others with the same API key. Let each caller send its own memory_id, or set "
            "MEMORY_EPISODES=false and do not choose `associative`"
        )
