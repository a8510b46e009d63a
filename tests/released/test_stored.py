"""What a release stored always opens. Commit f671847 wrote every file in `stored/`: never edit one.

`expected.json` has what that release answered from these memories, in float32.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.serving import serve
from tokenmill import cli, launcher

STORED = Path(__file__).with_name("stored")
EXPECTED = json.loads((STORED / "expected.json").read_text())
KEYS = "bare,ada:secret"


@pytest.fixture
def client(tmp_path):
    with serve(STORED / "model", data_dir=tmp_path, api_key=KEYS, quantize="none") as client:
        yield client


def assert_whole(client, memory):
    path = f"/memories/{memory['id']}"
    contents = client.get(path).json()
    assert (contents["turns"], contents["episodes"]) == (memory["turns"], memory["episodes"])
    norms = [contents["memory_norm"], contents["momentum_norm"]]
    assert norms == pytest.approx(memory["norms"], rel=1e-5)
    options = {"memory_id": memory["id"], "temperature": 0}
    details = client.details(memory["question"], update_rule="none", **options)
    assert details["memory"]["episodes"] == memory["recalled"]
    # That release put no date before the episodes.
    its_prompt = client.encode("\n".join([*memory["recalled"], memory["question"]]))
    details = client.details(its_prompt, update_rule="none", **options)
    assert [token["id"] for token in details["tokens"]] == memory["answer"]
    total = sum(token["logprob"] for token in details["tokens"])
    assert total == pytest.approx(memory["logprob"], abs=1e-4)
    client.generate("one more turn.", **options)
    assert client.get(path).json()["turns"] == memory["turns"] + 1


@pytest.fixture
def old_store(tmp_path):
    shutil.copy(STORED / "memories-v1.db", tmp_path / "memories.db")


@pytest.mark.usefixtures("old_store")
def test_a_version_1_store(client):
    for secret, memory in EXPECTED.items():
        client.headers["authorization"] = f"Bearer {secret}"
        listed = client.get("/memories").json()["memories"]
        assert [each["memory_id"] for each in listed] == [memory["id"]]
        assert_whole(client, memory)


def test_a_version_1_export(client):
    memory = EXPECTED["secret"]
    client.headers["authorization"] = "Bearer secret"
    content = (STORED / "export-v1.safetensors").read_bytes()
    assert client.put(f"/memories/{memory['id']}/state", content=content).status_code == 204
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
