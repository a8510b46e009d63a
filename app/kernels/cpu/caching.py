"""The cache of compiled kernels: one copy for each processor and version of this package."""

import hashlib
import logging
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

logger = logging.getLogger(__name__)

Function = Callable[..., None]
_CALLBACKS: list[Any] = []  # each owns the code at its address


@cache  # so that a process loads each once, however many models it has
def compiled(define: Callable[[int], Function]) -> Function:
    """Compile the function that `define(version)` gives. It must refer to `version`, never 0.

    Numba's cache notices changes to a function's file and closure, but not to what it calls.
    """
    return cached(define(_version()))


def callback(define: Callable[[int], Function], name: str, signature: Any) -> int:
    """As `compiled`, for a C function that has a cache of this name. Returns its address."""
    function = define(_version())
    function.__qualname__ = re.sub(r"\W", "_", name)  # which names its files
    result: Any = CFunc(function, (signature.args, signature.return_type), {}, {})
    with suppress(RuntimeError):
        result._cache = _HealingCache(function)
    result.compile()
    _CALLBACKS.append(result)
    return int(result.address)


@cache
def _version() -> int:
    folder = Path(__file__).parent
    paths = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])  # those have constants
    sources = b"".join(path.read_bytes() for path in paths)
    return int.from_bytes(hashlib.sha256(sources).digest()[:7], "big") + 1


def cached(function: Function) -> Function:
    result: Any = numba.njit(function, nogil=True, parallel=True)
    with suppress(RuntimeError):  # no folder for the cache is writable
        result._cache = _HealingCache(function)  # what `cache=True` does, with our class
    return result  # type: ignore[no-any-return]


def _checksum(data: bytes) -> bytes:
    """Of the target too: processes that share a cache can leave one's code under another's key."""
    target = repr((cpu_target.target_context.codegen().magic_tuple(), _version()))
    return hashlib.sha256(target.encode() + data).digest()


class _Checksummed(CompileResultCacheImpl):
    """Cache entries with a checksum, since damaged machine code would crash the process."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        data = dumps(super().reduce(result))
        return _checksum(data), data

    def rebuild(self, context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, data = entry
        if _checksum(data) != checksum:
            raise ValueError("wrong checksum")
        return super().rebuild(context, pickle.loads(data))


class _HealingCache(FunctionCache):
    """A cache whose failures cost a compilation, and nothing more."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if (result := super().load_overload(signature, context)) is None:
                name = self._py_func.__qualname__.rpartition(".")[2]
                logger.info("Compiling CPU kernels (%s); later starts skip this", name)
            return result
        except Exception as error:
            logger.warning("Compiling again: %s is damaged (%r)", self.cache_path, error)
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except Exception as error:
            logger.warning("The kernels were not saved in %s (%r)", self.cache_path, error)
