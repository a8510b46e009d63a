"""`tokenmill bench`: load for any OpenAI-compatible server, timed by the client's own clock."""

import argparse
import asyncio
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import httpx
import numpy as np

from ..errors import UnavailableError

PERCENTILES = (50, 95, 99)


@dataclass(slots=True)
class Sample:
    """One request's timings, by the client's clock."""

    began: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)  # of each streamed chunk with text
    tokens: int = 0
    reply: Any = None  # the body, unless it was streamed
    error: str | None = None


def connect(url: str, api_key: str | None = None) -> httpx.AsyncClient:
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    limits, timeout = httpx.Limits(max_connections=None), httpx.Timeout(None, connect=10)
    return httpx.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=timeout)


async def load(
    client: httpx.AsyncClient,
    path: str,
    bodies: Iterable[dict[str, Any]],
    concurrency: int,
    seconds: float,
) -> list[Sample]:
    """The requests that ended within `seconds`, in the order that they began."""
    samples: list[Sample] = []
    queue = iter(bodies)

    async def caller() -> None:
        for body in queue:
            samples.append(sample := Sample(time.perf_counter()))
            try:
                await _send(client, path, body, sample)
            except (httpx.HTTPError, ValueError) as error:
                sample.error = str(error) or type(error).__name__
            sample.ended = time.perf_counter()

    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(caller() for _ in range(concurrency))), seconds)
    return [sample for sample in samples if sample.ended]


async def _send(client: httpx.AsyncClient, path: str, body: dict[str, Any], sample: Sample) -> None:
    async with client.stream("POST", path, json=body) as response:
        if response.is_error:
            await response.aread()
            raise ValueError(f"{response.status_code} {response.text[:300]}")
        if not body.get("stream"):
            sample.reply = json.loads(await response.aread())
            return
        finished, counted = False, None
        async for line in response.aiter_lines():
            if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                continue
            chunk = json.loads(data)
            if "error" in chunk:
                raise ValueError(str(chunk["error"])[:300])
            counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
            for choice in chunk.get("choices") or ():
                finished = finished or bool(choice.get("finish_reason"))
                if choice.get("text") or (choice.get("delta") or {}).get("content"):
                    sample.arrivals.append(time.perf_counter())
        if not finished:
            raise ValueError("the stream ended before its reply did")
        sample.tokens = len(sample.arrivals) if counted is None else counted


async def bench(options: argparse.Namespace) -> int:
    """Returns the exit code: 1 if a request failed or none finished."""
    url = re.sub(r"(/v1)?/*$", "", options.url if "://" in options.url else f"http://{options.url}")
    options.requests = options.requests or max(32, 4 * options.concurrency)
    try:
        async with connect(url, options.api_key) as client:
            model = options.model or await _first_model(client)
            path = "/v1/chat/completions" if options.chat else "/v1/completions"
            began = time.perf_counter()
            samples = await load(
                client, path, _bodies(options, model), options.concurrency, options.seconds
            )
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UnavailableError(f"{url} did not list its models ({reason}); check URL") from error
    figures = summary(samples, time.perf_counter() - began)
    figures["unfinished"] = options.requests - len(samples)
    print(json.dumps(figures, indent=2) if options.json else _table(figures))
    return int(bool(figures["errors"]) or not figures["completed"])


async def _first_model(client: httpx.AsyncClient) -> str:
    response = await client.get("/v1/models", timeout=10)
    return str(response.raise_for_status().json()["data"][0]["id"])


def _bodies(options: argparse.Namespace, model: str) -> Iterator[dict[str, Any]]:
    """English prose from a random place each time, so that no prefix cache helps."""
    words = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))
    for _ in range(options.requests):
        start = random.randrange(len(words))
        text = " ".join(words[(start + i) % len(words)] for i in range(options.prompt_words))
        yield {
            "model": model,
            **(
                {"messages": [{"role": "user", "content": text}]}
                if options.chat
                else {"prompt": text}
            ),
            "max_tokens": options.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


def summary(samples: Sequence[Sample], seconds: float) -> dict[str, Any]:
    good = [sample for sample in samples if not sample.error]
    return {
        "completed": len(good),
        "errors": dict(Counter(sample.error for sample in samples if sample.error).most_common(5)),
        "failed": len(samples) - len(good),
        "seconds": round(seconds, 3),
        "requests_per_second": round(len(good) / seconds, 2),
        "tokens_per_second": round(sum(sample.tokens for sample in good) / seconds, 1),
        "first_token_ms": _spread([s.arrivals[0] - s.began for s in good if s.arrivals]),
        "inter_token_ms": _spread([b - a for s in good for a, b in pairwise(s.arrivals)]),
        "request_ms": _spread([sample.ended - sample.began for sample in good]),
    }


def _spread(seconds: list[float]) -> dict[str, float]:
    return {
        f"p{p}": round(1000 * float(np.percentile(seconds, p)), 2) for p in PERCENTILES if seconds
    }


def _table(figures: dict[str, Any]) -> str:
    lines = [
        "{completed} completed, {failed} failed, {unfinished} unfinished, in {seconds:.1f} s",
        "{tokens_per_second} tokens a second, {requests_per_second} requests a second",
    ]
    lines = [line.format(**figures) for line in lines]
    lines.append(f"\n{'ms':<12}" + "".join(f"{f'p{p}':>10}" for p in PERCENTILES))
    for name in ("first_token", "inter_token", "request"):
        cells = "".join(f"{value:>10.1f}" for value in figures[f"{name}_ms"].values())
        lines.append(f"{name.replace('_', ' '):<12}{cells}")
    return "\n".join(lines + [f"{count} x {error}" for error, count in figures["errors"].items()])
