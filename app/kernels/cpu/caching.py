"""The cache of compiled kernels: one copy for each processor and version of this package."""

import hashlib
import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock, Timeout
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

logger = logging.getLogger(__name__)

PATIENCE = 120  # seconds, with another process that is compiling the same function


class Native:
    """A function that is compiled by itself. Its `__qualname__` names its files, so it is unique.

    It is a C function, or else one with `parallel` loops for Python to call. Only the latter may
    lack a signature, and is then compiled at its first call.
    """

    def __init__(
        self, function: Callable[..., None], signature: Any, parallel: bool = False
    ) -> None:
        self.name = function.__qualname__
        self._function, self._signature, self._parallel = function, signature, parallel
        self._loaded: Any = None  # which owns the code at its address

    @property
    def address(self) -> int:
        return int(self.load().address)

    @property
    def is_missing(self) -> bool:
        """Whether it has to be compiled, and the cache would then keep it."""
        return self._loaded is None and bool(self._cache and self._cache.lacks(self._signature))

    def load(self) -> Any:
        if self._loaded is None:
            with self._claim(PATIENCE) if self.is_missing else nullcontext():
                self._compile()
        return self._loaded

    def compile_unless_claimed(self) -> None:
        with self._claim(0) as ours:
            if ours and self.is_missing:
                self._compile()

    @cached_property
    def _cache(self) -> "_HealingCache | None":
        try:
            return _HealingCache(self._function)  # what `cache=True` makes, with our class
        except RuntimeError:  # no folder for it is writable
            return None

    @contextmanager
    def _claim(self, seconds: float) -> Iterator[bool]:
        """Keep other processes from compiling it too. Yields False if one of them still is."""
        with ExitStack() as stack:
            ours = True
            try:
                if self._cache:
                    path = Path(self._cache.cache_path, f"{self.name}.lock")
                    stack.enter_context(FileLock(path, seconds))
            except Timeout:
                ours = False
            except (OSError, NotImplementedError):  # at worst, two then do the same work
                pass
            yield ours

    def _compile(self) -> None:
        signature = self._signature
        if self._parallel:
            result: Any = numba.njit(self._function, nogil=True, parallel=True)
        else:
            types = signature.args, signature.return_type
            result = CFunc(self._function, types, {}, {"error_model": "numpy"})
        result._cache = self._cache or result._cache
        if not self._parallel:
            result.compile()
        elif signature:
            result.compile(signature)
            result.disable_compile()  # so that no request waits for another signature
        self._loaded = self._loaded or result


@cache
def announce() -> None:
    logger.info("Compiling the CPU kernels; later starts skip this")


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

    def lacks(self, signature: Any) -> bool:
        key = self._index_key(signature, cpu_target.target_context.codegen())
        try:
            return bool(signature) and key not in self._cache_file._load_index()
        except Exception:  # loading it will report the damage, and mend it
            return False

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports all that it can compile. Stored code needs only this.
        rtsys.initialize(context)
        try:
            if (result := self._load_overload(signature, context)) is None:
                announce()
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
