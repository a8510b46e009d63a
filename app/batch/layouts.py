"""Layouts: how a row's fields make its prompt, by a column, a template, Alpaca's or ShareGPT's."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidRequestError
from .job import PLACEHOLDER, BatchJob
from .rows import OBVIOUS_COLUMNS, Row, named

_WHOLE_PROMPTS = OBVIOUS_COLUMNS[: OBVIOUS_COLUMNS.index("input")]
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")


@dataclass(frozen=True, slots=True)
class RowPrompt:
    """A row's `inputs`, and where they came from."""

    inputs: Any
    origin: str
    prefix: str | None = ""  # the start of a template, if that ends with its only field


def is_openai_request(row: Row, job: BatchJob) -> bool:
    fields = row.fields
    return "custom_id" in fields and isinstance(fields.get("body"), dict) and not job.asked_columns


def prompt_of(row: Row, job: BatchJob, chats: bool = True) -> RowPrompt:
    """`chats` says whether the model has a chat template."""
    fields = row.fields
    if job.template:
        return _from_template(fields, job.template)
    if not job.column and _is_alpaca(fields):
        return RowPrompt(_from_alpaca(fields, chats), "Alpaca's instruction and input")
    name = named(fields, [job.column] if job.column else OBVIOUS_COLUMNS)
    if not (name or job.column):
        possible = [key for key, value in fields.items() if isinstance(value, str | list)]
        name = row.text_column or (possible[0] if len(possible) == 1 else None)
    if name is None:
        raise _no_column(fields, job.column)
    value = fields.get(name, "")
    if isinstance(value, str) and re.match(r'\s*\[\s*\{.*?"(role|from)"', value, re.DOTALL):
        with suppress(ValueError, RecursionError):  # a conversation in a table's cell
            value = json.loads(value)
    if isinstance(value, list) and value and isinstance(value[0], dict) and "from" in value[0]:
        return RowPrompt(_from_sharegpt(value, _text(fields, "system")), f"ShareGPT's {name!r}")
    is_json = isinstance(value, list | dict)
    return RowPrompt(value if is_json else _as_text(value), f"the column {name!r}")


def row_parameters(row: Row, job: BatchJob) -> dict[str, Any]:
    own = None if job.ignore_row_parameters else row.fields.get("parameters")
    if isinstance(own, str):
        with suppress(ValueError, RecursionError):
            own = json.loads(own.strip() or "{}")
    if not isinstance(own, dict | None):
        raise InvalidRequestError(
            "`parameters` must be a JSON object; if it is only data, give --ignore-row-parameters"
        )
    return own or {}


def _no_column(fields: dict[str, Any], column: str | None) -> InvalidRequestError:
    problem = f"there is no column {column!r}" if column else "no column is obviously the prompt"
    among = ", ".join(map(repr, list(fields)[:20]))
    return InvalidRequestError(f"{problem}; choose with --column or --template among {among}")


def _as_text(value: Any) -> str:
    """A cell's text. pandas writes a missing value as NaN, which is not equal to itself."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)


def _text(fields: dict[str, Any], *names: str) -> str:
    return _as_text(fields.get(named(fields, names) or ""))


def _from_template(fields: dict[str, Any], template: str) -> RowPrompt:
    parts, values, at = [], [], 0
    for found in PLACEHOLDER.finditer(template):
        if found[1] and not named(fields, [found[1]]):
            raise _no_column(fields, found[1])
        text = _text(fields, found[1]) if found[1] else found[0][0]
        values += [text] if found[1] else []
        parts += [template[at : found.start()], text]
        at = found.end()
    origin = "the template"
    if not any(map(str.strip, values)):  # refused as an empty cell is
        return RowPrompt("", origin)
    if len(values) == 1 and at == len(template) and parts[-1] is values[0]:
        return RowPrompt(values[0], origin, prefix="".join(parts[:-1]))
    return RowPrompt("".join(parts) + template[at:], origin, prefix=None)


def _is_alpaca(fields: dict[str, Any]) -> bool:
    """Dolly's rows are alike, with `context` and `response`."""
    beside = named(fields, ("input", "context", "output", "response"))
    return bool(named(fields, ["instruction"]) and beside and not named(fields, _WHOLE_PROMPTS))


def _from_alpaca(fields: dict[str, Any], chats: bool) -> Any:
    texts = _text(fields, "instruction"), _text(fields, "input", "context")
    request, system = "\n\n".join(text for text in texts if text.strip()), _text(fields, "system")
    history = fields.get("history") or []
    if not (isinstance(history, list) and all(isinstance(h, list) for h in history)):
        raise InvalidRequestError("`history` must be a list of pairs of a question and its answer")
    if not request or not (chats or history):
        return request and "\n\n".join(filter(None, (system, request)))
    turns = [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=False)]
    return _messages([*turns, ("user", request)], system)


def _from_sharegpt(turns: list[Any], system: str) -> Any:
    """The conversation up to its last question, since what follows is the answer on record."""
    if not all(isinstance(turn, dict) and isinstance(turn.get("from"), str) for turn in turns):
        raise InvalidRequestError("each turn of a ShareGPT conversation needs `from` and `value`")
    said = [(_SHAREGPT_ROLES.get(turn["from"], turn["from"]), turn.get("value")) for turn in turns]
    while len(said) > 1 and said[-1][0] == "assistant":
        said.pop()
    return _messages(said, "" if said[0][0] == "system" else system)


def _messages(turns: list[tuple[str, Any]], system: str) -> list[dict[str, Any]]:
    opening = [("system", system)] if system.strip() else []
    return [{"role": role, "content": content} for role, content in opening + turns]
