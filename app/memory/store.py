"""Memories in a database. Every method blocks, and happens whole or not at all."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, and_, func, select
from sqlalchemy.exc import IntegrityError

from ..errors import ConflictError, InvalidRequestError, NotFoundError
from . import bulk, episodes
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
                self._check_count(connection, address)
                return self._keep(connection, self._create(connection, address, data, turns=1), new)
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

    def replace(
        self, address: Address, archive: Archive, check: Callable[[], None] = lambda: None
    ) -> None:
        """Import a memory. The old one stays until that is done, and `check` may raise to stop."""
        self._check_model(archive.model, archive.fingerprint, self.shape)
        self._check_episodes(len(archive.episodes))
        place, data = Address(**bulk.hidden(bulk.IMPORTING)), dump_state(archive.state)
        with self.database.transaction(write=True) as connection:
            self._check_count(connection, address)
            key = self._create(connection, place, data, archive.turns)
        try:
            bulk.fill(self.database, key, archive.episodes, check)
            with self.database.transaction(write=True) as connection:
                self._check_count(connection, address)
                bulk.set_aside(connection, _at(address))
                arrival = memories.update().where(_at(place)).values(address._asdict())
                with _conflicts():
                    connection.execute(arrival.returning(memories.c.key)).one()
        finally:
            with self.database.making_room():
                with self.database.transaction(write=True) as connection:
                    bulk.set_aside(connection, _at(place))
                bulk.clean_up(self.database)

    def delete(self, address: Address) -> None:
        with self.database.making_room():
            with self.database.transaction(write=True) as connection:
                key = bulk.set_aside(connection, _at(address))
            bulk.clean_up(self.database)  # of an earlier attempt too
        if key is None:
            raise _not_found()

    def _check_count(self, connection: Connection, address: Address) -> None:
        others = and_(memories.c.owner == address.owner, memories.c.name != address.name)
        if connection.execute(select(func.count()).where(others)).scalar_one() >= self.max_memories:
            raise InvalidRequestError.about(
                "{memory_id} is new, and there are {most} memories already (MAX_MEMORIES); "
                "delete one",
                most=self.max_memories,
            )

    def _create(self, connection: Connection, address: Address, data: bytes, turns: int) -> int:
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
        with _conflicts():
            key: int = connection.execute(row.returning(memories.c.key)).scalar_one()
        return key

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


@contextmanager
def _conflicts() -> Iterator[None]:
    """A block that gives a memory its address, which another process may have taken meanwhile."""
    try:
        yield
    except IntegrityError:
        raise _conflict() from None


def _conflict() -> ConflictError:
    return ConflictError("another process changed this memory meanwhile; send the request again")


def _not_found() -> NotFoundError:
    return NotFoundError("there is no memory with this id")
