"""Importing and erasing whole memories, in transactions so short that they hold up nobody.

An import is built under a hidden owner, and takes its address in one step when it is whole. A
memory that is replaced or deleted moves to another hidden owner in one step, and is erased from
there. So a kill at any moment leaves the old memory or the new, and `clean_up` removes the rest.
An import holds a claim on its hidden name, by which any process can tell whether it is alive.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Table, and_, select

from ...errors import ConflictError
from .archive import Archive
from .database import Database
from .episodes import ROWS_AT_ONCE, as_row
from .postings import Index
from .schema import corrections, episodes, matrices, memories, postings, slot_groups, vectors

# No API key's name is one of these, since a name ends at the first colon.
IMPORTING, ERASING = ":importing", ":erasing"
# After which an import that has not moved counts as dead, since a lost host's claim can linger.
ABANDONED_SECONDS = 600
PAUSE_SECONDS = 0.002  # between transactions, for whoever waits to write


def hidden(owner: str) -> dict[str, str]:
    """An address that no caller can name."""
    return {"owner": owner, "name": uuid.uuid4().hex}


def fill(
    database: Database, key: int, archive: Archive, after: int, check: Callable[[], None]
) -> None:
    """Write a hidden memory's episodes, with their index, under the ids that follow `after`.

    `check` raises to give that up.
    """
    archive = archive.renumbered(after + 1)
    kept = archive.episodes
    mine = and_(memories.c.key == key, memories.c.owner == IMPORTING)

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

    insert(episodes, (as_row(key, each) for each in kept))
    insert(corrections, ({"memory": key} | each._asdict() for each in archive.corrections))
    index = Index(key)
    for episode in kept:
        index.add(episode.id, episode.text)
        if index.full or episode is kept[-1]:
            insert(postings, index.drain())
    with database.transaction(write=True) as connection:
        touch(connection, episodes=len(kept), last_episode=after + len(kept))


def set_aside(connection: Connection, where: Any) -> Any:
    """Hide a memory for erasing, and return its row, if any. A turn that had read it conflicts."""
    changes = {**hidden(ERASING), "revision": memories.c.revision + 1}
    update = memories.update().where(where).values(changes)
    return connection.execute(update.returning(memories)).first()


def erase(database: Database, key: int) -> None:
    """Erase a memory that was set aside."""
    for table, order, at_once in (  # about a megabyte at a time, where rows are smaller
        (matrices, matrices.c.part, 0),
        (slot_groups, slot_groups.c.number, 4),
        (vectors, vectors.c.block, 40),
        (postings, postings.c.term, ROWS_AT_ONCE),
        (corrections, corrections.c.earlier, ROWS_AT_ONCE),
        (episodes, episodes.c.number, ROWS_AT_ONCE),
    ):
        mine, last = table.c.memory == key, True
        while last is not None:
            with database.transaction(write=True) as connection:
                query = select(order).where(mine).order_by(order).offset(at_once).limit(1)
                last = connection.scalar(query)
                connection.execute(
                    table.delete().where(mine if last is None else mine & (order <= last))
                )
            time.sleep(PAUSE_SECONDS)
    with database.transaction(write=True) as connection:
        connection.execute(memories.delete().where(memories.c.key == key))
    database.erase_traces()


def clean_up(database: Database) -> None:
    """Erase what was set aside, and the imports of processes that have died."""
    query = select(memories).where(memories.c.owner.in_((IMPORTING, ERASING)))
    with database.transaction() as connection:
        rows = connection.execute(query).all()
    for row in rows:
        if row.owner == ERASING or _set_aside_if_dead(database, row):
            erase(database, row.key)


def _set_aside_if_dead(database: Database, row: Any) -> bool:
    with database.claim(row.name) as unclaimed:
        if not (unclaimed or row.updated < time.time() - ABANDONED_SECONDS):
            return False
    unfinished = and_(memories.c.key == row.key, memories.c.owner == IMPORTING)
    with database.transaction(write=True) as connection:
        return set_aside(connection, unfinished) is not None
