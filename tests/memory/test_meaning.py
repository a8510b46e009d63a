"""Recall with real encoders. The model that reads it may be a random one."""

import asyncio
import re

import pytest

from tests.serving import serve, user, wait_until
from tokenmill.errors import StartupError
from tokenmill.memory import models, reminder, review
from tokenmill.settings import DEFAULT_EMBEDDER

ENGLISH, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FACTS = {
    "What's the name of my puppy?": "Can you remember that my dog is called Waffles?",
    "What is my job?": "I work as a nurse.",
    "Which instrument do I know?": "Ich spiele Geige.",
    "我不能吃什么？": "我对海鲜过敏。",
    "Quelle est ma voiture ?": "I drive a red Toyota.",
}


@pytest.fixture
def client(shared, checkpoint, tmp_path_factory):
    options = {"backend": "memory", "data_dir": tmp_path_factory.getbasetemp() / "meaning"}
    return shared(checkpoint("mistral"), memory_embedder=DEFAULT_EMBEDDER, **options)


def recalled(client, name, text):
    return client.details(text, memory_id=name, max_new_tokens=1)["memory"]["episodes"]


def found(client, name, text):
    page = client.get(f"/memories/{name}/episodes", params={"query": text}).json()
    return [each["text"] for each in page["episodes"]]


def test_paraphrases_find_their_fact_and_other_questions_nothing(client):
    client.ok("/memories/a/episodes", {"texts": [*FACTS.values()]})
    assert found(client, "a", "Explain photosynthesis.") == []
    for _ in range(2):  # the second time, the questions are episodes too
        assert [recalled(client, "a", each)[:1] for each in FACTS] == [[x] for x in FACTS.values()]
    assert recalled(client, "a", "What is my dog's name?") == [*FACTS.values()][:1]
    for question in (
        "What is the capital of Australia?",
        "Explain photosynthesis.",
        "长城有多长？",
    ):
        assert recalled(client, "a", question) == []
    assert client.get("/info").json()["features"]["recall"] == "meaning"


def test_the_english_encoder_helps_with_english_and_keeps_out_of_other_languages(client):
    texts = ["I go rock climbing every weekend.", "I was born in 1987.", "我的猫很喜欢睡觉。"]
    client.ok("/memories/f/episodes", {"texts": texts})
    assert recalled(client, "f", "What sport am I into?")[0] == texts[0]
    assert recalled(client, "f", "这座桥有多高？") == []


def note(client, name, question):
    details = client.details(user(question), memory_id=name, decoder_input_details=True)
    return "".join(token["text"] for token in details["prefill"]).partition(
        reminder.FOR_A_QUESTION
    )[0]


def test_a_correction_is_shown_after_what_it_outdates(client):
    texts = ["The meeting is on Monday.", "I like figs.", "It turns out the meeting is on Friday."]
    client.ok("/memories/b/episodes", {"texts": texts})
    shown = note(client, "b", "When is the meeting?")
    lines = f'no longer true that "{texts[0]}"\nInstead, the user says: "{texts[2]}"\n'
    assert (shown.endswith(lines), "figs" in shown) == (True, False)


@pytest.mark.parametrize(
    ("name", "question", "facts"),
    [
        ("g", "What medicines do I take?", ["I take metformin.", "I take warfarin."]),
        ("h", "Welche Sprachen spreche ich?", ["Ich spreche Dänisch.", "Ich spreche Polnisch."]),
    ],
)
def test_of_like_facts_the_prompt_says_only_when_each_was_said(client, name, question, facts):
    path = f"/memories/{name}/episodes"
    client.ok(path, {"texts": facts})
    client.delete(f"{path}/1")
    client.put(f"{path}/1", json={"text": facts[0], "created": "2020-01-02T12:00:00Z"})
    today = client.get(path).json()["episodes"][0]["created"][:10]
    shown = note(client, name, question)
    for day, fact in zip(["2020-01-02", today], facts, strict=True):
        assert re.search(rf'\[{day}\]\n[^"]*"{fact}"', shown)
    assert "no longer" not in shown


def test_an_import_is_encoded_and_until_then_replies_say_so(client, monkeypatch):
    client.ok("/memories/c/episodes", {"texts": [*FACTS.values()]})
    with monkeypatch.context() as stalled:
        stalled.setattr(review.Reviewer, "_encode", lambda *_: asyncio.sleep(0))
        client.put("/memories/d/state", content=client.get("/memories/c/state").content)
        details = client.details("Which Toyota?", memory_id="d", update_rule="none")
    assert details["memory"]["episodes"] == ["I drive a red Toyota."]
    assert "5 of the memory's episodes are still being read" in details["warnings"][0]
    wait_until(lambda: not client.llm.memories.reviewer._behind)
    assert found(client, "d", "What is my job?") == found(client, "c", "What is my job?") != []


@pytest.mark.slow
def test_both_databases_rank_alike_with_a_reranker(start, postgres):
    texts = [f"{who} {what}." for who in ("I", "Mum", "Our cat") for what in ("slept", "ate fish")]
    rankings = []
    for url in (None, postgres.new_database()):
        with start(
            database_url=url, memory_embedder=ENGLISH, memory_reranker=RERANKER, memory_judge="none"
        ) as client:
            client.ok("/memories/a/episodes", {"texts": texts})
            client.delete("/memories/a/episodes/2")
            rankings.append(found(client, "a", "What did my mother have for dinner?"))
    assert rankings[0] == rankings[1]
    assert rankings[0][0] == "Mum ate fish."


def test_codes_keep_the_fingerprint_that_stores_have(client):
    """Another would have every stored episode encoded again."""
    assert (
        client.llm.memories.recall.search.embedder.fingerprint == "af91d8d48fa87286a46962e463af75c1"
    )


def test_only_the_default_models_may_be_missing(checkpoint, tmp_path, monkeypatch, caplog):
    options = {"model": checkpoint("mistral"), "backend": "memory", "data_dir": tmp_path}
    for setting in ("memory_embedder", "memory_judge", "memory_reranker"):
        with (
            pytest.raises(StartupError, match=setting.upper()),
            serve(**options, **{setting: str(tmp_path)}),
        ):
            pass
    for default in ("DEFAULT_EMBEDDER", "DEFAULT_JUDGE"):
        monkeypatch.setattr(models, default, "no such/name/at all")
    with serve(**options, memory_embedder="no such/name/at all") as client:
        assert client.get("/info").json()["features"]["recall"] == "words"
    assert "recalled by their words alone" in caplog.text
    assert "No fact will be called outdated" in caplog.text
