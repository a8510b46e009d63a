import json

import pytest

from tests.serving import user
from tokenmill import cli, launcher
from tokenmill.batch.results import open_results

ROWS = [{"id": i, "prompt": f"the {'rain ' * (i % 5)}{i}"} for i in range(40)]


@pytest.fixture
def batch(checkpoint, tmp_path, monkeypatch):
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)

    def run(rows, *flags, parameters='{"max_new_tokens": 12}'):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = [str(tmp_path / name) for name in ("in.jsonl", "out.jsonl")]
        model = ["--model-id", str(checkpoint("mistral")), "--device", "cpu"]
        return cli.run(["batch", *files, *model, "--parameters", parameters, *flags])

    run.output = tmp_path / "out.jsonl"
    return run


def records(batch):
    return [json.loads(line) for line in batch.output.read_bytes().splitlines()]


def test_rows_keep_their_order_and_fields_and_a_bad_one_is_recorded(batch, small):
    chat, clash = {"messages": user("tea")}, {"prompt": "a", "generated_text": "old"}
    assert batch([*ROWS, {"prompt": ""}, chat, clash, {"id": 7}]) == 1
    *plain, empty, chatted, kept, lacking = records(batch)
    assert plain == [row | small.generate(row["prompt"]) for row in ROWS]
    assert chatted == chat | small.generate(user("tea"))
    assert kept == {"prompt": "a", "input_generated_text": "old"} | small.generate("a")
    assert [(empty["line"], "empty" in empty["error"]), lacking["line"]] == [(41, True), 44]


@pytest.mark.parametrize("extra", [0, 3, 40])
def test_an_interrupted_run_is_continued(batch, extra):
    assert batch(ROWS) == 0
    whole = batch.output.read_bytes()
    done = b"".join(whole.splitlines(keepends=True)[:9])
    marked = done.replace(b'"generated_text": "', b'"generated_text": "earlier')
    batch.output.write_bytes(marked + whole[len(done) :][:extra])
    assert batch(ROWS) == 0
    assert batch.output.read_bytes() == marked + whole[len(done) :]


@pytest.mark.parametrize(
    "content", [b"my notes", b'{"id": 5, "generated_text": "x"}\n', json.dumps(ROWS[0]).encode()]
)
def test_another_file_is_never_overwritten(batch, caplog, content):
    batch.output.write_bytes(content)
    assert (batch(ROWS), batch.output.read_bytes()) == (1, content)
    assert "choose another output file" in caplog.text


def test_what_would_fail_every_row_stops_the_run(batch, caplog):
    assert batch(ROWS, "--column", "english") == batch(ROWS, parameters='{"num_beams": 99}') == 1
    assert "'id', 'prompt'" in caplog.text
    assert "`num_beams` must be at most 64" in caplog.text
    assert records(batch) == []


def test_a_second_run_on_one_output_is_refused(batch, caplog):
    with open_results(batch.output):
        assert batch(ROWS) == 1
    assert "another run is writing" in caplog.text
    assert sorted(path.name for path in batch.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_tool_calls_leave_a_column_of_that_name_alone_and_resume(batch):
    rows = [{"messages": user("a"), "tool_calls": "expected"}]
    options = {"tools": [{"function": {"name": "f"}}], "tool_choice": "f", "max_new_tokens": 99}
    assert [batch(rows, parameters=json.dumps(options)) for _ in range(2)] == [0, 0]
    (record,) = records(batch)
    (call,) = record["details"]["tool_calls"]
    assert (record["tool_calls"], call["function"]) == (
        "expected",
        {"name": "f", "arguments": "{}"},
    )
