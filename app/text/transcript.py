"""The output pipeline: one sequence's tokens in, typed parts out, alike for streams and replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ..contracts import Token
from .detokenizer import Detokenizer
from .parts import Part, Stage, fold
from .tokenizer import Tokenizer


@dataclass(slots=True)
class Piece:
    """A token as clients see it. A special one shows its marker, which is no part of the text."""

    id: int
    text: str
    logprob: float | None
    special: bool
    top: Sequence["Piece"] = ()
    latency_ms: float = 0.0
    parts: Sequence[Part] = ()  # what left the pipeline with this token

    def extend(self, parts: Sequence[Part]) -> None:
        self.parts = [*self.parts, *parts]
        self.text += fold(parts, "text")


def piece_of(tokenizer: Tokenizer, token: Token, text: str | None = None) -> Piece:
    """The piece for a token, with the text that it has by itself unless `text` is given."""
    special = token.id in tokenizer.special
    if special or text is None:
        text = tokenizer.token_text(token.id)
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
        self._detokenizer, self._stages = detokenizer, stages
        self.pieces: list[Piece] = []
        self._last_ordinary = self._released = 0

    def add(self, token: Token, latency_ms: float = 0.0) -> None:
        self._detokenizer, text = self._detokenizer.after(token.id)
        piece = piece_of(self._detokenizer.tokenizer, token, text)
        parts = [Part("marker" if piece.special else "text", piece.text)]
        for stage in self._stages:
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
        if any(stage.holding for stage in self._stages):
            last = max(self._last_ordinary, self._released)  # a stage may hold a marker alone
            if final:
                self._flush(self.pieces[last])
            else:
                end = last
        start, self._released = self._released, end
        return self.pieces[start:end]

    def _flush(self, piece: Piece) -> None:
        rest: list[Part] = []
        for stage in self._stages:
            rest = [out for part in rest for out in stage.feed(part)] + stage.finish()
        piece.extend(rest)
