"""Which episodes correct which.

A correction counts while both of its episodes exist. It holds no text, and outlasts an erasure, so
that an episode that is put back has it again.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, select, tuple_

from .schema import corrections, episodes


class Correction(NamedTuple):
    """A later fact that replaces an earlier one, or may."""

    earlier: int
    later: int
    certain: bool  # only then is the earlier one outdated


def add(connection: Connection, memory: int, new: Sequence[Correction]) -> None:
    if new:
        same = tuple_(corrections.c.earlier, corrections.c.later).in_([x[:2] for x in new])
        connection.execute(corrections.delete().filter_by(memory=memory).where(same))
        connection.execute(corrections.insert(), [{"memory": memory} | x._asdict() for x in new])


def drop(connection: Connection, memory: int, earlier: Collection[int]) -> None:
    own = corrections.delete().filter_by(memory=memory)
    connection.execute(own.where(corrections.c.earlier.in_(earlier)))


def every(connection: Connection, memory: int) -> list[Correction]:
    return [*map(Correction._make, connection.execute(_standing(memory)))]


def of(connection: Connection, memory: int, earlier: Collection[int]) -> list[Correction]:
    """The corrections of these episodes, oldest first."""
    query = _standing(memory).where(corrections.c.earlier.in_(earlier))
    return [*map(Correction._make, connection.execute(query))]


def versions(connection: Connection, memory: int, ids: Collection[int]) -> set[int]:
    """These episodes, with all that certainly came before or after them as the same fact."""
    found, new = set[int](), set(ids)
    while new:
        found |= new
        near = corrections.c.earlier.in_(new) | corrections.c.later.in_(new)
        rows = connection.execute(_standing(memory).where(near, corrections.c.certain))
        new = {number for row in rows for number in row[:2]} - found
    return found


def outdated(memory: int) -> Select[Any]:
    """A query for the ids of the outdated episodes."""
    return _standing(memory).where(corrections.c.certain).with_only_columns(corrections.c.earlier)


def _standing(memory: int) -> Select[Any]:
    query = select(corrections.c.earlier, corrections.c.later, corrections.c.certain)
    for end in (corrections.c.earlier, corrections.c.later):
        own = episodes.alias()
        query = query.where(select(own).filter_by(memory=memory, number=end).exists())
    query = query.where(corrections.c.memory == memory)
    return query.order_by(corrections.c.later, corrections.c.earlier)
