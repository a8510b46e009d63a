"""The output pipeline: one sequence's tokens in, typed parts out, alike for streams and replies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from ..contracts import FinishReason, Token
from .tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
LONGEST_WINDOW = 32

PartKind = Literal[
    "text",
    "marker",  # a special token as it is written, such as `<|im_end|>`
    "reasoning",
    "calls",  # tool calls as the model writes them, on their way to becoming the next two
    "call",  # a tool's name, which starts a call
    "arguments",  # more of that call's JSON
]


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


class Part(NamedTuple):
    """A run of output of one kind."""

    kind: PartKind
    text: str


def fold(parts: Iterable[Part], *kinds: PartKind) -> str:
    """Join the parts of these kinds."""
    return "".join([part.text for part in parts if part.kind in kinds])


class Stage(ABC):
    """One step of the output pipeline. It sees every part, markers too, and may hold some back."""

    @property
    def holding(self) -> bool:
        """Whether `finish` would return anything."""
        return False

    @abstractmethod
    def feed(self, part: Part) -> list[Part]:
        """Take the next part, and return those that are now certain."""

    def finish(self) -> list[Part]:
        """Return what was held back, since the sequence has ended."""
        return []


class TextFilter(Stage):
    """A stage that rewrites text, and lets other parts pass."""

    @abstractmethod
    def filter(self, new: str) -> str: ...

    def feed(self, part: Part) -> list[Part]:
        return [Part("text", self.filter(part.text)) if part.kind == "text" else part]


@dataclass(slots=True)
class Piece:
    """A token as clients see it. A special one shows its marker, which is no part of the text."""

    id: int
    text: str
    logprob: float | None
    special: bool
    top: Sequence[Piece] = ()
    latency_ms: float = 0.0
    parts: Sequence[Part] = ()  # what left the pipeline with this token
    sequence: int = 0  # in a stream: which of its prompt's sequences it belongs to
    finish_reason: FinishReason | None = None  # in a stream: on that sequence's last piece

    def extend(self, parts: Sequence[Part]) -> None:
        self.parts = [*self.parts, *parts]
        self.text += fold(parts, "text")


def piece_of(tokenizer: Tokenizer, token: Token, text: str | None = None) -> Piece:
    """The piece for a token, with the text that it has by itself unless `text` is given."""
    special = token.id in tokenizer.special
    if special or text is None:
        text = tokenizer.token_text(token.id)
    if not token.top:
        return Piece(token.id, text, token.logprob, special)
    top = tuple(
        Piece(other, tokenizer.token_text(other), logprob, other in tokenizer.special)
        for other, logprob in token.top
    )
    return Piece(token.id, text, token.logprob, special, top)


def parts_of(pieces: Sequence[Piece]) -> list[Part]:
    return [part for piece in pieces for part in piece.parts]


class Transcript:
    """One sequence's way through the detokenizer and the stages.

    Text that a stage holds until a marker or the end goes to the last ordinary token, so that the
    pieces' texts join to the reply. That piece is held back for as long as a stage holds anything.
    """

    def __init__(self, detokenizer: Detokenizer, stages: Sequence[Stage] = ()) -> None:
        self._detokenizer, self.stages = detokenizer, stages
        self.pieces: list[Piece] = []
        self._last_ordinary = self._released = 0

    def add(self, token: Token, latency_ms: float = 0.0) -> None:
        self._detokenizer, text = self._detokenizer.after(token.id)
        piece = piece_of(self._detokenizer.tokenizer, token, text)
        parts = [Part("marker" if piece.special else "text", piece.text)]
        for stage in self.stages:
            parts = [out for part in parts for out in stage.feed(part)]
        if piece.special and self._released <= self._last_ordinary < len(self.pieces):
            held = list(takewhile(lambda part: part.kind in ("text", "reasoning"), parts))
            self.pieces[self._last_ordinary].extend(held)
            parts = parts[len(held) :]
        piece.parts, piece.latency_ms = parts, latency_ms
        if not piece.special:
            piece.text, self._last_ordinary = fold(parts, "text"), len(self.pieces)
        self.pieces.append(piece)

    def release(self, final: bool) -> list[Piece]:
        """The pieces since the last call that can no longer change."""
        end = len(self.pieces)
        if self.stages and any(stage.holding for stage in self.stages):
            last = max(self._last_ordinary, self._released)  # a stage may hold a marker alone
            if final:
                self._flush(self.pieces[last])
            else:
                end = last
        start, self._released = self._released, end
        return self.pieces[start:end]

    def _flush(self, piece: Piece) -> None:
        rest: list[Part] = []
        for stage in self.stages:
            rest = [out for part in rest for out in stage.feed(part)] + stage.finish()
        piece.extend(rest)
