"""The migrations that bring an older store up to date, all in one transaction."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice

from safetensors.torch import load
from sqlalchemy import Connection, inspect, select, text

from ...errors import StartupError
from ...models.memory import State
from . import learned, schema
from .episodes import ROWS_AT_ONCE, Index
from .schema import episodes, memories, postings, versions

logger = logging.getLogger(__name__)


def _to_version_2(connection: Connection) -> None:
    """Learned state moves to tables of its own, episodes get times, and questions are indexed."""
    schema.metadata.create_all(connection)
    for change in (
        "tokenmill_memories ADD COLUMN last_episode BIGINT NOT NULL DEFAULT 0",
        "tokenmill_episodes ADD COLUMN created DOUBLE PRECISION NOT NULL DEFAULT 0",
    ):
        connection.exec_driver_sql(f"ALTER TABLE {change}")
    one = text("SELECT fingerprint, state, updated FROM tokenmill_memories WHERE key = :key")
    emptied = text("UPDATE tokenmill_memories SET state = '' WHERE key = :key")
    for key in connection.scalars(select(memories.c.key)).all():
        fingerprint, state, updated = connection.execute(one, {"key": key}).one()
        connection.execute(emptied, {"key": key})  # so that the store need not double
        if state:  # a memory that was being erased has none
            parts = load(bytes(state))
            learner = learned.Learner(fingerprint, *parts["memory"].shape)
            learned.write_state(connection, key, learner, State(parts["memory"], parts["momentum"]))
        # All that is known of their times is that none is later than the last turn.
        connection.execute(
            episodes.update().where(episodes.c.memory == key).values(created=updated)
        )
        _index_again(connection, key)
    for column in ("state", "fingerprint"):
        connection.exec_driver_sql(f"ALTER TABLE tokenmill_memories DROP COLUMN {column}")


def _index_again(connection: Connection, key: int) -> None:
    connection.execute(postings.delete().where(postings.c.memory == key))
    query = select(episodes.c.number, episodes.c.text).where(episodes.c.memory == key)
    rows = connection.execute(query.order_by(episodes.c.number)).all()
    index, length, last = Index(key), 0, rows[-1].number if rows else 0
    for number, data in rows:
        length += index.add(number, data.decode())
        entries = index.drain() if index.full or number == last else iter(())
        while some := list(islice(entries, ROWS_AT_ONCE)):
            connection.execute(postings.insert(), some)
    totals = {"terms": length, "last_episode": last}
    connection.execute(memories.update().where(memories.c.key == key).values(totals))


def _to_version_3(connection: Connection) -> None:
    """Episode ids outlast their memory."""
    schema.spent.create(connection, checkfirst=True)


# Each takes a store from one version to the next, starting at 1. Only ever append.
MIGRATIONS: Sequence[Callable[[Connection], None]] = (_to_version_2, _to_version_3)


def migrate(connection: Connection) -> None:
    """Bring a store up to date, in a transaction that the caller has made exclusive."""
    newest = len(MIGRATIONS) + 1
    if not inspect(connection).has_table(versions.name):
        schema.metadata.create_all(connection)
        connection.execute(versions.insert().values(version=newest))
        return
    version: int = connection.execute(select(versions.c.version)).scalar_one()
    if version > newest:
        raise StartupError(
            f"the memory store has format {version}, and this tokenmill reads up to {newest}; "
            "upgrade tokenmill, or choose another DATA_DIR or DATABASE_URL"
        )
    for number, migration in enumerate(MIGRATIONS[version - 1 :], version + 1):
        logger.info("Migrating the memory store to format %d", number)
        migration(connection)
        connection.execute(versions.update().values(version=number))
