"""Compiles the functions that Python calls, once for each processor and version of this package."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numba

Function = Callable[..., None]


def compiled(define: Callable[[int], Function]) -> Function:
    """Compile the function that `define(version)` gives. It must refer to `version`, never 0.

    Numba's cache notices changes to a function's file and closure, but not to what it calls.
    """
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    function = define(int.from_bytes(hashlib.sha256(sources).digest()[:7], "big") + 1)
    result: Function
    try:
        result = numba.njit(function, nogil=True, parallel=True, cache=True)
    except RuntimeError:  # no folder for the cache is writable
        result = numba.njit(function, nogil=True, parallel=True)
    return result
