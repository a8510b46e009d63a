"""What a caller hands to the service.

A *call* has one or more prompts. Each becomes a `Request`, which the engine runs as a *job*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..chat import Conversation
from ..contracts import Floats
from ..telemetry.latency import CallRecord
from ..text.segments import Segment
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
    # Refused in a stream, if several are to be returned. TGI's frames do not say whose they are.
    unstreamable: Literal["samples", "beams"] = "samples"
    echoes: bool = False  # the default of `return_full_text`
    streams_prefill: bool = False  # a stream can start with the scored prompt
    limit_yields: bool = False  # `max_new_tokens` is lowered to what fits, and never refused
    reasoning_budget: int | None = None  # tokens, after which the reasoning is closed
    warnings: Sequence[str] = ()  # about the protocol's own fields


@dataclass(slots=True)
class Call:
    """What one caller asks for at once."""

    prompts: Sequence[Prompt]
    parameters: Parameters
    stream: bool = False
    dialect: Dialect = field(default_factory=Dialect)
    record: CallRecord = field(default_factory=CallRecord)
    owner: str = ""  # the API key's name; owners share no cached prefix and no stored data
    user: str = ""  # the person for whom the caller asks, as OpenAI's `user` names one
    segments: Sequence[Segment] = ()  # the prompts with their marks, where a file's format has any
