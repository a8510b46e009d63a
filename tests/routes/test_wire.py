"""Replies against the `openai` package's own types, and the keys that other clients send."""

import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests import tiny
from tests.serving import body, serve, user

FLAMINGO = {
    "messages": user("Name a bird."),
    "guided_regex": "🦩 a",
    "logprobs": True,
    "top_logprobs": 3,
}


def test_a_chat_has_every_byte_of_its_content_and_no_more(real):
    reply = real.ok("/v1/chat/completions", FLAMINGO)
    (choice,) = ChatCompletion.model_validate(reply, strict=True).choices
    assert choice.message.model_fields_set >= {"refusal"} <= choice.logprobs.model_fields_set
    *chunks, _ = real.ok("/v1/chat/completions", FLAMINGO | {"stream": True})
    streamed = [
        ChatCompletionChunk.model_validate(chunk, strict=True).choices[0] for chunk in chunks
    ]
    for tokens in (choice.logprobs.content, [t for c in streamed for t in c.logprobs.content]):
        assert b"".join(bytes(token.bytes) for token in tokens).decode() == "🦩 a"


@pytest.mark.parametrize("prompt", ["<|im_start|>user\nHi é<|im_end|>\nok", [1, 400, 2, 500]])
def test_offsets_point_at_each_token_and_alternatives_come_best_first(real, prompt):
    request = {"prompt": prompt, "echo": True, "logprobs": 5, "max_tokens": 4, "seed": 1}
    request["logit_bias"] = {"1": -100, "2": -100}  # a generated marker is listed, but has no text
    (choice,) = real.ok("/v1/completions", request)["choices"]
    logprobs = choice["logprobs"]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)
    for token, top in zip(logprobs["tokens"][1:], logprobs["top_logprobs"][1:], strict=True):
        assert (list(top.values()), token in top) == (sorted(top.values(), reverse=True), True)
    *chunks, _ = real.ok("/v1/completions", request | {"stream": True})
    parts = [chunk["choices"][0] for chunk in chunks]
    assert "".join(part["text"] for part in parts) == choice["text"]
    assert {
        key: [x for part in parts for x in part["logprobs"][key]] for key in logprobs
    } == logprobs


def test_a_scored_prompt_is_followed_by_one_entry_even_if_that_is_the_end_token(small):
    request = {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "max_tokens": 1}
    (choice,) = small.ok("/v1/completions", request | {"logit_bias": {"2": 100}})["choices"]
    assert choice["logprobs"]["tokens"][3:] == ["</s>"]


def test_a_text_completion_and_an_empty_stop(small):
    request = {"prompt": "a", "logprobs": 1, "seed": 0}
    choices = [
        Completion.model_validate(small.ok("/v1/completions", request | more), strict=True).choices
        for more in ({}, {"stop": ""}, {"stop": [""]})
    ]
    assert choices == choices[:1] * 3


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"guided_grammar": "start: A"}, "guided_grammar"),
        ({"allowed_token_ids": [5]}, "allowed_token_ids"),
        ({"echo": True}, "echo"),
        ({"structured_outputs": {"grammar": "start: A"}}, "structured_outputs.grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
    ],
    ids=str,
)
def test_what_would_change_the_output_is_refused_by_name(small, fields, name):
    response = small.post("/v1/chat/completions", json={"messages": user("a")} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_an_unknown_field_is_warned_about_and_a_harmless_one_is_not(small):
    request = {"prompt": "a", "user": "ada", "mirostat": 0, "odd": None}
    request["logit_bias"] = {str(tiny.UNK): -100}  # which has a warning of its own
    assert "x-tokenmill-warnings" not in small.post("/v1/completions", json=request).headers
    for stream in (False, True):
        response = small.post("/v1/completions", json=request | {"odd": 1, "stream": stream})
        assert (response.headers["x-tokenmill-warnings"], "'odd' is unknown" in response.text) == (
            "1",
            True,
        )


def test_served_names(checkpoint):
    with serve(checkpoint("mistral"), served_model_name="team/chat,gpt-4") as client:
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == [
            "team/chat",
            "gpt-4",
        ]
        assert Model.model_validate(client.get("/v1/models/team/chat").json()).id == "team/chat"
        assert client.get("/v1/models/other").json()["error"]["code"] == "not_found"
        assert (
            client.ok("/v1/completions", {"prompt": "a", "model": "gpt-4"})["model"] == "team/chat"
        )


END = {"logit_bias": {str(tiny.EOS): 100}}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"ignore_eos_token": True} | END, {"ignore_eos": True} | END),
        ({"stop_sequences": ["e"], "stop": None}, {"stop": ["e"]}),
        (
            {"eos_token_id": 5, "logit_bias": {"5": 100}},
            {"max_new_tokens": 1, "logit_bias": {"5": 100}},
        ),
        ({"use_cache": False, "pad_token_id": 0, "batch_size": 8, "truncation": True}, {}),
        ({"max_length": 7, "max_new_tokens": None}, {"max_new_tokens": 4}),
        ({"max_length": 7}, {}),
        ({"min_length": 7} | END, {"min_new_tokens": 4} | END),
        ({"generate_kwargs": {"num_beams": 2, "use_cache": True}}, {"num_beams": 2}),
    ],
    ids=str,
)
def test_the_keys_of_tgi_and_of_handlers(small, theirs, ours):
    request = body([1, 270, 280], details=True, **theirs) | {
        "model": "m",
        "options": {"use_cache": False},
    }
    assert small.ok("/generate", request)["details"]["tokens"] == small.tokens(
        [1, 270, 280], **ours
    )


def test_keys_that_disagree_and_hints(small):
    assert "given twice" in small.refusal("a", stop=["a"], stop_sequences=["b"])
    assert "`max_length` (3)" in small.refusal([5, 6, 7], max_length=3, max_new_tokens=None)
    assert "did you mean `max_new_tokens`" in small.refusal("a", max_tokens=3)
    assert "did you mean `temperature`" in small.refusal("a", temprature=3)
    assert "did you mean" not in small.refusal("a", max_time=3)


def test_an_output_that_the_context_cuts_short_is_warned_about(small):
    (warning,) = small.details([5] * (tiny.CONTEXT - 3), ignore_eos=True)["warnings"]
    assert "cut at 3 tokens" in warning
