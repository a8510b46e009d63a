"""The review of new episodes: which earlier facts a wish hides, and which a statement corrects.

It follows their writing, and an episode that is sure to need it is `pending` until then. A search
first catches up with what a kill left pending, and with the episodes of an import, an older store
or another encoder.
"""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from sqlalchemy import Connection

from ..errors import GenerationError, NotFoundError, UnavailableError
from .judge import LIKELY, POSSIBLE, SURE, Judge, Judged, common_kind
from .recall import Recall
from .recall.search import Found, Scan
from .store import corrections, episodes, schema, vectors
from .store.bulk import ERASING
from .store.corrections import Correction
from .store.episodes import Episode, Outline
from .store.keeping import LOOK_BACK, antecedent
from .store.schema import memories
from .store.words import split_episodes
from .threads import Threads

logger = logging.getLogger(__name__)

PATIENCE = 10  # seconds from the start of a memory's catching up, for which searches wait for it
AT_ONCE = 128  # episodes, while catching up
# The nearest facts are put to the judge. A wish gets twice as many, and more if it names half.
CANDIDATES, MOST_NAMED = 3, 64
# A statement that announces no change is put to the judge only with facts of this relevance.
ALIKE = 0.15

Read = tuple[Episode, Judged]


def needs_review(sentence: Judged) -> bool:
    return sentence.kind == "wish" or (sentence.kind == "fact" and sentence.changes > POSSIBLE)


class Reviewer:
    """The reviews in one store."""

    def __init__(self, recall: Recall, judge: Judge, threads: Threads) -> None:
        self._recall, self._judge, self._threads = recall, judge, threads
        self._database, self._query = recall.search.database, threads.queries.run
        self._behind: dict[int, tuple[asyncio.Task[None], float]] = {}  # with a deadline, by key

    async def scan(self, owner: str, key: int) -> Scan:
        """A memory's scan, with all of its episodes read unless that takes too long."""
        if len((scan := await self._recall.scan(owner, key)).unread):
            task, deadline = self.catch_up(owner, key)
            await asyncio.wait([task], timeout=max(0, deadline - time.monotonic()))
            scan = await self._recall.scan(owner, key)
        return scan

    def catch_up(self, owner: str, key: int) -> tuple[asyncio.Task[None], float]:
        """Start to read a memory's unread episodes, unless that is under way."""
        if key not in self._behind:
            task = asyncio.create_task(self._read_unread(owner, key))
            task.add_done_callback(lambda _: self._behind.pop(key))
            self._behind[key] = task, time.monotonic() + PATIENCE
        return self._behind[key]

    def close(self) -> None:
        for task, _ in self._behind.values():
            task.cancel()

    async def review(self, owner: str, key: int, new: Sequence[Read], thorough: bool) -> list[str]:
        """Review stored episodes, oldest first. Returns the facts that were hidden.

        Unless it is `thorough`, it looks for no correction that does not announce itself.
        """
        hidden, scan, settled = list[str](), None, set[int]()
        for episode, sentence in new:
            unannounced = thorough and self._judge.reads_pairs and sentence.kind == "fact"
            if not (needs_review(sentence) or unannounced):
                continue
            scan = scan or await self._recall.scan(owner, key)
            named, links = set[int](), list[Correction]()
            if sentence.kind == "wish":
                named = await self.named(owner, scan, episode, sentence)
                hidden += [each.text for each in await self._recall.read(owner, key, sorted(named))]
                scan.outline.hidden[np.isin(scan.outline.ids, [*named])] = True
            elif self._judge.reads_pairs:
                links = await self._corrected(owner, scan, episode, sentence)
            pending = episode.pending and episode.id not in settled
            if named or links or pending:
                await self._query(
                    owner, partial(self._settle, key, episode.id, pending, named, links)
                )
                settled.add(episode.id)
        return hidden

    async def named(self, owner: str, scan: Scan, episode: Episode, wish: Judged) -> set[int]:
        """The facts that a wish hides: with what leans on them, and in all of their versions."""
        outline = scan.outline
        # An older store's episode may hold facts beside its wish.
        earlier = scan.facts & (outline.ids <= episode.id)
        if wish.everything:
            return {*outline.ids[earlier].tolist()}
        if wish.leans and episode.kind == "fact":
            return {episode.id}
        before = await self._before(owner, scan, episode) if wish.leans else []
        ids, text = _meant(outline, before, episode, wish.text)
        if text and earlier.any():
            found = await self._recall.find(owner, scan, text)
            ids = await self._judged_named(owner, found, earlier, text, sure=bool(ids)) or ids
        chosen = np.isin(outline.ids, await self._query(owner, partial(self._versions, scan, ids)))
        chosen |= np.isin(outline.contexts, outline.ids[chosen])
        return {*outline.ids[chosen & earlier].tolist()}

    async def _judged_named(
        self, owner: str, found: Found, among: np.ndarray, wish: str, sure: bool
    ) -> list[int]:
        """Hiding can be undone, so a wish that clearly names nothing gets its likeliest fact."""
        search = self._recall.search
        if not self._judge.reads_pairs:
            best = found.relevance[among].max(initial=0)
            nearest = among & search.reaches(found, ALIKE) & (found.relevance >= best)
            return found.in_order(nearest, found.relevance)
        nearest, scores = found.in_order(among, found.relevance)[:MOST_NAMED], dict[int, float]()
        for start in range(0, len(nearest), 2 * CANDIDATES):
            facts = await self._in_context(owner, found.scan, nearest[start:][: 2 * CANDIDATES])
            judged = await self._judge.named([*facts.values()], wish, owner)
            scores |= zip(facts, judged, strict=True)
            if sum(each > LIKELY for each in judged) < CANDIDATES:
                break
        least = LIKELY if sure else min(LIKELY, max([POSSIBLE, *scores.values()]))
        return [number for number, score in scores.items() if score >= least]

    async def _corrected(
        self, owner: str, scan: Scan, episode: Episode, sentence: Judged
    ) -> list[Correction]:
        outline, text = scan.outline, sentence.text
        if not (among := scan.facts & (outline.ids < episode.id)).any():
            return []
        # A context from an earlier message is only a guess. It may be what is corrected, though.
        guessed = [episode.context] if episode.context and episode.context < episode.message else []
        if episode.context and not guessed:
            text = (await self._in_context(owner, scan, [episode.id])).get(episode.id, text)
        found = await self._recall.find(owner, scan, text)
        guessed = outline.ids[among & np.isin(outline.ids, guessed)].tolist()
        if not (announced := needs_review(sentence)):
            among &= self._recall.search.reaches(found, ALIKE)
            among &= outline.messages != episode.message
        nearest = found.in_order(among, found.relevance)[: CANDIDATES if announced else 1]
        scores = await self._replaced(owner, scan, [*nearest, *guessed], episode, sentence, text)
        # A change that is announced has something that it replaces, so the likeliest needs less.
        bar = min(SURE, max([SURE - min(sentence.changes, 1) / 3, *scores.values()]))
        linked = {number: score for number, score in scores.items() if score > POSSIBLE}
        return [  # an older store's episode may have other facts too, which are still true
            Correction(x.id, episode.id, linked[x.id] >= bar and len(split_episodes(x.text)) == 1)
            for x in await self._recall.read(owner, scan.key, [*linked])
        ]

    async def _replaced(
        self,
        owner: str,
        scan: Scan,
        ids: Sequence[int],
        episode: Episode,
        sentence: Judged,
        with_context: str,
    ) -> dict[int, float]:
        """How surely a new sentence replaces each of these facts, and each of their contexts.

        A fact is judged after its context, and so shares the blame for it. It keeps its score only
        if it adds to the contradiction, or is contradicted by itself. In "My wife works at a bank.
        She is diabetic.", a new job leaves the second sentence true.
        """
        outline = scan.outline
        own = np.isin(outline.ids, ids)
        leaning = dict(zip(outline.ids[own].tolist(), outline.contexts[own].tolist(), strict=True))
        contexts = outline.ids[scan.facts & np.isin(outline.ids, [*leaning.values()])].tolist()
        facts = await self._in_context(owner, scan, [*dict.fromkeys([*ids, *contexts])])
        later = sentence.text if episode.context in facts else with_context
        judged = await self._judge.replaced([*facts.values()], later, owner)
        scores = dict(zip(facts, judged, strict=True))
        shared = [
            number
            for number, context in leaning.items()
            if {number, context} <= scores.keys()
            and POSSIBLE < scores[number] < scores[context] + POSSIBLE
        ]
        if doubtful := await self._recall.read(owner, scan.key, shared):
            alone = await self._judge.replaced([each.text for each in doubtful], later, owner)
            scores |= {
                x.id: 0 for x, score in zip(doubtful, alone, strict=True) if score < POSSIBLE
            }
        return scores

    async def _in_context(self, owner: str, scan: Scan, ids: Sequence[int]) -> dict[int, str]:
        """These episodes' texts, each after that of its context."""
        own = await self._recall.read(owner, scan.key, ids)
        wanted = [each.context for each in own if each.context]
        contexts = await self._recall.read(owner, scan.key, wanted)
        before = {each.id: f"{each.text} " for each in contexts}
        return {each.id: before.get(each.context or 0, "") + each.text for each in own}

    async def _before(self, owner: str, scan: Scan, episode: Episode) -> list[Episode]:
        ids = scan.outline.ids[scan.outline.ids < episode.id][-LOOK_BACK:]
        return await self._recall.read(owner, scan.key, ids.tolist())

    async def _read_unread(self, owner: str, key: int) -> None:
        try:
            scan = await self._recall.scan(owner, key)
            await self._encode(owner, key, np.setdiff1d(scan.unread, scan.encoded)[::-1].tolist())
            pending = scan.outline.ids[scan.outline.pending].tolist()
            for start in range(0, len(pending), AT_ONCE):
                some = await self._recall.read(owner, key, pending[start : start + AT_ONCE])
                await self._judge_stored(owner, key, some, start + 2 * AT_ONCE >= len(pending))
        except NotFoundError:
            pass  # the memory was deleted meanwhile
        except (UnavailableError, GenerationError) as error:
            logger.warning("Reading episodes stopped, and goes on at their next search: %s", error)

    async def _encode(self, owner: str, key: int, ids: Sequence[int]) -> None:
        def write(found: Sequence[Episode], encoded: vectors.Encoded) -> None:
            with self._locked(key) as connection:  # one that was erased meanwhile gets no vector
                left = {each.id for each in episodes.by_id(connection, key, [x.id for x in found])}
                places = [place for place, each in enumerate(found) if each.id in left]
                kept = encoded._replace(codes=encoded.codes[places])
                vectors.write(connection, key, [found[place].id for place in places], kept)

        if embedder := self._recall.search.embedder:
            for start in range(0, len(ids), AT_ONCE):
                found = await self._recall.read(owner, key, ids[start : start + AT_ONCE])
                texts = [each.text for each in found]
                encoded = await embedder.encode(texts, owner, self._threads.arithmetic)
                await self._threads.bulk.run(owner, partial(write, found, encoded))

    async def _judge_stored(
        self, owner: str, key: int, stored: Sequence[Episode], thorough: bool
    ) -> None:
        stored = [each for each in stored if each.pending]
        readings = await self._judge.read([each.text for each in stored], owner)
        judged, new = list[Episode](), list[Read]()
        for episode, own in zip(stored, readings, strict=True):
            pending = any(map(needs_review, own))
            judged.append(replace(episode, kind=common_kind(own), pending=pending))
            new += [(judged[-1], sentence) for sentence in own]

        def write() -> None:
            with self._locked(key) as connection:
                for kind, pending in {(each.kind, each.pending) for each in judged}:
                    ids = [x.id for x in judged if (x.kind, x.pending) == (kind, pending)]
                    episodes.update(
                        connection, key, ids, schema.episodes.c.pending, kind=kind, pending=pending
                    )

        await self._threads.bulk.run(owner, write)
        await self.review(owner, key, new, thorough)

    def _versions(self, scan: Scan, ids: Sequence[int]) -> list[int]:
        with self._database.transaction() as connection:
            return [*corrections.versions(connection, scan.key, ids)]

    def _settle(
        self, key: int, number: int, pending: bool, named: set[int], links: Sequence[Correction]
    ) -> None:
        """Store what an episode's review found, unless another review or its caller came first."""
        with self._locked(key) as connection:
            if not pending or any(x.pending for x in episodes.by_id(connection, key, [number])):
                episodes.update(connection, key, named, hidden=True)
                corrections.add(connection, key, links)
                episodes.update(connection, key, [number], pending=False)

    @contextmanager
    def _locked(self, key: int) -> Iterator[Connection]:
        """A transaction that holds a memory's row, so that the memory cannot be erased under it."""
        with self._database.transaction(write=True) as connection:
            lock = memories.update().filter_by(key=key).values(key=key)
            if connection.scalar(lock.returning(memories.c.owner)) in (None, ERASING):
                raise NotFoundError("this memory was deleted meanwhile")
            yield connection


def _meant(
    outline: Outline, before: Sequence[Episode], episode: Episode, wish: str
) -> tuple[list[int], str]:
    """What a wish means, if it leans on those `before`: episodes, and any text to search for."""
    fact = antecedent(before, episode)
    ids = outline.ids[outline.messages == fact.message].tolist() if fact else []
    same = [each for each in before if each.message == episode.message and each.kind != "remark"]
    if not same:
        return ids, "" if ids else wish
    if same[-1].kind == "wish":  # which has said what is meant
        return [], ""
    if fact and fact.message == episode.message:
        ids = [fact.id, fact.context or fact.id]
    return ids, f"{same[-1].text} {wish}"  # "My debt is private. Wipe it."
