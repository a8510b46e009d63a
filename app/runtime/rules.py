"""A job's constraints as arrays, made once and then updated by one token a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..contracts import Floats, Request

Tokens = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class History:
    """What the penalties need to know of one row. It is never changed, so forks can share it."""

    ids: Tokens  # the prompt's and the output's
    distinct: Tokens  # each of `ids` once
    uses: NDArray[np.int32]  # of each of `distinct`, in the output alone
    # For each position, how many of the tokens before it equal the last ones of `ids`. It is kept
    # only for n-gram blocking, and is exact up to one less than the n-gram's size.
    matches: NDArray[np.int32] | None

    @classmethod
    def of(cls, request: Request, output: tuple[int, ...]) -> "History":
        ids = np.array([*request.prompt, *output], np.int64)
        distinct, places = np.unique(ids, return_inverse=True)
        uses = np.bincount(places[len(request.prompt) :], minlength=len(distinct)).astype(np.int32)
        matches, size = None, request.constraints.no_repeat_ngram_size
        if size:
            matches = np.zeros(len(ids), np.int32)
            for token in ids[max(0, len(ids) - size + 1) :]:
                matches = _matches_after(token, ids[:-1], matches[:-1])
        return cls(ids, distinct, uses, matches)

    def after(self, token: int) -> "History":
        distinct, same = self.distinct, self.distinct == token
        uses = self.uses + same
        if not same.any():
            distinct, uses = np.append(distinct, token), np.append(uses, np.int32(1))
        matches = None if self.matches is None else _matches_after(token, self.ids, self.matches)
        return History(np.append(self.ids, token), distinct, uses, matches)


def _matches_after(token: int, ids: Tokens, matches: NDArray[np.int32]) -> NDArray[np.int32]:
    """A match goes on, one position later, wherever the next token is `token` too."""
    longer = np.zeros(len(ids) + 1, np.int32)
    np.multiply(matches + 1, ids == token, out=longer[1:])
    return longer


class Rules:
    """One job's constraints, in the form that the sampler applies."""

    def __init__(self, request: Request) -> None:
        self._request, self._ceilings = request, dict[bool, Tensor]()
        self._histories: dict[int, dict[tuple[int, ...], History]] = {}  # by the output's length

    @cached_property
    def bias(self) -> tuple[Tokens, Floats]:
        bias = self._request.constraints.logit_bias
        return np.array([*bias], np.int64), np.array([*bias.values()], np.float32)

    def ceiling(self, scores: Tensor, first: bool) -> Tensor:
        """[vocabulary]: minus infinity for each masked token, and infinity for the others."""
        constraints = self._request.constraints
        first = first and bool(constraints.mask_first_tokens)
        if first not in self._ceilings:
            masked = [*constraints.mask_tokens, *(constraints.mask_first_tokens if first else ())]
            ceiling = np.full(scores.shape[1], np.inf, np.float32)
            ceiling[masked] = -np.inf
            self._ceilings[first] = torch.from_numpy(ceiling).to(scores.device)
        return self._ceilings[first]

    def history(self, output: tuple[int, ...]) -> History:
        """A row's history, which comes from its parent's unless the job has just been admitted."""
        known = self._histories.setdefault(len(output), {})
        if (history := known.get(output)) is None:
            parent = self._histories.get(len(output) - 1, {}).get(output[:-1])
            history = parent.after(output[-1]) if parent else History.of(self._request, output)
            known[output] = history
        return history

    def forget_below(self, length: int) -> None:
        """Drop the histories that no row of that length, or longer, can have as its parent."""
        for shorter in [each for each in self._histories if each < length - 1]:
            del self._histories[shorter]

    def banned(self, output: tuple[int, ...]) -> Iterator[Tokens]:
        """The tokens that the minimum length, n-gram blocking and banned phrases rule out next."""
        constraints = self._request.constraints
        if len(output) < constraints.min_new_tokens:
            yield self._end_tokens
        if constraints.no_repeat_ngram_size:
            history = self.history(output)
            assert history.matches is not None
            yield history.ids[history.matches >= constraints.no_repeat_ngram_size - 1]
        for length, endings in self._phrases.items():
            start = tuple(self.history(output).ids[-length:].tolist()) if length else ()
            if start in endings:
                yield np.array(endings[start], np.int64)

    @cached_property
    def _end_tokens(self) -> Tokens:
        return np.array([*self._request.end_tokens], np.int64)

    @cached_property
    def _phrases(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The last tokens of the banned phrases, by the length of the rest and then by the rest."""
        phrases: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *start, last in self._request.constraints.banned_phrases:
            phrases.setdefault(len(start), {}).setdefault(tuple(start), []).append(last)
        return phrases
