"""The search of one memory, and the choice of what a prompt gets. Its methods block."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection

from ..store import corrections, episodes, schema, vectors
from ..store.corrections import Correction
from ..store.database import Database
from ..store.episodes import Episode, Outline
from ..store.postings import Numbers
from ..store.vectors import Codes
from . import ranking
from .meaning import Embedder, Query
from .ranking import Scores

# In relevance. A fact with a smaller share of the best one's, or further behind, only distracts.
SHARE_OF_THE_BEST, BEHIND_THE_BEST = 1 / 3, 0.3


@dataclass(frozen=True, slots=True)
class Scan:
    """What the store holds for any search of one memory."""

    key: int
    outline: Outline
    encoded: Numbers  # the episodes that have vectors
    codes: Codes
    unread: Numbers  # those that lack a vector or a review

    @property
    def facts(self) -> NDArray[np.bool_]:
        """The episodes that can be recalled."""
        return self.outline.facts & ~self.outline.hidden

    @property
    def warnings(self) -> list[str]:
        text = "of the memory's episodes are still being read, so recall may be less exact."
        return [f"{len(self.unread)} {text}"] if len(self.unread) else []


@dataclass(frozen=True, slots=True)
class Found:
    """How each episode of a scan stands to one text."""

    scan: Scan
    words: ranking.Words
    margins: Scores
    relevance: Scores

    def in_order(self, chosen: NDArray[np.bool_], scores: Scores | None = None) -> list[int]:
        """Those episodes' ids, best first. Of two that score alike, the newer comes first.

        Those that ask come last, since they would match a question better than its answer does.
        """
        if not chosen.any():
            return []
        outline = self.scan.outline
        scores = ranking.rank(outline, self.words, self.margins) if scores is None else scores
        order = np.lexsort((scores[chosen], ~outline.asking[chosen]))[::-1]
        return [*outline.ids[chosen][order].tolist()]


class Recollection(NamedTuple):
    """What is worth a place in a prompt."""

    # The best first. In each, an episode comes after those without which it would mislead.
    topics: Sequence[Sequence[Episode]]
    corrections: Sequence[Correction]


@dataclass(frozen=True, slots=True)
class EpisodeSearch:
    """Recall over a store, by meaning too if there is an embedder."""

    database: Database
    embedder: Embedder | None

    def scan(self, key: int) -> Scan:
        """The part of a search that needs no query vector, and so can run while that is made."""
        with self.database.transaction() as connection:
            outline = episodes.outline(connection, key)
            encoder = self.embedder.fingerprint if self.embedder else ""
            encoded, codes = vectors.read(connection, key, encoder)
        unread = outline.pending
        if self.embedder and len(encoded) < len(outline.ids):
            unread = unread | ~np.isin(outline.ids, encoded)
        return Scan(key, outline, encoded, codes, outline.ids[unread])

    def find(self, scan: Scan, said: str, query: Query | None) -> Found:
        with self.database.transaction() as connection:
            words = ranking.match_words(connection, scan.key, scan.outline, said)
        # With no vector, an episode's words must do for its meaning.
        margins = words.shares * bool(query)
        if self.embedder and query and len(scan.encoded):
            found = self.embedder.margins(scan.codes, query)
            margins[np.searchsorted(scan.outline.ids, scan.encoded)] = found
        return Found(scan, words, margins, ranking.relevance(scan.outline, words, margins))

    def reaches(self, found: Found, least: float) -> NDArray[np.bool_]:
        """The episodes with this relevance. By words alone there is no scale, and any will do."""
        return found.relevance >= least if self.embedder else found.relevance > 0

    def listed(self, found: Found, least: float, hidden: bool) -> list[int]:
        """The messages that have anything in common with a text; none unless one is relevant."""
        outline = found.scan.outline
        among = outline.hidden == hidden
        if not (among & self.reaches(found, least)).any():
            return []
        near = among & (self.reaches(found, min(0, least)) | (found.words.shares > 0))
        return found.in_order(among & np.isin(outline.messages, outline.messages[near]))

    def chosen(self, found: Found, least: float, withheld: Collection[int]) -> list[int]:
        """The facts that are relevant enough for a prompt, and nearly as much so as the best.

        The best may be a hidden fact, so that an unrelated fact does not answer in its place.
        """
        outline = found.scan.outline
        facts = found.scan.facts & self.reaches(found, least) & ~np.isin(outline.ids, [*withheld])
        best = found.relevance[facts | (outline.facts & outline.hidden)].max(initial=0)
        least = max(SHARE_OF_THE_BEST * best, best - BEHIND_THE_BEST)
        return found.in_order(facts & (found.relevance >= least))

    def read(self, key: int, ids: Sequence[int]) -> list[Episode]:
        with self.database.transaction() as connection:
            return episodes.by_id(connection, key, ids)

    def recollect(self, key: int, ids: Sequence[int], withheld: Collection[int]) -> Recollection:
        """These facts with their contexts, and all that has corrected any of them since."""
        with self.database.transaction() as connection:
            links, known, reached, new = list[Correction](), list[Episode](), set[int](), set(ids)
            while new:
                reached |= new
                links += (more := corrections.of(connection, key, new))
                known += (own := episodes.by_id(connection, key, [*new]))
                contexts = {each.context for each in own if each.context}
                new = (contexts | _with_sequels(connection, key, {x.later for x in more})) - reached
        shown = {
            each.id: each
            for each in known
            if each.kind == "fact" and not each.hidden and each.id not in withheld
        }
        return Recollection([_topic(shown[x], shown, links) for x in ids if x in shown], links)


def _with_sequels(connection: Connection, key: int, correcting: set[int]) -> set[int]:
    """These corrections, the episodes that lean on them, and the next after each."""
    leans = schema.episodes.c.context.in_(correcting)
    leaning = episodes.where(connection, key, leans) if correcting else []
    return {*correcting, *(each + 1 for each in correcting), *(each.id for each in leaning)}


def _topic(fact: Episode, shown: dict[int, Episode], links: Sequence[Correction]) -> list[Episode]:
    """A fact with its corrections, and then what explains them, with its own corrections."""
    own = _corrected(fact, shown, links)
    contexts = [shown[each.context] for each in own if each.context in shown]
    explaining = [each for context in contexts for each in _corrected(context, shown, links)]
    return [*dict.fromkeys([*own, *explaining])]


def _corrected(
    fact: Episode, shown: dict[int, Episode], links: Sequence[Correction]
) -> list[Episode]:
    """A fact's corrections, newest first, and then the fact itself.

    A correction's new value may be in the next sentence: "I changed banks. I am with Alba now."
    """
    corrected = _versions(fact, shown, links)[:-1]
    following = [
        version
        for later in corrected
        for each in shown.values()
        if each.context == later.id or (each.id, each.message) == (later.id + 1, later.message)
        for version in _versions(each, shown, links)
    ]
    return [*corrected, *following, fact]


def _versions(
    fact: Episode, shown: dict[int, Episode], links: Sequence[Correction]
) -> list[Episode]:
    """A fact and all that has corrected it since, newest first."""
    chain = {fact.id}
    for link in sorted(links):
        if link.earlier in chain:
            chain.add(link.later)
    return [shown[number] for number in sorted(chain, reverse=True) if number in shown]
