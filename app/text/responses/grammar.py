"""The grammar of a whole response: free reasoning, then an answer or calls, as its layout says."""

import json
from collections.abc import Mapping, Sequence

from ..grammar import GrammarSource
from ..lark import Lark
from ..values import GAP
from .arguments import Arguments
from .formats import CALL_ANNOUNCEMENT
from .layout import LEADING_SPACE, Calls, Layout

_SPACE = f"[{json.dumps(LEADING_SPACE)[1:-1]}]"
# Small models fill any white space that they are allowed, so only free text has no limit on it.
_ANY_GAP, _SHORT_GAP, _NEWLINES = f"/{_SPACE}*/", f"/{_SPACE}{{0,2}}/", r"/\n{0,2}/"


def response_grammar(
    layout: Layout, answer: GrammarSource | None, markers: Mapping[str, int], drops_space: bool
) -> GrammarSource:
    """The grammar for a layout that has calls, or whose answer has a grammar of its own.

    `markers` has the tokens that llguidance does not count as text.
    """
    lark, calls = Lark(markers), layout.calls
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
    tools = calls.tools.allowed if calls else ()
    notes = [f"{note}, of `{tool.name}`" for tool in tools for note in tool.unenforced]
    notes += answer.unenforced if answer else ()
    return GrammarSource(lark.text(start), False, tuple(notes), "tools" if calls else "grammar")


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
