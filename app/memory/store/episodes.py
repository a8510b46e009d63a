"""One memory's episodes in the store: their texts, their ids, and their index of words.

An id from an old list must never name another fact. So a memory that takes the place of a deleted
or replaced one goes on counting from the ids that its address has *spent*. Names share buckets of
those, so that the table is bounded and keeps no name. Sharing costs only a higher first id.
"""

import hashlib
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, select, text

from .learned import DIGEST_BYTES
from .schema import episodes, postings, spent
from .words import terms

ROWS_AT_ONCE = 2000  # in one statement
# Postings are written in the index's order, which touches far fewer pages. These bound the memory
# that the sorting takes.
MOST_TERMS, MOST_POSTINGS = 100_000, 2_000_000

BUCKETS = 1 << 16  # for each owner; a change needs a migration

_RAISE = text(
    f"INSERT INTO {spent.name} (owner, bucket, last_episode) VALUES (:owner, :bucket, :last) "
    "ON CONFLICT (owner, bucket) DO UPDATE SET last_episode = :last "
    f"WHERE {spent.name}.last_episode < :last"
)


@dataclass(frozen=True, slots=True)
class Episode:
    """A piece of what a caller said."""

    id: int  # higher is newer
    text: str
    created: float  # seconds since 1970


@dataclass(frozen=True, slots=True)
class Indexed:
    """A new episode with its digest and its counts of terms."""

    text: str
    digest: bytes
    uses: Counter[str]


def indexed(text: str) -> Indexed:
    """Find an episode's terms. That is slow, so it is done before the store is locked."""
    return Indexed(text, digest(text), Counter(terms(text)))


def digest(text: str) -> bytes:
    """A hash that is the same for texts that differ only in letter case and white space."""
    plain = " ".join(text.casefold().split()).encode()
    return hashlib.blake2b(plain, digest_size=DIGEST_BYTES).digest()


def add(connection: Connection, memory: int, new: dict[int, Indexed], now: float) -> None:
    """Add episodes by number. None of them may be there already."""
    texts = [
        {"memory": memory, "number": number, "created": now}
        | {"digest": each.digest, "text": each.text.encode()}
        for number, each in new.items()
    ]
    entries = [
        {"memory": memory, "term": term, "episode": number, "uses": uses, "length": length}
        for number, each in new.items()
        for length in [each.uses.total()]
        for term, uses in each.uses.items()
    ]
    for table, rows in ((episodes, texts), (postings, entries)):
        if rows:
            connection.execute(table.insert(), rows)


def remove(connection: Connection, memory: int, which: Any) -> dict[int, Indexed]:
    """Remove the episodes that meet a condition, and return them by number."""
    removal = episodes.delete().where(episodes.c.memory == memory, which)
    rows = connection.execute(removal.returning(episodes.c.number, episodes.c.text)).all()
    removed = {number: indexed(text.decode()) for number, text in rows}
    for number, old in removed.items():
        own = postings.delete().filter_by(memory=memory, episode=number)
        connection.execute(own.where(postings.c.term.in_(old.uses)))
    return removed


def count_known(connection: Connection, memory: int, digests: Collection[bytes]) -> int:
    known, wanted = 0, [*digests]
    for start in range(0, len(wanted), 1000):  # a statement takes only so many values
        some = episodes.c.digest.in_(wanted[start : start + 1000])
        known += (
            connection.scalar(select(func.count()).where(episodes.c.memory == memory, some)) or 0
        )
    return known


def newest(
    connection: Connection, memory: int, limit: int | None = None, before: int | None = None
) -> list[Episode]:
    older = [] if before is None else [episodes.c.number < before]
    return _select(connection, memory, limit, *older)


def by_id(connection: Connection, memory: int, ids: Sequence[int]) -> list[Episode]:
    """Those of these episodes that exist, in the order given."""
    found = {
        each.id: each for each in _select(connection, memory, None, episodes.c.number.in_(ids))
    }
    return [found[number] for number in ids if number in found]


def all_ids(connection: Connection, memory: int) -> Sequence[int]:
    return connection.scalars(select(episodes.c.number).where(episodes.c.memory == memory)).all()


def _select(connection: Connection, memory: int, limit: int | None, *where: Any) -> list[Episode]:
    query = select(episodes.c.number, episodes.c.text, episodes.c.created)
    query = query.where(episodes.c.memory == memory, *where).order_by(episodes.c.number.desc())
    rows = connection.execute(query.limit(limit))
    return [Episode(number, text.decode(), created) for number, text, created in rows]


class Index:
    """The postings of some episodes, held compactly until they are written."""

    def __init__(self, key: int) -> None:
        self._key, self._size = key, 0
        # By term, a flat run of (episode, uses, length).
        self._entries: dict[str, array[int]] = defaultdict(lambda: array("q"))

    @property
    def full(self) -> bool:
        return len(self._entries) >= MOST_TERMS or self._size >= MOST_POSTINGS

    def add(self, number: int, text: str) -> int:
        """Index an episode, and return its length in terms."""
        counts = Counter(terms(text))
        length = counts.total()
        for term, uses in counts.items():
            self._entries[term].extend((number, uses, length))
        self._size += len(counts)
        return length

    def drain(self) -> Iterator[dict[str, Any]]:
        self._size = 0
        for term in sorted(self._entries):
            run = self._entries.pop(term)
            for number, uses, length in zip(run[::3], run[1::3], run[2::3], strict=True):
                yield {
                    "memory": self._key,
                    "term": term,
                    "episode": number,
                    "uses": uses,
                    "length": length,
                }


def last_spent_id(connection: Connection, owner: str, name: str) -> int:
    """The highest id that an earlier memory at this address may have given."""
    return connection.scalar(select(spent.c.last_episode).filter_by(**_place(owner, name))) or 0


def record_spent_ids(connection: Connection, owner: str, name: str, last_episode: int) -> None:
    if last_episode:
        connection.execute(_RAISE, _place(owner, name) | {"last": last_episode})


def _place(owner: str, name: str) -> dict[str, Any]:
    return {"owner": owner, "bucket": zlib.crc32(name.encode()) % BUCKETS}
