"""Tools, earlier calls and their results, in a form that the chat template has a place for.

Most templates show no ids, only an order, so results are first paired with their calls.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, repeat
from typing import Any

from ..errors import InvalidRequestError
from ..text.tokenizer import unescaped
from .formats import CALL_ID_PATTERN, PLAIN, CallFormat, ChatFormat

# Small models are led by every word of these. `benchmarks/agents.py` measures a change.
_LISTING = """\
You have access to these functions:
<tools>
{definitions}
</tools>

If a function can help with the request, call it, and write no other text. Use exactly this form:
{example}
If the request is about several things, write a call for each, one after another, in the same \
reply. You will then be given the results.

Answer everything else yourself, in words: greetings, thanks, general questions and writing."""
# What follows results. The more it invites another call, the more often the last one is repeated.
_ANSWER = "Now answer my question in a sentence, using this result."
_ANSWER_FIRST = f"{_ANSWER} Call another function only if you need more."
_ANSWER_OR_CALL = (
    "Now use this result to answer my request in words, unless you need another function first."
)
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")

Turn = dict[str, Any]  # a message, as a chat template takes it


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
    turns = paired(turns)
    if own.calls and own_format_fits and (own.lists_tools or not own.calls.key_values):
        if own.shows_calls:
            shown = _with_short_ids(turns) if own.short_ids else list(turns)
            shown = [*map(_with_text_as_reasoning, shown)] if own.text_joins_reasoning else shown
            shown = shown if own.calls.between else _with_one_call_a_turn(shown)
        else:
            shown = _with_calls_as_text(turns, own.calls)
        if own.lists_tools:
            yield Presentation(shown, tools or None, own.calls)
            if (worded := [*map(_in_words, tools)]) != tools:
                yield Presentation(shown, worded, own.calls)
        else:
            yield Presentation(_with_listing(shown, tools, own.calls), None, own.calls)
    plain = _with_calls_as_text(_with_results_as_text(turns, tools), PLAIN)
    yield Presentation(_with_listing(plain, tools, PLAIN), None, PLAIN)


def _in_words(tool: Turn) -> Turn:
    """A tool for a template that adds its description, and the default of a choice, to a string."""

    def with_default_as_text(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if not is_choice or isinstance(default := schema.get("default", ""), str):
            return schema
        return schema | {"default": json.dumps(default, ensure_ascii=False)}

    function = {"description": ""} | tool["function"]
    if isinstance(properties := function.get("parameters", {}).get("properties"), dict):
        properties = {key: with_default_as_text(each) for key, each in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _with_text_as_reasoning(turn: Turn) -> Turn:
    """A turn of calls, with what it said before them at the end of its reasoning."""
    if not ("tool_calls" in turn and turn["content"]):
        return turn
    thought = next((f"{turn[key]}\n\n" for key in _REASONING_KEYS if turn.get(key)), "")
    return turn | {"content": ""} | dict.fromkeys(_REASONING_KEYS, thought + turn["content"])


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


def _with_results_as_text(turns: Sequence[Turn], tools: Sequence[Any]) -> list[Turn]:
    """Each run of results as one message from the user, with no tags, which a model would echo."""
    written: list[Turn] = []
    names = {tool["function"]["name"] for tool in tools}
    made: set[tuple[str, str]] = set()  # the calls since the user last spoke
    unused = names
    for are_results, group in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        run = list(group)
        if not are_results:
            written += run
            if any(turn["role"] == "user" for turn in run):
                made, unused = set(), names
            continue
        calls = [_called(call) for turn in written[-1:] for call in turn.get("tool_calls", ())]
        labels = [f"{name} for {arguments}" if calls[1:] else name for name, arguments in calls]
        texts = [
            f"The result of {label} is:\n{result['content']}"
            for result, label in zip(run, chain(labels, repeat("a function")), strict=False)
        ]
        unused = unused - {name for name, _ in calls}
        if not names or (calls and made.issuperset(calls)):
            texts.append(_ANSWER)
        else:
            texts.append(_ANSWER_OR_CALL if unused else _ANSWER_FIRST)
        made.update(calls)
        written.append({"role": "user", "content": "\n\n".join(texts)})
    return written


def _called(call: Turn) -> tuple[str, str]:
    return call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)


def _with_one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Parallel calls as a turn each, with its result after it."""
    written: list[Turn] = []
    waiting: list[Turn] = []  # turns of one call, whose results have not come
    for turn in turns:
        due = 1 if turn["role"] == "tool" else len(waiting)
        written += waiting[:due]
        del waiting[:due]
        if len(calls := turn.get("tool_calls", ())) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls]
            waiting[0] = turn | {"tool_calls": calls[:1]}  # with the text and the reasoning
        else:
            written.append(turn)
    return [*written, *waiting]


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


@dataclass(slots=True)
class _Round:
    """A turn, with the results of its calls."""

    turn: Turn
    results: dict[int, list[Turn]] = field(default_factory=dict)  # by the call's place
    unmatched: list[Turn] = field(default_factory=list)  # that follow it, and name no call

    def turns(self) -> list[Turn]:
        if not (calls := self.turn.get("tool_calls")):
            return [self.turn, *self.unmatched]
        waiting = {place: call for place, call in enumerate(calls) if place not in self.results}
        spare = self.unmatched[len(waiting) :]
        for result in self.unmatched:
            if result.get("tool_call_id") and len(calls) > 1 and all(c.get("id") for c in calls):
                raise InvalidRequestError.about(
                    "{inputs} has a result whose `tool_call_id`, {id!r}, is that of no call",
                    id=unescaped(result["tool_call_id"])[:64],
                )
        for result in self.unmatched[: len(waiting)]:
            # With no id, it answers the first call of its name, or else the first.
            named = (p for p, c in waiting.items() if c["function"]["name"] == result.get("name"))
            place = next(named, min(waiting))
            self.results[place] = [result]
            del waiting[place]
        if len({call.get("id") for call in calls}) < len(calls):  # a template may pair them by id
            calls = [call | {"id": f"call_{place}"} for place, call in enumerate(calls)]
            waiting = {place: calls[place] for place in waiting}
        answered = sorted(self.results)
        # Calls with no result go last, where they shift no other's.
        ordered = [*(calls[place] for place in answered), *waiting.values()]
        results = [_as_one(self.results[place], calls[place]) for place in answered]
        return [self.turn | {"tool_calls": ordered}, *results, *spare]


def paired(turns: Sequence[Turn]) -> list[Turn]:
    """The turns, with those results after each that answer its calls, one each and in order."""
    rounds: list[_Round] = []
    leading: list[Turn] = []
    # Some clients number their calls afresh in each turn, or give all of them one id.
    places: dict[str, tuple[_Round, list[int]]] = {}
    for turn in turns:
        if turn["role"] != "tool":
            rounds.append(own := _Round(turn))
            by_id: dict[str, list[int]] = {}
            for place, call in enumerate(turn.get("tool_calls", ())):
                by_id.setdefault(call.get("id"), []).append(place)
            places |= {key: (own, found) for key, found in by_id.items() if key}
        elif turn.get("tool_call_id") in places:
            own, found = places[turn["tool_call_id"]]
            own.results.setdefault(found.pop(0) if found[1:] else found[0], []).append(turn)
        else:
            (rounds[-1].unmatched if rounds else leading).append(turn)
    return [*leading, *(turn for each in rounds for turn in each.turns())]


def _as_one(results: Sequence[Turn], call: Turn) -> Turn:
    content = "\n".join(result["content"] for result in results)
    return (
        results[0] | {"content": content} | ({"tool_call_id": call["id"]} if "id" in call else {})
    )
