"""Log-probabilities, in the two shapes that OpenAI gives them."""

from collections.abc import Sequence

from ..text.tokenizer import Tokenizer
from ..text.transcript import Piece
from . import schema as wire

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity


def chat_logprobs(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> wire.ChatLogprobs:
    def entry(piece: Piece) -> tuple[str, float, tuple[int, ...]]:
        name = _name(tokenizer, piece)
        return name, _logprob(piece), tuple(tokenizer.token_bytes(piece.id) or name.encode())

    content = [
        wire.TokenLogprob(*entry(piece), [wire.TopLogprob(*entry(other)) for other in piece.top])
        for piece in pieces
    ]
    return wire.ChatLogprobs(content=content, refusal=None)


def text_logprobs(
    tokenizer: Tokenizer, pieces: Sequence[Piece], offsets: list[int]
) -> wire.TextLogprobs:
    names = [_name(tokenizer, piece) for piece in pieces]

    def likeliest(piece: Piece, name: str) -> dict[str, float]:
        """Best first, then the token itself. Of two that read alike, the likelier stays."""
        found: dict[str, float] = {}
        for each in (*piece.top, piece):
            found.setdefault(
                name if each.id == piece.id else _name(tokenizer, each), _logprob(each)
            )
        return found

    return wire.TextLogprobs.model_construct(
        tokens=names,
        token_logprobs=[None if p.logprob is None else _logprob(p) for p in pieces],
        top_logprobs=[
            None if piece.logprob is None else likeliest(piece, name)
            for piece, name in zip(pieces, names, strict=True)
        ],
        text_offset=offsets,
    )


def prompt_offsets(text: str, prefill: Sequence[Piece]) -> list[int]:
    """Where each token starts in the prompt. They are matched from the end, which is never cut."""
    offsets, end = [], len(text)
    for piece in reversed(prefill):
        # A marker that the tokenizer added is not in the text, nor is SentencePiece's first space.
        forms = [
            form
            for form in (piece.text, piece.text.removeprefix(" "))
            if text.endswith(form, 0, end)
        ]
        end = max(0, end - len(forms[0] if forms else "" if piece.special else piece.text))
        offsets.append(end)
    return offsets[::-1]


def _name(tokenizer: Tokenizer, piece: Piece) -> str:
    """A token's text, less a first space that the reply drops; or its bytes, if it is no text."""
    text = tokenizer.token_text(piece.id)
    if "\ufffd" in text:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in tokenizer.token_bytes(piece.id))
    return piece.text if piece.text and text == f" {piece.text}" else text


def _logprob(piece: Piece) -> float:
    return max(piece.logprob or 0.0, _LEAST)
