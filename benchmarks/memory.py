"""What a memory answers after a restart, and what it costs.

Usage: python -m benchmarks.memory [MEASUREMENT ...]
"""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx

from benchmarks.facts import CORRECTED, PARAPHRASED, UNRELATED
from benchmarks.server import server_process
from benchmarks.trials import Figures, interleaved, report, time_workload
from benchmarks.workloads import DECODER, LARGER_DECODER, WORKLOADS, prose


@contextmanager
def memory_server(model: str, folder: str | None = None, **settings: Any) -> Iterator[httpx.Client]:
    settings = {"backend": "memory"} | settings
    with (
        tempfile.TemporaryDirectory() as fresh,
        server_process(model, data_dir=folder or fresh, **settings) as server,
        httpx.Client(base_url=server.url, timeout=600) as client,
    ):
        yield client


def generate(client: httpx.Client, inputs: Any, **parameters: Any) -> Any:
    body = {"inputs": inputs, "parameters": {"details": True} | parameters}
    return client.post("/generate", json=body).raise_for_status().json()


def add(client: httpx.Client, memory_id: str, texts: list[str]) -> None:
    client.post(f"/memories/{memory_id}/episodes", json={"texts": texts}).raise_for_status()


def chat(client: httpx.Client, memory_id: str, text: str, tokens: int = 32) -> Any:
    turn = [{"role": "user", "content": text}]
    return generate(client, turn, memory_id=memory_id, max_new_tokens=tokens)


def answers() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        with memory_server(LARGER_DECODER, folder) as client:
            for told, _, _ in PARAPHRASED:
                chat(client, "told", told, 4)
            for version in (0, 1):
                for each in CORRECTED:
                    chat(client, "corrected", each[version], 4)
        with memory_server(LARGER_DECODER, folder) as client:
            replies = [(chat(client, "told", question), word) for _, question, word in PARAPHRASED]
            right = sum(word in reply["generated_text"] for reply, word in replies)
            yield "Paraphrased facts answered, of 20", str(right), "16"
            right = 0
            for _, _, question, new, old in CORRECTED:
                text = chat(client, "corrected", question)["generated_text"]
                right += new in text and old not in text.partition(new)[0]
            yield "Corrected facts answered, of 10", str(right), "8"
            others = [chat(client, "told", text, 1)["details"]["memory"] for text in UNRELATED]
            misled = sum(bool(each["episodes"]) for each in others)
            yield "Unrelated questions that recall anything, of 20", str(misled), "0"


def cache() -> Figures:
    with memory_server(DECODER) as client:
        add(client, "a", [told for told, _, _ in PARAPHRASED])
        messages = []
        for _, question, _ in PARAPHRASED[:10]:
            messages.append({"role": "user", "content": question})
            reply = generate(client, messages, memory_id="a", max_new_tokens=32)
            messages.append({"role": "assistant", "content": reply["generated_text"]})
        cached = reply["details"]["timings"]["cached_tokens"]
        whole = generate(client, messages[:-1], memory_id="a", decoder_input_details=True)
    share = f"{cached / len(whole['details']['prefill']):.0%}"
    yield "The tenth turn's prompt from the cache, with recall at each turn", share, "80%"


def speed() -> Figures:
    with memory_server(DECODER, speculate=0, prefix_cache_tokens=0) as client:
        add(client, "associative", [prose("types", "specialnames")[:32_000]])
        run = partial(time_workload, str(client.base_url), WORKLOADS["single"])
        rules = {  # token ids make no episodes, so these do not pay for reading recalled ones
            rule: partial(run, memory_id=rule, update_rule=rule)
            for rule in ("associative", "ema", "surprise")
        }
        times = interleaved({"plain": partial(run, use_memory=False), **rules}, 15)
        for rule in rules:
            share = f"{times['plain'] / times[rule]:.0%}"
            yield f"A whole turn of 128 tokens with `{rule}`, against no memory", share, ""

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
        add(client, "a", [" ".join(chance.choices(words, k=12)) for _ in range(10_000)])
        yield "Adding 10,000 episodes of 12 words", f"{time.monotonic() - began:.0f} s", ""

        def search(trial: int) -> float:
            asked = {"query": " ".join(words[12 * trial :][:12]), "limit": "10"}
            reply = client.get("/memories/a/episodes", params=asked).raise_for_status()
            return reply.elapsed.total_seconds()

        seconds = interleaved({"search": search}, 31)["search"]
    yield "Recall from them, over HTTP", f"{1000 * seconds:.0f} ms", "50 ms"


if __name__ == "__main__":
    report(answers, cache, speed, recall)
