"""Memories in a database. Every method blocks, and happens whole or not at all."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, and_, func, select
from sqlalchemy.exc import IntegrityError

from ...errors import ConflictError, InvalidRequestError, NotFoundError
from ...models.memory import State
from ...service.outputs import EpisodeKind
from . import bulk, corrections, episodes, keeping, learned
from .archive import Archive
from .database import Database
from .episodes import Episode
from .keeping import NewEpisode
from .learned import Learned, Learner, SlotGroup
from .schema import memories
from .vectors import Encoded
from .words import indexed_terms


class Address(NamedTuple):
    """A memory's id, with the name of the API key that owns it."""

    owner: str
    name: str


@dataclass(frozen=True, slots=True)
class StoredMemory:
    """A memory as one turn read it."""

    row: Any  # of `memories`
    learned: Learned  # by this model


@dataclass(frozen=True, slots=True)
class Change:
    """What one or more turns add to a memory."""

    episodes: Sequence[NewEpisode] = ()  # oldest first
    encoded: Encoded | None = None  # a vector for each of them
    state: State | None = None
    slot_groups: Sequence[SlotGroup] = ()
    turns: int = 1


class Written(NamedTuple):
    """What a change came to."""

    key: int  # of its memory
    episodes: dict[int, Episode]  # by their places in the change; a repeated one is there once


@dataclass(frozen=True, slots=True)
class Store:
    """One model's view of the memories in a database."""

    database: Database
    model: str
    learner: Learner
    max_memories: int
    max_episodes: int
    max_slots: int

    def read(self, address: Address, with_learned: bool = True) -> StoredMemory | None:
        with self.database.transaction() as connection:
            if (row := connection.execute(select(memories).where(_at(address))).first()) is None:
                return None
            mine = learned.read(connection, row.key, self.learner) if with_learned else Learned()
        return StoredMemory(row, mine)

    def row(self, address: Address) -> Any:
        """A memory's counts, without its learned state. It must exist."""
        with self.database.transaction() as connection:
            return _existing(connection, address)

    def check_room(self, address: Address, read: StoredMemory | None, texts: Sequence[str]) -> None:
        """Raise what writing these episodes would, so that no work is done in vain."""
        if read is None and address.name in (".", ".."):  # clients would fold it out of a path
            raise InvalidRequestError.about('a new {memory_id} cannot be "." or ".."')
        if read and read.row.episodes + len(texts) <= self.max_episodes:
            return
        new = set(map(episodes.digest, texts))
        with self.database.transaction() as connection:
            if read is None:
                self._check_count(connection, address)
                self._check_episodes(len(new))
                return
            known = episodes.with_texts(connection, read.row.key, texts)
        if added := new - {episodes.digest(each.text) for each in known}:
            self._check_episodes(read.row.episodes + len(added))

    def write(self, address: Address, read: StoredMemory | None, change: Change) -> Written:
        """Commit a change, unless another has been made since the memory was `read`."""
        with self.database.transaction(write=True) as connection:
            if read is None:
                self._check_count(connection, address)
                key = self._create(connection, address, change.turns)
            else:
                key, revision = read.row.key, read.row.revision
                update = memories.update().filter_by(key=key, revision=revision)
                if not connection.execute(
                    update.values(self._stamp(revision + change.turns))
                ).rowcount:
                    raise _conflict()
            if change.state:
                old = read.learned.state if read else None
                learned.write_state(connection, key, self.learner, change.state, old)
            if change.slot_groups:
                learned.add_slot_groups(
                    connection, key, self.learner, change.slot_groups, self.max_slots
                )
            if not change.episodes:
                return Written(key, {})
            before = _existing(connection, address)
            kept = keeping.keep(connection, before, change.episodes, change.encoded)
            if (count := _existing(connection, address).episodes) > before.episodes:
                self._check_episodes(count)
            return Written(key, kept)

    def silenced(self, key: int) -> set[bytes]:
        with self.database.transaction() as connection:
            return episodes.silenced(connection, key)

    def page(self, owner: str, after: str, limit: int) -> Sequence[Any]:
        query = select(memories).where(memories.c.owner == owner, memories.c.name > after)
        with self.database.transaction() as connection:
            return connection.execute(query.order_by(memories.c.name).limit(limit)).all()

    def inspect(
        self, address: Address, most: int
    ) -> tuple[StoredMemory, list[Episode], list[Episode]]:
        """A memory, its newest episodes that are not hidden, and its newest that are."""
        with self.database.transaction() as connection:
            key = (row := _existing(connection, address)).key
            shown, hidden = (episodes.newest(connection, key, most, None, x) for x in (False, True))
            return StoredMemory(row, learned.read(connection, key, self.learner)), shown, hidden

    def newest(
        self, address: Address, limit: int, before: int | None = None, hidden: bool | None = None
    ) -> list[Episode]:
        with self.database.transaction() as connection:
            key = _existing(connection, address).key
            return episodes.newest(connection, key, limit, before, hidden)

    def replacements(self, address: Address, ids: Sequence[int]) -> dict[int, int]:
        """For each of these episodes that is outdated, the newest one that replaces it."""
        with self.database.transaction() as connection:
            found = corrections.of(connection, _existing(connection, address).key, ids)
        return {each.earlier: each.later for each in found if each.certain}

    def amend(
        self,
        address: Address,
        number: int,
        kind: EpisodeKind | None,
        hidden: bool | None,
        current: bool,
    ) -> Episode:
        """Overrule what was judged of an episode. If it is `current`, nothing corrects it."""
        with self.database.transaction(write=True) as connection:
            key = _touch(connection, address).key
            changes = {"kind": kind, "hidden": hidden, "pending": False if kind else None}
            if given := {name: value for name, value in changes.items() if value is not None}:
                episodes.update(connection, key, [number], **given)
            if current:
                corrections.drop(connection, key, [number])
            if not (found := episodes.by_id(connection, key, [number])):
                raise _no_episode()
            return found[0]

    def erase_episode(self, address: Address, number: int) -> None:
        """Erase an episode, with its words, its vectors and the slots that were learned from it."""
        with self.database.making_room():
            with self.database.transaction(write=True) as connection:
                key = _touch(connection, address).key
                if not (removed := keeping.remove(connection, key, [number])):
                    raise _no_episode()
                learned.unlearn(connection, key, episodes.digest(removed[0].text))
            bulk.clean_up(self.database)  # a killed import may have the same text
            self.database.erase_traces()

    def put_back(self, address: Address, episode: Episode, change: Change) -> None:
        """Undo an erasure. `change` has the episode's vector and slots."""
        terms = indexed_terms(episode.text)
        with self.database.transaction(write=True) as connection:
            row = _touch(connection, address)
            if not 0 < episode.id <= row.last_episode:
                raise NotFoundError("this memory never had an episode with this id")
            same = episodes.with_texts(connection, row.key, [episode.text])
            again = episode.kind == "fact" and episode.context in {each.context for each in same}
            if again or episode.id in {each.id for each in same}:
                return  # it is back already, or was said again
            if episodes.by_id(connection, row.key, [episode.id]):
                raise InvalidRequestError("another episode has this id")
            self._check_episodes(row.episodes + 1)
            keeping.insert(connection, row.key, [(episode, terms)], change.encoded)
            if change.slot_groups:
                learned.add_slot_groups(
                    connection, row.key, self.learner, change.slot_groups, self.max_slots
                )

    def export(self, address: Address) -> Archive:
        with self.database.transaction() as connection:
            row = _existing(connection, address)
            learners = dict.fromkeys([self.learner, *learned.learners(connection, row.key)])
            states = {each: learned.read(connection, row.key, each) for each in learners}
            kept = episodes.newest(connection, row.key)[::-1]
            links = corrections.every(connection, row.key)
            return Archive(kept, states, row.model, row.revision, row.last_episode, links)

    def replace(
        self, address: Address, archive: Archive, check: Callable[[], None] = lambda: None
    ) -> int:
        """Import a memory, and return its key. `check` may raise, which leaves the old one."""
        self._check_episodes(len(archive.episodes))
        place = Address(**bulk.hidden(bulk.IMPORTING))
        try:
            with self.database.claim(place.name):
                key, after = self._begin_import(address, place, archive)
                bulk.fill(self.database, key, archive, after, check)
                self._finish_import(address, place, after)
        finally:  # the old memory goes, or else what there is of the new
            with self.database.making_room():
                bulk.clean_up(self.database)
        return key

    def delete(self, address: Address) -> None:
        with self.database.making_room():
            with self.database.transaction(write=True) as connection:
                existed = _retire(connection, address)
            bulk.clean_up(self.database)  # of an earlier attempt too
        if not existed:
            raise _not_found()

    def _begin_import(self, address: Address, place: Address, archive: Archive) -> tuple[int, int]:
        """Make the hidden memory. Returns its key, and the last id that it must not give."""
        with self.database.transaction(write=True) as connection:
            self._check_count(connection, address)
            key = self._create(connection, place, archive.turns)
            for learner, own in archive.learned.items():
                if own.state:
                    learned.write_state(connection, key, learner, own.state)
                if own.slot_groups:
                    learned.add_slot_groups(connection, key, learner, own.slot_groups, own.slots)
            given = connection.scalar(select(memories.c.last_episode).where(_at(address))) or 0
            return key, max(
                given, episodes.last_spent_id(connection, *address), archive.last_episode
            )

    def _finish_import(self, address: Address, place: Address, after: int) -> None:
        with self.database.transaction(write=True) as connection:
            self._check_count(connection, address)
            _retire(connection, address)
            arrival = memories.update().where(_at(place)).values(address._asdict())
            with _conflicts():
                arrived = connection.execute(arrival).rowcount
            if (
                not arrived or episodes.last_spent_id(connection, *address) > after
            ):  # a turn took its ids
                raise _conflict()

    def _stamp(self, revision: int) -> dict[str, Any]:
        shape = {"memory_size": self.learner.rows, "hidden_size": self.learner.width}
        return {"model": self.model, "revision": revision, "updated": time.time(), **shape}

    def _create(self, connection: Connection, address: Address, turns: int) -> int:
        empty = {"episodes": 0, "last_episode": 0}
        row = memories.insert().values(**address._asdict(), **self._stamp(turns), **empty)
        with _conflicts():
            key: int = connection.execute(row.returning(memories.c.key)).scalar_one()
        # Read after the insertion, which waits for a deletion at this address to be committed.
        if last := episodes.last_spent_id(connection, *address):
            connection.execute(memories.update().filter_by(key=key).values(last_episode=last))
        return key

    def _check_count(self, connection: Connection, address: Address) -> None:
        others = and_(memories.c.owner == address.owner, memories.c.name != address.name)
        if connection.execute(select(func.count()).where(others)).scalar_one() >= self.max_memories:
            raise InvalidRequestError.about(
                "{memory_id} is new, and there are {most} memories already (MAX_MEMORIES); "
                "delete one",
                most=self.max_memories,
            )

    def _check_episodes(self, count: int) -> None:
        if count > self.max_episodes:
            raise InvalidRequestError.about(
                "a memory holds at most {most} episodes (MAX_EPISODES); erase some, use another "
                '{memory_id}, or read this one with {update_rule} "none"',
                most=self.max_episodes,
            )


def _retire(connection: Connection, address: Address) -> bool:
    """Set a memory aside for erasing, and note the ids that it gave. False if there is none."""
    if row := bulk.set_aside(connection, _at(address)):
        episodes.record_spent_ids(connection, *address, row.last_episode)
    return row is not None


def _touch(connection: Connection, address: Address) -> Any:
    """Lock a memory for a change that is no turn, and return its row."""
    touch = memories.update().where(_at(address)).values(updated=time.time())
    if (row := connection.execute(touch.returning(memories)).first()) is None:
        raise _not_found()
    return row


def _at(address: Address) -> Any:
    return and_(memories.c.owner == address.owner, memories.c.name == address.name)


def _existing(connection: Connection, address: Address) -> Any:
    if (row := connection.execute(select(memories).where(_at(address))).first()) is None:
        raise _not_found()
    return row


@contextmanager
def _conflicts() -> Iterator[None]:
    """A block that gives a memory its address, which another process may have taken meanwhile."""
    try:
        yield
    except IntegrityError:
        raise _conflict() from None


def _conflict() -> ConflictError:
    return ConflictError("another process changed this memory meanwhile; send the request again")


def _no_episode() -> NotFoundError:
    return NotFoundError("this memory has no episode with this id")


def _not_found() -> NotFoundError:
    return NotFoundError("there is no memory with this id")
