"""The pretend device's state: what it is, what it holds and what has been asked of it."""

import threading
import time
import weakref
from collections import Counter, deque
from contextlib import contextmanager

import torch


class Stream:
    """The card's queue of work, as the host sees it: when it will be done, and its open copies."""

    def __init__(self, step_seconds):
        self._step_seconds, self._lock = step_seconds, threading.Lock()
        self._free_at = self._worked = 0.0
        self._last_look = time.perf_counter(), 0.0
        self._copies, self._ended = deque(), 0  # what ends each open copy; how many have ended

    def run_step(self):
        self._free_at = max(self._free_at, time.perf_counter()) + self._step_seconds
        self._worked += self._step_seconds

    def busy_share(self):
        """Of the time since it was last asked."""
        (then, before), now = self._last_look, time.perf_counter()
        self._last_look = now, self._worked - max(0, self._free_at - now)
        return (self._last_look[1] - before) / (now - then)

    def start_copy(self, end):
        self._copies.append(end)

    def mark(self):
        with self._lock:
            return self._free_at, self._ended + len(self._copies)

    def wait(self, mark=None):
        """Wait for all work up to a mark. Copies end no sooner, which is the worst that can be."""
        moment, copies = mark or self.mark()
        if (left := moment - time.perf_counter()) > 0:
            time.sleep(left)
        with self._lock:
            while self._ended < copies:
                self._ended += 1
                self._copies.popleft()()


class Card:
    def __init__(self, computes=True, capability=(8, 0), gigabytes=2.0, step_ms=0, tokens=2):
        """A pass takes `step_ms`. If nothing is computed, results are token ids below `tokens`."""
        self.stream, self.tokens = Stream(step_ms / 1000), tokens
        self.computes, self.capability, self.total = computes, capability, int(gigabytes * 1e9)
        self.inner_device = "cpu" if computes else "meta"
        self.dead = False
        self.used = self.reserved = 0  # as torch's allocator, it keeps what it has once had
        # Launches (eager, graphed), replays, captures, compilations, uploads and read-backs.
        self.counts = Counter()
        self.launched = Counter()  # by name
        self.compiled = {}  # Triton's kernels, by hash
        self._storages = set()
        self._thread = threading.local()

    def check_alive(self):
        if self.dead:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def hold(self, tensor):
        """Charge for a tensor's storage for as long as that lives."""
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key in self._storages:
            return
        if self.used + size > self.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self._storages.add(key)
        self.used += size
        self.reserved = max(self.reserved, self.used)
        weakref.finalize(storage, self._release, key, size)

    def _release(self, key, size):
        self._storages.remove(key)
        self.used -= size

    @property
    def tape(self):
        """The launches of the graph that this thread is capturing, if it is."""
        return getattr(self._thread, "tape", None)

    @tape.setter
    def tape(self, launches):
        self._thread.tape = launches

    def launch(self, name, work):
        """Do some work on the device, or record it if a graph is being captured."""
        self.check_alive()
        if self.tape is not None:
            self.tape.append((name, work if self.computes else None))
            return
        self.counts["eager"] += 1
        self.launched[name] += 1
        if self.computes:
            work()

    def transfer(self, *kinds):
        self.check_alive()
        if self.tape is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.counts.update(kinds)


_cards = [Card()]


def current():
    return _cards[-1]


@contextmanager
def inserted(**kind):
    """A new card in place of the present one."""
    _cards.append(Card(**kind))
    try:
        yield current()
    finally:
        _cards.pop()
