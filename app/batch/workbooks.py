"""Workbooks: one sheet's cells as a table."""

import datetime
from collections import defaultdict
from typing import Any

from ..errors import DatasetError
from .job import BatchJob
from .rows import Dataset, optional_library
from .shown import READERS, ods_merges
from .tables import Record, read_table

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Grid = dict[int, dict[int, Any]]  # the filled cells, by row and column from 0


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
