"""Processes that compile kernels beside this one, since Numba compiles one at a time in each.

They share nothing but the cache and its locks. Each is given the whole list, and passes over what
another has taken. This process compiles whatever they leave, so their failure costs only time.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress

import numba

from ...machine import free_memory
from .caching import Native, announce

ROOM = 2 << 30  # of free memory, for each: it takes a tenth of that, and the model needs the rest
WORTH_A_PROCESS = 3  # kernels; fewer are compiled before it would have started

_running: set["subprocess.Popen[bytes]"] = set()


def compile_beside(functions: Iterable[Native], cores: int) -> list["subprocess.Popen[bytes]"]:
    """Start to compile those that are missing, in this order, on the cores beside our own."""
    names = [each.name for each in functions if each.is_missing]
    if len(names) < WORTH_A_PROCESS or getattr(sys, "frozen", False):  # that has no interpreter
        return []
    announce()
    # Not `multiprocessing`, whose processes would run the program's main module again.
    program = f"import sys; sys.path = {[*map(str, sys.path)]!a}; "
    program += f"import {__package__}.catalog as catalog; catalog.assist({names!a})"
    variables = os.environ | {"NUMBA_CACHE_DIR": numba.config.CACHE_DIR}
    started = []
    with suppress(OSError):
        for _ in range(min(cores - 1 - len(_running), len(names), free_memory() // ROOM)):
            process = subprocess.Popen(
                [sys.executable or "", "-c", program],
                stdin=subprocess.PIPE,  # by whose end it sees ours
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=variables,
            )
            started.append(process)
            _running.add(process)
            threading.Thread(target=_reap, args=[process], name="compiler", daemon=True).start()
    return started


def compile_all(functions: Iterable[Native], cores: int) -> None:
    """Compile those that are missing, on so many cores, and load them."""
    missing = [each for each in dict.fromkeys(functions) if each.is_missing]
    started = compile_beside(missing, cores)
    try:
        for each in missing:
            each.compile_unless_claimed()
        for each in missing:
            each.load()
    finally:
        for process in started:
            process.kill()


def _reap(process: "subprocess.Popen[bytes]") -> None:
    process.wait()
    _running.discard(process)
    assert process.stdin
    process.stdin.close()
