"""Incremental decoding that can fork, which `tokenizers.DecodeStream` cannot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .codec import Codec

INCOMPLETE = "\ufffd"
LONGEST_WINDOW = 32


@dataclass(slots=True)
class Cursor:
    """A token's text depends on those before it, so a short window of them is decoded again.

    A character's bytes are held until it is whole; if the output ends first, they are dropped.
    """

    codec: Codec
    context: tuple[int, ...] = ()  # already given out
    pending: tuple[int, ...] = ()  # not yet ending on a whole character
    given: int = 0  # characters of the decoded window that are given out

    @classmethod
    def after_prompt(cls, codec: Codec, prompt: Sequence[int]) -> Cursor:
        ids = tuple(token for token in prompt[-LONGEST_WINDOW:] if token not in codec.special)
        length = 1
        while length < len(ids) and codec.decode(ids[-length:]).startswith(INCOMPLETE):
            length += 1
        return cls(codec, ids[-length:], (), len(codec.decode(ids[-length:]).rstrip(INCOMPLETE)))

    def after(self, token: int) -> tuple[Cursor, str]:
        """The cursor past `token`, and the text that the token completes."""
        codec = self.codec
        if token in codec.special:
            return self, ""
        pending = (*self.pending, token)
        text = codec.decode(self.context + pending)
        whole = text if len(pending) >= LONGEST_WINDOW else text.rstrip(INCOMPLETE)
        new = whole[self.given :]
        if whole != text or not (new or len(pending) >= LONGEST_WINDOW):
            return Cursor(codec, self.context, pending, self.given + len(new)), new
        # A lone word boundary may decode to nothing, and then cannot serve as context by itself.
        context = pending if codec.decode(pending) else self.context[-LONGEST_WINDOW:] + pending
        return Cursor(codec, context, (), len(codec.decode(context))), new
