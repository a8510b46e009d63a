"""A job's constraints as arrays, made once and then updated by one token a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..contracts import Floats, Ints, Request, Row

Mask = NDArray[np.bool_]  # [vocabulary]: whether each token is allowed
ROOM = 256  # tokens that an array grows by


@dataclass(slots=True)
class History:
    """What blocking needs to know of one row. It is never changed, so forks can share it."""

    ids: Ints  # the prompt's and the output's
    # For each position, how many of the tokens before it equal the last ones of `ids`. It is kept
    # only for n-gram blocking, and is exact up to one less than the n-gram's size.
    matches: Ints | None

    @classmethod
    def of(cls, request: Request, output: Sequence[int]) -> "History":
        ids = np.array([*request.prompt, *output], np.int32)
        matches, size = None, request.constraints.no_repeat_ngram_size
        if size:
            matches = np.zeros(len(ids), np.int32)
            for token in ids[max(0, len(ids) - size + 1) :]:
                matches = _matches_after(token, ids[:-1], matches[:-1])
        return cls(ids, matches)

    def after(self, tokens: Sequence[int]) -> "History":
        ids, matches = self.ids, self.matches
        for token in tokens:
            if matches is not None:
                matches = _matches_after(token, ids, matches)
            ids = np.append(ids, np.int32(token))
        return History(ids, matches)


def _matches_after(token: int, ids: Ints, matches: Ints) -> Ints:
    """A match goes on, one position later, wherever the next token is `token` too."""
    longer = np.zeros(len(ids) + 1, np.int32)
    np.multiply(matches + 1, ids == token, out=longer[1:])
    return longer


def _continues(row: Row, earlier: Row) -> bool:
    return row.length >= earlier.length and row.since(earlier.length - 1)[0] is earlier.last


class Rules:
    """One job's constraints, in the form that the sampler applies."""

    def __init__(self, request: Request) -> None:
        self._request, self._masks = request, dict[bool, Mask]()
        wanted = request.constraints
        self._penalized = wanted.repetition_penalty != 1 or bool(
            wanted.frequency_penalty or wanted.presence_penalty
        )
        self._blocking = bool(wanted.no_repeat_ngram_size or wanted.banned_phrases)
        self.bans = self._blocking or wanted.min_new_tokens > 0
        self._histories: list[History] = []  # of each row, if n-grams or phrases are blocked
        self._rows: Sequence[Row] = ()  # as of the last `follow`
        self._draft: Sequence[int] = ()
        # For penalties, [rows, room]: the prompt's distinct tokens, and then each row's output.
        self._seen = np.unique(np.array(request.prompt if self._penalized else (), np.int32))[None]
        self._output_start = self._seen.shape[1]

    @cached_property
    def bias(self) -> tuple[Ints, Floats]:
        bias = self._request.constraints.logit_bias
        return np.array([*bias], np.int32), np.array([*bias.values()], np.float32)

    def allowed(self, vocabulary: int, first: bool) -> Mask:
        """The tokens that are not masked, at the first position or at a later one."""
        constraints = self._request.constraints
        first = first and bool(constraints.mask_first_tokens)
        if first not in self._masks:
            masked = [*constraints.mask_tokens, *(constraints.mask_first_tokens if first else ())]
            self._masks[first] = np.ones(vocabulary, np.bool_)
            self._masks[first][masked] = False
        return self._masks[first]

    def follow(self, rows: Sequence[Row], draft: Sequence[int] = ()) -> None:
        """Take in what the rows have gained since the last call, and a lone row's draft."""
        if not (self._penalized or self._blocking):
            return
        known = self._rows[0].length if self._rows else 0
        if known and len(self._rows) == 1 and not _continues(rows[0], self._rows[0]):
            known = 0  # a draft model's row has been rolled back
        parents = self._parents(rows, known) if known and len(self._rows) > 1 else [0] * len(rows)
        if self._penalized:
            self._see(rows, draft, known, parents)
        if self._blocking and known:
            pairs = zip(parents, rows, strict=True)
            self._histories = [self._histories[at].after(row.ids_since(known)) for at, row in pairs]
        elif self._blocking:
            fresh = {ids: History.of(self._request, ids) for ids in {row.ids for row in rows}}
            self._histories = [fresh[row.ids] for row in rows]
        self._rows, self._draft = rows, draft

    def _parents(self, rows: Sequence[Row], known: int) -> list[int]:
        """Each row's place among the last ones: it has the very token objects of its parent."""
        places = {id(row.last): place for place, row in enumerate(self._rows)}
        return [places[id(row.since(known - 1)[0])] for row in rows]

    def _see(
        self, rows: Sequence[Row], draft: Sequence[int], known: int, parents: list[int]
    ) -> None:
        start, seen = self._output_start + known, self._seen
        if len(seen) > 1 or len(rows) > 1:
            seen = seen[parents]
        if (missing := self._output_start + rows[0].length + len(draft) - seen.shape[1]) > 0:
            seen = np.pad(seen, ((0, 0), (0, missing + ROOM)))
        for place, row in enumerate(rows):
            for column, token in enumerate((*row.ids_since(known), *draft), start):
                seen[place, column] = token
        self._seen = seen

    def seen(self, row: int, generated: int, with_prompt: bool) -> Ints:
        """A row's first output tokens, after the prompt's distinct ones if those are wanted."""
        start = self._output_start
        return self._seen[row, 0 if with_prompt else start : start + generated]

    def banned(self, row: int, generated: int) -> Iterator[Ints]:
        """The tokens that the minimum length, n-gram blocking and banned phrases rule out next."""
        constraints = self._request.constraints
        if generated < constraints.min_new_tokens:
            yield self._end_tokens
        if not self._blocking:
            return
        history = self._histories[row].after(self._draft[: generated - self._rows[0].length])
        if history.matches is not None:
            yield history.ids[history.matches >= constraints.no_repeat_ngram_size - 1]
        for length, endings in self._phrases.items():
            start = tuple(history.ids[-length:].tolist()) if length else ()
            if start in endings:
                yield np.array(endings[start], np.int32)

    @cached_property
    def _end_tokens(self) -> Ints:
        return np.array([*self._request.end_tokens], np.int32)

    @cached_property
    def _phrases(self) -> dict[int, dict[tuple[int, ...], list[int]]]:
        """The last tokens of the banned phrases, by the length of the rest and then by the rest."""
        phrases: dict[int, dict[tuple[int, ...], list[int]]] = {}
        for *start, last in self._request.constraints.banned_phrases:
            phrases.setdefault(len(start), {}).setdefault(tuple(start), []).append(last)
        return phrases
