"""The tokenizer: text to token ids, and back."""

import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from os.path import commonprefix
from typing import Any

from ..errors import InvalidRequestError


def secret_mark() -> str:
    """A text of Unicode's noncharacters, which templates pass on, and which no caller can guess."""
    return "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(12))


# `encode` tokenizes the two sides of this apart, so a control token that has it inside stays text.
_SEAM = secret_mark()
# Byte-level BPE writes each printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_WORD = re.compile(r"▁\w+")


def unescaped(text: str) -> str:
    """A text as it reads, without what `Tokenizer.escape` put in."""
    return text.replace(_SEAM, "")


def still_escaped(text: str) -> str:
    """What a template wrote, with those escapes restored that `repr` or JSON has spelled out."""
    return text.replace(ascii(_SEAM)[1:-1], _SEAM)


class Tokenizer:
    """A transformers tokenizer, reduced to what the service needs. Any thread may use it."""

    def __init__(
        self, pretrained: Any, markers: Iterable[int] = (), tags: Iterable[str] = ()
    ) -> None:
        self.pretrained = pretrained
        self._fast = getattr(pretrained, "backend_tokenizer", None)
        self._pieces: dict[str, int] = pretrained.get_vocab()
        self._texts: dict[int, str] = {}
        self._by_id = {token: piece for piece, token in self._pieces.items()}
        self.size = max(self._pieces.values()) + 1
        self.longest_piece = max(map(len, self._pieces))
        added = pretrained.added_tokens_decoder
        marked = [token for token, piece in added.items() if piece.special]
        # End tokens and language codes are markers even where the tokenizer forgets to say so.
        self.special = frozenset([*pretrained.all_special_ids, *marked, *markers])
        for token in self.special - self._by_id.keys():  # M2M100 keeps its languages apart
            self._texts[token] = pretrained.convert_ids_to_tokens(token) or ""
        # The first call also resets padding and truncation, which threads cannot share.
        self._newline = self._ids("\n", add_special_tokens=False)
        # SentencePiece starts each word with "▁", which is no space at the start of a text.
        words = (token for piece, token in self._pieces.items() if _WORD.fullmatch(piece))
        word = [*islice(words, 1)]
        self.drops_first_space = bool(word) and self.decode(word)[:1] not in (" ", "▁")
        self.frame = self._frame()  # the special tokens that go before a text, and after it
        special = {piece.content for token, piece in added.items() if token in self.special}
        known = " ".join([str(pretrained.chat_template), *tags])
        used = {piece.content for piece in added.values() if piece.content in known}
        self._special_text, self._control_text = _finder(special), _finder(special | used)

    def escape(self, text: str, keep_tags: bool = False) -> str:
        """Make `encode` read the control tokens in `text` as plain text.

        Those are the special tokens, and the *tags*: other added tokens that the chat template
        or the model writes, such as `<tool_call>`.
        """
        return (self._special_text if keep_tags else self._control_text).sub(rf"\g<0>{_SEAM}", text)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if _SEAM not in text:
            return self._ids(text, add_special_tokens)
        before, after = self.frame if add_special_tokens else ([], [])
        return [*before, *(token for token, _, _ in self.encode_with_spans(text)), *after]

    def encode_with_spans(self, text: str) -> list[tuple[int, int, int]]:
        """Each token with its start and end in the unescaped text; both 0 if they are unknown."""
        first, *others = text.split(_SEAM)
        spans, offset = self._spans(first), len(first)
        for fragment in others:
            # After a line break, so that SentencePiece gives it no space for starting a text.
            more = self._spans(f"\n{fragment}")
            if [token for token, _, _ in more[: len(self._newline)]] == self._newline:
                more, shift = more[len(self._newline) :], offset - 1
            else:
                more, shift = self._spans(fragment), offset
            spans += [
                (t, start + shift, end + shift) if end else (t, 0, 0) for t, start, end in more
            ]
            offset += len(fragment)
        return spans

    def decode(self, ids: Sequence[int]) -> str:
        """The text, special tokens included. Ids that the tokenizer lacks are blank."""
        if self._fast:
            return str(self._fast.decode(ids, skip_special_tokens=False))
        known = [token for token in ids if token < self.size]
        return str(self.pretrained.decode(known, clean_up_tokenization_spaces=False))

    def token_text(self, token: int) -> str:
        """One token as it reads within a text. Alone, SentencePiece would drop its space."""
        if token not in self._texts and not self._fast and self.drops_first_space:
            piece = self._by_id.get(token, "")  # these tokenizers decode slowly, and trim
            if not piece.startswith("<0x"):
                self._texts[token] = piece.replace("▁", " ")
        if token not in self._texts:
            once, twice = self.decode([token]), self.decode([token, token])
            within = token not in self.special and twice.startswith(once)
            self._texts[token] = twice[len(once) :] if within else once
        return self._texts[token]

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text: maybe part of a character, and for a marker nothing."""
        if token in self.special or token not in self._by_id:
            return b""
        text, piece = self.token_text(token), self._by_id[token]
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if "\ufffd" in text and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        return text.encode()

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

    def _frame(self) -> tuple[list[int], list[int]]:
        bare, framed = self._ids("a", False), self._ids("a", True)
        start = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        encoded = self.pretrained(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    def _spans(self, text: str) -> list[tuple[int, int, int]]:
        if not self._fast:
            return [(token, 0, 0) for token in self._ids(text, False)]
        (encoded,) = self._fast.encode_batch([text], add_special_tokens=False)
        return [(token, *span) for token, span in zip(encoded.ids, encoded.offsets, strict=True)]


def _finder(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the first character of each of these, even where they overlap."""
    return re.compile(f"(?={any_of(text for text in texts if len(text.strip()) > 1)})(?s:.)")


def any_of(texts: Iterable[str]) -> str:
    """A pattern shaped as a trie, so that a thousand texts cost no more to look for than one.

    Where one text starts with another, it matches only the shorter.
    """
    ordered = sorted(texts)
    if not ordered:
        return "(?!)"
    shared = commonprefix(ordered)  # noqa: RUF071
    if ordered[0] == shared:
        return re.escape(shared)
    groups = groupby((text[len(shared) :] for text in ordered), key=lambda text: text[0])
    return f"{re.escape(shared)}(?:{'|'.join(any_of(group) for _, group in groups)})"
