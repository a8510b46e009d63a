import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from tokenmill.batch import readers
from tokenmill.batch.readers import read_rows
from tokenmill.batch.rows import prompt_column
from tokenmill.errors import DatasetError

TEXTS = ["thé, vert", 'say "hi"; go', "3"]
ROWS = [{"id": str(i), "prompt": text} for i, text in enumerate(TEXTS)]
CSV = 'id,prompt\n0,"thé, vert"\n1,"say ""hi""; go"\n2,3\n'
SEMICOLONS = 'id;prompt\n0;thé, vert\n1;"say ""hi""; go"\n2;3\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, data, column=None):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    rows = read_rows(tmp_path / name, column)
    return [
        (row.line, row.error) if row.error else row.fields[prompt_column(row.fields, column)]
        for row in rows
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("id,prompt", "ID, Prompt ")),
        ("a.csv", f"Prompts, May\n\n{CSV},\n\n"),
        ("a.csv", f"sep=;\n{SEMICOLONS}"),
        ("a.tsv", 'id\tprompt\n0\tthé, vert\n1\tsay "hi"; go\n2\t3'),
        ("a.jsonl", f"\n{JSONL}\n"),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps(TEXTS, indent=2) + "\n"),
        ("a.json", json.dumps({"data": ROWS}, indent=2)),
        ("a.txt", "\n\n".join(TEXTS)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    assert read(tmp_path, name, text.replace("\n", newline).encode(encoding)) == TEXTS


def test_an_array_is_read_across_blocks(tmp_path, monkeypatch):
    for size in range(2, 12):
        monkeypatch.setattr(readers, "BLOCK", size)
        assert read(tmp_path, "a.json", json.dumps(ROWS, indent=1)) == TEXTS


def test_parquet_and_a_named_column(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), path := tmp_path / "made")
    assert read(tmp_path, "a.parquet", path.read_bytes()) == TEXTS
    assert read(tmp_path, "a.csv", "Title\n" + CSV.replace("prompt", "English"), "english") == TEXTS


@pytest.mark.parametrize(
    ("name", "data", "word"),
    [
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', "quote"),
        ("a.csv", "id,prompt\n1,a\n2,x,y\n3,b\n", "3 cells"),
        ("a.csv", "id,prompt\n1,a\n2,thé\n3,b\n".encode("cp1252"), "UTF-8"),
        ("a.jsonl", '"a"\n\n{"prompt": \n"b"\n', "JSON"),
    ],
)
def test_a_bad_row_costs_only_itself(tmp_path, name, data, word):
    first, (line, error), last = read(tmp_path, name, data)
    assert (first, line, word in error, last) == ("a", 3, True, "b")


@pytest.mark.parametrize(
    ("name", "data", "word"),
    [
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.parquet", b"x", "Parquet"),
        ("a.csv", "text,text\n", "twice"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, data, word):
    with pytest.raises(DatasetError, match=word):
        read(tmp_path, name, data)
