"""A lease on KV cells. A row is a list of cell numbers, so a fork copies no keys or values."""

from collections.abc import Callable, Sequence

import numpy as np

from ..contracts import Ints, Move, Request, Row
from .cells import NO_CELLS
from .lease import RowLease
from .prefix import Node, PrefixCache

STRIDE = 32  # cells that a lone row takes at once, while the pool has plenty
PLENTY = 8192


class CellLease(RowLease):
    """A lease on cells of the KV pool.

    Cells of abandoned beams stay with the lease until it closes, which spares counting their
    readers. `Request.most_cells` allows for them.
    """

    def __init__(
        self,
        request: Request,
        rows: Sequence[Row],
        cache: PrefixCache,
        variant_at: Callable[[int], int] | None = None,
    ) -> None:
        """`variant_at` gives the network's variant at a length, unless that is always 0."""
        super().__init__(request, rows)
        self._cache, self._variant_at = cache, variant_at
        self._open()

    def _open(self) -> None:
        """Start with no cells but those of the longest cached prefix."""
        request, cache = self.request, self._cache
        self.variant = self._variant_at(self.known) if self._variant_at else 0
        self._key = request.cache_key, self.variant
        self._owned: list[Ints] = [NO_CELLS]
        self._spare = NO_CELLS  # owned, and not yet in any row
        self.source_cells = NO_CELLS
        # The last token always runs, for its logits; scoring the prompt needs those of every token.
        reusable = 0 if request.prompt_logprobs else request.prompt_length - 1
        self._held: Node | None
        self._held, cached = cache.hold(self._key, self._tokens(reusable))
        self._table = cached[None]  # [planned_rows, at least computed + planned]
        self.computed = self.cached_tokens = len(cached)

    @property
    def planned_table(self) -> Ints:
        """Each planned row's cells, up to its last planned position."""
        return self._table[:, : self.computed + self.planned]

    @property
    def preemptible(self) -> bool:
        return True

    def reserve(self) -> bool:
        request = self.request
        source, output = len(self.pending_source), self.reserved_output
        if not self._top_up(
            source + request.prompt_length - self.computed + request.width * output
        ):
            return False
        self.source_cells, self._spare = self._spare[:source], self._spare[source:]
        return True

    def plan(self, budget: int, draft: Sequence[int]) -> int | None:
        if draft and self._variant_at and self._variant_at(self.known + len(draft)) != self.variant:
            draft = ()
        cost = super().plan(budget, draft)
        missing = self.computed + self.planned - self._table.shape[1]
        return cost if missing <= 0 or self._lengthen(missing) else None

    def _lengthen(self, columns: int) -> bool:
        """Add to the table. A job that never forks may look ahead, so most steps add nothing."""
        rows, cache = self.planned_rows, self._cache
        if self.request.width == 1:
            plenty = len(self._spare) < columns and cache.pool.free + cache.idle_cells > PLENTY
            columns = max(columns, len(self._spare), STRIDE * plenty)
        if not self._top_up(count := rows * columns):
            return False
        fresh, self._spare = self._spare[:count].reshape(rows, columns), self._spare[count:]
        self._table = np.concatenate([self._table, fresh], axis=1)
        return True

    def commit(self, moves: Sequence[Move]) -> None:
        rows = len(self._table)
        super().commit(moves)
        # Rows fork only once all that is known is computed, so no fork shares an unwritten cell.
        if rows * len(moves) > 1 and not self.in_prompt:
            self._table = self._table[[move.parent if rows > 1 else 0 for move in moves]]
        if moves and self._variant_at and self._variant_at(self.known) != self.variant:
            self.close()  # every key is now out of date
            self._open()

    def close(self) -> None:
        if self._held is None:
            return
        cells = np.concatenate(self._owned)
        if not self.request.source:
            length = self.computed
            if self.request.width > 1:
                length = min(length, self.request.prompt_length)
            adopted = self._cache.insert(self._key, self._tokens(length), self._table[0, :length])
            cells = cells[~np.isin(cells, adopted)]
        self._cache.release(self._held)
        self._cache.pool.give_back(cells)
        self._held = None

    def _top_up(self, count: int) -> bool:
        if count > len(self._spare):
            cells = self._cache.take(count - len(self._spare))
            if cells is None:
                return False
            self._owned.append(cells)
            self._spare = np.concatenate([self._spare, cells])
        return True

    def _tokens(self, count: int) -> Ints:
        return np.array(self.ids_between(self.rows[0], 0, count), dtype=np.int32)
