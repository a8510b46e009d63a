"""Tool calls: how often they are valid and right, and what their grammar costs.

Usage: python -m benchmarks.tools CASES.jsonl [MODEL]

Each line of the file has `messages`, `tools`, the right tool's `name`, and in `accepted` each
argument's right values, where "" means that it may be absent.
"""

import json
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import jsonschema

from benchmarks.server import server_process
from benchmarks.trials import interleaved

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHOICES = ("required", "auto")
CLIENTS = 16
CACHED_TOKENS = 20_000  # so that a case's prompt is computed once for both choices
MOST_TOKENS = 200
TIMED_CASES, TRIALS = 3, 4

Case = dict[str, Any]


def ask(url: str, case: Case, **fields: Any) -> Any:
    body = {key: case[key] for key in ("messages", "tools")}
    body |= {"temperature": 0, "max_tokens": MOST_TOKENS} | fields
    return (
        httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status().json()
    )


def is_valid(case: Case, call: Case) -> bool:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in case["tools"]}
    try:
        jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
    except (KeyError, ValueError, jsonschema.ValidationError):
        return False
    return True


def matches(value: Any, right: Any) -> bool:
    """An object lists the right values for each key. Texts may differ in case and punctuation."""
    if isinstance(value, dict) and isinstance(right, dict):
        return value.keys() <= right.keys() and all(
            any(matches(value.get(key, ""), each) for each in choices)
            for key, choices in right.items()
        )
    if isinstance(value, list) and isinstance(right, list):
        return len(value) == len(right) and all(map(matches, value, right))
    if isinstance(value, str) and isinstance(right, str):
        value, right = (re.sub(r"[ ,./_*^-]", "", each).lower() for each in (value, right))
    return bool(value == right)


def accuracy(cases: Sequence[Case], choices: Sequence[Case]) -> list[str]:
    finished = [
        (case, [call["function"] for call in each["message"]["tool_calls"]])
        for case, each in zip(cases, choices, strict=True)
        if each["finish_reason"] == "tool_calls"
    ]
    valid = [is_valid(case, call) for case, calls in finished for call in calls]
    right = [(case, calls[0]) for case, calls in finished if calls[0]["name"] == case["name"]]
    exact = [matches(json.loads(call["arguments"]), case["accepted"]) for case, call in right]
    cut = sum(each["finish_reason"] == "length" for each in choices)
    counts = [len(finished), cut, f"{sum(valid)} of {len(valid)}", len(right), sum(exact)]
    return list(map(str, counts))


def speed(url: str, cases: Sequence[Case]) -> float:
    """Tokens a second under the grammar, over those of the same prompt and length without one."""
    held = [{"tools": case["tools"], "tool_choice": "required"} for case in cases]
    lengths = [
        ask(url, case, tool_choice="required")["usage"]["completion_tokens"] for case in cases
    ]
    prompts = [httpx.post(f"{url}/chat_tokenize", json=case).json() for case in cases]

    def seconds(inputs: Sequence[Any], options: Sequence[Case]) -> float:
        began = time.perf_counter()
        for each, own, length in zip(inputs, options, lengths, strict=True):
            body = {"inputs": each, "parameters": {"max_new_tokens": length} | own}
            httpx.post(f"{url}/generate", json=body, timeout=None).raise_for_status()
        return time.perf_counter() - began

    texts = [prompt["templated_text"] for prompt in prompts]
    times = interleaved(
        {
            "held": lambda _: seconds([case["messages"] for case in cases], held),
            "free": lambda _: seconds(texts, [{"ignore_eos": True}] * len(cases)),
        },
        TRIALS,
    )
    return times["free"] / times["held"]


def main() -> None:
    cases = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    model = sys.argv[2] if sys.argv[2:] else MODEL
    with server_process(model, speculate=0, prefix_cache_tokens=CACHED_TOKENS) as server:
        url = server.url
        print(f"Speed under the grammar: {speed(url, cases[:TIMED_CASES]):.0%}\n", flush=True)

        def each_way(case: Case) -> list[Case]:
            return [ask(url, case, tool_choice=choice)["choices"][0] for choice in CHOICES]

        with ThreadPoolExecutor(CLIENTS) as pool:
            replies = list(pool.map(each_way, cases))
    print(f"| Of {len(cases)} | Called | Cut | Valid calls | Right tool | Right arguments too |")
    print("|---|---|---|---|---|---|")
    for choice, choices in zip(CHOICES, zip(*replies, strict=True), strict=True):
        print(f"| `{choice}` |", " | ".join(accuracy(cases, choices)), "|")


if __name__ == "__main__":
    main()
