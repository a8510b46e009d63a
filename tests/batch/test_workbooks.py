"""Workbooks. LibreOffice saved the three in `stored/`, and shows their cells as in `SHOWN`."""

import datetime
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter

from tests.batch.conftest import prompts
from tokenmill.cli.batch.readers import open_dataset
from tokenmill.cli.batch.rows import BatchJob
from tokenmill.errors import TokenmillError

STORED = Path(__file__).with_name("stored")
SHOWN = ["007", "12.5%", "1,234.50 €", "03.05.2026", "14:30", 2026, "TRUE", "3.00", "#N/A", "tea"]
DAY = datetime.datetime(2026, 5, 3, 14, 30)


def fields(path, **options):
    with open_dataset(BatchJob(path, path, **options)) as dataset:
        return [row.fields for row in dataset.rows]


@pytest.fixture
def book(tmp_path):
    def saved(*rows, code=None, epoch=None):
        made = openpyxl.Workbook()
        made.epoch = epoch or made.epoch
        for row in rows:
            made.active.append(row)
        if code:
            made.active["A2"].number_format = code
        made.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return saved


def test_a_table_below_a_title_and_a_choice_of_sheets(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active["B2"] = "Phrases for May"
    cells = [("No.", "English", "Due"), (1, "Good morning.", DAY.date()), (2, 2026)]
    for number, row in enumerate(cells, 4):
        for column, value in enumerate(row, 2):
            book.active.cell(number, column, value)
    book.create_sheet("empty")
    book.save(path)
    assert prompts(path) == prompts(path, header=4) == ["Good morning.", "2026"]
    with open_dataset(BatchJob(path, path)) as dataset:
        first = next(dataset.rows)
    assert first.line == 5
    assert first.fields == {"No.": 1, "English": "Good morning.", "Due": "2026-05-03"}
    for row in (["text"], ["007"]):
        book["empty"].append(row)
    book.save(path)
    assert prompts(path, sheet="empty") == ["007"]
    for sheet in (None, "third"):
        with pytest.raises(TokenmillError, match="--sheet among 'Sheet', 'empty'"):
            prompts(path, sheet=sheet)


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_a_cell_gives_what_it_shows_in_each_format(suffix):
    *rows, upper, lower = fields(path := STORED / f"cells.{suffix}")
    assert [row["text"] for row in rows] == SHOWN
    assert upper["kind"] == lower["kind"] == "merged"
    with pytest.raises(TokenmillError, match="the column 'text' has the error #N/A"):
        prompts(path)
    assert prompts(path, stored_values=True)[:3] == ["7", "0.125", "1234.5"]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (2134, "00000", "02134"),
        (5551234567, r"\(###\)\ ###\-####", "(555) 123-4567"),
        (2.5, "0", "3"),
        (19.9, "0.00", "19.90"),
        (0.07, "0%", "7%"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (9.5, "[$£-809]#,##0.00", "£9.50"),
        (1.5, "# ?/?", "1 1/2"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (4111111111111110, "General", "4111111111111110"),
        (1.5e20, "General", "150000000000000000000"),
        (DAY, "d mmmm yyyy", "3 May 2026"),
        (DAY, "dd.mm.yyyy hh:mm:ss.0", "03.05.2026 14:30:00.0"),
        (DAY, "h:mm AM/PM", "2:30 PM"),
        (DAY, "mm-dd-yy", "2026-05-03"),  # openpyxl's name for the system's own date
        (datetime.timedelta(hours=42), "[h]:mm", "42:00"),
        ("one_x000D_\ntwo", "@", "one\r\ntwo"),
    ],
)
def test_number_formats(book, value, code, shown):
    for epoch in (None, openpyxl.utils.datetime.MAC_EPOCH):
        assert prompts(book(["Value"], [value], code=code, epoch=epoch)) == [shown]


@pytest.mark.parametrize(("cell", "words"), [("#REF!", "the error #REF!"), ("=A1", "no value")])
def test_a_cell_with_no_value_fails_only_a_prompt_that_needs_it(book, cell, words):
    path = book(["text", "note"], ["tea", cell])
    assert (prompts(path), fields(path)[0]["note"]) == (["tea"], cell)
    with pytest.raises(TokenmillError, match=words):
        prompts(path, template="{text} {note}")
    with pytest.raises(TokenmillError, match=words):
        prompts(book(["text"], ["tea"], [cell]))


def test_the_zero_that_xlsxwriter_stores_for_a_formula_is_no_value(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["text", 0, "=1+1"])
        sheet.write_formula(3, 0, "=1+2", value=3)
    assert [row["text"] for row in fields(path)] == [0, "=1+1", 3]
