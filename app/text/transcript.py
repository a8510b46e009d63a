"""Turns one sequence's tokens into pieces of text that join to exactly its final text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..contracts import Token
from .codec import Codec
from .cursor import Cursor


class TextFilter(Protocol):
    @property
    def holding(self) -> bool:
        """Whether `finish` would return anything."""

    def add(self, new: str) -> str: ...

    def finish(self) -> str: ...


@dataclass(slots=True)
class Piece:
    """A token as clients see it. A special one shows its marker, which is no part of the text."""

    id: int
    text: str
    logprob: float | None
    special: bool
    top: Sequence["Piece"] = ()
    latency_ms: float = 0.0


def piece_of(codec: Codec, token: Token, text: str | None = None, latency_ms: float = 0.0) -> Piece:
    special = token.id in codec.special
    if special or text is None:
        text = codec.decode([token.id]) if special else codec.token_text(token.id)
    top = [piece_of(codec, Token(*pair)) for pair in token.top]
    return Piece(token.id, text, token.logprob, special, top, latency_ms)


def text_of(pieces: Sequence[Piece]) -> str:
    return "".join(piece.text for piece in pieces if not piece.special)


class Transcript:
    """While a filter holds text back, so is the piece that would have to carry it at the end."""

    def __init__(self, cursor: Cursor, filters: Sequence[TextFilter] = ()) -> None:
        self._cursor, self._filters = cursor, filters
        self.pieces: list[Piece] = []
        self._carrier = self._released = 0

    def add(self, token: Token, latency_ms: float = 0.0) -> None:
        self._cursor, text = self._cursor.after(token.id)
        for stage in self._filters:
            text = stage.add(text)
        piece = piece_of(self._cursor.codec, token, text, latency_ms)
        if not piece.special:
            self._carrier = len(self.pieces)
        self.pieces.append(piece)

    def release(self, final: bool) -> list[Piece]:
        """The pieces since the last call that can no longer change."""
        end = len(self.pieces)
        if any(stage.holding for stage in self._filters):
            if final:
                rest = ""
                for stage in self._filters:
                    rest = stage.add(rest) + stage.finish()
                self.pieces[self._carrier].text += rest
            else:
                end = self._carrier
        start, self._released = self._released, end
        return self.pieces[start:end]
