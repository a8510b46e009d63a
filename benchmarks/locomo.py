"""Recall and perplexity on long conversations, such as LoCoMo's (Maharana and others, 2024).

Usage: python -m benchmarks.locomo FILE [MEASUREMENT ...]

Each line of FILE has `turns` (each with an `id` and a `text`) and `questions` (each with a
`question`, and the ids of its `evidence`).
"""

import json
import math
import sys
from pathlib import Path
from statistics import mean
from typing import Any

import httpx

from benchmarks.memory import add
from benchmarks.stories import generate, memory_server
from benchmarks.trials import Figures, report
from benchmarks.workloads import DECODER, prose

RERANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
LEARNED, SCORED = 150, 60  # turns

conversations: list[Any] = []


def _found(**settings: Any) -> str:
    hits, seconds = [], []
    with memory_server(DECODER, **settings) as client:
        for name, conversation in enumerate(conversations):
            add(client, str(name), [turn["text"] for turn in conversation["turns"]])
            turns = {turn["id"]: " ".join(turn["text"].split()) for turn in conversation["turns"]}
            for each in conversation["questions"]:
                asked = {"query": each["question"], "limit": 10}
                reply = client.get(f"/memories/{name}/episodes", params=asked).raise_for_status()
                found = [" ".join(episode["text"].split()) for episode in reply.json()["episodes"]]
                # A sentence that other turns have too, such as "Thanks!", proves nothing.
                sources = [{turn for turn in turns if text in turns[turn]} for text in found]
                hits.append([bool(own) and own <= {*each["evidence"]} for own in sources])
                seconds.append(reply.elapsed.total_seconds())
    first, tenth = (mean(any(each[:count]) for each in hits) for count in (3, 10))
    return f"{first:.1%} and {tenth:.1%}, in {1000 * mean(seconds):.0f} ms"


def recall() -> Figures:
    yield "Evidence in the first 3 and 10", _found(), "66% and 82%"


def words() -> Figures:
    yield "The same by words alone", _found(memory_embedder="none"), ""


def reranked() -> Figures:
    yield "The same with a reranker", _found(memory_reranker=RERANKER), ""


def _change(client: httpx.Client, memory_id: str, texts: list[str]) -> float:
    """The ratio of the texts' perplexities, with the memory and without."""

    def loss(**parameters: object) -> float:
        options = {"decoder_input_details": True, "max_new_tokens": 1} | parameters
        replies = generate(client, texts, **options)
        return -float(mean(t["logprob"] for r in replies for t in r["details"]["prefill"][1:]))

    return math.exp(loss(memory_id=memory_id, update_rule="none") - loss(use_memory=False))


def _repeated(client: httpx.Client, prompts: list[Any], **parameters: object) -> float:
    """The share of the outputs' 4-grams that came earlier in the same output."""
    grams = distinct = 0
    for reply in generate(client, prompts, max_new_tokens=96, seed=0, **parameters):
        ids = [token["id"] for token in reply["details"]["tokens"]]
        own = [tuple(ids[start : start + 4]) for start in range(len(ids) - 3)]
        grams, distinct = grams + len(own), distinct + len(set(own))
    return 1 - distinct / grams


def _passages(turns: list[str]) -> list[str]:
    return ["\n".join(turns[start : start + 6]) for start in range(0, len(turns), 6)]


def perplexity() -> Figures:
    manual = [prose("execmodel", "types")[start:][:1000] for start in range(0, 6000, 1000)]
    rows: dict[str, list[float]] = {}
    slots_alone: dict[str, Any] = {
        "memory_episodes": False,
        "generation_defaults": '{"update_rule": "associative"}',
    }
    with memory_server(DECODER, **slots_alone) as client:
        for number, conversation in enumerate(conversations):
            name, turns = str(number), [turn["text"] for turn in conversation["turns"]]
            add(client, name, turns[:LEARNED])
            add(client, f"{name}p", _passages(turns[:LEARNED]))
            later = turns[LEARNED:][:SCORED]
            for label, memory_id, texts in (
                ("later turns, each by itself", name, later),
                ("later turns, six together", name, _passages(later)),
                ("the same, if they were learned six together", f"{name}p", _passages(later)),
                ("Python's manual", name, manual),
            ):
                rows.setdefault(label, []).append(_change(client, memory_id, texts))
        for label, ratios in rows.items():
            spread = f"{min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
            yield f"Perplexity on {label}", f"{mean(ratios) - 1:+.1%} ({spread})", ""
        openings = [turn[:40] for turn in later[:24]]
        chats = [[{"role": "user", "content": turn}] for turn in later[:24]]
        for kind, prompts in (("texts", openings), ("chats", chats)):
            for sample in (False, True):
                with_slots = _repeated(
                    client, prompts, do_sample=sample, memory_id=name, update_rule="none"
                )
                without = _repeated(client, prompts, do_sample=sample, use_memory=False)
                label = f"Repeated 4-grams in {'sampled' if sample else 'greedy'} {kind}"
                yield f"{label}, with slots and without", f"{with_slots:.1%} and {without:.1%}", ""


def main() -> None:
    conversations[:] = map(json.loads, Path(sys.argv.pop(1)).read_text("utf-8").splitlines())
    report(recall, words, reranked, perplexity)


if __name__ == "__main__":
    main()
