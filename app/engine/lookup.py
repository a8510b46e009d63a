"""Lookup: drafts which guess that the text goes on as it did before, or as its grammar forces."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ..contracts import Ints, Request, Row
from .draft import Draft, Odds

LONGEST_MATCH = 16  # tokens; a longer one is no better evidence
MOST_PLACES = 4096  # of the last token, the newest, at which a match is looked for
VOTERS = 16  # the newest of the longest matches
DOUBT = 4.0  # votes against a match of one token, where any token may follow
WORTH_CHECKING = 0.3  # the least chance that a token and all before it are accepted

KEPT_TOKENS = 1 << 14  # of the earlier outputs of one cache key
KEPT_KEYS = 1024  # so 64 MB in all

_NO_TOKENS: Ints = np.zeros(0, np.int32)


class EarlierOutputs:
    """The newest output tokens of each cache key, which only that key's jobs draft from.

    Every key has its own quota, so that no owner can push out another's, or tell what it wrote.
    """

    def __init__(self) -> None:
        self._tokens: LRUCache[Hashable, Ints] = LRUCache(KEPT_KEYS)

    def of(self, request: Request) -> Ints:
        return self._tokens.get(request.cache_key, _NO_TOKENS)

    def add(self, request: Request, output: Sequence[int]) -> None:
        # Each set of embeddings is a key, so a caller could make any number of those.
        if request.keep_output and request.embeddings is None:
            both = np.concatenate([self.of(request), np.array(output, np.int32)])
            self._tokens[request.cache_key] = both[-KEPT_TOKENS:].copy()


class _Match(NamedTuple):
    """The places in a text that the same tokens lead up to as to its end."""

    places: NDArray[np.intp]
    length: int


_NO_MATCH = _Match(np.zeros(0, np.intp), 0)


class Lookup:
    """One job's lookup, in its owner's earlier outputs, its prompt and its own output.

    The longest matches vote on each token, among those that the grammar allows.
    """

    def __init__(self, request: Request, earlier: Ints = _NO_TOKENS) -> None:
        prompt = np.array(request.source or request.prompt, np.int32)
        margin, output = np.full(LONGEST_MATCH, -1, np.int32), request.max_new_tokens
        self._text = np.concatenate([margin, earlier, prompt, np.zeros(output, np.int32)])
        self._start = self._end = len(self._text) - output  # of the output so far
        self._odds = Odds()
        self._guesses: list[tuple[int, float | None]] = []  # each with its confidence, if free

    def extend(self, draft: Draft, row: Row) -> float:
        """Write a draft, and return how many of its tokens are likely to be accepted."""
        new = row.ids_since(self._end - self._start)
        self._text[self._end : self._end + len(new)] = new
        self._end += len(new)
        self._guesses, match, chances, goes_on = [], _NO_MATCH, [1.0], draft.is_open
        while goes_on:
            end, allowed = self._end + len(draft.ids), draft.allowed()
            choices = draft.vocabulary if allowed is None else int(np.count_nonzero(allowed))
            if allowed is not None and choices == 1:
                token, confidence = int(allowed.argmax()), None
            else:
                match = self._allowed(match, allowed)
                match = match if len(match.places) else self._longest_match(end, allowed)
                if not len(match.places):
                    break
                token, confidence = self._vote(match, math.log(choices, draft.vocabulary))
            self._guesses.append((token, confidence))  # judged even if it is not proposed
            chances.append(chances[-1] * (1 if confidence is None else self._odds.of(confidence)))
            goes_on = chances[-1] >= WORTH_CHECKING and draft.add(token)
            if goes_on:
                self._text[end] = token
                places = match.places[self._text[match.places] == token]
                match = _Match(places + 1, match.length + 1)
        return sum(chances[1 : 1 + len(draft.ids)])

    def learn(self, new: Sequence[int]) -> None:
        """Judge the last guesses by the tokens that came."""
        for (guess, confidence), token in zip(self._guesses, new, strict=False):
            if confidence is not None:
                self._odds.learn(confidence, guess == token)
            if guess != token:
                break
        self._guesses = []

    def _longest_match(self, end: int, allowed: NDArray[np.bool_] | None) -> _Match:
        text = self._text
        places = np.flatnonzero(text[: end - 1] == text[end - 1])[-MOST_PLACES:] + 1
        places, length = self._allowed(_Match(places, 1), allowed)
        while length < LONGEST_MATCH:
            longer = places[text[places - (length + 1)] == text[end - length - 1]]
            if not len(longer):
                break
            places, length = longer, length + 1
        return _Match(places, length)

    def _allowed(self, match: _Match, allowed: NDArray[np.bool_] | None) -> _Match:
        if allowed is None:
            return match
        # A source's vocabulary may be the larger.
        fits = allowed.take(self._text[match.places], mode="clip")
        return _Match(match.places[fits], match.length)

    def _vote(self, match: _Match, freedom: float) -> tuple[int, float]:
        """The token that followed most often, or else last, and the confidence in it.

        `freedom` is 1 where any token may follow, and near 0 where a grammar allows only a few.
        """
        voters = self._text[match.places[: -VOTERS - 1 : -1]].tolist()
        ((token, votes),) = Counter(voters).most_common(1)
        return token, votes / (len(voters) + DOUBT * freedom / match.length)
