"""The grammar of a whole response: free reasoning, then an answer or calls, as its layout says."""

import json
import re
from collections.abc import Iterable, Mapping

from ..grammar import GrammarSource, json_grammar
from .formats import CALL_ANNOUNCEMENT, CALL_ID, CALL_ID_PATTERN, TAG, Delimiters, KeyValues
from .layout import LEADING_SPACE, Calls, Layout
from .tools import DEFINITIONS, Tool, is_raw

_SPACE = f"[{json.dumps(LEADING_SPACE)[1:-1]}]"
# Small models fill any white space that they are allowed, so only free text has no limit on it.
_ANY_GAP, _SHORT_GAP, _NEWLINES = f"/{_SPACE}*/", f"/{_SPACE}{{0,2}}/", r"/\n{0,2}/"


def response_grammar(
    layout: Layout, answer: GrammarSource | None, markers: Mapping[str, int], drops_space: bool
) -> GrammarSource:
    """The grammar for a layout that has calls, or whose answer has a grammar of its own.

    `markers` has the tokens that llguidance does not count as text.
    """
    lark, calls = _Lark(markers), layout.calls
    required = bool(calls and calls.tools.required)
    gap = _SHORT_GAP if answer or required else _ANY_GAP
    opening = lark.literal(layout.answer.opening) if layout.answer else ""
    closing = layout.answer.closing if layout.answer else ""
    choices = [_calls(lark, each, gap) for each in calls.spellings] if calls else []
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


def _calls(lark: "_Lark", calls: Calls, gap: str) -> str:
    form, tools = calls.format, calls.tools.allowed
    arguments = [
        _key_values(lark, tool, form.key_values)
        if form.key_values
        else lark.embed(json_grammar(tool.schema, tool.strict))
        for tool in tools
    ]
    heads = [tool.name + form.before_arguments for tool in tools]
    call = lark.rule(f"{lark.literal(h)} {a}" for h, a in zip(heads, arguments, strict=True))
    if form.tag:
        opened = lark.leading(gap, form.tag) if calls.lead else lark.text_through(form.tag)
        first = [f"{opened} {lark.literal(form.opening.removeprefix(form.tag))} {call}"]
    else:
        first = [
            f"{lark.leading(gap, t)} {a}" for t, a in zip(calls.triggers, arguments, strict=True)
        ]
        if CALL_ANNOUNCEMENT in lark.markers:
            first.append(f"{lark.literal(CALL_ANNOUNCEMENT + form.opening)} {call}")
    between = calls.tools.parallel and form.between
    more = f"({lark.literal(between)} {call})*" if between else ""
    return f"{lark.rule(first)} {more} {lark.literal(form.closing)}"


def _key_values(lark: "_Lark", tool: Tool, form: KeyValues) -> str:
    """The rule for a tool's arguments in their declared order, built from the last."""
    definitions = {name: tool.schema[name] for name in DEFINITIONS if name in tool.schema}
    first = others = '""'  # from here on: if none has been written yet, and if one has
    for key, schema in reversed(tool.arguments.items()):
        raw = is_raw(schema, form)
        around: Delimiters = form.string if raw else form.value
        if raw and "enum" in schema:
            value = lark.rule(lark.literal(each + around.closing) for each in schema["enum"])
        elif raw:
            value = lark.text_through(around.closing.lstrip())
        else:
            whole = definitions | schema if "$ref" in json.dumps(schema) else schema
            value = f"{lark.embed(json_grammar(whole, tool.strict))} {lark.literal(around.closing)}"
        optional = key not in tool.schema.get("required", ())
        first, others = (
            lark.rule(
                [f"{lark.literal(before + key + around.opening)} {value} {others}"]
                + [skipping] * optional
            )
            for before, skipping in ((form.first, first), (form.separator, others))
        )
    return first


class _Lark:
    """A grammar in llguidance's syntax, under construction. Each method returns an expression."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self.markers = markers
        self._rules: dict[tuple[str, str], str] = {}
        self._embedded: dict[str, str] = {}  # each grammar's name

    def text(self, start: Iterable[str]) -> str:
        lines = [f"start: {' | '.join(start)}", "TEXT: /(?s:.*)/"]
        lines += [f"{name}{option}: {body}" for (option, body), name in self._rules.items()]
        embedded = self._embedded.items()
        inner = [json.loads(text)["grammars"][0] | {"name": name} for text, name in embedded]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *inner]})

    def rule(self, choices: Iterable[str], lazy: bool = False) -> str:
        """A lazy rule ends as soon as it matches, and so wins over free text."""
        key = "[lazy]" if lazy else "", " | ".join(choices)
        return self._rules.setdefault(key, f"rule{len(self._rules)}")

    def embed(self, grammar: str) -> str:
        return "@" + self._embedded.setdefault(grammar, f"grammar{len(self._embedded)}")

    def literal(self, text: str) -> str:
        """Exactly this text, with each marker as its token."""
        return " ".join(self._lexemes(text))

    def leading(self, gap: str, delimiter: str) -> str:
        """White space and then a delimiter, whether as its tokens or spelled out."""
        choices = [self.rule([f"{gap} {_quoted(delimiter)}"], lazy=True)]
        first, *others = self._lexemes(delimiter)
        if first.startswith("<["):
            choices.append(" ".join([gap, first, *others]))
        elif others:  # as one lexeme, since the lexer would not go back to where the gap ended
            joined = self._rules.setdefault(("", f"{gap} {first}"), f"LEXEME{len(self._rules)}")
            choices.append(" ".join([joined, *others]))
        return self.rule(choices)

    def text_through(self, delimiter: str) -> str:
        """Free text up to the first tag of a delimiter, and then all of that delimiter."""
        tag = TAG.match(delimiter)
        first = tag[0] if tag else delimiter
        return f"{self.leading('TEXT', first)} {self.literal(delimiter.removeprefix(first))}"

    def _lexemes(self, text: str) -> list[str]:
        lexemes, spelled = [], ""
        for piece in re.split(f"({TAG.pattern}|{CALL_ID})", text):
            if piece == CALL_ID or piece in self.markers:
                token = f"/{CALL_ID_PATTERN}/" if piece == CALL_ID else f"<[{self.markers[piece]}]>"
                lexemes += [_quoted(spelled), token] if spelled else [token]
                spelled = ""
            else:
                spelled += piece
        return [*lexemes, _quoted(spelled)] if spelled or not lexemes else lexemes


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
