"""The grammar of a whole response: free reasoning, then an answer or calls, as its layout says."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from ..grammar.compiler import GrammarSource
from ..grammar.lark import NOTHING, Lark, escaped, lacking, quoted
from ..grammar.shapes import Shape
from ..grammar.strings import ANY_STRING
from ..grammar.values import BARE_KEY, GAP, Notation, Punctuation, Values, json_grammar, none_of
from .formats import (
    CALL_ANNOUNCEMENT,
    CONTENT_TYPE,
    LEADING_SPACE,
    CallFormat,
    Calls,
    Channels,
    KeyValues,
    Layout,
)
from .tools import Tool

_SPACE = f"[{json.dumps(LEADING_SPACE)[1:-1]}]"
# Small models fill any white space that they are allowed, so only free text has no limit on it.
_ANY_GAP, _SHORT_GAP, _NEWLINES = f"/{_SPACE}*/", f"/{_SPACE}{{0,2}}/", r"/\n{0,2}/"

WORD_OR_NUMBER = r"null|true|false|None|True|False|-?[0-9][0-9.eE+\-]*"


def response_grammar(
    layout: Layout, answer: GrammarSource | None, markers: Mapping[str, int], drops_space: bool
) -> GrammarSource:
    """The grammar for a layout that has calls, or whose answer has a grammar of its own.

    `markers` has the tokens that llguidance does not count as text.
    """
    lark, calls = Lark(markers), layout.calls
    if channels := layout.channels:
        start = _messages(lark, layout, channels, answer)
    else:
        start = _regions(lark, layout, answer, drops_space)
    tools = calls.tools.allowed if calls else ()
    notes = [f"{note}, of `{tool.name}`" for tool in tools for note in tool.unenforced]
    notes += answer.unenforced if answer else ()
    return GrammarSource(lark.text(start), False, tuple(notes), "tools" if calls else "grammar")


def _regions(
    lark: Lark, layout: Layout, answer: GrammarSource | None, drops_space: bool
) -> list[str]:
    """The forms of a response in one piece."""
    calls = layout.calls
    required = bool(calls and calls.tools.required)
    gap = _SHORT_GAP if answer or required else _ANY_GAP
    opening = lark.literal(layout.answer.opening) if layout.answer else ""
    closing = layout.answer.closing if layout.answer else ""
    choices = []
    if calls:  # its spellings differ only around the arguments
        arguments = [*map(Arguments(lark, calls.format).of, calls.tools.allowed)]
        choices = [_calls(lark, each, arguments, gap) for each in calls.spellings]
    space = ""
    if answer and not required:
        space = '" "' if drops_space and not (answer.is_json or opening) else ""
        lead = _SHORT_GAP if answer.is_json or opening else ""
        opening += f" {_NEWLINES}" if opening else ""
        choices.append(f"{lead} {opening} {lark.embed(answer.text)} ({lark.literal(closing)})?")
    elif not required:
        text = lark.rule(["TEXT", lark.text_through(closing)]) if closing else "TEXT"
        choices.append(f"{_SHORT_GAP if opening else ''} {opening} {text}")
    rest = lark.rule(choices)
    start = [f"{space} {rest}"]
    if reasoning := layout.reasoning:
        newlines = _NEWLINES if answer and not answer.is_json else ""
        ended = f"{lark.text_through(reasoning.closing)} {newlines} {rest}"
        start.append(f"{lark.leading(gap, reasoning.opening)} {ended}")
        start = [ended] if layout.reasoning_is_open else start
    return start


def _messages(
    lark: Lark, layout: Layout, channels: Channels, answer: GrammarSource | None
) -> list[str]:
    """The forms of a response in channels: some free messages, and then the answer or calls."""
    calls, addressed = layout.calls, layout.addressed_calls
    required = bool(calls and calls.tools.required)
    is_free, boundary = not (answer or required), lark.literal(channels.boundary)
    spoken, earlier = [channels.answer], ""
    if is_free:
        spoken += [channels.remarks] * bool(channels.remarks)
        earlier = f"({_header(lark, channels, [channels.reasoning, *spoken])} TEXT {boundary})*"
    elif layout.reasoning:
        earlier = f"({_header(lark, channels, [channels.reasoning])} TEXT {boundary})?"
    last, body = [_addressed(lark, channels, addressed)] if addressed else [], []
    if not (addressed and required):
        body = [
            lark.rule(_regions(lark, Layout(calls=None if addressed else calls), answer, False))
        ]
        last.append(f"{_header(lark, channels, spoken)} {body[0]}")
    whole = f"{earlier} {lark.rule(last)}"
    if not layout.open_header:
        return [whole]
    if layout.open_header == channels.header(channels.reasoning):
        return [f"TEXT {boundary} {whole}"]
    return [*body, f"TEXT {boundary} {whole}"] if is_free else body or [f"{boundary} {whole}"]


def _header(lark: Lark, channels: Channels, names: Sequence[str]) -> str:
    return f"{_channel(lark, channels, names)} {_header_end(lark, channels)}"


def _channel(lark: Lark, channels: Channels, names: Sequence[str]) -> str:
    return lark.rule(lark.literal(channels.name + name) for name in names)


def _header_end(lark: Lark, channels: Channels) -> str:
    """The type of the content, if the model names one, and the tag before that content."""
    marks = ['" "', *[f'" "? {lark.literal(CONTENT_TYPE)}'] * (CONTENT_TYPE in lark.markers)]
    return f'({lark.rule(marks)} "json")? {lark.literal(channels.body)}'


def _addressed(lark: Lark, channels: Channels, calls: Calls) -> str:
    """Calls as messages. The tool can be named before the channel, or after it."""
    form, arguments = calls.format, Arguments(lark, calls.format)
    channel = _channel(lark, channels, [channels.remarks, channels.reasoning])
    rest = lark.rule([f"{channel}? {_header_end(lark, channels)}"])
    named = lark.rule(
        f"{quoted(f' {form.opening}{tool.name}')} {rest} {arguments.of(tool)}"
        for tool in calls.tools.allowed
    )
    call, several = f"{channel}? {named}", calls.tools.parallel and form.between
    return f"{call} ({lark.literal(channels.boundary)} {call})*" if several else call


def _calls(lark: Lark, calls: Calls, arguments: Sequence[str], gap: str) -> str:
    form, tools = calls.format, calls.tools.allowed

    def spelled(text: str) -> str:
        return lark.literal(text, form.pattern)

    heads = [spelled(tool.name + form.before_arguments) for tool in tools]
    call = lark.rule(f"{h} {a}" for h, a in zip(heads, arguments, strict=True))
    if form.tag:
        opened = lark.leading(gap, form.tag) if calls.lead else lark.text_through(form.tag)
        first = [f"{opened} {spelled(form.opening.removeprefix(form.tag))} {call}"]
    else:
        # A trigger ends as soon as it can, and so before any white space that it may end with.
        space = f"/{GAP}/" if form.pattern(form.before_arguments).endswith(GAP) else ""
        triggers = [lark.leading(gap, each, form.pattern) for each in calls.triggers]
        first = [f"{t} {space} {a}" for t, a in zip(triggers, arguments, strict=True)]
        if CALL_ANNOUNCEMENT in lark.markers:
            first.append(f"{spelled(CALL_ANNOUNCEMENT + form.opening)} {call}")
    between = calls.tools.parallel and form.between
    more = f"({spelled(between)} {call})*" if between else ""
    # Some templates end the turn on a new line. That must not force another call.
    closing = lark.rule(spelled(form.closing + end) for end in ("", "\n"))
    return f"{lark.rule(first)} {more} {closing}"


class Arguments:
    """The writer of tools' arguments, in one format, into one grammar."""

    def __init__(self, lark: Lark, form: CallFormat) -> None:
        self._lark, self._form, self._values = lark, form, Values(lark, form.notation)

    def of(self, tool: Tool) -> str:
        if not tool.shape:
            return self._lark.embed(json_grammar(tool.schema, self._form.notation, tool.strict))
        if not (form := self._form.key_values):
            return self._values.of(tool.shape)
        (arguments,), lark = tool.shape.objects, self._lark

        def other_keys(_: Sequence[str]) -> list[str]:
            return [lark.lexeme(" & ".join([f"/{BARE_KEY}/", *none_of(list(arguments.declared))]))]

        def value(shape: Shape) -> str:
            return lark.rule(self._bare(shape, form) if form.bare else self._quoted(shape, form))

        marks = Punctuation(lark.literal(form.first), lark.literal(form.separator), NOTHING)
        return self._values.members(arguments, marks, quoted, other_keys, value)

    def _between(self, form: KeyValues, value: str) -> str:
        opening, closing = map(self._lark.literal, (form.value.opening, form.value.closing))
        return f"{opening} {value} {closing}"

    def _bare(self, shape: Shape, form: KeyValues) -> list[str]:
        """A value in a format that writes a string as it is."""
        if not shape.strings:
            return [self._between(form, self._values.of(shape))]
        choices, rivals = [], []
        if others := without_strings(shape):
            choices.append(self._between(form, self._values.of(others)))
        if others and form.string == form.value:  # the lexer could not go back to read them
            rivals = [f"({WORD_OR_NUMBER}){escaped(form.value.closing[0])}"]
            rivals += [r"\["] * bool(shape.arrays) + [r"\{"] * bool(shape.objects)
        string = self._values.raw(shape.strings, form.string.closing, "|".join(rivals))
        return [*choices, f"{self._lark.literal(form.string.opening)} {string}"]

    def _quoted(self, shape: Shape, form: KeyValues) -> list[str]:
        """A value in a format that puts a string in quotes."""
        choices = [self._values.of(shape)]
        if ends := escaped(self._form.after_unescaped_string):
            q = form.quote
            if ANY_STRING in shape.strings:
                choices.append(rf"/{q}({q}*\\(?s:.)|[^{q}\\]|{q}+[^{q}\\{ends}])*{q}+/")
            for each in (each for each in shape.strings if each != ANY_STRING):
                within = f"{each.expression} & " + lacking(rf"/\\|{q}[{ends}]/")
                choices.append(self._lark.lexeme(f"{quoted(q)} ({within}) {quoted(q)}"))
        return [self._between(form, self._lark.rule(choices))]


def without_strings(shape: Shape) -> Shape | None:
    others = replace(shape, strings=[])
    return None if others.is_empty else others


def fits(text: str, shape: Shape, notation: Notation) -> bool:
    """Whether a text is a value of a shape, which must be part of a grammar that has compiled."""
    lark = Lark({})
    grammar = lark.text([Values(lark, notation).of(shape)])
    matcher = LLMatcher(_bytes_as_tokens(), grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")
