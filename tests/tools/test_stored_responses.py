"""Stored responses, through OpenAI's own client and its Agents SDK."""

import asyncio
import json
import socket
from contextlib import ExitStack

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseItemList

from tests.serving import serve, user, wait_until
from tests.tools.test_responses import CALLS, ask, model, responses  # noqa: F401 - fixtures

# ruff: noqa: F811 - a test's argument names its fixture

PATH = "/v1/responses"


def results_of(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": x.call_id, "output": x.name} for x in calls]


def references(items):
    return [{"type": "item_reference", "id": item.id} for item in items]


def missing(call, *arguments, **fields):
    with pytest.raises(openai.NotFoundError) as caught:
        call(*arguments, **fields)
    return caught.value.body


@pytest.fixture
def prompts(model, monkeypatch):
    """The text of each prompt that the model reads."""
    backend, texts = model.model.backend, []
    admit = backend.admit

    def noting(request, rows):
        texts.append(model.model.tokenizer.pretrained.decode(request.prompt))
        return admit(request, rows)

    monkeypatch.setattr(backend, "admit", noting)
    return texts


@pytest.fixture(scope="module")
def keyed(checkpoint, tmp_path_factory):
    """A server with memories and 40 KB for responses, and the `responses` of its two owners."""
    options = {"api_key": "ada:one,bob:two", "stored_responses_mb": 0.04, "backend": "memory"}
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("memories")
        client = stack.enter_context(serve(checkpoint("mistral"), data_dir=folder, **options))
        client.ada, client.bob = (
            stack.enter_context(openai.OpenAI(base_url=f"{client.url}/v1", api_key=key)).responses
            for key in ("one", "two")
        )
        yield client


def say(responses, text="tea", after=None, **fields):
    previous = after and after.id
    return responses.create(
        input=text, previous_response_id=previous, max_output_tokens=2, **fields
    )


@pytest.mark.parametrize("limit", [None, 60])
def test_each_way_to_go_on_is_the_same_prompt(responses, prompts, limit):
    first = responses.create(**ask(instructions="be green", max_output_tokens=limit))
    added = results_of(first) + user("again")
    (asked,) = responses.input_items.list(first.id)
    whole = user("hello") + first.output + added
    seconds = [
        responses.create(**ask(instructions="be brief", **fields))
        for fields in (
            {"input": whole},
            {"input": added, "previous_response_id": first.id},
            {"input": user("hello") + references(first.output) + added},
            {"input": [{"id": asked.id}, *references(first.output), *added]},
        )
    ]
    assert (len(set(prompts[1:])), "green" in prompts[0], "green" in prompts[1]) == (1, True, False)
    prompts.clear()
    added = results_of(seconds[0]) + user("last")
    responses.create(**ask(input=whole + seconds[0].output + added))
    for each in seconds:
        responses.create(**ask(input=results_of(each) + user("last"), previous_response_id=each.id))
    assert (len(prompts), len(set(prompts))) == (5, 1)


def test_a_response_is_read_back_as_it_was_given_until_it_is_deleted(model, responses):
    given = model.client.ok(PATH, ask(metadata={"a": "é"}, instructions="be brief"))
    assert (given["store"], model.client.get(f"{PATH}/{given['id']}").json()) == (True, given)
    deleted = model.client.delete(f"{PATH}/{given['id']}").json()
    assert deleted == {"id": given["id"], "object": "response", "deleted": True}
    for call in (responses.retrieve, responses.delete, responses.input_items.list):
        assert given["id"] in missing(call, given["id"])["message"]


def test_a_stream_is_stored_before_its_last_event(model, responses, monkeypatch):
    with responses.create(**ask(stream=True)) as stream:
        last = next(event for event in stream if event.type == "response.completed")
        assert responses.retrieve(last.response.id) == last.response
    monkeypatch.setattr(model.client.llm.responses, "limit", 1)
    *_, last = responses.create(**ask(stream=True))  # so the last event knows how storing went
    assert (last.response.store, "not stored" in last.response.warnings[0]) == (False, True)


def test_a_stream_that_is_cut_off_or_fails_is_not_stored(model, responses, monkeypatch):
    model.will_say("tea " * 30)
    with monkeypatch.context() as patch:
        patch.setattr(model.client.llm.model.backend, "stalls_at", 10)
        with responses.create(**ask(stream=True)) as stream:
            dropped = next(stream).response
        model.client.wait_idle()
    model.will_say("[1, 1]")
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "uniqueItems": True}
    text = {"format": {"type": "json_schema", "name": "twins", "schema": twins}}
    stream = responses.create(**ask(stream=True, tools=[], text=text))
    failed = next(stream).response
    with pytest.raises(openai.APIError, match="uniqueItems"):
        list(stream)
    for each in (dropped, failed):
        missing(responses.retrieve, each.id)


def test_input_items_are_the_conversation_in_pages(model, responses, prompts):
    first = responses.create(**ask())
    second = responses.create(**ask(input=results_of(first), previous_response_id=first.id))
    items = list(responses.input_items.list(second.id, limit=3, order="asc"))
    kinds = ["message", "reasoning", "message", *["function_call"] * 2]
    assert [item.type for item in items] == kinds + ["function_call_output"] * 2
    assert list(responses.input_items.list(second.id, limit=2)) == items[::-1]
    third = responses.create(**ask(input=items))
    page = ResponseItemList(**model.client.get(f"{PATH}/{third.id}/input_items").json())
    calls = [(x.name, json.loads(x.arguments)) for x in page.data if x.type == "function_call"]
    assert (calls[::-1], page.has_more, prompts[2]) == (CALLS, False, prompts[1])


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("?stream=true", "stream"),
        ("?include[]=message.output_text.logprobs", "include"),
        ("/input_items?after=msg_1", "after"),
        ("/input_items?limit=101", "limit"),
    ],
)
def test_refused_queries(model, responses, query, field):
    reply = model.client.get(f"{PATH}/{responses.create(**ask()).id}{query}")
    assert (reply.status_code, f"{field}`" in reply.json()["error"]["message"]) == (400, True)


def test_stored_items_count_towards_a_requests_limits(model, responses, monkeypatch):
    first = responses.create(**ask())
    for fields, words in (
        ({"input": references(first.output[:1])}, "already has"),
        ({"input": user("a") * 4092}, "at most 4096 items"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            responses.create(**ask(previous_response_id=first.id, **fields))
    monkeypatch.setattr(type(model.client.llm), "payload_limit", 500)
    with pytest.raises(openai.BadRequestError, match="at most 500 bytes"):
        responses.create(previous_response_id=first.id)


def test_one_that_is_gone_foreign_or_never_stored_is_the_same_404(keyed):
    deleted, unstored, foreign = say(keyed.ada), say(keyed.ada, store=False), say(keyed.bob)
    keyed.ada.delete(deleted.id)
    unknown = deleted.model_copy(update={"id": "resp_1"})

    def errors(response):
        item, calls = response.output[0], (keyed.ada.retrieve, keyed.ada.delete)
        found = [missing(call, response.id) for call in (*calls, keyed.ada.input_items.list)]
        found += [missing(say, keyed.ada, after=response, stream=each) for each in (False, True)]
        found.append(missing(say, keyed.ada, references([item])))
        return json.loads(json.dumps(found).replace(response.id, "ID").replace(item.id, "ID"))

    assert errors(deleted) == errors(unstored) == errors(foreign) == errors(unknown)
    assert [(each["code"], each["param"]) for each in errors(unknown)[-2:]] == [
        ("previous_response_not_found", "previous_response_id"),
        ("not_found", "input"),
    ]
    assert (unstored.store, keyed.bob.retrieve(foreign.id)) == (False, foreign)
    for method, path in (("GET", ""), ("DELETE", ""), ("GET", "/input_items")):
        assert keyed.request(method, f"{PATH}/{foreign.id}{path}").status_code == 401


def test_a_conversation_never_goes_on_without_its_middle(keyed):
    first = say(keyed.ada)
    middle = say(keyed.ada, after=first)
    last = say(keyed.ada, after=middle)
    referring = say(keyed.ada, user("a") + references(middle.output) + user("b"))
    keyed.ada.delete(middle.id)
    assert f"{middle.id}', which is earlier" in missing(say, keyed.ada, after=last)["message"]
    assert middle.output[0].id in missing(say, keyed.ada, after=referring)["message"]
    assert (keyed.ada.retrieve(last.id), say(keyed.ada, after=first).store) == (last, True)


@pytest.mark.parametrize("part", ["", "/episodes/1"])
def test_erasing_a_memory_erases_the_responses_that_may_quote_it(keyed, part):
    diary, other = ({"extra_body": {"memory_id": name + part[-1:]}} for name in ("diary", "other"))
    told = say(keyed.ada, **diary)
    quoting = say(keyed.ada, user("a") + references(told.output) + user("b"))
    erased = [told, say(keyed.ada, after=told), quoting]
    kept = [say(keyed.ada), say(keyed.ada, **other)]
    bobs = say(keyed.bob, **diary)
    path = f"/memories/diary{part[-1:]}{part}"
    key, memory = {"authorization": "Bearer one"}, path.removesuffix(part)
    assert keyed.delete(f"{memory}/episodes/999", headers=key).status_code == 404
    assert keyed.put(f"{memory}/state", content=b"no export", headers=key).is_client_error
    assert keyed.ada.retrieve(told.id) == told
    assert keyed.delete(path, headers=key).status_code == 204
    for each in erased:
        missing(keyed.ada.retrieve, each.id)
    assert [keyed.ada.retrieve(each.id) for each in kept] == kept
    assert keyed.bob.retrieve(bobs.id) == bobs


def test_a_flood_evicts_only_its_owners_idle_responses(keyed):
    bobs, idle, turn = say(keyed.bob), say(keyed.ada), None
    for _ in range(4):
        turn = say(keyed.ada, after=turn)
        for _ in range(2):
            say(keyed.ada, metadata={"filler": "a" * 6000})
    missing(keyed.ada.retrieve, idle.id)
    assert len(list(keyed.ada.input_items.list(turn.id))) == 7
    assert 30_000 < keyed.metric("tokenmill_stored_response_bytes") <= 40_000
    assert keyed.metric("tokenmill_evicted_responses_total") > 0
    count = keyed.metric("tokenmill_stored_responses")
    large = say(keyed.ada, metadata={"filler": "a" * 40_000})
    assert (large.store, "STORED_RESPONSES_MB" in large.warnings[0]) == (False, True)
    assert (keyed.metric("tokenmill_stored_responses"), keyed.bob.retrieve(bobs.id)) == (
        count,
        bobs,
    )


def test_a_turn_takes_the_same_room_however_long_its_conversation(model, responses):
    model.will_say("tea")
    turn, sizes = None, []
    for _ in range(8):
        turn = say(responses, "the rain " * 50, turn)
        sizes.append(model.client.metric("tokenmill_stored_response_bytes"))
    assert 450 < sizes[-1] - sizes[-2] < sizes[1] - sizes[0] + 20


def test_an_idle_server_lets_go_of_what_has_expired(checkpoint):
    with serve(checkpoint("mistral"), stored_responses_ttl=0.05) as client:
        given = client.ok(PATH, {"input": "tea", "max_output_tokens": 1})
        wait_until(lambda: not client.llm.responses._owners, seconds=20)
        assert (given["store"], client.get(f"{PATH}/{given['id']}").status_code) == (True, 404)


def test_with_storing_off_a_caller_who_asks_for_it_is_told(model, responses, monkeypatch):
    monkeypatch.setattr(model.client.llm.responses, "limit", 0)
    silent, asking = responses.create(**ask()), responses.create(**ask(store=True))
    assert (silent.store, asking.store, "warnings" in silent.model_extra) == (False, False, False)
    assert "STORED_RESPONSES_MB=0" in asking.warnings[0]
    assert "STORED_RESPONSES_MB=0" in missing(say, responses, after=asking)["message"]


def test_generated_ids_and_items(model):
    model.will_say("tea")
    first = model.client.ok(PATH, ask())
    real = st.sampled_from([first["id"], first["output"][0]["id"]])
    text = st.text(max_size=8)
    ids = real | st.builds(lambda name, n, end: name[:n] + end, real, st.integers(30, 42), text)
    items = st.one_of(
        st.fixed_dictionaries({"id": ids}, optional={"type": st.just("item_reference")}),
        st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": text}),
        st.builds(dict, type=st.just("function_call"), call_id=text, name=text, arguments=text),
        st.builds(dict, type=st.just("function_call_output"), call_id=text, output=text),
        st.builds(dict, type=st.just("reasoning")),
    )
    statuses = []

    @settings(suppress_health_check=list(HealthCheck), max_examples=60)
    @given(st.none() | st.just(first["id"]) | ids, st.lists(items, max_size=3))
    def check(previous, listed):
        reply = model.client.post(PATH, json={"previous_response_id": previous, "input": listed})
        statuses.append(reply.status_code)
        assert reply.status_code in (200, 400, 404), reply.text
        assert reply.status_code != 200 or previous in (None, first["id"])
        if reply.status_code == 200:  # what is listed can be sent, and is the same conversation
            address = f"{PATH}/{reply.json()['id']}/input_items?order=asc"
            again = model.client.ok(PATH, {"input": model.client.get(address).json()["data"]})
            assert again["usage"]["input_tokens"] == reply.json()["usage"]["input_tokens"]

    check()
    assert min(statuses.count(200), statuses.count(404)) >= 5


def test_an_agent_on_the_agents_sdk(model, prompts):
    import agents

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        model.will_say("It rains.")
        return f"rain in {city}"

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{model.client.url}/v1", api_key="a") as client:
            served = agents.OpenAIResponsesModel("default", client)
            greedy = agents.ModelSettings(temperature=0)
            agent = agents.Agent("a", model=served, model_settings=greedy, tools=[weather])
            first = await agents.Runner.run(agent, "hello", auto_previous_response_id=True)
            second = agents.Runner.run_streamed(
                agent, "again", previous_response_id=first.last_response_id
            )
            async for _ in second.stream_events():
                pass
            return first.final_output, second.final_output

    agents.set_tracing_disabled(True)  # or it would send its traces to OpenAI
    model.will_say(model.family.write(CALLS[:1]))
    assert asyncio.run(converse()) == ("It rains.", "It rains.")
    said = ["hello", "rain in Oslo", "It rains.", "again"]
    assert [[text.count(each) for each in said] for text in prompts] == [
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [1, 1, 1, 1],
    ]


def test_a_response_reads_back_however_deep_its_tools(responses):
    schema = {}
    for _ in range(210):
        schema = {"items": schema}
    tools = [{"type": "function", "name": "deep", "parameters": {"type": "object", "x": schema}}]
    sent = responses.with_raw_response.create(
        input="a", tool_choice="none", extra_body={"tools": tools}, max_output_tokens=1
    ).http_response.json()
    assert responses.with_raw_response.retrieve(sent["id"]).http_response.json() == sent


def test_replies_that_nobody_reads_count_as_bodies_in_flight(checkpoint):
    with serve(checkpoint("mistral"), payload_limit=9_000_000) as client:
        asked = {"input": "a", "max_output_tokens": 1, "metadata": {"a": "a" * 8_900_000}}
        path = f"{PATH}/{client.ok(PATH, asked)['id']}"
        with ExitStack() as stack:
            for _ in range(8):
                reader = stack.enter_context(socket.socket())
                reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                reader.connect(("127.0.0.1", client.base_url.port))
                reader.sendall(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
                assert reader.recv(12) == b"HTTP/1.1 200"
            assert client.get(path).status_code == 429
            assert client.ok(PATH, {"input": "a", "max_output_tokens": 1})
        wait_until(lambda: client.get(path).status_code == 200)
        assert client.get(path).json()["metadata"] == asked["metadata"]
