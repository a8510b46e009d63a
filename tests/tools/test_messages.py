"""`/v1/messages`, through Anthropic's own client and types, on models that follow a script."""

import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.serving import user
from tests.tools import models
from tests.tools.quirks import ANSWER, NEXT, THINK

TOOLS = [
    {
        "name": function["name"],
        "description": function.get("description"),
        "input_schema": function.get("parameters", {"type": "object", "properties": {}}),
    }
    for function in (tool["function"] for tool in models.TOOLS)
]
CALLS = [("weather", {"city": "Oslo", "days": 2}), ("clock.now", {})]
ADAPTIVE = {"type": "adaptive"}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
ORDER = r"message_start( content_block_start( content_block_delta)* content_block_stop)*"
ORDER += " message_delta message_stop"


def text(words, **hints):
    return {"type": "text", "text": words, **hints}


def call(key, name="weather", **arguments):
    return {"type": "tool_use", "id": key, "name": name, "input": arguments}


def result(key, content, **fields):
    return {"type": "tool_result", "tool_use_id": key, "content": content, **fields}


def thought(words, signature="another server's"):
    return {"type": "thinking", "thinking": words, "signature": signature}


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def frames(response):
    """A stream's events, each of which must bear its type as its name."""
    found = re.findall(r"event: (\w+)\ndata: (.*)\n\n", response.text)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in found) == response.text
    assert [name for name, _ in found] == [json.loads(data)["type"] for _, data in found]
    return [json.loads(data) for _, data in found]


def shown(message):
    """Its blocks, without their ids and signatures."""
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


class Api:
    """Anthropic's client of one scripted model."""

    def __init__(self, actor, client):
        self.actor, self.client, self.will_say = actor, client, actor.will_say

    def body(self, **fields):
        usual = {"model": "claude-sonnet-4-5", "messages": user("hello"), "max_tokens": 400}
        return usual | {"temperature": 0} | fields

    def post(self, path="/v1/messages", **fields):
        return self.actor.client.post(path, json=self.body(**fields))

    def ask(self, **fields):
        """The message, which the client must also build from a stream of the same request."""
        response, body = self.post(**fields), self.body(**fields)
        assert response.status_code == 200, response.text
        message = Message.model_validate(response.json())
        own = {name: body.pop(name) for name in ("model", "messages", "max_tokens")}
        with self.client.messages.stream(**own, extra_body=body) as stream:
            built = stream.get_final_message()
        for each in (lambda m: (m.stop_reason, m.stop_sequence, m.usage.to_dict()), shown):
            assert each(built) == each(message)
        return message

    def prompt(self, **fields):
        """The text that the model is given."""
        backend, seen = self.actor.model.backend, []
        admit = backend.admit
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "admit", lambda *args: seen.append(args[0]) or admit(*args))
            response = self.post(**fields | {"max_tokens": 1})
        assert response.status_code == 200, response.text
        counted = self.post("/v1/messages/count_tokens", **fields).json()
        assert counted["input_tokens"] == len(seen[0].prompt)
        return self.actor.model.tokenizer.decode(seen[0].prompt).replace("|> ", "|>")


@pytest.fixture(scope="module")
def client():
    with anthropic.Anthropic(base_url="http://127.0.0.1", api_key="a", max_retries=0) as client:
        yield client


@pytest.fixture
def family(actor, client):
    return lambda name: Api(actor(name), client.copy(base_url=actor(name).client.url))


@pytest.fixture
def api(family):
    api = family("hermes")
    api.will_say(f"<think>hm</think>I will look.\n{api.actor.family.write(CALLS)}")
    return api


def test_thinking_text_and_calls(api):
    message = api.ask(tools=TOOLS, thinking=ADAPTIVE)
    assert (shown(message), message.stop_reason) == (["hm", "I will look.", *CALLS], "tool_use")
    assert message.model == api.actor.model.served_names[0]
    assert len({block.id for block in message.content[2:]}) == 2
    assert message.usage.output_tokens == len(api.actor.model.backend.script)
    assert message.usage.output_tokens_details.thinking_tokens == 3


def test_the_events_and_their_order(api):
    events = frames(api.post(tools=TOOLS, thinking=ADAPTIVE, stream=True))
    start, *_ = events = [EVENT.validate_python(each) for each in events]
    assert re.fullmatch(ORDER, " ".join(each.type for each in events))
    assert (start.message.content, start.message.stop_reason) == ([], None)
    assert start.message.usage.input_tokens == events[-2].usage.input_tokens > 100
    deltas = [(x.index, x.delta.type) for x in events if x.type == "content_block_delta"]
    assert list(dict.fromkeys(deltas)) == [
        *((0, "thinking_delta"), (0, "signature_delta"), (1, "text_delta")),
        *((2, "input_json_delta"), (3, "input_json_delta")),
    ]


@pytest.mark.parametrize(
    ("choice", "calls"),
    [
        ({"type": "auto"}, CALLS),
        ({"type": "any"}, CALLS),
        ({"type": "auto", "disable_parallel_tool_use": True}, CALLS[:1]),
        ({"type": "any", "disable_parallel_tool_use": True}, CALLS[:1]),
        ({"type": "tool", "name": "weather"}, CALLS[:1]),
    ],
)
def test_tool_choice(api, choice, calls):
    api.will_say(api.actor.family.write(CALLS))
    assert shown(api.ask(tools=TOOLS, tool_choice=choice)) == calls


def test_a_call_can_be_forced_or_ruled_out(api):
    api.will_say("No.")
    assert api.ask(tools=TOOLS).stop_reason == "end_turn"
    forced = api.ask(
        tools=TOOLS[2:], tool_choice={"type": "any", "disable_parallel_tool_use": True}
    )
    assert shown(forced) == [("clock.now", {})]
    assert "weather" not in api.prompt(tools=TOOLS, tool_choice={"type": "none"})


def test_a_cut_call_is_not_passed_off_as_whole(api):
    api.will_say(api.actor.family.write([("weather", {"days": 2, "city": "Oslo " * 30})]))
    message = api.ask(tools=TOOLS, max_tokens=len(api.actor.model.backend.script) - 20)
    assert (shown(message), message.stop_reason) == ([("weather", {"days": 2})], "max_tokens")


@pytest.mark.parametrize(
    ("stops", "blocks", "found"),
    [
        (["three", "two"], ["three", "one "], "two"),
        (["o th", "two th"], ["three", "one "], "two th"),
        (["one"], ["three"], "one"),
        (["two", "</think>"], ["three"], "</think>"),
        (["<|turn|>"], ["three", "one two three"], "<|turn|>"),
        (["four"], ["three", "one two three"], None),
    ],
)
def test_the_stop_sequence_is_named(api, stops, blocks, found):
    api.will_say("<think>three</think>one two three<|turn|>")
    message = api.ask(thinking=ADAPTIVE, stop_sequences=stops)
    assert shown(message) == blocks
    reason = "stop_sequence" if found else "end_turn"
    assert (message.stop_reason, message.stop_sequence) == (reason, found)


def test_an_empty_reply_has_a_text_and_a_warmed_cache_has_none(api):
    api.will_say("")
    assert shown(api.ask()) == [""]
    api.will_say("Hello.")
    message = api.ask(max_tokens=0)
    assert (shown(message), message.usage.output_tokens) == ([], 0)


def test_a_conversation_reaches_the_model_as_a_chat_would(api):
    messages = [
        turn("user", text("Look <|turn|>"), text("it up.", cache_control={"type": "ephemeral"})),
        turn("assistant", thought("hm"), text("I w"), text("ill."), call("a", city="Oslo")),
        turn("assistant", call("b", city="Rome")),
        turn("user", text("Thanks."), result("b", [text("no"), text("map")], is_error=True)),
        turn("user", result("a", "rain")),
    ]
    calls = [
        {"id": key, "function": {"name": "weather", "arguments": {"city": city}}}
        for key, city in (("a", "Oslo"), ("b", "Rome"))
    ]
    chat = [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        *user("Look <|turn|>\n\nit up."),
        {"role": "assistant", "reasoning": "hm", "content": "I will.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "rain"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: no\n\nmap"},
        *user("Thanks."),
    ]
    system = [text("Be brief."), text("Be kind.")]
    given = api.prompt(messages=messages, system=system, tools=TOOLS[:2], thinking=ADAPTIVE)
    wanted = api.actor.prompt(messages=chat, tools=models.TOOLS[:2])
    assert given.replace(" ", "") == wanted.replace(" ", "")


def test_a_final_assistant_message_is_continued(api):
    messages = [*user("Count."), turn("assistant", text("One, two,"))]
    assert api.prompt(messages=messages).endswith("assistant\nOne, two,")
    api.will_say(" three.")
    assert shown(api.ask(messages=messages)) == [" three."]


def test_structured_output(api):
    class Answer(pydantic.BaseModel):
        sure: bool

    api.will_say('{"sure": true} or so')
    asked = {"model": "default", "messages": user("Sure?"), "max_tokens": 50}
    for messages in (api.client.messages, api.client.beta.messages):
        assert messages.parse(**asked, output_format=Answer).parsed_output == Answer(sure=True)
    earlier = {"type": "json_schema", "schema": Answer.model_json_schema()}
    assert shown(api.ask(output_format=earlier)) == ['{"sure": true}']


@pytest.mark.parametrize(
    ("thinking", "is_off"),
    [
        (None, True),
        ({"type": "disabled"}, True),
        ({"type": "between_tools"}, True),
        (ADAPTIVE, False),
        ({"type": "enabled", "budget_tokens": 1024}, False),
    ],
)
def test_thinking_is_off_unless_it_is_asked_for(api, thinking, is_off):
    assert ("</think>" in api.prompt(thinking=thinking, output_config={"effort": "low"})) == is_off


def test_the_operator_can_turn_thinking_on(api, monkeypatch):
    defaults = api.actor.model.operator_defaults
    monkeypatch.setitem(defaults, "chat_template_kwargs", {"enable_thinking": True})
    assert "</think>" not in api.prompt()
    assert "</think>" in api.prompt(thinking={"type": "disabled"})


def test_effort_reaches_a_template_that_reads_it(family):
    api, high = family("channels"), {"effort": "max"}
    assert "effort high" in api.prompt(output_config=high)
    later = [*user("a"), {"role": "system", "output_config": {"effort": "low"}}]
    assert "effort low" in api.prompt(output_config=high, messages=later, thinking=ADAPTIVE)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("name", "opening", "closing", "rest"),
    [
        ("hermes", "<think>", "</think>", ""),
        ("hermes-spelled", "<think>¦", "</think>", ""),
        ("channels", THINK, "<|end|>", NEXT.removeprefix("<|end|>") + ANSWER),
    ],
)
def test_thinking_ends_at_its_budget(family, name, opening, closing, rest, tools):
    api, budget = family(name), {"type": "enabled", "budget_tokens": 5}
    forced = len(api.actor.model.tokenizer.encode(closing, False))
    api.will_say(f"{opening}{'a¦' * (5 + forced)}{rest}Yes.")
    message = api.ask(thinking=budget, tools=tools)
    assert [each.strip() for each in shown(message)] == ["aaaaa", "Yes."]
    api.will_say(f"{opening}a¦{closing}¦{rest}Yes, and so on and so forth.")
    assert shown(api.ask(thinking=budget, tools=tools)) == ["a", "Yes, and so on and so forth."]


def test_a_budget_cuts_neither_a_character_nor_a_call(api):
    budget = {"type": "enabled", "budget_tokens": 2}
    api.will_say("<think>🦩🦩¦Yes.")
    assert shown(api.ask(thinking=budget))[0] == "🦩"
    api.will_say(f"<think>{api.actor.family.write(CALLS[:1])}")
    assert shown(api.ask(thinking=budget, tools=TOOLS)) == CALLS[:1]


def test_omitted_thinking_comes_back_in_its_signature(api):
    api.will_say("<think>a secret plan</think>Yes.")
    thinking = ADAPTIVE | {"display": "omitted"}
    message = api.ask(thinking=thinking)
    assert shown(message) == ["", "Yes."]
    signed = frames(api.post(thinking=thinking, stream=True))[2]["delta"]
    assert signed == {"type": "signature_delta", "signature": message.content[0].signature}
    messages = [*user("a"), turn("assistant", *message.to_dict()["content"]), *user("b")]
    assert "a secret plan" in api.prompt(messages=messages)


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ({"keep": "all"}, "ABCD"),
        ({"keep": {"type": "thinking_turns", "value": 2}}, "BCD"),
        ({}, "CD"),
    ],
)
def test_earlier_thinking_can_be_cleared(api, keep, kept):
    messages = [
        *(*user("a"), turn("assistant", thought("planA"), text("a"))),
        *(*user("b"), turn("assistant", thought("planB"), text("b"))),
        *(
            *user("c"),
            turn("assistant", thought("planC"), call("c")),
            turn("user", result("c", "")),
        ),
        *(turn("assistant", thought("planD"), text("d")), *user("e")),
    ]
    edits = {"edits": [{"type": "clear_thinking_20251015", **keep}]}
    prompt = api.prompt(messages=messages, context_management=edits)
    assert "".join(re.findall(r"plan(\w)", prompt)) == kept


def coding_agent(*later, build="81b"):
    """A request with the habits of Claude Code and opencode."""
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h", "scope": "global"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "url": {"type": "string", "format": "uri"},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
            "-n": {"type": "boolean", "default": False},
            "tags": {
                "type": "object",
                "propertyNames": {"type": "string"},
                "additionalProperties": {},
            },
        },
        "required": ["path"],
        "additionalProperties": False,
    }
    return {
        "model": "claude-opus-5-6",
        "max_tokens": 128_000,
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1.0.{build}; cc_entrypoint=cli;"),
            text("You work on code.", **cached),
        ],
        "messages": [
            turn("user", text("<system-reminder>Be careful.</system-reminder>"), text("Read it.")),
            turn("system", text("The folder is src.", **cached)),
            *later,
        ],
        "tools": [
            {"name": "Read", "input_schema": schema, "eager_input_streaming": True, **cached},
            {"name": "mcp__git__log", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        "metadata": {"user_id": "ada"},
        "thinking": ADAPTIVE | {"display": "omitted", "block_binding": {}},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


@pytest.mark.parametrize("name", ["hermes", "plain", "xml"])
def test_a_coding_agents_request(family, name):
    api, wanted = family(name), ("Read", {"path": "a.py", "limit": 5, "-n": True})
    api.will_say(api.actor.family.write([wanted]))
    beta = api.client.beta.messages
    with beta.stream(**coding_agent(), betas=["claude-code-20250219"]) as stream:
        message = stream.get_final_message()
    assert (shown(message), message.stop_reason) == ([wanted], "tool_use")
    assert "warnings" not in api.post(**coding_agent()).json()
    request = {key: value for key, value in coding_agent().items() if key != "max_tokens"}
    del request["metadata"]
    assert beta.count_tokens(**request).input_tokens == message.usage.input_tokens


@pytest.mark.parametrize("name", ["hermes", "plain", "channels"])
def test_each_of_an_agents_prompts_starts_with_the_one_before(family, name):
    api, made = family(name), turn("assistant", call("a", "Read", path="a.py"))
    later = [made, turn("user", result("a", "pass")), turn("system", text("It has changed."))]
    first, second = api.prompt(**coding_agent()), api.prompt(**coding_agent(*later, build="2c4"))
    assert second.startswith(first)
    assert ("billing" in second, "src" in first, "has changed" in second) == (False, True, True)


def test_a_deferred_tool_is_offered_once_it_is_found(api):
    def change(kind):
        tool = {"type": "tool_reference", "name": "mcp__git__log"}
        return turn("system", {"type": f"tool_{kind}", "tool": tool})

    def is_offered(*later):
        return '"mcp__git__log"' in api.prompt(**coding_agent(*later))

    reference = {"type": "tool_reference", "tool_name": "mcp__git__log"}
    found = [turn("assistant", call("a", "Search")), turn("user", result("a", [reference]))]
    assert (is_offered(), is_offered(*found), is_offered(change("addition"))) == (False, True, True)
    assert not is_offered(*found, change("removal"))


def test_a_passing_instruction_and_a_tools_examples(api):
    passing = [*user("a"), turn("system", text("Whisper."), clear_at="next_user_message")]
    assert "Whisper" in api.prompt(messages=passing)
    assert "Whisper" not in api.prompt(messages=[*passing, turn("assistant"), *user("b")])
    assert "Lima" in api.prompt(tools=[TOOLS[0] | {"input_examples": [{"city": "Lima"}]}])


def test_the_clients_tool_runner(api):
    asked = []

    @anthropic.beta_tool
    def count_stock(item: str) -> str:
        """Count how many of an item the shop has."""
        asked.append(item)
        api.will_say("We have 17.")
        return "17"

    api.will_say(api.actor.family.write([("count_stock", {"item": "kettle"})]))
    runner = api.client.beta.messages.tool_runner(
        model="default", max_tokens=200, tools=[count_stock], messages=user("How many kettles?")
    )
    assert (shown(runner.until_done()), asked) == (["We have 17."], ["kettle"])


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "`thinking` had no effect"),
        ({"output_config": {"effort": "high"}}, "`effort` had no effect"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"novelty": 1}, "novelty"),
        ({"messages": [turn("assistant", {"type": "redacted_thinking"}), *user("a")]}, "redacted"),
    ],
)
def test_what_had_no_effect_is_warned_of(family, fields, word):
    api = family("plain")
    api.will_say("Yes.")
    (warning,) = api.post(**fields).json()["warnings"]
    assert word in warning
    assert frames(api.post(**fields, stream=True))[-2]["warnings"] == [warning]


PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CALLED = [*user("a"), turn("assistant", call("a"))]
NUMBER = {"format": {"type": "json_schema", "schema": {"type": "integer"}}}
HIDDEN = TOOLS[0] | {"defer_loading": True}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"messages": [turn("user", text("a"), PICTURE)]},
            "Could not process image: .*no pictures",
        ),
        ({"messages": [*CALLED, turn("user", result("a", [PICTURE]))]}, "Could not process image"),
        ({"messages": [turn("user", {"type": "document"})]}, "Could not process PDF"),
        ({"messages": [turn("user", call("a"))]}, "'tool_use' is not supported here"),
        ({"messages": [*CALLED, turn("user", result("b", "x"))]}, "'b', is that of no earlier"),
        ({"messages": [*CALLED, turn("user", result("a", "", status="running"))]}, "status`"),
        ({"messages": [turn("assistant", thought("", "tokenmill:?"))]}, "invalid `signature`"),
        ({"messages": [turn("tool", text("a"))]}, "`role` should be user"),
        ({"messages": [turn("user", *[text("a")] * 9000)] * 2}, "at most 16384 blocks"),
        (
            {"messages": [*user("a"), turn("assistant", text("1"))], "output_config": NUMBER},
            "final",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web"}]}, "'web_search_20250305' is"),
        ({"tools": [HIDDEN, {"name": "a", "input_schema": {"type": "string"}}]}, "`tools.1`"),
        ({"tools": [TOOLS[0] | {"name": f"t{n}"} for n in range(129)]}, "`tools`: .* 128"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "b"}}, "not among `tools`"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "lacks its `name`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"messages": [turn("assistant", *[call("a")] * 1025)]}, "`tool_use` blocks .* 1024"),
        ({"tools": [TOOLS[0] | {"input_examples": [{}] * 21}]}, "input_examples`: .* 20"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers` is not supported"),
        ({"thread": {"type": "create"}}, "`thread` is not supported"),
        ({"response_format": {"type": "json_object"}}, "`response_format` is not supported"),
        ({"stop_sequences": [str(n) for n in range(33)]}, "`stop_sequences` strings .* 32"),
    ],
)
def test_refusals(api, fields, words):
    response = api.post(**fields, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert re.search(words, error["message"]), error
