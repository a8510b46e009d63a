"""The probes that learn a model's `ChatFormat`, so that no flag is needed.

The chat template is given made-up calls, and what it writes around them is the call format. The
checkpoint's `response_template`, if it has one, says the rest.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from ..grammar.lark import TAG
from ..grammar.values import NOT_IN_BARE_KEY, Notation
from ..text.tokenizer import Tokenizer
from .effort import reasoning_variables
from .formats import (
    CALL_ID,
    CDATA,
    PLAIN,
    PYTHONIC,
    CallFormat,
    Channels,
    ChatFormat,
    Delimiters,
    KeyValues,
    json_between,
)
from .history import Turn
from .samples import ANSWERED, ARGUMENTS, ASKED, ID, NAMES, RESULT, THOUGHT, TOOLS, calling, written
from .tools import NAME_CHARACTER

_USUAL_REASONING = (
    Delimiters("<think>", "</think>"),
    Delimiters("[THINK]", "[/THINK]"),
    Delimiters("<|channel>thought", "<channel|>"),
)
_AS_JSON = r"\s*".join(map(re.escape, re.findall(r'"\w+"|\d+|\S', json.dumps(ARGUMENTS))))


def probe_format(tokenizer: Tokenizer, end_tokens: Collection[int]) -> ChatFormat:
    pretrained = tokenizer.pretrained
    if not pretrained.chat_template:
        return ChatFormat()
    fields, channels = _declared_fields(pretrained), probe_channels(pretrained)
    ends = [text for token in end_tokens if (text := tokenizer.token_text(token))]
    reasoning = None if channels else probe_reasoning(pretrained)
    template = _Template(pretrained, ends, reasoning)
    if channels:
        reasoning = Delimiters(channels.header(channels.reasoning), channels.end)
    listing, learned = template.render(), _call_format(template)
    lists_tools, added = NAMES[0] in listing, pretrained.get_added_vocab()
    calls = learned or _declared_calls(fields.get("tool_calls", {}))
    if calls is None and lists_tools:
        calls = _implied_calls(listing, added)
    return ChatFormat(
        reasoning,
        None if channels else _answer(fields.get("content", {}), ends),
        calls,
        lists_tools,
        shows_calls=learned is not None,
        short_ids=learned is not None and not template.calls([{}], f"call_{ID}"),
        text_joins_reasoning=_text_joins_reasoning(template),
        channels=channels and _with_calls(channels, learned),
        hides_delimiters=bool(reasoning and added.get(reasoning.closing) in tokenizer.special),
        reasoning_variables=reasoning_variables(str(pretrained.chat_template), channels),
    )


def probe_reasoning(pretrained: Any) -> Delimiters | None:
    fields = _declared_fields(pretrained)
    for name in ("reasoning_content", "reasoning", "thinking"):
        opening, closing = (_literal(fields.get(name, {}), side) for side in ("open", "close"))
        if opening and closing:
            return Delimiters(opening, closing)
    known_text = f"{pretrained.chat_template} {pretrained.get_added_vocab()} {fields}"
    return next((usual for usual in _USUAL_REASONING if usual.closing in known_text), None)


def probe_channels(pretrained: Any) -> Channels | None:
    """Found where the reasoning and the answer have headers that differ only in a name."""
    tag, text = f"(?:{TAG.pattern})", written(pretrained, ASKED, ANSWERED | THOUGHT)
    found = re.search(rf"({tag})(\w+)({tag})¶({tag})({tag}\w*)\1(?!\2)(\w+)\3¤", text)
    if not found or not {*TAG.findall(found[0])} <= pretrained.get_added_vocab().keys():
        return None
    name, reasoning, body, end, restart, answer = found.groups()
    return Channels(name, body, end, restart, reasoning, answer)


def _with_calls(channels: Channels, form: CallFormat | None) -> Channels:
    """The channels, with this format if it names the tool in a header, and JSON follows."""
    header = rf"{re.escape(channels.name)}(\w+).*{re.escape(channels.body)}"
    if not form or form.tag or form.key_values:
        return channels
    found = re.fullmatch(header, form.before_arguments)
    return replace(channels, remarks=found[1], calls=form) if found else channels


def _declared_fields(pretrained: Any) -> Mapping[str, Any]:
    declared = getattr(pretrained, "response_template", None)
    declared = declared or pretrained.init_kwargs.get("response_template") or {}
    return dict(declared.get("fields", {}))


def _literal(field: Mapping[str, Any], side: str) -> str:
    """One side's delimiter in a `response_template`; empty unless it is a fixed text."""
    if text := field.get(side):
        return str(text if isinstance(text, str) else text[0]).strip()
    pattern = re.sub(r"\\[sn][*+?]?", "", field.get(f"{side}_pattern", ""))
    fixed = re.fullmatch(r"(\\\W|[^\\()\[\]{}|*+?.^$])*", pattern)
    return re.sub(r"\\(.)", r"\1", pattern).strip() if fixed else ""


def _answer(field: Mapping[str, Any], ends: Sequence[str]) -> Delimiters | None:
    opening, closing = _literal(field, "open"), _literal(field, "close")
    return Delimiters(opening, "" if closing in ends else closing) if opening else None


def _declared_calls(field: Mapping[str, Any]) -> CallFormat | None:
    opening, closing = _literal(field, "open"), _literal(field, "close")
    whole_call = field.get("content") == "json" and not field.get("transform_each")
    return json_between(opening, closing) if opening and closing and whole_call else None


def _implied_calls(listing: str, added: Collection[str]) -> CallFormat | None:
    """For a template that writes no calls: the format that it describes, or has the tokens for."""
    if PLAIN.opening.removesuffix('"') in listing:
        return PLAIN
    return PYTHONIC if PYTHONIC.tag in added else None


class _Template:
    """A chat template under the probe."""

    def __init__(self, pretrained: Any, ends: Sequence[str], reasoning: Delimiters | None) -> None:
        self._pretrained, self.ends, self._reasoning = pretrained, ends, reasoning
        self._answered = self.render(ANSWERED)

    def render(self, *replies: Turn) -> str:
        return written(self._pretrained, ASKED, *replies, tools=TOOLS)

    def calls(self, arguments: Sequence[Mapping[str, Any]], call_id: str = ID) -> str:
        """What the model would write for a call with each of these; empty if it cannot."""
        text = self.render(calling(arguments, call_id))
        before, _, after = self._answered.rpartition("¤")
        text = text.removeprefix(_shared_start(text, before))
        text = text.removesuffix(_shared_end(text, after))
        if self._reasoning:
            text = text.rpartition(self._reasoning.closing)[2]
        for end in self.ends:
            text = text.partition(end)[0]
        return text.replace(call_id, CALL_ID).strip()


def _text_joins_reasoning(template: _Template) -> bool:
    """gpt-oss's template refuses text beside reasoning. Gemma 4's takes it for the turn's end."""
    reply = calling([ARGUMENTS]) | THOUGHT
    both = template.render(reply | ANSWERED, RESULT)
    return "¶" in template.render(reply, RESULT) and (not both or "¤" in both.partition("‡")[2])


def _call_format(template: _Template) -> CallFormat | None:
    one, two = template.calls([ARGUMENTS]), template.calls([ARGUMENTS, ARGUMENTS])
    if not (form := _json_format(one, two) or _key_value_format(one, two, template.calls([{}]))):
        return None
    told_from_text = form.tag or (
        form.opening and CALL_ID not in form.opening + form.before_arguments
    )
    name_ends = not re.match(NAME_CHARACTER, form.before_arguments)
    named_once = NAMES[0] not in form.before_arguments + form.closing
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
    if not (found := re.fullmatch(f"(.*?){NAMES[0]}(.*?){_AS_JSON}(.*)", one, re.S)):
        return None
    opening, before, closing = found.groups()
    between = re.search(f"{_AS_JSON}(.*?){NAMES[1]}", two, re.S)
    return CallFormat(opening, before, between[1] if between else None, closing)


def _key_value_format(one: str, two: str, empty: str) -> CallFormat | None:
    marks = [NAMES[0], *(str(each) for pair in ARGUMENTS.items() for each in pair)]
    if not (found := re.fullmatch(f"(.*?){'(.*?)'.join(marks)}(.*)", one, re.S)):
        return None
    opening, to_key, string_opening, after_string, value_opening, after_value, _, to_end = (
        found.groups()
    )
    # What follows a value starts with its closing, whether another key comes or not.
    value_closing = _shared_start(after_value, to_end)
    separator, closing = after_value[len(value_closing) :], to_end[len(value_closing) :]
    before = empty.partition(NAMES[0])[2].removesuffix(closing)
    if not (closing and to_key.startswith(before) and after_string.endswith(separator)):
        return None
    if not all(re.match(f"[{NOT_IN_BARE_KEY}]", each) for each in (string_opening, value_opening)):
        return None  # the end of a key could not be told
    between = re.search(f"{marks[-1]}{re.escape(value_closing)}(.*?){NAMES[1]}", two, re.S)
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
