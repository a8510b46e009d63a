"""The output file: one line for each row, in order, so that the file itself says how far it got."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from ..errors import DatasetError
from .rows import Row

_ADDED = ("generated_text", "details", "error", "line")


def _encoded(fields: dict[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        return to_jsonable_python(value, bytes_mode="base64", fallback=str)

    return json.dumps(fields, ensure_ascii=False, default=plain).encode(errors="backslashreplace")


def _opening(row: Row) -> bytes:
    """How a row's line starts. Its own fields stay, under another name if ours would hide them."""
    fields = {}
    for name, value in row.fields.items():
        kept = name
        while kept in _ADDED or (kept != name and kept in row.fields):
            kept = f"input_{kept}"
        fields[kept] = value
    return _encoded(fields)[:-1] + (b", " if fields else b"")


class Results:
    """An output file, with a count of its rows and of their failures."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.rows = self.failures = 0

    def remaining(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Skip the rows that are done. Only half a line of our own is ever removed."""
        self._file.seek(end := 0)
        for line in self._file:
            row = next(rows, None)
            opening = _opening(row) if row else b"\0"
            added = line[len(opening) :]
            ours = added.startswith((b'"generated_text"', b'"error"'))
            if row and not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                self._file.truncate(end)
                return chain([row], rows)
            if not (line.startswith(opening) and ours):
                raise DatasetError(
                    f"line {self.rows + 1} of {self._file.name} is not a result for this input; "
                    "choose another output file"
                )
            end += len(line)
            self._count(added.startswith(b'"error"'))
        return rows

    def add(self, row: Row, added: dict[str, Any]) -> None:
        self._file.write(_opening(row) + _encoded(added)[1:] + b"\n")
        self._file.flush()
        self._count("error" in added)

    def _count(self, failed: bool) -> None:
        self.rows, self.failures = self.rows + 1, self.failures + failed


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    lock = Path(f"{path.resolve()}.lock")
    try:
        with FileLock(lock, timeout=0), path.open("a+b") as file:
            try:
                yield Results(file)
            finally:
                with suppress(OSError):  # Windows removes it on release instead
                    lock.unlink()
    except Timeout as error:
        raise DatasetError(f"another run is writing to {path}") from error
    except OSError as error:
        raise DatasetError(f"cannot write {path}: {error.strerror or error}") from error
