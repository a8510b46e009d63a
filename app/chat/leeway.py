"""Leeway around a grammar of calls, for two things that models do and no lexer can foresee.

Each class is a `Grammar` around the response's own.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ..contracts import Grammar, Mask
from ..text.tokenizer import Tokenizer
from .formats import LEADING_SPACE, PLAIN, Delimiters, Layout
from .regions import call_opening

_BETWEEN_CALLS = "</tool_call>\n<tool_call>"
_BLANK_LINE = "</tool_call>\n\n"
_AFTER_CALL = ("\n</tool_call>", "</tool_call>\n", _BLANK_LINE)
# For a model with no format of its own. A call may be meant twice, as for two dice.
_MOST_REPEATS = 3
_TAIL = 256  # characters of output that are kept, which is more than any delimiter has


def with_leeway(
    grammar: Grammar, layout: Layout, tokenizer: Tokenizer, ends: Collection[int]
) -> Grammar:
    if not (calls := layout.calls):
        return grammar
    if layout.reasoning and (opening := call_opening(layout)):
        tags = [
            *tokenizer.pretrained.added_tokens_decoder.keys() & tokenizer.encode(opening, False)
        ]
        signs = _Signs(tokenizer, layout.reasoning, opening, tags, min(ends))
        grammar = Thinking(grammar, signs, layout.reasoning_is_open)
    if calls.tools.parallel and _BETWEEN_CALLS in (calls.format.between or ""):
        most_repeats = _MOST_REPEATS if calls.format is PLAIN else None
        # A brace starts no sentence but another call, whose tag the model has left out.
        starts = [token for each in ("\n{", '\n{"') for token in tokenizer.encode(each, False)]
        braces = [token for token in starts if tokenizer.token_text(token).startswith("{")]
        line_break = tokenizer.encode("\n", False)[-1]
        grammar = Afterword(grammar, tokenizer, sorted(ends), braces, most_repeats, line_break)
    return grammar


@dataclass(frozen=True, slots=True)
class Afterword:
    """The way out of a run of calls, for a model that would go on in words.

    The grammar lets only another call follow a line break there, so a model that meant to start a
    sentence would repeat or invent calls up to its limit. Here any token may come, and one that
    starts no call ends the turn. No stage takes it for text. One blank line decides nothing, since
    either may follow it.
    """

    inner: Grammar
    tokenizer: Tokenizer
    ends: list[int]
    braces: list[int]
    most_repeats: int | None  # the turn also ends once it has one call this often
    line_break: int
    text: str = ""
    has_left: bool = False

    def allowed(self) -> Mask:
        allowed = self.inner.allowed()
        if not (self.has_left or self._is_after_call()):
            return allowed
        allowed = np.full_like(allowed, not (self.has_left or self._is_looping()))
        allowed[self.ends], allowed[self.braces] = True, False
        return allowed

    def after(self, token: int) -> Afterword:
        if self.has_left:
            return self
        text = self.text + self.tokenizer.token_text(token)
        if not self._is_after_call() or self.inner.allowed()[token]:
            return replace(self, inner=self.inner.after(token), text=text)
        if text.endswith(_BLANK_LINE):  # the grammar is told of one line break
            inner = self.inner if self.text.endswith("\n") else self.inner.after(self.line_break)
            return replace(self, inner=inner, text=text)
        return replace(self, has_left=True)

    def _is_after_call(self) -> bool:
        # Where most tokens are allowed anyway, this is text or an argument, which may quote a call.
        return self.text.endswith(_AFTER_CALL) and self.inner.allowed().mean() < 0.5

    def _is_looping(self) -> bool:
        last = self.text.rpartition("<tool_call>\n")[2].rstrip()
        return self.most_repeats is not None and self.text.count(last) >= self.most_repeats


@dataclass(frozen=True, slots=True)
class _Signs:
    """What shows where a row is in its reasoning."""

    tokenizer: Tokenizer
    reasoning: Delimiters
    call_opening: str
    tags: list[int]  # the added tokens of that opening, which free text may lack
    end: int  # an end token


@dataclass(frozen=True, slots=True)
class Thinking:
    """Reasoning, in which a call may open. The grammar is then told that the reasoning closed."""

    inner: Grammar
    signs: _Signs
    is_open: bool
    tail: str = ""

    def allowed(self) -> Mask:
        allowed = self.inner.allowed()
        if self.is_open:
            allowed = allowed.copy()
            allowed[self.signs.tags] = True
        return allowed

    def after(self, token: int) -> Grammar:
        signs, text = self.signs, self.tail + self.signs.tokenizer.token_text(token)
        unknown = token in signs.tags and not self.inner.allowed()[token]
        inner = self.inner if unknown else self.inner.after(token)
        if not self.is_open:
            text, opening = text.lstrip(LEADING_SPACE), signs.reasoning.opening
            if not text.startswith(opening):
                return Thinking(inner, signs, False, text) if opening.startswith(text) else inner
        if signs.reasoning.closing in text:
            return inner
        if (start := text.find(signs.call_opening)) < 0:
            return Thinking(inner, signs, True, text[-_TAIL:])
        call = inner
        for implied in signs.tokenizer.encode(signs.reasoning.closing + text[start:], False):
            if not call.allowed()[implied]:
                return inner
            call = call.after(implied)
        return _CallInReasoning(call, inner, signs)


@dataclass(frozen=True, slots=True)
class _CallInReasoning:
    """Calls that began in the reasoning. After each the turn may end, or the reasoning go on."""

    call: Grammar
    reasoning: Grammar  # it sees only what lies between the calls
    signs: _Signs
    since_call: str | None = None  # the text after a whole call; None within one

    def allowed(self) -> Mask:
        allowed = self.call.allowed()
        return allowed | self.reasoning.allowed() if self._is_between() else allowed

    def after(self, token: int) -> Grammar:
        call, reasoning, signs = self.call, self.reasoning, self.signs
        if not self._is_between():
            return _CallInReasoning(call.after(token), reasoning, signs)
        if not call.allowed()[token]:
            return reasoning.after(token)
        text = (self.since_call or "") + signs.tokenizer.token_text(token)
        # Only the reasoning's closing, spelled out, can start as the next call does.
        if signs.reasoning.closing.startswith(text.lstrip()) and reasoning.allowed()[token]:
            return _CallInReasoning(call.after(token), reasoning.after(token), signs, text)
        return _CallInReasoning(call.after(token), reasoning, signs)

    def _is_between(self) -> bool:
        return self.since_call is not None or bool(self.call.allowed()[self.signs.end])
