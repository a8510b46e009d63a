"""Gemma 4's turns, which hold their results, and LFM2's calls, which no template shows."""

import pytest

from tests.serving import user
from tests.tools.habits import HABITS
from tests.tools.models import TOOLS, calls_of, tokenizer_of
from tests.tools.test_formats import CALLS, HISTORY
from tests.tools.test_reasoning import NUMBER, parts
from tokenmill.chat import ChatOptions, Conversation, Message, probe_format, render
from tokenmill.text.tokenizer import Tokenizer, unescaped

each_vocabulary = pytest.mark.parametrize("name", ["one-turn", "one-turn-unmarked"])
THINKING = {"reasoning_effort": "high"}
OPENING, CLOSING = "<|channel>thought\n", "<channel|>"


@each_vocabulary
@pytest.mark.parametrize("held", [{"tools": None}, {}, {"response_format": NUMBER}])
def test_reasoning_in_a_named_channel_comes_apart(actor, name, held):
    model = actor(name)
    model.will_say(f"{OPENING}six sevens{CLOSING}42")
    assert parts(model.chat(**THINKING, **held)) == ("six sevens", "42")
    apart = model.client.generate(
        user("a"), max_new_tokens=99, chat_template_kwargs={"enable_thinking": True}
    )
    assert apart == {"reasoning": "six sevens", "generated_text": "42"}


@each_vocabulary
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("closing", ["", CLOSING])
def test_calls_end_where_their_results_would_start(actor, name, choice, closing):
    model = actor(name)
    model.will_say(f"{OPENING}look{closing}{model.family.write(CALLS)}")
    reply = model.chat(tool_choice=choice, **THINKING)
    assert (parts(reply), calls_of(reply)) == (("look", None), CALLS)
    model.will_say("so<|result>made up")
    assert parts(model.chat(tools=None)) == (None, "so")


@each_vocabulary
@pytest.mark.parametrize("options", [{}, THINKING])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{OPENING}{CLOSING}42{CLOSING}", (None, "42")),
        (f"<|channel>{OPENING}{CLOSING}42", (None, "42")),
        (f"4{OPENING}hm{CLOSING}2", ("hm", "42")),
        ("<|channel>though", (None, "though")),
        ("say <¦|channel>thought", (None, "say <|channel>thought")),
    ],
)
def test_a_channel_that_opens_unasked_is_no_answer(actor, name, options, script, expected):
    model = actor(name)
    model.will_say(script)
    assert parts(model.chat(tools=None, **options)) == expected


def test_text_before_calls_does_not_end_the_turn_that_awaits_their_answer(actor):
    calling = HISTORY[2] | {"content": "I will look."}
    prompt = actor("one-turn").prompt(messages=[*HISTORY[:2], calling, *HISTORY[3:]])
    assert f"{OPENING}I will look.\n{CLOSING}<|call>" in prompt
    assert prompt.endswith("weather=sleet<result|>")


@pytest.mark.parametrize("given", [{}, {"id": "same"}])
def test_results_get_their_names_without_distinct_ids(actor, given):
    calls = [given | {"function": {"name": name}} for name in ("weather", "clock.now")]
    results = [{"role": "tool", "content": c, "tool_call_id": given.get("id")} for c in "ab"]
    messages = [*user("a"), {"role": "assistant", "tool_calls": calls}, *results]
    assert "weather=a<result|><|result>clock.now=b" in actor("one-turn").prompt(messages=messages)


@pytest.mark.parametrize(
    ("fields", "is_off"),
    [
        ({}, True),
        ({"reasoning_effort": "low"}, False),
        ({"reasoning_effort": "none"}, True),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, True),
    ],
)
def test_an_effort_sets_a_templates_switch(actor, fields, is_off):
    model = actor("one-turn")
    model.will_say("42")
    assert model.prompt(**fields).endswith(CLOSING) == is_off
    assert model.chat(**fields)["warnings"] == []


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_vocabulary_can_tell_the_format_of_calls(actor, choice):
    model = actor("listing")
    model.will_say(model.family.write(CALLS))
    reply = model.chat(tool_choice=choice)
    assert calls_of(reply) == CALLS
    prompt = model.prompt(messages=[*user("a"), reply["message"]], tools=TOOLS)
    assert f"assistant\n{model.family.write(CALLS)}</s>" in prompt


def test_an_argument_that_a_template_writes_with_repr_keeps_its_text():
    tokenizer = Tokenizer(tokenizer_of(HABITS["python-values"]))
    call = {"id": "a", "function": {"name": "act", "arguments": {"words": ["</s>"]}}}
    turns = [Message("user", "a"), Message("assistant", "", {"tool_calls": [call]})]
    options = ChatOptions(format=probe_format(tokenizer, [tokenizer.pretrained.eos_token_id]))
    text = render(tokenizer, Conversation(turns), options).text
    assert "['</s>']" in unescaped(text)
    assert tokenizer.encode(text).count(tokenizer.pretrained.eos_token_id) == len(turns)
