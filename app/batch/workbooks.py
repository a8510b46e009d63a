"""Workbooks: one sheet's cells as a table."""

import datetime
from typing import Any

from ..errors import DatasetError
from .job import BatchJob
from .rows import Dataset, optional_library
from .tables import Record, read_table

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(job: BatchJob) -> Dataset:
    calamine = optional_library("python_calamine", "spreadsheets")
    try:
        book = calamine.CalamineWorkbook.from_path(job.source)
        names = [job.sheet] if job.sheet else _shown_sheets(book, calamine)
        if job.sheet and job.sheet not in book.sheet_names:
            raise _which_sheet(job, f"no sheet {job.sheet!r}", book.sheet_names)
        sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start is not None]
    except calamine.CalamineError as error:
        raise DatasetError(f"cannot read {job.source} as a workbook: {error}") from error
    if len(sheets) > 1:
        raise _which_sheet(job, "several sheets", [sheet.name for sheet in sheets])
    if not sheets:
        return Dataset(())
    records = (
        Record(number, [_value(cell) for cell in cells])
        for number, cells in enumerate(sheets[0].iter_rows(), 1)
    )
    return read_table(job, records, [f"the sheet {sheets[0].name!r}"])


def _shown_sheets(book: Any, calamine: Any) -> list[str]:
    wanted = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    return [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == wanted]


def _which_sheet(job: BatchJob, problem: str, names: list[str]) -> DatasetError:
    listed = ", ".join(map(repr, names))
    return DatasetError(f"{job.source} has {problem}; choose with --sheet among {listed}")


def _value(cell: Any) -> Any:
    """A workbook stores every number as a float."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return int(cell)
    return str(cell) if isinstance(cell, datetime.timedelta) else cell
