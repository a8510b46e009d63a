"""`/v1/responses`, through OpenAI's own client and types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serving import user
from tests.tools import models

TOOLS = [{"type": "function", **tool["function"]} for tool in models.TOOLS]
CALLS = [("weather", {"city": "Oslo"}), ("clock.now", {})]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def model(actor):
    model = actor("hermes")
    model.will_say(f"<think>hm</think>I will look.\n{model.family.write(CALLS)}")
    return model


@pytest.fixture
def responses(model):
    with openai.OpenAI(base_url=f"{model.client.url}/v1", api_key="a", max_retries=0) as client:
        yield client.responses


def ask(**fields):
    return {"model": "default", "input": "hello", "tools": TOOLS, "temperature": 0} | fields


def without_ids(response):
    return [
        item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output
    ]


def test_reasoning_a_message_and_calls(model):
    response = Response.model_validate(model.client.ok("/v1/responses", ask(metadata={"a": "b"})))
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("hm", "I will look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert (response.status, response.metadata) == ("completed", {"a": "b"})
    usage = response.usage
    assert usage.output_tokens == len(model.model.backend.script)
    assert usage.output_tokens_details.reasoning_tokens == 3
    assert (
        usage.input_tokens
        == model.client.ok("/invocations", model.body())["usage"]["prompt_tokens"]
    )


@pytest.mark.parametrize("limit", [None, 2, 60])
def test_the_events_build_the_same_response(model, responses, limit):
    body = ask(max_output_tokens=limit)
    text = model.client.post("/v1/responses", json=body | {"stream": True}).text
    frames = [frame.split("\n") for frame in text.split("\n\n") if frame]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    plain, streamed = responses.create(**body), events[-1].response
    assert without_ids(streamed) == without_ids(plain)
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for item in streamed.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
    assert plain.status == plain.output[-1].status == ("incomplete" if limit else "completed")
    whole_calls = [e for e in events if e.type == "response.function_call_arguments.done"]
    assert len(whole_calls) == (0 if limit else 2)


def test_a_conversation_is_the_same_prompt_as_a_chats(model, responses):
    with responses.stream(**ask()) as stream:
        first = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": call.name * 2}
        for call in first.output[2:]
    ]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "hello"}]}]
    second = responses.create(**ask(input=items + first.output + results, instructions="be brief"))
    messages = [{"role": "system", "content": "be brief"}, *user("hello"), model.chat()["message"]]
    messages += [{"role": "tool", "content": result["output"]} for result in results]
    tokens = model.client.ok("/chat_tokenize", model.body(messages=messages))["tokenize_response"]
    assert second.usage.input_tokens == len(tokens)


@pytest.mark.parametrize("limit", [2, 8, 60])
def test_a_cut_response_can_be_sent_back(responses, limit):
    first = responses.create(**ask(max_output_tokens=limit))
    calls = [item for item in first.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "cut"} for call in calls
    ]
    assert (first.status, bool(calls)) == ("incomplete", limit == 60)
    for items in (first.output, [item.model_dump() for item in first.output]):
        again = [*user("hello"), *items, *results, *user("again")]
        assert responses.create(**ask(input=again, tools=first.tools)).status == "completed"


def test_a_refusal_is_what_the_assistant_said(responses):
    def tokens(part):
        items = [*user("a"), {"role": "assistant", "content": [part]}, *user("b")]
        return responses.create(**ask(input=items)).usage.input_tokens

    said = "i would rather not"
    assert tokens({"type": "refusal", "refusal": said}) == tokens(
        {"type": "output_text", "text": said}
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "clock.now"},
        {"type": "allowed_tools", "mode": "required", "tools": [TOOLS[2]]},
    ],
)
def test_tool_choice(model, choice):
    body = ask(tool_choice=choice, parallel_tool_calls=False)
    response = Response.model_validate(model.client.ok("/v1/responses", body))
    assert [getattr(item, "name", item.type) for item in response.output] == [
        "reasoning",
        "clock.now",
    ]


def test_parse(model, responses):
    class Answer(pydantic.BaseModel):
        sure: bool

    model.will_say('<think>hm</think>{"sure": true, "why": "so"}')
    assert responses.parse(**ask(tools=[]), text_format=Answer).output_parsed == Answer(sure=True)


def test_an_unknown_field_is_warned_about(model):
    reply = model.client.ok("/v1/responses", ask(text={"verbosity": "low"}, store=True, include=[]))
    assert reply["warnings"] == ["The field 'text.verbosity' is unknown, and was ignored."]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "`input` is needed"),
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"background": True}, "`background`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"include": ["message.output_text.logprobs"]}, "`include`"),
        ({"n": 2}, "`n`"),
        ({"tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"text": {"format": {"type": "json_schema"}}}, "`text.format` lacks"),
        ({"input": "a " * 9000}, "`input` must have at most"),
        ({"input": "a " * 9000}, "shorten it, or run it in parts with `split`"),
        ({"input": [{"type": "reasoning"}]}, "`input` has nothing for the model to read"),
        ({"tool_choice": {"type": "function"}}, "`tool_choice` of type function lacks its `name`"),
        ({"tool_choice": {"type": "allowed_tools", "tools": TOOLS}}, "lacks its `mode`"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto"}}, "lacks its `tools`"),
        (
            {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function"}]}},
            "`tool_choice.tools.0.name`",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_refusals(model, fields, words, stream):
    response = model.client.post("/v1/responses", json=ask(stream=stream, **fields))
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
