"""A reply of messages in channels, as gpt-oss writes it, comes apart like any other."""

import json

import jsonschema
import pytest

from tests.serving import joined, user
from tests.tools.models import FAMILIES, TOOLS, calls_of, tokenizer_of, tool
from tests.tools.quirks import ANSWER, NEXT, QUIRKS, REMARK, THINK
from tests.tools.test_formats import HISTORY
from tests.tools.test_reasoning import NUMBER, parts
from tokenmill.chat import probe_markers

each_vocabulary = pytest.mark.parametrize("name", ["channels", "channels-unmarked"])
THOUGHT = f"{THINK}six, sevens{NEXT}"
CALL = [("weather", {"city": "Oslo"})]
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture
def model(actor):
    return actor("channels")


@each_vocabulary
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("held", [{}, {"response_format": NUMBER}])
@pytest.mark.parametrize("header", [ANSWER, "<|channel|>final <|constrain|>json<|message|>"])
def test_the_answer_comes_alone(actor, name, tools, held, header):
    model = actor(name)
    model.will_say(f"{THOUGHT}{header}42<|return|>more")
    reply = model.chat(tools=tools, **held)
    assert (parts(reply), reply["finish_reason"]) == (("six, sevens", "42"), "stop")


@pytest.mark.parametrize("header", [ANSWER, REMARK, ""])
def test_a_grammar_holds_the_answer_whatever_channel_the_model_wants(model, header):
    model.will_say(f"{THOUGHT}{header}forty-two")
    assert parts(model.chat(tools=None, guided_choice=["42"])) == ("six, sevens", "42")


@pytest.mark.parametrize("choice", ["auto", "required", NAMED])
@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json",
        " to=functions.weather<|channel|>analysis <|constrain|>json",
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather",
    ],
)
def test_a_call_names_its_tool_before_or_after_the_channel(model, choice, thought, header):
    model.will_say(f'{thought}{header}<|message|>{{"city":"Oslo"}}<|call|>')
    reply = model.chat(tool_choice=choice)
    assert (calls_of(reply), reply["finish_reason"]) == (CALL, "tool_calls")
    assert parts(reply) == ("six, sevens" if thought else None, None)


@each_vocabulary
def test_a_call_may_follow_a_preamble_or_replace_json(actor, name):
    model = actor(name)
    model.will_say(f"{THOUGHT}{REMARK}I will look.{NEXT}{model.family.write(CALL)}")
    reply = model.chat()
    assert (parts(reply), calls_of(reply)) == (("six, sevens", "I will look."), CALL)
    model.will_say(THOUGHT + model.family.write(CALL))
    assert calls_of(model.chat(response_format=NUMBER)) == CALL


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_whatever_a_model_writes_is_read_as_it_was_held(model, choice):
    model.will_say("<|channel|>commentary to")
    body = model.body(tool_choice=choice, temperature=1, n=8, seed=1, max_tokens=300)
    schemas = {t["function"]["name"]: t["function"].get("parameters") for t in TOOLS}
    choices = model.client.ok("/v1/chat/completions", body)["choices"]
    finished = [c for each in choices if each["finish_reason"] != "length" for c in calls_of(each)]
    assert finished
    for called, arguments in finished:
        jsonschema.validate(arguments, schemas[called] or {"const": {}})
    assert not any(e["message"]["content"] or e["finish_reason"] == "stop" for e in choices)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{THINK}a{NEXT}{REMARK}b{NEXT}{THINK}c{NEXT}{ANSWER}d", ("a\n\nc", "b\n\nd")),
        (f"<|channel|>commentary to=assistant{THINK}a{NEXT}{ANSWER}b", ("a", "b")),
        (f"{THINK}a{NEXT}<|channel|>commentary to=assistant{ANSWER}b", ("a", "b")),
        (f"{THINK}a{ANSWER}b", ("a", "b")),
        ("<|channel|>commentary to=python<|message|>1+1<|call|>more", ("1+1", None)),
        (f"{ANSWER}it is <¦|end|>, or <¦|message|>", (None, "it is <|end|>, or <|message|>")),
        ("no header at all", (None, "no header at all")),
        ("Yes", (None, "Yes")),
    ],
)
def test_odd_replies_lose_no_words_and_show_no_header(model, script, expected):
    model.will_say(script)
    assert parts(model.chat(tools=None)) == expected


def test_a_reply_that_is_cut_shows_no_header(model):
    model.will_say(f"{THINK}a{NEXT}{ANSWER}b")
    for limit in range(1, len(model.model.backend.script) - 1):
        assert parts(model.chat(tools=None, max_tokens=limit)) in [(None, ""), ("a", None)]


@pytest.mark.parametrize(("stop", "answer"), [(",", "final"), ("nal", "fi"), ("<|end|>", None)])
def test_a_stop_string_ends_only_the_answer(model, stop, answer):
    model.will_say(f"{THOUGHT}{ANSWER}final, and more")
    assert parts(model.chat(tools=None, stop=stop)) == ("six, sevens", answer)


def test_the_other_routes_set_the_reasoning_apart_too(model):
    model.will_say(f"{THOUGHT}{ANSWER}42")
    client, room = model.client, {"max_new_tokens": 99}
    assert client.generate(user("a"), **room) == {
        "reasoning": "six, sevens",
        "generated_text": "42",
    }
    assert joined(client.frames(user("a"), **room)) == "42"
    assert client.text(user("a"), separate_reasoning=False, **room) == "six, sevens\n\n42"
    output = client.ok("/v1/responses", {"input": "a", "temperature": 0})["output"]
    assert [item["content"][0]["text"] for item in output] == ["six, sevens", "42"]


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_begun_answer_goes_on(model, tools):
    model.will_say("to=2")
    messages = [*user("a"), {"role": "assistant", "content": "It is"}]
    assert parts(model.chat(tools=tools, messages=messages)) == (None, "to=2")


def test_a_users_message_after_calls_can_be_continued(model):
    model.will_say("more")
    reply = model.chat(messages=[*HISTORY, *user("and")], continue_final_message=True)
    assert (parts(reply), calls_of(reply)) == ((None, "more"), [])


def test_a_history_keeps_each_call_with_its_text_and_its_reasoning(model):
    calling = HISTORY[2] | {"content": "I will look.", "reasoning": "two towns"}
    reminder = {"role": "system", "content": "in French"}
    prompt = model.prompt(messages=[*HISTORY[:2], reminder, calling, *HISTORY[3:]])
    order = [f"{THINK}two towns\n\nI will look.{NEXT} to=", "Oslo", "snow", "Bergen", "sleet"]
    assert sorted(order, key=prompt.index) == order
    assert "in French" in prompt


def test_a_tool_that_the_template_stumbles_over_keeps_the_models_format(model):
    tools = [tool("weather", city={"type": "string"}, days={"enum": [1, 2], "default": 1})]
    del tools[0]["function"]["description"]
    assert "weather:  usually 1<|end|>" in model.prompt(tools=tools)


def test_the_plain_format_lies_within_the_answer(model, monkeypatch):
    model.will_say(THOUGHT + ANSWER + FAMILIES["plain"].write(CALL))
    refusing = model.family.template + "{{ raise_exception('no') if tools }}"
    monkeypatch.setattr(model.model.tokenizer.pretrained, "chat_template", refusing)
    reply = model.chat()
    assert (parts(reply), calls_of(reply)) == (("six, sevens", None), CALL)


@pytest.mark.parametrize(
    ("fields", "effort", "is_off"),
    [
        ({}, "medium", False),
        ({"reasoning_effort": "high"}, "high", False),
        ({"reasoning_effort": "minimal"}, "low", False),
        ({"reasoning_effort": "none"}, "low", True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "low", True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "medium", False),
    ],
)
def test_the_effort_can_be_chosen(model, fields, effort, is_off):
    prompt = model.prompt(tools=None, **fields)
    assert (f"effort {effort}<" in prompt, prompt.endswith(THINK + NEXT)) == (True, is_off)
    model.will_say(f"{ANSWER}42")
    reply = model.chat(**fields)
    assert (parts(reply), reply["warnings"]) == ((None, "42"), [])


def test_the_end_of_a_message_ends_no_reply_though_a_config_names_it():
    pretrained = tokenizer_of(QUIRKS["channels"])
    ends = probe_markers(pretrained, [pretrained.get_vocab()["<|end|>"]]).ends
    assert {*pretrained.convert_ids_to_tokens(list(ends))} == {"<|return|>", "<|call|>"}


@pytest.mark.parametrize("name", QUIRKS)
def test_what_callers_write_stays_text(actor, name):
    model = actor(name)

    def control_tokens(text):
        history = json.loads(json.dumps(HISTORY).replace("snow", text).replace("Bergen", text))
        history[1:3] = [*user(text), history[2] | {"reasoning": text}]
        reply = model.client.ok("/chat_tokenize", model.body(messages=history))
        added = model.model.tokenizer.pretrained.added_tokens_decoder
        return [token["id"] for token in reply["tokenize_response"] if token["id"] in added]

    assert control_tokens("".join(model.family.special + model.family.tags)) == control_tokens("a")
