"""The prefix cache on disk: which files hold a history's KV, and the threads that move them.

An *extent* is a file with the cells of some consecutive tokens, which are its labels. It is named
after the history up to its first token, and so is an edge of a radix tree: where a prompt leaves
one extent, the next token names the next. None is ever split, so a chat adds only its new tokens.
None crosses a multiple of `span`, so a walk can start at any such place.

Window cells have extents of their own. A snapshot is named after the history that it follows.
"""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ..contracts import CacheCosts, Ints, Request
from ..models.network import Network
from .cells import Labels, common_length
from .folder import Bytes, Contents, Folder, file_name
from .states import StatePool
from .windows import WindowPool

logger = logging.getLogger(__name__)

Kind = Literal["cells", "windows", "snapshot"]
Result = TypeVar("Result")
EXTENT_BYTES, LONGEST_SPAN = 4 << 20, 256
QUEUED_BYTES = 512 << 20  # that wait to be written. Beyond them, a job puts its saving off
QUEUED_READS = 32  # files that are being read, or wait to be copied into the pools
STALLED_SECONDS = 5  # of one read, after which jobs compute rather than wait
_HASHED_TOKENS = 1024


class Layers:
    """Caches of the shape [heads, entries, ...], seen as one row of bytes for each entry."""

    def __init__(self, caches: Sequence[Tensor]) -> None:
        flat = [each.flatten(2) for each in caches]
        # torch copies one element at a time, so they are made as wide as they can be.
        size = math.gcd(8, *(n * x.itemsize for x in flat for n in (x.shape[2], *x.stride()[:2])))
        self._word = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size]
        self._caches = [each.view(self._word) for each in flat]
        self._edges = [0, *accumulate(len(each) * each.shape[2] for each in self._caches)]

    def gather(self, entries: Ints) -> Bytes:
        if not self._caches:
            return np.empty((len(entries), 0), np.uint8)
        index = torch.from_numpy(entries.astype(np.int64)).to(self._caches[0].device)
        parts = [each.transpose(0, 1).index_select(0, index).flatten(1) for each in self._caches]
        return torch.cat(parts, dim=1).cpu().numpy().view(np.uint8)

    @torch.inference_mode()
    def scatter(self, entries: Ints, rows: Bytes) -> None:
        if not (self._caches and len(entries)):
            return
        sent = torch.from_numpy(entries.astype(np.int64)), torch.from_numpy(rows).view(self._word)
        device, both = self._caches[0].device, (*sent, *self._caches)
        # On a CPU, numpy takes a third less time, since it copies whole cells.
        operands: list[Any] = [x.numpy() if device.type == "cpu" else x.to(device) for x in both]
        index, words, *caches = operands
        for cache, (start, end) in zip(caches, pairwise(self._edges), strict=True):
            cache[:, index] = words[:, start:end].reshape(len(rows), len(cache), -1).swapaxes(0, 1)


class FileRange(NamedTuple):
    """The positions of a history that one file has. A snapshot's start is its end."""

    kind: Kind
    name: str
    start: int
    end: int


class Found(NamedTuple):
    """What the disk has of a prompt."""

    cells: int  # for so many of its first tokens
    parts: list[FileRange]  # to read, in order, so that a job can resume as late as possible


class StoredPrefix:
    """Some tokens of one request, and their files. It is for the disk's threads."""

    def __init__(self, disk: "DiskCache", request: Request, regime: int, tokens: Labels) -> None:
        self._disk, self._folder, self._owner = disk, disk.folder, request.owner
        self._tokens = tokens
        self._arrived = time.time_ns() - int(1e9 * (time.monotonic() - request.arrived))
        scope = repr((disk.fingerprint, disk.span, request.cache_key, regime))
        self._hashes = [hashlib.sha256(hashlib.sha256(scope.encode()).digest())]

    def find(self, computed: int) -> Found:
        """Find how a job that has so many of these tokens can skip more of them."""
        span, costs = self._disk.span, self._disk.costs
        cells = self._walk("cells", 0, len(self._tokens))
        end = found = cells[-1].end if cells else 0
        while end > computed:
            parts = [part for part in cells if part.end > computed and part.start < end]
            if costs.window:
                first = max(computed, end + 1 - costs.window)
                windows = self._walk("windows", first - first % span, end)
                if (reached := windows[-1].end if windows else first - first % span) < end:
                    end = reached
                    continue
                parts += [part for part in windows if part.end > first]
            if costs.state:
                if (snapshot := self._last_snapshot(computed, end)) < end:
                    end = snapshot
                    continue
                parts.append(FileRange("snapshot", self._name("snapshot", end), end, end))
            return Found(found, [part._replace(end=min(part.end, end)) for part in parts])
        return Found(found, [])

    def add_extent(self, kind: Kind, rows: Bytes) -> None:
        """Write what the disk lacks of the last tokens' rows, which start at a multiple of span."""
        first, end = len(self._tokens) - len(rows), len(self._tokens)
        known = self._walk(kind, first, end, checked=True)
        if (start := known[-1].end if known else first) < end:
            contents = Contents(self._tokens[start:], rows[start - first :].ravel())
            self._write(self._name(kind, start + 1), contents, start)

    def add_snapshot(self, replayed: int, row: Bytes) -> None:
        if not self._folder.read(name := self._name("snapshot", len(self._tokens))):
            self._write(name, Contents(np.array([replayed], np.int64), row[0]), len(self._tokens))

    def _walk(self, kind: Kind, start: int, end: int, checked: bool = False) -> list[FileRange]:
        parts = []
        while start < end:
            name = self._name(kind, start + 1)
            labels = self._folder.labels(name, self._disk.span - start % self._disk.span)
            shared = common_length(labels, self._tokens[start:end])
            if not shared or (checked and not self._folder.read(name)):
                break
            self._touch(name, start)
            parts.append(FileRange(kind, name, start, start := start + shared))
        return parts

    def _last_snapshot(self, after: int, end: int) -> int:
        """Trying a place costs far less than computing its token, which is the alternative."""
        for position in range(end, after, -1):
            if len(self._folder.labels(name := self._name("snapshot", position), 1)):
                self._touch(name, position)
                return position
        return after

    def _write(self, name: str, contents: Contents, position: int) -> None:
        self._folder.write(self._owner, name, contents, self._arrived)
        self._touch(name, position)

    def _touch(self, name: str, position: int) -> None:
        """A history's later files count as older, since they are of no use without the earlier."""
        self._folder.touch(name, self._arrived - 1000 * position)

    def _name(self, kind: Kind, length: int) -> str:
        whole = length // _HASHED_TOKENS
        for done in range(len(self._hashes) - 1, whole):
            self._hashes.append(digest := self._hashes[-1].copy())
            digest.update(self._tokens[done * _HASHED_TOKENS :][:_HASHED_TOKENS].tobytes())
        digest = self._hashes[whole].copy()
        digest.update(self._tokens[whole * _HASHED_TOKENS : length].tobytes() + kind[0].encode())
        return file_name(self._owner, digest.hexdigest())


class DiskCache:
    """One model's use of the folder, with a thread that reads and one that writes.

    Those two see only bytes. The engine's thread copies between them and the pools, a few files at
    a time, so no cell is ever held for another thread.
    """

    def __init__(
        self,
        folder: Folder,
        fingerprint: str,
        network: Network,
        costs: CacheCosts,
        windows: WindowPool | None,
        states: StatePool | None,
    ) -> None:
        self.windows, self.states = windows, states
        self.folder, self.fingerprint, self.costs = folder, fingerprint, costs
        # A span fits in a window, so its window cells are all there when its last is computed.
        by_size = max(1, EXTENT_BYTES // max(costs.cell, costs.window_cell, 1))
        self.span = min(by_size, LONGEST_SPAN, costs.window or LONGEST_SPAN)
        self.layers: dict[Kind, Layers] = {"cells": Layers(network.caches(windowed=False))}
        if costs.window:
            self.layers["windows"] = Layers(network.caches(windowed=True))
        self._network = network
        self._reader = ThreadPoolExecutor(1, "prefix-reader")
        self._writer = ThreadPoolExecutor(1, "prefix-writer")
        self._reads: WeakValueDictionary[str, Future[Contents | None]] = WeakValueDictionary()
        self._reading_since = math.inf
        self._queued = self._written = 0  # bytes; each count has one thread that changes it
        self._writer.submit(folder.tidy)

    def state_layers(self, replayed: int) -> Layers:
        return Layers([each.transpose(0, 1) for each in self._network.states(replayed)])

    @property
    def stalled(self) -> bool:
        return time.monotonic() - self._reading_since > STALLED_SECONDS

    def find(self, history: StoredPrefix, computed: int) -> Future[Found] | None:
        with suppress(RuntimeError):  # the interpreter is ending
            if not self.stalled:
                return self._reader.submit(self._timed, partial(history.find, computed))
        return None

    def read(self, name: str) -> Future[Contents | None] | None:
        """Start a read, unless too many are held. Jobs that want one file share its read."""
        if (read := self._reads.get(name)) is None and len(self._reads) < QUEUED_READS:
            read = self._reader.submit(self._timed, partial(self.folder.read, name))
            self._reads[name] = read
        return read

    def save(self, layers: Layers, entries: Ints, write: Callable[[Bytes], None]) -> bool:
        """Copy entries out of a pool, and queue their writing. False if there is no room now."""
        if self._queued - self._written < QUEUED_BYTES:
            with suppress(RuntimeError):  # the device is out of memory, or the interpreter ends
                rows = layers.gather(entries)
                self._writer.submit(self._write, write, rows)
                self._queued += rows.nbytes + 1024
                return True
        return False

    def close(self) -> None:
        """Finish the queued writes."""
        self._reader.shutdown(wait=False, cancel_futures=True)
        self._writer.shutdown()

    def _timed(self, work: Callable[[], Result]) -> Result:
        self._reading_since = time.monotonic()
        try:
            return work()
        finally:
            self._reading_since = math.inf

    def _write(self, write: Callable[[Bytes], None], rows: Bytes) -> None:
        try:
            write(rows)
        except Exception:
            logger.exception("A prefix was not saved")
        self._written += rows.nbytes + 1024
