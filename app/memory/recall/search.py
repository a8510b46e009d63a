"""The search of one memory. Its methods block."""

from dataclasses import dataclass

import numpy as np
from sqlalchemy import Connection, select

from .. import episodes, vectors
from ..database import Database
from ..episodes import Episode
from ..schema import memories
from ..vectors import Codes
from ..words import is_open_question, looks_like_questions, terms
from . import bm25, fusion
from .encoders import Embedder, Query, Reranker

CANDIDATES = 256  # by words
RERANKED = 20


@dataclass(frozen=True, slots=True)
class Match:
    """An episode that a search found."""

    episode: Episode
    score: float
    relevance: float
    only_asks: bool  # so it would match a later question better than the answer does
    code: Codes | None = None  # its vector


@dataclass(frozen=True, slots=True)
class Found:
    """The result of a search."""

    matches: list[Match]  # best first
    query: Query | None = None
    unencoded: int = 0  # episodes that could be found by their words alone

    @property
    def warnings(self) -> list[str]:
        text = "of the memory's episodes are still being encoded, and were searched by words alone."
        return [f"{self.unencoded} {text}"] if self.unencoded else []


@dataclass(frozen=True, slots=True)
class Search:
    """Recall over a store, with whichever of the two models there are."""

    database: Database
    embedder: Embedder | None
    reranker: Reranker | None
    min_relevance: float

    def find(self, key: int, said: str, query: Query | None, limit: int) -> Found:
        """The episodes that have anything in common with a text; none unless one is relevant."""
        with self.database.transaction() as connection:
            memory = connection.execute(select(memories).filter_by(key=key)).first()
            if not (memory and memory.episodes):
                return Found([])
            by_words = bm25.scores(connection, memory, said, max(limit, CANDIDATES))
            if query:  # with room for those that turn out only to ask
                matches, encoded = self._with_meaning(connection, key, by_words, query, limit + 64)
            else:
                matches, encoded = _by_words_alone(connection, key, by_words, said), memory.episodes
        matches.sort(key=lambda each: (each.only_asks, -each.score, -each.episode.id))
        return Found(matches, query, memory.episodes - encoded)

    def reranked(self, said: str, matches: list[Match]) -> list[Match]:
        best = [each for each in matches[:RERANKED] if not each.only_asks]
        if not self.reranker or len(best) < 2:
            return matches
        scores = self.reranker.scores(said, [each.episode.text for each in best])
        both = fusion.standardized(scores.astype(np.float64))
        both += fusion.standardized(np.array([each.score for each in best]))
        return [best[place] for place in np.argsort(-both, kind="stable")] + matches[len(best) :]

    def topics(self, found: Found) -> list[list[Episode]]:
        """The episodes that are worth a place in a prompt, by topic, with the best first.

        Those of one topic are so alike, and so alike in relevance, that one may correct another.
        """
        telling, query = [each for each in found.matches if not each.only_asks], found.query
        best = max((each.relevance for each in telling), default=0)
        least = fusion.SHARE_OF_THE_BEST * best
        if query:
            least = fusion.least_relevance(best, self.min_relevance, query.personal)
        relevant = [each for each in telling if each.relevance >= least]
        alike = np.full((len(relevant),) * 2, fusion.ALIKE_BY_WORDS)
        encoded = {place: x.code for place, x in enumerate(relevant) if x.code is not None}
        if encoded and self.embedder:
            alike[np.ix_([*encoded], [*encoded])] = self.embedder.likeness([*encoded.values()])
        topics = fusion.topics(np.array([each.relevance for each in relevant]), alike)
        return [[relevant[place].episode for place in topic] for topic in topics]

    def _with_meaning(
        self, connection: Connection, key: int, by_words: dict[int, float], query: Query, limit: int
    ) -> tuple[list[Match], int]:
        """The matches, and how many episodes have a vector."""
        assert self.embedder
        encoded, codes = vectors.read(connection, key, self.embedder.fingerprint)
        unencoded = np.setdiff1d(np.array([*by_words], np.int64), encoded, assume_unique=True)
        numbers = np.sort(np.concatenate([encoded, unencoded]))
        words, margins = np.zeros((2, len(numbers)))
        words[np.searchsorted(numbers, [*by_words])] = [*by_words.values()]
        if len(encoded):
            margins[np.searchsorted(numbers, encoded)] = query.margins(codes)
        relevance = fusion.relevance(words, margins)
        best = relevance.max(initial=-1)
        if not len(numbers) or best < fusion.least_relevance(
            best, self.min_relevance, query.personal
        ):
            return [], len(encoded)
        scores = fusion.fused(numbers, words, margins)
        order = np.lexsort((-numbers, -scores))
        order = order[(relevance[order] >= min(0, best)) | (words[order] > 0)][:limit]
        matches = []
        found = episodes.by_id(connection, key, numbers[order].tolist())
        for place, episode in zip(order, found, strict=True):
            code = next(iter(codes[np.flatnonzero(encoded == episode.id)]), None)
            only_asks = looks_like_questions(episode.text) and (
                is_open_question(episode.text) if code is None else self.embedder.asks(code)
            )
            matches.append(Match(episode, scores[place], relevance[place], only_asks, code))
        return matches, len(encoded)


def _by_words_alone(
    connection: Connection, key: int, by_words: dict[int, float], said: str
) -> list[Match]:
    numbers, asked = sorted(by_words), set(terms(said))
    scores = fusion.fused(np.array(numbers, np.int64), np.array([by_words[n] for n in numbers]))
    return [
        Match(each, score, by_words[each.id], _only_asks(each.text, asked))
        for each, score in zip(episodes.by_id(connection, key, numbers), scores, strict=True)
    ]


def _only_asks(text: str, asked: set[str]) -> bool:
    return looks_like_questions(text) and (is_open_question(text) or asked >= {*terms(text)})
