"""What a request can ask of its tools, and every way to ask it."""

import json

import pytest
from huggingface_hub import InferenceClient

from tests.serving import user
from tests.tools import models
from tests.tools.models import TOOLS, calls_of, tool
from tokenmill import LLM

WEATHER, CLOCK = ("weather", {"city": "Oslo"}), ("clock.now", {})
NAMED = {"type": "function", "function": {"name": "clock.now"}}
ANSWER = {"type": "json_schema", "json_schema": {"schema": {"enum": [{"name": "<tool_call>"}]}}}


@pytest.fixture
def model(actor):
    model = actor("hermes")
    model.will_say(model.family.write([WEATHER, CLOCK]))
    return model


@pytest.mark.parametrize(
    "choice",
    [
        NAMED,
        {"function": {"name": "clock.now"}},
        "clock.now",
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}},
    ],
)
def test_only_the_chosen_tool_is_called_though_all_are_listed(model, choice):
    assert calls_of(model.chat(tool_choice=choice, parallel_tool_calls=False)) == [CLOCK]
    assert model.prompt(tool_choice=choice) == model.prompt()


def test_one_call_at_most(model):
    assert calls_of(model.chat(parallel_tool_calls=False)) == [WEATHER]
    model.will_say(model.family.write([CLOCK, CLOCK]))
    assert calls_of(model.chat(tool_choice=NAMED)) == [CLOCK]


def test_none_leaves_the_tools_out(model):
    model.will_say("no")
    assert model.chat(tool_choice="none")["message"]["content"] == "no"
    assert model.prompt(tool_choice="none") == model.prompt(tools=None)


def test_required_overrules_a_model_that_would_talk(model):
    model.will_say("no")
    options = {"chat_template_kwargs": {"enable_thinking": False}, "tools": TOOLS[2:]}
    reply = model.chat(tool_choice="required", parallel_tool_calls=False, **options)
    assert (calls_of(reply), reply["message"]["content"]) == ([CLOCK], None)


def test_a_cut_call_is_not_passed_off_as_whole(model):
    reply = model.chat(max_tokens=48)
    assert reply["finish_reason"] == "length"
    assert "before its tool calls were finished" in reply["warnings"][-1]
    with pytest.raises(json.JSONDecodeError):
        calls_of(reply)


@pytest.mark.parametrize("name", ["hermes", "llama", "plain"])
def test_with_a_response_format_the_reply_is_a_call_or_that_json(actor, name):
    model = actor(name)
    model.will_say(models.FAMILIES["plain"].write([WEATHER]))
    assert calls_of(model.chat(response_format=ANSWER)) == [WEATHER]
    model.will_say('{"name": "<¦tool_call>"}')
    message = model.chat(response_format=ANSWER)["message"]
    assert (json.loads(message["content"]), "tool_calls" in message) == (
        {"name": "<tool_call>"},
        False,
    )


def test_the_start_of_a_stop_string_disturbs_no_call(actor):
    model = actor("hermes-special")
    model.will_say(f"so{model.family.write([WEATHER, CLOCK])}")
    reply = model.chat(stop=["\nthe end", "so be it"])
    assert (reply["message"]["content"], calls_of(reply)) == ("so", [WEATHER, CLOCK])


def test_beams_are_held_too(model):
    body = model.body(use_beam_search=True, n=2, tool_choice="required")
    assert calls_of(model.client.ok("/v1/chat/completions", body)["choices"][0]) == [WEATHER, CLOCK]


def test_what_cannot_be_enforced_is_a_warning_or_with_strict_an_error(model):
    loose = tool("weather", city={"type": "string"}, ids={"type": "array", "uniqueItems": True})
    strict = {"function": {"name": "clock.now", "strict": True}}
    (warning,) = model.chat(tools=[loose, strict])["warnings"]
    assert "uniqueItems" in warning
    loose["function"]["strict"] = True
    assert "`tools.0` cannot be used" in model.refusal(tools=[loose])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [tool(f"t{i}") for i in range(129)]}, "at most 128"),
        ({"tools": [tool("a", b={"description": "c" * 200_000})]}, "200000 characters"),
        ({"tools": [tool("a"), tool("a")]}, "different names"),
        ({"tools": [tool('a"b')]}, "tools.0.function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]}, "tools.0"),
        ({"tools": [tool("a", ["b"], b={"$ref": "#/nowhere"})]}, "`tools` cannot be used"),
        ({"tools": [{"function": {"name": "a", "parameters": {"properties": 3}}}]}, "tools.0"),
        ({"tool_choice": "sundial"}, "'sundial'"),
        ({"tool_choice": "required", "tools": None}, "`tool_choice` needs `tools`"),
        ({"ignore_eos": True}, "`tools` needs an end token"),
        ({"guided_regex": "a"}, "not a regex"),
        ({"functions": [{"name": "a"}]}, "send `tools`"),
        ({"messages": [{"role": "user", "content": "a", "tool_calls": [NAMED]}]}, "assistant"),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"function": {"name": "a", "arguments": 7}}],
                    }
                ]
            },
            "tool_calls.0.function.arguments",
        ),
    ],
)
def test_refusals(model, fields, words):
    assert words in model.refusal(**fields)


def test_invocations_and_inference_client(model):
    assert calls_of(model.client.ok("/invocations", model.body())["choices"][0]) == [WEATHER, CLOCK]
    client = InferenceClient(base_url=model.client.url, token="unused")
    (choice,) = client.chat_completion(**model.body(tool_choice="required")).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["weather", "clock.now"]
    assert "snow" in model.prompt(
        messages=[*user("a"), choice.message, {"role": "tool", "content": "snow"}]
    )
    chunks = client.chat_completion(**model.body(stream=True, tool_choice="weather"))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(call.function.arguments for call in calls)) == WEATHER[1]


def test_llm(model):
    options = {"tools": TOOLS, "max_new_tokens": 200}
    with LLM(model.model.checkpoint.folder, backend=model.model.backend_name) as llm:
        llm._llm.model.backend.script = model.model.backend.script
        replies = [
            llm.generate(user("a"), **options),
            *llm.map([user("a")], **options),
            [*llm.stream(user("a"), **options)][-1],
        ]
        for reply in replies:
            functions = [call.function for call in reply.tool_calls]
            assert [(f.name, json.loads(f.arguments)) for f in functions] == [WEATHER, CLOCK]
        asked = {"role": "assistant", "tool_calls": replies[0].tool_calls}
        again = llm.generate([*user("a"), asked, {"role": "tool", "content": "snow"}], **options)
        assert again.details.finish_reason == "eos_token"
    assert "to be a conversation" in model.client.refusal("a", tools=TOOLS)


def test_without_transformers_parser_calls_lead_and_reasoning_stays_text(actor, monkeypatch):
    for module in ("templates", "formats"):
        monkeypatch.setattr(f"tokenmill.chat.{module}.response_parser", lambda: None)
    model = actor("hermes")
    model.will_say(model.family.write([WEATHER]))
    assert calls_of(model.chat()) == [WEATHER]
    model.will_say("<think>a</think>b")
    assert model.chat(tools=None)["message"]["content"] == "<think>a</think>b"
