"""CSV and its kin, as spreadsheets save them: with any usual delimiter or none, quoted or not."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TextIO

from ...errors import DatasetError
from .rows import BatchJob, Dataset
from .tables import TOP_ROWS, Record, read_table, usual_width

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # the csv module needs one, and no text has this
ONE_COLUMN = "one column"  # the decision that a file has no delimiter
LONGEST_CELL = 1 << 25
_BY_NAME = {"tab": "\t", r"\t": "\t", "none": NO_DELIMITER}


def read_delimited(job: BatchJob, file: TextIO, candidates: str) -> Dataset:
    """`candidates` are the delimiters that the file's suffix allows, the likeliest first."""
    csv.field_size_limit(LONGEST_CELL)
    top = list(islice(file, TOP_ROWS))
    stated = top[0].strip('"\r\n')[4:5] if top and top[0].lstrip('"')[:4].lower() == "sep=" else ""
    if stated:  # Excel's own hint
        top[0] = "\n"
    delimiter = _given(job) or stated or _likeliest(job, top, candidates)
    said = ONE_COLUMN if delimiter == NO_DELIMITER else f"the delimiter {delimiter!r}"

    def lines() -> Iterator[str]:
        file.seek(0)
        return chain(top, islice(file, len(top), None))

    if job.quoting or job.earlier:
        quoted = job.quoting != "none"
    else:
        quoted = uses_quoting(job, _records(lines(), delimiter), delimiter)
    decisions = [said] if quoted else [said, "quotes as part of the text"]
    padded = delimiter != "\t" or job.earlier  # nobody types a space after a tab
    dataset = read_table(job, _records(lines(), delimiter, quoted, padded), decisions)
    if dataset.advice and not job.delimiter:
        dataset.advice += f". It was read with {said}, which --delimiter changes"
    return dataset


def delimiter_of(job: BatchJob, file: TextIO) -> str | None:
    """The delimiter of a file of no known kind, or None if it is no table."""
    lines = list(islice(file, TOP_ROWS))
    file.seek(0)
    for delimiter in "\t" if job.earlier else "\t" + DELIMITERS:
        top = _filled(lines, delimiter)
        headers = [each for each in top[:5] if each.has_names]
        if delimiter != "\t":  # which sentences have too
            headers = [each for each in headers if each.names_the_prompt(job) and each.filled[1:]]
            headers = [each for each in headers if not each.is_prose]
        if headers and len(top) > 1 and usual_width(top) > 1:
            return delimiter
    return None


def _filled(lines: Sequence[str], delimiter: str) -> list[Record]:
    return [each for each in _records(lines, delimiter) if each.filled and not each.is_markup]


def _given(job: BatchJob) -> str | None:
    delimiter = _BY_NAME.get(job.delimiter or "", job.delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise DatasetError(f"--delimiter must be one character, tab or none; got {delimiter!r}")
    return delimiter


def _likeliest(job: BatchJob, top: Sequence[str], candidates: str) -> str:
    """The delimiter under which the top is most like a table, or none if it is a lone column."""

    def likeness(delimiter: str) -> tuple[bool, bool, float, int]:
        records = _filled(top, delimiter)
        records = [each for each in records if each.line >= (job.header or 0)]
        width = usual_width(records)
        alike = [each for each in records if len(each.texts) == width]
        named = any(
            len(each.texts) > 1 and each.names_the_prompt(job) and not job.no_header
            for each in records
            if job.asked_columns or each.has_names or each is records[0]
        )
        # Commas in a lone column's sentences make cells too, but never in its header.
        is_table = width > 1 and not (
            all(each.is_prose for each in alike) and (job.no_header or records[0] not in alike)
        )
        if width > 1 and not (is_table or named or job.no_header):
            is_table = not records[0].names_the_prompt(job)  # it is then refused for its header
        return named, is_table, len(alike) / len(records or [0]), width

    best = max(candidates, key=likeness)
    return best if any(likeness(best)[:2]) else NO_DELIMITER


def _records(
    lines: Iterable[str], delimiter: str, quoted: bool = True, padded: bool = True
) -> Iterator[Record]:
    """Each record with its line number. A bad quote spoils one line, and the rest are reread."""
    source, again, number = iter(lines), deque[str](), 1

    def feed(taken: list[str]) -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    while True:
        taken: list[str] = []
        cells: list[str] | None
        try:
            reader = csv.reader(
                feed(taken),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                strict=True,
                skipinitialspace=padded and delimiter != " ",
            )
            cells = next(reader, [])
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            # Many programs write TSV, or a lone column, with no quoting at all.
            unquoted = delimiter in ("\t", NO_DELIMITER)
            cells = cells_of(taken[0], delimiter) if unquoted else None
        if not taken:
            return
        is_prose = taken[0].count(delimiter) == taken[0].count(f"{delimiter} ") > 0
        yield Record(number, cells, is_prose, taken)
        number += len(taken)


def cells_of(line: str, delimiter: str) -> list[str]:
    """A line's cells if its quotes are text."""
    return line.rstrip("\r\n").split(delimiter)


def uses_quoting(job: BatchJob, records: Iterable[Record], delimiter: str) -> bool:
    """Judge a whole file by its records, read as CSV. Raises if it could well be either."""
    optional = delimiter in ("\t", NO_DELIMITER)  # text with commas cannot do without quoting
    doubtful: Record | None = None  # the first whose lines could be rows
    as_text = typed = False
    needless, bare = set[int](), set[int]()  # the columns with plain text in quotes, and in none
    for record in records:
        if len(record.written) > 1 and _could_be_rows(record, delimiter):
            numbered = all(cells_of(line, delimiter)[0].isdecimal() for line in record.written)
            as_text |= numbered and optional
            doubtful = doubtful or (record if numbered or optional else None)
        elif optional and _was_quoted(record, delimiter):
            return True
        elif optional and record.line > 1:
            cells = zip(cells_of(record.written[0], delimiter), record.texts, strict=False)
            for place, (written, text) in enumerate(cells):
                if written.strip() == text:
                    as_text, typed = as_text or '"' in text, typed or "," in text
                    bare.update([place] if " " in text else [])
                elif text and not {*written} & {*",;\t"}:  # spreadsheets quote these in any table
                    needless.add(place)
    if as_text or needless & bare:
        return False
    # Any line could be a row of a lone column, so there the file must look unlike CSV too.
    if doubtful and (delimiter != NO_DELIMITER or typed or ".csv" not in job.source.name.lower()):
        last = doubtful.line + len(doubtful.written) - 1
        raise DatasetError(
            f"{job.source}: a quote opens on line {doubtful.line} and closes on line {last}, and "
            "each of these looks like a row; give --quoting none if they are rows, or "
            "--quoting csv if they are one"
        )
    return True


def _could_be_rows(record: Record, delimiter: str) -> bool:
    """Whether each line within a quote has cells enough for a row, and no doubled quote."""
    lines = [cells_of(line, delimiter) for line in record.written if line.strip()]
    whole = all(len(cells) >= len(record.texts) and cells[0].strip() for cells in lines)
    return whole and not any('"' in text for text in record.texts)


def _was_quoted(record: Record, delimiter: str) -> bool:
    """Whether its quotes hold what needs them, or a header's names, as only a CSV writer's do."""
    written = [cell.strip() for cell in cells_of(record.written[0], delimiter)]
    if len(record.written) > 1 or len(written) > len(record.texts) > 0:
        return True
    quoted = [text for text, cell in zip(record.texts, written, strict=False) if text != cell]
    return any('"' in text or record.line == 1 for text in quoted)
