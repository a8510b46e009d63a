"""Pictures in a batch: in messages, and by `--picture-column`."""

import csv
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.pictures.models import data_url, picture, saved, turn
from tokenmill import LLM, cli
from tokenmill.cli import batch as command
from tokenmill.cli.batch import prompts, readers, rows

GREEDY = {"temperature": 0, "max_new_tokens": 12}
COLUMN = "--picture-column", "source"  # a name that could be a prompt's
ONE, TWO = picture(1), picture(2)
LARGE = saved(ONE) + bytes(40_000)  # more than a workbook's cell holds


@pytest.fixture(scope="module")
def answers(with_eyes):
    """What `LLM` says to "red tea", after each of these sets of pictures."""
    shown = {"none": [], "one": [ONE], "two": [TWO], "both": [ONE, TWO]}
    with LLM(with_eyes("idefics3"), device="cpu") as llm:
        found = {
            name: llm.generate([turn(*each, "red tea")], **GREEDY).generated_text
            for name, each in shown.items()
        }
    assert len(set(found.values())) == len(found)
    return found


@pytest.fixture
def look(batch, with_eyes, tmp_path):
    """Runs rows, or the file of this name, through a model with eyes."""
    (tmp_path / "one.png").write_bytes(saved(ONE))
    (tmp_path / "two.png").write_bytes(saved(TWO))
    model, parameters = with_eyes("idefics3"), json.dumps(GREEDY)

    def run(given, *flags):
        if not isinstance(given, str):
            return batch(given, *flags, parameters=parameters, model=model)
        words = [tmp_path / given, batch.output, "--model-id", model, "--device", "cpu", *flags]
        return cli.run(["batch", *map(str, words), "--parameters", parameters])

    return run


def test_pictures_in_messages_resume_and_export(look, batch, answers, tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "_LONGEST_LITERAL", 1000)
    messages = [turn(LARGE, "red tea")]
    parts = [{"type": "input_image", "image_url": data_url(TWO)}]
    parts += [{"type": "input_text", "text": "red tea"}]
    response = {"input": [{"role": "user", "content": parts}]}
    named = {"type": "image_url", "image_url": {"url": str(tmp_path / "one.png")}}
    lines = [
        {"messages": messages},
        {"messages": repr(messages)},  # as pandas writes them
        {"custom_id": "a", "body": {"messages": messages}},
        {"custom_id": "b", "url": "/v1/responses", "body": response},
        {"messages": [{"role": "user", "content": [named]}]},
    ]
    assert look(lines[:1]) == 0
    for suffix in ("csv", "parquet", "xlsx"):
        assert look(lines, "--export", tmp_path / f"all.{suffix}") == 1
    table = pq.read_table(tmp_path / "all.parquet").to_pydict()
    assert table["generated_text"] == [*[answers["one"]] * 3, answers["two"], None]
    assert "opens no file" in table["error"][-1]
    assert json.loads(table["messages"][0]) == messages
    assert data_url(LARGE) in (tmp_path / "all.csv").read_text()
    with zipfile.ZipFile(tmp_path / "all.xlsx") as book:
        assert "base64,…" in book.read("xl/worksheets/sheet1.xml").decode()


def test_each_kind_of_cell(look, batch, answers, tmp_path):
    (tmp_path / "cut.png").write_bytes(saved(ONE)[:200])
    good = {"one.png": "one", data_url(TWO): "two", '["one.png", "two.png"]': "both", "": "none"}
    bad = {"absent.png": "no file", "cut.png": "damaged", "[7]": "got 7"}
    bad["https://pictures.invalid/a.png"] = "no address is fetched"
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Source", "ask"), *((x, "red tea") for x in [*bad, *good])])
    assert look("in.csv", *COLUMN) == 1
    texts = batch.texts()
    assert texts[len(bad) :] == [answers[name] for name in good.values()]
    assert all(words in text for words, text in zip(bad.values(), texts, strict=False))


def test_parquets_bytes_are_shown_and_not_repeated(look, batch, answers, tmp_path):
    cells = [{"bytes": LARGE, "path": "absent.png"}, {"bytes": None, "path": "two.png"}, None]
    pq.write_table(pa.table({"source": cells}), tmp_path / "in.parquet")
    flags = *COLUMN, "--template", "red tea"
    assert look("in.parquet", *flags) == 0
    assert look("in.parquet", *flags, "--export", tmp_path / "all.xlsx") == 0
    assert batch.texts() == [answers[name] for name in ("one", "two", "none")]
    assert batch.output.stat().st_size < 2000


def test_a_changed_file_runs_again_and_a_lost_one_keeps_its_answer(
    look, batch, answers, tmp_path, caplog
):
    lines = [{"source": name, "drink": "tea"} for name in ("one.png", "two.png")]
    flags = *COLUMN, "--template", "red {drink}"
    assert (look(lines, *flags), batch.texts()) == (0, [answers["one"], answers["two"]])
    (tmp_path / "two.png").replace(tmp_path / "one.png")
    assert (look(lines, *flags), batch.texts()) == (0, [answers["two"]] * 2)
    assert "their pictures are gone" in caplog.text

    record = tmp_path / "out.jsonl.run.json"
    released = json.loads(record.read_text())
    del released["--picture-column"]
    assert look(lines, *flags[2:]) == 1
    record.write_text(json.dumps(released))
    assert look(lines, *flags) == 1
    assert caplog.text.count("other settings: --picture-column") == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (COLUMN, "--picture-column: "),  # the model has no eyes
        ((*COLUMN, "--raw"), "which --raw leaves out"),
        (("--picture-column", "file"), "no column 'file'"),
    ],
)
def test_what_no_row_could_do_is_refused_at_the_start(batch, caplog, flags, words):
    assert batch([{"source": "one.png", "prompt": "red tea"}], *flags) == 1
    assert words in caplog.text
    assert not (batch.output.exists() and batch.records())


def test_few_large_rows_are_read_ahead(look, batch, answers, monkeypatch):
    for module in (command, rows):
        monkeypatch.setattr(module, "MOST_HELD", len(data_url(LARGE)) * 3 // 2)
    json_rows, ahead = readers.json_rows, []

    def watched(*arguments, **options):
        for row in json_rows(*arguments, **options):
            if batch.output.exists():  # the survey is over
                ahead.append(row.line - len(batch.records()))
            yield row

    monkeypatch.setattr(readers, "json_rows", watched)
    assert look([{"messages": [turn(LARGE, "red tea")]}] * 5) == 0
    assert (max(ahead), batch.texts()) == (2, [answers["one"]] * 5)
