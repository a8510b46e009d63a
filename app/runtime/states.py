"""The states of recurrent layers: a pool of their numbers, and the prefix cache's snapshots.

A state never changes once it is written, so rows and snapshots share one by counting its readers.
A *snapshot* goes with the cell of its last token, and is dropped with that cell at the latest.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from ..contracts import Ints
from ..kernels.recurrent import NO_STATE
from .cells import CellPool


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

    def resume(self, cells: Ints) -> State:
        """The snapshot after these cells, retained.

        Those on the way count as used too, so that an earlier message can be edited. The ones
        that spare the least work will go first.
        """
        ends = np.flatnonzero(self._has_snapshot[cells])
        spared = np.diff(ends, prepend=-1)
        for cell in (*cells[ends[spared.argsort()]].tolist(), last := int(cells[-1])):
            self._snapshots.move_to_end(cell)
        self.retain(self._snapshots[last].number)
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
