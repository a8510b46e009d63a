"""Exports, read back by other libraries than those that wrote them."""

import csv
import json
import os
import resource
import subprocess
import sys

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
    assert (rows[1][6].value, rows[-1][8].value) == (
        "length",
        "the prompt from the column 'prompt' is empty",
    )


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


def test_parquet_has_a_number_too_large_for_it_as_text(batch, tmp_path):
    assert batch([{"prompt": "tea", "id": 2**70}], "--export", tmp_path / "out.parquet") == 0
    assert parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist() == [str(2**70)]


@pytest.mark.parametrize(
    ("name", "count"), [("a.csv", 2000), ("a.parquet", 2000), ("a.xlsx", 2000), ("a.xlsx", 1)]
)
def test_with_no_room_there_is_one_message_and_the_old_export_stays(tmp_path, name, count):
    rows = [{"prompt": f"tea {n}"} for n in range(count)]
    for file, added in (("in.jsonl", {}), ("out.jsonl", {"generated_text": "red"})):
        (tmp_path / file).write_text("".join(json.dumps(row | added) + "\n" for row in rows))
    (tmp_path / name).write_text("old")
    result = subprocess.run(
        [sys.executable, "-m", "tokenmill", "batch", "in.jsonl", "out.jsonl", "--export", name],
        cwd=tmp_path,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # the limit would cut it short
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert f"cannot write {name}" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, "in.jsonl", "out.jsonl"]
    assert (tmp_path / name).read_text() == "old"
