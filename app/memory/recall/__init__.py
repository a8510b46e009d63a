"""Recall: which of a memory's episodes bear on a text, by their words and by their meaning.

This is its side on the event loop, which waits for the models and for the store's threads.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal

import numpy as np

from ...service.embedding import Encoder
from ...service.prepare.texts import Reading
from ..store.episodes import Episode
from ..threads import Threads
from .encoders import QUERY_CHARACTERS
from .search import EpisodeSearch, Found, Recollection, Scan

RERANKED = 20
WHOLE_ANSWER = 0.6  # the relevance at which a fact is all but the question's own words
# Times MEMORY_MIN_RELEVANCE. Only the memory can answer a question about the caller, so its best
# guess is let through. A statement needs no answer, and any two about oneself are rather alike.
BARS = {"question": 0.25, "request": 1.0, "statement": 3.0}

Purpose = Literal["question", "request", "statement"]


class Recall:
    """The searches of one store."""

    def __init__(
        self, search: EpisodeSearch, reranker: Encoder | None, least: float, threads: Threads
    ) -> None:
        """`least` is the relevance that an episode needs."""
        self.search, self._reranker, self._least = search, reranker, least
        self._query = threads.queries.run

    async def scan(self, owner: str, key: int) -> Scan:
        return await self._query(owner, partial(self.search.scan, key))

    async def find(self, owner: str, scan: Scan, said: str) -> Found:
        embedder = self.search.embedder
        query = await embedder.query(said, owner) if embedder else None
        return await self._query(owner, partial(self.search.find, scan, said, query))

    async def read(self, owner: str, key: int, ids: Sequence[int]) -> list[Episode]:
        return await self._query(owner, partial(self.search.read, key, ids)) if ids else []

    async def listed(
        self, owner: str, scan: Scan, said: str, limit: int, hidden: bool
    ) -> list[Episode]:
        """The results of a search, best first, with any that only ask at the end."""
        found, least = await self.find(owner, scan, said), BARS["question"] * self._least
        ids = await self._query(owner, partial(self.search.listed, found, least, hidden))
        ids = await self._reranked(owner, scan.key, said, ids)
        return await self.read(owner, scan.key, ids[:limit])

    async def recollect(
        self,
        owner: str,
        scan: Scan,
        said: str,
        purpose: Purpose,
        most: int,
        withheld: Collection[int],
    ) -> Recollection:
        """What a prompt should get: up to `most` facts with their corrections, none `withheld`."""
        found, ids = await self._chosen(owner, scan, said, BARS[purpose] * self._least, withheld)
        if not ids:
            return Recollection([], [])
        ids = await self._reranked(owner, scan.key, said, ids)
        partial_answer = len(ids) == 1 and found.relevance[scan.facts].max() < WHOLE_ANSWER
        if purpose == "question" and partial_answer and self.search.embedder:
            ids += await self._alike(owner, scan, ids[0], withheld)
        return await self._query(
            owner, partial(self.search.recollect, scan.key, ids[:most], withheld)
        )

    async def _chosen(
        self, owner: str, scan: Scan, said: str, least: float, withheld: Collection[int]
    ) -> tuple[Found, list[int]]:
        found = await self.find(owner, scan, said)
        return found, await self._query(owner, partial(self.search.chosen, found, least, withheld))

    async def _alike(
        self, owner: str, scan: Scan, number: int, withheld: Collection[int]
    ) -> list[int]:
        """The fact that is most like this one. It may be the rest of the answer, in other words.

        The question's own search has passed it over, so the fact's text is searched for.
        """
        if scan.facts.sum() < 2:
            return []
        text = "".join(each.text for each in await self.read(owner, scan.key, [number]))
        _, ids = await self._chosen(owner, scan, text, self._least, {*withheld, number})
        return ids[:1]

    async def _reranked(self, owner: str, key: int, said: str, ids: list[int]) -> list[int]:
        """The best facts in a new order, by the reranker's ranking and the search's together."""
        best = await self.read(owner, key, ids[:RERANKED]) if self._reranker else []
        best = [each for each in best if each.kind in ("fact", "remark")]
        if not self._reranker or len(best) < 2:
            return ids
        query, texts = said[-QUERY_CHARACTERS:], [each.text for each in best]
        scores, _ = await self._reranker.score(query, texts, Reading(truncate=True), owner)
        places = np.argsort(np.argsort(-scores[:, 0], kind="stable"))
        votes = 1 / (2 + places) + 1 / (2.5 + np.arange(len(best)))
        first = [best[place].id for place in np.argsort(-votes, kind="stable")]
        return [*dict.fromkeys([*first, *ids])]
