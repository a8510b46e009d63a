"""Bad input gets a 4xx that names its cause, before any costly work, and harms nothing."""

import base64
import io
import json

import pytest
import torch
from safetensors.torch import save

from tests.serving import body, serve, user
from tests.tiny import CONTEXT, VOCABULARY, WIDTH


def packed(data):
    return {"embeddings": base64.b64encode(data).decode()}


def pickled():
    torch.save(torch.zeros(1, WIDTH), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"max_new_token": 5}, ["max_new_token", "did you mean `max_new_tokens`"]),
        ({"top_p": 1.5}, ["top_p", "equal to 1", "1.5"]),
        ({"temperature": "hot"}, ["temperature", "hot"]),
        ({"seed": 99999999999999999999}, ["seed"]),
        ({"logit_bias": {str(VOCABULARY): 1}}, ["logit_bias", "399"]),
        ({"logit_bias": {"-1": 1}}, ["logit_bias"]),
        ({"logit_bias": {str(i): 1 for i in range(5000)}}, ["logit_bias", "4096"]),
        ({"mask_tokens": [VOCABULARY]}, ["mask_tokens", "400"]),
        ({"eos_tokens": [-1]}, ["eos_tokens"]),
        ({"eos_tokens": ["the rain"]}, ["eos_tokens", "▁the", "▁rain"]),
        ({"num_beams": 65}, ["num_beams", "64", "65"]),
        ({"num_beams": 2, "do_sample": True}, ["num_beams", "sampling"]),
        ({"num_return_sequences": 2}, ["num_return_sequences"]),
        ({"best_of": 2}, ["best_of"]),
        ({"stop": ["a"] * 33}, ["stop", "32"]),
        ({"stop": [""]}, ["stop"]),
        ({"top_n_tokens": 21}, ["top_n_tokens", "20"]),
        ({"min_new_tokens": 13}, ["min_new_tokens", "12"]),
        ({"truncate": CONTEXT}, ["truncate", "511"]),
        ({"watermark": True}, ["watermark"]),
        ({"grammar": {"type": "json", "value": {}, "strict": True}}, ["`strict` goes in `value`"]),
        ({"memory_id": "a"}, ["memory_id", "decoder"]),
    ],
)
def test_parameters(small, path, parameters, words):
    response = small.post(path, json=body("the", **parameters))
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert all(word in response.json()["error"] for word in words), response.text


@pytest.mark.parametrize(
    "inputs",
    [
        *("", [], [""], [[]], None, 5, [True], ["a", 5], [VOCABULARY], [-1], [5] * CONTEXT),
        *([[[]]], [[[0.0] * WIDTH, [0.0]]], [[[0.0] * WIDTH]] * 2, [[[1e39] * WIDTH]]),
        packed(b"junk"),
        packed(pickled()),
        packed(save({"x": torch.zeros(0, WIDTH)})),
        packed(save({"x": torch.full((2, WIDTH), torch.nan)})),
        packed(save({"x": torch.zeros(CONTEXT, WIDTH)})),
        user([{"type": "input_audio", "input_audio": {"data": "x"}}]),
        [{"role": "function", "content": "x"}],
    ],
    ids=lambda inputs: str(inputs)[:20],
)
def test_inputs(small, inputs):
    assert "`inputs" in small.refusal(inputs)


def test_list_size_and_rows(small):
    assert "MAX_CLIENT_BATCH_SIZE" in small.refusal(["a"] * 65)
    assert "MAX_REQUEST_ROWS" in small.refusal(["a"] * 64, num_beams=64)


def test_an_empty_prompt_where_the_tokenizer_adds_nothing(real):
    assert "empty" in real.refusal("")


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 422),
        (b"{", 400),
        (b"\xff\xfe\xfd", 400),
        (rb'{"inputs":"tea \ud83c"}', 400),
        (rb'{"inputs":"a","parameters":{"stop":["\ud83c"]}}', 400),
        (b'{"inputs":"a","parameters":{"temperature":NaN}}', 422),
        (b'{"inputs":"a","parameters":{"temperature":1e999}}', 422),
        (b"[" * 100_000, 400),
        (b"[" + b"[]," * 2_000_000 + b"[]]", 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_raw_bodies_get_strict_json(small, content, status):
    response = small.post("/generate", content=content)
    assert response.status_code == status
    assert json.loads(response.text, parse_constant=pytest.fail)["error_type"] == "validation"


@pytest.mark.parametrize("depth", [260, 900])
def test_deep_nesting_is_refused(small, depth):
    body = '{"inputs": "a", "options": {"a": ' + "[" * depth + "]" * depth + "}}"
    response = small.post("/generate", content=body)
    assert (response.status_code, "too deep a nesting" in response.text) == (400, True)


def test_stream_on_the_route_that_cannot_is_warned_of(small):
    body = {"inputs": "a", "stream": True, "parameters": {"max_new_tokens": 1}}
    assert small.ok("/generate", body)["warnings"] == [
        "`stream` had no effect; use /generate_stream."
    ]


def test_a_huge_prompt_is_not_tokenized(small, monkeypatch):
    tokenizer, sizes = small.llm.model.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **k: sizes.append(len(text)) or encode(text, **k)
    )
    assert "MAX_INPUT_TOKENS" in small.refusal("tea " * 7_500_000)
    assert 0 < sum(sizes) < 20_000


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_holds_while_reading(shared, checkpoint, chunked):
    client, parts = shared(checkpoint("mistral"), payload_limit=1000), [b" " * 600] * 2
    response = client.post("/generate", content=iter(parts) if chunked else b"".join(parts))
    assert response.status_code == 413
    assert "PAYLOAD_LIMIT" in response.json()["error"]


def test_unknown_paths_and_methods_answer_in_each_protocol(small):
    reply = small.post("/chat/completions").json()
    assert (reply["error_type"], "/v1/chat/completions" in reply["error"]) == ("not_found", True)
    assert small.get("/generate").status_code == 405
    assert "/v1/models" in small.post("/v1/moderations").json()["error"]["message"]
    assert "BACKEND=memory" in small.get("/memories").json()["error"]


def test_the_reply_limit_refuses_a_limit_that_was_asked_for_and_lowers_a_default(checkpoint):
    with serve(checkpoint("mistral"), max_reply_tokens=100) as client:
        assert "120 tokens" in client.refusal(["a", "b"], top_n_tokens=4)
        details = client.details("a", top_n_tokens=4, max_new_tokens=None, ignore_eos=True)
        assert (details["generated_tokens"], details["finish_reason"]) == (20, "length")
