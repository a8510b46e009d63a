"""A lease on KV cells. A row is a list of cell numbers, so a fork copies no keys or values."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..contracts import Ints, Move, Request, Row
from .cells import NO_CELLS
from .lease import RowLease
from .prefix import Node, PrefixCache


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
        variant_at: Callable[[int, int], int] = lambda prompt_length, length: 0,
    ) -> None:
        super().__init__(request, rows)
        self._cache, self._variant_at = cache, partial(variant_at, request.prompt_length)
        self._open()

    def _open(self) -> None:
        """Start with no cells but those of the longest cached prefix."""
        request, cache = self.request, self._cache
        self.variant = self._variant_at(self.known)
        self._key = request.cache_key, self.variant
        self._owned: list[Ints] = [NO_CELLS]
        self._spare = NO_CELLS  # owned, and not yet in any row
        self.source_cells = NO_CELLS
        # The last token always runs, for its logits; scoring the prompt needs those of every token.
        reusable = 0 if request.prompt_logprobs else request.prompt_length - 1
        self._held: Node | None
        self._held, cached = cache.hold(self._key, self._tokens(reusable))
        self._table = cached[None]  # [planned_rows, computed]
        self.planned_table = self._table  # [planned_rows, computed + planned]
        self.computed = self.cached_tokens = len(cached)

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
        if draft and self._variant_at(self.known + len(draft)) != self.variant:
            draft = ()
        cost = super().plan(budget, draft)
        rows, count = self.planned_rows, self.planned
        if not self._top_up(rows * count):
            return None
        fresh = self._spare[: rows * count].reshape(rows, count)
        self.planned_table = np.concatenate([self._table, fresh], axis=1)
        return cost

    def commit(self, moves: Sequence[Move]) -> None:
        before, rows = self.computed, self.planned_rows
        super().commit(moves)
        # Only a lone row has drafts, so the cells of rejected ones are next in line again.
        self._spare = self._spare[rows * (self.computed - before) :]
        self._table = self.planned_table[:, : self.computed]
        if moves and rows * self.planned_rows > 1:
            self._table = self._table[[move.parent if rows > 1 else 0 for move in moves]]
        if moves and self._variant_at(self.known) != self.variant:  # every key is now out of date
            self.close()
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
