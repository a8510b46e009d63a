"""The memory manager, which runs the work on each memory in order of arrival."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from ..service.bridge import Bridge
from ..service.calls import Call
from ..service.hooks import Hook
from ..service.model import Model
from ..service.outputs import EpisodeKind
from ..service.prepare.resolve import Resolved
from ..service.stored import ResponseStore
from .hook import MemoryHook
from .judge import Judged, common_kind
from .memories import Memories, NewText
from .models import MemoryModels
from .store import Address
from .store.archive import dump_archive, load_archive, refusal
from .store.episodes import Episode
from .store.words import split_episodes

Result = TypeVar("Result")
EPISODES_AT_ONCE = 128  # in one transaction of `add`, so that other callers' turns pass between


class MemoryManager(Memories):
    """One model's memories, with a lock for each, and the operations that take it."""

    def __init__(
        self, model: Model, bridge: Bridge, models: MemoryModels, responses: ResponseStore
    ) -> None:
        super().__init__(model, bridge, models)
        self._responses = responses
        self._locks: dict[Address, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._users: Counter[Address] = Counter()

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

    async def search(
        self, address: Address, text: str, limit: int, hidden: bool
    ) -> tuple[list[Episode], list[str]]:
        """The episodes that bear on a text, among the hidden ones or the others, and warnings."""
        row = await self.threads.queries.run(address.owner, partial(self.store.row, address))
        scan = await self.reviewer.scan(address.owner, row.key)
        return await self.recall.listed(address.owner, scan, text, limit, hidden), scan.warnings

    async def add(
        self, address: Address, texts: Sequence[str], rule: str | None = None
    ) -> tuple[Any, list[str]]:
        """Keep each text as a turn would. Returns the memory's row, and the facts that were hidden.

        If that is cut short, the first texts are kept.
        """
        store, settings = self.store, self.model.settings
        with_slots = self.learns_slots(rule)
        if not (with_slots or settings.memory_episodes):
            raise InvalidRequestError.about(
                'MEMORY_EPISODES is false, so only {update_rule} "associative" could keep {texts}'
            )
        query = partial(self.threads.queries.run, address.owner)
        read = partial(store.read, address, with_learned=False)
        owner, hidden = address.owner, list[str]()
        async with self.locked(address):
            split, first_learned = await self.threads.bulk.run(owner, partial(self._survey, texts))
            episodes = [episode for own in split for episode in own]
            await query(partial(store.check_room, address, await query(read), episodes))
            portions = [*_portions(split)]
            for places in portions:
                readings = await self.read(owner, [texts[place] for place in places])
                slots = [with_slots and place >= first_learned for place in places]
                lazy = map(self.new_text, texts[places.start : places.stop], readings, slots)
                turns = await self.threads.arithmetic.run(owner, partial(list[NewText], lazy))
                change, thorough = await self.change(owner, turns), places in portions[-2:]
                hidden += await self.write(address, await query(read), turns, change, thorough)
            return await query(partial(store.row, address)), hidden

    async def amend(
        self,
        address: Address,
        number: int,
        kind: EpisodeKind | None,
        hidden: bool | None,
        current: bool,
    ) -> Episode:
        async with self.locked(address):
            amend = partial(self.store.amend, address, number, kind, hidden, current)
            return await self.threads.queries.run(address.owner, amend)

    async def erase_episode(self, address: Address, number: int) -> None:
        async with self.locked(address):
            erase = partial(self.store.erase_episode, address, number)
            await self.threads.queries.run(address.owner, partial(self._erasing, address, erase))

    async def put_back(
        self, address: Address, episode: Episode, kind: EpisodeKind | None, rule: str | None = None
    ) -> None:
        """Keep an erased episode again, in its old place. With no `kind`, it is judged anew."""
        if not self.model.settings.memory_episodes:
            raise InvalidRequestError("MEMORY_EPISODES is false, so no episode can be put back")
        if not kind:
            (sentences,) = await self.read(address.owner, [episode.text])
            kind = common_kind(sentences)
        new = self.new_text(episode.text, [Judged(episode.text, kind)], self.learns_slots(rule))
        async with self.locked(address):
            change = await self.change(address.owner, [new])
            write = partial(self.store.put_back, address, replace(episode, kind=kind), change)
            await self.threads.queries.run(address.owner, write)

    async def delete(self, address: Address) -> None:
        async with self.locked(address):
            delete = partial(self.store.delete, address)
            await self.threads.bulk.run(address.owner, partial(self._erasing, address, delete))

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
            return self._erasing(address, partial(store.replace, address, archive, check))

        async with self.locked(address):
            key = await self.threads.bulk.run(address.owner, work, on_cancel=cancelled.set)
        self.reviewer.catch_up(address.owner, key)

    def _erasing(self, address: Address, remove: Callable[[], Result]) -> Result:
        """Remove stored text, and then what may hold it: its responses, and its owner's prefixes.

        They go whatever happens, so that trying again finishes what a kill or a failure left. Only
        a refusal spares the responses, since those cannot be computed again.
        """
        refused = False
        try:
            return remove()
        except (NotFoundError, InvalidRequestError, ConflictError):
            refused = True
            raise
        finally:
            if not refused:
                self._responses.erase_memory(*address)
            backend = self.model.backend
            for each in filter(None, (backend.draft_model, backend)):
                each.erase_prefixes(address.owner)

    def _survey(self, texts: Sequence[str]) -> tuple[list[list[str]], int]:
        """Each text's sentences, and the first text whose slots the later ones' leave room for."""
        settings, first = self.model.settings, len(texts)
        room = settings.memory_slots
        while first and room > 0:
            first -= 1
            room -= max(0, len(self.slot_maker.tokens(texts[first])) - 1)
        return [split_episodes(each) if settings.memory_episodes else [] for each in texts], first


def _portions(split: Sequence[Sequence[str]]) -> Iterator[range]:
    start = episodes = 0
    for end, own in enumerate(split, 1):
        episodes += len(own)
        if episodes >= EPISODES_AT_ONCE or end == len(split):
            yield range(start, end)
            start, episodes = end, 0
