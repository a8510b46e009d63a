"""What one model has learned in a memory, and its place in the store: a matrix, and slots."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sqlalchemy import Connection, Table, func, select, union

from ...contracts import Ints
from ...models.memory import State
from .schema import matrices, slot_groups

DIGEST_BYTES = 16


class Learner(NamedTuple):
    """A model as the owner of learned state: its weights' fingerprint, and its matrix's shape."""

    fingerprint: str
    rows: int
    width: int

    def __str__(self) -> str:
        return f"{self.fingerprint}:{self.rows}:{self.width}"

    @classmethod
    def parse(cls, text: str) -> "Learner":
        fingerprint, rows, width = text.split(":")
        return cls(fingerprint, int(rows), int(width))


@dataclass(frozen=True, slots=True)
class SlotGroup:
    """The slots that one stretch of text gave. Each depends on all of the text before it."""

    keys: NDArray[np.int8]  # [slots, hidden]
    tokens: Ints
    digests: bytes  # of the text's episodes, one after another; erasing any erases the group

    def is_from(self, digests: Collection[bytes]) -> bool:
        starts = range(0, len(self.digests), DIGEST_BYTES)
        return any(self.digests[start : start + DIGEST_BYTES] in digests for start in starts)


@dataclass(frozen=True, slots=True)
class Learned:
    """One model's learned state in one memory."""

    state: State | None = None  # None until `ema` or `surprise` has written
    slot_groups: Sequence[SlotGroup] = ()  # oldest first

    @property
    def slots(self) -> int:
        return sum(len(group.tokens) for group in self.slot_groups)


def learners(connection: Connection, memory: int) -> list[Learner]:
    each = (
        select(table.c.learner).where(table.c.memory == memory) for table in (matrices, slot_groups)
    )
    return sorted(map(Learner.parse, connection.scalars(union(*each))))


def read(connection: Connection, memory: int, learner: Learner) -> Learned:
    query = select(matrices.c.part, matrices.c.data).where(_of(matrices, memory, learner))
    parts = {
        part: torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, learner.width)
        for part, data in connection.execute(query)
    }
    stored = select(slot_groups.c["keys"], slot_groups.c.tokens, slot_groups.c.digests)
    stored = stored.where(_of(slot_groups, memory, learner)).order_by(slot_groups.c.number)
    found = [
        SlotGroup(
            np.frombuffer(keys, np.int8).reshape(-1, learner.width),
            np.frombuffer(tokens, np.int32),
            digests,
        )
        for keys, tokens, digests in connection.execute(stored)
    ]
    return Learned(State(**parts) if parts else None, found)


def write_state(
    connection: Connection, memory: int, learner: Learner, new: State, old: State | None = None
) -> None:
    """Write the parts that are not those of `old`: `ema` leaves the momentum alone."""
    for part in ("matrix", "momentum"):
        if (tensor := getattr(new, part)) is not getattr(old, part, None):
            place = {"memory": memory, "learner": str(learner), "part": part}
            write = matrices.update().filter_by(**place) if old else matrices.insert().values(place)
            connection.execute(write.values(data=tensor.numpy().tobytes()))


def add_slot_groups(
    connection: Connection, memory: int, learner: Learner, new: Sequence[SlotGroup], most_slots: int
) -> None:
    """Add groups in place of any with the same tokens, and drop those that are now too old."""
    mine = _of(slot_groups, memory, learner)
    last = connection.scalar(select(func.max(slot_groups.c.number)).where(mine)) or 0
    unique = {group.tokens.tobytes(): group for group in new}
    connection.execute(slot_groups.delete().where(mine, slot_groups.c.tokens.in_(unique)))
    rows = [
        {"memory": memory, "learner": str(learner), "number": number, "tokens": tokens}
        | {"keys": group.keys.tobytes(), "digests": group.digests}
        for number, (tokens, group) in enumerate(unique.items(), last + 1)
    ]
    connection.execute(slot_groups.insert(), rows)
    sizes = select(slot_groups.c.number, func.length(slot_groups.c.tokens)).where(mine)
    for number, size in connection.execute(sizes.order_by(slot_groups.c.number.desc())).all():
        if (most_slots := most_slots - size // 4) <= 0:
            connection.execute(slot_groups.delete().where(mine, slot_groups.c.number < number))
            break


def unlearn(connection: Connection, memory: int, digest: bytes) -> None:
    """Erase every model's slots from the episode with this digest."""
    mine = slot_groups.c.memory == memory
    query = select(slot_groups.c.learner, slot_groups.c.number, slot_groups.c.digests).where(mine)
    for learner, number, digests in connection.execute(query).all():
        if digest in digests:
            one = slot_groups.delete().filter_by(memory=memory, learner=learner, number=number)
            connection.execute(one)


def _of(table: Table, memory: int, learner: Learner) -> Any:
    return (table.c.memory == memory) & (table.c.learner == str(learner))
