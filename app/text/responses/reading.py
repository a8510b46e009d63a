"""The reader of values in any `Notation`, which gives their JSON as they are written."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TypeVar

import regex

from ..lark import first_tag
from ..parts import Part
from ..values import Notation

Result = TypeVar("Result")
Reading = Generator[Part | None, None, Result]  # None asks for more text

_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_HEX = "[0-9A-Fa-f]"
# The last choice waits while one of the others may still come of it.
_ESCAPE = rf"\\(?:x{_HEX}{{2}}|u{_HEX}{{4}}|U{_HEX}{{8}}|(?![xuU]{_HEX}*\Z).)"


@dataclass(slots=True)
class Container:
    """An array or an object that is being read."""

    is_object: bool
    dropped: bool = False
    keys: set[str | int] = field(default_factory=set)


class ValueReader:
    """The text that has come, and the ways to read on in it. It was written under the grammar."""

    def __init__(self, notation: Notation) -> None:
        self.unread, self._quote = "", notation.quote
        self._dropping = False

    def take(self, pattern: str) -> Reading[re.Match[str]]:
        while not (found := re.match(pattern, self.unread, re.S)):
            yield None
        self.unread = self.unread[found.end() :]
        return found

    def open(self, is_object: bool) -> Reading[Container]:
        yield from self._give("{" if is_object else "[")
        return Container(is_object, self._dropping)

    def begin_member(self, container: Container, key: str | int) -> Reading[None]:
        """A key that comes again is dropped. Only a declared one can be ruled out by a grammar."""
        self._dropping = container.dropped or key in container.keys
        name = f"{json.dumps(key, ensure_ascii=False)}: " if container.is_object else ""
        yield from self._give(", " * bool(container.keys) + name)
        container.keys.add(key)

    def close(self, container: Container) -> Reading[None]:
        self._dropping = container.dropped
        yield from self._give("}" if container.is_object else "]")

    def value(self, after_string: str = "") -> Reading[None]:
        """Pass one value on. If it is a string, a quote ends it only before `after_string`'s."""
        stack: list[Container] = []
        while True:
            if bracket := (yield from self.take(r"\s*(?:([\[{])|(?=\S))"))[1]:
                stack.append((yield from self.open(bracket == "{")))
            else:
                yield from self._scalar("" if stack else after_string)
            while stack and (yield from self.take(r"\s*(?:([\]}])|,|(?=\S))"))[1]:
                yield from self.close(stack.pop())
            if not stack:
                return
            inner = stack[-1]
            key = (yield from self._key()) if inner.is_object else len(inner.keys)
            yield from self.begin_member(inner, key)

    def raw_string(self, closing: str, padding: str = "") -> Reading[None]:
        """Pass bare text on as a string, up to its closing. `padding` may come before that."""
        end, ended = raw_end(closing, padding), False
        yield from self._give('"')
        while not ended:
            place = end.search(self.unread, partial=True)
            length = place.start() if place else len(self.unread)
            ended = bool(place and not place.partial)
            text, self.unread = self.unread[:length], self.unread[length:]
            yield from self._give(_within_quotes(text) + '"' * ended)
            if not ended:
                yield None
        yield from self.take(rf"(?:{re.escape(padding)})?\s*{re.escape(closing.lstrip())}")

    def _scalar(self, after_string: str) -> Reading[None]:
        # A number or a word ends only with what follows it.
        tag = re.escape(self._quote) or "(?!)"
        start = (yield from self.take(rf"""["']|{tag}|[\w+.-]+(?=[^\w+.-])"""))[0]
        if start == self._quote:
            yield from self.raw_string(start)
        elif start in "\"'":
            yield from self._quoted_string(start, re.escape(after_string))
        else:
            yield from self._give(_PYTHON_WORDS.get(start, start))

    def _quoted_string(self, quote: str, after: str) -> Reading[None]:
        inner, end = (f"{quote}(?=[^{after}])", f"(?=[{after}])") if after else ("(?!)", "")
        piece = rf"((?:[^{quote}\\]+|{_ESCAPE}|{inner})+)|{quote}{end}"
        yield from self._give('"')
        while text := (yield from self.take(piece))[1]:
            yield from self._give(_with_json_escapes(text))
        yield from self._give('"')

    def _key(self) -> Reading[str]:
        found = yield from self.take(r"""\s*(?:(["'])((?:\\.|[^\\])*?)\1|([^\s"'][^:]*)):""")
        return found[3] or str(json.loads(f'"{_with_json_escapes(found[2])}"'))

    def _give(self, text: str) -> Reading[None]:
        if text and not self._dropping:
            yield Part("arguments", text)


def raw_end(closing: str, padding: str = "") -> regex.Pattern[str]:
    """The end of a bare string. White space before its closing tag is optional."""
    tagged = closing.lstrip()
    before = regex.escape(padding + closing.removesuffix(tagged))
    return regex.compile(f"(?:{before})?(?={regex.escape(first_tag(tagged))})")


def _within_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _with_json_escapes(text: str) -> str:
    """The inside of a string of JSON or of Python, as JSON. An unknown escape is plain text."""

    def respelled(found: re.Match[str]) -> str:
        escape = found[0]
        if re.fullmatch(rf'\\(["\\bfnrt]|u{_HEX}{{4}})', escape):
            return escape
        if len(escape) > 2 and (code := int(escape[2:], 16)) < 0x110000:
            return json.dumps(chr(code))[1:-1]
        return "'" if escape == r"\'" else _within_quotes(escape)

    escapes = rf"\\(?:x{_HEX}{{2}}|u{_HEX}{{4}}|U{_HEX}{{8}}|.)"
    return re.sub(rf'{escapes}|["\x00-\x1f]', respelled, text, flags=re.S)
