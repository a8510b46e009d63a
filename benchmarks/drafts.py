"""What the default drafts gain on tool calls and on free writing, against SPECULATE=0.

Usage: python -m benchmarks.drafts CASES.jsonl [--model MODEL] [--choice required]

The cases are those of `benchmarks.tools`. Each prompt is cached by asking for one token, and is
then answered once by each server, so that no reply can be drafted from an earlier copy of itself.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.features import CHATS
from benchmarks.server import server_process
from benchmarks.tools import CACHED_TOKENS, MODEL, Case, ask

WRITING = [{"messages": [{"role": "user", "content": chat}], "tools": None} for chat in CHATS]
SAMPLED = {"temperature": 0.8, "seed": 1, "max_tokens": 100}


@contextmanager
def servers(model: str) -> Iterator[list[str]]:
    """The URLs of a server without drafts, and of one with them."""
    with (
        server_process(model, prefix_cache_tokens=CACHED_TOKENS, speculate=0) as plain,
        server_process(model, prefix_cache_tokens=CACHED_TOKENS) as drafting,
    ):
        yield [plain.url, drafting.url]


def cache_prompt(urls: Sequence[str], case: Case, fields: Case) -> None:
    for url in urls:
        ask(url, case, **fields | {"max_tokens": 1})


def seconds(urls: Sequence[str], case: Case, fields: Case, turn: int) -> list[float]:
    """Each server's time for a cached case. They take turns to go first."""
    times, replies = {}, []
    for url in urls[:: -1 if turn % 2 else 1]:
        began = time.perf_counter()
        reply = ask(url, case, **fields)
        times[url], (choice,) = time.perf_counter() - began, reply["choices"]
        calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
        replies.append((choice["message"]["content"], calls, reply["usage"]))
    if replies[0] != replies[1]:
        raise RuntimeError(f"drafts changed a reply: {replies}")
    return [times[url] for url in urls]


def gain(times: NDArray[np.float64]) -> str:
    each, (plain, drafted) = times[:, 0] / times[:, 1], times.sum(axis=0)
    return f"{plain / drafted:.2f}× the speed, from {each.min():.2f}× to {each.max():.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--choice", default="auto", choices=["auto", "required"])
    options = parser.parse_args()
    calls = [json.loads(line) for line in options.cases.read_text().splitlines()]
    print("| Figure | Measured | Goal |\n|---|---|---|")
    with servers(options.model) as urls:
        for name, cases, fields, goal in (
            (f"{len(calls)} tool calls", calls, {"tool_choice": options.choice}, "1.8×"),
            ("Free writing, sampled", WRITING, SAMPLED, "1×"),
        ):
            times = []
            for turn, case in enumerate(cases):
                cache_prompt(urls, case, fields)
                times.append(seconds(urls, case, fields, turn))
            print(f"| {name} | {gain(np.array(times))} | {goal} |", flush=True)


if __name__ == "__main__":
    main()
