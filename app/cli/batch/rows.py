"""A batch's job, the rows that every reader yields, and how a column is found by its name."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

# A doubled brace stands for itself. Unlike `str.format`, a field's name can have dots and colons.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")

OBVIOUS_COLUMNS = (
    *("inputs", "prompt", "messages", "conversation", "conversations", "input", "text"),
    *("question", "instruction", "source", "sentence", "article", "document"),
)
ROWS_TO_COLUMN = 100  # one of the first rows must have the prompt's column
MOST_HELD = 1 << 26  # bytes of rows that are read ahead, since each may hold pictures
# What follows the comma of a picture's `data:` URL, wherever in a text that is.
PICTURE_DATA = re.compile(r"(?<=;base64,)[\w+/=-]+", re.ASCII)
FENCE = re.compile(r"\s*(```|~~~)[`~]* ?[\w-]*\s*")  # a line of Markdown, around a pasted file
_UNDECODED = re.compile("[\udc80-\udcff]")
_Row = TypeVar("_Row")


@dataclass(frozen=True, slots=True)
class BatchJob:
    """The command's arguments, each named as its flag is."""

    source: Path
    target: Path
    parameters: str = "{}"
    ignore_row_parameters: bool = False
    export: Path | None = None
    resume_anyway: bool = False
    retry_failed: bool = False
    raw: bool = False
    column: str | None = None
    template: str | None = None
    picture_column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header: int | None = None
    no_header: bool = False
    quoting: str | None = None
    stored_values: bool = False
    earlier: bool = False  # no flag: an earlier release began OUT, and its reading of rows holds

    @property
    def asked_columns(self) -> list[str]:
        """The columns that `--column` or `--template` names, and `--picture-column`."""
        in_template = [name for name in PLACEHOLDER.findall(self.template or "") if name]
        of_prompt = [self.column] if self.column else in_template
        return [*of_prompt, self.picture_column] if self.picture_column else of_prompt

    def picture_column_in(self, names: Collection[str]) -> str | None:
        return named(names, [self.picture_column]) if self.picture_column else None


class Shown(str):
    """What a workbook's cell shows for something other than text, such as a number or a date."""

    fault: str | None = None  # why no prompt can be made of it


@dataclass(slots=True)
class DatasetRow:
    """One record of a dataset, or the reason why it cannot be read."""

    line: int  # where it starts; in a JSON array, Arrow or Parquet, its place
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    text_column: str | None = None  # of a file that has text in only one
    passed_over: Collection[str] = ()  # obvious columns, which in this file are not the prompt


@dataclass(slots=True)
class Dataset:
    """A file's rows, and what was decided in order to read them."""

    rows: Iterable[DatasetRow]
    decisions: Sequence[str] = ()
    advice: str = ""  # for when the prompt's column is not found


def size_of(fields: dict[str, Any]) -> int:
    """About how many bytes a row's texts and pictures take."""
    size, values = 0, [*fields.values()]
    while values:
        if isinstance(value := values.pop(), str | bytes):
            size += len(value)
        elif isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
    return size


def take(rows: Iterator[_Row], count: int, size: Callable[[_Row], int]) -> list[_Row]:
    """So many rows, or fewer if they are large."""
    taken, held = [], 0
    for row in islice(rows, count):
        taken.append(row)
        if (held := held + size(row)) > MOST_HELD:
            break
    return taken


def first_rows(rows: Iterator[DatasetRow]) -> list[DatasetRow]:
    """Take those by which the columns are judged."""
    return take(rows, ROWS_TO_COLUMN, lambda row: size_of(row.fields))


def undecoded(line: int, text: str) -> DatasetRow | None:
    if _UNDECODED.search(text):
        return DatasetRow(
            line,
            error="this row is in another encoding than the others; save the file as UTF-8, "
            "or give --encoding",
        )
    return None


def named(names: Collection[str], wanted: Sequence[str]) -> str | None:
    """The first of the wanted names that is among these, in any letter case."""
    folded = {name.strip().casefold(): name for name in reversed(list(names))}
    found = (name if name in names else folded.get(name.strip().casefold()) for name in wanted)
    return next(filter(None, found), None)


def kept_name(name: str, ours: Collection[str], theirs: Collection[str]) -> str:
    """The name under which a row's field is written out: another, if one of ours would hide it."""
    kept = name
    while kept in ours or (kept != name and kept in theirs):
        kept = f"input_{kept}"
    return kept
