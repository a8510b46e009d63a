"""What every reader yields, and how the column with the prompts is found."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from ..errors import DatasetError

OBVIOUS_COLUMNS = (
    *("inputs", "prompt", "messages", "conversation", "conversations", "input", "text"),
    *("question", "instruction", "source", "sentence", "article", "document"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(slots=True)
class Row:
    """One record of a dataset, or the reason why it cannot be read."""

    line: int  # where it starts; in a JSON array or Parquet, its place
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def open_text(path: Path) -> TextIO:
    """Open a text file. Invalid bytes become lone surrogates, and spoil only their own row."""
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PK\x03\x04" or start[:2] == b"\x1f\x8b":
        raise DatasetError(f"{path} is an archive or a workbook; unpack it, or save it as CSV")
    encoding = json.detect_encoding(start)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    return path.open(encoding=encoding, errors=errors, newline="")


def undecoded(line: int, text: str) -> Row | None:
    if _UNDECODED.search(text):
        return Row(line, error="this row is not in UTF-8; save the file with the UTF-8 encoding")
    return None


def named(names: Collection[str], column: str | None) -> str | None:
    """`column`, or else the first obvious one, in any letter case."""
    if column in names:
        return column
    folded = {name.strip().casefold(): name for name in reversed(list(names))}
    wanted = OBVIOUS_COLUMNS if column is None else [column.strip().casefold()]
    return next((folded[name] for name in wanted if name in folded), None)


def prompt_column(fields: dict[str, Any], column: str | None) -> str | None:
    """The prompt's field: the one that `named` finds, or else the only one with text."""
    possible = [name for name, value in fields.items() if isinstance(value, str | list)]
    return named(fields, column) or (possible[0] if not column and len(possible) == 1 else None)


def no_column(names: Collection[str], column: str | None) -> str:
    problem = f"there is no column {column!r}" if column else "no column is obviously the prompt"
    return f"{problem}; choose with --column among {', '.join(map(repr, list(names)[:20]))}"
