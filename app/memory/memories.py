"""One model's memories: their store, their recall, and what a caller's text changes in them."""

import logging
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ..errors import UnavailableError
from ..models.memory import has_own_memory
from ..service.bridge import Bridge
from ..service.model import Model
from .judge import Judge, Judged
from .models import MemoryModels
from .recall import Recall
from .recall.search import EpisodeSearch
from .review import Reviewer, needs_review
from .slots import SlotMaker
from .store import Address, Change, Store, StoredMemory
from .store.archive import largest_archive
from .store.bulk import clean_up
from .store.database import Database
from .store.episodes import digest
from .store.keeping import NewEpisode
from .store.learned import Learner
from .threads import Threads

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class NewText:
    """What a memory takes from one turn."""

    sentences: Sequence[Judged]
    tokens: Sequence[int]  # for slots


class Memories:
    """The parts that a hook and the manager work with. It takes no lock."""

    def __init__(self, model: Model, bridge: Bridge, models: MemoryModels) -> None:
        settings, matrix = model.settings, model.backend.memory
        assert matrix
        self.model, self.bridge, self.matrix = model, bridge, matrix
        defaults = {**model.backend_defaults, **model.operator_defaults}
        self.rule: str = defaults.get("update_rule") or "ema"  # where a call names none
        self.model_has_memory = has_own_memory(model.checkpoint)
        url = settings.database_url and settings.database_url.get_secret_value()
        database = Database(url or None, settings.data_folder, 2 * matrix.initial.matrix.nbytes)
        learner = Learner(matrix.fingerprint, *matrix.initial.matrix.shape)
        limits = settings.max_episodes, settings.memory_slots
        self.store = Store(database, model.name, learner, settings.max_memories, *limits)
        self.largest_export = largest_archive(learner, *limits)
        self.threads = threads = Threads()
        self.slot_maker = SlotMaker(model, bridge, threads)
        search = EpisodeSearch(database, models.embedder)
        self.recall = Recall(search, models.reranker, settings.memory_min_relevance, threads)
        self.judge = Judge(models.judge, threads.arithmetic)
        self.reviewer = Reviewer(self.recall, self.judge, threads)
        with suppress(UnavailableError), database.making_room():  # the next deletion tries again
            clean_up(database)
        logger.info("Memories are stored in %s", database.name)
        _warn_of_sharing(model, self.rule)

    async def start(self) -> None:
        if embedder := self.recall.search.embedder:
            await embedder.calibrate()
        if self.model.settings.memory_episodes:
            await self.judge.fit()

    @property
    def recalls_by(self) -> Literal["meaning", "words"] | None:
        if self.recall.search.embedder:
            return "meaning"
        return "words" if self.model.settings.memory_episodes else None

    async def read(self, owner: str, texts: Sequence[str]) -> list[list[Judged]]:
        if not self.model.settings.memory_episodes:
            return [[] for _ in texts]
        return await self.judge.read(texts, owner)

    def learns_slots(self, rule: str | None) -> bool:
        return (rule or self.rule) == "associative"

    def new_text(self, text: str, sentences: Sequence[Judged], with_slots: bool) -> NewText:
        return NewText(sentences, self.slot_maker.tokens(text) if with_slots else [])

    async def change(
        self, owner: str, turns: Sequence[NewText], adapter: Hashable = None
    ) -> Change:
        """What these turns would add to a memory. Nothing is stored yet."""

        def episodes() -> list[NewEpisode]:
            return [
                NewEpisode(each.text, each.kind, not place, each.leans, needs_review(each))
                for turn in turns
                for place, each in enumerate(turn.sentences)
            ]

        new, encoded = await self.threads.arithmetic.run(owner, episodes), None
        if new and (embedder := self.recall.search.embedder):
            encoded = await embedder.encode([x.text for x in new], owner, self.threads.arithmetic)
        learned = [
            (turn.tokens, b"".join(digest(x.text) for x in turn.sentences))
            for turn in turns
            if turn.tokens
        ]
        groups = await self.slot_maker.slot_groups(owner, learned, adapter) if learned else ()
        return Change(new, encoded, slot_groups=groups, turns=len(turns))

    async def write(
        self,
        address: Address,
        read: StoredMemory | None,
        turns: Sequence[NewText],
        change: Change,
        thorough: bool = True,
    ) -> list[str]:
        """Store the change that these turns make, and review it. Returns the facts that it hid."""
        write = partial(self.store.write, address, read, change)
        key, kept = await self.threads.queries.run(address.owner, write)
        sentences = [each for turn in turns for each in turn.sentences]
        new = [(episode, sentences[place]) for place, episode in kept.items()]
        return await self.reviewer.review(address.owner, key, new, thorough)

    def close(self) -> None:
        self.reviewer.close()
        self.threads.close()
        self.store.database.close()


def _warn_of_sharing(model: Model, rule: str) -> None:
    keeps_text = model.settings.memory_episodes or rule == "associative"
    if model.operator_defaults.get("memory_id") and keeps_text:
        logger.warning(
            "GENERATION_DEFAULTS has a memory_id, so what one caller says can appear in replies "
            "to others with the same API key. Let each caller send its own memory_id, or set "
            "MEMORY_EPISODES=false and do not choose `associative`"
        )
