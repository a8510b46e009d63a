"""Scores by shared words: BM25, with one memory's own statistics."""

import math
from typing import Any

from sqlalchemy import BigInteger, Connection, bindparam, case, cast, func, select

from ..schema import postings
from ..words import terms

MOST_QUERY_TERMS = 200  # the last ones said
RANKING_TERMS = 16  # the rarest of those
LEAST_FOR_STATISTICS = 20  # episodes; from here on, a term in over half of them is common


def scores(connection: Connection, memory: Any, said: str, limit: int) -> dict[int, float]:
    """The best episodes' scores, by number. One that has each of the text's terms gets about 1."""
    if not memory.terms:
        return {}
    wanted = list(dict.fromkeys(reversed(terms(said[-20 * MOST_QUERY_TERMS :]))))[:MOST_QUERY_TERMS]
    mine, count = postings.c.memory == memory.key, memory.episodes
    spread = select(func.count(), postings.c.term).where(mine, postings.c.term.in_(wanted))
    held = sorted(map(tuple, connection.execute(spread.group_by(postings.c.term))))
    weights = {
        term: _weight(holders, count)
        for holders, term in held[:RANKING_TERMS]
        if count < LEAST_FOR_STATISTICS or 2 * holders <= count
    }
    if not weights:
        return {}
    # k1 = 1.2 and b = 0.5, in whole numbers, so that every database ranks alike.
    uses, size = cast(postings.c.uses, BigInteger), cast(postings.c.length, BigInteger)
    damping = 1000 * uses + 600 + 600 * size * count // bindparam("total", memory.terms, BigInteger)
    score = func.sum(uses * case(weights, value=postings.c.term) * 2200 // damping).label("score")
    ranking = (
        select(postings.c.episode, score)
        .where(mine, postings.c.term.in_(weights))
        .group_by(postings.c.episode)
        .order_by(score.desc(), postings.c.episode.desc())
    )
    whole = sum(weights.values()) + (len(wanted) - len(held)) * _weight(1, count)
    rows = connection.execute(ranking.limit(limit)).all()
    return {number: int(total) / whole for number, total in rows}


def _weight(holders: int, count: int) -> int:
    return round(10_000 * math.log(1 + (count - holders + 0.5) / (holders + 0.5)))
