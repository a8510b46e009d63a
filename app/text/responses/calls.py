"""The reader of tool calls, which gives their names and their arguments' JSON as they are written.

transformers' parser gives a call only once it has ended, and ends it at a closing tag even within
a string. This text was written under the grammar, so it can simply be read off in order.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..parts import Part, Stage
from ..shapes import Shape
from ..strings import ANY_STRING
from ..values import BARE_KEY, NOT_IN_BARE_KEY
from .arguments import WORD_OR_NUMBER, fits, without_strings
from .formats import CDATA, NAME_CHARACTER, KeyValues
from .layout import Calls
from .reading import Reading, ValueReader, raw_end
from .tools import Tool

_MAY_BE_NO_STRING = re.compile(rf"[\[{{]|(?:{WORD_OR_NUMBER}|[A-Za-z-]{{0,4}})\Z")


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
        while lead:
            name = (yield from text.take(lead + head))[1]
            yield Part("call", name)
            if form.key_values:
                yield from self._key_values(self._tools[name], form.key_values)
            else:
                yield from text.value()
            lead = form.between and form.pattern(form.between)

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
