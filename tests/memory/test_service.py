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

FACT, QUESTION = "my cat is green.", "what is my cat?"


def state(client, name):
    return {
        key: value.tolist()
        for key, value in load(client.get(f"/memories/{name}/state").content).items()
    }


@pytest.fixture
def client(start):
    with start(generation_defaults={"seed": 1}) as client:
        yield client
        client.assert_unharmed()


def test_without_memory_it_is_the_decoder_and_without_an_id_nothing_is_written(client, small):
    assert client.tokens("a", use_memory=False, memory_id="a", temperature=0) == small.tokens("a")
    report = {"memory_id": None, "update_rule": "none", "written": False, "episodes": []}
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

    assert prompt(QUESTION) == f"{FACT}\n{QUESTION}"
    assert prompt(user(QUESTION)) == f"[INST] The user said earlier:\n{FACT}\n\n{QUESTION} [/INST]"
    assert client.text(QUESTION, memory_id="a", return_full_text=True).startswith(QUESTION)
    reply = client.ok(
        "/v1/chat/completions", {"messages": user(QUESTION), "memory_id": "a", "max_tokens": 2}
    )
    assert reply["memory"]["episodes"] == [FACT]


def test_recall_never_costs_a_request_its_room(client):
    client.generate(FACT, memory_id="a")
    outcomes = set()
    for filler in range(470, 490, 2):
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
    for rule in ("ema", "surprise"):
        client.generate(f"{rule}: {FACT}", memory_id="é ?", update_rule=rule)
    path = "/memories/%C3%A9%20%3F"
    exported, expected = (
        client.get(f"{path}/state").content,
        client.tokens(QUESTION, memory_id="é ?"),
    )
    assert [client.delete(path).status_code for _ in range(2)] == [204, 404]
    with start(database_url=database_url) as other:
        assert other.put("/memories/moved/state", content=exported).status_code == 204
        assert other.get("/memories/moved").json()["turns"] == 2
        assert other.tokens(QUESTION, memory_id="moved", seed=1) == expected


def test_a_bad_import_replaces_nothing(client, start, tmp_path):
    client.generate(FACT, memory_id="a")
    good, before = client.get("/memories/a/state").content, state(client, "a")
    about = {"format": "tokenmill-memory", "version": "1", "model": "m", "turns": "1"}
    about["fingerprint"] = client.llm.memories.store.fingerprint
    numbers = torch.tensor(list(b"[5]"), dtype=torch.uint8)
    for data, word in (
        (b"", "whole file"),
        (good[:-9], "whole file"),
        (save(load(good), about | {"version": "2"}), "version"),
        (save(load(good), about | {"fingerprint": "x"}), "another model"),
        (save(load(good) | {"memory": torch.zeros(2, 2)}, about), "[2, 2]"),
        (save(load(good) | {"momentum": torch.full((512, 48), torch.nan)}, about), "finite"),
        (save(load(good) | {"episodes": numbers}, about), "episodes"),
    ):
        response = client.put("/memories/a/state", content=data)
        assert (response.status_code, word in response.text) == (422, True), response.text
    assert state(client, "a") == before
    with start(model=tiny.save("mistral", tmp_path / "other", seed=1)) as other:
        assert "another model" in other.refusal("a", memory_id="a")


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
