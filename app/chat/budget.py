"""A budget for reasoning: the `Grammar` that closes it once the model has spent that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..contracts import Grammar, Mask
from ..text.tokenizer import Tokenizer
from ..text.transcript import Detokenizer
from .formats import LEADING_SPACE, Delimiters, Layout
from .regions import call_opening

_GRACE = 32  # tokens past the budget, in which a character or a tag may still be finished


def with_budget(
    grammar: Grammar | None, layout: Layout, tokenizer: Tokenizer, vocabulary: int, tokens: int
) -> Grammar | None:
    if not (around := layout.reasoning):
        return grammar
    inner = grammar or _Anything(np.ones(vocabulary, np.bool_))
    is_open = layout.reasoning_is_open or layout.open_header == around.opening
    closing = tokenizer.encode(around.closing, add_special_tokens=False)
    tags = [around.closing, *filter(None, [call_opening(layout)])]
    return _Budget(inner, around, closing, tags, Detokenizer(tokenizer), tokens, is_open)


@dataclass(frozen=True, slots=True)
class _Anything:
    """The `Grammar` of every text."""

    everything: Mask

    def allowed(self) -> Mask:
        return self.everything

    def after(self, token: int) -> _Anything:
        return self


@dataclass(frozen=True, slots=True)
class _Budget:
    """The reasoning that starts a response. Once that is over, `inner` is left alone."""

    inner: Grammar
    around: Delimiters
    closing: Sequence[int]
    tags: Sequence[str]  # that end the reasoning: its closing, and a call's opening
    detokenizer: Detokenizer
    left: int  # tokens
    is_open: bool
    tail: str = ""
    forced: int = 0  # tokens of the closing

    @property
    def due(self) -> int | None:
        """The closing's next token, if the budget is spent and nothing is half written."""
        if self.left > 0 or not self.is_open:
            return None
        starts = tuple(tag[:end] for tag in self.tags for end in range(1, len(tag)))
        is_within = self.detokenizer.pending or self.tail.endswith(starts)
        waits = is_within and not self.forced and self.left > -_GRACE
        return None if waits else self.closing[self.forced]

    def allowed(self) -> Mask:
        allowed, due = self.inner.allowed(), self.due
        if due is None or not allowed[due]:
            return allowed
        only = np.zeros_like(allowed)
        only[due] = True
        return only

    def after(self, token: int) -> Grammar:
        inner, opening, closing = self.inner.after(token), self.around.opening, self.around.closing
        text, is_open = self.tail + self.detokenizer.tokenizer.token_text(token), self.is_open
        if not is_open:
            text = text.lstrip(LEADING_SPACE)
            if not ((is_open := text.startswith(opening)) or opening.startswith(text)):
                return inner
        forced = self.forced + 1 if token == self.due else 0
        if closing in text or forced == len(self.closing):
            return inner
        return replace(
            self,
            inner=inner,
            detokenizer=self.detokenizer.after(token)[0],
            left=self.left - self.is_open,
            is_open=is_open,
            tail=text[-max(map(len, self.tags)) :] if is_open else text,
            forced=forced,
        )
