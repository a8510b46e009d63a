"""Usage: python -m benchmarks.crowd URL PATH CLIENTS

Clients that each stream one sampled reply after another, until standard input closes. Their
replies differ in length, so requests arrive at all times. A line says when all are under way.
"""

import asyncio
import random
import string
import sys
from typing import Any

import uvloop

from benchmarks.streams import stream

PROMPT_LETTERS, NEW_TOKENS = 256, (128, 384)
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "ignore_eos": True}
RAMP_SECONDS, MOST_SECONDS = 2, 60


def _body(path: str) -> dict[str, Any]:
    text = "".join(random.choices(string.ascii_letters, k=PROMPT_LETTERS))
    count = random.randint(*NEW_TOKENS)
    if path.startswith("/v1"):
        messages = [{"role": "user", "content": text}]
        return SAMPLING | {"messages": messages, "max_tokens": count, "stream": True}
    return {"inputs": text, "parameters": SAMPLING | {"max_new_tokens": count}}


async def _crowd(url: str, path: str, clients: int) -> None:
    async def client(delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            await stream(url, path, _body(path))

    tasks = [asyncio.create_task(client(RAMP_SECONDS * n / clients)) for n in range(clients)]
    await asyncio.sleep(1.25 * RAMP_SECONDS)
    print("ready", flush=True)
    await asyncio.wait_for(asyncio.to_thread(sys.stdin.read), MOST_SECONDS)
    for task in tasks:
        if task.done():
            task.result()


def main() -> None:
    uvloop.run(_crowd(sys.argv[1], sys.argv[2], int(sys.argv[3])))


if __name__ == "__main__":
    main()
