"""Two scores for each episode: how much it bears on a text, and its place in a search."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection

from ..store import postings
from ..store.episodes import Outline
from ..store.words import LEAD, terms

Scores: TypeAlias = NDArray[np.float64]

MOST_QUERY_TERMS = 200  # the last ones said
RANKING_TERMS = 16  # the rarest of those
WORDS_IN_RELEVANCE = 0.15  # what an episode gains by having all of the text's terms
REACHES = (2, 6)  # in messages, on either side. A turn often makes sense only among its neighbours
SATURATION = 1.2  # BM25's k1
# The weights of a rank, from a logistic regression on long conversations.
WEIGHTS = {
    "relevance": 2.1,
    "is a fact": 2.1,
    "message's meaning": 6.0,
    "message's words": 2.0,
    "message's first term": 2.3,  # which is its subject, or in a transcript its speaker
    "message's size": 1.3,
    "words nearby": 2.8,
    "is not its message's best": -5.0,  # so that other messages get a place
}


class Words(NamedTuple):
    """Which episodes have a text's terms."""

    held: NDArray[np.bool_]  # [terms, episodes]
    leads: NDArray[np.bool_]  # [episodes]: its first term is one of them
    weights: Scores  # [terms]: by rarity, adding up to 1
    found: float  # those terms' share of the weight of all, since no episode may have some

    @property
    def shares(self) -> Scores:
        """For each episode, how much of the text it has: from 0 to 1."""
        return self.found * _weighed(self.weights, self.held)


def match_words(connection: Connection, key: int, outline: Outline, said: str) -> Words:
    wanted = list(dict.fromkeys(reversed(terms(said[-20 * MOST_QUERY_TERMS :]))))[:MOST_QUERY_TERMS]
    counts, total = postings.counts(connection, key, wanted), len(outline.ids)
    rarest = sorted(counts, key=lambda term: (counts[term], term))[:RANKING_TERMS]
    holders = postings.holders(connection, key, [*rarest, *(LEAD + each for each in rarest)])
    held, leads = np.zeros((2, len(rarest), total), bool)
    for place, term in enumerate(rarest):
        held[place] = np.isin(outline.ids, holders.get(term, ()))
        leads[place] = np.isin(outline.ids, holders.get(LEAD + term, ()))
    weights = _rarity(held.sum(axis=1), total)
    absent = (len(wanted) - len(counts)) * float(_rarity(np.array(1), max(total, 1)))
    whole = max(float(weights.sum()), 1e-9)
    return Words(held, np.asarray(leads.any(axis=0)), weights / whole, whole / (whole + absent))


def relevance(outline: Outline, words: Words, margins: Scores) -> Scores:
    """`margins` are 0 for a cosine of mere chance. "She is a vet" counts as its context does."""
    own = margins + WORDS_IN_RELEVANCE * words.shares
    places = np.searchsorted(outline.ids, outline.contexts).clip(max=len(own) - 1)
    return np.where(outline.ids[places] == outline.contexts, np.maximum(own, own[places]), own)


def rank(outline: Outline, words: Words, margins: Scores) -> Scores:
    opens = np.diff(outline.messages, prepend=-1) != 0
    starts, message = np.flatnonzero(opens), opens.cumsum() - 1
    uses = np.add.reduceat(words.held, starts, axis=1, dtype=np.int32)  # [terms, messages]
    nearby = (_within(uses, reach) for reach in REACHES)
    saturated = np.sum([(1 + SATURATION) * x / (x + SATURATION) for x in nearby], axis=0)
    own = margins + WORDS_IN_RELEVANCE * words.shares
    standing = own + 10.0 * outline.facts - 10.0 * outline.asking  # the kind counts first
    of_message = {
        "message's meaning": np.add.reduceat(margins, starts) / np.bincount(message),
        "message's words": _weighed(words.weights, uses > 0),
        "message's first term": words.leads[starts],
        "message's size": np.log(np.bincount(message, ~outline.asking).clip(min=1)),
        "words nearby": _weighed(words.weights, saturated),
    }
    features: dict[str, NDArray[Any]] = {name: x[message] for name, x in of_message.items()}
    features |= {"relevance": own, "is a fact": outline.facts}
    features["is not its message's best"] = (
        standing < np.maximum.reduceat(standing, starts)[message]
    )
    return np.asarray(sum(weight * features[name] for name, weight in WEIGHTS.items()))


def _within(uses: NDArray[np.int32], reach: int) -> NDArray[np.int64]:
    """For each message, the sum over those within that reach of it."""
    totals = np.pad(uses, ((0, 0), (reach + 1, reach))).cumsum(axis=1)
    return np.asarray(totals[:, 2 * reach + 1 :] - totals[:, : uses.shape[1]])


def _rarity(holders: NDArray[np.int64], total: int) -> Scores:
    return np.asarray(np.log(1 + (total - holders + 0.5) / (holders + 0.5)))


def _weighed(weights: Scores, rows: NDArray[Any]) -> Scores:
    """Not by `@`, whose threads would go on spinning beside the engine's."""
    return np.asarray(np.einsum("i,ij->j", weights, rows))
