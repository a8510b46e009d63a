"""Importing and erasing whole memories, in transactions so short that they hold up nobody.

An import is built under a hidden owner, and takes its address in one step when it is whole. A
memory that is replaced or deleted moves to another hidden owner in one step, and is erased from
there. So a kill at any moment leaves the old memory or the new, and `clean_up` removes the rest.
"""

import time
import uuid
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Table, and_, or_, select

from ..errors import ConflictError
from .database import Database
from .episodes import digest
from .schema import episodes, memories, postings
from .words import stated_terms

# No API key's name is one of these, since a name ends at the first colon.
IMPORTING, ERASING = ":importing", ":erasing"
ABANDONED_SECONDS = 600  # after which an import that has not moved counts as dead
ROWS_AT_ONCE = 2000
# Postings are written in the index's order, which touches far fewer pages. These bound the memory
# that the sorting takes.
MOST_TERMS, MOST_POSTINGS = 100_000, 2_000_000
PAUSE_SECONDS = 0.002  # between transactions, for whoever waits to write


def hidden(owner: str) -> dict[str, str]:
    """An address that no caller can name."""
    return {"owner": owner, "name": uuid.uuid4().hex}


def fill(database: Database, key: int, texts: Sequence[str], check: Callable[[], None]) -> None:
    """Write a hidden memory's episodes, with their index. `check` raises to give that up."""
    unique = list({digest(text): text for text in texts}.items())
    mine, length = and_(memories.c.key == key, memories.c.owner == IMPORTING), 0

    def touch(connection: Connection, **totals: int) -> None:
        update = memories.update().where(mine).values(updated=time.time(), **totals)
        if not connection.execute(update).rowcount:
            raise ConflictError("the import stalled, and was cleaned up; send it again")

    def insert(table: Table, rows: Iterator[dict[str, Any]]) -> None:
        while some := list(islice(rows, ROWS_AT_ONCE)):
            check()
            with database.transaction(write=True) as connection:
                touch(connection)
                connection.execute(table.insert(), some)
            time.sleep(PAUSE_SECONDS)

    insert(
        episodes,
        (
            {"memory": key, "number": number, "digest": hashed, "text": text.encode()}
            for number, (hashed, text) in enumerate(unique, 1)
        ),
    )
    index = _Index(key)
    for number, (_, text) in enumerate(unique, 1):
        length += index.add(number, text)
        if index.full or number == len(unique):
            insert(postings, index.drain())
    with database.transaction(write=True) as connection:
        touch(connection, episodes=len(unique), terms=length)


class _Index:
    """The postings of some episodes, held compactly until they are written."""

    def __init__(self, key: int) -> None:
        self._key, self._size = key, 0
        # By term, a flat run of (episode, uses, length).
        self._entries: dict[str, array[int]] = defaultdict(lambda: array("i"))

    @property
    def full(self) -> bool:
        return len(self._entries) >= MOST_TERMS or self._size >= MOST_POSTINGS

    def add(self, number: int, text: str) -> int:
        """Index an episode, and return its length in terms."""
        terms = stated_terms(text)
        for term, uses in (counts := Counter(terms)).items():
            self._entries[term].extend((number, uses, len(terms)))
        self._size += len(counts)
        return len(terms)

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


def set_aside(connection: Connection, where: Any) -> int | None:
    """Hide a memory for erasing, and return its key. A turn that had read it now conflicts."""
    changes = {**hidden(ERASING), "revision": memories.c.revision + 1, "state": b""}
    update = memories.update().where(where).values(changes)
    key: int | None = connection.scalar(update.returning(memories.c.key))
    return key


def erase(database: Database, key: int) -> None:
    """Erase a memory that was set aside."""
    for table, order in ((postings, postings.c.term), (episodes, episodes.c.number)):
        mine, last = table.c.memory == key, True
        while last is not None:
            with database.transaction(write=True) as connection:
                query = select(order).where(mine).order_by(order).offset(ROWS_AT_ONCE).limit(1)
                last = connection.scalar(query)
                connection.execute(
                    table.delete().where(mine if last is None else mine & (order <= last))
                )
            time.sleep(PAUSE_SECONDS)
    with database.transaction(write=True) as connection:
        connection.execute(memories.delete().where(memories.c.key == key))
    database.erase_traces()


def clean_up(database: Database) -> None:
    """Erase what a process that was killed left hidden."""
    dead = and_(memories.c.owner == IMPORTING, memories.c.updated < time.time() - ABANDONED_SECONDS)
    left = or_(dead, memories.c.owner == ERASING)
    with database.transaction() as connection:
        keys = connection.scalars(select(memories.c.key).where(left)).all()
    for key in keys:
        with database.transaction(write=True) as connection:
            still = set_aside(connection, left & (memories.c.key == key))
        if still:
            erase(database, key)
