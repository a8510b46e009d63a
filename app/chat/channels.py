"""The stages that read channels. Only tokens count as their tags, so an answer can quote those."""

import re

import regex

from ..grammar.lark import first_tag
from ..text.transcript import Part, PartKind, Stage
from .formats import Delimiters, Layout
from .tools import NAME_CHARACTER

_LONGEST_HEADER = 256  # characters, which is more than a tool's name needs
_RECIPIENT = regex.compile(r"\s*\w+=\S*\s*")  # all that a header can have before its first tag


class ChannelReader(Stage):
    """The stage that drops each header, and gives what follows it as that header says."""

    def __init__(self, layout: Layout) -> None:
        assert layout.channels
        self._channels, self._calls = layout.channels, layout.addressed_calls
        self._sets_apart = layout.reasoning is not None
        self._header, self._has_tag = "", False
        self._kind: PartKind | None = None  # of the message; None within a header
        self._has_given: frozenset[PartKind] = frozenset()
        self._gap = ""  # before the message's first words
        if layout.open_header:
            self._begin(layout.open_header)

    @property
    def holding(self) -> bool:
        return bool(self._header) and not self._has_tag

    def feed(self, part: Part) -> list[Part]:
        channels = self._channels
        if part.kind != "marker":
            return self._words(part.text) if self._kind else self._read_header(part.text)
        if part.text == channels.end:
            self._kind, self._header, self._has_tag = None, "", False
        elif part.text == channels.body and not self._kind:
            return [part, *self._begin(self._header)]
        elif part.text in channels.tags:  # a model may start a message without ending the last
            self._kind, self._header, self._has_tag = None, self._header + part.text, True
        elif self.holding:
            return [*self.finish(), part]
        # A later stage would take the reasoning's markers for its own.
        return [] if self._kind == "reasoning" else [part]

    def finish(self) -> list[Part]:
        return self._without_header() if self.holding else []

    def _read_header(self, text: str) -> list[Part]:
        self._header += text
        is_header = self._has_tag or _RECIPIENT.fullmatch(self._header, partial=True)
        return [] if is_header and len(self._header) <= _LONGEST_HEADER else self._without_header()

    def _without_header(self) -> list[Part]:
        """What was held is an answer, from a model that keeps to no channel."""
        text = re.sub("|".join(map(re.escape, self._channels.tags)), "", self._header)
        return [*self._begin(""), *self._words(text)]

    def _begin(self, header: str) -> list[Part]:
        channels, self._header, self._has_tag = self._channels, "", False
        form = self._calls and self._calls.format
        if form and (name := re.search(f"{re.escape(form.opening)}({NAME_CHARACTER}+)", header)):
            # In the template's own spelling, which is the one that the next stage reads.
            lead = form.between if "calls" in self._has_given and form.between else form.opening
            self._kind, self._gap = "calls", ""
            return self._words(lead + name[1] + form.before_arguments)
        channel = header.rpartition(channels.name)[2].strip()
        # What is addressed to a tool that the request lacks is not meant for the user either.
        is_private = channel.startswith(channels.reasoning) or "=" in header
        is_reasoning = is_private and not channel.startswith(channels.answer)
        self._kind = "reasoning" if is_reasoning and self._sets_apart else "text"
        self._gap = "\n\n" * (self._kind in self._has_given)
        return []

    def _words(self, text: str) -> list[Part]:
        if not (text and self._kind):
            return []
        gap, self._gap = self._gap, ""
        self._has_given |= {self._kind}
        return [Part(self._kind, gap + text)]


class Asides(Stage):
    """The stage that takes reasoning out of an answer, wherever its channel opens."""

    def __init__(self, around: Delimiters) -> None:
        self._tag, self._closing = first_tag(around.opening), around.closing
        self._name = around.opening.removeprefix(self._tag)
        self._held: str | None = None  # what follows the tag, while that may become the name
        self._kind: PartKind = "text"

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, part: Part) -> list[Part]:
        if part.kind != "text":
            held = self.finish()
            if part.kind == "marker" and part.text in (self._tag, self._closing):
                self._held, self._kind = "" if part.text == self._tag else None, "text"
            return [*held, part]
        if self._held is None:
            return [Part(self._kind, part.text)]
        self._held += part.text
        return [] if self._name.startswith(self._held) else self.finish()

    def finish(self) -> list[Part]:
        held, self._held = self._held or "", None
        if held.startswith(self._name):
            held, self._kind = held.removeprefix(self._name).lstrip("\n"), "reasoning"
        return [Part(self._kind, held)] if held else []
