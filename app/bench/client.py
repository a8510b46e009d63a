"""Sends requests at a fixed concurrency, and times each by the client's own clock."""

import asyncio
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx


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
