"""Tables, from a text file or a sheet: which row is the header, and the rows below it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

from ...errors import DatasetError
from .rows import FENCE, OBVIOUS_COLUMNS, BatchJob, Dataset, DatasetRow, named, undecoded

TOP_ROWS = 50  # among which the header is sought
HEADER_FLAGS = "give the header's line with --header, or --no-header if there is none"
_NAME = re.compile(r"[^\d\W].{0,63}(?<![.!?:…。！？؟])|[#%].{0,63}")
_RULE = re.compile(r":?-{2,}:?")
_WORDS_IN_A_NAME, _TITLE_LINES = 6, 3


@dataclass(frozen=True)
class Record:
    """One row of a table's cells. None stands for one whose quotes make it unreadable."""

    line: int
    cells: Sequence[Any] | None
    is_prose: bool = False  # a space follows each delimiter, as it does a sentence's commas
    written: Sequence[str] = ()  # its lines, in a text file

    @cached_property
    def texts(self) -> list[str]:
        return [str(cell).lstrip("\ufeff").strip() for cell in self.cells or ()]

    @cached_property
    def filled(self) -> list[str]:
        return [text for text in self.texts if text]

    @property
    def has_names(self) -> bool:
        """Whether each of its cells could name a column, being no number and no sentence."""
        cells = self.filled
        if len(cells) > 1:  # where "No." and "Done?" are names
            cells = [cell if " " in cell else cell.rstrip(".?") for cell in cells]
        fitting = [_NAME.fullmatch(c) and len(c.split()) <= _WORDS_IN_A_NAME for c in cells]
        return bool(fitting) and all(fitting)

    @property
    def is_markup(self) -> bool:
        """Whether it is Markdown's fence, or the rule under a Markdown table's header."""
        cells = self.filled
        if len(cells) == 1:
            return FENCE.fullmatch(cells[0]) is not None
        return bool(cells) and all(map(_RULE.fullmatch, cells))

    def names_the_prompt(self, job: BatchJob) -> bool:
        asked = job.asked_columns
        if asked:
            return all(named(self.filled, [name]) for name in asked)
        return named(self.filled, OBVIOUS_COLUMNS) is not None


def read_table(job: BatchJob, records: Iterator[Record], decisions: Sequence[str]) -> Dataset:
    records = (record for record in records if record.filled or record.cells is None)
    records = (record for record in records if job.earlier or not record.is_markup)
    if job.header:
        records = (record for record in records if record.line >= job.header)
    if not (top := list(islice(records, TOP_ROWS))):
        return Dataset(())
    if job.no_header:
        names, decision = [""] * max(len(record.texts) for record in top), "no header"
    else:
        header = top[0] if job.header else find_header(job, top)
        if job.header and header.line != job.header:
            raise DatasetError(f"line {job.header} of {job.source} is empty, and so no header")
        names, top = header.texts, top[top.index(header) + 1 :]
        shown = [*map(repr, header.filled[:8]), *["…"] * (len(header.filled) > 8)]
        decision = f"the header on line {header.line} ({', '.join(shown)})"
    if len(names) == 1 and not (job.header or job.earlier) and _is_joined(names[0], job):
        raise DatasetError(
            f"{job.source} has each whole row in one cell, as in {names[0]!r}; split it into "
            "columns, or give --header if that is one column's name"
        )
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DatasetError(f"the header of {job.source} has the column {twice[0]!r} twice")
    columns = [name or f"column_{place}" for place, name in enumerate(names, 1)]
    # Joined files repeat their header.
    repeated = names if len(names) > 1 and not job.earlier else None
    rows = (_row(each, names, columns) for each in chain(top, records) if each.texts != repeated)
    return Dataset(rows, [*decisions, decision], f"If the header is wrong, {HEADER_FLAGS}")


def usual_width(top: Iterable[Record]) -> int:
    """The number of cells that most of these records have, and of two such numbers the higher."""
    counts = Counter(len(record.texts) for record in top)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_header(job: BatchJob, top: Sequence[Record]) -> Record:
    """The first row of the table, below any title. Raises unless it is clearly a header."""
    width = usual_width(top)
    table = [each for each in top if not _is_title(each, top, width, job)] or [*top]
    first, below = table[0], [each for each in top if each.line > table[0].line]
    if first.names_the_prompt(job):
        return first
    for place, other in enumerate(below):
        if not other.names_the_prompt(job):
            continue
        above, rest = [first, *below][place], below[place + 1 :]
        apart = other.line > above.line + 1
        if job.asked_columns and (apart or other.has_names):
            return other
        if other.has_names and width == 1:
            under_one_line = not place and not any(each.has_names for each in rest[:1])
            if under_one_line or (apart and place < _TITLE_LINES):
                return other
        elif other.has_names and apart:
            if not first.has_names:  # labels and their values, such as a report's date
                return other
            raise _unclear(job, f"line {first.line} or line {other.line} could be the header")
    if not (first.has_names or (width > 1 and job.asked_columns)):
        raise _unclear(job, f"line {first.line} looks like data rather than a header")
    if width == 1 and not job.asked_columns and not _heads_a_column(first, below):
        raise _unclear(job, f"line {first.line}, {first.filled[0]!r}, could be a header or data")
    return first


def _is_title(record: Record, top: Sequence[Record], width: int, job: BatchJob) -> bool:
    texts, filled = record.texts, record.filled
    if not filled or (texts[0].startswith("# ") and not record.names_the_prompt(job)):
        return True
    fullest = max(len(each.filled) for each in top)
    if len(filled) == 1 and (texts[0] or width > 2):  # pandas leaves its index without a name
        return width > 1 and fullest > 1
    if record.names_the_prompt(job):
        return False
    tidy = any(len(each.texts) > 1 and not each.is_prose for each in top)
    return len(texts) < width or 2 * len(filled) < fullest or (record.is_prose and tidy)


def _heads_a_column(first: Record, below: Sequence[Record]) -> bool:
    """Whether the first cell of a lone column is a name, rather than one more text."""
    words = first.filled[0].split()
    if below and below[0].line > first.line + 1 and below[0].has_names:  # it may be a title
        return False
    if len(words) > 1:
        return named(words, OBVIOUS_COLUMNS) is not None
    single_words = [each for each in below if each.has_names and " " not in each.filled[0]]
    return 2 * len(single_words) <= len(below)


def _is_joined(name: str, job: BatchJob) -> bool:
    """Whether a lone name is a whole header, which a spreadsheet opened without splitting it."""
    header = Record(0, re.split(r"[,;\t]", name))
    return len(header.filled) > 1 and header.names_the_prompt(job)


def _unclear(job: BatchJob, reason: str) -> DatasetError:
    return DatasetError(f"{job.source}: {reason}; {HEADER_FLAGS}")


def _row(record: Record, header: Sequence[str], names: Sequence[str]) -> DatasetRow:
    line, cells, texts = record.line, record.cells, record.texts
    if cells is None:
        return DatasetRow(line, error='this row has a quote (") that is not closed or not doubled')
    padded = zip(names, header, [*cells, *[""] * len(names)], strict=False)
    fields = {name: cell for name, given, cell in padded if given or str(cell).strip()}
    if any(texts[len(names) :]):
        reason = f"this row has {len(cells)} cells, and the header {len(names)}; quote its text"
        return DatasetRow(line, fields, reason)
    return undecoded(line, "".join(texts)) or DatasetRow(line, fields)
