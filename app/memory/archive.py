"""A memory as safetensors: the state alone in the store, and with its episodes in an export."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic_core import from_json
from safetensors.torch import load, save

from ..errors import InvalidRequestError
from .rules import State
from .words import EPISODE_CHARACTERS

FORMAT, VERSION = "tokenmill-memory", 1
HEADER_BYTES = 1 << 16
LARGEST_ENTRY = 1e6  # far above any hidden state, and far from overflowing when squared


@dataclass(frozen=True, slots=True)
class Archive:
    """A whole memory, as it is exported."""

    state: State
    episodes: Sequence[str]  # oldest first
    model: str
    fingerprint: str
    turns: int


def dump_state(state: State) -> bytes:
    return save({"memory": state.matrix, "momentum": state.momentum})


def load_state(data: bytes) -> State:
    tensors = load(bytes(data))
    return State(tensors["memory"], tensors["momentum"])


def is_sound(state: State) -> bool:
    return all(part.abs().max() < LARGEST_ENTRY for part in (state.matrix, state.momentum))


def dump_archive(archive: Archive) -> bytes:
    texts = bytearray(json.dumps(archive.episodes, ensure_ascii=False).encode())
    state = archive.state
    return save(
        {
            "memory": state.matrix,
            "momentum": state.momentum,
            "episodes": torch.frombuffer(texts, dtype=torch.uint8),
        },
        {
            "format": FORMAT,
            "version": str(VERSION),
            "model": archive.model,
            "fingerprint": archive.fingerprint,
            "turns": str(archive.turns),
        },
    )


def load_archive(data: bytes, shape: Sequence[int], most_episodes: int = 1 << 20) -> Archive:
    """Read an export, and check all of it, since the file is the caller's."""
    try:
        header = int.from_bytes(data[:8], "little")
        if header > HEADER_BYTES:
            raise ValueError("the header is too long")
        tensors, about = load(data), from_json(data[8 : 8 + header])["__metadata__"]
        _require(about["format"] == FORMAT, "it is another kind of file")
        _require(about["version"] == str(VERSION), f"only version {VERSION} can be read; upgrade")
        state = State(tensors["memory"], tensors["momentum"])
        texts = _episodes(tensors.pop("episodes").numpy().tobytes(), most_episodes)
        archive = Archive(
            state, texts, about["model"][:200], about["fingerprint"], int(about["turns"])
        )
    except InvalidRequestError:
        raise
    except Exception as error:
        raise _refusal("it is not a whole file from GET /memories/{id}/state") from error
    for part in (state.matrix, state.momentum):
        fits = part.dtype == torch.float32 and part.shape == tuple(shape)
        _require(
            fits, f"this model's is float32 {list(shape)}, got {part.dtype} {list(part.shape)}"
        )
    _require(is_sound(state), f"its numbers must be finite and within ±{LARGEST_ENTRY:g}")
    _require(0 <= archive.turns < 2**53, "its count of turns is out of range")
    _require(
        isinstance(texts, list)
        and all(isinstance(text, str) and 0 < len(text) <= EPISODE_CHARACTERS for text in texts),
        f"its episodes must be texts of 1 to {EPISODE_CHARACTERS} characters",
    )
    return archive


def largest_archive(shape: Sequence[int], most_episodes: int) -> int:
    """The bytes that an export can have. In JSON a character takes up to 6."""
    return 8 + HEADER_BYTES + 8 * math.prod(shape) + most_episodes * (6 * EPISODE_CHARACTERS + 4)


def _episodes(data: bytes, most: int) -> Any:
    """The parsed list. Its items are counted first, since each costs far more than its bytes."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    _require(
        unescaped.count(b'"') <= 2 * most, f"it must have at most {most} episodes (MAX_EPISODES)"
    )
    between_texts = sum(map(len, unescaped.split(b'"')[::2]))
    return from_json(data) if between_texts <= 16 * (most + 1) else None


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise _refusal(reason)


def _refusal(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"this memory cannot be imported: {reason}")
