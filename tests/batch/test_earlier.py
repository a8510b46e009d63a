"""What a release began is finished as that release would have, and says so.

Commit b1e3143 wrote the results and the record in `stored/`: never edit one. Commit f671847 kept no
record, and wrote `tests/released/stored/results.jsonl`.
"""

import json
from pathlib import Path

import pytest

from tests.serving import user
from tokenmill import cli

STORED = Path(__file__).with_name("stored")
FIRST = STORED.parents[1] / "released" / "stored"


@pytest.fixture
def resume(batch):
    """Continues an output from the first lines of these results, and returns its rows."""

    def run(source, results, lines, *flags, record=True):
        whole = results.read_bytes().splitlines(keepends=True)
        batch.output.write_bytes(b"".join(whole[:lines]) + b"".join(whole[lines:])[:9])
        model = str((FIRST / "model").resolve())
        if record:
            kept = json.loads((STORED / "run.json").read_text()) | {"--model-id": model}
            batch.output.with_name("out.jsonl.run.json").write_text(json.dumps(kept))
        words = ["batch", source, batch.output, "--model-id", model, "--backend", "decoder"]
        words += ["--quantize", "none", "--device", "cpu", "--parameters", '{"max_new_tokens": 6}']
        assert cli.run([*map(str, words), *flags]) == 1  # each file has a bad row
        return batch.texts()

    return run


@pytest.mark.parametrize("name", ["chats.jsonl", "cells.xlsx", "pasted.csv"])
def test_the_second_releases_results_go_on_under_their_meaning(resume, batch, caplog, name):
    results = STORED / f"{Path(name).stem}-results.jsonl"
    for record in (True, False):  # the second time, under the record that the first left
        caplog.clear()
        resume(STORED / name, results, 1, record=record)
        assert batch.output.read_bytes() == results.read_bytes()
        assert "as the earlier release that began it" in caplog.text
    resume(STORED / name, results, 99, "--export", str(table := batch.output.with_suffix(".csv")))
    assert (table.exists(), batch.output.read_bytes()) == (True, results.read_bytes())


def test_their_record_still_guards_them(resume, caplog):
    texts = resume(STORED / "chats.jsonl", STORED / "chats-results.jsonl", 1, "--column", "system")
    assert (len(texts), "--column was null" in caplog.text) == (1, True)


def test_the_first_releases_results_stay_raw_unless_mixing_is_asked_for(resume, batch, caplog):
    files = FIRST / "rows.csv", FIRST / "results.jsonl"
    lines = map(json.loads, files[1].read_bytes().splitlines())
    raw = [each.get("generated_text", each.get("error")) for each in lines]
    assert resume(*files, 2, record=False) == raw
    assert "or give --resume-anyway" in caplog.text
    batch.output.with_name("out.jsonl.run.json").unlink()
    mixed = resume(*files, 2, "--resume-anyway", record=False)
    assert (mixed[:2], len(mixed), mixed != raw) == (raw[:2], 5, True)


def as_if_earlier(batch):
    record = batch.output.with_name("out.jsonl.run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 1}))


def test_a_new_output_has_todays_meaning_beside_an_old_record(batch, small):
    assert batch([{"prompt": "tea"}]) == 0
    as_if_earlier(batch)
    batch.output.unlink()
    assert [batch([{"prompt": "tea"}] * count) for count in (1, 2)] == [0, 0]
    assert batch.texts() == [small.text(user("tea"))] * 2


def test_a_translation_that_was_begun_whole_goes_on_whole(batch, translator, shared):
    text, model = "the rain. the tea. my name.", translator("marian")
    flags = "--model-id", model
    assert batch([{"text": text}], *flags) == 0
    as_if_earlier(batch)
    assert batch([{"text": text}] * 2, *flags) == 0
    assert batch.texts()[1] == shared(model).text(text, split="none")
