"""Which KV cells are free."""

import numpy as np

from ..contracts import Ints

NO_CELLS: Ints = np.empty(0, np.int32)


class CellPool:
    """The free cells, as a stack, so that freed ones are reused before fresh memory is touched."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._stack = np.arange(size - 1, -1, -1, dtype=np.int32)

    def take(self, count: int) -> Ints:
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, cells: Ints) -> None:
        self._stack[self.free : self.free + len(cells)] = cells[::-1]
        self.free += len(cells)
