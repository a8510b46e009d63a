"""A row's prompt: from a column or a template, or a conversation as datasets keep them."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...errors import InvalidRequestError
from .rows import OBVIOUS_COLUMNS, PICTURE_DATA, PLACEHOLDER, BatchJob, DatasetRow, Shown, named

_WHOLE_PROMPTS = OBVIOUS_COLUMNS[: OBVIOUS_COLUMNS.index("input")]

Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_LONGEST_LITERAL = 1 << 20  # characters; Python's parser takes far more memory than JSON's


@dataclass(frozen=True, slots=True)
class RowPrompt:
    """A row's `inputs`, and where they came from."""

    inputs: Any
    origin: str
    prefix: str | None = ""  # the start of a template, if that ends with its only field
    warning: str | None = None
    turn: str | None = None  # the row's text, if that was made a user's turn


def is_openai_request(row: DatasetRow, job: BatchJob) -> bool:
    fields = row.fields
    return "custom_id" in fields and isinstance(fields.get("body"), dict) and not job.asked_columns


def prompt_of(
    row: DatasetRow, job: BatchJob, chats: bool = False, continues: bool = False
) -> RowPrompt:
    """A row's prompt.

    With `chats`, text becomes a user's turn. With `continues`, a conversation keeps its last reply.
    """
    fields = row.fields
    system = None if job.ignore_row_parameters or job.template else _system(fields)
    if not (job.column or job.template) and _is_alpaca(fields):
        return RowPrompt(_from_alpaca(fields, system, chats), "Alpaca's instruction and input")
    value: Any
    if job.template:
        value, prefix = _from_template(fields, job.template)
        origin, messages = "the template", None
    else:
        name = _prompt_column(row, job)
        value, prefix, origin = fields.get(name), "", f"the column {name!r}"
        system = None if value is system else system
        messages = conversation_in(value)
        value = value if isinstance(value, list | dict) else _as_text(value, name)
    if job.earlier and not (messages and "from" in parsed(value)[0]):  # only ShareGPT's was cut
        return RowPrompt(messages or value, origin, prefix)
    turn = value if chats and not messages and isinstance(value, str) and value.strip() else None
    messages = [{"role": "user", "content": turn}] if turn else messages
    origin += ", with the row's `system`" if system else ""
    if not messages:
        unread = "The row's `system` was not read, since its prompt is not sent as a conversation."
        return RowPrompt(value, origin, prefix, unread if system else None)
    messages = with_system(messages if continues else unanswered(messages), system)
    return RowPrompt(messages, origin, prefix, turn=turn)


def row_parameters(row: DatasetRow, job: BatchJob) -> dict[str, Any]:
    """A row's `parameters`, over its `tools` and what goes with those."""
    if job.ignore_row_parameters:
        return {}
    own = parsed(given_in(row.fields, "parameters"))
    if not isinstance(own, dict | None):
        raise InvalidRequestError(
            "`parameters` must be a JSON object; if it is only data, give --ignore-row-parameters"
        )
    listed = None if job.template or job.earlier else given_in(row.fields, "tools", "functions")
    if not (tools := listed and tools_in(listed)):
        return own or {}
    beside = {name: given_in(row.fields, name) for name in ("tool_choice", "parallel_tool_calls")}
    return {"tools": tools} | {name: parsed(each) for name, each in beside.items()} | (own or {})


def given_in(fields: dict[str, Any], *names: str) -> Any:
    """A field's value, or None if it is absent, empty or pandas' NaN."""
    value = fields.get(named(fields, names) or "")
    return None if value != value or (isinstance(value, str) and not value.strip()) else value


def _system(fields: dict[str, Any]) -> Any:
    names = "system", "system_prompt", "system_message"
    return (
        parts
        if isinstance(parts := given_in(fields, *names), list | None)
        else _text(fields, *names)
    )


def _prompt_column(row: DatasetRow, job: BatchJob) -> str:
    if job.column:
        name = named(row.fields, [job.column])
    else:
        others = (*row.passed_over, job.picture_column_in(row.fields))
        usual = [name for name in row.fields if name not in others]
        name = named(usual, OBVIOUS_COLUMNS) or row.text_column
    if name not in row.fields:
        raise no_column(row.fields, job.column)
    return name


def no_column(
    fields: dict[str, Any], column: str | None, flags: str = "--column or --template"
) -> InvalidRequestError:
    problem = f"there is no column {column!r}" if column else "no column is obviously the prompt"
    among = ", ".join(map(repr, list(fields)[:20]))
    return InvalidRequestError(f"{problem}; choose with {flags} among {among}")


def _as_text(value: Any, name: str) -> str:
    """A cell's text. pandas writes a missing value as NaN, which is not equal to itself."""
    if isinstance(value, Shown) and value.fault:
        raise InvalidRequestError(f"the cell in the column {name!r} has {value.fault}")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)


def _text(fields: dict[str, Any], *names: str) -> str:
    name = named(fields, names) or ""
    return _as_text(fields.get(name), name)


def _from_template(fields: dict[str, Any], template: str) -> tuple[str, str | None]:
    """The filled template, and what of it is apart as a prefix."""
    parts, values, at = [], [], 0
    for found in PLACEHOLDER.finditer(template):
        if found[1] and not named(fields, [found[1]]):
            raise no_column(fields, found[1])
        text = _text(fields, found[1]) if found[1] else found[0][0]
        values += [text] if found[1] else []
        parts += [template[at : found.start()], text]
        at = found.end()
    if values and not any(map(str.strip, values)):  # refused as an empty cell is
        return "", ""
    if len(values) == 1 and at == len(template) and parts[-1] is values[0]:
        return values[0], "".join(parts[:-1])
    return "".join(parts) + template[at:], None


def _is_alpaca(fields: dict[str, Any]) -> bool:
    """Dolly's rows are alike, with `context` and `response`."""
    beside = named(fields, ("input", "context", "output", "response"))
    return bool(named(fields, ["instruction"]) and beside and not named(fields, _WHOLE_PROMPTS))


def _from_alpaca(fields: dict[str, Any], system: Any, chats: bool) -> Any:
    texts = _text(fields, "instruction"), _text(fields, "input", "context")
    request = "\n\n".join(text for text in texts if text.strip())
    history = parsed(given_in(fields, "history")) or []
    if not (isinstance(history, list) and all(isinstance(h, list) for h in history)):
        raise InvalidRequestError("`history` must be a list of pairs of a question and its answer")
    if not request or not (chats or history):
        return request and "\n\n".join(filter(None, (_as_text(system, "system"), request)))
    turns = [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=False)]
    said = [{"role": role, "content": text} for role, text in (*turns, ("user", request))]
    return with_system(said, system)


def parsed(cell: Any) -> Any:
    """The list or object that a table's cell spells, in JSON or as pandas does. Else the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            longest = _LONGEST_LITERAL + sum(map(len, PICTURE_DATA.findall(cell)))
            # numpy puts a line break, and no comma, between an array's items.
            literal = ast.literal_eval(cell[:longest].strip().replace("}\n {", "}, {"))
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
