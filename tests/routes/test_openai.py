import json

import jsonschema
import openai
import pytest

from tests import tiny
from tests.serving import together, user

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


@pytest.fixture
def api(small):
    with openai.OpenAI(base_url=f"{small.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def complete(api):
    return lambda prompt, **options: api.completions.create(
        model="tgi", prompt=prompt, **{"temperature": 0} | options
    )


@pytest.fixture
def chat(api):
    name = api.models.list().data[0].id
    return lambda **options: api.chat.completions.create(
        **{"model": name, "messages": user("tea"), "temperature": 0} | options
    )


def test_chat_and_its_usage(small, chat):
    reply = chat(max_completion_tokens=12, logprobs=True, top_logprobs=2, extra_body={"unknown": 1})
    (choice,) = reply.choices
    assert (reply.object, choice.finish_reason) == ("chat.completion", "length")
    assert (choice.message.role, choice.message.content) == ("assistant", small.text(user("tea")))
    templated = tiny.tokenizer()("<s>[INST] tea [/INST]", add_special_tokens=False)
    assert reply.usage.prompt_tokens == len(templated.input_ids)
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [2] * 12


def test_default_limits(chat, complete):
    endless = {"extra_body": {"ignore_eos": True}}
    assert chat(max_tokens=None, **endless).usage.total_tokens == tiny.CONTEXT
    assert complete("a", **endless).usage.completion_tokens == 16


def test_streams_join_to_the_plain_choices(api, chat):
    options = {"n": 2, "seed": -5, "temperature": 1, "max_tokens": 9}
    with api.chat.completions.stream(
        model="dummy", messages=user("tea"), stream_options={"include_usage": True}, **options
    ) as stream:
        streamed, plain = stream.until_done().current_completion_snapshot, chat(**options)
    said = [(choice.message.role, choice.message.content) for choice in streamed.choices]
    assert said == [(choice.message.role, choice.message.content) for choice in plain.choices]
    assert (said[0] != said[1], streamed.usage) == (True, plain.usage)


@pytest.mark.parametrize("options", [{"logit_bias": {str(tiny.EOS): 5}}, {"logprobs": 0}])
def test_seeded_choices_keep_their_places_in_a_stream(complete, options):
    for seed in range(4):
        asked = options | {"n": 4, "seed": seed, "temperature": 1}
        streamed = [""] * 4
        for chunk in complete("a", stream=True, **asked):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == [choice.text for choice in complete("a", **asked).choices]


def test_a_stream_ends_with_one_reason_then_usage_then_done(small):
    request = {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, done = small.ok(
        "/v1/completions", request | {"logit_bias": {"2": 100}, "min_tokens": 2}
    )
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "stop"]
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 3, "[DONE]")


def test_a_stop_string_across_tokens_is_left_out(real):
    request = {"prompt": "red, green,", "temperature": 0}
    text = real.ok("/v1/completions", request)["choices"][0]["text"]
    request["stop"] = text[5:11]
    *chunks, _ = real.ok("/v1/completions", request | {"stream": True})
    assert "".join(c["choices"][0]["text"] for c in chunks) == text[: text.index(text[5:11])]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_choices_run_prompt_by_prompt(complete):
    choices = complete(["a", "the"], n=2).choices
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert [c.text for c in choices] == [
        complete(p).choices[0].text for p in ("a", "a", "the", "the")
    ]


def test_echo_scores_the_prompt_before_any_penalty(small, complete):
    choice = complete("the rain", echo=True, logprobs=1, max_tokens=2, frequency_penalty=2).choices[
        0
    ]
    prefill = small.details("the rain", decoder_input_details=True)["prefill"]
    assert choice.text.startswith("the rain")
    assert choice.logprobs.token_logprobs[:3] == [token["logprob"] for token in prefill]
    assert choice.logprobs.text_offset[:4] == [0, 0, 3, 8]
    alone = complete("the rain", echo=True, logprobs=0, max_tokens=0)
    assert (alone.choices[0].text, alone.usage.completion_tokens) == ("the rain", 0)


def test_vllm_extensions(small, complete):
    beams = small.details("a", num_beams=3, num_return_sequences=3)["sequences"]
    found = complete("a", n=3, max_tokens=12, temperature=1, extra_body={"use_beam_search": True})
    assert [choice.text for choice in found.choices] == [beam["generated_text"] for beam in beams]
    ids = small.ids("a")
    stopped = complete("a", temperature=1, extra_body={"top_k": 1, "stop_token_ids": [ids[2]]})
    assert stopped.usage.completion_tokens == ids.index(ids[2]) + 1
    marked = complete(
        "a", max_tokens=2, logit_bias={"1": 100}, extra_body={"skip_special_tokens": False}
    )
    assert marked.choices[0].text == "<s><s>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"functions": [{"name": "f"}]}, "`functions`"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "text alone"),
        ({"messages": []}, "`messages`"),
        ({"messages": user("tea " * 600)}, "`messages` must have at most 511"),
        ({"max_tokens": 0}, "`max_tokens` must be at least 1, got 0"),
        ({"extra_body": {"num_beams": 2}}, "send `use_beam_search` with `n`"),
        ({"n": 65}, "`n` must be at most 64"),
        ({"extra_body": {"min_p": 2}}, "`min_p`"),
        ({"extra_body": {"stop_token_ids": [400]}}, "`stop_token_ids`"),
    ],
)
def test_refusals(chat, stream, options, word):
    with pytest.raises(openai.BadRequestError, match=word):
        chat(stream=stream, **options)


def test_a_long_prompt_has_the_code_that_clients_look_for(chat):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(messages=user("tea " * 600))
    assert refusal.value.code == "context_length_exceeded"


def test_another_model_is_not_found(chat):
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        chat(model="gpt-4")


def test_invocations_answers_in_the_protocol_of_its_body(small):
    assert (
        small.ok("/invocations", {"messages": user("a"), "max_tokens": 1})["object"]
        == "chat.completion"
    )
    assert small.ok("/invocations", {"prompt": "a"})["object"] == "text_completion"
    assert small.post("/invocations", json={"prompt": 5}).json()["error"]["param"] == "prompt"
    assert small.post("/invocations", json={}).json()["error_type"] == "validation"


def test_100_constrained_replies_of_a_random_model_validate(small, chat):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    *constrained, free = together(
        *[lambda s=s: chat(response_format=wanted, temperature=1, n=25, seed=s) for s in range(4)],
        lambda: chat(max_tokens=12),
    )
    texts = [choice.message.content for reply in constrained for choice in reply.choices]
    assert len(texts) == 100
    assert len(set(texts)) > 90
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert free.choices[0].message.content == small.text(user("tea"))


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}])
def test_grammar_on_a_real_model(real, mode):
    grammar = {"type": "json", "value": json.dumps(SCHEMA)}
    jsonschema.validate(
        json.loads(real.text(user("Describe Ada."), grammar=grammar, max_new_tokens=60, **mode)),
        SCHEMA,
    )


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "regex", "value": "("},
        {"type": "regex", "value": {}},
        {"type": "json", "value": "{"},
        {"type": "json", "value": "[" * 50_000},
        {"type": "json", "value": {"type": "colour"}},
        {"type": "json", "value": {"$ref": "#/nowhere"}},
        {"type": "json", "value": {"enum": ["x" * 99] * 3000}},
    ],
    ids=lambda grammar: str(grammar)[:40],
)
def test_a_bad_or_huge_grammar_is_refused(small, grammar):
    assert "`grammar`" in small.refusal("a", grammar=grammar)
