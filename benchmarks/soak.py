"""Mixed, cancelled, invalid and costly requests, and stalled sockets, from clients of two keys.

A dense model takes them and then a hybrid, each with an embedding model and a reranker beside it.
It exits with 1 if a promise is broken.

Usage: python -m benchmarks.soak [REQUESTS]
"""

import asyncio
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import psutil
import transformers

from benchmarks import costly
from benchmarks.random_models import save_random
from benchmarks.server import ServerProcess, server_process
from benchmarks.workloads import DECODER, prose, tokenizer_of
from tokenmill.cli.bench import connect

ENCODERS: dict[str, Any] = {
    "embedding_model_id": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank_model_id": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
# Qwen3.5's layers with random weights, about as dear as DECODER, whose tokenizer they get.
HYBRID = {"num_hidden_layers": 24, "hidden_size": 512, "intermediate_size": 1536, "head_dim": 64}
HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2}
HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
CLIENTS = 64
KEYS = ("a", "b")
COSTLY_SHARE = STALLED_SHARE = 0.01
ENCODED_SHARE = 0.2  # of the cases
STALLED_SECONDS = 20  # after which the server closes a connection
DISTINCT = 400
CELLS = 2048  # fewer than the clients want, so that jobs wait and prefixes are evicted
LONGEST_WAIT = 120  # seconds
PATIENCE = 1.0  # seconds, within which a client that will hang up does so
ROUNDS = 5  # the server rests after each, and its memory is read
MOST_GROWTH = 20e6  # of live bytes, over the last two rounds
METHODS: list[dict[str, Any]] = [
    {},
    {"stop": [" the", "."]},
    {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2},
    {"temperature": 0.9, "top_p": 0.9, "seed": 7},
    {"temperature": 1.2, "top_k": 40, "seed": 8, "top_n_tokens": 2},
    {"num_beams": 3, "num_return_sequences": 2},
    {"grammar": {"type": "regex", "value": "[a-z ]{5,30}"}},
    {"max_new_tokens": 48},
    {"num_beams": 4, "mask_tokens": [*range(1000, 49_000)]},
]
INVALID: list[dict[str, Any]] = [
    {"inputs": ""},
    {"inputs": [10**8]},
    {"inputs": "a " * 50_000},
    {"inputs": "a", "parameters": {"top_p": 2}},
    {"inputs": "a", "parameters": {"max_new_token": 2}},
    {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}},
]
GENERATING = ("/generate", "/generate_stream")
HELD = ("kv_cells_used", "states_used", "active_requests", "running_jobs", "queue_length")


@dataclass
class Case:
    path: str
    body: dict[str, Any]
    solo: Any = None


def make_case(chance: random.Random) -> Case:
    words = prose().split()[chance.randrange(60) * 20 :]  # few beginnings, so prefixes are shared
    text = " ".join(words[: chance.randint(1, 40)])
    if chance.random() < ENCODED_SHARE:
        texts = [
            " ".join(words[n : n + chance.randint(1, 40)]) for n in range(chance.randint(1, 8))
        ]
        if chance.random() < 0.5:
            return Case("/v1/embeddings", {"input": texts})
        return Case("/v1/rerank", {"query": text, "documents": texts})
    marker = chance.choice(["", "<|im_end|>"])
    inputs = text if chance.random() < 0.8 else [{"role": "user", "content": text + marker}]
    parameters = {"max_new_tokens": chance.randint(1, 12), "details": True}
    body = {"inputs": inputs, "parameters": parameters | chance.choice(METHODS)}
    return Case(chance.choice(GENERATING), body)


def answer(response: httpx.Response) -> Any:
    """Every token with its exact log-probability, and the text; or the exact vectors or scores."""
    if response.url.path not in GENERATING:
        return response.json()["data" if response.url.path == "/v1/embeddings" else "results"]
    if response.url.path == "/generate":
        reply = response.json()
        return reply["details"]["tokens"], reply["generated_text"]
    frames = [json.loads(line[5:]) for line in response.text.split("\n\n") if line]
    return [frame.get("token") for frame in frames], frames[-1].get("generated_text")


def endless(case: Case) -> dict[str, Any]:
    """A body for the same route that takes several seconds."""
    if case.path in GENERATING:
        return {"inputs": case.body["inputs"], "parameters": {"min_new_tokens": 500}}
    return case.body | {"input" if "input" in case.body else "documents": [prose()[:600]] * 2000}


@cache
def costly_bodies() -> list[tuple[str, bytes]]:
    makers = [*costly.GRAMMARS.values(), *costly.BODIES.values(), *costly.REPLIES.values()]
    return [(path, json.dumps(body).encode()) for path, body in (make() for make in makers)]


async def stall(url: httpx.URL, chance: random.Random) -> str:
    """Send part of a request, and wait for the server to close the connection."""
    request = b"POST / HTTP/1.1\r\nhost: a\r\nauthorization: Bearer a\r\ncontent-length: 9\r\n\r\n{"
    reader, writer = await asyncio.open_connection(url.host, url.port)
    with closing(writer), suppress(ConnectionResetError):
        writer.write(request[: chance.choice([0, 20, len(request)])])
        await reader.read()
    return "stalled and closed"


async def attempt(client: httpx.AsyncClient, cases: list[Case], chance: random.Random) -> str:
    case, kind = chance.choice(cases), chance.random()
    if kind < COSTLY_SHARE:
        path, content = chance.choice(costly_bodies())
        status = (await client.post(path, content=content)).status_code
        return "costly" if status in (200, 400, 413, 422) else f"FAULT: {status}"
    if kind < COSTLY_SHARE + STALLED_SHARE:
        return await stall(client.base_url, chance)
    if kind < 0.1:
        response = await client.post(chance.choice(GENERATING), json=chance.choice(INVALID))
        return "refused" if response.status_code == 422 else f"FAULT: {response.status_code}"
    if kind < 0.1 + 1 / 3:  # it would go on far longer than this client waits
        sending = client.post(case.path, json=endless(case))
        try:
            await asyncio.wait_for(sending, PATIENCE * chance.random())
        except asyncio.TimeoutError:
            return "cancelled"
        return "FAULT: an endless request ended"
    response = await client.post(case.path, json=case.body)
    if response.status_code != 200:
        return f"FAULT: {response.status_code}"
    return "equal to solo" if answer(response) == case.solo else "FAULT: another answer"


async def still_held(client: httpx.AsyncClient) -> dict[str, float]:
    await asyncio.sleep(2)
    metrics = (await client.get("/metrics")).text
    found = re.findall(rf"^tokenmill_({'|'.join(HELD)}) (.*)", metrics, re.M)
    return {name: float(level) for name, level in found}


def memory(server: ServerProcess, reading: int) -> tuple[int, int]:
    """Its anonymous memory with swap, and its live bytes, which count pools in full."""
    process = psutil.Process(server.process.pid)
    pages = process.memory_full_info()
    process.send_signal(signal.SIGUSR1)
    live = server.wait_for(rf"Live bytes at reading {reading}: (\d+)\.")[1]
    return pages.rss - pages.shared + pages.swap, int(live)


async def soak(server: ServerProcess, count: int) -> bool:
    url, chance, outcomes, readings = server.url, random.Random(0), Counter[str](), []
    cases, held = [make_case(chance) for _ in range(DISTINCT)], Counter[str]()

    async def caller(key: str, numbers: Iterator[int]) -> None:
        # One pool for all would have the client spend more time on its connections than we do.
        async with connect(url, key) as own:
            for _ in numbers:
                try:
                    outcome = await asyncio.wait_for(attempt(own, cases, chance), LONGEST_WAIT)
                except (asyncio.TimeoutError, httpx.HTTPError) as error:
                    outcome = f"FAULT: {type(error).__name__}"
                outcomes[outcome] += 1

    async with connect(url, KEYS[0]) as client:
        for case in cases:
            case.solo = answer(await client.post(case.path, json=case.body))
        began = time.monotonic()
        for done in range(ROUNDS):
            numbers = iter(range(count // ROUNDS))
            await asyncio.gather(*(caller(KEYS[i % len(KEYS)], numbers) for i in range(CLIENTS)))
            held.update(await still_held(client))
            readings.append(memory(server, done))
    sizes, live = zip(*readings, strict=True)
    print(f"{outcomes.total()} requests in {time.monotonic() - began:.0f} s:", dict(outcomes))
    print("Anonymous memory and swap after each round, MB:", [round(size / 1e6) for size in sizes])
    print("Live memory beyond the first round's, MB:", [round((n - live[0]) / 1e6) for n in live])
    print("Still held:", dict(held))
    faults = any(outcome.startswith("FAULT") for outcome in outcomes)
    return not (faults or any(held.values()) or live[-1] - live[-3] > MOST_GROWTH)


def random_hybrid(folder: Path) -> Path:
    tokenizer = tokenizer_of(DECODER)
    words = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    save_random(transformers.AutoConfig.for_model("qwen3_5_text", **HYBRID, **words), folder)
    tokenizer.save_pretrained(folder)
    return folder


def main() -> None:
    count, kept = int(sys.argv[1]) if sys.argv[1:] else 5000, []
    settings: dict[str, Any] = {"max_batch_total_tokens": CELLS, "client_timeout": STALLED_SECONDS}
    settings["api_key"] = ",".join(f"{key}:{key}" for key in KEYS)
    settings["command"] = (sys.executable, "-m", "benchmarks.live_memory")
    with tempfile.TemporaryDirectory() as folder:
        for name, model in {DECODER: DECODER, "A hybrid": random_hybrid(Path(folder))}.items():
            print(name)
            with server_process(model, **settings, **ENCODERS) as server:
                kept.append(asyncio.run(soak(server, count)))
    if not all(kept):
        sys.exit("A promise was broken.")


if __name__ == "__main__":
    main()
