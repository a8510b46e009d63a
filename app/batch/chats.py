"""Conversations as datasets keep them, in OpenAI's form or ShareGPT's, with their tools."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from ..errors import InvalidRequestError

Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_LONGEST_LITERAL = 1 << 20  # characters; Python's parser takes far more memory than JSON's


def parsed(cell: Any) -> Any:
    """The list or object that a table's cell spells, in JSON or as pandas does. Else the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # numpy puts a line break, and no comma, between an array's items.
            literal = ast.literal_eval(cell[:_LONGEST_LITERAL].strip().replace("}\n {", "}, {"))
            return json.loads(json.dumps(literal))
    return cell


def conversation_in(value: Any) -> Messages | None:
    """A field's messages, or None if it is no conversation."""
    if isinstance(value, str) and value.rstrip().endswith("]") and _WRITTEN_OUT.match(value):
        value = parsed(value)
    if not (isinstance(value, list) and value and all(isinstance(t, dict) for t in value)):
        return None
    return [_from_sharegpt(turn) for turn in value] if "from" in value[0] else value


def unanswered(messages: Messages) -> Messages:
    """The conversation without its last reply, which is the answer on record."""
    end = len(messages)
    while end > 1 and messages[end - 1].get("role") == "assistant":
        end -= 1
    return messages[:end]


def with_system(messages: Messages, system: Any) -> Messages:
    if not system or messages[0].get("content") == system:
        return messages
    return [{"role": "system", "content": system}, *messages]


def tools_in(value: Any) -> list[Any]:
    """A field's tools in OpenAI's form. Many datasets list the bare functions."""
    tools = parsed(value)
    if not (isinstance(tools, list) and all(isinstance(parsed(each), dict) for each in tools)):
        raise InvalidRequestError(
            "`tools` must be a list of functions; if it is only data, give --ignore-row-parameters"
        )
    tools = [_without_nulls(parsed(each)) for each in tools]
    return [each if "name" not in each else {"function": each} for each in tools]


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        kept = (key for key in value if value[key] is not None or key in ("const", "default"))
        return {key: _without_nulls(value[key]) for key in kept}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker, said = turn.get("from"), turn.get("value")
    if not isinstance(speaker, str):
        raise InvalidRequestError("each turn of a ShareGPT conversation needs `from` and `value`")
    if speaker == "function_call":
        calls = calls if isinstance(calls := parsed(said), list) else [calls]
        return {"role": "assistant", "tool_calls": [{"function": call} for call in calls]}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": said}
