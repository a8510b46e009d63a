"""`tokenmill serve`, which on SIGUSR1 logs the bytes that it has allocated and not freed.

Only that figure shows a leak. A process's size also has the gaps between its objects, which grow
for as long as new peaks of load come. It needs glibc 2.33 or later.
"""

import ctypes
import gc
import itertools
import signal
import sys

from tokenmill.cli import main

SMALL_OBJECT_BYTES = 64  # typical of those in Python's own allocator, which only counts them
_COUNTERS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_readings = itertools.count()


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _COUNTERS.split()]


def log_live_bytes(*_: object) -> None:
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    live = heap.uordblks + heap.hblkhd + SMALL_OBJECT_BYTES * sys.getallocatedblocks()
    print(f"Live bytes at reading {next(_readings)}: {live}.", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, log_live_bytes)
    main()
