"""The stages that cut a response into reasoning, text, and the raw text of its calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from ..text.transcript import Part, PartKind, Stage
from .calls import CallReader
from .channels import Asides, ChannelReader
from .formats import CALL_ANNOUNCEMENT, CALL_ID, LEADING_SPACE, Delimiters, Layout, response_parser

# Patterns bound the white space that they take, since a search is quadratic in its length.
_NEWLINES, _SPACES = r"\n{0,8}", r"\s{0,8}"


def stages_for(layout: Layout) -> list[Stage]:
    stages: list[Stage] = []
    if layout.channels:
        stages.append(ChannelReader(layout))
    elif layout.reasoning:
        stages.append(Reasoning(layout.reasoning, layout.reasoning_is_open, call_opening(layout)))
    if layout.addressed_calls:
        return [*stages, CallReader(layout.addressed_calls)]
    after_text = None
    for calls in layout.calls.spellings if layout.calls else ():
        if calls.lead:
            stages += [LeadingCalls(calls.trigger_pattern), CallReader(calls)]
        else:
            after_text = calls
    if after_text:
        stages += [_answer(layout.answer, after_text.format.tag), CallReader(after_text)]
    elif layout.answer:
        stages.append(_answer(layout.answer, None))
    return [*stages, Asides(layout.asides)] if layout.asides else stages


def stop_stages(layout: Layout, stops: Sequence[str]) -> list[Stage]:
    """The stages that decide what is text, and so where these stop strings count."""
    if layout.reasoning and any(layout.reasoning.closing in each for each in stops):
        return []  # whoever stops at the end of the reasoning wants no answer
    return [stage for stage in stages_for(layout) if not isinstance(stage, CallReader)]


def call_opening(layout: Layout) -> str | None:
    """The text that opens a call even within reasoning, where its tag may be only mentioned."""
    form = layout.calls.format if layout.calls else None
    return form.opening.partition(CALL_ID)[0] if form and form.tag and not layout.channels else None


def _answer(around: Delimiters | None, tag: str | None) -> Stage:
    fields: dict[PartKind, dict[str, str]] = {"text": {}}
    delimiters = [each for each in (around.opening, around.closing) if each] if around else []
    if around:
        fields["text"] = {"open_pattern": re.escape(around.opening) + _NEWLINES}
        fields["text"] |= {"close": around.closing} if around.closing else {}
    if tag:  # the region keeps its tag, and lasts to the end
        fields["calls"] = {"open_pattern": f"{_SPACES}(?={re.escape(tag)})"}
    return Regions(fields, [*delimiters, tag] if tag else delimiters)


class Regions(Stage):
    """The stage that runs text through transformers' response parser. A field is a kind of part."""

    def __init__(
        self, fields: Mapping[PartKind, Any], delimiters: Sequence[str], begun: str = ""
    ) -> None:
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        self._parser, self._delimiters = response_parser()(template, prefix=begun), delimiters
        self._markers: set[str] = set()  # that the parser has been given, as text
        self._tail = ""

    @property
    def holding(self) -> bool:
        """Whether the text so far could end within a delimiter."""
        tail = self._tail
        ends = (tail[start:] for start in range(len(tail)))
        return tail[-1:].isspace() or any(
            d.startswith(end) for end in ends for d in self._delimiters
        )

    def feed(self, part: Part) -> list[Part]:
        if part.kind == "marker" and part.text:
            self._markers.add(part.text)
        elif part.kind != "text":
            return [part]
        self._tail = (self._tail + part.text)[-max(map(len, self._delimiters)) :]
        return self._parts(self._parser.feed(part.text))

    def finish(self) -> list[Part]:
        return self._parts(self._parser.finalize()[1])

    def _parts(self, events: Sequence[Mapping[str, Any]]) -> list[Part]:
        parts = []
        for event in events:
            kind, text = event["field"], event.get("text", "")
            # A marker that turned out to delimit nothing is a marker again.
            markers = () if kind == "calls" else self._markers
            pieces = re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text)
            parts += [Part("marker" if each in markers else kind, each) for each in pieces if each]
        return parts


class Reasoning(Regions):
    """The stage that sets apart the reasoning at the start of a response.

    A model may forget to close it before its calls. So from a call's opening on, it is held back.
    If the model then ends its turn, those were its calls. Otherwise they were only thought of.
    """

    def __init__(self, around: Delimiters, is_open: bool, call_opening: str | None) -> None:
        field = {
            "open_pattern": rf"\A[{LEADING_SPACE}]*{re.escape(around.opening)}{_NEWLINES}",
            "close_pattern": _NEWLINES + re.escape(around.closing) + _NEWLINES,
        }
        delimiters = [around.opening, around.closing]
        super().__init__({"reasoning": field, "text": {}}, delimiters, around.opening * is_open)
        self._call = regex.compile(_SPACES + regex.escape(call_opening)) if call_opening else None
        self._closing, self._held = around.closing, ""
        self._is_closed = self._at_marker = False

    @property
    def holding(self) -> bool:
        return bool(self._held) or super().holding

    def feed(self, part: Part) -> list[Part]:
        self._is_closed |= self._closing in self._tail + part.text
        self._at_marker = part.kind == "marker"
        return super().feed(part)

    def finish(self) -> list[Part]:
        parts = super().finish()
        held, self._held = self._held, ""
        if self._at_marker and self._call and self._call.match(held):
            # As text, in which the later stages find calls.
            return parts + super()._parts([{"field": "text", "text": held.lstrip()}])
        return [*parts, Part("reasoning", held)] if held else parts

    def _parts(self, events: Sequence[Mapping[str, Any]]) -> list[Part]:
        if not self._call:
            return super()._parts(events)
        new = [event.get("text", "") for event in events if event["field"] == "reasoning"]
        thought = self._held + "".join(new)
        call = None if self._is_closed else self._call.search(thought, partial=True)
        free = call.start() if call else len(thought)
        self._held = thought[free:]
        others = super()._parts([event for event in events if event["field"] != "reasoning"])
        # Its markers stay in it, since a later stage would take one for the start of a call.
        return [Part("reasoning", thought[:free]), *others] if free else others


class LeadingCalls(Stage):
    """The stage for a response whose start decides whether it is all calls or all text."""

    def __init__(self, trigger: str) -> None:
        self._trigger = regex.compile(trigger)
        self._held: list[Part] = []
        self._start = ""  # what is held, without the white space before it
        self._kind: PartKind | None = None

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, part: Part) -> list[Part]:
        if self._kind == "text" or part.kind not in ("text", "marker"):
            return [part]
        if self._kind == "calls":
            return [Part("calls", part.text)]
        if part == Part("marker", CALL_ANNOUNCEMENT):
            return [part]
        self._held.append(part)
        self._start = (self._start + part.text).lstrip(LEADING_SPACE)
        if self._trigger.match(self._start):
            self._kind, self._held = "calls", []
            return [Part("calls", self._start)]
        return [] if self._trigger.match(self._start, partial=True) else self.finish()

    def finish(self) -> list[Part]:
        held, self._held, self._kind = self._held, [], self._kind or "text"
        return held
