"""Reads CSV and TSV as spreadsheets save them: any usual delimiter, and titles above the header."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from ..errors import DatasetError
from .rows import Row, named, open_text, undecoded

DELIMITERS = ",;\t|"
LINES_TO_HEADER = 30
LONGEST_CELL = 1 << 25


def read_table(path: Path, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_CELL)
    with open_text(path) as file:
        top = list(islice(file, LINES_TO_HEADER))
        order = "\t" + DELIMITERS if path.suffix.lower() in (".tsv", ".tab") else DELIMITERS
        if not any(map(str.strip, top)):
            return
        place, delimiter, header = _find_header(top, order, column)
        names = [cell.strip() for cell in header]
        if twice := sorted({name for name in names if name and names.count(name) > 1}):
            raise DatasetError(f"the header of {path} has the column {twice[0]!r} twice")
        for line, cells in _records(chain(top[place + 1 :], file), place + 2, delimiter):
            if cells is None:
                yield Row(line, error='this row has a quote (") that is not closed or not doubled')
            elif any(map(str.strip, cells)):
                yield undecoded(line, "".join(cells)) or _row(line, names, cells)


def _find_header(top: list[str], order: str, column: str | None) -> tuple[int, str, list[str]]:
    """The first line that names the prompt's column; failing that, the first of the widest."""
    splits = [
        (place, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for place, line in enumerate(top)
        for delimiter in order
        if line.strip() and not line.lower().startswith(("sep=", "#"))
    ]
    if naming := [split for split in splits if named(split[2], column)]:
        return min(naming, key=lambda split: (split[0], -len(split[2])))
    if not splits:
        raise DatasetError("the table has no header")
    filled = max(splits, key=lambda split: sum(bool(cell.strip()) for cell in split[2]))
    first = max((split for split in splits if split[0] == splits[0][0]), key=lambda s: len(s[2]))
    return first if len(first[2]) > 1 or len(filled[2]) == 1 else filled


def _records(
    lines: Iterable[str], number: int, delimiter: str
) -> Iterator[tuple[int, list[str] | None]]:
    """Each record with its line number. A bad quote spoils one line, and the rest are reread."""
    source, again = iter(lines), deque[str]()

    def feed(taken: list[str]) -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    while True:
        taken: list[str] = []
        cells: list[str] | None
        try:
            reader = csv.reader(
                feed(taken), delimiter=delimiter, strict=True, skipinitialspace=True
            )
            cells = next(reader, [])
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            # Many programs write TSV with no quoting at all.
            cells = taken[0].rstrip("\r\n").split("\t") if delimiter == "\t" else None
        if not taken:
            return
        yield number, cells
        number += len(taken)


def _row(line: int, names: list[str], cells: list[str]) -> Row:
    fields = {
        name or f"column_{place}": cell
        for place, (name, cell) in enumerate(zip(names, cells + [""] * len(names), strict=False), 1)
        if name or cell.strip()
    }
    if any(map(str.strip, cells[len(names) :])):
        reason = f"this row has {len(cells)} cells, and the header {len(names)}; quote its text"
        return Row(line, fields, reason)
    return Row(line, fields)
