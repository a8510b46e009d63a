"""The tokenizer: text to token ids, and back."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import InvalidRequestError


class Tokenizer:
    """A transformers tokenizer, reduced to what the service needs. Any thread may use it."""

    def __init__(self, pretrained: Any, end_tokens: Iterable[int] = ()) -> None:
        self.pretrained = pretrained
        self._fast = getattr(pretrained, "backend_tokenizer", None)
        self._pieces: dict[str, int] = pretrained.get_vocab()
        self.size = max(self._pieces.values()) + 1
        self.longest_piece = max(map(len, self._pieces))
        added = [token for token, piece in pretrained.added_tokens_decoder.items() if piece.special]
        # A checkpoint's end tokens are markers even where its tokenizer forgets to say so.
        self.special = frozenset([*pretrained.all_special_ids, *added, *end_tokens])
        self.encode("")  # the first call resets padding and truncation, which threads cannot share

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        encoded = self.pretrained(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    def encode_with_spans(self, text: str, add_special_tokens: bool) -> list[tuple[int, int, int]]:
        """Each token with its start and end in characters; both 0 where they are unknown."""
        if not self._fast:
            return [(token, 0, 0) for token in self.encode(text, add_special_tokens)]
        (encoded,) = self._fast.encode_batch([text], add_special_tokens=add_special_tokens)
        return [(token, *span) for token, span in zip(encoded.ids, encoded.offsets, strict=True)]

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens included. A model may have more ids than its tokenizer; they are blank."""
        if self._fast:
            return str(self._fast.decode(ids, skip_special_tokens=False))
        known = [token for token in ids if token < self.size]
        return str(self.pretrained.decode(known, clean_up_tokenization_spaces=False))

    def token_text(self, token: int) -> str:
        """One token as it reads within a text. Alone, SentencePiece would drop its space."""
        once, twice = self.decode([token]), self.decode([token, token])
        return twice[len(once) :] if twice.startswith(once) else once

    def single_token(self, field: str, text: str) -> int:
        if text in self._pieces:
            return self._pieces[text]
        ids = self.encode(text, add_special_tokens=False)
        if len(ids) != 1 or ids[0] == self.pretrained.unk_token_id:
            pieces = self.pretrained.convert_ids_to_tokens(ids)
            raise InvalidRequestError.about(
                "{field}: {text!r} is not one token; it splits as {pieces}",
                field,
                text=text,
                pieces=pieces,
            )
        return ids[0]
