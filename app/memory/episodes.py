"""One memory's episodes in the store, with their place in the index of words."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, select

from .learned import DIGEST_BYTES
from .schema import episodes, postings
from .words import terms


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
