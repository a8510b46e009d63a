"""Keeps one memory's episodes, and ranks them by BM25 with that memory's own statistics."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import BigInteger, Connection, bindparam, case, cast, func, select

from .schema import episodes, postings
from .words import stated_terms, terms

MOST_QUERY_TERMS = 200  # the last ones said
RANKING_TERMS = 16  # the rarest of those
CANDIDATES = 16
ALIKE = 0.85  # a score within this share of a better one is a tie, which the newer episode wins
RELEVANT = 0.5  # the least share of the best score that is worth recalling
LEAST_FOR_STATISTICS = 20  # episodes; from here on, a term in over half of them is common


@dataclass(frozen=True, slots=True)
class Indexed:
    """An episode with its digest and its counts of terms."""

    text: str
    digest: bytes
    uses: Counter[str]


def indexed(texts: Sequence[str]) -> list[Indexed]:
    """Find the terms of new episodes. That is slow, so it is done before the store is locked."""
    found = {digest(text): text for text in texts}
    return [Indexed(text, hashed, Counter(stated_terms(text))) for hashed, text in found.items()]


def digest(text: str) -> bytes:
    """A hash that is the same for texts that differ only in letter case and white space."""
    return hashlib.blake2b(" ".join(text.casefold().split()).encode(), digest_size=16).digest()


def keep(connection: Connection, memory: int, new: Sequence[Indexed]) -> tuple[int, int]:
    """Add episodes, and return by how many episodes and terms the memory grew.

    One that is there already becomes the newest.
    """
    mine = episodes.c.memory == memory
    last = connection.scalar(select(func.max(episodes.c.number)).where(mine)) or 0
    count, length = len(new), sum(episode.uses.total() for episode in new)
    for episode in new if last else ():
        same = episodes.delete().where(mine, episodes.c.digest == episode.digest)
        for number, text in connection.execute(
            same.returning(episodes.c.number, episodes.c.text)
        ).all():
            old = stated_terms(text.decode())
            connection.execute(
                postings.delete().where(
                    postings.c.memory == memory,
                    postings.c.term.in_(old),
                    postings.c.episode == number,
                )
            )
            count, length = count - 1, length - len(old)
    numbered = list(enumerate(new, last + 1))
    texts = [
        {"memory": memory, "number": number, "digest": each.digest, "text": each.text.encode()}
        for number, each in numbered
    ]
    entries = [
        {
            "memory": memory,
            "term": term,
            "episode": number,
            "uses": uses,
            "length": each.uses.total(),
        }
        for number, each in numbered
        for term, uses in each.uses.items()
    ]
    for table, rows in ((episodes, texts), (postings, entries)):
        if rows:
            connection.execute(table.insert(), rows)
    return count, length


def newest(connection: Connection, memory: int, limit: int | None = None) -> list[str]:
    query = select(episodes.c.text).where(episodes.c.memory == memory)
    found = connection.scalars(query.order_by(episodes.c.number.desc()).limit(limit))
    return [text.decode() for text in found]


def recall(connection: Connection, memory: int, count: int, length: int, said: str) -> list[str]:
    """The episodes that match, best first. The memory has `count` episodes and `length` terms."""
    weights = _weights(connection, memory, count, said) if length else {}
    if not weights:
        return []
    # BM25 with k1 = 1.2 and b = 0.5, in whole numbers, so that every database ranks alike.
    uses, size = cast(postings.c.uses, BigInteger), cast(postings.c.length, BigInteger)
    damping = 1000 * uses + 600 + 600 * size * count // bindparam("total", length, BigInteger)
    score = func.sum(uses * case(weights, value=postings.c.term) * 2200 // damping).label("score")
    ranking = (
        select(postings.c.episode, score)
        .where(postings.c.memory == memory, postings.c.term.in_(weights))
        .group_by(postings.c.episode)
        .order_by(score.desc(), postings.c.episode.desc())
    )
    scores = {number: int(value) for number, value in connection.execute(ranking.limit(CANDIDATES))}
    found = select(episodes.c.number, episodes.c.text).where(
        episodes.c.memory == memory,
        episodes.c.number.in_(scores),
        episodes.c.digest != digest(said),  # the model is about to read that anyway
    )
    texts = {number: text.decode() for number, text in connection.execute(found)}
    return [texts[number] for number in _in_order({n: scores[n] for n in texts})]


def _weights(connection: Connection, memory: int, count: int, said: str) -> dict[str, int]:
    wanted = list(dict.fromkeys(reversed(terms(said[-20 * MOST_QUERY_TERMS :]))))[:MOST_QUERY_TERMS]
    spread = (
        select(func.count(), postings.c.term)
        .where(postings.c.memory == memory, postings.c.term.in_(wanted))
        .group_by(postings.c.term)
    )
    rarest = sorted((holders, term) for holders, term in connection.execute(spread))[:RANKING_TERMS]
    return {
        term: round(10_000 * math.log(1 + (count - holders + 0.5) / (holders + 0.5)))
        for holders, term in rarest
        if count < LEAST_FOR_STATISTICS or 2 * holders <= count
    }


def _in_order(scores: dict[int, int]) -> list[int]:
    least = RELEVANT * max(scores.values(), default=0)
    left, order = {number: score for number, score in scores.items() if score >= least}, []
    while left:
        tie = ALIKE * max(left.values())
        order.append(max(number for number, score in left.items() if score >= tie))
        del left[order[-1]]
    return order
