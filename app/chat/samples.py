"""The made-up conversations that the probes give a chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from .history import Turn

NAMES, ID = ("probe_one", "probe_two"), "probeid00"
ARGUMENTS = {"key_a": "text_a", "key_b": 7391, "key_c": 8402}  # sorted, as some templates do
_PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
        for key, value in ARGUMENTS.items()
    },
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A.", "parameters": _PARAMETERS}}
    for n in NAMES
]

ASKED = {"role": "user", "content": "§"}
ANSWERED = {"role": "assistant", "content": "¤"}
THOUGHT = {"reasoning_content": "¶", "thinking": "¶"}
RESULT = {"role": "tool", "tool_call_id": ID, "content": "‡"}


def calling(arguments: Sequence[Mapping[str, Any]], call_id: str = ID) -> Turn:
    """A reply that has a call with each of these."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
        for name, each in zip(NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def written(pretrained: Any, *turns: Turn, tools: Sequence[Any] | None = None) -> str:
    """What the template writes for these turns; empty if it cannot."""
    try:
        return str(pretrained.apply_chat_template(list(turns), tools, tokenize=False))
    except Exception:  # there is no template, or it raises, which can be anything
        return ""
