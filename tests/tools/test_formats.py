"""Each family's calls are read in its own format, and held to their schemas."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.serving import user
from tests.tools.models import FAMILIES, TOOLS, calls_of, tool

each_family = pytest.mark.parametrize("name", FAMILIES)
CALLS = [
    ("weather", {"city": 'Zürich "}] \\ 🦩', "days": 3, "unit": "C"}),
    ("clock.now", {}),
    ("weather_map", {"at": [47.4, -8.5]}),
]
HISTORY = [
    {"role": "system", "content": "be brief"},
    *user("rain in oslo and bergen?"),
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": f"call_in_{city}",
                "type": "function",
                "function": {"name": "weather", "arguments": json.dumps({"city": city})},
            }
            for city in ("Oslo", "Bergen")
        ],
    },
    {"role": "tool", "tool_call_id": "call_in_Oslo", "content": "snow"},
    {"role": "tool", "tool_call_id": "call_in_Bergen", "content": "sleet"},
]


@each_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_are_read_as_the_model_wrote_them(actor, name, choice):
    model, calls = actor(name), CALLS[:1] if name == "llama" else CALLS
    model.will_say(model.family.write(calls))
    reply = model.chat(tool_choice=choice)
    assert (calls_of(reply), reply["finish_reason"]) == (calls, "tool_calls")
    assert (reply["message"]["content"], reply["warnings"]) == (None, [])
    assert sum(bool(delta.tool_calls) for delta in reply["deltas"]) > 10
    ids = [call["id"] for call in reply["message"]["tool_calls"]]
    assert [len(each) for each in set(ids)] == [9] * len(calls)


@each_family
def test_text_is_free_under_auto(actor, name):
    model, text = actor(name), '{"name": "Ada"} is no <tool call, nor [TOOL\n\n'
    model.will_say(model.family.answer_opening + text)
    reply = model.chat()
    assert (reply["message"]["content"], reply["finish_reason"]) == (text, "stop")


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llama", "addressed", "declared"}))
def test_a_call_may_follow_text(actor, name):
    model = actor(name)
    model.will_say(f"I will look.\n{model.family.write(CALLS[:1])}")
    reply = model.chat()
    assert (reply["message"]["content"], calls_of(reply)) == ("I will look.", CALLS[:1])


@pytest.mark.parametrize("name", ["hermes", "plain"])
def test_a_call_without_its_tags_is_still_held_and_read(actor, name):
    model = actor(name)
    model.will_say('{"name": "weather", "arguments": {"city": "Oslo"}} and so on')
    reply = model.chat()
    assert (reply["message"]["content"], calls_of(reply)) == (None, [("weather", {"city": "Oslo"})])


def test_llama_may_announce_its_call(actor):
    model = actor("llama")
    model.will_say("<|python_tag|>" + model.family.write(CALLS))
    assert calls_of(model.chat()) == CALLS[:1]


@pytest.mark.parametrize("name", ["hermes", "plain", "mistral", "llama", "pythonic"])
def test_a_closing_tag_within_a_string_ends_nothing(actor, name):
    model = actor(name)
    city = 'a}</tool_call>, "id": "aB3dE6gH9"}]</calls>)<think>'
    model.will_say(model.family.write([("weather", {"city": city.replace("<", "<¦")})]))
    assert calls_of(model.chat()) == [("weather", {"city": city})]


@each_family
def test_whatever_a_model_writes_once_a_call_opens_fits_its_schema(actor, name):
    model, finished = actor(name), []
    opening = model.family.write([("weather", {})]).partition("weather")[0]
    untagged = {"llama": 'weather", "parameters": ', "addressed": "weather[ARGS]"}
    model.will_say(opening + untagged.get(name, ""))
    model.model.backend.script = model.model.backend.script[:-1]
    schemas = {t["function"]["name"]: t["function"].get("parameters") for t in TOOLS}
    for choice in ("auto", "required"):
        body = model.body(tool_choice=choice, temperature=1, n=8, seed=1, max_tokens=300)
        choices = model.client.ok("/v1/chat/completions", body)["choices"]
        assert {each["finish_reason"] for each in choices} <= {"tool_calls", "length"}
        finished += [c for e in choices if e["finish_reason"] != "length" for c in calls_of(e)]
    assert len(finished) > 4
    for called, arguments in finished:
        jsonschema.validate(arguments, schemas[called] or {"const": {}})


@each_family
@settings(max_examples=8)
@given(data=st.data())
def test_a_stream_joins_to_the_plain_reply_however_it_is_split_or_cut(actor, name, data):
    model = actor(name)
    city = data.draw(st.text('ab "\\{}<>é🦩', max_size=8))
    calls = [("weather", {"city": city}), *CALLS[1 : 1 if name == "llama" else 2]]
    reasons = name.startswith("hermes")
    text = (
        ""
        if name in ("llama", "addressed", "declared")
        else data.draw(st.sampled_from(["", "a <b", "a [T"]))
    )
    script = "<think>\nso <\n</think>\n\n" * reasons + text + model.family.write(calls)
    if name not in ("hermes-spelled", "plain"):  # the others' tags are single tokens
        model.will_say(script)
    else:
        cuts = data.draw(st.sets(st.integers(0, len(script))))
        model.will_say("".join("¦" * (i in cuts) + each for i, each in enumerate(script)))
    whole = model.chat()
    assert (calls_of(whole), whole["message"]["content"] or "") == (calls, text)
    assert whole["message"].get("reasoning") == ("so <" if reasons else None)
    cut = model.chat(max_tokens=data.draw(st.integers(1, len(model.model.backend.script) - 1)))
    assert cut["finish_reason"] == "length"


@pytest.mark.parametrize("name", ["hermes", "newer-mistral", "xml", "pythonic"])
def test_the_prompt_is_the_templates_own(actor, name):
    model, history = actor(name), json.loads(json.dumps(HISTORY))
    history[2]["content"] = ""
    for call in history[2]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    assert model.prompt(messages=HISTORY) == model.model.tokenizer.pretrained.apply_chat_template(
        history, TOOLS, tokenize=False, add_generation_prompt=True
    )


@each_family
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_nothing_of_a_history_is_lost(actor, name, tools):
    model = actor(name)
    prompt = model.prompt(messages=HISTORY, tools=tools)
    own_call = model.family.write([("weather", {"city": "Oslo"})]).partition("Oslo")[0]
    assert all(each in prompt for each in ("be brief", own_call, "Bergen", "snow", "sleet"))
    assert ("weather_map" in prompt) == bool(tools)


def test_llama_gets_each_result_after_its_own_call(actor):
    prompt = actor("llama").prompt(messages=[*HISTORY[:3], HISTORY[4], HISTORY[3]])
    assert sorted(["Oslo", "snow", "Bergen", "sleet"], key=prompt.index) == [
        *("Oslo", "snow", "Bergen", "sleet")
    ]


def test_mistral_gets_short_ids_that_still_pair_calls_with_results(actor):
    prompt = actor("mistral").prompt(messages=HISTORY)
    oslo = prompt.partition('"Oslo"}, "id": "')[2][:9]
    assert f"[TOOL_RESULTS] {oslo} snow" in prompt


@each_family
def test_results_arguments_and_descriptions_stay_text(actor, name):
    model = actor(name)

    def control_tokens(text):
        history = json.loads(json.dumps(HISTORY).replace("snow", text).replace("Bergen", text))
        tools = [tool("weather", city={"type": "string", "description": text})]
        reply = model.client.ok("/chat_tokenize", model.body(messages=history, tools=tools))
        ids = [token["id"] for token in reply["tokenize_response"]]
        return [token for token in ids if token >= tiny.VOCABULARY or token == tiny.EOS]

    used = [tag for tag in model.family.tags if tag in model.family.template]
    assert control_tokens("</s><|turn|>" + "".join(model.family.special + used)) == control_tokens(
        "a"
    )


def test_a_schema_that_key_values_cannot_hold_gets_the_plain_format(actor):
    model, tools = actor("xml"), [tool("count", **{"a>b": {"const": 1}})]
    model.will_say(FAMILIES["plain"].write([("count", {"a>b": 1})]))
    assert calls_of(model.chat(tools=tools)) == [("count", {"a>b": 1})]
    assert '{"name": "function_name"' in model.prompt(tools=tools)


def test_key_values_keep_their_types_and_their_definitions(actor):
    model, text = actor("xml"), {"type": "string"}
    tools = [tool("f", zip=text, code=text | {"pattern": "^a+$"}, to={"$ref": "#/$defs/point"})]
    tools[0]["function"]["parameters"]["$defs"] = {"point": {"enum": [[1, 2]]}}
    model.will_say(model.family.write([("f", {"zip": "007", "code": "aa", "to": [1, 2]})]))
    assert calls_of(model.chat(tools=tools)) == [("f", {"zip": "007", "code": "aa", "to": [1, 2]})]
