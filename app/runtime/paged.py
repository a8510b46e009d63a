"""A lease on KV cells, and the packing of many leases' work into the rows of one forward pass.

A row is a list of cell numbers, so a fork copies no keys or values.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..contracts import Ints, Move, Request, Row
from ..kernels.interface import Batch
from ..models.network import Packed
from .cells import NO_CELLS, Labels, PrefixCache
from .disk import DiskCache, StoredPrefix
from .lease import RowLease
from .pictures import PicturePlaces
from .stored import LEAST_TOKENS, Restorer, Saver

STRIDE = 32  # cells that a lone row takes at once, while the pool has plenty
PLENTY = 8192
WORTH_WAITING = 16  # tokens in common, for a job to sit out the step in which another computes them


class CellLease(RowLease):
    """A lease on cells of the KV pool.

    Its first cells belong to the prefix cache. It adds its prompt's as soon as they are computed,
    and before each chunk it looks for those that other jobs have added. Before the first, it
    sits steps out while a disk cache adds those that it has.

    Cells of abandoned beams stay with the lease until it closes, which spares counting their
    readers. The service allows for them, by refusing a job whose rows could outgrow the pool.
    """

    def __init__(
        self,
        request: Request,
        rows: Sequence[Row],
        cache: PrefixCache,
        regime_at: Callable[[int], int] | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        """`regime_at` gives the network's regime at a length, unless that is always 0."""
        super().__init__(request, rows)
        self._cache, self._regime_at = cache, regime_at
        self.pictures = PicturePlaces(request) if request.pictures else None
        self._prompt = np.array(self.ids_between(rows[0], 0, request.prompt_length), np.int64)
        if self.pictures:
            self.pictures.relabel(self._prompt)
        self._erased = cache.erasures.get(request.owner, -math.inf)
        private = request.source or request.prompt_hidden or request.arrived <= self._erased
        self._shares = bool(cache.capacity) and not private
        # A memory that learns from this job will never again give it the same vector.
        passing = request.keep_hidden and request.embeddings is not None
        self._disk = disk if self._shares and not passing else None
        # The last token always runs, for its logits; scoring the prompt needs those of every token.
        self._reusable = 0 if request.prompt_logprobs or not self._shares else len(self._prompt) - 1
        self._claim: Hashable = None
        self._open()

    def _open(self) -> None:
        """Start with no cells but those of the longest cached prefix."""
        self.regime = self._regime_at(self.known) if self._regime_at else 0
        self._key = self.request.cache_key, self.regime, self._erased
        self._owned: list[Ints] = [NO_CELLS]
        self._spare = NO_CELLS  # owned, and not yet in any row
        self.source_cells = NO_CELLS
        self._table = NO_CELLS[None]  # [planned_rows, at least computed + planned]
        self._held, self._shared = self._cache.root, 0  # a node, and the positions up to its end
        self.computed = self.cached_tokens = 0
        self._restorer: Restorer | None = None
        self._reserved = 0  # positions that it had cells for, before it gave some to a restorer
        self._saver = self._disk and Saver(self._disk, self._history)
        self._looked_up = not self._disk or self._reusable < LEAST_TOKENS
        self._adopt()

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
        if draft and self._regime_at and self._regime_at(self.known + len(draft)) != self.regime:
            draft = ()
        if self.restoring and self._restore():
            return super().plan(0, ())
        if self.computed < self._reusable:
            self._drop_claim()
            self._adopt()
        if self.pictures and budget > 0:
            budget = self.pictures.chunk_end(self.computed, self.computed + budget) - self.computed
        cost = super().plan(budget, draft)
        if self.computed < self._reusable and not self._claim_plan():
            return super().plan(0, ())
        missing = self.computed + self.planned - self._table.shape[1]
        if missing > 0 and not self._lengthen(missing):
            self.planned = 0
            return None
        return cost

    @property
    def restoring(self) -> bool:
        """Whether the disk may yet give it some of its prompt."""
        return bool(self._restorer) or not self._looked_up

    def _history(self, tokens: Labels) -> StoredPrefix:
        assert self._disk
        return StoredPrefix(self._disk, self.request, self.regime, tokens)

    def _restore(self) -> bool:
        """Move the prompt's restoring on, and return whether to wait for more of it."""
        assert self._disk
        assert self._saver
        if not self._looked_up:  # even where RAM has it all, since the files then count as used
            self._looked_up, self._reserved = True, self.computed + len(self._spare)
            tokens = self._prompt[: self._reusable]
            lookup = self._saver.lookup = self._disk.find(self._history(tokens), self.computed)
            if lookup and len(tokens) - self.computed >= LEAST_TOKENS:
                self._restorer = Restorer(self._disk, self._cache, self._key, tokens, lookup)
        if self._restorer and not self._restorer.advance(self._give_up):
            self._adopt()
            self._stop_restoring()
            self._top_up(self._reserved - self.computed)
        return bool(self._restorer)

    def _give_up(self, count: int) -> Ints | None:
        """Some of the cells that were reserved for the prompt, which are then no longer its own."""
        if not self._top_up(count):
            return None
        cells, self._spare = self._spare[:count], self._spare[count:]
        return self._disown(cells)

    def _stop_restoring(self) -> None:
        if self._restorer:
            self._restorer.close()
        self._restorer = None

    def _save(self, last: bool = False) -> None:
        if self._saver:
            end = self.computed if self.request.width == 1 else self._shared
            self._saver.save(self._table[0, :end], self._tokens, last)

    def _tokens(self, length: int) -> Labels:
        """The start of its first row's history."""
        output = self.rows[0].ids_since(0) if length > len(self._prompt) else []
        return np.concatenate([self._prompt, np.array(output, np.int64)])[:length]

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
        self._advance(moves)
        self._follow_regime(moves)

    def commit_ahead(self) -> bool:
        if not (self._only_counts and self.planned == self.backlog == 1) or self.in_prompt:
            return super().commit_ahead()
        self.computed, self.planned, self.awaits_token = self.computed + 1, 0, True
        return True

    @property
    def _only_counts(self) -> bool:
        """Whether a step of decoding leaves nothing to do but to count it."""
        return not (self._saver or self._regime_at)

    def _advance(self, moves: Sequence[Move]) -> None:
        rows, was_in_prompt = len(self._table), self.in_prompt
        super().commit(moves)
        if was_in_prompt and self._shares:
            self._drop_claim()
            self._publish(self._prompt[self._shared : self.computed])
        # Rows fork only once all that is known is computed, so no fork shares an unwritten cell.
        if rows * len(moves) > 1 and not self.in_prompt:
            self._table = self._table[[move.parent if rows > 1 else 0 for move in moves]]
        self._save()

    def _follow_regime(self, moves: Sequence[Move]) -> None:
        if moves and self._regime_at and self._regime_at(self.known) != self.regime:
            self._publish_output()
            self._release()  # every key is now out of date
            self._open()

    def close(self) -> None:
        self._publish_output()
        self._release()

    def _publish_output(self) -> None:
        self._save(last=True)
        if self._shares and self.request.width == 1:
            ids = self.ids_between(self.rows[0], self._shared, self.computed)
            self._publish(np.array(ids, np.int64))

    def _release(self) -> None:
        self._drop_claim()
        self._stop_restoring()
        self._saver = None
        self._cache.release(self._held)
        self._cache.pool.give_back(np.concatenate(self._owned))
        self._held, self._owned = self._cache.root, [NO_CELLS]

    def _adopt(self) -> None:
        """Skip those of the prompt's next tokens that are cached, and free their own cells."""
        start, cache, end = self.computed, self._cache, self._resume(self._reusable)
        self._held, cached = cache.hold(self._held, self._key, self._prompt[start:end])
        if count := len(cached):
            unused = np.concatenate([self._table[0, start:], self._spare])
            cache.pool.give_back(self._disown(unused[:count]))
            self._table = np.concatenate([self._table[0, :start], cached])[None]
            self._spare = unused[count:]
            self.computed = self._shared = start + count
            self.cached_tokens += count
            if self._saver:
                self._saver.skip(start, self.computed)

    def _resume(self, end: int) -> int:
        """Get ready to skip cached tokens, and return how far, up to `end`, that may go."""
        return end

    def _publish(self, tokens: Labels) -> None:
        """Give the cache the cells of these computed tokens, which follow those that it has."""
        if len(tokens):
            columns = slice(self._shared, self._shared + len(tokens))
            own = self._disown(self._table[0, columns])
            self._held, cells = self._cache.insert(self._held, self._key, tokens, own)
            self._table[:, columns], self._shared = cells, columns.stop

    def _claim_plan(self) -> bool:
        """Claim the planned tokens. Returns False if another job computes them in this step."""
        tokens = self._prompt[self.computed : self._reusable][: min(self.planned, WORTH_WAITING)]
        if len(tokens) == WORTH_WAITING:
            if (claim := (self._held, self._key, tokens.tobytes())) in self._cache.claims:
                return False
            self._cache.claims.add(claim)
            self._claim = claim
        return True

    def _drop_claim(self) -> None:
        self._cache.claims.discard(self._claim)
        self._claim = None

    def _disown(self, cells: Ints) -> Ints:
        owned = np.concatenate(self._owned)
        self._owned = [owned[~np.isin(owned, cells)]]
        return cells

    def _top_up(self, count: int) -> bool:
        if count > len(self._spare):
            cells = self._cache.take(count - len(self._spare))
            if cells is None:
                return False
            self._owned.append(cells)
            self._spare = np.concatenate([self._spare, cells])
        return True


class ResultRows(NamedTuple):
    """Where a step's results lie among the rows of its pass."""

    first_rows: dict[CellLease, int]
    output_rows: list[int]  # those whose logits choose a token
    first_outputs: dict[CellLease, int]  # places in that list
    pending: dict[CellLease, int]  # the rows whose ids are still on the device


def pack(leases: Sequence[CellLease]) -> tuple[Packed, ResultRows]:
    ids: list[int] = []
    spans: list[int] = []
    source_spans: list[int] = []
    outputs: list[int] = []
    tables, embeddings, regimes, new = [], [], [], []
    start, first_rows, first_outputs, pending = 0, {}, {}, {}
    for lease in leases:
        first = first_rows[lease] = len(ids)
        first_outputs[lease] = len(outputs)
        count, length, known = lease.planned, lease.computed + lease.planned, lease.known
        if source := len(lease.source_cells):
            source_spans += first, count * lease.planned_rows, start, source
            tables.append(lease.source_cells)
            start += source
        tables.append(lease.planned_table.ravel())
        if count == 1 and length == known and not lease.in_prompt:  # as most are, so in short
            for row in lease.rows:
                spans += len(ids), 1, start, length
                outputs.append(len(ids))
                ids.append(0 if lease.awaits_token else row.last.id)
                start += length
        else:
            for row_ids in lease.planned_ids():
                spans += len(ids), count, start, length
                ids += row_ids
                outputs += range(len(ids) - lease.outputs, len(ids))
                start += length
            if (vectors := lease.planned_embeddings()) is not None:
                embeddings.append((first, vectors))
            if lease.pending_source:
                new.append(lease)
        if lease.awaits_token and length == known:
            pending[lease] = len(ids) - 1
        if lease.regime:
            regimes.append((slice(first, len(ids)), lease.regime))
    batch = _batch(np.concatenate(tables), spans, source_spans)
    batch = _with_adapters(batch, leases, [*first_rows.values()])
    packed = Packed(ids, batch, embeddings, _sources(new) if new else None, regimes)
    if seeing := {lease: first for lease, first in first_rows.items() if lease.pictures}:
        packed = _with_pictures(packed, seeing)
    return packed, ResultRows(first_rows, outputs, first_outputs, pending)


def _with_pictures(packed: Packed, first_rows: Mapping[CellLease, int]) -> Packed:
    positions, given = packed.batch.positions, [*packed.embeddings]
    ahead, axes = np.zeros_like(positions), positions[:, None].repeat(3, axis=1)
    for lease, first in first_rows.items():
        assert lease.pictures
        rows = slice(first, first + lease.planned * lease.planned_rows)
        vectors = lease.pictures.vectors(lease.computed, lease.computed + lease.planned)
        given += [(first + place, each) for place, each in vectors]
        ahead[rows], axes[rows] = lease.pictures.at(positions[rows])
    batch = replace(packed.batch, ahead=ahead if ahead.any() else None)
    moved = (axes != positions[:, None]).any()
    return replace(packed, batch=batch, embeddings=given, axes=axes if moved else None)


def _sources(leases: Sequence[CellLease]) -> Packed:
    ids: list[int] = []
    spans: list[int] = []
    for lease in leases:
        length = len(lease.pending_source)
        spans += len(ids), length, len(ids), length
        ids += lease.pending_source
    batch = _batch(np.concatenate([lease.source_cells for lease in leases]), spans, [])
    return Packed(ids, _with_adapters(batch, leases, spans[::4]))


def _with_adapters(batch: Batch, leases: Sequence[CellLease], first_rows: list[int]) -> Batch:
    if not any(adapters := [lease.adapter for lease in leases]):
        return batch
    rows = np.diff([*first_rows, len(batch.positions)])
    return replace(batch, adapters=np.array(adapters, np.int32).repeat(rows))


def _batch(table: Ints, spans: list[int], source_spans: list[int]) -> Batch:
    """The batch whose rows are the last positions of these spans, which have four numbers each."""
    own, sources = (np.array(each, np.int32).reshape(-1, 4) for each in (spans, source_spans))
    first, rows, start, keys = own.T
    positions = (keys - rows - first).repeat(rows)
    positions += np.arange(len(positions), dtype=np.int32)
    return Batch(positions, table[start.repeat(rows) + positions], table, own, sources)
