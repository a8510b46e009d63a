"""From what a caller said to the change that it makes in a memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from ..settings import Settings
from .episodes import digest
from .recall.meaning import Embedder
from .slots import Teacher
from .store import Change
from .threads import Threads
from .words import split_episodes


@dataclass(frozen=True, slots=True)
class Said:
    """What a memory takes from one turn."""

    episodes: Sequence[str]
    tokens: Sequence[int]  # for slots


@dataclass(frozen=True, slots=True)
class Scribe:
    """The maker of changes. It stores nothing itself."""

    settings: Settings
    teacher: Teacher
    embedder: Embedder | None
    threads: Threads

    def said(self, text: str, teach: bool) -> Said:
        episodes = split_episodes(text) if self.settings.memory_episodes else []
        return Said(episodes, self.teacher.tokens(text) if teach else [])

    async def change(self, owner: str, turns: Sequence[Said], adapter: Hashable = None) -> Change:
        texts, encoded = [text for turn in turns for text in turn.episodes], None
        if texts and self.embedder:
            encoded = await self.threads.arithmetic.run(owner, partial(self.embedder.encode, texts))
        taught = [(x.tokens, b"".join(map(digest, x.episodes))) for x in turns if x.tokens]
        lessons = await self.teacher.lessons(owner, taught, adapter) if taught else ()
        return Change(texts, encoded, lessons=lessons, turns=len(turns))
