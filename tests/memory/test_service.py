"""Memories as callers see them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load, save

from tests import tiny
from tests.operations.test_connections import send
from tests.serving import body, together, user, wait_until
from tokenmill.settings import DEFAULT_PAYLOAD_LIMIT

FACT, QUESTION = "my cat is green.", "what is my cat?"


def state(client, name):
    return {
        key: value.tolist()
        for key, value in load(client.get(f"/memories/{name}/state").content).items()
        if key != "created"
    }


@pytest.fixture
def client(start):
    with start(generation_defaults={"seed": 1}) as client:
        yield client
        client.assert_unharmed()


def test_without_memory_it_is_the_decoder_and_without_an_id_nothing_is_written(client, small):
    assert client.tokens("a", use_memory=False, memory_id="a", temperature=0) == small.tokens("a")
    report = {"memory_id": None, "update_rule": "none", "written": False}
    report |= {"episodes": [], "outdated": [], "hidden": []}
    assert client.details(FACT)["memory"] == report
    assert not client.details(FACT, memory_id="a", update_rule="none")["memory"]["written"]
    assert "needs a `memory_id`" in client.refusal("a", update_rule="ema")
    assert "several" in client.refusal(["a", "b"], memory_id="a")
    assert "128" in client.refusal("a", memory_id="x" * 129)
    assert client.get("/memories").json() == {"memories": [], "next": None}


def test_episodes_go_before_the_prompt_and_are_not_echoed(client):
    client.generate(
        [*user("old turn."), {"role": "assistant", "content": "ok"}, *user(FACT)], memory_id="a"
    )
    assert client.get("/memories/a").json()["episodes"] == [FACT]

    def prompt(inputs):
        details = client.details(inputs, memory_id="a", decoder_input_details=True)
        return "".join(token["text"] for token in details["prefill"] if token["id"] != tiny.BOS)

    day = client.get("/memories/a/episodes").json()["episodes"][0]["created"][:10]
    assert prompt(QUESTION) == f"[{day}]\n{FACT}\n{QUESTION}"
    assert prompt(user(QUESTION)).startswith(f'[INST] [{day}]\nThe user said: "{FACT}"\n')
    assert client.text(QUESTION, memory_id="a", return_full_text=True).startswith(QUESTION)
    reply = client.ok(
        "/v1/chat/completions", {"messages": user(QUESTION), "memory_id": "a", "max_tokens": 2}
    )
    assert reply["memory"]["episodes"] == [FACT]


def test_recall_never_costs_a_request_its_room(client):
    client.generate(FACT, memory_id="a")
    outcomes = set()
    for filler in range(456, 490, 3):
        details = client.details(
            "a " * filler + QUESTION, memory_id="a", ignore_eos=True, update_rule="none"
        )
        outcomes.add((details["generated_tokens"], len(details["memory"]["episodes"])))
    assert outcomes == {(12, 1), (12, 0)}


def test_memories_run_together_and_apart(client):
    def story(name, tag):
        return [client.tokens(text, memory_id=name) for text in (f"my cat is k{tag}.", QUESTION)]

    stateless = client.tokens(QUESTION)
    crowd = together(*(partial(story, f"crowd{tag}", tag) for tag in range(8)))
    assert crowd == [story(f"alone{tag}", tag) for tag in range(8)]
    assert client.tokens(QUESTION) == stateless != crowd[0][1]


def test_turns_wait_in_order_up_to_a_cap_and_a_cancelled_one_leaves_no_trace(start, monkeypatch):
    with (
        start(max_memory_queue=3, generation_defaults={"seed": 1}) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        backend, gate, texts = (
            client.llm.model.backend,
            threading.Event(),
            ["one.", "two.", "three."],
        )
        run = backend.run
        monkeypatch.setattr(backend, "run", lambda leases: gate.wait() and run(leases))
        with send(client, "/generate_stream", body("cancelled.", memory_id="a")):
            calls = []
            for count, text in enumerate(texts, 1):
                wait_until(lambda count=count: client.metric("tokenmill_active_requests") == count)
                calls.append(pool.submit(client.generate, text, memory_id="a"))
            wait_until(lambda: client.metric("tokenmill_active_requests") == 4)
            assert client.post("/generate", json=body("x", memory_id="a")).status_code == 429
        wait_until(lambda: client.metric("tokenmill_active_requests") == 3)
        gate.set()
        assert [call.result() for call in calls] == [
            client.generate(t, memory_id="b") for t in texts
        ]
        assert "no token" in client.refusal(
            "x.", memory_id="a", mask_tokens=list(range(399)), no_repeat_ngram_size=1
        )
        assert state(client, "a") == state(client, "b")


def test_memories_belong_to_a_keys_name_and_outlive_a_restart(start, database_url):
    def as_owner(client, secret):
        client.headers["authorization"] = f"Bearer {secret}"
        return client

    options = {"database_url": database_url, "generation_defaults": {"memory_id": "m", "seed": 1}}
    with start(api_key="ada:old", **options) as client:
        as_owner(client, "old").generate(FACT)
        expected = client.tokens(QUESTION, update_rule="none")
    with start(api_key="ada:new,bob:other", **options) as client:
        assert as_owner(client, "other").get("/memories/m").status_code == 404
        assert client.tokens(QUESTION) != expected
        assert as_owner(client, "new").tokens(QUESTION) == expected


def test_export_delete_and_import_reproduce_the_next_reply(client, start, database_url):
    for rule in ("ema", "surprise", "associative"):
        client.generate(f"{rule}: {FACT}", memory_id="é ?", update_rule=rule)
    path = "/memories/%C3%A9%20%3F"
    exported, expected = (
        client.get(f"{path}/state").content,
        client.tokens(QUESTION, memory_id="é ?"),
    )
    assert [client.delete(path).status_code for _ in range(2)] == [204, 404]
    with start(database_url=database_url) as other:
        assert other.put("/memories/moved/state", content=exported).status_code == 204
        assert other.get("/memories/moved").json()["turns"] == 3
        assert other.tokens(QUESTION, memory_id="moved", seed=1) == expected


def test_a_bad_import_replaces_nothing(client):
    for rule in ("ema", "associative"):
        client.generate(FACT, memory_id="a", update_rule=rule)
    good, before = client.get("/memories/a/state").content, state(client, "a")
    about = {"format": "tokenmill-memory", "version": "3", "model": "m", "turns": "1"}
    about["learners"] = str(client.llm.memories.store.learner)
    numbers = torch.tensor(list(b"[5]"), dtype=torch.uint8)
    for data, word in (
        (b"", "whole file"),
        (good[:-9], "whole file"),
        (save(load(good), about | {"version": "4"}), "version"),
        (save(load(good), about | {"last_episode": str(2**63)}), "out of range"),
        (save(load(good), about | {"learners": "\x00:512:48"}), "fingerprint"),
        (save(load(good) | {"tokens": torch.zeros(1, dtype=torch.int32)}, about), "`tokens`"),
        (save(load(good) | {"lessons": -load(good)["lessons"]}, about), "lessons"),
        (save(load(good) | {"created": torch.tensor([torch.nan])}, about), "times"),
        (save(load(good) | {"memory": torch.zeros(2, 2)}, about), "[2, 2]"),
        (save(load(good) | {"momentum": torch.full((512, 48), torch.nan)}, about), "finite"),
        (save(load(good) | {"episodes": numbers}, about), "episodes"),
        (save(load(good) | {"marks": load(good)["marks"] + 7}, about), "`marks`"),
        (save(load(good) | {"corrections": torch.ones(1, 3).int()}, about), "`corrections`"),
    ):
        response = client.put("/memories/a/state", content=data)
        assert (response.status_code, word in response.text) == (422, True), response.text
    assert state(client, "a") == before


def test_another_model_keeps_the_facts_and_learns_apart(client, start, tmp_path):
    for rule in ("ema", "associative"):
        client.generate(FACT, memory_id="a", update_rule=rule)
    before = client.get("/memories/a").json()
    with start(model=tiny.save("mistral", tmp_path / "other", seed=1)) as other:
        assert other.get("/memories/a").json()["slots"] == 0 < before["slots"]
        assert other.details(QUESTION, memory_id="a")["memory"]["episodes"] == [FACT]
        other.put("/memories/b/state", content=other.get("/memories/a/state").content)
        assert state(other, "b") == state(other, "a")
    for name in "ab":
        after = client.get(f"/memories/{name}").json()
        assert (after["slots"], after["memory_norm"]) == (before["slots"], before["memory_norm"])


@pytest.mark.parametrize(("name", "limit"), [("a", "MAX_EPISODES"), ("b", "MAX_MEMORIES")])
def test_a_full_memory_is_noticed_before_generating(start, name, limit):
    with start(max_episodes=1, max_memories=1) as client:
        for _ in range(2):  # what is said again takes no more room
            client.generate(FACT, memory_id="a")
        response = client.post("/generate_stream", json=body("more.", memory_id=name))
        assert (response.status_code, limit in response.text) == (422, True)
        assert limit in client.post(f"/memories/{name}/episodes", json={"texts": ["b."]}).text


def test_room_for_many_episodes_allows_no_larger_bodies(start):
    with start(max_episodes=1_000_000) as client:
        assert client.get("/info").json()["payload_limit"] == DEFAULT_PAYLOAD_LIMIT
        assert client.llm.import_limit > 400_000_000


def test_episodes_are_added_listed_searched_and_erased(client):
    path, texts = "/memories/a/episodes", [FACT, "rain is due.", "my cat is old.", "tea is hot."]

    def listed(**query):
        page = client.get(path, params=query).json()
        return [each["text"] for each in page["episodes"]], page["next"]

    assert client.get(path).status_code == client.get(f"{path}?query=a").status_code == 404
    assert client.ok(path, {"texts": texts})["episode_count"] == 4
    assert (listed(limit=3), listed(after=2)) == ((texts[:0:-1], 2), ([FACT], None))
    assert listed(query="green cat", limit=1) == ([FACT], 1)
    assert listed(query="green cat", after=1) == (["my cat is old."], None)
    assert [client.delete(f"{path}/1").status_code for _ in range(2)] == [204, 404]
    assert client.details(QUESTION, memory_id="a")["memory"]["episodes"] == ["my cat is old."]
    for bad in ({"texts": []}, {"texts": [" "]}, {"texts": "a"}, {"texts": ["a"], "text": "a"}):
        assert client.post(path, json=bad).status_code == 422


def test_recall_fills_its_budget_and_no_more(start):
    notes = [f"my cat has toy {letter}{letter}." for letter in "bcefghjklnpq"]
    with start(memory_recall_tokens=120) as client:
        client.ok("/memories/a/episodes", {"texts": notes})
        details = client.details("cat toy?", memory_id="a", decoder_input_details=True)
        added = len(details["prefill"]) - len(client.encode("cat toy?"))
        assert (3 < len(details["memory"]["episodes"]) < 12, 100 < added <= 120) == (True, True)


def test_a_chat_stays_in_the_prefix_cache_whatever_is_recalled(start):
    with start(generation_defaults={"update_rule": "associative", "memory_id": "a"}) as client:
        client.ok("/memories/a/episodes", {"texts": [FACT, "my tea is hot."]})
        chat = user(QUESTION)
        chat.append({"role": "assistant", "content": client.text(chat, temperature=0)})
        client.wait_idle()
        details = client.details([*chat, *user("my tea?")])
        assert details["memory"]["episodes"] == ["my tea is hot."]
        plain = client.details([*chat, *user("x")], use_memory=False, decoder_input_details=True)
        assert details["timings"]["cached_tokens"] >= len(plain["prefill"]) - 12


def test_without_episodes_no_text_is_kept_or_recalled(client, start, caplog):
    client.generate(FACT, memory_id="a")
    with start(memory_episodes=False, generation_defaults={"memory_id": "a"}) as off:
        assert "what one caller says" not in caplog.text
        assert off.details(QUESTION)["memory"]["episodes"] == []
        assert off.get("/memories/a").json()["episodes"] == [FACT]
        assert "MEMORY_EPISODES" in off.post("/memories/a/episodes", json={"texts": ["a"]}).text
        exported = off.get("/memories/a/state").content
        assert "MEMORY_EPISODES" in off.put("/memories/b/state", content=exported).text
    with start(generation_defaults={"memory_id": "a"}):
        assert "what one caller says" in caplog.text


def test_pages(client):
    for name in "cab":
        client.generate("a", memory_id=name)
    first = client.get("/memories", params={"limit": 2}).json()
    last = client.get("/memories", params={"after": first["next"]}).json()
    assert [each["memory_id"] for each in first["memories"] + last["memories"]] == list("abc")
    assert last["next"] is None


def test_two_servers_on_one_memory_lose_no_turn(start, database_url):
    def tell(client, tag):
        replies = {
            f"{tag}{n}.": client.post("/generate", json=body(f"{tag}{n}.", memory_id="a"))
            for n in range(12)
        }
        assert {reply.status_code for reply in replies.values()} <= {200, 409}
        return [text for text, reply in replies.items() if reply.status_code == 200]

    with start(database_url=database_url) as one, start(database_url=database_url) as two:
        first, second = together(partial(tell, one, "x"), partial(tell, two, "y"))
        assert sorted(one.get("/memories/a").json()["episodes"]) == sorted(first + second)


@pytest.mark.slow
def test_service_resumes_after_a_database_restart(start, postgres):
    with start(database_url=postgres.new_database()) as client:
        client.generate(FACT, memory_id="a")
        postgres.stop()
        response = client.post("/generate", json=body("a", memory_id="a"))
        postgres.start()
        assert (response.status_code, "memory store" in response.text) == (503, True)
        assert client.details(QUESTION, memory_id="a")["memory"]["episodes"] == [FACT]


@pytest.mark.parametrize(("name", "words"), [(".", '"."'), ("..", '".."'), ("a/b", "no slash")])
def test_an_id_that_no_address_could_hold_is_refused(start, name, words):
    with start() as client:
        assert words in client.refusal("tea", memory_id=name)


def test_an_erased_episode_is_put_back_as_it_was(start, database_url):
    path, reading = "/memories/a/episodes", {"memory_id": "a", "update_rule": "none", "seed": 1}
    with start(database_url=database_url, max_episodes=3) as client:
        client.ok(path, {"texts": [FACT, "my cat is old.", "tea is hot."]})
        listed, answer = client.get(path).json(), client.tokens(QUESTION, **reading)
        contents = client.get("/memories/a").json()
        erased = {name: listed["episodes"][-1][name] for name in ("text", "created")}
        client.delete(f"{path}/1")
        for address, changes, status in (
            (f"{path}/2", {}, 422),
            (f"{path}/4", {}, 404),
            (f"{path}/0", {}, 404),
            ("/memories/b/episodes/1", {}, 404),
            (f"{path}/1", {"text": "x" * 401}, 422),
            (f"{path}/1", {"created": "9999-01-01T00:00:00Z"}, 422),
            (f"{path}/1", {}, 204),
            (f"{path}/1", {}, 204),
        ):
            assert client.put(address, json=erased | changes).status_code == status
        assert client.get(path).json() == listed
        assert client.get("/memories/a").json() | {"updated": 0} == contents | {"updated": 0}
        assert client.tokens(QUESTION, **reading) == answer
        client.delete(f"{path}/1")
        client.ok(path, {"texts": ["rain is due."]})
        assert "MAX_EPISODES" in client.put(f"{path}/1", json=erased).text


@pytest.mark.parametrize("rule", [None, "none", "associative", "ema", "surprise"])
def test_a_memory_with_nothing_in_it_leaves_the_model_plain(start, small, rule):
    with start(memory_max_norm=0) as client:
        assert client.tokens(FACT, temperature=0) == small.tokens(FACT)
        for _ in range(2):  # the second time, it has been deleted
            tokens = client.tokens(FACT, memory_id="a", update_rule=rule, temperature=0)
            assert tokens == small.tokens(FACT)
            client.delete("/memories/a")


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, "associative"),
        ({"generation_defaults": {"update_rule": "surprise"}}, "surprise"),
        ({"memory_episodes": False}, "ema"),  # slots would keep the text after all
    ],
)
def test_the_default_rule_holds_on_every_route(start, options, rule):
    with start(**options) as client:
        assert client.get("/info").json()["default_parameters"]["update_rule"] == rule
        assert client.details(FACT, memory_id="a")["memory"]["update_rule"] == rule
        chat = {"messages": user(FACT), "memory_id": "b", "max_tokens": 2}
        assert client.ok("/v1/chat/completions", chat)["memory"]["update_rule"] == rule
        client.post("/memories/c/episodes", json={"texts": [FACT]})
        learned = [bool(client.get(f"/memories/{name}").json().get("slots")) for name in "abc"]
        assert learned == [rule == "associative"] * 3


def test_what_ema_has_learned_is_still_read_and_kept_under_the_default_rule(start, small):
    with start(memory_max_norm=0, memory_recall_tokens=0) as client:
        client.generate(FACT, memory_id="a", update_rule="ema")
        matrix = state(client, "a")["memory"]
        assert client.tokens(QUESTION, memory_id="a", temperature=0) != small.tokens(QUESTION)
        assert state(client, "a")["memory"] == matrix


@pytest.mark.parametrize(
    ("route", "named"),
    [
        ("/v1/chat/completions", lambda name: {"user": name}),
        ("/v1/chat/completions", lambda name: {"safety_identifier": name}),
        ("/v1/responses", lambda name: {"user": name}),
        ("/v1/messages", lambda name: {"metadata": {"user_id": name}}),
    ],
)
def test_a_user_names_a_memory_only_if_the_operator_says_so(start, route, named):
    def say(client, text, name, **more):
        chat = {"messages": user(text), "max_tokens": 2}
        chat = {"input": text, "max_output_tokens": 16} if route == "/v1/responses" else chat
        return client.post(route, json=chat | named(name) | more).json()

    with start() as client:
        assert "nothing was remembered" in say(client, FACT, "ada")["warnings"][0]
        assert "warnings" not in say(client, FACT, "ada", memory_id="ada")
        assert len(client.get("/memories").json()["memories"]) == 1
    with start(memory_from_user=True, generation_defaults={"memory_id": "shared"}) as client:
        assert say(client, FACT, "a/b")["memory"]["memory_id"] == "user:a%2Fb"
        recalled = [say(client, QUESTION, x)["memory"]["episodes"] for x in ("a/b", "a%2Fb", "ada")]
        assert recalled == [[FACT], [], []]
        assert "too long" in str(say(client, FACT, "x" * 124))
