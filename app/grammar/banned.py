"""Banned strings: at each step, the tokens that would complete one are ruled out."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ..contracts import Grammar, Mask
from ..text.tokenizer import Tokenizer, any_of


class Spellings:
    """A vocabulary's bytes, arranged to find the tokens that start with a text, or contain it.

    Bytes are held as Latin-1 strings, so that a token that is part of a character is one too.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.texts = [tokenizer.token_bytes(token).decode("latin-1") for token in range(vocabulary)]
        self.markers = {t: tokenizer.token_text(t) for t in tokenizer.special if t < vocabulary}
        self._order = np.array(sorted(range(vocabulary), key=self.texts.__getitem__))
        self._sorted = sorted(self.texts)
        self._joined = "\u0100".join(self.texts)  # a character that no byte is
        self._ends = np.array([*accumulate(len(text) + 1 for text in self.texts)])

    def starting_with(self, text: str) -> NDArray[np.int64]:
        first, last = (bisect_left(self._sorted, bound) for bound in (text, f"{text}\u0100"))
        return self._order[first:last]

    def containing(self, texts: Collection[str]) -> NDArray[np.int64]:
        places = [found.start() for found in re.finditer(any_of(texts), self._joined)]
        return np.searchsorted(self._ends, places, side="right")


class BannedStrings:
    """One call's banned strings, with the masks that they have needed so far."""

    def __init__(self, spellings: Spellings, strings: Sequence[str], ends: Collection[int]) -> None:
        self.spellings, texts = spellings, {each.encode().decode("latin-1") for each in strings}
        self._texts = sorted(texts)
        self._whole = np.ones(len(spellings.texts), np.bool_)
        self._whole[spellings.containing(texts)] = False
        for token, marker in spellings.markers.items():
            self._whole[token] = token in ends or marker not in strings
        self.mask = lru_cache(64)(self._mask)

    def start(self) -> BannedState:
        return BannedState(self, "")

    def open_end(self, text: str) -> str:
        """The longest end of `text` that is the start of a banned string."""
        return next((text[i:] for i in range(len(text)) if self._starting_with(text[i:])), "")

    def _starting_with(self, start: str) -> list[str]:
        first, last = (bisect_left(self._texts, bound) for bound in (start, f"{start}\u0100"))
        return self._texts[first:last]

    def _mask(self, open_end: str) -> Mask:
        allowed = self._whole.copy()
        for start in (open_end[i:] for i in range(len(open_end))):
            for text in self._starting_with(start):
                if rest := text[len(start) :]:
                    allowed[self.spellings.starting_with(rest)] = False
        return allowed


@dataclass(frozen=True, slots=True)
class BannedState:
    """A row's progress towards the banned strings: a `Grammar` of every text that has none."""

    banned: BannedStrings
    open_end: str

    def allowed(self) -> Mask:
        return self.banned.mask(self.open_end)

    def after(self, token: int) -> BannedState:
        text = self.open_end + self.banned.spellings.texts[token]
        return BannedState(self.banned, self.banned.open_end(text))


@dataclass(frozen=True, slots=True)
class Both:
    """The `Grammar` that allows what two others do."""

    first: Grammar
    second: Grammar

    def allowed(self) -> Mask:
        return self.first.allowed() & self.second.allowed()

    def after(self, token: int) -> Both:
        return Both(self.first.after(token), self.second.after(token))
