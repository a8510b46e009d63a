"""The states of recurrent layers: a pool of their numbers, and the prefix cache's snapshots.

A state never changes once it is written, so rows and snapshots share one by counting its readers.
A *snapshot* goes with the cell of its last token, and is dropped with that cell at the latest.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..contracts import Ints
from ..kernels.recurrent import NO_STATE
from .cells import CellPool

SPARE_STATES = 2  # that admission leaves for snapshots


class State(NamedTuple):
    """What the recurrent layers know after some tokens."""

    number: int = NO_STATE
    replayed: int = 0  # entries of its tail that belong to it


class StatePool:
    """The states. Leases are promised all that they may need, and snapshots use the rest."""

    def __init__(self, cells: CellPool, size: int, capacity: int) -> None:
        self.size, self.capacity = size, capacity  # the latter of snapshots
        self.promised = 0
        self._free, self._readers = list(range(size - 1, -1, -1)), [0] * size
        self._snapshots: OrderedDict[int, State] = OrderedDict()  # by cell, oldest first
        self._has_snapshot = np.zeros(cells.size, np.bool_)
        cells.companions.append(self)

    def usage(self) -> tuple[int, int]:
        """The states that leases are promised, and the snapshots. For any thread."""
        return self.promised, len(self._snapshots)

    def promise(self, count: int, leaving: int = 0) -> bool:
        granted = self.promised + count + leaving <= self.size
        self.promised += count * granted
        return granted

    def take(self) -> int:
        """A state that was promised, with one reader."""
        while not self._free:
            self._drop(next(iter(self._snapshots)))
        number = self._free.pop()
        self._readers[number] = 1
        return number

    def retain(self, number: int) -> None:
        if number != NO_STATE:
            self._readers[number] += 1

    def release(self, number: int) -> None:
        if number != NO_STATE:
            self._readers[number] -= 1
            if not self._readers[number]:
                self._free.append(number)

    def resumable(self, cells: Ints) -> Ints:
        """For each of a history's cells, whether there is a snapshot after it."""
        return np.asarray(self._has_snapshot[cells])

    def use_snapshot(self, cells: Ints) -> State:
        """The snapshot after these cells.

        Those on the way count as used too, so that an earlier message can be edited. The ones
        that spare the least work will go first.
        """
        ends = np.flatnonzero(self._has_snapshot[cells])
        spared = np.diff(ends, prepend=-1)
        for cell in (*cells[ends[spared.argsort()]].tolist(), last := int(cells[-1])):
            self._snapshots.move_to_end(cell)
        return self._snapshots[last]

    def keep(self, cell: int, state: State) -> None:
        """Make a snapshot of the state after a cached cell."""
        if cell not in self._snapshots:
            self.retain(state.number)
            self._snapshots[cell], self._has_snapshot[cell] = state, True
        self._snapshots.move_to_end(cell)
        if len(self._snapshots) > self.capacity:
            self._drop(next(iter(self._snapshots)))

    def forget(self, cells: Ints) -> None:
        for cell in cells[self._has_snapshot[cells]].tolist():
            self._drop(cell)

    def hand_over(self, cells: Ints, equals: Ints) -> None:
        """Only cached cells have snapshots, and those are never the duplicates."""

    def _drop(self, cell: int) -> None:
        self._has_snapshot[cell] = False
        self.release(self._snapshots.pop(cell).number)


class RowStates:
    """The states of one lease's rows, and those that its planned step writes."""

    def __init__(self, pool: StatePool, rewind: int) -> None:
        self._pool, self._rewind, self._reserved = pool, rewind, 0
        self._current, self._position = [State()], 0  # one for each row
        self._earlier: dict[int, State] = {}  # by position, for taking tokens back
        self._targets: list[int] = []  # for each row, at `_certain`
        self._certain = 0
        self._marked: dict[int, int] = {}  # by position: states that are written for snapshots

    def reserve(self, rows: int) -> bool:
        wanted, pool = 2 * rows + self._rewind, self._pool  # each row reads one and writes one
        granted = pool.promise(wanted, leaving=SPARE_STATES * bool(pool.promised))
        self._reserved = wanted * granted
        return granted

    def unreserve(self) -> None:
        self._pool.promised -= self._reserved
        self._reserved = 0

    def resume(self, cells: Ints) -> None:
        """Go on from the snapshot after these cells."""
        self._become([self._pool.use_snapshot(cells)], len(cells))

    def plan(
        self, start: int, certain: int, end: int, marks: Iterable[int]
    ) -> list[tuple[int, ...]]:
        """The rows of `Batch.states` for these positions, of which some may be drafted."""
        self.drop_plan()  # of a step that failed
        pool, self._certain = self._pool, certain
        self._targets = [pool.take() for _ in self._current]
        for mark in sorted(marks, reverse=True):
            if start < mark < certain and pool.promise(1):
                self._marked[mark] = pool.take()
        fields: list[tuple[int, ...]] = []
        for source, target in zip(self._current, self._targets, strict=True):
            for before, after in enumerate(range(start + 1, end + 1)):
                written = target if after >= certain else self._marked.get(after, NO_STATE)
                fields.append((before, end - start, *source, written, max(after - certain, 0)))
        return fields

    def commit(self, position: int, parents: Sequence[int], rows: int) -> None:
        """Move to a position: within the step that ran, or back if none did."""
        written = [State(number, position - self._certain) for number in self._targets]
        if len(written) > 1:
            self._become([written[parent] for parent in parents] or written, position)
        elif written:
            self._become(written * rows, position)
        elif position != self._position:
            self._become([self._earlier[position]], position)
        if self._rewind:
            self._pool.retain(self._current[0].number)
            for at in [at for at in self._earlier if not position - self._rewind < at < position]:
                self._pool.release(self._earlier.pop(at).number)
            self._earlier[position] = self._current[0]

    def snapshot(self, position: int, cell: int) -> State | None:
        """Cache the state after that cell and return it, if it was written."""
        if position == self._position:
            state = self._current[0]
        elif position in self._marked:
            state = State(self._marked[position])
        else:
            return None
        self._pool.keep(cell, state)
        return state

    def drop_plan(self) -> None:
        for number in (*self._targets, *self._marked.values()):
            self._pool.release(number)
        self._pool.promised -= len(self._marked)
        self._targets, self._marked = [], {}

    def clear(self) -> None:
        self.drop_plan()
        self._become([State()], 0)
        while self._earlier:
            self._pool.release(self._earlier.popitem()[1].number)

    def _become(self, states: list[State], position: int) -> None:
        for state in states:
            self._pool.retain(state.number)
        for state in self._current:
            self._pool.release(state.number)
        self._current, self._position = states, position
