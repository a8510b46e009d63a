"""What this process may use of the host: containers see all of it but are allowed less."""

import ctypes
import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(*paths: Path) -> list[int]:
    """The limits in these files; none if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def usable_cores(cgroup: Path = CGROUP) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    quota = _numbers(cgroup / "cpu.max") or _numbers(
        cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    )
    return min(cores, max(1, math.floor(quota[0] / quota[1]))) if quota else cores


def free_memory(cgroup: Path = CGROUP) -> int:
    """Bytes. A cgroup's own usage counts reclaimable file pages, so ours is subtracted instead."""
    available: int = psutil.virtual_memory().available
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    used: int = psutil.Process().memory_info().rss
    return min(available, limit[0] - used) if limit else available


def release_memory() -> None:
    """Give back what a dropped model took. Both torch and glibc would keep it for later use."""
    release_garbage()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def release_garbage() -> None:
    """Free all unreachable objects, and give the system their pages."""
    gc.collect()
    trim_heap()


@contextmanager
def collector_paused() -> Iterator[None]:
    """For large imports, whose objects all stay, so that looking through them is a waste."""
    if was_enabled := gc.isenabled():
        gc.disable()
    modules = len(sys.modules)
    try:
        yield
    finally:
        # The count walks through every frozen object, so it is taken only after an import.
        if len(sys.modules) > modules and not gc.get_freeze_count():
            gc.freeze()  # this makes them old, without a look at any
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def trim_heap() -> None:
    """Give the system the pages that glibc keeps of what was freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
