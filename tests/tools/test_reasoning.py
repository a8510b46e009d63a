"""Reasoning comes apart from the answer, and a grammar starts after it."""

import pytest

from tests.serving import joined, user
from tests.tools.models import TOOLS, calls_of

each_spelling = pytest.mark.parametrize("name", ["hermes", "hermes-spelled", "hermes-special"])
BEGUN = {"chat_template_kwargs": {"begin_thinking": True}}
CALLS = [("weather", {"city": "Oslo"}), ("clock.now", {})]
NUMBER = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}


def parts(reply):
    return reply["message"].get("reasoning"), reply["message"]["content"]


@each_spelling
@pytest.mark.parametrize(("opening", "options"), [("<think>\n", {}), ("", BEGUN)])
@pytest.mark.parametrize("held", [{}, {"response_format": NUMBER}, {"guided_regex": "4[0-9]"}])
def test_reasoning_is_free_and_apart(actor, name, opening, options, held):
    model = actor(name)
    model.will_say(f"{opening}six {{sevens}}\n\nso\n</think>\n\n42")
    reply = model.chat(tools=None, **options, **held)
    assert parts(reply) == ("six {sevens}\n\nso", "42")
    assert reply["message"]["reasoning_content"] == "six {sevens}\n\nso"


@each_spelling
def test_the_grammar_holds_what_follows_it(actor, name):
    model = actor(name)
    model.will_say("<think>hm</think>forty-two")
    assert parts(model.chat(tools=None, guided_choice=["42"])) == ("hm", "42")


@each_spelling
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_only_thought_of_is_not_made(actor, name, choice):
    model = actor(name)
    model.will_say(f"<think>a <¦tool_call>?</think>\n\n{model.family.write([('clock.now', {})])}")
    reply = model.chat(tool_choice=choice)
    assert (parts(reply), calls_of(reply)) == (("a <tool_call>?", None), [("clock.now", {})])


def test_the_tag_within_an_answer_is_text(actor):
    model = actor("hermes-spelled")
    model.will_say("Write <think>this</think>.")
    assert parts(model.chat(tools=None)) == (None, "Write <think>this</think>.")


def test_reasoning_that_is_cut_is_no_answer(actor):
    model = actor("hermes")
    model.will_say("<think>abcdef")
    reply = model.chat(tools=None, max_tokens=4)
    assert (parts(reply), reply["finish_reason"]) == (("abc", None), "length")
    assert "within its reasoning" in reply["warnings"][0]


@each_spelling
@pytest.mark.parametrize(("opening", "options"), [("\n<think>\n", {}), ("", BEGUN)])
@pytest.mark.parametrize(
    ("stop", "answer"), [("\n", "at 7 k"), ("\n\n", "at 7 k"), ("k", "at 7 "), ("7", "at ")]
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_stop_string_ends_only_the_answer(actor, name, opening, options, stop, answer, tools):
    model = actor(name)
    model.will_say(f"{opening}6 k\n\nso 7\n</think>\n\nat 7 k\n\nand more and more")
    reply = model.chat(tools=tools, stop=stop, **options)
    assert (parts(reply), reply["finish_reason"]) == (("6 k\n\nso 7", answer), "stop")
    ending = model.client.details(
        user("a"), stop=[stop], separate_reasoning=True, max_new_tokens=99, **options
    )
    assert ending["finish_reason"] == "stop_sequence"


def test_each_beam_finds_its_own_stop_string(actor):
    model = actor("hermes-spelled")
    model.will_say("<think>a, b</think>c, d")
    body = model.body(tools=None, stop=",", use_beam_search=True, n=3)
    assert parts(model.client.ok("/v1/chat/completions", body)["choices"][0]) == ("a, b", "c")


def test_a_stop_string_is_not_found_in_the_delimiters_of_an_answer(actor):
    model = actor("declared")
    model.will_say("<|channel|>thought\nhm<|done|><|channel|>final\n42\n43")
    assert parts(model.chat(tools=None, stop="\n")) == ("hm", "42")


@each_spelling
def test_the_closing_tag_as_a_stop_string_gives_the_reasoning_alone(actor, name):
    model = actor(name)
    model.will_say("<think>hm</think>42")
    assert parts(model.chat(tools=None, stop="</think>")) == ("hm", None)


@each_spelling
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("opening", "options"), [("<think>\n", {}), ("", BEGUN)])
@pytest.mark.parametrize("count", [1, 2])
def test_calls_may_follow_unclosed_reasoning(actor, name, choice, opening, options, count):
    model = actor(name)
    model.will_say(f"{opening}look it up\n\n{model.family.write(CALLS[:count])}")
    reply = model.chat(tool_choice=choice, **options)
    assert (parts(reply), calls_of(reply)) == (("look it up", None), CALLS[:count])
    assert (reply["finish_reason"], reply["warnings"]) == ("tool_calls", [])


@each_spelling
def test_a_call_in_unclosed_reasoning_is_held_to_its_schema(actor, name):
    model = actor(name)
    model.will_say(f"<think>so{model.family.write([('weather', {'city': 'a', 'unit': 'K'})])}")
    ((_, arguments),) = calls_of(model.chat())
    assert arguments["unit"] in ("C", "F")


@each_spelling
@pytest.mark.parametrize("after", ["", "\n", "\nno, not that"])
@pytest.mark.parametrize("answer", ["", "42"])
def test_a_call_in_reasoning_that_is_then_closed_is_not_made(actor, name, after, answer):
    model = actor(name)
    model.will_say(f"<think>try {model.family.write(CALLS[:1])}{after}</think>{answer}")
    reply = model.chat()
    assert (parts(reply)[1] or "", calls_of(reply), reply["finish_reason"]) == (answer, [], "stop")
    assert "Oslo" in parts(reply)[0]


@each_spelling
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("closing", ["", "</think>"])
def test_the_tag_may_be_mentioned_before_a_call(actor, name, choice, closing):
    model = actor(name)
    model.will_say(f"<think>use <tool_call> tags\n{closing}{model.family.write(CALLS[:1])}")
    reply = model.chat(tool_choice=choice)
    assert (parts(reply), calls_of(reply)) == (("use <tool_call> tags", None), CALLS[:1])


def test_a_template_that_turns_it_off_leaves_no_way_around_the_grammar(actor):
    model, off = actor("hermes"), {"enable_thinking": False}
    model.will_say("<think>hm</think>42")
    assert parts(model.chat(tools=None, guided_choice=["7"], chat_template_kwargs=off)) == (
        None,
        "7",
    )


def test_a_begun_reply_goes_on_in_its_own_part(actor):
    model = actor("hermes")
    model.will_say("b</think>c")
    messages = [*user("a"), {"role": "assistant", "content": "<think>a"}]
    assert parts(model.chat(tools=None, messages=messages)) == ("b", "c")


@pytest.mark.parametrize("held", [{}, {"response_format": NUMBER}])
def test_a_response_template_names_the_delimiters(actor, held):
    model = actor("declared")
    model.will_say("<|channel|>thought\nhm<|done|><|channel|>final\n42")
    assert parts(model.chat(tools=None, **held)) == ("hm", "42")
    model.will_say("<|channel|>final\n42<|done|>")
    assert parts(model.chat(tools=None, **held)) == (None, "42")


def test_earlier_reasoning_reaches_the_template(actor):
    earlier = {"role": "assistant", "content": "42", "reasoning": "six sevens"}
    assert "<think>\nsix sevens" in actor("hermes").prompt(
        messages=[*user("a"), earlier, *user("b")]
    )


def test_generate_keeps_it_in_the_text_unless_asked(actor):
    model = actor("hermes")
    model.will_say("<think>hm</think>42")
    assert model.client.generate(user("a")) == {"generated_text": "<think>hm</think>42"}
    apart = model.client.generate(user("a"), separate_reasoning=True)
    assert apart == {"reasoning": "hm", "generated_text": "42"}
    frames = model.client.frames(user("a"), separate_reasoning=True)
    assert ("".join(frame.get("reasoning", "") for frame in frames), joined(frames)) == ("hm", "42")
    assert parts(model.chat(tools=None, separate_reasoning=False)) == (None, "<think>hm</think>42")


@pytest.mark.parametrize(
    ("name", "opening", "options"), [("hermes", "", BEGUN), ("hermes-special", "<think>", {})]
)
def test_generate_sets_it_apart_where_the_text_would_lack_a_tag(actor, name, opening, options):
    model = actor(name)
    model.will_say(f"{opening}hm</think>42")
    reply = model.client.generate(user("a"), **options)
    assert reply == {"reasoning": "hm", "generated_text": "42"}


def test_the_frames_of_ordinary_tokens_hold_text_that_looked_like_a_tag(actor):
    model = actor("hermes")
    model.will_say("a\n<tool")
    assert joined(model.client.frames(user("a"), tools=TOOLS)) == "a\n<tool"
