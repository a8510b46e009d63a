import gzip
import json

import datasets
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from tests.batch.conftest import prompts
from tokenmill.cli.batch.prompts import prompt_of
from tokenmill.cli.batch.readers import open_dataset
from tokenmill.cli.batch.rows import BatchJob
from tokenmill.errors import TokenmillError

TEXTS = ["thé, vert", 'say "hi"; go', "3"]
ROWS = [{"id": str(i), "prompt": text} for i, text in enumerate(TEXTS)]
CSV = 'id,prompt\n0,"thé, vert"\n1,"say ""hi""; go"\n2,3\n'
SEMICOLONS = 'id;prompt\n0;thé, vert\n1;"say ""hi""; go"\n2;3\n'
TABS = 'id\tprompt\n0\tthé, vert\n1\tsay "hi"; go\n2\t3'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GREETINGS = ["Good morning.", "Wait; do not pay.", "Bye"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("id,prompt", "ID, Prompt ")),
        ("a.csv", f"Prompts, May\n\n{CSV},\n\n"),
        ("a.csv", f"Prompts, May\n{CSV}"),
        ("a.csv", f"Prompts,\nDate:,2026-05-03\n,\n{CSV}"),
        ("a.csv", CSV.removeprefix("id")),
        ("a.csv", f"sep=;\n{SEMICOLONS}"),
        ("a.csv", f"# exported by hand, today\n{SEMICOLONS}"),
        ("a.csv", "text\n" + "\n".join(TEXTS)),
        ("a.csv", "Prompts for May\n\ntext\n" + "\n".join(TEXTS)),
        ("a.tsv", TABS),
        ("a.txt", TABS),
        ("a.jsonl", f"\n{JSONL}\n"),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, ensure_ascii=False)),
        ("a.json", json.dumps(TEXTS, indent=2) + "\n"),
        ("a.json", json.dumps({"data": ROWS}, indent=2)),
        ("a.txt", "\n\n".join(TEXTS)),
    ],
)
def test_files_as_people_save_them(read, name, text, encoding):
    for newline in ("\n", "\r\n", "\r"):
        data = text.replace("\n", newline).encode(encoding)
        assert read(name, data) == read(f"{name}.gz", gzip.compress(data)) == TEXTS


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (
            "id,kind,body\n1,article,Some text\n2,note,Other\n",
            {"column": "body"},
            ["Some text", "Other"],
        ),
        ("English\n" + "\n".join(GREETINGS), {}, GREETINGS),
        ("English text\n" + "\n".join(GREETINGS), {}, GREETINGS),
        ("\n".join(GREETINGS), {"no_header": True}, GREETINGS),
        ("Hello, you\nYes, please\n", {"no_header": True}, ["Hello, you", "Yes, please"]),
        ("text\nHello, you\nYes, please\n", {}, ["Hello, you", "Yes, please"]),
        (
            "English\nHello, you\nYes, please\n",
            {"column": "english"},
            ["Hello, you", "Yes, please"],
        ),
        ("1,tea\n2,rain\n", {"no_header": True, "column": "column_2"}, ["tea", "rain"]),
        ("Title\nid,English\n1,tea\n", {"column": "english"}, ["tea"]),
        ("Report,May\n\nid,text\n1,tea\n", {"header": 3}, ["tea"]),
        ("text,2025,2026\ntea,1,2\n", {}, ["tea"]),
        ("id,text,note,more\n1,tea\n2,rain\n", {}, ["tea", "rain"]),
        ("id:text\n1:tea, hot\n", {"delimiter": ":"}, ["tea, hot"]),
        ("text\nذهب أحمد\n".encode("cp1256"), {"encoding": "cp1256"}, ["ذهب أحمد"]),
    ],
)
def test_the_header_is_the_tables_first_row(read, text, options, expected):
    assert read("a.csv", text, **options) == expected


@pytest.mark.parametrize(
    ("name", "data", "options", "words"),
    [
        ("a.csv", "id,kind,body\n1,article,Some text\n2,note,Other\n", {}, "'id', 'kind', 'body'"),
        ("a.csv", "who,kind,body\nAnn,article,Tea\nBo,note,Rain\n", {}, "'who', 'kind', 'body'"),
        ("a.csv", "\n".join(GREETINGS), {}, "--no-header"),
        ("a.csv", "Good morning\nSee you soon\nGo home now\n", {}, "--no-header"),
        ("a.csv", "house\ngarden\ntext\ntree\n", {}, "--no-header"),
        ("a.csv", "1,tea\n2,text\n", {}, "--no-header"),
        ("a.csv", "Report,May\n\nid,text\n1,tea\n", {}, "line 1 or line 3 could be the header"),
        ("a.csv", "Phrases\n\nEnglish\nGood morning.\n", {}, "--header"),
        ("a.csv", "text,text\n", {}, "twice"),
        ("a.csv", '"id,text"\n"1,Good morning"\n"2,See you"\n', {}, "whole row in one cell"),
        ("a.csv", CSV, {"delimiter": "ab"}, "--delimiter must be one character"),
        ("a.csv", CSV, {"encoding": "zip"}, "--encoding zip is unknown"),
        ("a.csv", CSV, {"sheet": "a"}, "--sheet does not apply"),
        ("a.csv", bytes(range(256)) * 9, {}, "not text"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], {}, "cannot read"),
        ("a.docx", b"PK\x03\x04", {}, "save as text"),
        ("a.odt", b"PK\x03\x04", {}, "save as text"),
        ("a.xlsx", b"PK\x03\x04", {}, "as a workbook"),
        ("a.parquet", b"x", {}, "as Parquet"),
        ("a.arrow", b"x" * 20, {}, "as Arrow"),
    ],
)
def test_what_is_unclear_or_unreadable_is_named(read, name, data, options, words):
    with pytest.raises(TokenmillError, match=words):
        read(name, data, **options)


@pytest.mark.parametrize(
    ("name", "data", "word"),
    [
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', "quote"),
        ("a.csv", "id,prompt\n1,a\n2,x,y\n3,b\n", "3 cells"),
        ("a.csv", "id,prompt\n1,a\n2,thé\n3,b\n".encode("cp1252"), "--encoding"),
        ("a.jsonl", '"a"\n\n{"prompt": \n"b"\n', "JSON"),
    ],
)
def test_a_bad_row_costs_only_itself(read, name, data, word):
    first, (line, error), last = read(name, data, encoding="utf-8")
    assert (first, line, word in error, last) == ("a", 3, True, "b")


def test_an_array_keeps_its_numbers_and_what_came_before_an_error(tmp_path):
    row = {"text": "a", "id": 2**70, "scores": [0.1, 1e-30, {"x": 2.0}]}
    (path := tmp_path / "a.json").write_text(json.dumps([row, row])[:-9])
    with open_dataset(BatchJob(path, path)) as dataset:
        whole, broken = dataset.rows
    assert json.dumps(whole.fields) == json.dumps(row)
    assert (broken.line, "cannot be read from this item on" in broken.error) == (2, True)


def test_an_array_may_have_pythons_nan(read):
    assert read("a.json", json.dumps([ROWS[0], ROWS[1] | {"id": float("nan")}, ROWS[2]])) == TEXTS


def test_lines_with_tabs_can_still_be_prompts(read):
    assert read("a.txt", "a\tb\nc\td\n", delimiter="none") == ["a\tb", "c\td"]


def test_arrow_and_its_folders(tmp_path):
    table, saved = pa.Table.from_pylist(ROWS), datasets.Dataset.from_list(ROWS)
    parquet.write_table(table, tmp_path / "a.parquet")
    feather.write_feather(table, tmp_path / "a.arrow")
    saved.save_to_disk(tmp_path / "shards", num_shards=2)
    datasets.DatasetDict(train=saved).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=saved, test=saved).save_to_disk(tmp_path / "two")
    for name in ("a.parquet", "a.arrow", "shards", "one", "two/test/data-00000-of-00001.arrow"):
        assert prompts(tmp_path / name) == TEXTS
    for name, words in (("two", "several splits.*two/train"), (".", "not one that")):
        with pytest.raises(TokenmillError, match=words):
            prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", "text\n" + "\n".join(TEXTS) + "\n"),
        ("a.tsv", TABS + "\n"),
        ("a.txt", "\n".join(TEXTS) + "\n"),
        ("a.txt", CSV),
        ("a.txt", JSONL),
        ("a.txt", json.dumps(ROWS, indent=2) + "\n"),
        ("a.jsonl", JSONL),
        ("a.json", json.dumps(ROWS) + "\n"),
        ("a.json", json.dumps({"data": ROWS}, indent=2) + "\n"),
        ("a.md", '| id | text |\n|---|:--|\n|0|thé, vert|\n|1|say "hi"; go|\n|2|3|\n'),
    ],
)
def test_a_pasted_file_with_or_without_its_fences(read, name, text):
    for pasted in ("{}", "```\n{}```", "```csv\n{}\n```\n\n", "{}```\n", "~~~\n{}~~~\n"):
        assert read(name, pasted.format(text)) == TEXTS


def test_a_fence_within_a_cell_stays(read):
    code = "Fix:\n```python\nx = 1\n```\nThanks"
    assert read("a.csv", f'id,text\n1,"{code}"\n') == read("a.csv", f'text\n"{code}"') == [code]


def test_joined_files_repeat_their_header(read):
    assert read("a.csv", CSV + CSV) == read("a.csv", f"\ufeff{CSV}\ufeff{CSV}") == TEXTS * 2


@pytest.mark.parametrize(
    "first", ["Hello, text", '["b", "a"] is a list. Sort it.', '{"a": 1}: why?']
)
def test_sentences_are_no_table_and_no_json(read, first):
    lines = [first, "Yes, please", "No, thanks"]
    assert read("a.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize(("usual", "other"), [("text", "due"), ("prompt", "source"), ("a", "b")])
def test_a_row_that_lacks_its_prompt_takes_no_other_field(tmp_path, usual, other):
    rows = [{usual: "tea", other: "web"}] * 2 + [{other: "web"}]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    with open_dataset(job := BatchJob(path, path)) as dataset:
        *_, lacking = dataset.rows
    with pytest.raises(TokenmillError, match="no column is obviously the prompt"):
        prompt_of(lacking, job)
