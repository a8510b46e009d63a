"""Makes the requests of `tokenmill bench`, and prints its figures."""

import argparse
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import httpx
import numpy as np

from ..errors import UnavailableError
from .client import Sample, connect, load

PERCENTILES = (50, 95, 99)


async def bench(options: argparse.Namespace) -> int:
    """Returns the exit code: 1 if a request failed or none finished."""
    url = re.sub(r"(/v1)?/*$", "", options.url if "://" in options.url else f"http://{options.url}")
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
