import json

import pytest

from tests import tiny
from tokenmill import cli, launcher
from tokenmill.cli.batch.prompts import prompt_of
from tokenmill.cli.batch.readers import open_dataset
from tokenmill.cli.batch.rows import BatchJob


def prompts(path, **options):
    """Each row's prompt, or its line and its error."""
    job = BatchJob(path, path, **options)
    with open_dataset(job) as dataset:
        return [(r.line, r.error) if r.error else prompt_of(r, job).inputs for r in dataset.rows]


@pytest.fixture
def read(tmp_path):
    def written(name, data, **options):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return prompts(tmp_path / name, **options)

    return written


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The folder of a random model whose context holds a listing of tools."""
    longer = {"max_position_embeddings": 1024}
    return tiny.save("mistral", tmp_path_factory.mktemp("roomy"), changes=longer)


@pytest.fixture
def batch(checkpoint, tmp_path, monkeypatch, caplog):
    """Runs rows through the command, and returns its status."""
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)
    caplog.set_level("INFO", "tokenmill")

    def run(rows, *flags, parameters='{"max_new_tokens": 12}', model="mistral"):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = [str(tmp_path / name) for name in ("in.jsonl", "out.jsonl")]
        folder = checkpoint(model) if isinstance(model, str) else model
        chosen = ["--model-id", str(folder), "--device", "cpu"]
        return cli.run(["batch", *files, *chosen, "--parameters", parameters, *map(str, flags)])

    run.output = tmp_path / "out.jsonl"
    run.records = lambda: [json.loads(line) for line in run.output.read_bytes().splitlines()]
    run.texts = lambda: [each.get("generated_text", each.get("error")) for each in run.records()]
    return run
