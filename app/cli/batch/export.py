"""`--export`: the finished results as a table, in which text stays text."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...errors import DatasetError
from ..files import optional_library, replaced
from .results import result_of
from .rows import PICTURE_DATA, BatchJob, kept_name, size_of, take

Table = Iterator[dict[str, Any]]
Kinds = dict[str, set[type]]  # of each column's values

_OURS = ("generated_text", "finish_reason", "warnings", "error")
_LIBRARIES = {".xlsx": ("xlsxwriter", "spreadsheets"), ".parquet": ("pyarrow.parquet", "parquet")}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠](?![\d.,]+$)|=")
_EXACT = 10**15  # a spreadsheet rounds numbers of more digits
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1 << 20, 1 << 14, 32_767


def check_export(job: BatchJob) -> None:
    """Raise now what would otherwise stop the export after the whole run."""
    if not (path := job.export):
        return
    if path.suffix.lower() not in _WRITERS:
        raise DatasetError(f"--export must end in {', '.join(_WRITERS)}; got {path}")
    if path.resolve() in (job.source.resolve(), job.target.resolve()):
        raise DatasetError("--export must be another file than IN and OUT")
    if not path.resolve().parent.is_dir():
        raise DatasetError(f"--export: there is no folder {path.parent}")
    if library := _LIBRARIES.get(path.suffix.lower()):
        optional_library(*library)


def export(results: Path, path: Path) -> None:
    """Write the table whole, or leave `path` as it was."""
    kinds: Kinds = {}
    for row in _table(results):
        for name, value in row.items():
            kind = str if isinstance(value, int) and abs(value) >= 1 << 63 else type(value)
            kinds.setdefault(name, set()).update(() if value is None else [kind])
    kinds = dict(sorted(kinds.items(), key=lambda column: column[0] in _OURS))
    with replaced(path) as unfinished:
        _WRITERS[path.suffix.lower()](unfinished, kinds, _table(results))


def _table(results: Path) -> Table:
    with results.open("rb") as file:
        for line in file:
            result = result_of(json.loads(line))
            yield _own_columns(result.fields) | {
                "generated_text": result.text,
                "finish_reason": "length" if result.was_cut else None,
                "warnings": " ".join(result.warnings) or None,
                "error": result.error,
            }


def _own_columns(fields: dict[str, Any]) -> dict[str, Any]:
    return {_text(kept_name(name, _OURS, fields)): value for name, value in fields.items()}


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "" if value is None else text.encode(errors="backslashreplace").decode()


def _write_csv(path: Path, kinds: Kinds, table: Table) -> None:
    def inert(value: Any) -> str:
        text = _text(value)
        return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) else text

    # The byte-order mark tells Excel that this is UTF-8. Where it expects semicolons, only the
    # quotes keep one in a text from starting a cell.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(map(inert, kinds))
        writer.writerows([inert(row.get(name)) for name in kinds] for row in table)


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    """A workbook to fill, which is then saved."""
    # Zipped in memory, since a zip file that failed to close prints a traceback when collected.
    xlsxwriter, zipped = optional_library(*_LIBRARIES[".xlsx"]), io.BytesIO()
    with TemporaryDirectory(prefix=".", dir=path.parent) as parts:
        try:
            with xlsxwriter.Workbook(zipped, {"constant_memory": True, "tmpdir": parts}) as book:
                yield book
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
        except xlsxwriter.exceptions.FileSizeError as error:
            raise OSError("it is too large for a workbook; export as .csv or .parquet") from error
    path.write_bytes(zipped.getbuffer())


def _write_xlsx(path: Path, kinds: Kinds, table: Table) -> None:
    with _workbook(path) as book:
        sheet, as_text = book.add_worksheet("results"), book.add_format({"num_format": "@"})

        def write(row: int, column: int, value: Any) -> None:
            if len(text := _text(value)) > _CELL_CHARACTERS:
                text = PICTURE_DATA.sub("…", text)
            if row >= _SHEET_ROWS or column >= _SHEET_COLUMNS or len(text) > _CELL_CHARACTERS:
                raise DatasetError(
                    f"row {row} does not fit a workbook, which has {_SHEET_ROWS} rows and "
                    f"{_CELL_CHARACTERS} characters in a cell; export as .csv or .parquet"
                )
            if isinstance(value, int | float) and math.isfinite(value) and abs(value) < _EXACT:
                sheet.write(row, column, value)
            elif text.startswith("<r>") and text.endswith("</r>"):  # xlsxwriter takes it for XML
                sheet.write_rich_string(row, column, text[0], text[1], text[2:], as_text)
            elif text:
                sheet.write_string(row, column, text, as_text)

        for column, name in enumerate(kinds):
            write(0, column, name)
        for number, row in enumerate(table, 1):
            for column, name in enumerate(kinds):
                write(number, column, row.get(name))


def _write_parquet(path: Path, kinds: Kinds, table: Table) -> None:
    """A column of mixed or nested values becomes text, with those as JSON."""
    arrow, parquet = (
        optional_library("pyarrow", "parquet"),
        optional_library(*_LIBRARIES[".parquet"]),
    )
    types = {bool: arrow.bool_(), int: arrow.int64(), float: arrow.float64()}
    plain = {n: types[k] for n, each in kinds.items() for k in types if each == {k}}
    schema = arrow.schema([(name, plain.get(name, arrow.string())) for name in kinds])
    with parquet.ParquetWriter(path, schema) as writer:
        while rows := take(table, 1024, size_of):
            stored = [
                {n: v if n in plain or v is None else _text(v) for n, v in row.items()}
                for row in rows
            ]
            writer.write_table(arrow.Table.from_pylist(stored, schema))


_WRITERS: dict[str, Callable[[Path, Kinds, Table], None]] = {
    ".csv": _write_csv,
    ".xlsx": _write_xlsx,
    ".parquet": _write_parquet,
}
