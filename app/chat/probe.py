"""The probes that learn a model's `ChatFormat` and the end of its turn, so that no flag is needed.

The chat template is given made-up calls, and what it writes around them is the call format. The
checkpoint's `response_template`, if it has one, says the rest.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from ..grammar.lark import TAG
from ..grammar.values import NOT_IN_BARE_KEY, Notation
from ..text.tokenizer import Tokenizer, any_of
from .formats import (
    CALL_ID,
    CDATA,
    PLAIN,
    CallFormat,
    ChatFormat,
    Delimiters,
    KeyValues,
    json_between,
)
from .tools import NAME_CHARACTER

_USUAL_REASONING = (Delimiters("<think>", "</think>"), Delimiters("[THINK]", "[/THINK]"))
_NAMES, _ID = ("probe_one", "probe_two"), "probeid00"
_ARGUMENTS = {"key_a": "text_a", "key_b": 7391, "key_c": 8402}  # sorted, as some templates do
_AS_JSON = r"\s*".join(map(re.escape, re.findall(r'"\w+"|\d+|\S', json.dumps(_ARGUMENTS))))
_PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
        for key, value in _ARGUMENTS.items()
    },
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A.", "parameters": _PARAMETERS}}
    for n in _NAMES
]

_SPELLED = r"<[^<>\s]{1,40}>"
_ASKED = {"role": "user", "content": "§"}
_ANSWERED = {"role": "assistant", "content": "¤"}
_REASONED = _ANSWERED | {"reasoning_content": "¶", "thinking": "¶"}


def probe_format(tokenizer: Tokenizer, end_tokens: Collection[int]) -> ChatFormat:
    pretrained = tokenizer.pretrained
    if not pretrained.chat_template:
        return ChatFormat()
    declared = getattr(pretrained, "response_template", None)
    fields = (declared or pretrained.init_kwargs.get("response_template") or {}).get("fields", {})
    ends = [text for token in end_tokens if (text := tokenizer.token_text(token))]
    reasoning = _reasoning(fields, f"{pretrained.chat_template} {pretrained.get_added_vocab()}")
    template = _Template(pretrained, ends, reasoning)
    listing, learned = template.render() or "", _call_format(template)
    lists_tools = _NAMES[0] in listing
    calls = learned or _declared_calls(fields.get("tool_calls", {}))
    if calls is None and lists_tools and PLAIN.opening.removesuffix('"') in listing:
        calls = PLAIN  # it describes that format, though it does not write it
    return ChatFormat(
        reasoning,
        _answer(fields.get("content", {}), ends),
        calls,
        lists_tools,
        shows_calls=learned is not None,
        short_ids=learned is not None and not template.calls([{}], f"call_{_ID}"),
    )


def _literal(field: Mapping[str, Any], side: str) -> str:
    """One side's delimiter in a `response_template`; empty unless it is a fixed text."""
    if text := field.get(side):
        return str(text if isinstance(text, str) else text[0]).strip()
    pattern = re.sub(r"\\[sn][*+?]?", "", field.get(f"{side}_pattern", ""))
    fixed = re.fullmatch(r"(\\\W|[^\\()\[\]{}|*+?.^$])*", pattern)
    return re.sub(r"\\(.)", r"\1", pattern).strip() if fixed else ""


def _reasoning(fields: Mapping[str, Any], known_text: str) -> Delimiters | None:
    for name in ("reasoning_content", "reasoning", "thinking"):
        opening, closing = (_literal(fields.get(name, {}), side) for side in ("open", "close"))
        if opening and closing:
            return Delimiters(opening, closing)
    known_text += str(fields)
    return next((usual for usual in _USUAL_REASONING if usual.closing in known_text), None)


def _answer(field: Mapping[str, Any], ends: Sequence[str]) -> Delimiters | None:
    opening, closing = _literal(field, "open"), _literal(field, "close")
    return Delimiters(opening, "" if closing in ends else closing) if opening else None


def _declared_calls(field: Mapping[str, Any]) -> CallFormat | None:
    opening, closing = _literal(field, "open"), _literal(field, "close")
    whole_call = field.get("content") == "json" and not field.get("transform_each")
    return json_between(opening, closing) if opening and closing and whole_call else None


class _Template:
    """A chat template under the probe."""

    def __init__(self, pretrained: Any, ends: Sequence[str], reasoning: Delimiters | None) -> None:
        self._pretrained, self.ends, self._reasoning = pretrained, ends, reasoning
        self._answered = self.render({"role": "assistant", "content": "¤"}) or ""

    def render(self, *replies: dict[str, Any]) -> str | None:
        messages = [{"role": "user", "content": "Hello."}, *replies]
        try:
            return str(self._pretrained.apply_chat_template(messages, _TOOLS, tokenize=False))
        except Exception:  # a template may raise anything
            return None

    def calls(self, arguments: Sequence[Mapping[str, Any]], call_id: str = _ID) -> str:
        """What the model would write for a call with each of these; empty if it cannot."""
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
            for name, each in zip(_NAMES, arguments, strict=False)
        ]
        text = self.render({"role": "assistant", "content": "", "tool_calls": calls}) or ""
        before, _, after = self._answered.rpartition("¤")
        text = text.removeprefix(_shared_start(text, before))
        text = text.removesuffix(_shared_end(text, after))
        if self._reasoning:
            text = text.rpartition(self._reasoning.closing)[2]
        for end in self.ends:
            text = text.partition(end)[0]
        return text.replace(call_id, CALL_ID).strip()


def _call_format(template: _Template) -> CallFormat | None:
    one, two = template.calls([_ARGUMENTS]), template.calls([_ARGUMENTS, _ARGUMENTS])
    if not (form := _json_format(one, two) or _key_value_format(one, two, template.calls([{}]))):
        return None
    told_from_text = form.tag or (
        form.opening and CALL_ID not in form.opening + form.before_arguments
    )
    name_ends = not re.match(NAME_CHARACTER, form.before_arguments)
    named_once = _NAMES[0] not in form.before_arguments + form.closing
    if not (told_from_text and name_ends and named_once):
        return None
    return replace(form, key_values=form.key_values and _with_habits(form.key_values, template))


def _with_habits(form: KeyValues, template: _Template) -> KeyValues:
    """The format, with what the template does to values other than plain words and numbers."""
    odd = template.calls([{"key_c": None, "key_b": True, "key_a": ["text_a", False]}])
    marked = template.calls([{"key_a": "a'b\"c<d"}])
    is_tag = TAG.fullmatch(form.quote) is not None
    notation = Notation(
        loose=True,
        python=form.quote == "'" or re.search("None|True|False|'text_a'", odd) is not None,
        quote=form.quote if is_tag else "",
        sorts=odd.find("key_a") < odd.find("key_c"),
    )
    unescaped = form.quote in ("'", '"') and "a'b\"c" in marked
    return replace(
        form, notation=notation, escapes_quotes=not unescaped, cdata=CDATA.opening in marked
    )


def _json_format(one: str, two: str) -> CallFormat | None:
    if not (found := re.fullmatch(f"(.*?){_NAMES[0]}(.*?){_AS_JSON}(.*)", one, re.S)):
        return None
    opening, before, closing = found.groups()
    between = re.search(f"{_AS_JSON}(.*?){_NAMES[1]}", two, re.S)
    return CallFormat(opening, before, between[1] if between else None, closing)


def _key_value_format(one: str, two: str, empty: str) -> CallFormat | None:
    marks = [_NAMES[0], *(str(each) for pair in _ARGUMENTS.items() for each in pair)]
    if not (found := re.fullmatch(f"(.*?){'(.*?)'.join(marks)}(.*)", one, re.S)):
        return None
    opening, to_key, string_opening, after_string, value_opening, after_value, _, to_end = (
        found.groups()
    )
    # What follows a value starts with its closing, whether another key comes or not.
    value_closing = _shared_start(after_value, to_end)
    separator, closing = after_value[len(value_closing) :], to_end[len(value_closing) :]
    before = empty.partition(_NAMES[0])[2].removesuffix(closing)
    if not (closing and to_key.startswith(before) and after_string.endswith(separator)):
        return None
    if not all(re.match(f"[{NOT_IN_BARE_KEY}]", each) for each in (string_opening, value_opening)):
        return None  # the end of a key could not be told
    between = re.search(f"{marks[-1]}{re.escape(value_closing)}(.*?){_NAMES[1]}", two, re.S)
    key_values = KeyValues(
        to_key[len(before) :],
        separator,
        Delimiters(value_opening, value_closing),
        Delimiters(string_opening, after_string.removesuffix(separator)),
    )
    return CallFormat(opening, before, between[1] if between else None, closing, key_values)


def _atoms(text: str) -> list[str]:
    """The text's tags, and its other characters."""
    return re.findall(f"{TAG.pattern}|.", text, re.S)


def _shared_start(one: str, other: str) -> str:
    return "".join(commonprefix([_atoms(one), _atoms(other)]))  # noqa: RUF071


def _shared_end(one: str, other: str) -> str:
    return "".join(commonprefix([_atoms(one)[::-1], _atoms(other)[::-1]])[::-1])  # noqa: RUF071


@dataclass(frozen=True, slots=True)
class TurnEnd:
    """What ends a turn besides the named end tokens. By default, nothing."""

    token: int | None = None
    text: str = ""  # of a marker that the vocabulary has no token for


def turn_end(pretrained: Any, named: Collection[int]) -> TurnEnd:
    """Find the marker in what the template writes after a reply."""
    added = [text for text in pretrained.get_added_vocab() if re.match(r"[^\w\s]\S", text)]
    marker = f"{any_of(added)}|{_SPELLED}"

    def markers_after(label: str, *messages: dict[str, str]) -> list[str]:
        run = re.match(rf"(?:\s*(?:{marker}))*", _text_after(label, pretrained, messages))
        return re.findall(marker, run[0]) if run else []

    # The last turn counts first, since an earlier one may end otherwise. Some templates leave the
    # last open, or end a turn only by starting the next.
    run = markers_after("¤", _ASKED, _ANSWERED) or markers_after("¤", _ASKED, _ANSWERED, _ASKED)[:1]
    # One that also closes the reasoning would end a turn before its answer.
    within_turn = _text_after("¶", pretrained, [_ASKED, _REASONED]).rpartition("¤")[0]
    run = [text for text in run if text not in within_turn]
    # What also ends the user's turn ends any. A marker before that closes only the answer.
    run = [text for text in markers_after("§", _ASKED, _ANSWERED)[:1] if text in run] or run
    vocabulary = pretrained.get_vocab()
    if not run or any(vocabulary.get(text) in named for text in run):
        return TurnEnd()
    text = next((each for each in run if each in added), run[0])
    is_token = vocabulary.get(text) in pretrained.encode(text, add_special_tokens=False)
    return TurnEnd(vocabulary[text]) if is_token else TurnEnd(text=text)


def _text_after(label: str, pretrained: Any, messages: Sequence[dict[str, str]]) -> str:
    try:
        text = str(pretrained.apply_chat_template(list(messages), tokenize=False))
    except Exception:  # there is no template, or it raises, which can be anything
        return ""
    return text.partition(label)[2]
