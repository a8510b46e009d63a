"""The cache of compiled kernels: one copy for each processor and version of this package."""

import hashlib
import logging
import pickle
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
def compiled(function: Function) -> Function:
    """A function with parallel loops, for Python to call."""
    result: Any = numba.njit(function, nogil=True, parallel=True)
    with suppress(RuntimeError):  # no folder for the cache is writable
        result._cache = _HealingCache(function)  # what `cache=True` does, with our class
    return result  # type: ignore[no-any-return]


def callback(function: Function, signature: Any) -> int:
    """The address of a C function. Its `__qualname__` must be its own, since it names its files."""
    result: Any = CFunc(
        function, (signature.args, signature.return_type), {}, {"error_model": "numpy"}
    )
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
    return int.from_bytes(hashlib.sha256(sources).digest()[:7], "big")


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

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba's own key notices changes to a function, but not to what it calls."""
        return signature, codegen.magic_tuple(), _version()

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
