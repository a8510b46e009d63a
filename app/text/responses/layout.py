"""The layout of one prompt's response: which parts it can have, and what marks them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ..lark import escaped
from .formats import PLAIN, UNTAGGED, CallFormat, ChatFormat, Delimiters
from .tools import Toolbox

LEADING_SPACE = " \n"  # what may come before the reasoning, or before calls that lead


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
    return Layout(reasoning, is_open, answer, calls)
