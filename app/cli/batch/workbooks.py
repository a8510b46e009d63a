"""Workbooks: one sheet as a table, with what its cells show for numbers, dates and errors."""

import datetime
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from ...errors import DatasetError
from ..files import optional_library
from .rows import BatchJob, Dataset, Shown
from .tables import Record, read_table

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Grid = dict[int, dict[int, Any]]  # the filled cells, by row and column from 0

Cells = Iterator[tuple[int, int, Shown]]  # each with its row and column, from 0

# Built-in formats. Excel shows the first two as the reader's system writes dates, so a form is
# taken that nobody can misread. openpyxl misspells the others.
_BUILT_IN = {
    14: "yyyy-mm-dd",
    22: "yyyy-mm-dd hh:mm",
    44: '"$"#,##0.00;"$"(#,##0.00);"$"-',
    47: "mm:ss.0",
}
_UNSPELLED = {*range(27, 37), *range(50, 59)}  # East Asian dates, which depend on the system too
_BARE_DOT = re.compile(r'"[^"]*"|\\.|(?<=[dmy])(\.)', re.IGNORECASE)


def read_workbook(job: BatchJob) -> Dataset:
    if (sheet := _sheet(job)) is None:
        return Dataset(())
    grid: Grid = defaultdict(dict)
    for row, cells in enumerate(sheet.to_python(skip_empty_area=False)):
        grid[row] = {column: _stored(cell) for column, cell in enumerate(cells) if cell != ""}
    if not (job.stored_values or job.earlier):
        _show(job, sheet, grid)
        _spread_merged(job, sheet, grid)
    used = {sheet.start[1], *(column for cells in grid.values() for column in cells)}
    columns = range(min(used), max(*used, sheet.end[1]) + 1)
    records = (Record(row + 1, [grid[row].get(n, "") for n in columns]) for row in sorted(grid))
    return read_table(job, records, [f"the sheet {sheet.name!r}"])


def _sheet(job: BatchJob) -> Any:
    """The sheet that `--sheet` names, or the only visible one with cells. None if it has none."""
    calamine = optional_library("python_calamine", "spreadsheets")
    try:
        book = calamine.CalamineWorkbook.from_path(job.source)
        names = [job.sheet] if job.sheet else _visible_sheets(book, calamine)
        if job.sheet and job.sheet not in book.sheet_names:
            raise _which_sheet(job, f"no sheet {job.sheet!r}", book.sheet_names)
        sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start is not None]
    except calamine.CalamineError as error:
        raise DatasetError(f"cannot read {job.source} as a workbook: {error}") from error
    if len(sheets) > 1:
        raise _which_sheet(job, "several sheets", [sheet.name for sheet in sheets])
    return sheets[0] if sheets else None


def _visible_sheets(book: Any, calamine: Any) -> list[str]:
    wanted = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    return [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == wanted]


def _which_sheet(job: BatchJob, problem: str, names: list[str]) -> DatasetError:
    listed = ", ".join(map(repr, names))
    return DatasetError(f"{job.source} has {problem}; choose with --sheet among {listed}")


def _stored(cell: Any) -> Any:
    """A workbook stores every number as a float."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return int(cell)
    return str(cell) if isinstance(cell, datetime.timedelta) else cell


def _show(job: BatchJob, sheet: Any, grid: Grid) -> None:
    """Put what cells show in place of what they store. A number that shows as itself stays one."""
    advice = "save it as .xlsx, or give --stored-values to do without them"
    if not (read := READERS.get(job.source.suffix.lower())):
        raise DatasetError(f"the cells' formats in {job.source} cannot be read; {advice}")
    try:
        for row, column, shown in read(job.source, sheet.name):
            stored = grid[row].get(column)
            plain = isinstance(stored, int | float) and str(stored) == shown
            grid[row][column] = stored if plain else shown
    except DatasetError:
        raise
    except Exception as error:  # these libraries raise whatever their parsers meet
        raise DatasetError(
            f"the cells' formats in {job.source} cannot be read ({error}); {advice}"
        ) from error


def _spread_merged(job: BatchJob, sheet: Any, grid: Grid) -> None:
    """Give a merged cell to each row that it shows beside, unless it is in the header."""
    is_ods = job.source.suffix.lower() == ".ods"
    header = min((row for row, cells in grid.items() if len(cells) > 1), default=0)
    merges = ods_merges(job.source, sheet.name) if is_ods else sheet.merged_cell_ranges or ()
    for (top, column), (bottom, _) in merges:
        if column in grid.get(top, ()) and (top > header or job.no_header):
            for cells in filter(None, map(grid.get, range(top + 1, bottom + 1))):
                cells[column] = grid[top][column]


def _faulty(text: str, fault: str) -> Shown:
    cell = Shown(text)
    cell.fault = fault
    return cell


def _error(text: str) -> Shown:
    return _faulty(text, f"the error {text}")


def _uncomputed(formula: str) -> Shown:
    return _faulty(formula, "a formula with no value; recalculate and save it in a spreadsheet")


class _Numbers:
    """Writes a workbook's numbers, and so its dates, in their formats."""

    def __init__(self, from_1904: bool) -> None:
        library = optional_library("ssf", "spreadsheets")
        self._ssf = library.SSF(date1904=from_1904, locale_support=False, errors="raise")

    def shown(self, value: float, code: str, code_id: int) -> Shown:
        code = _BUILT_IN.get(14 if code_id in _UNSPELLED else code_id, code)
        if code.lower() in ("general", "@", ""):
            # Every digit that a spreadsheet keeps, which a narrow column would cut to 4.11E+15.
            exact = value if value % 1 == 0 else format(value, ".15g")
            return Shown(format(Decimal(str(exact)), "f").removesuffix(".0"))
        # ssf takes the dots of dd.mm.yyyy for those of seconds.
        escaped = _BARE_DOT.sub(lambda found: r"\." if found[1] else found[0], code)
        try:
            return Shown(self._ssf.format(escaped, value).strip())
        except (ValueError, ArithmeticError, LookupError):
            return _faulty(str(value), f"the unknown format {code!r}; give --stored-values")


def _xlsx(path: Path, name: str) -> Cells:
    openpyxl = optional_library("openpyxl", "spreadsheets")
    with ZipFile(path) as archive:
        # XlsxWriter, and so pandas, stores 0 for each formula and asks for them to be computed.
        stale = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))

    warnings.filterwarnings("ignore", module="openpyxl")  # of what it would lose in saving

    def cells(values: bool) -> Iterator[Any]:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=values)) as book:
            book[name].reset_dimensions()  # which some programs state wrongly
            yield from (cell for row in book[name].rows for cell in row if hasattr(cell, "row"))

    numbers, unsure = None, set()
    for cell in cells(values=True):
        value, kind, place = cell.value, cell.data_type, (cell.row - 1, cell.column - 1)
        if kind == "n" and (value is None or (stale and value == 0)):
            unsure.add(place)
        if value is None or kind == "s":
            continue
        if kind in "eb":
            yield *place, _error(value) if kind == "e" else Shown(str(value).upper())
            continue
        epoch = cell.parent.parent.epoch
        numbers = numbers or _Numbers(epoch.year == 1904)
        serial = openpyxl.utils.datetime.to_excel(value, epoch) if kind == "d" else value
        yield *place, numbers.shown(serial, cell.number_format, cell.style_array.numFmtId)
    for cell in cells(values=False) if unsure else ():
        if cell.data_type == "f" and (place := (cell.row - 1, cell.column - 1)) in unsure:
            yield *place, _uncomputed(str(getattr(cell.value, "text", cell.value)))


def _xls(path: Path, name: str) -> Cells:
    xlrd = optional_library("xlrd", "spreadsheets")
    book = xlrd.open_workbook(path, io.StringIO(), formatting_info=True)
    sheet, numbers = book.sheet_by_name(name), _Numbers(bool(book.datemode))
    for row in range(sheet.nrows):
        for column, cell in enumerate(sheet.row(row)):
            if cell.ctype == xlrd.XL_CELL_ERROR:
                yield row, column, _error(xlrd.error_text_from_code[cell.value])
            elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
                yield row, column, Shown(str(bool(cell.value)).upper())
            elif cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                code_id = book.xf_list[cell.xf_index].format_key
                code = book.format_map[code_id].format_str or ""
                yield row, column, numbers.shown(cell.value, code, code_id)


def _ods(path: Path, name: str) -> Cells:
    """OpenDocument keeps the text that each cell shows."""
    for places, cell in _ods_cells(path, name):
        if (shown := _ods_text(cell)) is not None:
            yield from ((*place, shown) for place in product(*places))


def ods_merges(path: Path, name: str) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The first and the last row and column of each cell that is merged downwards."""
    for (rows, columns), cell in _ods_cells(path, name):
        if (height := int(_attributes(cell).get("number-rows-spanned", 1))) > 1:
            yield (rows[0], columns[0]), (rows[0] + height - 1, columns[0])


def _ods_cells(path: Path, name: str) -> Iterator[tuple[tuple[range, range], ElementTree.Element]]:
    """Each element for cells, with the rows and the columns that it stands for."""
    with ZipFile(path) as archive, archive.open("content.xml") as content:
        tables = ElementTree.parse(content).iterfind(".//{*}spreadsheet/{*}table")
    table, top = next(each for each in tables if _attributes(each)["name"] == name), 0
    for row in table.iterfind(".//{*}table-row"):
        rows, left = range(top, top + int(_attributes(row).get("number-rows-repeated", 1))), 0
        for cell in row:
            columns = range(left, left + int(_attributes(cell).get("number-columns-repeated", 1)))
            yield (rows, columns), cell
            left = columns.stop
        top = rows.stop


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    """Without their namespaces, so that LibreOffice's own `value-type`, the later one, wins."""
    return {name.rpartition("}")[2]: value for name, value in element.items()}


def _ods_text(cell: ElementTree.Element) -> Shown | None:
    about = _attributes(cell)
    kind, paragraph = about.get("value-type"), cell.find("{*}p")
    if paragraph is None:
        return _uncomputed(about["formula"]) if "formula" in about and not kind else None
    text = "".join(paragraph.itertext()).strip()
    return None if kind in ("string", None) else _error(text) if kind == "error" else Shown(text)


READERS: dict[str, Callable[[Path, str], Cells]] = {
    ".xlsx": _xlsx,
    ".xlsm": _xlsx,
    ".xls": _xls,
    ".ods": _ods,
}
