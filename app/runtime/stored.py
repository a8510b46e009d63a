"""One lease's traffic with the disk: restoring its prompt, and saving what it computes."""

import logging
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from itertools import islice

import numpy as np

from ..contracts import Ints
from .cells import NO_CELLS, Labels, PrefixCache
from .disk import DiskCache, FileRange, Found, Kind, StoredPrefix
from .folder import Bytes, Contents
from .states import State

logger = logging.getLogger(__name__)

LEAST_TOKENS = 32  # fewer cost less to compute than a trip to the disk does
READ_AHEAD = 8  # files, which is also the most that are copied in between two steps
TakeCells = Callable[[int], Ints | None]  # gives so many of the lease's cells away, if it can


class Restorer:
    """What moves a prompt's files into the prefix cache, where its lease then finds them."""

    def __init__(
        self,
        disk: DiskCache,
        cache: PrefixCache,
        scope: Hashable,
        tokens: Labels,
        lookup: Future[Found],
    ) -> None:
        self._disk, self._cache = disk, cache
        self._windows, self._states = disk.windows, disk.states
        self._scope, self._tokens, self._lookup = scope, tokens, lookup
        self._parts: deque[FileRange] | None = None
        self._reads: dict[FileRange, Future[Contents | None]] = {}
        self._held = cache.root
        self._cells = NO_CELLS  # those up to the held node

    def advance(self, take_cells: TakeCells) -> bool:
        """Copy in what has been read, without waiting. Returns whether more is to come."""
        try:
            if self._lookup.done():
                return self._advance(take_cells) and not self._disk.stalled
        except Exception:
            logger.exception("A prefix was not restored")
            return False
        return not self._disk.stalled

    def close(self) -> None:
        self._cache.release(self._held)

    def _advance(self, take_cells: TakeCells) -> bool:
        if self._parts is None:
            self._parts = deque(self._lookup.result().parts)
        while self._parts:
            part = self._parts[0]
            self._hold(part.end)  # another job may have computed or restored it by now
            if part.kind != "cells" or len(self._cells) < part.end:
                if not ((read := self._reads.get(part)) and read.done()):
                    break
                if not ((contents := read.result()) and self._copy(part, contents, take_cells)):
                    return False
            self._reads.pop(self._parts.popleft(), None)
        for part in islice(self._parts, READ_AHEAD):
            if not (read := self._disk.read(part.name)):
                break
            self._reads[part] = read
        return bool(self._parts)

    def _hold(self, end: int) -> None:
        tokens = self._tokens[len(self._cells) : end]
        self._held, cells = self._cache.hold(self._held, self._scope, tokens)
        self._cells = np.concatenate([self._cells, cells])

    def _copy(self, part: FileRange, contents: Contents, take_cells: TakeCells) -> bool:
        if part.kind == "snapshot":
            return self._copy_snapshot(part.end, contents)
        tokens, have = self._tokens[part.start : part.end], len(self._cells)
        # Another process may have replaced the file since the lookup.
        if have < part.start or not np.array_equal(contents.labels[: len(tokens)], tokens):
            return False
        rows = contents.data.reshape(len(contents.labels), -1)[: len(tokens)]
        if part.kind == "windows":
            return self._copy_windows(part, rows)
        if (own := take_cells(part.end - have)) is None:
            return False
        try:
            self._disk.layers["cells"].scatter(own, rows[have - part.start :])
        except Exception:
            self._cache.pool.give_back(own)
            raise
        self._held, own = self._cache.insert(self._held, self._scope, tokens[-len(own) :], own)
        self._cells = np.concatenate([self._cells, own])
        return True

    def _copy_windows(self, part: FileRange, rows: Bytes) -> bool:
        assert self._windows
        layers, cells = self._disk.layers["windows"], self._cells[part.start : part.end]
        lacking = self._windows.look_up(cells) < 0
        if not self._windows.provide(cells[lacking]):
            return False
        try:
            layers.scatter(self._windows.look_up(cells[lacking]), rows[lacking])
        except Exception:
            self._windows.forget(cells[lacking])
            raise
        self._windows.value(self._cells[: part.end])
        return True

    def _copy_snapshot(self, position: int, contents: Contents) -> bool:
        """The state is taken from those that the lease was promised for its first step."""
        assert self._states
        state = State(self._states.take(), int(contents.labels[0]))
        try:
            entry = np.array([state.number], np.int32)
            self._disk.state_layers(state.replayed).scatter(entry, contents.data[None])
            self._states.keep(int(self._cells[position - 1]), state)
        finally:
            self._states.release(state.number)
        return True


class Saver:
    """What hands a lease's cells to the disk, a span at a time, as soon as they are computed."""

    def __init__(self, disk: DiskCache, history: Callable[[Labels], StoredPrefix]) -> None:
        self._disk, self._windows, self._history = disk, disk.windows, history
        self._saved = dict.fromkeys(disk.layers, 0)  # positions that are on disk, or on their way
        self.lookup: Future[Found] | None = None  # the lease's, until it has been heeded

    def skip(self, start: int, end: int) -> None:
        """Take it that whoever put these positions in the prefix cache has saved them."""
        for kind, saved in self._saved.items():
            if saved >= start - start % self._disk.span:
                self._saved[kind] = max(saved, end)

    def save(self, cells: Ints, tokens: Callable[[int], Labels], last: bool = False) -> None:
        """Save the whole spans of these cells, and at `last` the rest. `tokens` takes a length."""
        if self.lookup and self.lookup.done():  # the disk may have lost what the cache still has
            if not (self.lookup.cancelled() or self.lookup.exception()):
                self._saved["cells"] = min(self._saved["cells"], self.lookup.result().cells)
            self.lookup = None
        span = self._disk.span
        end = len(cells) if last and len(cells) >= LEAST_TOKENS else len(cells) // span * span
        for kind in self._saved:
            while (saved := self._saved[kind]) < end:
                start = saved - saved % span
                stop = min(start + span, end)
                if not self._save(kind, cells[start:stop], tokens(stop)):
                    return
                self._saved[kind] = stop

    def save_snapshot(self, state: State, tokens: Labels) -> None:
        if len(tokens) >= LEAST_TOKENS:
            layers, entry = self._disk.state_layers(state.replayed), np.array([state.number])
            write = partial(self._history(tokens).add_snapshot, state.replayed)
            self._disk.save(layers, entry, write)

    def _save(self, kind: Kind, cells: Ints, tokens: Labels) -> bool:
        if self._windows and kind == "windows":
            cells = self._windows.look_up(cells)
            if cells.min() < 0:  # swept while the queue was full, or never restored
                return True
        write = partial(self._history(tokens).add_extent, kind)
        return self._disk.save(self._disk.layers[kind], cells, write)
