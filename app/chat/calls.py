"""The reader of tool calls, which gives their names and their arguments' JSON as they are written.

transformers' parser gives a call only once it has ended, and ends it at a closing tag even within
a string. This text was written under the grammar, so it can simply be read off in order.
"""

import json
import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import regex

from ..grammar.lark import escaped, first_tag
from ..grammar.shapes import Shape
from ..grammar.strings import ANY_STRING
from ..grammar.values import BARE_KEY, NOT_IN_BARE_KEY, Notation
from ..text.transcript import Part, Stage
from .formats import CDATA, Calls, KeyValues
from .grammar import WORD_OR_NUMBER, fits, without_strings
from .tools import NAME_CHARACTER, FunctionCall, Tool, ToolCall, new_call_id

_MAY_BE_NO_STRING = re.compile(rf"[\[{{]|(?:{WORD_OR_NUMBER}|[A-Za-z-]{{0,4}})\Z")

Result = TypeVar("Result")
Reading = Generator[Part | None, None, Result]  # None asks for more text

_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_HEX = "[0-9A-Fa-f]"
_HIGH, _LOW = (rf"\\u[dD][{third}]{_HEX}{{2}}" for third in ("89abAB", "c-fC-F"))  # surrogates
_CODE = rf"\\(?:x{_HEX}{{2}}|u{_HEX}{{4}}|U{_HEX}{{8}})"
# An escape waits while more digits, or the second half of its surrogate pair, may still come.
_ESCAPE = rf"(?!{_HIGH}(?:\\(?:u{_HEX}{{0,3}})?)?\Z)(?:{_CODE}|\\(?![xuU]{_HEX}*\Z).)"


def calls_in(parts: Iterable[Part]) -> list[ToolCall]:
    """The calls. If the response was cut within one, its arguments are not yet valid JSON."""
    found: list[list[str]] = []
    for part in parts:
        if part.kind == "call":
            found.append([part.text])
        elif part.kind == "arguments":
            found[-1].append(part.text)
    functions = (FunctionCall(name=name, arguments="".join(pieces)) for name, *pieces in found)
    return [ToolCall(id=new_call_id(), type="function", function=each) for each in functions]


class CallReader(Stage):
    """The stage that turns "calls" parts into a "call" part for each name, and its "arguments"."""

    def __init__(self, calls: Calls) -> None:
        self._format = calls.format
        self._tools = {tool.name: tool for tool in calls.tools.allowed}
        self._text, self._reading = ValueReader(calls.format.notation), self._read()

    def feed(self, part: Part) -> list[Part]:
        if part.kind != "calls":
            return [part]
        self._text.unread += part.text
        return list(iter(lambda: next(self._reading, None), None))

    def _read(self) -> Iterator[Part | None]:
        form, text = self._format, self._text
        # SentencePiece drops the first space of an output, which may lie in the opening.
        lead: str | None = form.pattern(form.opening).replace(" ", " ?")
        # One character more, so that a call never has the empty arguments that clients read as {}.
        head = f"({NAME_CHARACTER}+)(?!{NAME_CHARACTER}){form.pattern(form.before_arguments)}"
        head += "(?=.)" if form.key_values else r"(?=\s*\S)"
        # `Afterword` lets a blank line through between two calls' tags.
        between = form.between and form.pattern(form.between).replace(escaped(">\n<"), r">\n+<")
        while lead:
            name = (yield from text.take(lead + head))[1]
            yield Part("call", name)
            if form.key_values:
                yield from self._key_values(self._tools[name], form.key_values)
            else:
                yield from text.value()
            lead = between

    def _key_values(self, tool: Tool, form: KeyValues) -> Reading[None]:
        assert tool.shape
        (arguments,), text, pattern = tool.shape.objects, self._text, self._format.pattern
        ends = "|".join(pattern(end) for end in (self._format.closing, self._format.between) if end)
        before, whole_key = form.first, f"({BARE_KEY})(?=[{NOT_IN_BARE_KEY}])"
        written = yield from text.open(is_object=True)
        while key := (yield from text.take(f"(?={ends})|{pattern(before)}{whole_key}"))[1]:
            yield from text.begin_member(written, key)
            shape = arguments.declared.get(key) or arguments.other
            assert shape
            yield from self._value(shape, form)
            before = form.separator
        yield from text.close(written)

    def _value(self, shape: Shape, form: KeyValues) -> Reading[None]:
        text = self._text
        openings = [form.value.opening, *[form.string.opening] * form.bare]
        opening = (yield from text.take("|".join(map(re.escape, openings))))[0]
        is_bare = form.bare and shape.strings and opening == form.string.opening
        if is_bare and (form.string != form.value or (yield from self._is_string(shape, form))):
            yield from self._bare_string(form)
        else:
            yield from text.value(self._format.after_unescaped_string)
            yield from text.take(re.escape(form.value.closing))

    def _is_string(self, shape: Shape, form: KeyValues) -> Reading[bool]:
        """Whether bare text is a string. It is, unless the schema takes it as some other value."""
        if not (others := without_strings(shape)):
            return True
        text, end, length = self._text, raw_end(form.string.closing), 0
        brackets = ("[",) * bool(shape.arrays) + ("{",) * bool(shape.objects)
        while True:
            if text.unread.startswith(brackets) and ANY_STRING not in shape.strings:
                return False  # the grammar lets no string start so
            place = end.search(text.unread, length, partial=True)
            length = place.start() if place else len(text.unread)
            may_be_other = _MAY_BE_NO_STRING.match(text.unread, 0, length)
            if not may_be_other or (may_be_other[0] in ("[", "{") and not brackets):
                return True
            if place and not place.partial:
                if not fits(text.unread[:length], others, form.notation):
                    return True
                # Any other value has the closing in full.
                space = form.value.closing.removesuffix(form.value.closing.lstrip())
                text.unread = text.unread[:length] + space + text.unread[place.end() :]
                return False
            yield None

    def _bare_string(self, form: KeyValues) -> Reading[None]:
        text, padding = self._text, ""
        while form.cdata and CDATA.opening.startswith(text.unread):
            yield None
        if form.cdata and text.unread.startswith(CDATA.opening):
            text.unread, padding = text.unread.removeprefix(CDATA.opening), CDATA.closing
        yield from text.raw_string(form.string.closing, padding)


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
    """The inside of a string of JSON or of Python, as JSON. An invalid escape is plain text."""

    def respelled(found: re.Match[str]) -> str:
        escape = found[0]
        if re.fullmatch(rf'\\["\\bfnrt]|{_HIGH}{_LOW}', escape):
            return escape
        if len(escape) > 2 and ((code := int(escape[2:], 16)) < 0xD800 or 0xDFFF < code < 0x110000):
            return escape if escape[1] == "u" else json.dumps(chr(code))[1:-1]
        return "'" if escape == r"\'" else _within_quotes(escape)

    return re.sub(rf'{_HIGH}{_LOW}|{_CODE}|\\.|["\x00-\x1f]', respelled, text, flags=re.S)
