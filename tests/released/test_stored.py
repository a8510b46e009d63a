"""What a release stored always opens. Never edit a file in `stored/`.

Commit b1e3143 wrote those with `v2` in their names, and f671847 the others. The `expected` files
have what each release answered from its memories, in float32.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.serving import serve
from tokenmill import cli, launcher

STORED = Path(__file__).with_name("stored")
EXPECTED = {
    version: json.loads((STORED / name).read_text())
    for version, name in enumerate(["expected.json", "expected-v2.json"], 1)
}
KEYS = "bare,ada:secret"


@pytest.fixture
def client(tmp_path):
    with serve(STORED / "model", data_dir=tmp_path, api_key=KEYS, quantize="none") as client:
        yield client


def assert_listed(client, memory, *names):
    if "listed" in memory:  # version 1 had no such list
        listed = client.get(f"/memories/{memory['id']}/episodes").json()["episodes"]
        for name in names:
            assert [each[name] for each in listed] == [each[name] for each in memory["listed"]]


def assert_whole(client, memory):
    path = f"/memories/{memory['id']}"
    contents = client.get(path).json()
    assert (contents["turns"], contents["episodes"]) == (memory["turns"], memory["episodes"])
    assert contents["slots"] == memory.get("slots", 0)
    norms = [contents["memory_norm"], contents["momentum_norm"]]
    assert norms == pytest.approx(memory["norms"], rel=1e-5)
    options = {"memory_id": memory["id"], "temperature": 0}
    details = client.details(memory["question"], update_rule="none", **options)
    assert details["memory"]["episodes"] == memory["recalled"]
    # As token ids, since a prompt's dates differ between releases.
    its_prompt = client.encode("\n".join([*memory["recalled"], memory["question"]]))
    details = client.details(its_prompt, update_rule="none", **options)
    assert [token["id"] for token in details["tokens"]] == memory["answer"]
    total = sum(token["logprob"] for token in details["tokens"])
    assert total == pytest.approx(memory["logprob"], abs=1e-4)
    client.generate("one more turn.", **options)
    assert client.get(path).json()["turns"] == memory["turns"] + 1


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def old_store(tmp_path, version):
    shutil.copy(STORED / f"memories-v{version}.db", tmp_path / "memories.db")


@pytest.mark.usefixtures("old_store")
def test_a_store(client, version):
    for secret, memory in EXPECTED[version].items():
        client.headers["authorization"] = f"Bearer {secret}"
        listed = client.get("/memories").json()["memories"]
        assert [each["memory_id"] for each in listed] == [memory["id"]]
        assert_listed(client, memory, "id", "text", "created")
        assert_whole(client, memory)
        path = f"/memories/{memory['id']}"
        newest = client.get(f"{path}/episodes").json()["episodes"][0]["id"]
        client.delete(path)
        client.ok(f"{path}/episodes", {"texts": ["anew."]})
        assert client.get(f"{path}/episodes").json()["episodes"][0]["id"] == newest + 1


def test_an_export(client, version):
    memory = EXPECTED[version]["secret"]
    client.headers["authorization"] = "Bearer secret"
    content = (STORED / f"export-v{version}.safetensors").read_bytes()
    assert client.put(f"/memories/{memory['id']}/state", content=content).status_code == 204
    assert_listed(client, memory, "text", "created")
    assert_whole(client, memory)


def test_an_unfinished_batch_is_continued(tmp_path, monkeypatch):
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)
    whole = (STORED / "results.jsonl").read_bytes()
    done = whole.splitlines(keepends=True)[:3]
    (output := tmp_path / "out.jsonl").write_bytes(whole[: len(b"".join(done)) + 9])
    model = ["--model-id", STORED / "model", "--backend", "decoder", "--quantize", "none"]
    words = ["batch", STORED / "rows.csv", output, *model, "--parameters", '{"max_new_tokens": 6}']
    assert cli.run([*map(str, words), "--device", "cpu"]) == 1  # the second row is empty
    assert output.read_bytes().startswith(b"".join(done))
    assert output.read_bytes().replace(b', "details": {"finish_reason": "length"}', b"") == whole


def test_a_batch_with_its_run_record_is_continued_as_it_was_begun(tmp_path, monkeypatch, caplog):
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)
    whole = (STORED / "results-v2.jsonl").read_bytes()
    (output := tmp_path / "out.jsonl").write_bytes(b"".join(whole.splitlines(keepends=True)[:3]))
    record = json.loads((STORED / "results-v2.jsonl.run.json").read_text())
    record["--model-id"] = str((STORED / "model").resolve())  # the folder has moved since
    (tmp_path / "out.jsonl.run.json").write_text(json.dumps(record))
    model = ["--model-id", STORED / "model", "--backend", "decoder", "--quantize", "none"]
    words = [*map(str, ["batch", STORED / "rows.csv", output, *model, "--device", "cpu"])]
    cli.run([*words, "--parameters", '{"max_new_tokens": 7}'])
    assert ("--parameters was" in caplog.text, output.read_bytes().count(b"\n")) == (True, 3)
    assert cli.run([*words, "--parameters", '{"max_new_tokens": 6}']) == 1  # for the empty row
    assert output.read_bytes() == whole
