"""One memory's episodes in the store: their texts, their ids, and what each one is.

An id from an old list must never name another fact. So a memory that takes the place of a deleted
or replaced one goes on counting from the ids that its address has *spent*. Names share buckets of
those, so that the table is bounded and keeps no name. Sharing costs only a higher first id.
"""

import hashlib
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, String, case, cast, func, select, text

from ...service.outputs import EpisodeKind
from . import corrections
from .learned import DIGEST_BYTES
from .postings import Numbers, joined, parsed
from .schema import episodes, spent

ROWS_AT_ONCE = 2000  # in one statement
BUCKETS = 1 << 16  # for each owner; a change needs a migration

_AS_THEY_ARE = ("created", "kind", "message", "context", "pending", "hidden")  # as in `Episode`
_RAISE = text(
    f"INSERT INTO {spent.name} (owner, bucket, last_episode) VALUES (:owner, :bucket, :last) "
    "ON CONFLICT (owner, bucket) DO UPDATE SET last_episode = :last "
    f"WHERE {spent.name}.last_episode < :last"
)


@dataclass(frozen=True, slots=True)
class Episode:
    """A sentence that a caller said, or one clause of it."""

    id: int  # higher is newer
    text: str
    created: float  # seconds since 1970
    kind: EpisodeKind = "fact"
    message: int = 0  # the same for those that were said together; 0 if it was said alone
    context: int | None = None  # the id of a fact without which this one makes no sense
    pending: bool = False  # its review, which finds what it hides or corrects, is still to come
    hidden: bool = False


class Outline(NamedTuple):
    """All of a memory's episodes without their texts, oldest first."""

    ids: Numbers
    messages: Numbers
    contexts: Numbers  # 0 for none
    facts: NDArray[np.bool_]
    asking: NDArray[np.bool_]  # questions, requests and wishes
    hidden: NDArray[np.bool_]
    pending: NDArray[np.bool_]


def digest(text: str) -> bytes:
    """A hash that is the same for texts that differ only in letter case and white space."""
    plain = " ".join(text.casefold().split()).encode()
    return hashlib.blake2b(plain, digest_size=DIGEST_BYTES).digest()


def as_row(memory: int, episode: Episode) -> dict[str, Any]:
    own = {name: getattr(episode, name) for name in _AS_THEY_ARE}
    own |= {"text": episode.text.encode(), "digest": digest(episode.text)}
    return own | {"memory": memory, "number": episode.id, "message": episode.message or episode.id}


def update(
    connection: Connection, memory: int, ids: Collection[int], *conditions: Any, **values: Any
) -> None:
    for some in _in_portions(ids):
        chosen = episodes.update().filter_by(memory=memory).where(episodes.c.number.in_(some))
        connection.execute(chosen.where(*conditions).values(values))


def outline(connection: Connection, memory: int) -> Outline:
    own = episodes.c
    marks = (own.kind == "fact", own.kind.not_in(("fact", "remark")), own.hidden, own.pending)
    flags = sum(case((mark, 1 << bit), else_=0) for bit, mark in enumerate(marks))
    numbers = (own.number, own.message, func.coalesce(own.context, 0), flags)
    first, *others = (cast(each, String) for each in numbers)
    row = sum((" " + each for each in others), first)
    table = parsed(connection.scalar(select(joined(row)).where(own.memory == memory)))
    ids, messages, contexts, bits = table.reshape(-1, 4)[np.argsort(table[::4])].T
    return Outline(ids, messages, contexts, *(bits & (1 << bit) > 0 for bit in range(len(marks))))


def silenced(connection: Connection, memory: int) -> set[bytes]:
    """The digests of what no slot may recite: hidden episodes, outdated ones, and wishes.

    A request may quote what a later wish has named, and a pending wish may name anything.
    """
    own, other = episodes.c, episodes.alias().c
    wishes = select(func.max(other.number)).where(other.memory == memory, other.kind == "wish")
    asked = own.kind.not_in(("fact", "remark")) & (own.number <= wishes.scalar_subquery())
    unwanted = own.hidden | asked | own.number.in_(corrections.outdated(memory))
    unwanted |= own.number <= wishes.where(other.pending).scalar_subquery()
    return {*connection.scalars(select(own.digest).where(own.memory == memory, unwanted))}


def with_texts(
    connection: Connection,
    memory: int,
    texts: Collection[str],
    *conditions: Any,
    limit: int | None = None,
) -> list[Episode]:
    chosen = (episodes.c.digest.in_(some) for some in _in_portions({*map(digest, texts)}))
    return [x for some in chosen for x in where(connection, memory, some, *conditions, limit=limit)]


def newest(
    connection: Connection,
    memory: int,
    limit: int | None = None,
    before: int | None = None,
    hidden: bool | None = None,
) -> list[Episode]:
    conditions = [] if before is None else [episodes.c.number < before]
    conditions += [] if hidden is None else [episodes.c.hidden == hidden]
    return where(connection, memory, *conditions, limit=limit)


def by_id(connection: Connection, memory: int, ids: Sequence[int]) -> list[Episode]:
    """Those of these episodes that exist, in the order given."""
    chosen = (episodes.c.number.in_(some) for some in _in_portions(ids))
    found = {each.id: each for some in chosen for each in where(connection, memory, some)}
    return [found[number] for number in ids if number in found]


def where(
    connection: Connection, memory: int, *conditions: Any, limit: int | None = None
) -> list[Episode]:
    """The episodes that meet these conditions, newest first."""
    query = select(episodes.c.number, episodes.c.text, *(episodes.c[x] for x in _AS_THEY_ARE))
    query = query.where(episodes.c.memory == memory, *conditions).order_by(episodes.c.number.desc())
    rows = connection.execute(query.limit(limit))
    return [Episode(number, text.decode(), *rest) for number, text, *rest in rows]


def _in_portions(values: Collection[Any]) -> list[list[Any]]:
    """A statement takes only so many values."""
    listed = [*values]
    return [listed[start : start + ROWS_AT_ONCE] for start in range(0, len(listed), ROWS_AT_ONCE)]


def last_spent_id(connection: Connection, owner: str, name: str) -> int:
    """The highest id that an earlier memory at this address may have given."""
    return connection.scalar(select(spent.c.last_episode).filter_by(**_place(owner, name))) or 0


def record_spent_ids(connection: Connection, owner: str, name: str, last_episode: int) -> None:
    if last_episode:
        connection.execute(_RAISE, _place(owner, name) | {"last": last_episode})


def _place(owner: str, name: str) -> dict[str, Any]:
    return {"owner": owner, "bucket": zlib.crc32(name.encode()) % BUCKETS}
