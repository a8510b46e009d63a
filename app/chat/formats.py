"""The ways in which models write reasoning and tool calls, and one response's layout in them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ..grammar.lark import TAG, escaped, first_tag
from ..grammar.values import GAP, Notation
from .tools import Toolbox

CALL_ID = "\0"  # stands in a format for an id that the model makes up
CALL_ID_PATTERN = "[A-Za-z0-9]{9}"  # Mistral's templates take no other
CALL_ANNOUNCEMENT = "<|python_tag|>"  # Llama 3.1 may write it first, though its template does not
CONTENT_TYPE = "<|constrain|>"  # gpt-oss writes it before `json` in a header, and its template not
_JSON = Notation(loose=True)

LEADING_SPACE = " \n"  # what may come before the reasoning, or before calls that lead


@dataclass(frozen=True, slots=True)
class Delimiters:
    """The text before a region, and after it."""

    opening: str
    closing: str

    @property
    def is_channel(self) -> bool:
        """Whether the opening is a tag and then a name, as in `<|channel>thought`."""
        return re.match(rf"(?:{TAG.pattern})\w", self.opening) is not None


CDATA = Delimiters("<![CDATA[", "]]>")


@dataclass(frozen=True, slots=True)
class KeyValues:
    """Arguments that are written one by one, as in `<parameter=KEY>VALUE</parameter>`."""

    first: str  # before the first key
    separator: str  # before each other key
    value: Delimiters  # the opening follows the key
    string: Delimiters  # the same for a string, with its quotes if it has any
    notation: Notation = _JSON
    escapes_quotes: bool = True  # within a string that has them around it
    cdata: bool = False  # a bare string may be in a CDATA section

    @property
    def quote(self) -> str:
        """What a string has on both sides that other values have not."""
        quote = self.string.opening.removeprefix(self.value.opening)
        return quote if self.string.closing == quote + self.value.closing else ""

    @property
    def bare(self) -> bool:
        """Whether a string is written as it is, up to a closing tag."""
        return not self.quote and TAG.search(self.string.closing) is not None


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls as `opening NAME before_arguments ARGUMENTS (between NAME ...)* closing`."""

    opening: str
    before_arguments: str
    between: str | None  # None if a turn can have only one call
    closing: str
    key_values: KeyValues | None = None  # None if the arguments are a JSON object

    @property
    def tag(self) -> str | None:
        """The tag that starts the calls. Without one, only a reply's start can be a call."""
        found = TAG.match(self.opening)
        return found[0] if found else None

    @property
    def notation(self) -> Notation:
        return self.key_values.notation if self.key_values else _JSON

    @property
    def after_unescaped_string(self) -> str:
        """The characters before which a quote ends its string, if others are left within it."""
        if not (form := self.key_values) or form.escapes_quotes:
            return ""
        ends = (form.separator, self.between or self.closing, self.closing)
        return "".join((form.value.closing + end)[:1] for end in ends)

    def pattern(self, text: str) -> str:
        """What is taken for a piece of the format's text. Models vary the JSON around a call."""
        spell = _as_any_json if self.opening.endswith('"') and not self.key_values else escaped
        pieces = enumerate(re.split(f"({TAG.pattern})", text))
        pattern = "".join(escaped(piece) if place % 2 else spell(piece) for place, piece in pieces)
        return pattern.replace(escaped(CALL_ID), CALL_ID_PATTERN)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """These names and arguments, in a format of JSON or in `PYTHONIC`."""
        written = [name + self.before_arguments + self._spelled(each) for name, each in calls]
        between = self.between or self.closing + self.opening
        return (self.opening + between.join(written) + self.closing).replace(CALL_ID, "a" * 9)

    def _spelled(self, arguments: Any) -> str:
        if not (form := self.key_values):
            return json.dumps(arguments, ensure_ascii=False)
        pairs = (key + form.value.opening + _as_python(value) for key, value in arguments.items())
        return form.separator.join(pairs)


def _as_python(value: Any) -> str:
    is_word = value is None or isinstance(value, bool)
    return repr(value) if is_word else json.dumps(value, ensure_ascii=False)


def _as_any_json(text: str) -> str:
    """A pattern for a piece of JSON with any spacing, and the usual other words for a call."""

    def loosened(found: re.Match[str]) -> str:
        piece = found[0].strip()
        if found["bracket"]:
            return f"{GAP}{escaped(piece)}{GAP}"
        if found["name"]:  # Llama may say what kind of call it is
            return f'(?:"type":{GAP}"function",{GAP})?{piece}'
        if found["arguments"]:
            return '"(?:arguments|parameters)"'
        if found["count"]:  # Command R numbers its calls
            return '"[0-9]{1,4}"'
        return piece + GAP if found["mark"] else escaped(found[0])

    pieces = (
        r'(?P<bracket>\s*[\[\]{}]\s*)|(?P<mark>[,:]\s*)|(?P<name>"name")'
        r'|(?P<arguments>"arguments"|"parameters")|(?P<count>"\d+")|.'
    )
    return re.sub(pieces, loosened, text, flags=re.S)


def json_between(opening: str, closing: str) -> CallFormat:
    """The format in which each call is an object with a name and arguments, between two tags."""
    first, last = opening + '{"name": "', "}" + closing
    return CallFormat(first, '", "arguments": ', f"{last}\n{first}", last)


# Hermes's and Qwen's format. More models know it than any other, so it also serves those with none.
PLAIN = json_between("<tool_call>\n", "\n</tool_call>")
# Small models often leave its tags out.
UNTAGGED = CallFormat('{"name": "', PLAIN.before_arguments, None, "}")
# LFM2's, whose first templates list the tools and have no place for calls.
PYTHONIC = CallFormat(
    "<|tool_call_start|>[",
    "(",
    "), ",
    ")]<|tool_call_end|>",
    KeyValues("", ", ", Delimiters("=", ""), Delimiters('="', '"'), replace(_JSON, python=True)),
)


@dataclass(frozen=True, slots=True)
class Channels:
    """A response as messages, each with a header that names its channel, and a call's its tool.

    gpt-oss's are `<|channel|>analysis<|message|>TEXT<|end|><|start|>assistant<|channel|>final...`.
    """

    name: str  # the tag before a channel's name
    body: str  # the tag that ends a header
    end: str  # the tag that ends a message, though not the turn
    restart: str  # what comes between that and the next header
    reasoning: str  # this and the next two are the names of channels
    answer: str
    remarks: str = ""  # for calls, and for what the user is told before them
    calls: CallFormat | None = None  # as the template spells them

    @property
    def boundary(self) -> str:
        return self.end + self.restart

    @property
    def tags(self) -> list[str]:
        return [self.name, self.body, CONTENT_TYPE, *TAG.findall(self.boundary)]

    def header(self, channel: str) -> str:
        return self.name + channel + self.body


@dataclass(frozen=True, slots=True)
class ChatFormat:
    """What a model's templates say about its responses. By default, nothing."""

    reasoning: Delimiters | None = None
    answer: Delimiters | None = None
    calls: CallFormat | None = None
    lists_tools: bool = False  # the chat template tells the model of its tools
    shows_calls: bool = False  # it writes out the calls of earlier turns
    short_ids: bool = False  # it insists on ids of nine characters
    text_joins_reasoning: bool = False  # it has no other place for the words before a call
    channels: Channels | None = None
    hides_delimiters: bool = False  # the reasoning's are markers, which no text shows
    # Of `enable_thinking` and `reasoning_effort`, those that steer it in their own right.
    reasoning_variables: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Calls:
    """The tool calls that a response can have. They come last."""

    tools: Toolbox
    format: CallFormat
    lead: bool  # no text can come before them
    beside_free_text: bool  # the response could be any text instead

    @property
    def spellings(self) -> list["Calls"]:
        """These calls in each format that is read, so that no call is passed off as an answer."""
        if self.format == PLAIN and self.beside_free_text:
            return [replace(self, format=UNTAGGED, lead=True), self]
        return [self]

    @property
    def triggers(self) -> tuple[str, ...]:
        """The texts after which the response is calls, as the format spells them."""
        form = self.format
        if form.tag:
            return (form.tag,)
        # With the name, so that an answer in JSON is not taken for a call.
        return tuple(
            form.opening + tool.name + form.before_arguments for tool in self.tools.allowed
        )

    @property
    def trigger_pattern(self) -> str:
        """The same in every spelling that is taken."""
        form = self.format
        if form.tag:
            return escaped(form.tag)
        names = "|".join(escaped(tool.name) for tool in self.tools.allowed)
        return f"{form.pattern(form.opening)}(?:{names}){form.pattern(form.before_arguments)}"


@dataclass(frozen=True, slots=True)
class Layout:
    """A response as reasoning, then an answer, then calls. By default it is all answer."""

    reasoning: Delimiters | None = None
    reasoning_is_open: bool = False  # the prompt has begun it
    answer: Delimiters | None = None
    calls: Calls | None = None
    channels: Channels | None = None  # if set, they delimit the reasoning and the answer
    open_header: str = ""  # of the message in a channel that the prompt has begun
    asides: Delimiters | None = None  # of reasoning that can also come within the answer

    @property
    def addressed_calls(self) -> Calls | None:
        """The calls, if each is a message in a channel rather than a part of the answer."""
        is_own = self.calls and self.channels and self.calls.format == self.channels.calls
        return self.calls if is_own else None


@cache
def response_parser() -> Any:
    """transformers' streaming parser, which the Neuron image's version 4.48 lacks."""
    try:
        from transformers.utils.chat_parsing import ResponseParser
    except ImportError:
        return None
    return ResponseParser


def layout_after(prompt: str, begun: str | None, own: ChatFormat, calls: Calls | None) -> Layout:
    """The layout of what follows a prompt. `begun` is the message that it ends within, if any."""
    if channels := own.channels:
        start = first_tag(channels.restart)
        last = (start + prompt.rpartition(start)[2]).removeprefix(channels.restart)
        header, body, _ = last.partition(channels.body)
        opened = header + body if body else ""
        return Layout(own.reasoning, calls=calls, channels=channels, open_header=opened)
    if not response_parser():
        return Layout(calls=calls)
    end, reasoning, answer, is_open = prompt.rstrip(), own.reasoning, own.answer, False
    if reasoning:
        is_open = end.endswith(reasoning.opening) or (
            begun is not None and begun.rfind(reasoning.opening) > begun.rfind(reasoning.closing)
        )
        # A template turns reasoning off by writing an empty one.
        if not is_open and (begun is not None or end.endswith(reasoning.closing)):
            reasoning = None
    if answer and not is_open and (begun is not None or end.endswith(answer.opening)):
        answer = None
    # Gemma 4 may open its channel again at any point, even with reasoning turned off.
    asides = own.reasoning if own.reasoning and own.reasoning.is_channel else None
    return Layout(reasoning, is_open, answer, calls, asides=asides)
