"""What a memory costs.

Usage: python -m benchmarks.memory [MEASUREMENT ...]
"""

import random
import time
from functools import partial
from typing import Any

import httpx

from benchmarks.stories import STORIES, generate, load, memory_server
from benchmarks.trials import Figures, interleaved, report
from benchmarks.workloads import DECODER, LARGEST_DECODER, WORKLOADS, prose

EPISODES = 10_000
SLOT_LETTERS = 32_000  # enough to fill every slot


def add(client: httpx.Client, memory_id: str, texts: list[str]) -> None:
    client.post(f"/memories/{memory_id}/episodes", json={"texts": texts}).raise_for_status()


def _of_kind(kind: str) -> list[Any]:
    return [each for each in load(STORIES) if (each["kind"], each["language"]) == (kind, "en")]


def cache() -> Figures:
    stories = _of_kind("fact")[:10]
    with memory_server(DECODER) as client:
        add(client, "a", [said for each in stories for said in each["said"]])
        messages = []
        for story in stories:
            messages.append({"role": "user", "content": story["question"]})
            reply = generate(client, messages, memory_id="a", max_new_tokens=32)
            messages.append({"role": "assistant", "content": reply["generated_text"]})
        cached = reply["details"]["timings"]["cached_tokens"]
        whole = generate(client, messages[:-1], memory_id="a", decoder_input_details=True)
    share = f"{cached / len(whole['details']['prefill']):.0%}"
    yield "The tenth turn's prompt from the cache, with recall at each turn", share, "80%"


def _turns(model: str, trials: int) -> Figures:
    """Chat turns of 128 tokens, on a memory of some hundreds of episodes."""
    facts, corrections, wishes = map(_of_kind, ("fact", "correction", "forget"))
    texts = {
        "tells a fact": [_message(each, "wanted") for each in facts],
        "asks for one": [each["question"] for each in facts],
        "corrects one": [_message(each, "wanted") for each in corrections],
        "wishes one forgotten": [f"Please forget {each['unwanted'][0]}." for each in wishes],
    }
    told = [said for each in (*facts, *corrections, *wishes) for said in each["said"]]
    with memory_server(model, speculate=0, prefix_cache_tokens=0) as client:
        add(
            client,
            "a",
            [x for x in told if x not in (*texts["corrects one"], *texts["tells a fact"])],
        )

        def turn(said: list[str], trial: int, **parameters: object) -> float:
            chat, began = [{"role": "user", "content": said[trial % len(said)]}], time.monotonic()
            generate(client, chat, max_new_tokens=128, ignore_eos=True, **parameters)
            return time.monotonic() - began

        for name, said in texts.items():
            plain, stored = (
                partial(turn, said, **x) for x in ({"use_memory": False}, {"memory_id": "a"})
            )
            times = interleaved({"plain": plain, "stored": stored}, trials)
            more, ms = (
                times["stored"] / times["plain"] - 1,
                1000 * (times["stored"] - times["plain"]),
            )
            yield f"{model}: a turn that {name}", f"{more:+.0%}, or {ms:.0f} ms", "+15%"


def _message(story: Any, keys: str) -> str:
    return str(next(each for each in story["said"][::-1] if story[keys][0].lower() in each.lower()))


def turns() -> Figures:
    yield from _turns(DECODER, 15)


def larger_turns() -> Figures:
    yield from _turns(LARGEST_DECODER, 3)


def slots() -> Figures:
    with memory_server(DECODER, speculate=0, prefix_cache_tokens=0) as client:
        add(client, "associative", [prose("types", "specialnames")[:SLOT_LETTERS]])

        def decoding(trial: int, **parameters: object) -> float:
            reply = generate(client, [trial + 100], **WORKLOADS["single"].parameters, **parameters)
            return float(sum(reply["details"]["timings"]["token_ms"][1:]))

        plain, full = (
            partial(decoding, use_memory=False),
            partial(decoding, memory_id="associative"),
        )
        times = interleaved({"plain": plain, "full": full}, 15)
    yield "Decoding with 4,096 slots, against none", f"{times['plain'] / times['full']:.0%}", "90%"


def recall() -> Figures:
    words, chance = prose().split(), random.Random(0)
    with memory_server(DECODER) as client:
        began = time.monotonic()
        add(client, "a", [" ".join(chance.choices(words, k=12)) for _ in range(EPISODES)])
        yield f"Adding {EPISODES:,} episodes of 12 words", f"{time.monotonic() - began:.0f} s", ""

        def search(trial: int) -> float:
            asked = {"query": " ".join(words[12 * trial :][:12]), "limit": "10"}
            reply = client.get("/memories/a/episodes", params=asked).raise_for_status()
            return reply.elapsed.total_seconds()

        seconds = interleaved({"search": search}, 31)["search"]
    yield "Recall from them, over HTTP", f"{1000 * seconds:.0f} ms", "100 ms"


def main() -> None:
    report(turns, larger_turns, cache, slots, recall)


if __name__ == "__main__":
    main()
