"""A lease for networks with windows or recurrent layers.

What such layers keep is bounded, and cannot be cut back to an earlier position. So a cached prefix
is of use only up to a place where all of that is still there. A lease sees to it at its *marks*:
the places where a later prompt is likely to part from its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..contracts import Ints, Move, Request, Row
from ..kernels.interface import Batch
from .cells import PrefixCache, common_length
from .disk import DiskCache
from .paged import CellLease
from .states import RowStates, State, StatePool
from .windows import WindowPool, longest_chunk

NEAR = 8  # tokens, which cost less to compute again than a snapshot does
OPENING = 16  # tokens: the most that a template is taken to add after the last message
LEAST_SPACING, REGULAR_MARKS = 512, 8


@dataclass(slots=True)
class BoundedPools:
    """What a backend's bounded leases share."""

    windows: WindowPool | None
    states: StatePool | None
    rewind: int = 0  # committed tokens that a lease can be asked to take back, as a draft model is
    prefilling: dict["BoundedLease", None] = field(default_factory=dict)  # oldest first


class BoundedLease(CellLease):
    """A lease that also holds window cells, or a state for each row, or both."""

    def __init__(
        self,
        request: Request,
        rows: Sequence[Row],
        cache: PrefixCache,
        pools: BoundedPools,
        regime_at: Callable[[int], int] | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        self._pools, self._windows = pools, pools.windows
        self._states = pools.states and RowStates(pools.states, pools.rewind)
        super().__init__(request, rows, cache, regime_at, disk)

    def _open(self) -> None:
        self._parts_at = 0  # where the prompt leaves the cached tokens
        self._leader: BoundedLease | None = None
        self._meeting, self._leader_was_at = 0, -1
        super()._open()
        self._marks = self._chosen_marks() if self._shares else set()
        if self._windows:
            self._windows.viewers.add(self)

    def reserve(self) -> bool:
        if not super().reserve() or (self._windows and not self._windows.can_admit(self)):
            return False
        if self._states:
            if not self._states.reserve(self.request.width):
                return False
            self._find_leader()
            self._pools.prefilling[self] = None
        return True

    def plan(self, budget: int, draft: Sequence[int]) -> int | None:
        budget = 0 if self._waits() else budget
        if not (windows := self._windows):
            return super().plan(budget, draft)
        cost = super().plan(min(budget, longest_chunk(windows.window)), draft)
        if cost and not windows.provide(self.planned_table[:, self.computed :].ravel()):
            self.planned = 0
            return None
        return cost

    def commit(self, moves: Sequence[Move]) -> None:
        start, was_in_prompt = self.computed, self.in_prompt
        self._advance(moves)
        if self._states:
            parents = [move.parent for move in moves]
            self._states.commit(self.computed, parents, len(self._table))
        if was_in_prompt:
            for mark in sorted(mark for mark in self._marks if start < mark <= self.computed):
                self._keep(mark)
            if not self.in_prompt:
                self._pools.prefilling.pop(self, None)
        if self._states:
            self._states.drop_plan()
        self._follow_regime(moves)

    @property
    def _only_counts(self) -> bool:
        return not self._states and super()._only_counts

    def close(self) -> None:
        self._publish_output()
        if self.computed == self._shared > 0:
            self._keep(self.computed)
        self._release()
        if self._states:
            self._states.unreserve()

    def _release(self) -> None:
        self._pools.prefilling.pop(self, None)
        if self._windows:
            self._windows.viewers.discard(self)
        if self._states:
            self._states.clear()
        self.computed = self._shared = 0
        super()._release()

    def _keep(self, position: int) -> None:
        """See that a later prompt can resume here. The cells up to here are the cache's."""
        cells = self._table[0, :position]
        if self._states and (state := self._states.snapshot(position, int(cells[-1]))):
            self._save_snapshot(state, position)
        if self._windows:
            self._windows.value(cells)

    def _save_snapshot(self, state: State, position: int) -> None:
        if self._saver and position > self.cached_tokens:
            self._saver.save_snapshot(state, self._tokens(position))

    def _resume(self, end: int) -> int:
        start = self.computed
        found = self._cache.peek(self._held, self._key, self._prompt[start:end])
        if not len(found):
            return start
        self._parts_at, cells = start + len(found), np.concatenate([self._table[0, :start], found])
        pools = [pool for pool in (self._windows, self._pools.states) if pool]
        ends = np.flatnonzero(np.all([pool.resumable(cells)[start:] for pool in pools], axis=0))
        if not len(ends):
            return start
        end = start + int(ends[-1]) + 1
        if self._states:
            self._states.resume(cells[:end])
        if self._windows:
            self._windows.value(cells[:end])
        return end

    def _chosen_marks(self) -> set[int]:
        """Templates drop old reasoning, so a chat's next prompt parts after the last message."""
        length, ends = len(self._prompt), self.request.message_ends
        certain, likely = {*ends[:1], *ends[-2:]}, {self._parts_at, length - 1}
        if self.pictures:  # another question may follow the same picture
            certain.add(self.pictures.end)
        if not ends or length - ends[-1] > OPENING:
            likely.add(length - OPENING)
        if self._states:  # windows are cached all along a prompt, while there is room
            spacing = max(LEAST_SPACING, length // REGULAR_MARKS)
            likely |= {*range(spacing, length - OPENING, spacing)}
        marks = [self.computed]
        for mark in sorted(certain | likely):
            if mark > marks[-1] + NEAR * (mark not in certain):
                marks.append(mark)
        return {*marks[1:]}

    def _find_leader(self) -> None:
        """Find a job that is computing the same tokens, and have it mark where the two part."""
        self._meeting, own = self.computed + NEAR, self._prompt[: self._reusable]
        for other in self._pools.prefilling:
            if other._key == self._key and other._shares and not other._leader:
                shared = common_length(own, other._prompt)
                if shared > max(self._meeting, other.computed):
                    self._leader, self._meeting = other, shared
        if self._leader:
            self._leader._marks.add(self._meeting)

    def _waits(self) -> bool:
        """Whether its leader is still on the way to that mark, and has moved since last asked."""
        if (leader := self._leader) is None:
            return False
        if leader.restoring and leader in self._pools.prefilling:
            return True
        if (
            leader in self._pools.prefilling
            and self._leader_was_at < leader.computed < self._meeting
        ):
            self._leader_was_at = leader.computed
            return True
        self._leader = None
        return False

    def in_window(self, margin: int | None = None) -> Ints:
        """[rows, tokens]: the cells that its next step sees, and so many before them."""
        assert self._windows
        margin = self._pools.rewind if margin is None else margin
        return self.planned_table[:, max(0, self.computed + 1 - self._windows.window - margin) :]

    @property
    def window_growth(self) -> int:
        assert self._windows
        window, left = self._windows.window, max(0, len(self._prompt) - self.computed)
        prompt = min(left, max(0, window - self.computed) + longest_chunk(window))
        slides = self.computed >= window and self.request.width == 1
        output = 1 if slides else self.reserved_output - self.rows[0].length
        return prompt + self.request.width * output

    def state_fields(self) -> list[tuple[int, ...]]:
        assert self._states
        start, end = self.computed, self.computed + self.planned
        marks = self._marks if self.in_prompt else ()
        return self._states.plan(start, min(end, self.known), end, marks)


def with_bounded(batch: Batch, leases: Sequence[BoundedLease], pools: BoundedPools) -> Batch:
    """A packed batch, with where its rows' window cells and states are."""
    if pools.states:
        fields = [row for lease in leases for row in lease.state_fields()]
        batch = replace(batch, states=np.array(fields, np.int32))
    if pools.windows:
        seen = [lease.in_window(margin=0) for lease in leases]
        table = pools.windows.look_up(np.concatenate([each.ravel() for each in seen]))
        lengths = [each.shape[1] for each in seen for _ in each]  # by span
        _, rows, _, keys = batch.spans.T
        starts = len(batch.table) + np.cumsum(lengths, dtype=np.int32) - keys
        windows = np.stack([pools.windows.look_up(batch.cells), starts.repeat(rows)], axis=1)
        batch = replace(batch, table=np.concatenate([batch.table, table]), windows=windows)
    return batch
