"""A client for many streams at once. It only counts events, so it is never the slower side."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit


class _Reader(asyncio.Protocol):
    """One reply. It wakes no task for a frame, so it leaves the processor to the server."""

    def __init__(self) -> None:
        self.bytes, self.ended = bytearray(), asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.bytes += data

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()


async def stream(url: str, path: str, body: dict[str, Any]) -> int:
    """Send one body, and return how many events came."""
    address, content = urlsplit(url), json.dumps(body).encode()
    connect = asyncio.get_running_loop().create_connection
    transport, reader = await connect(_Reader, address.hostname or "", address.port or 80)
    head = f"POST {path} HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
    transport.write(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content)
    await reader.ended.wait()
    reply = reader.bytes
    cut = b"transfer-encoding: chunked" in reply and not reply.endswith(b"\r\n0\r\n\r\n")
    if cut or not reply.startswith(b"HTTP/1.1 200") or b'data: {"error"' in reply:
        raise RuntimeError(f"a stream failed: {bytes(reply[-400:])!r}")
    return reply.count(b"data: {")


def count_events(url: str, path: str, bodies: Sequence[dict[str, Any]]) -> tuple[int, float]:
    """Send all the bodies together, and return the events that came and the seconds they took."""

    async def every() -> int:
        return sum(await asyncio.gather(*(stream(url, path, body) for body in bodies)))

    start = time.perf_counter()
    return asyncio.run(every()), time.perf_counter() - start
