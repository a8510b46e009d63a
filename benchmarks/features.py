"""What the prefix cache in RAM and on disk, speculation and chunked prefill gain.

Usage: python -m benchmarks.features [MEASUREMENT ...]
"""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.server import server_process
from benchmarks.trials import Figures, elapsed, interleaved, report, send, time_workload
from benchmarks.workloads import DECODER, WORKLOADS, prose, tokenizer_of

TRIALS, RESTARTS = 9, 6
STREAM = {"prompt": "1, 2, 3,", "max_tokens": 200, "temperature": 0, "stream": True}
TOPICS = ("a lighthouse", "baking bread", "a night train", "bees", "an old map")
CHATS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "Draft an email that asks my landlord to mend the heating.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show the steps.",
    "Give me five tips for a first job interview.",
    "What led to the fall of the Western Roman Empire?",
    "How do I cook lentil soup?",
)


def _tokens(count: int, trial: int) -> list[int]:
    ids: list[int] = tokenizer_of(DECODER)(prose(), verbose=False).input_ids
    return ids[11 * trial :][:count]


def _first_token(url: str, ids: list[int]) -> float:
    return elapsed(send(url, [{"inputs": ids, "parameters": {"max_new_tokens": 1}}]))


def prefix_cache() -> Figures:
    with server_process(DECODER) as server:

        def warm(trial: int) -> float:
            ids = _tokens(1020, 100 + trial)
            _first_token(server.url, ids[:1000])
            return _first_token(server.url, ids)

        def cold(trial: int) -> float:
            return _first_token(server.url, _tokens(1020, trial))

        times = interleaved({"cold": cold, "warm": warm}, TRIALS)
    gain = times["cold"] / times["warm"]
    yield "First token, 1,000 of 1,020 tokens cached", f"{gain:.1f}× sooner", "10×"


def shared_prefix() -> Figures:
    with server_process(DECODER) as server:

        def burst(count: int, trial: int) -> float:
            common = _tokens(1000, 20 * count + trial)
            prompts = ([*common, 100 + ending, 200 + ending] for ending in range(count))
            bodies = [{"inputs": ids, "parameters": {"max_new_tokens": 1}} for ids in prompts]
            return elapsed(send(server.url, bodies, together=count))

        times = interleaved({"one": partial(burst, 1), "many": partial(burst, 16)}, TRIALS)
    cost = f"{times['many'] / times['one']:.2f}× the time of one"
    yield "16 requests at once that share 1,000 tokens", cost, "1.5×"


def _conversation(trial: int) -> list[dict[str, Any]]:
    """About 4,000 tokens in 15 messages, whose first words differ in each trial."""
    ids, decode = _tokens(15 * 260, trial), tokenizer_of(DECODER).decode
    messages = [
        {"role": "assistant" if turn % 2 else "user", "content": decode(ids[260 * turn :][:260])}
        for turn in range(15)
    ]
    parameters = {"max_new_tokens": 1, "details": True, "top_n_tokens": 20}
    return [{"inputs": messages, "parameters": parameters}]


def _drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart() -> Figures:
    """Each server first answers the conversation of the one before it, and then a new one."""
    computed, restored = [], []
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be no disk
        for trial in range(RESTARTS + 1):
            if trial % 2:
                _drop_from_page_cache(folder)
            with server_process(DECODER, prefix_cache_dir=folder) as server:
                if trial:
                    restored += send(server.url, _conversation(trial - 1))
                if trial < RESTARTS:
                    computed += send(server.url, _conversation(trial))
                server.process.terminate()
                server.process.wait()
    pairs = [*zip(computed, restored, strict=True)]
    for before, after in pairs:
        if before.reply["details"]["top_tokens"] != after.reply["details"]["top_tokens"]:
            raise RuntimeError("a restart changed a log-probability")
    for name, own in (("in the page cache", pairs[1::2]), ("read from the disk", pairs[::2])):
        gain = statistics.median(elapsed([before]) / elapsed([after]) for before, after in own)
        seconds = statistics.median(elapsed([after]) for _, after in own)
        figure = f"{gain:.1f}× sooner, in {seconds:.3f} s"
        yield f"First token of a 4,000-token chat after a restart, files {name}", figure, "10×"


def _copying(trial: int) -> list[dict[str, Any]]:
    """A different paragraph in each trial, which the reply has begun to repeat."""
    words = prose().split()[150 * trial :][:150]
    turns = [("user", "Repeat this text exactly:\n\n" + " ".join(words))]
    turns.append(("assistant", " ".join(words[:4])))
    messages = [{"role": role, "content": content} for role, content in turns]
    return [{"inputs": messages, "parameters": {"max_new_tokens": 160}}]


def _writing(trial: int) -> list[dict[str, Any]]:
    parameters = {"max_new_tokens": 100, "temperature": 0.8, "seed": 1}
    return [
        {"inputs": [{"role": "user", "content": f"Write about {topic}."}], "parameters": parameters}
        for topic in TOPICS
    ]


def speculation() -> Figures:
    with (
        server_process(DECODER, prefix_cache_tokens=0, speculate=0) as plain,
        server_process(DECODER, prefix_cache_tokens=0) as drafting,
    ):
        urls, crowd = {"off": plain.url, "on": drafting.url}, WORKLOADS["crowd"]
        replies: dict[str, Any] = {}

        def run(task: Any, url: str, trial: int) -> float:
            samples = send(url, bodies := task(trial))
            texts = [sample.reply for sample in samples]
            if replies.setdefault(str(bodies), texts) != texts:
                raise RuntimeError("speculation changed a reply")
            return elapsed(samples)

        for name, goal, timed in (
            ("copying the prompt", "1.8×", partial(run, _copying)),
            ("free writing", "0.97×", partial(run, _writing)),
            ("`crowd`", "0.97×", lambda url, trial: time_workload(url, crowd, trial)),
        ):
            times = interleaved({key: partial(timed, url) for key, url in urls.items()}, TRIALS)
            yield f"Speculation, {name}", f"{times['off'] / times['on']:.2f}× the speed", goal


def draft_model() -> Figures:
    crowd = WORKLOADS["crowd-1.7B"]
    with (
        server_process(crowd.model, prefix_cache_tokens=0, speculate=0) as plain,
        server_process(crowd.model, prefix_cache_tokens=0, draft_model_id=DECODER) as drafting,
    ):
        for name, style in (("greedy", {}), ("sampled", {"temperature": 0.7, "seed": 1})):
            seconds, parameters = {plain.url: 0.0, drafting.url: 0.0}, {"max_new_tokens": 128}
            for chat in CHATS:
                messages = [{"role": "user", "content": chat}]
                body = {"inputs": messages, "parameters": parameters | style}
                samples = {url: send(url, [body]) for url in seconds}
                if len({str(sample.reply) for (sample,) in samples.values()}) > 1:
                    raise RuntimeError("the draft model changed a reply")
                seconds = {url: seconds[url] + elapsed(samples[url]) for url in seconds}
            gain = seconds[plain.url] / seconds[drafting.url]
            yield f"135M drafting for 1.7B, {name} chats", f"{gain:.2f}× the speed", "1.5×"
        timed = {url: partial(time_workload, url, crowd) for url in seconds}
        times = interleaved(timed, TRIALS)
        gain = times[plain.url] / times[drafting.url]
        yield "The same, `crowd-1.7B`", f"{gain:.2f}× the speed", "0.97×"


def stall() -> Figures:
    shares = []
    with server_process(DECODER, speculate=0) as server, ThreadPoolExecutor(1) as pool:
        for trial in range(TRIALS):
            body = {"inputs": _tokens(2000, trial), "parameters": {"max_new_tokens": 1}}
            running = pool.submit(send, server.url, [STREAM], path="/v1/completions")
            time.sleep(0.2)
            (prompt,) = send(server.url, [body])
            arrivals = running.result()[0].arrivals
            if not arrivals[0] < prompt.began < prompt.ended < arrivals[-1]:
                raise RuntimeError("the stream did not span the prompt's prefill")
            longest = max(after - before for before, after in pairwise(arrivals))
            shares.append(longest / elapsed([prompt]))
    share = f"{statistics.median(shares):.1%} of its prefill"
    yield "A stream's longest wait while 2,000 tokens arrive", share, "10%"


def main() -> None:
    report(prefix_cache, shared_prefix, restart, speculation, draft_model, stall)


if __name__ == "__main__":
    main()
