"""The bytes of one server-sent event."""

from typing import Any

from pydantic_core import to_json


def event(content: Any, name: str = "") -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + json_line(content) + b"\n\n"


def json_line(content: Any) -> bytes:
    line = to_json(content, inf_nan_mode="null")
    if line.isascii():
        return line
    # Clients that split lines as Python does would also split at these three.
    line = line.replace(b"\xc2\x85", b"\\u0085")
    return line.replace(b"\xe2\x80\xa8", b"\\u2028").replace(b"\xe2\x80\xa9", b"\\u2029")
