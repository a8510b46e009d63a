"""Each request's `Constraints` and grammar, applied to its scores in transformers' order.

A job's constraints become arrays once, and are then updated by one token a step.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ..contracts import Floats, Grammar, Ints, Mask, Request, Row
from ..kernels.ranking import IN_TORCH, LARGEST_SCORE, Entries, Matrix, Places, Ranking
from ..kernels.transfers import Transfers, Upload

FEW_MASKED = 8  # tokens, which a CPU strikes out sooner than it passes over the vocabulary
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
        self.struck = tuple(wanted.mask_tokens) if len(wanted.mask_tokens) <= FEW_MASKED else ()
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
        if known and not (draft or self._blocking) and self._took_one_token(rows, known):
            return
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

    def _took_one_token(self, rows: Sequence[Row], known: int) -> bool:
        """The usual step of a penalized job, in short. Returns False if this is another."""
        column, (earlier, *forks) = self._output_start + known, self._rows
        if forks or len(rows) > 1 or column >= self._seen.shape[1]:
            return False
        if len(new := rows[0].since(known - 1)) != 2 or new[0] is not earlier.last:
            return False
        self._seen[0, column], self._rows, self._draft = new[1].id, rows, ()
        return True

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


@dataclass(slots=True)
class Position:
    """One position to fill: whose it is, and what was generated before it."""

    request: Request
    rules: Rules
    row: Row
    place: int  # of the row, among its job's
    generated: int  # tokens, counting those of a draft
    grammar: Grammar | None = None  # its state after those tokens


class LogitEdits:
    """What some positions' constraints do to their scores, put on the way to the device."""

    def __init__(
        self, positions: Sequence[Position], vocabulary: int, transfers: Transfers
    ) -> None:
        self._bias, self._repeats, self._counts, self._bans, self._forced = (
            Entries() for _ in range(5)
        )
        self._masks: dict[int, Mask] = {}  # by row
        self._struck: dict[tuple[int, ...], list[int]] = defaultdict(list)  # rows, by their tokens
        self._strikes = transfers.local
        for row, position in enumerate(positions):
            self._gather(row, position, vocabulary)
            if grammar := position.grammar:
                allowed = grammar.allowed()
                if len(allowed) != vocabulary:  # a draft model's may be padded differently
                    allowed = np.pad(allowed, (0, vocabulary))[:vocabulary]
                self._masks[row] = allowed & self._masks[row] if row in self._masks else allowed
        self._put(positions, transfers)

    def _gather(self, row: int, position: Position, vocabulary: int) -> None:
        wanted, rules, generated = position.request.constraints, position.rules, position.generated
        if wanted.logit_bias:
            self._bias.add(row, rules.bias[0])
        if wanted.repetition_penalty != 1:
            self._repeats.add(row, rules.seen(position.place, generated, with_prompt=True))
        if wanted.frequency_penalty or wanted.presence_penalty:
            self._counts.add(row, rules.seen(position.place, generated, with_prompt=False))
        for tokens in rules.banned(position.place, generated) if rules.bans else ():
            self._bans.add(row, tokens)
        if generated in wanted.forced_tokens:
            self._forced.add(row, np.array([wanted.forced_tokens[generated]], np.int32))
        if self._strikes and rules.struck and (generated or not wanted.mask_first_tokens):
            self._struck[rules.struck].append(row)
        elif wanted.mask_tokens or (wanted.mask_first_tokens and not generated):
            self._masks[row] = rules.allowed(vocabulary, first=not generated)

    def _put(self, positions: Sequence[Position], transfers: Transfers) -> None:
        wanted = [position.request.constraints for position in positions]
        if rows := self._bias.rows:
            self._bias.put(
                transfers, np.concatenate([positions[row].rules.bias[1] for row in rows])
            )
        if self._repeats.rows:
            penalties = np.clip(
                [each.repetition_penalty for each in wanted], 1 / LARGEST_SCORE, LARGEST_SCORE
            )
            self._repeats.put(transfers, penalties.astype(np.float32))
        if self._counts.rows:
            costs = [(each.frequency_penalty, each.presence_penalty) for each in wanted]
            self._counts.put(transfers, np.array(costs, np.float64))
        # The values go as arrays, since torch would upload a plain number by itself.
        if self._bans.rows:
            self._bans.put(transfers, np.array([-np.inf], np.float32))
        if self._forced.rows:
            self._forced.put(transfers, np.array([[-np.inf], [0]], np.float32))
        self._bits: tuple[Upload, Upload] | None = None
        if self._masks and not transfers.local:
            bits = [np.packbits(mask, bitorder="little") for mask in self._masks.values()]
            self._bits = transfers.put([*self._masks]), transfers.put(bits)

    @np.errstate(over="ignore")
    def apply(self, tensor: Tensor, ranking: Ranking = IN_TORCH) -> None:
        """Edit the scores, [positions, vocabulary], in place."""
        scores: Matrix = tensor.numpy() if tensor.is_cpu else tensor
        if self._bias.rows:
            at, bias = self._bias.beside(scores)
            scores[at] += bias
        if self._repeats.rows:
            ranking.penalize_repeats(tensor, self._repeats)
        if self._counts.rows:
            _penalize_counts(tensor, *self._counts.beside(tensor))
        if self._bans.rows:
            at, never = self._bans.beside(scores)
            scores[at] = never
        if self._forced.rows:
            at, (never, certain) = self._forced.beside(scores)
            scores[at[0]], scores[at] = never, certain
        if self._bits:
            _mask_by_bits(tensor, *(upload.tensor for upload in self._bits))
        else:
            _mask_by_ceilings(tensor, self._masks)
        for struck, rows in self._struck.items():
            for token in struck:
                scores[rows, token] = -np.inf


def _penalize_counts(scores: Tensor, at: Places, by_row: Tensor) -> None:
    """Each token of an output is an entry, so a token's count is that of its entries."""
    flat = at[0] * scores.shape[1] + at[1]
    counts = flat.new_zeros(scores.numel()).index_add_(0, flat, torch.ones_like(flat))[flat]
    for_each_use, for_any = by_row[at[0]].unbind(1)
    scores[at] -= (for_each_use * counts + for_any).float()


def _mask_by_bits(scores: Tensor, rows: Tensor, bits: Tensor) -> None:
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    allowed = (bits[:, :, None] >> shifts & 1).flatten(1)[:, : scores.shape[1]]
    scores[rows] = scores[rows].masked_fill_(allowed == 0, -torch.inf)


def _mask_by_ceilings(scores: Tensor, masks: dict[int, Mask]) -> None:
    """On a CPU, clamping is ten times faster than a masked fill. A job's rows share a mask."""
    for _, group in groupby(masks, key=lambda row: id(masks[row])):
        rows = [*group]
        ceiling = torch.as_tensor(masks[rows[0]]).float().sub_(0.5).mul_(torch.inf)
        for row in rows:
            scores[row].clamp_(max=ceiling)
