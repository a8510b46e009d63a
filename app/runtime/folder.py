"""The files under PREFIX_CACHE_DIR: their format, their size limit, and their erasure.

A file is a checksum, a count, so many int64 *labels*, and then bytes. Several processes may share
the folder. Whoever adds or erases files holds its lock, so one temporary name serves them all.
"""

import hashlib
import logging
import os
import re
import shutil
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ..errors import UnavailableError
from .cells import NO_LABELS, Labels

logger = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]
LOCK_SECONDS = 10
SLACK = 0.1  # of the limit: what one process writes between two looks at the whole folder
_HEADER = struct.Struct("<II")
_UNSOUND = (OSError, ValueError, struct.error)
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.kv")


class Contents(NamedTuple):
    """What a sound file holds."""

    labels: Labels
    data: Bytes


def _tag(owner: str) -> str:
    return hashlib.sha256(repr(owner).encode()).hexdigest()[:16]


def file_name(owner: str, digest: str) -> str:
    return f"{_tag(owner)}-{digest[:32]}.kv"


def _checksum(name: str, contents: Contents) -> int:
    """Of the name too, so that a file is sound under no other."""
    head = zlib.crc32(name.encode() + contents.labels.tobytes())
    return zlib.crc32(contents.data.data, head)


class Folder:
    """Our own folder within PREFIX_CACHE_DIR. Only `erase` tells its caller of a failure."""

    def __init__(self, parent: Path, limit: int) -> None:
        self.path, self._limit = parent.absolute() / "tokenmill-prefixes", limit
        self._temporary = self.path / "writing.tmp"
        self._allowance = 0  # bytes that may be written before the next look
        self._failing = False

    def labels(self, name: str, most: int) -> Labels:
        """A file's first labels, unchecked. A missing file has none."""
        with suppress(*_UNSOUND), (self.path / name).open("rb", 0) as file:
            head = file.read(_HEADER.size + 8 * most)
            count = min(most, _HEADER.unpack_from(head)[1])
            return np.frombuffer(head, np.int64, count, _HEADER.size)
        return NO_LABELS

    def read(self, name: str) -> Contents | None:
        """None if the file is missing or damaged. The next write replaces a damaged one."""
        with suppress(*_UNSOUND), (self.path / name).open("rb") as file:
            checksum, count = _HEADER.unpack(file.read(_HEADER.size))
            size = os.fstat(file.fileno()).st_size - _HEADER.size - 8 * count
            data = np.empty(size, np.uint8)  # by itself, so that it is aligned
            contents = Contents(np.frombuffer(file.read(8 * count), np.int64), data)
            if file.readinto(data.data) == size and _checksum(name, contents) == checksum:
                return contents
        return None

    def touch(self, name: str, used: int) -> None:
        """Set the time, in nanoseconds, by which the least recently used files go first."""
        with suppress(OSError):
            os.utime(self.path / name, ns=(used, used))

    def write(self, owner: str, name: str, contents: Contents, arrived: int) -> None:
        """Add a file, unless its owner's prefixes were erased since its request `arrived`."""
        header = _HEADER.pack(_checksum(name, contents), len(contents.labels))
        parts = header, contents.labels.tobytes(), contents.data.data
        with self._reporting(), self._locked():
            with suppress(FileNotFoundError):
                if self._erasure(owner).stat().st_mtime_ns >= arrived:
                    return
            if self._make_room(sum(map(len, parts))):
                self._temporary.touch(0o600, exist_ok=False)
                with self._temporary.open("wb") as file:
                    file.writelines(parts)
                self._temporary.replace(self.path / name)  # the checksum stands in for a sync
                self._failing = False

    def tidy(self) -> None:
        """Make the folder, remove what a kill left, and apply the limit."""
        with self._reporting(), self._locked():
            self._make_room(1)

    def erase(self, owner: str) -> None:
        """Delete an owner's files, of every model, and bar those of requests that have begun."""
        try:
            with self._locked():
                for entry in self._files(owner):
                    Path(entry).unlink(missing_ok=True)
                self._erasure(owner).touch(0o600)
                os.utime(self._erasure(owner), ns=(now := time.time_ns(), now))
        except OSError as error:
            logger.warning("Erasing prefixes in %s failed: %s", self.path, error)
            # Where nothing can be written, there may be nothing to erase either.
            with suppress(OSError):
                if not (isinstance(error, TimeoutError) or self._files(owner)):
                    return
            raise UnavailableError("the cached prefixes were not erased; try again") from error

    def _erasure(self, owner: str) -> Path:
        """An empty file, whose time is that of the owner's last erasure."""
        return self.path / f"{_tag(owner)}.erased"

    def _files(self, owner: str | None = None) -> list[os.DirEntry[str]]:
        if not self.path.is_dir():
            return []
        start = "" if owner is None else _tag(owner)
        with os.scandir(self.path) as entries:
            named = [x for x in entries if x.name.startswith(start) and _OURS.fullmatch(x.name)]
        return [entry for entry in named if entry.is_file(follow_symlinks=False)]

    def _make_room(self, size: int) -> bool:
        """Evict until so many bytes fit. Half of the disk's room is always left to others."""
        if size > self._allowance:
            files = sorted((x.stat().st_mtime_ns, x.stat().st_size, x.path) for x in self._files())
            total = sum(taken for _, taken, _ in files)
            limit = min(self._limit, (total + shutil.disk_usage(self.path).free) // 2)
            wanted = max(size * (size <= limit), int(SLACK * limit))
            for _, taken, path in files:
                if total + wanted > limit:
                    Path(path).unlink(missing_ok=True)
                    total -= taken
            self._allowance = wanted
        fits = size <= self._allowance
        self._allowance -= size * fits
        return fits

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self.path / "lock", LOCK_SECONDS, 0o600):
            self._temporary.unlink(missing_ok=True)
            try:
                yield
            finally:
                self._temporary.unlink(missing_ok=True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._failing:
                logger.warning("Prefixes are not being saved in %s: %s", self.path, error)
            self._failing = True
