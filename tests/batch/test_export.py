"""Exports, read back by other libraries than those that wrote them."""

import csv

import openpyxl
import pytest
from pyarrow import parquet

TEXTS = ["=1+1", "@SUM(A1)", "-2+3", "007", "-5", "<r><t>a</t></r>", "http://a.b", 'é "x",\n茶']
ROWS = [
    {"id": n, "prompt": "tea", "=note": text, "warnings": "own", "more": [n] if n else 10**18}
    for n, text in enumerate(TEXTS)
]
ROWS[-1]["prompt"] = ""
COLUMNS = ["id", "prompt", "=note", "input_warnings", "more"]
COLUMNS += ["generated_text", "finish_reason", "warnings", "error"]


def test_in_a_workbook_text_stays_text(batch, tmp_path):
    path = tmp_path / "out.xlsx"
    assert batch(ROWS, "--export", path) == 1
    header, *rows = openpyxl.load_workbook(path).active.iter_rows()
    assert [cell.value for cell in header] == COLUMNS
    assert [(row[2].value, row[2].data_type, row[2].hyperlink) for row in rows] == [
        (text, "s", None) for text in TEXTS
    ]
    assert [cell.value for cell in rows[0][:5:4]] == [0, str(10**18)]
    assert (rows[1][6].value, rows[-1][8].value) == ("length", "`inputs` cannot be empty")


def test_in_csv_no_formula_runs(batch, tmp_path):
    path = tmp_path / "out.csv"
    assert [batch(ROWS), batch(ROWS, "--export", path)] == [1, 1]
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=note"] for row in rows] == [f"'{text}" for text in TEXTS[:3]] + TEXTS[3:]
    assert [row["generated_text"].lstrip("'") for row in rows[:-1]] == batch.texts()[:-1]


def test_parquet_keeps_plain_types(batch, tmp_path):
    path = tmp_path / "out.parquet"
    assert batch(ROWS, "--export", path) == 1
    table = parquet.read_table(path).to_pydict()
    assert (list(table), table["id"], table["=note"]) == (COLUMNS, [*range(8)], TEXTS)
    assert (table["more"][1], table["generated_text"]) == ("[1]", [*batch.texts()[:-1], None])


def test_a_cell_that_a_workbook_would_cut_is_refused_and_the_results_stay(batch, tmp_path, caplog):
    assert batch([{"prompt": "tea", "long": "x" * 40_000}], "--export", tmp_path / "out.xlsx") == 1
    assert "row 1 does not fit a workbook" in caplog.text
    assert (len(batch.records()), list(tmp_path.glob("*xlsx*"))) == (1, [])


@pytest.mark.parametrize(("name", "words"), [("a.pdf", "must end in"), ("no/a.csv", "no folder")])
def test_a_wrong_export_stops_before_the_run(batch, tmp_path, caplog, name, words):
    assert batch(ROWS, "--export", tmp_path / name) == 1
    assert (words in caplog.text, batch.output.exists()) == (True, False)
