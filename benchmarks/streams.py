"""A client for many streams at once. It only counts events, so it is never the slower side."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit


async def stream(url: str, path: str, body: dict[str, Any]) -> int:
    """Send one body, and return how many events came."""
    address, content = urlsplit(url), json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST {path} HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
    writer.write(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content)
    reply = await reader.read()
    writer.close()
    if not reply.startswith(b"HTTP/1.1 200") or b'data: {"error"' in reply:
        raise RuntimeError(f"a stream failed: {reply[-400:]!r}")
    return reply.count(b"data: {")


def count_events(url: str, path: str, bodies: Sequence[dict[str, Any]]) -> tuple[int, float]:
    """Send all the bodies together, and return the events that came and the seconds they took."""

    async def every() -> int:
        return sum(await asyncio.gather(*(stream(url, path, body) for body in bodies)))

    start = time.perf_counter()
    return asyncio.run(every()), time.perf_counter() - start
