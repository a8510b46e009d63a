"""Calls and their results, as clients send them back; and where a run of calls ends."""

import json
from itertools import permutations

import pytest

from tests.serving import user
from tests.tools.models import FAMILIES, TOOLS, calls_of

each_family = pytest.mark.parametrize("name", FAMILIES)
CITIES = {"Oslo": "snow", "Bergen": "sleet", "Bodo": "hail"}
WEATHER, CLOCK = ("weather", {"city": "Oslo"}), ("clock.now", {})


def call(city, **fields):
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    return {"id": f"call_{city}", "function": function} | fields


def asks(*calls):
    return {"role": "assistant", "tool_calls": calls}


def result(city, **fields):
    return {"role": "tool", "tool_call_id": f"call_{city}", "content": CITIES[city]} | fields


def prompt(model, *messages):
    return model.prompt(messages=[*user("weather?"), *messages])


@each_family
def test_the_order_of_results_does_not_matter(actor, name):
    calls = asks(*map(call, CITIES))
    (only,) = {prompt(actor(name), calls, *map(result, each)) for each in permutations(CITIES)}
    assert sorted(CITIES.values(), key=only.index) == [*CITIES.values()]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        pytest.param(
            [asks(call("Oslo"), call("Bergen")), result("Bergen")],
            [asks(call("Bergen"), call("Oslo")), result("Bergen")],
            id="one is missing",
        ),
        pytest.param(
            [asks(call("Oslo")), asks(call("Bodo")), result("Oslo"), result("Bodo")],
            [asks(call("Oslo")), result("Oslo"), asks(call("Bodo")), result("Bodo")],
            id="one is late",
        ),
        pytest.param(
            [asks(call("Oslo"), call("Bodo")), *map(result, ("Oslo", "Bodo", "Oslo"))],
            [
                asks(call("Oslo"), call("Bodo")),
                result("Oslo", content="snow\nsnow"),
                result("Bodo"),
            ],
            id="one has two parts",
        ),
        pytest.param(
            [asks(call("Oslo"), call("Bodo")), result("Bodo"), result("Oslo", tool_call_id=None)],
            [asks(call("Oslo"), call("Bodo")), result("Oslo"), result("Bodo")],
            id="one has no id",
        ),
        pytest.param(
            [
                asks(call("Oslo", id="0"), call("Bodo", id="0")),
                *(result(city, tool_call_id="0") for city in ("Oslo", "Bodo")),
                asks(call("Bergen", id="0")),
                result("Bergen", tool_call_id="0"),
            ],
            [
                asks(call("Oslo"), call("Bodo")),
                *map(result, ("Oslo", "Bodo")),
                asks(call("Bergen")),
                result("Bergen"),
            ],
            id="all have one id",
        ),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "llama", "plain"])
def test_a_result_stays_with_its_call(actor, name, sent, meant):
    assert prompt(actor(name), *sent) == prompt(actor(name), *meant)


def test_a_result_with_no_id_goes_by_its_name(actor):
    calls = asks(call("Oslo"), {"function": {"name": "clock.now"}})
    results = [{"role": "tool", "name": "clock.now", "content": "noon"}, result("Oslo")]
    results[1] |= {"tool_call_id": None, "name": "weather"}
    text = prompt(actor("hermes"), calls, *results)
    assert text.index("snow") < text.index("noon")


def test_a_result_that_could_be_of_either_call_is_refused(actor):
    messages = [*user("a"), asks(call("Oslo"), call("Bodo")), result("Bergen")]
    assert "'call_Bergen', is that of no call" in actor("hermes").refusal(messages=messages)
    messages[-1:-1] = [result("Oslo"), result("Bodo")]
    assert "'call_Bergen', is that of no call" in actor("hermes").refusal(messages=messages)


def test_the_plain_format_names_each_result_and_has_no_tag_to_echo(actor):
    calls = asks(call("Oslo"), call("Bodo"))
    text = prompt(actor("plain"), calls, result("Bodo"), result("Oslo"))
    results = text.rpartition("<|turn|>user")[2].partition("</s>")[0]
    assert 'weather for {"city": "Bodo"} is:\nhail' in results
    assert "<" not in results


def test_the_plain_format_invites_no_more_calls_from_a_model_that_repeats_one(actor):
    def invites(*messages):
        return "another function" in prompt(actor("plain"), *messages).rpartition("result of")[2]

    once = [asks(call("Oslo")), result("Oslo")]
    assert not invites(*once, *once)
    assert invites(*once, *user("and now?"), *once)
    assert invites(*once, asks(call("Bodo")), result("Bodo"))


@each_family
def test_a_cut_call_can_be_sent_back(actor, name):
    model = actor(name)
    model.will_say(model.family.write([("weather", {"city": "Oslo" + "!" * 200})]))
    message = model.chat(max_tokens=100)["message"]
    (cut,) = message["tool_calls"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut["function"]["arguments"])
    again = [message, {"role": "tool", "tool_call_id": cut["id"], "content": "be briefer"}]
    assert all(each in prompt(model, *again) for each in ("unparsed", "Oslo!", "be briefer"))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *((nothing, {}) for nothing in ("", " ", "null", None)),
        *(
            (text, {"unparsed_arguments": text})
            for text in ("Oslo", "[1]", '{"a": NaN}', "[" * 999)
        ),
    ],
)
def test_arguments_may_be_any_text(actor, arguments, shown):
    earlier = asks({"function": {"name": "weather", "arguments": arguments}})
    assert f'"arguments": {json.dumps(shown)}' in prompt(actor("hermes"), earlier)


@pytest.mark.parametrize("name", ["hermes", "plain", "xml"])
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("gap", ["", " ", "\n", "\n\n"])
def test_words_after_a_call_end_the_turn_and_force_no_other_call(actor, name, choice, gap):
    model = actor(name)
    model.will_say(f"{model.family.write([WEATHER, CLOCK])}{gap}the result is on its way")
    reply = model.chat(tool_choice=choice)
    assert (calls_of(reply), reply["finish_reason"]) == ([WEATHER, CLOCK], "tool_calls")
    assert reply["message"]["content"] is None


@pytest.mark.parametrize("name", ["hermes", "plain", "xml"])
def test_a_call_after_a_blank_line_is_made(actor, name):
    model = actor(name)
    model.will_say("\n\n".join(model.family.write([each]) for each in (WEATHER, CLOCK)))
    reply = model.chat()
    assert (calls_of(reply), reply["finish_reason"]) == ([WEATHER, CLOCK], "tool_calls")


def test_a_second_call_without_its_tag_is_not_taken_for_words(actor):
    model = actor("plain")
    model.will_say(f"{model.family.write([WEATHER])}\n{{")
    tokens = model.client.tokens(user("a"), tools=TOOLS, max_new_tokens=200)
    assert tokens[len(model.model.backend.script) - 2]["id"] != model.model.backend.script[-2]


@pytest.mark.parametrize(("name", "count"), [("plain", 5), ("hermes", 8)])
def test_only_a_model_with_no_format_of_its_own_is_stopped_in_a_loop(actor, name, count):
    model, calls = actor(name), [WEATHER, CLOCK] * 4
    model.will_say(model.family.write(calls))
    reply = model.chat(max_tokens=900)
    assert (calls_of(reply), reply["finish_reason"]) == (calls[:count], "tool_calls")


@each_family
def test_a_stop_string_cuts_no_call(actor, name):
    model = actor(name)
    model.will_say(model.family.write([WEATHER]))
    reply = model.chat(stop=["\n", "sl", '"'])
    assert (calls_of(reply), reply["finish_reason"]) == ([WEATHER], "tool_calls")
