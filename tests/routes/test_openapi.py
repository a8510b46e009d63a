import subprocess
import sys

import pytest

from tests.serving import serve


def test_every_field_is_described_and_every_example_works(checkpoint, shared, tmp_path, beside):
    small = shared(checkpoint("mistral"), backend="memory", data_dir=tmp_path, **beside)
    schema = small.get("/openapi.json").json()
    models = schema["components"]["schemas"]
    fields = [
        (name, *each)
        for name, model in models.items()
        for each in model.get("properties", {}).items()
    ]
    assert [(model, name) for model, name, field in fields if not field.get("description")] == []
    posts = {
        path: item["post"]
        for path, item in schema["paths"].items()
        if "requestBody" in item.get("post", {})
    }
    assert len(posts) == 19
    for path, operation in posts.items():
        name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[
            -1
        ]
        example, address = models[name]["examples"][0], path.format(memory_id="ada")
        assert small.post(address, json=example).status_code == 200, path
        wrong_key = "403" if "translate" in operation["tags"] else "401"
        assert {wrong_key, "429", "503"} <= set(operation["responses"])


def test_only_what_the_server_can_do_is_listed(shared, small):
    def listed(client):
        schema = client.get("/openapi.json").json()
        fields = schema["components"]["schemas"]["Parameters"]["properties"].items()
        return {*schema["paths"], *(name for name, x in fields if "Not on" not in x["description"])}

    memory, chat = {"/memories", "memory_id"}, {"/v1/chat/completions", "tools"}
    assert (memory | chat | {"num_beams", "adapter_id"}) & listed(small) == chat | {"num_beams"}
    assert not (memory | chat) & listed(shared("google-t5/t5-small"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "backend"), [("mistral", "decoder"), ("t5", "seq2seq"), ("mistral", "memory")]
)
def test_schemathesis(checkpoint, tmp_path, beside, variant, backend):
    checks = "not_a_server_error,status_code_conformance,"
    checks += "content_type_conformance,response_schema_conformance"
    options = beside if backend == "seq2seq" else {}  # which has the fewest routes of its own
    with serve(
        checkpoint(variant), backend=backend, data_dir=tmp_path, max_total_tokens=48, **options
    ) as client:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.url}/openapi.json"]
        command += ["--checks", checks, "--phases", "examples,fuzzing", "--max-examples", "40"]
        command += ["--seed", "1", "--suppress-health-check", "all"]
        command += ["--generation-database", "none"]  # ranking cases for a next run is costly
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        assert client.metric("tgi_request_success") > 10
        client.assert_unharmed()
