"""The episode ids that an address has used up, which outlast the memory that gave them.

An id from an old list must never name another fact. So a memory that takes the place of a deleted
or replaced one goes on counting where that stopped. Names share buckets, so that the table is
bounded and keeps no name. Sharing costs only a higher first id.
"""

import zlib
from typing import Any

from sqlalchemy import Connection, select, text

from .schema import spent

BUCKETS = 1 << 16  # for each owner; a change needs a migration

_RAISE = text(
    f"INSERT INTO {spent.name} (owner, bucket, last_episode) VALUES (:owner, :bucket, :last) "
    "ON CONFLICT (owner, bucket) DO UPDATE SET last_episode = :last "
    f"WHERE {spent.name}.last_episode < :last"
)


def last(connection: Connection, owner: str, name: str) -> int:
    """The highest id that an earlier memory at this address may have given."""
    return connection.scalar(select(spent.c.last_episode).filter_by(**_place(owner, name))) or 0


def record(connection: Connection, owner: str, name: str, last_episode: int) -> None:
    if last_episode:
        connection.execute(_RAISE, _place(owner, name) | {"last": last_episode})


def _place(owner: str, name: str) -> dict[str, Any]:
    return {"owner": owner, "bucket": zlib.crc32(name.encode()) % BUCKETS}
