"""What a caller hands to the service, and what it gets back.

A *call* has one or more prompts. Each becomes a `Request`, which the engine runs as a *job*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..contracts import FinishReason, Floats
from ..telemetry.latency import CallRecord, JobRecord
from ..text.chat import Conversation
from ..text.responses.calls import ToolCall
from ..text.transcript import Piece
from .parameters import Parameters

Prompt = str | list[int] | Conversation | Floats  # text, token ids, a chat, or [tokens, hidden]


@dataclass(frozen=True, slots=True)
class Dialect:
    """The points on which protocols disagree. The defaults are TGI's."""

    defaults: Mapping[str, Any] | None = None  # for a causal model, in place of the backend's
    logprobs: Literal["final", "raw"] = "final"
    keeps_stop_string: bool = True
    add_special_tokens: bool = True
    extra_end_tokens: Sequence[int] = ()
    greedy_copies: bool = False  # several greedy sequences are allowed, alike as they are
    unstreamable: Literal["samples", "beams"] | None = None  # when several are to be returned
    echoes: bool = False  # the default of `return_full_text`
    streams_prefill: bool = False  # a stream can start with the scored prompt
    warnings: Sequence[str] = ()  # about the protocol's own fields


@dataclass(frozen=True, slots=True)
class Call:
    """What one caller asks for at once."""

    prompts: Sequence[Prompt]
    parameters: Parameters
    stream: bool = False
    dialect: Dialect = Dialect()
    record: CallRecord = field(default_factory=CallRecord)
    owner: str = ""  # the API key's name; owners share no cached prefix and no stored data


@dataclass(frozen=True, slots=True)
class Answer:
    """One finished sequence."""

    index: int
    text: str
    pieces: Sequence[Piece]
    score: float
    finish_reason: FinishReason
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


@dataclass(frozen=True, slots=True)
class MemoryReport:
    """What a memory gave to one prompt, and whether it learned from it."""

    memory_id: str | None
    update_rule: str
    written: bool
    episodes: Sequence[str]


@dataclass(frozen=True, slots=True)
class DocumentPart:
    """One part of a text that was split, with its output."""

    start: int
    end: int
    source: str
    text: str
    finish_reason: FinishReason
    warnings: Sequence[str]


@dataclass(frozen=True, slots=True)
class Reply:
    """The result of one prompt."""

    answers: Sequence[Answer]  # best first
    prefill: Sequence[Piece]
    parameters: Parameters  # with the defaults filled in
    seed: int | None
    record: JobRecord
    memory: MemoryReport | None = None
    warnings: Sequence[str] = ()  # what was lost or not enforced
    parts: Sequence[DocumentPart] = ()  # with `split`

    @property
    def size(self) -> int:
        """How many tokens there are to write out."""
        pieces = len(self.prefill) + sum(len(answer.pieces) for answer in self.answers)
        return pieces * (1 + (self.parameters.top_n_tokens or 0))


@dataclass(frozen=True, slots=True)
class Delta:
    """One streamed token."""

    index: int  # of the sequence
    piece: Piece
    finish_reason: FinishReason | None  # on a sequence's last piece


@dataclass(frozen=True, slots=True)
class Update:
    """News of one prompt. `deltas` come only when streaming, and `reply` comes with the last."""

    prompt: int
    deltas: Sequence[Delta]
    reply: Reply | None
    prefill: Sequence[Piece] = ()  # when streaming, with the first
