"""What the memory does for a real model, and what survives a kill."""

import math
import re
from contextlib import suppress
from functools import partial
from statistics import mean

import httpx
import pytest

from benchmarks import stories
from benchmarks.server import server_process
from benchmarks.workloads import prose
from tests.serving import CHAT_MODEL, Client, together, user, wait_until
from tokenmill.memory import reminder

pytestmark = pytest.mark.slow

THINGS = "dog cat sister brother boat horse teacher street company parrot doctor village band"
THINGS += " daughter neighbour school robot hamster dentist novel"
NAMES = "Biscuit Mango Helena Tobias Seraphine Thunder Okafor Larkspur Nimbus Pickle Varga Eldham"
NAMES += " Quasar Imogen Dmitri Oakridge Sprocket Waffles Lindqvist Saltwater"
FACTS = dict(zip(THINGS.split(), NAMES.split(), strict=True))
CHATTER = list(
    dict.fromkeys(re.findall(r"[A-Z][a-z]+ [a-zA-Z ,]{40,120}\.", prose("types", "specialnames")))
)[:50]


def test_facts_are_recalled_after_a_restart_by_their_own_memory_alone(
    start, record_property, monkeypatch
):
    # The prompt gives each episode's date, and that can tip a small model's answer.
    monkeypatch.setattr(reminder, "_day", lambda episode: "2026-03-02")
    with start(model=CHAT_MODEL, generation_defaults={"seed": 0}) as client:
        facts = [f"The name of my {thing} is {name}." for thing, name in FACTS.items()]
        for place, chatter in enumerate(CHATTER):
            for text in [chatter, *facts[2 * place // 5 : 2 * (place + 1) // 5]]:
                client.generate(user(text), memory_id="ada")
        assert client.get("/memories/ada").json()["episode_count"] == 70
    with start(model=CHAT_MODEL, generation_defaults={"do_sample": False}) as client:

        def score(memory_id, ask):
            replies = [
                client.text(ask(thing), memory_id=memory_id, max_new_tokens=40) for thing in FACTS
            ]
            return sum(name in reply for name, reply in zip(FACTS.values(), replies, strict=True))

        def in_chat(thing):
            return user(f"What is the name of my {thing}?")

        scores = score("ada", in_chat), score("ada", "The name of my {} is".format)
        record_property("right of 20, chat and plain", scores)
        assert min(scores) >= 18
        assert score("bob", in_chat) == 0


def test_the_vector_does_not_harm_perplexity(start, record_property):
    with start(model=CHAT_MODEL, generation_defaults={"seed": 0}) as client:
        for text in CHATTER:
            client.generate(text, memory_id="a", update_rule="ema", max_new_tokens=20)
        ids = client.encode(prose("execmodel"))

        def perplexity(**options):
            parts = [ids[first : first + 256] for first in range(0, 1024, 256)]
            replies = client.generate(
                parts, decoder_input_details=True, max_new_tokens=1, **options
            )
            scores = [
                token["logprob"] for reply in replies for token in reply["details"]["prefill"][1:]
            ]
            return math.exp(-sum(scores) / len(scores))

        plain, with_vector = (
            perplexity(use_memory=False),
            perplexity(memory_id="a", update_rule="none"),
        )
    record_property("perplexity without and with", (plain, with_vector))
    assert plain != with_vector
    assert with_vector == pytest.approx(plain, rel=0.05)


def test_a_kill_under_load_loses_no_acknowledged_turn(start, checkpoint, tmp_path):
    told = {name: [] for name in "abcd"}
    with (
        server_process(
            checkpoint("mistral"), backend="memory", data_dir=tmp_path, memory_embedder="none"
        ) as server,
        Client(server.url) as client,
    ):

        def tell(name):
            with suppress(httpx.TransportError):
                for number in range(1000):
                    client.generate(f"note {number}.", memory_id=name)
                    told[name].append(f"note {number}.")

        def kill():
            wait_until(lambda: min(map(len, told.values())) > 10)
            server.process.kill()

        together(kill, *(partial(tell, name) for name in told))
    with start() as client:
        for name, texts in told.items():
            kept = client.get(f"/memories/{name}", params={"limit": 1000}).json()["episodes"][::-1]
            assert texts in (kept, kept[:-1])


def test_slots_help_on_the_callers_text_and_back_off_on_other_text(start):
    told = stories.load(stories.STORIES)[:12]
    own, other = prose("specialnames"), " ".join(said for each in told for said in each["said"])
    with start(model=CHAT_MODEL, memory_episodes=False) as client:
        client.generate(own[:12_000], memory_id="a", update_rule="associative", max_new_tokens=1)

        def ratio(text):
            def loss(**options):
                parts = [text[first : first + 300] for first in range(0, len(text), 300)]
                replies = client.generate(parts, decoder_input_details=True, **options)
                return -mean(t["logprob"] for r in replies for t in r["details"]["prefill"][1:])

            return math.exp(loss(memory_id="a", update_rule="none") - loss(use_memory=False))

        assert (ratio(own[12_000:15_000]) < 0.9, ratio(other) < 1.03) == (True, True)
