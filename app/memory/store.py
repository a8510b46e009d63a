"""Memories in a database. Every method blocks, and is one transaction."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, and_, func, select
from sqlalchemy.exc import IntegrityError

from ..errors import ConflictError, InvalidRequestError, NotFoundError
from . import episodes
from .archive import Archive, dump_state, load_state
from .database import Database
from .rules import State
from .schema import memories

_FACTS = [column for column in memories.c if column.name != "state"]


class Address(NamedTuple):
    """A memory's id, with the name of the API key that owns it."""

    owner: str
    name: str


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A memory as one turn read it."""

    key: int
    revision: int
    state: State
    recalled: Sequence[str]


@dataclass(frozen=True, slots=True)
class Store:
    """One model's view of the memories in a database."""

    database: Database
    model: str
    fingerprint: str
    shape: tuple[int, int]
    max_memories: int
    max_episodes: int

    def read(self, address: Address, said: str) -> Snapshot | None:
        with self.database.transaction() as connection:
            row = connection.execute(select(memories).where(_at(address))).first()
            if row is None:
                return None
            self._check_model(row.model, row.fingerprint, (row.memory_size, row.hidden_size))
            recalled = episodes.recall(connection, row.key, row.episodes, row.terms, said)
        return Snapshot(row.key, row.revision, load_state(row.state), recalled)

    def write(
        self, address: Address, read: Snapshot | None, state: State, said: Sequence[str]
    ) -> None:
        """Commit a turn, unless the memory has changed since it was `read`."""
        data, new = dump_state(state), episodes.indexed(said)
        with self.database.transaction(write=True) as connection:
            if read is None:
                return self._create(connection, address, data, new, turns=1)
            unchanged = and_(memories.c.key == read.key, memories.c.revision == read.revision)
            changes = {"revision": read.revision + 1, "updated": time.time(), "state": data}
            if not connection.execute(memories.update().where(unchanged).values(changes)).rowcount:
                raise _conflict()
            self._keep(connection, read.key, new)

    def page(self, owner: str, after: str, limit: int) -> Sequence[Any]:
        query = select(*_FACTS).where(memories.c.owner == owner, memories.c.name > after)
        with self.database.transaction() as connection:
            return connection.execute(query.order_by(memories.c.name).limit(limit)).all()

    def inspect(self, address: Address, most_episodes: int | None) -> tuple[Any, State, list[str]]:
        """A memory's row, its state, and its episodes from the newest on."""
        with self.database.transaction() as connection:
            row = connection.execute(select(memories).where(_at(address))).first()
            if row is None:
                raise _not_found()
            return row, load_state(row.state), episodes.newest(connection, row.key, most_episodes)

    def export(self, address: Address) -> Archive:
        row, state, texts = self.inspect(address, None)
        return Archive(state, texts[::-1], row.model, row.fingerprint, row.revision)

    def replace(self, address: Address, archive: Archive) -> None:
        self._check_model(archive.model, archive.fingerprint, self.shape)
        self._check_episodes(len(archive.episodes))
        data, new = dump_state(archive.state), episodes.indexed(archive.episodes)
        with self.database.transaction(write=True) as connection:
            _erase(connection, address)
            self._create(connection, address, data, new, archive.turns)
        self.database.erase_traces()

    def delete(self, address: Address) -> None:
        with self.database.transaction(write=True) as connection:
            if not _erase(connection, address):
                raise _not_found()
        self.database.erase_traces()

    def _create(
        self,
        connection: Connection,
        address: Address,
        data: bytes,
        new: Sequence[episodes.Indexed],
        turns: int,
    ) -> None:
        owned = select(func.count()).where(memories.c.owner == address.owner)
        if connection.execute(owned).scalar_one() >= self.max_memories:
            raise InvalidRequestError.about(
                "{memory_id} is new, and there are {most} memories already (MAX_MEMORIES); "
                "delete one",
                most=self.max_memories,
            )
        row = memories.insert().values(
            **address._asdict(),
            model=self.model,
            fingerprint=self.fingerprint,
            memory_size=self.shape[0],
            hidden_size=self.shape[1],
            revision=turns,
            episodes=0,
            terms=0,
            updated=time.time(),
            state=data,
        )
        try:
            key = connection.execute(row.returning(memories.c.key)).scalar_one()
        except IntegrityError:
            raise _conflict() from None
        self._keep(connection, key, new)

    def _keep(self, connection: Connection, key: int, new: Sequence[episodes.Indexed]) -> None:
        count, length = episodes.keep(connection, key, new)
        if count or length:
            totals = {"episodes": memories.c.episodes + count, "terms": memories.c.terms + length}
            update = memories.update().where(memories.c.key == key).values(totals)
            self._check_episodes(
                connection.execute(update.returning(memories.c.episodes)).scalar_one()
            )

    def _check_episodes(self, count: int) -> None:
        if count > self.max_episodes:
            raise InvalidRequestError.about(
                "a memory holds at most {most} episodes (MAX_EPISODES); use another "
                '{memory_id}, or read this one with {update_rule} "none"',
                most=self.max_episodes,
            )

    def _check_model(self, model: str, fingerprint: str, shape: tuple[int, int]) -> None:
        if (fingerprint, shape) != (self.fingerprint, self.shape):
            raise InvalidRequestError.about(
                "this memory belongs to another model ({name}, {rows} x {width}); "
                "serve that model, or use another {memory_id}",
                name=model,
                rows=shape[0],
                width=shape[1],
            )


def _at(address: Address) -> Any:
    return and_(memories.c.owner == address.owner, memories.c.name == address.name)


def _erase(connection: Connection, address: Address) -> bool:
    key = connection.scalar(memories.delete().where(_at(address)).returning(memories.c.key))
    if key is not None:
        episodes.erase(connection, key)
    return key is not None


def _conflict() -> ConflictError:
    return ConflictError("another process changed this memory meanwhile; send the request again")


def _not_found() -> NotFoundError:
    return NotFoundError("there is no memory with this id")
