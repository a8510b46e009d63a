"""A lease for networks with windows or recurrent layers.

What such layers keep is bounded, and cannot be cut back to an earlier position. So a cached prefix
is of use only up to a place where all of it is still there. A lease sees to that at its *marks*:
the places where a later prompt is likely to part from its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..contracts import Ints, Move, Request, Row
from ..kernels.interface import Batch
from ..kernels.recurrent import NO_STATE
from .cells import NO_CELLS, PrefixCache, common_length
from .paged import CellLease
from .states import State, StatePool
from .windows import WindowPool

NEAR = 8  # tokens, which cost less to compute again than a snapshot does
OPENING = 16  # tokens: the most that a template is taken to add after the last message
LEAST_SPACING, REGULAR_MARKS = 512, 8
SPARE_STATES = 2  # that admission leaves for snapshots
LEAST_CHUNK = 1024  # a chunk takes window cells too, so it is no longer than this or the window
MARGIN = 128  # tokens before a mark's window, which let a prompt part a little earlier


def longest_chunk(window: int) -> int:
    return max(window, LEAST_CHUNK)


@dataclass(slots=True)
class BoundedPools:
    """What a backend's bounded leases share."""

    windows: WindowPool | None
    states: StatePool | None
    rewind: int = 0  # committed tokens that a lease can be asked to take back, as a draft model is
    prefilling: list["BoundedLease"] = field(default_factory=list)  # oldest first


class BoundedLease(CellLease):
    """A lease that also holds window cells, or a state for each row, or both."""

    def __init__(
        self,
        request: Request,
        rows: Sequence[Row],
        cache: PrefixCache,
        pools: BoundedPools,
        regime_at: Callable[[int], int] | None = None,
    ) -> None:
        self._pools, self._windows, self._states = pools, pools.windows, pools.states
        self._promised = 0
        super().__init__(request, rows, cache, regime_at)

    def _open(self) -> None:
        self._current = [State()]  # for each row of the table
        self._targets: list[int] = []  # for each planned row
        self._snapshots: dict[int, int] = {}  # planned: a state for each of some marks
        self._trail: dict[int, State] = {}  # by position, for rewinding
        self._marks: set[int] = set()
        self._cached_length = 0  # of the prompt, whether or not it can be resumed from
        self._leader: tuple[BoundedLease, int, int] | None = None
        super()._open()
        if self._windows:
            self._windows.viewers.add(self)
        if self._shares:
            self._choose_marks()

    def reserve(self) -> bool:
        if not super().reserve() or (self._windows and not self._windows.can_admit(self)):
            return False
        if states := self._states:
            wanted = 2 * self.request.width + self._pools.rewind  # each row reads one, writes one
            if not states.promise(wanted, leaving=SPARE_STATES * bool(states.promised)):
                return False
            self._promised = wanted
            self._find_leader()
            self._pools.prefilling.append(self)
        return True

    def plan(self, budget: int, draft: Sequence[int]) -> int | None:
        if self._leader and self._waits():
            budget = 0
        if self._windows:
            budget = min(budget, longest_chunk(self._windows.window))
        cost = super().plan(budget, draft)
        if cost and self._windows:
            planned = self._table[:, self.computed : self.computed + self.planned]
            if not self._windows.provide(planned.ravel()):
                self.planned = 0
                return None
        return cost

    def commit(self, moves: Sequence[Move]) -> None:
        start, certain = self.computed, min(self.computed + self.planned, self.known)
        snapshots, self._snapshots = self._snapshots, {}
        targets, self._targets = self._targets, []
        self._advance(moves)
        if self._states:
            self._continue_states([State(n, self.computed - certain) for n in targets], moves)
            self._keep_snapshots(snapshots, start)
        elif self._windows:
            for mark in sorted(mark for mark in self._marks if start < mark <= self.computed):
                self._value_window(mark)
        self._follow_regime(moves)

    def close(self) -> None:
        self._publish_output()
        if self._shares and self.computed == self._shared > 0:
            self._keep(self.computed, self._current[0])
        if self._windows:
            self._windows.viewers.discard(self)
        if states := self._states:
            states.promised -= self._promised
            self._promised = 0
            self._stop_leading()
        self._release()

    def _release(self) -> None:
        if states := self._states:
            self._drop_plan()
            for state in (*self._current, *self._trail.values()):
                states.release(state.number)
        self._current, self._trail = [State()], {}
        self.computed = self._shared = 0
        super()._release()

    # Resuming from the cache

    def _resumable(self, end: int) -> int:
        start, cache = self.computed, self._cache
        found = cache.peek(self._held, self._key, self._prompt[start:end])
        self._cached_length = max(self._cached_length, start + len(found))
        if not len(found):
            return start
        cells = np.concatenate([self._table[0, :start], found])
        pools = [pool for pool in (self._windows, self._states) if pool]
        ends = np.flatnonzero(np.all([pool.resumable(cells)[start:] for pool in pools], axis=0))
        if not len(ends):
            return start
        end = start + int(ends[-1]) + 1
        if states := self._states:
            state = states.resume(cells[:end])
            states.release(self._current[0].number)
            self._current = [state]
        return end

    def _choose_marks(self) -> None:
        """Templates drop old reasoning, so a chat's next prompt parts after the last message."""
        length, ends = len(self._prompt), self.request.message_ends
        certain = {*ends[:1], *ends[-2:]}
        likely = {self._cached_length, length - 1}
        if not ends or length - ends[-1] > OPENING:
            likely.add(length - OPENING)
        if self._states:  # windows are cached all along a prompt, while there is room
            spacing = max(LEAST_SPACING, length // REGULAR_MARKS)
            likely |= {*range(spacing, length - OPENING, spacing)}
        last = self.computed
        for mark in sorted(certain | likely):
            if mark > last + NEAR * (mark not in certain):
                self._marks.add(last := mark)

    def _find_leader(self) -> None:
        """Wait for a job that is computing the same tokens, and have it mark where they part."""
        best, own = self.computed + NEAR, self._prompt[: self._reusable]
        for other in self._pools.prefilling:
            if other._key == self._key and other._shares and not other._leader:
                shared = common_length(own, other._prompt)
                if shared > max(best, other.computed):
                    best, self._leader = shared, (other, shared, -1)
        if self._leader:
            self._leader[0]._marks.add(best)

    def _waits(self) -> bool:
        """Whether the leader is still on its way to the mark, and has moved since the last step."""
        assert self._leader
        leader, mark, last_seen = self._leader
        waits = leader in self._pools.prefilling and last_seen < leader.computed < mark
        self._leader = (leader, mark, leader.computed) if waits else None
        return waits

    def _stop_leading(self) -> None:
        if self in self._pools.prefilling:
            self._pools.prefilling.remove(self)

    def _keep(self, position: int, state: State) -> None:
        if self._states:
            self._states.keep(int(self._table[0, position - 1]), state)
        self._value_window(position)

    # Windows

    def in_window(self) -> Ints:
        assert self._windows
        first = max(0, self.computed + 1 - self._windows.window - self._pools.rewind)
        return self._table[:, first : self.computed + self.planned].ravel()

    @property
    def window_growth(self) -> int:
        assert self._windows
        window, left = self._windows.window, max(0, len(self._prompt) - self.computed)
        prompt = min(left, max(0, window - self.computed) + longest_chunk(window))
        full = self.computed >= window and self.request.width == 1
        output = 1 if full else self.reserved_output - self.rows[0].length
        return prompt + self.request.width * output

    def _value_window(self, position: int) -> None:
        if windows := self._windows:
            windows.value(self._table[0, max(0, position - windows.window - MARGIN) : position])

    def window_table(self) -> tuple[Ints, int]:
        """Each planned row's window cells, and the position of the first."""
        assert self._windows
        first = max(0, self.computed + 1 - self._windows.window)
        return self._windows.look_up(self.planned_table[:, first:]), first

    # States

    def state_fields(self) -> list[tuple[int, ...]]:
        """The rows of `Batch.states` for the planned work. It takes the states to be written."""
        states = self._states
        assert states
        self._drop_plan()  # of a step that failed
        count, start = self.planned, self.computed
        certain = min(count, self.known - start)
        self._targets = [states.take() for _ in range(self.planned_rows)]
        for mark in sorted(self._marks, reverse=True) if self.in_prompt else ():
            if start < mark < start + certain and states.promise(1):
                self._snapshots[mark] = states.take()
        fields: list[tuple[int, ...]] = []
        for source, target in zip(self._current, self._targets, strict=True):
            for before in range(count):
                drafted = before + 1 - certain
                own = target if drafted >= 0 else self._snapshots.get(start + before + 1, NO_STATE)
                fields.append((before, count, *source, own, max(drafted, 0)))
        return fields

    def _drop_plan(self) -> None:
        assert self._states
        for number in (*self._targets, *self._snapshots.values()):
            self._states.release(number)
        self._states.promised -= len(self._snapshots)
        self._targets, self._snapshots = [], {}

    def _continue_states(self, written: list[State], moves: Sequence[Move]) -> None:
        """Give each row of the table the state of its parent."""
        states, rewind = self._states, self._pools.rewind
        assert states
        old = [*self._current, *written]
        if len(written) == 1:
            self._current = written * len(self._table)
        elif written:
            self._current = [written[move.parent] for move in moves] or written
        elif self.computed in self._trail:
            self._current = [self._trail[self.computed]]
        for state in self._current:
            states.retain(state.number)
        if rewind:
            states.retain(self._current[0].number)
            kept = range(self.computed - rewind + 1, self.computed)
            old += [self._trail.pop(at) for at in [*self._trail] if at not in kept]
            self._trail[self.computed] = self._current[0]
        for state in old:
            states.release(state.number)

    def _keep_snapshots(self, snapshots: dict[int, int], start: int) -> None:
        for mark in sorted(snapshots):
            self._keep(mark, State(snapshots[mark]))
        self._snapshots = snapshots
        self._drop_plan()
        if self.computed in self._marks and self.computed > start:
            self._keep(self.computed, self._current[0])
        if start < len(self._prompt) <= self.computed:
            self._stop_leading()


def with_bounded(batch: Batch, leases: Sequence[BoundedLease], pools: BoundedPools) -> Batch:
    """A packed batch, with where its rows' window cells and states are."""
    if pools.states:
        fields = [row for lease in leases for row in lease.state_fields()]
        batch = replace(batch, states=np.array(fields, np.int32))
    if pools.windows:
        tables, starts, end = [batch.table], [NO_CELLS], len(batch.table)
        for lease in leases:
            table, first = lease.window_table()
            tables.append(table.ravel())
            starts.append(np.arange(end, end + table.size, table.shape[1], dtype=np.int32) - first)
            end += table.size
        of_rows = np.concatenate(starts).repeat(batch.spans[:, 1])
        windows = np.stack([pools.windows.look_up(batch.cells), of_rows], axis=1)
        batch = replace(batch, table=np.concatenate(tables), windows=windows)
    return batch
