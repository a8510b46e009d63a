"""Tools, earlier calls and their results, in a form that the chat template has a place for."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .formats import CALL_ID_PATTERN, PLAIN, CallFormat, ChatFormat

Turn = dict[str, Any]  # a message, as a chat template takes it

_LISTING = """\
You can call these functions:
{definitions}

When one of them helps with the request, reply with the call alone, in this form:
{example}
You will then be given its result. Otherwise, answer in words."""
# Without this, a small model often repeats the call that it has just made.
_AFTER_RESULTS = "Use this result to answer me, or to take the next step."


@dataclass(frozen=True, slots=True)
class Presentation:
    """One way to put a conversation and its tools to the template."""

    turns: Sequence[Turn]
    tools: Sequence[Any] | None = None  # for the template to list
    calls: CallFormat | None = None  # the format that the model is then to write


def presentations(
    turns: Sequence[Turn], tools: Sequence[Any], own: ChatFormat, own_format_fits: bool
) -> Iterator[Presentation]:
    """The ways to try, best first. The last needs nothing of the template but three roles."""
    if not (tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)):
        yield Presentation(turns)
        return
    if own.calls and own_format_fits and (own.lists_tools or not own.calls.key_values):
        if own.shows_calls:
            shown = _with_short_ids(turns) if own.short_ids else list(turns)
            shown = shown if own.calls.between else _with_one_call_a_turn(shown)
        else:
            shown = _with_calls_as_text(turns, own.calls)
        if own.lists_tools:
            yield Presentation(shown, tools or None, own.calls)
        else:
            yield Presentation(_with_listing(shown, tools, own.calls), None, own.calls)
    plain = _with_results_as_text(_with_calls_as_text(turns, PLAIN))
    yield Presentation(_with_listing(plain, tools, PLAIN), None, PLAIN)


def _with_listing(turns: list[Turn], tools: Sequence[Any], form: CallFormat) -> list[Turn]:
    if not tools:
        return turns
    listing = _LISTING.format(
        definitions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=form.write([("function_name", {"argument_name": "value"})]),
    )
    first, *rest = turns
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{listing}"}, *rest]
    return [{"role": "system", "content": listing}, *turns]


def _with_calls_as_text(turns: Sequence[Turn], form: CallFormat) -> list[Turn]:
    written = [dict(turn) for turn in turns]
    for turn in written:
        if calls := turn.pop("tool_calls", None):
            text = form.write([(c["function"]["name"], c["function"]["arguments"]) for c in calls])
            turn["content"] = f"{turn['content']}\n{text}" if turn["content"] else text
    return written


def _with_results_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Each run of results as one message from the user."""
    written: list[Turn] = []
    results: list[str] = []
    for turn, following in zip(turns, [*turns[1:], {"role": None}], strict=True):
        if turn["role"] != "tool":
            written.append(turn)
            continue
        results.append(f"<tool_response>\n{turn['content']}\n</tool_response>")
        if following["role"] != "tool":
            written.append({"role": "user", "content": "\n".join([*results, _AFTER_RESULTS])})
            results = []
    return written


def _with_one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Parallel calls as a turn each, with its result after it."""
    written: list[Turn] = []
    waiting: list[Turn] = []  # calls whose results have not come

    def add_call(call: Turn) -> None:
        written.append({"role": "assistant", "content": "", "tool_calls": [call]})

    for turn in [*turns, None]:
        if turn and turn["role"] == "tool" and waiting:
            ids = [call.get("id") for call in waiting]
            answered = turn.get("tool_call_id")
            add_call(waiting.pop(ids.index(answered) if answered in ids else 0))
        else:
            while waiting:
                add_call(waiting.pop(0))
        if turn and len(turn.get("tool_calls", ())) > 1:
            waiting = list(turn["tool_calls"])
        elif turn:
            written.append(turn)
    return written


def _with_short_ids(turns: Sequence[Turn]) -> list[Turn]:
    written = [dict(turn) for turn in turns]
    for turn in written:
        if turn["role"] == "tool":
            turn["tool_call_id"] = _short_id(turn.get("tool_call_id"))
        if "tool_calls" in turn:
            turn["tool_calls"] = [c | {"id": _short_id(c.get("id"))} for c in turn["tool_calls"]]
    return written


def _short_id(given: object) -> str:
    if isinstance(given, str) and re.fullmatch(CALL_ID_PATTERN, given):
        return given
    return hashlib.sha256(str(given).encode()).hexdigest()[:9]
