"""Scores by shared words, one order from two kinds of score, and the line of relevance."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import BigInteger, Connection, bindparam, case, cast, func, select

from ..store.schema import postings
from ..store.words import terms

Numbers: TypeAlias = NDArray[np.int64]  # of episodes, rising
Scores: TypeAlias = NDArray[np.float64]

# A turn is often understood only beside its neighbours, so it gets a share of their scores.
NEIGHBOURS = {-2: 0.15, -1: 0.3, 1: 0.15, 2: 0.15}
WORDS_IN_RELEVANCE = 0.15  # what an episode gains by having all of the text's terms
SAME_TOPIC = 0.25  # two episodes' likeness, times the ratio of their relevances
ALIKE_BY_WORDS = SAME_TOPIC / 0.8  # the likeness that is assumed where there are no vectors
LENIENCE, NEAR_THE_BEST = 0.08, 0.03  # for a question about the caller
BEHIND_THE_BEST = 0.35  # in relevance, beyond which an episode is left out
SHARE_OF_THE_BEST = 0.5  # the same for BM25, where there is no encoder

MOST_QUERY_TERMS = 200  # the last ones said
RANKING_TERMS = 16  # the rarest of those
LEAST_FOR_STATISTICS = 20  # episodes; from here on, a term in over half of them is common


def fused(numbers: Numbers, *kinds: Scores) -> Scores:
    """The sum of the standardized scores, plus the neighbours' share."""
    own = sum(map(standardized, kinds)) if len(kinds) > 1 else kinds[0]
    assert isinstance(own, np.ndarray)
    total = own.copy()
    for offset, share in NEIGHBOURS.items():
        places = np.searchsorted(numbers, numbers + offset).clip(max=len(numbers) - 1)
        total += share * np.where(numbers[places] == numbers + offset, own[places].clip(min=0), 0)
    return total


def standardized(scores: Scores) -> Scores:
    return np.asarray((scores - scores.mean()) / (scores.std() + 1e-9))


def relevance(words: Scores, margins: Scores) -> Scores:
    """How much an episode bears on a text. `margins` are 0 for a cosine of mere chance."""
    return margins + WORDS_IN_RELEVANCE * np.minimum(words, 1)


def least_relevance(best: float, least: float, personal: bool) -> float:
    """The relevance that is worth recalling, given the best episode's.

    Only the memory can answer a question about the caller, so its best guesses are let through.
    """
    if personal:
        least = min(least, max(least - LENIENCE, best - NEAR_THE_BEST))
    return max(least, best - BEHIND_THE_BEST)


def topics(relevance: Scores, likeness: Scores) -> list[list[int]]:
    """Places in a ranking, grouped. Each joins the first group whose best shares its topic."""
    relevance = relevance.clip(min=1e-6)
    ratios = np.minimum.outer(relevance, relevance) / np.maximum.outer(relevance, relevance)
    together, groups = likeness * ratios >= SAME_TOPIC, dict[int, list[int]]()
    for place in range(len(relevance)):
        head = next((head for head in groups if together[head, place]), place)
        groups.setdefault(head, []).append(place)
    return [*groups.values()]


def bm25(connection: Connection, memory: Any, said: str, limit: int) -> dict[int, float]:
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
