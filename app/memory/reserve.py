"""Disk space that is set aside, so that a memory can still be deleted when the disk is full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_BLOCK = 1 << 20


class Reserve:
    """A file beside a SQLite store. Deleting needs room, since it goes through the store's log."""

    def __init__(self, store: Path, size: int) -> None:
        self._path, self._size = store.with_name(f"{store.name}-reserve"), size

    def release_if_needed(self) -> None:
        with suppress(OSError):
            if self._free() < self._size:
                self._path.unlink()

    def restore(self) -> None:
        """Make the file again, but never from more than half of the space that is left."""
        with suppress(OSError), self._path.open("ab") as file:
            have = file.tell()
            wanted = min(self._size, (self._free() + have) // 2)
            block = os.urandom(_BLOCK)  # zeros would take no room on a disk that compresses
            for _ in range((wanted - have) // _BLOCK):
                file.write(block)

    def _free(self) -> int:
        return shutil.disk_usage(self._path.parent).free
