import json
import signal
import subprocess
import sys

import pytest

from tests.serving import user
from tokenmill.cli.batch import RowRunner
from tokenmill.cli.batch.results import open_results
from tokenmill.cli.batch.rows import BatchJob
from tokenmill.errors import UnavailableError

ROWS = [{"id": i, "prompt": f"the {'rain ' * (i % 5)}{i}"} for i in range(40)]


def test_rows_keep_their_order_and_fields_and_a_bad_one_is_recorded(batch, small):
    chat, clash = {"messages": user("tea")}, {"prompt": "a", "generated_text": "old"}
    assert batch([*ROWS, {"prompt": ""}, chat, clash, {"id": 7}]) == 1
    records = [{k: v for k, v in each.items() if k != "details"} for each in batch.records()]
    *plain, empty, chatted, kept, lacking = records

    def reply(text):
        return {"generated_text": small.text(user(text))}

    assert plain == [row | reply(row["prompt"]) for row in ROWS]
    assert chatted == chat | reply("tea")
    assert kept == {"prompt": "a", "input_generated_text": "old"} | reply("a")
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
    assert batch.records() == []


def test_a_second_run_on_one_output_is_refused(batch, caplog):
    with open_results(BatchJob(batch.output, batch.output)):
        assert batch(ROWS) == 1
    assert "another run is writing" in caplog.text
    assert sorted(path.name for path in batch.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_tool_calls_leave_a_column_of_that_name_alone_and_resume(batch, roomy):
    rows = [{"messages": user("a"), "tool_calls": "expected"}]
    options = {"tools": [{"function": {"name": "f"}}], "tool_choice": "f", "max_new_tokens": 99}
    assert [batch(rows, parameters=json.dumps(options), model=roomy) for _ in range(2)] == [0, 0]
    (record,) = batch.records()
    (call,) = record["details"]["tool_calls"]
    assert (record["tool_calls"], call["function"]) == (
        "expected",
        {"name": "f", "arguments": "{}"},
    )


def test_cut_rows_are_marked_and_counted_also_on_resuming(batch, caplog):
    ended = {"prompt": "a", "parameters": {"logit_bias": {"2": 100}}}
    for _ in range(2):
        caplog.clear()
        assert batch([ROWS[1], ended, ROWS[2]]) == 0
        assert "2 of 3 rows were cut" in caplog.text
    reasons = [each.get("details", {}).get("finish_reason") for each in batch.records()]
    assert reasons == ["length", None, "length"]
    assert "the encoding utf-8, prompts from the column 'prompt'" in caplog.text


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ((), {"parameters": '{"max_new_tokens": 3}'}, '--parameters was {"max_new_tokens": 12}'),
        ((), {"model": "llama"}, "--model-id was"),
        (("--template", "say {prompt}"), {}, "--template was null"),
        (("--raw",), {}, "--raw was false"),
        (("--max-total-tokens", 64), {}, "--max-total-tokens was null"),
        (("--max-input-tokens", 64), {}, "--max-input-tokens was null"),
        (("--max-picture-tokens", 64), {}, "--max-picture-tokens was null"),
        (("--special-tokens-in-messages",), {}, "--special-tokens-in-messages was false"),
    ],
)
def test_resuming_otherwise_is_refused_unless_asked_for(batch, caplog, flags, options, words):
    assert batch(ROWS[:2]) == 0
    begun = batch.output.read_bytes()
    assert (batch(ROWS[:4], *flags, **options), batch.output.read_bytes()) == (1, begun)
    assert words in caplog.text
    assert batch(ROWS[:3], *flags, "--resume-anyway", **options) == 0
    assert batch(ROWS[:4], *flags, **options) == 0
    assert batch.output.read_bytes().startswith(begun)
    batch.output.unlink()
    assert batch(ROWS[:1]) == 0


def test_a_damaged_record_is_not_taken_for_none(batch, caplog):
    assert batch(ROWS[:1]) == 0
    batch.output.with_name("out.jsonl.run.json").write_text("")
    assert (batch(ROWS[:2]), "run.json cannot be read" in caplog.text) == (1, True)
    assert (batch(ROWS[:2], "--resume-anyway"), batch(ROWS[:3])) == (0, 0)


REQUEST = {"custom_id": "a", "body": {"messages": user("tea"), "temperature": 0}}


def test_rows_that_timed_out_are_tried_again_in_their_places(batch, small, caplog):
    rows = [ROWS[0], {"prompt": "a", "parameters": "x"}, REQUEST, ROWS[1], ROWS[2]]
    assert batch(rows[:1]) == 0
    first = batch.output.read_bytes().replace(b'text": "', b'text": "earlier')
    batch.output.write_bytes(first)
    batch.output.chmod(0o600)
    assert batch(rows[:4], "--request-timeout", "1e-9") == 1
    assert "2 of them may pass" in caplog.text
    caplog.clear()
    assert batch(rows) == 1
    assert ("Trying 2 failed rows" in caplog.text, "1 of 5 rows failed" in caplog.text) == (
        True,
    ) * 2
    _, bad, request, *plain = batch.records()
    assert (batch.output.read_bytes().startswith(first), bad["line"]) == (True, 2)
    assert (request["error"], request["response"]["status_code"]) == (None, 200)
    assert [each["generated_text"] for each in plain] == [
        small.text(user(row["prompt"])) for row in rows[3:]
    ]
    assert batch.output.stat().st_mode & 0o777 == 0o600


def test_any_failed_row_is_tried_again_on_request(batch):
    rows = [{"prompt": "tea", "parameters": {"num_beams": 3}}, ROWS[0]]
    assert [batch(rows, "--max-beams", 2), batch(rows), batch(rows, "--retry-failed")] == [1, 1, 0]
    assert [each["prompt"] for each in batch.records()] == [row["prompt"] for row in rows]


def test_a_retry_that_is_broken_off_loses_nothing(batch, monkeypatch):
    assert batch(ROWS[:3], "--request-timeout", "1e-9") == 1
    failed, run = batch.records(), RowRunner.run

    async def breaking(runner, row):
        if row.line == 2:
            raise UnavailableError("the engine stopped")
        return await run(runner, row)

    monkeypatch.setattr(RowRunner, "run", breaking)
    assert batch(ROWS[:3]) == 1
    retried, *others = batch.records()
    assert ("generated_text" in retried, others) == (True, failed[1:])


@pytest.mark.slow
def test_ctrl_c_says_how_to_go_on(checkpoint, tmp_path):
    (tmp_path / "in.txt").write_text("the rain\n" * 100_000)
    command = [sys.executable, "-m", "tokenmill", "batch", "in.txt", "out.jsonl", "--threads", "1"]
    command += ["--model-id", checkpoint("mistral"), "--parameters", '{"max_new_tokens": 2}']
    command = ["env", "--default-signal=INT", *command]  # a background job inherits it as ignored
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("row/s" in line and "| 0/" not in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        log = process.stderr.read()
    assert (process.returncode, "Traceback" in log) == (130, False)
    assert "stay in out.jsonl; run the same command again" in log
    assert (tmp_path / "out.jsonl").read_text().endswith("}\n")
