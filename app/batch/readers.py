"""Reads a dataset row by row, in the format that its name says."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..errors import DatasetError
from .rows import Row, named, open_text, undecoded
from .tables import read_table

BLOCK = 1 << 16
LONGEST_ITEM = 1 << 26
_SPACE = re.compile(r"\s*")


def read_rows(path: Path, column: str | None) -> Iterator[Row]:
    kind = path.suffix.lower()
    try:
        if kind == ".parquet":
            yield from _parquet(path)
        elif kind in (".csv", ".tsv", ".tab"):
            yield from read_table(path, column)
        else:
            with open_text(path) as file:
                if kind in (".json", ".jsonl", ".ndjson"):
                    yield from _json(file, column, kind == ".json")
                else:
                    yield from _lines(file)
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise DatasetError(f"{path} is damaged ({error}); save it again as UTF-8") from error


def _lines(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(file, 1):
        if text.strip():
            yield undecoded(line, text) or Row(line, {"inputs": text.strip()})


def _item(line: int, value: Any) -> Row:
    return Row(line, value if isinstance(value, dict) else {"inputs": value})


def _json(file: TextIO, column: str | None, document: bool) -> Iterator[Row]:
    """Read an array, JSON Lines, or an object around an array, whichever suffix the file has."""
    first = next((text for text in iter(lambda: file.readline(BLOCK), "") if text.strip()), "")
    more = any(text.strip() for text in iter(lambda: file.readline(BLOCK), ""))
    file.seek(0)
    whole_line = first.rstrip().endswith(("}", "]", '"')) and first.endswith(("\n", "\r"))
    if first.strip() != "[" and ((whole_line and more) or not document):
        yield from _json_lines(file)
    elif first.lstrip().startswith("["):
        yield from _array(file)
    elif first:
        yield from _object(file, column)


def _json_lines(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(file, 1):
        try:
            if text.strip():
                yield undecoded(line, text) or _item(line, json.loads(text.lstrip("\ufeff")))
        except (ValueError, RecursionError) as error:
            yield Row(line, {"raw": text.strip()}, f"this line is not valid JSON: {_cause(error)}")


def _object(file: TextIO, column: str | None) -> Iterator[Row]:
    try:
        value = json.load(file)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"the file is not valid JSON: {error}") from error
    lists = [v for v in value.values() if isinstance(v, list)] if isinstance(value, dict) else []
    items = lists[0] if len(lists) == 1 and not named(value, column) else [value]
    yield from (_item(place, item) for place, item in enumerate(items, 1))


def _array(file: TextIO) -> Iterator[Row]:
    """Read a JSON array one item at a time. It ends at an error, past which items run together."""
    text, at, place, decode = "", 0, 1, json.JSONDecoder().raw_decode

    def skip(at: int) -> int:
        return next(_SPACE.finditer(text, at)).end()

    while True:
        try:
            mark = skip(at)
            start = skip(mark + 1)
            if text[mark : mark + 1] == "]" or text[start : start + 1] == "]":
                if text[start:].strip("] \t\r\n") or file.read(BLOCK).strip():
                    yield Row(place, error="the JSON goes on after its array; use one, or .jsonl")
                return
            if text[mark : mark + 1] != ("," if place > 1 else "["):
                raise ValueError("Expecting ',' or ']'")
            value, end = decode(text, start)
            if end == len(text):  # a number may go on in the next block
                raise ValueError("Expecting ']'")
        except (ValueError, RecursionError) as error:
            if len(text) - at < LONGEST_ITEM and (more := file.read(max(BLOCK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            yield Row(place, error=f"the JSON cannot be read from this item on: {_cause(error)}")
            return
        yield undecoded(place, text[start:end]) or _item(place, value)
        at, place = end, place + 1


def _cause(error: Exception) -> str:
    return str(getattr(error, "msg", error))


def _parquet(path: Path) -> Iterator[Row]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError as error:
        raise DatasetError("Parquet needs the `parquet` extra: pip install '.[parquet]'") from error
    try:
        with parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False) as file:
            rows = (row for part in file.iter_batches(256) for row in part.to_pylist())
            yield from (Row(place, fields) for place, fields in enumerate(rows, 1))
    except ArrowException as error:
        raise DatasetError(f"cannot read {path} as Parquet: {error}") from error
