"""The cells of layers with a sliding window.

Such a *window cell* goes with the ordinary cell of its token, so rows and the prefix cache need
not know of it. It is taken just before its token is computed. Once no running row sees that token
any more it is merely cached, and a sweep gives it back when room is wanted.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..contracts import Ints
from .cells import NO_CELLS, CellPool

_NONE = -1
_VALUED = 1 << 48  # added to the stamp of a cell that a later prompt is likely to need
MARGIN = 128  # tokens before a valued window, which let a prompt part a little earlier
LEAST_CHUNK = 1024


def longest_chunk(window: int) -> int:
    """Of a prompt, in one step. Its tokens all have window cells at once."""
    return max(window, LEAST_CHUNK)


class Viewer(Protocol):
    """A lease, as this pool sees it."""

    def in_window(self) -> Ints:
        """The ordinary cells of the tokens that it can still see."""

    @property
    def window_growth(self) -> int:
        """How many more window cells it is expected to need soon."""


class WindowPool:
    """The window cells, and the ordinary cell that each goes with."""

    def __init__(self, cells: CellPool, window: int, size: int, capacity: int) -> None:
        """`capacity` is how many cells may outlast a sweep that nobody sees or has valued."""
        self.window, self.size, self._capacity = window, size, capacity
        self.viewers: set[Viewer] = set()
        self._pool = CellPool(size)
        self._of_cell = np.full(cells.size, _NONE, np.int32)
        self._owners = np.full(size, _NONE, np.int32)
        self._stamps, self._clock = np.zeros(size, np.int64), 0
        self._sweep_at = 0  # cells in use. A CPU's pool takes memory only as far as it is used
        cells.companions.append(self)

    def usage(self) -> tuple[int, int]:
        """The cells that running rows see, and the others that are in use. For any thread."""
        seen = int(self._seen().sum())
        return seen, max(0, self.size - self._pool.free - seen)

    def look_up(self, cells: Ints) -> Ints:
        return self._of_cell[cells]

    def can_admit(self, new: Viewer) -> bool:
        """Whether it and all others have room to grow. One that is alone always fits."""
        growth = sum(viewer.window_growth for viewer in self.viewers)
        if self.viewers == {new} or growth <= self._pool.free:
            return True
        return bool(growth + self._seen().sum() <= self.size)

    def resumable(self, cells: Ints) -> Ints:
        """For each of a history's cells, whether the next token would find its whole window."""
        places = np.arange(len(cells), dtype=np.int32)
        last_gap = np.maximum.accumulate(np.where(self._of_cell[cells] == _NONE, places, _NONE))
        return np.asarray(last_gap < np.maximum(places + 2 - self.window, 0))

    def provide(self, cells: Ints) -> bool:
        """Give each of these cells a window cell, unless there are not enough."""
        if len(cells) == 1 and self.size - self._pool.free < self._sweep_at:  # as most, so in short
            if self._of_cell[cell := int(cells[0])] == _NONE:
                own, self._clock = int(self._pool.take(1)[0]), self._clock + 1
                self._of_cell[cell], self._owners[own] = own, cell
                self._stamps[own] = self._clock
            return True
        lacking = cells[self._of_cell[cells] == _NONE]
        if self.size - self._pool.free + len(lacking) > self._sweep_at:
            self._sweep(len(lacking))
        if len(lacking) > self._pool.free:
            return False
        taken, self._clock = self._pool.take(len(lacking)), self._clock + 1
        self._of_cell[lacking], self._owners[taken] = taken, lacking
        self._stamps[taken] = self._clock
        return True

    def value(self, cells: Ints) -> None:
        """Have a history's last window outlast other cells, and windows valued before it."""
        own, self._clock = self._of_cell[cells[-self.window - MARGIN :]], self._clock + 1
        self._stamps[own[own != _NONE]] = _VALUED + self._clock

    def forget(self, cells: Ints) -> None:
        own = self._of_cell[cells]
        own, self._of_cell[cells] = own[own != _NONE], _NONE
        self._owners[own] = _NONE
        self._pool.give_back(own)

    def hand_over(self, cells: Ints, equals: Ints) -> None:
        moves = (self._of_cell[equals] == _NONE) & (self._of_cell[cells] != _NONE)
        own = self._of_cell[cells[moves]]
        self._of_cell[equals[moves]], self._of_cell[cells[moves]] = own, _NONE
        self._owners[own] = equals[moves]

    def _seen(self) -> NDArray[np.bool_]:
        cells = np.concatenate([NO_CELLS, *(each.in_window().ravel() for each in [*self.viewers])])
        seen = np.zeros(self.size + 1, np.bool_)  # the last is where _NONE lands
        seen[self._of_cell[cells]] = True
        return seen[:-1]

    def _sweep(self, wanted: int) -> None:
        """Free the least valued cells that nobody sees: enough to put off the next sweep."""
        seen = self._seen()
        idle = np.flatnonzero((self._owners != _NONE) & ~seen)
        busy = int(seen.sum()) + wanted
        idle = idle[np.argsort(self._stamps[idle], kind="stable")]
        others, valued = np.split(idle, [np.searchsorted(self._stamps[idle], _VALUED)])
        room = max(0, self.size - busy) * 7 // 8
        # The others always get a share, or valued windows would in time crowd them out.
        share = min(len(others), self._capacity, max(room // 4, room - len(valued)))
        freed = np.concatenate([others[: len(others) - share], valued[::-1][room - share :]])
        self.forget(self._owners[freed])
        used = busy + len(idle) - len(freed)
        self._sweep_at = min(self.size, used + max(self.window, used) // 4)
