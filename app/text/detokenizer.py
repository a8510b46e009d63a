"""Incremental decoding that can fork, which `tokenizers.DecodeStream` cannot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
LONGEST_WINDOW = 32


@dataclass(slots=True)
class Detokenizer:
    """An incremental decoder. It is never changed: `after` gives a new one.

    A token's text depends on those before it, so a short window of them is decoded again.
    A character's bytes are held until it is whole; if the output ends first, they are dropped.
    """

    tokenizer: Tokenizer
    context: tuple[int, ...] = ()  # already given out
    pending: tuple[int, ...] = ()  # not yet ending on a whole character
    given: int = 0  # characters of the decoded window that are given out

    @classmethod
    def after_prompt(cls, tokenizer: Tokenizer, prompt: Sequence[int]) -> Detokenizer:
        ids = tuple(token for token in prompt[-LONGEST_WINDOW:] if token not in tokenizer.special)
        length = 1
        while length < len(ids) and tokenizer.decode(ids[-length:]).startswith(INCOMPLETE):
            length += 1
        return cls(
            tokenizer, ids[-length:], (), len(tokenizer.decode(ids[-length:]).rstrip(INCOMPLETE))
        )

    def after(self, token: int) -> tuple[Detokenizer, str]:
        """The detokenizer past `token`, and the text that the token completes."""
        tokenizer = self.tokenizer
        if token in tokenizer.special:
            return self, ""
        pending = (*self.pending, token)
        text = tokenizer.decode(self.context + pending)
        whole = text if len(pending) >= LONGEST_WINDOW else text.rstrip(INCOMPLETE)
        new = whole[self.given :]
        if whole != text or not (new or len(pending) >= LONGEST_WINDOW):
            return Detokenizer(tokenizer, self.context, pending, self.given + len(new)), new
        # A lone word boundary may decode to nothing, and then cannot serve as context by itself.
        if alone := tokenizer.decode(pending):
            return Detokenizer(tokenizer, pending, (), len(alone)), new
        context = self.context[-LONGEST_WINDOW:] + pending
        return Detokenizer(tokenizer, context, (), len(tokenizer.decode(context))), new
