"""The reader of tool calls, which gives their names and their arguments' JSON as they are written.

transformers' parser gives a call only once it has ended, and ends it at a closing tag even within
a string. This text was written under the grammar, so it can simply be read off in order.
"""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import regex

from ..parts import Part, Stage
from .formats import CALL_ID, CALL_ID_PATTERN, NAME_CHARACTER, TAG, KeyValues
from .layout import Calls
from .tools import Tool, is_raw

Result = TypeVar("Result")
Reading = Generator[Part | None, None, Result]  # None asks for more text


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call. If the response was cut within it, its arguments are not yet valid JSON."""

    name: str
    arguments: str


def calls_in(parts: Iterable[Part]) -> list[ToolCall]:
    found: list[list[str]] = []
    for part in parts:
        if part.kind == "call":
            found.append([part.text])
        elif part.kind == "arguments":
            found[-1].append(part.text)
    return [ToolCall(name, "".join(arguments)) for name, *arguments in found]


class CallReader(Stage):
    """The stage that turns "calls" parts into a "call" part for each name, and its "arguments"."""

    def __init__(self, calls: Calls) -> None:
        self._format = calls.format
        self._tools = {tool.name: tool for tool in calls.tools.allowed}
        self._unread, self._reading = "", self._read()

    def feed(self, part: Part) -> list[Part]:
        if part.kind != "calls":
            return [part]
        self._unread += part.text
        return list(iter(lambda: next(self._reading, None), None))

    def _read(self) -> Iterator[Part | None]:
        form = self._format
        # SentencePiece drops the first space of an output, which may lie in the opening.
        lead: str | None = " ?".join(map(_pattern, form.opening.split(" ")))
        # One character more, so that a call never has the empty arguments that clients read as {}.
        head = f"({NAME_CHARACTER}+)(?!{NAME_CHARACTER}){_pattern(form.before_arguments)}(?=.)"
        while lead:
            name = (yield from self._take(lead + head))[1]
            yield Part("call", name)
            if form.key_values:
                yield from self._key_values(self._tools[name], form.key_values)
            else:
                yield from self._json()
            lead = form.between and _pattern(form.between)

    def _key_values(self, tool: Tool, form: KeyValues) -> Reading[None]:
        ends = "|".join(
            _pattern(end) for end in (self._format.closing, self._format.between) if end
        )
        arguments, before, comma = tool.arguments, form.first, ""
        yield Part("arguments", "{")
        while key := (yield from self._take(rf"(?={ends})|{_pattern(before)}([\w.-]+)(?=[^\w.-])"))[
            1
        ]:
            yield Part("arguments", f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            if is_raw(arguments[key], form):
                yield from self._take(_pattern(form.string.opening))
                yield from self._raw_string(form.string.closing)
            else:
                yield from self._take(_pattern(form.value.opening))
                yield from self._json()
                yield from self._take(_pattern(form.value.closing))
            before, comma = form.separator, ", "
        yield Part("arguments", "}")

    def _take(self, pattern: str) -> Reading[re.Match[str]]:
        while not (found := re.match(pattern, self._unread, re.S)):
            yield None
        self._unread = self._unread[found.end() :]
        return found

    def _json(self) -> Reading[None]:
        """Pass one JSON value on."""
        depth, in_string, escaped, ended = 0, False, False, False
        while not ended:
            length = 0
            for character in self._unread:
                if in_string:
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                    ended = not (in_string or depth)
                elif character in '"[{':
                    in_string, depth = character == '"', depth + (character != '"')
                elif depth:
                    depth -= character in "]}"
                    ended = not depth
                elif not (character.isalnum() or character in "+-."):
                    ended = True  # a number or a word ends only with what follows it
                    break
                length += 1
                if ended:
                    break
            yield from self._give(length, self._unread[:length], ended)

    def _raw_string(self, closing: str) -> Reading[None]:
        """Pass bare text on as a JSON string. White space before its closing tag is optional."""
        tagged = closing.lstrip()
        tag = found[0] if (found := TAG.match(tagged)) else tagged
        end = regex.compile(
            f"(?:{regex.escape(closing.removesuffix(tagged))})?(?={regex.escape(tag)})"
        )
        yield Part("arguments", '"')
        ended = False
        while not ended:
            place = end.search(self._unread, partial=True)
            length = place.start() if place else len(self._unread)
            ended = bool(place and not place.partial)
            text = json.dumps(self._unread[:length], ensure_ascii=False)[1:-1]
            yield from self._give(length, text + '"' * ended, ended)
        yield from self._take(rf"\s*{_pattern(tagged)}")

    def _give(self, length: int, text: str, ended: bool) -> Reading[None]:
        """Give `text` for the next `length` characters, and unless the value has ended, wait."""
        self._unread = self._unread[length:]
        if text:
            yield Part("arguments", text)
        if not ended:
            yield None


def _pattern(literal: str) -> str:
    return CALL_ID_PATTERN.join(map(re.escape, literal.split(CALL_ID)))
