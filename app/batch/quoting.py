"""Whether a table's quotes enclose its cells, as in CSV, or are text, as in much TSV."""

from collections.abc import Iterable

from ..errors import DatasetError
from .job import BatchJob
from .tables import Record

NO_DELIMITER = "\x1f"  # the csv module needs one, and no text has this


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
