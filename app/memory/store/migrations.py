"""The migrations that bring an older store up to date, all in one transaction."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice

from safetensors.torch import load
from sqlalchemy import Connection, func, inspect, select, text

from ...errors import StartupError
from ...models.memory import State
from . import learned, schema
from .episodes import ROWS_AT_ONCE
from .postings import Index
from .schema import episodes, memories, postings, versions

logger = logging.getLogger(__name__)


def _to_version_2(connection: Connection) -> None:
    """Learned state moves to tables of its own, and episodes get times."""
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
    last = select(func.max(episodes.c.number)).where(episodes.c.memory == memories.c.key)
    counted = func.coalesce(last.scalar_subquery(), 0)
    connection.execute(memories.update().values(last_episode=counted))
    for column in ("state", "fingerprint"):
        connection.exec_driver_sql(f"ALTER TABLE tokenmill_memories DROP COLUMN {column}")


def _to_version_3(connection: Connection) -> None:
    """Episode ids outlast their memory."""
    schema.spent.create(connection, checkfirst=True)


def _to_version_4(connection: Connection) -> None:
    """Episodes get kinds, once they are reviewed, and may repeat. The index has no counts."""
    run, kept = connection.exec_driver_sql, "memory, number, digest, text, created"
    run("DROP TABLE tokenmill_postings")
    run("ALTER TABLE tokenmill_memories DROP COLUMN terms")
    run("ALTER TABLE tokenmill_episodes RENAME TO tokenmill_old_episodes")
    schema.metadata.create_all(connection)
    run(
        f"INSERT INTO tokenmill_episodes ({kept}, kind, message, pending, hidden) "
        f"SELECT {kept}, 'fact', number, TRUE, FALSE FROM tokenmill_old_episodes"
    )
    run("DROP TABLE tokenmill_old_episodes")
    for key in connection.scalars(select(memories.c.key).order_by(memories.c.key)).all():
        _index_again(connection, key)


def _index_again(connection: Connection, key: int) -> None:
    query = select(episodes.c.number, episodes.c.text).where(episodes.c.memory == key)
    rows, index = connection.execute(query.order_by(episodes.c.number)).all(), Index(key)
    for number, data in rows:
        index.add(number, data.decode())
        entries = index.drain() if index.full or number == rows[-1].number else iter(())
        while some := list(islice(entries, ROWS_AT_ONCE)):
            connection.execute(postings.insert(), some)


# Each takes a store from one version to the next, starting at 1. Only ever append.
MIGRATIONS: Sequence[Callable[[Connection], None]] = (_to_version_2, _to_version_3, _to_version_4)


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
