"""From a step's logits to each job's candidates: the one sampler behind every backend."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..contracts import Beams, Candidates, LogprobKind, Outcome, Sampling, Slots, Token
from ..errors import GenerationError
from ..kernels.ranking import IN_TORCH, Ranking
from ..kernels.transfers import Download, Transfers
from .constraints import LogitEdits, Position
from .filters import Filters, uniform
from .lease import RowLease

SLICE_SCORES = 1 << 23  # ranked at once; a filter that sorts needs a dozen times their memory


class _Recipe(NamedTuple):
    """What positions must have in common to go through the same tensor operations together."""

    search: type
    candidates: int
    logprobs: LogprobKind
    top_n: int


# A row of the logits, its position, and where its candidates go.
_Member = tuple[int, Position, Outcome, list[Candidates]]


def choose(
    leases: Sequence[RowLease],
    logits: Tensor,
    hidden: Tensor | None = None,
    ranking: Ranking = IN_TORCH,
) -> list[Outcome]:
    """Choose each job's candidates from a step's logits.

    `logits` has `outputs` rows for each planned row of each lease, and may be changed.
    `hidden` has the same rows, and is needed only for requests that use a memory.
    """
    transfers = Transfers(logits.device)
    *firsts, _ = accumulate((lease.outputs * lease.planned_rows for lease in leases), initial=0)
    sampler = Sampler(leases, firsts, logits.shape[1], transfers)
    transfers.send()
    sampler.rank(logits, hidden, ranking)
    transfers.receive()
    return sampler.outcomes()


def slice_rows(vocabulary: int) -> int:
    return max(1, SLICE_SCORES // vocabulary)


class Sampler:
    """`choose` in its three stages, for a backend whose own transfers go with the sampler's."""

    def __init__(
        self,
        leases: Sequence[RowLease],
        firsts: Sequence[int],
        vocabulary: int,
        transfers: Transfers,
    ) -> None:
        """`firsts` has each lease's first row of the logits."""
        groups: dict[tuple[type, int, LogprobKind, int], list[_Member]] = defaultdict(list)
        self._outcomes = [Outcome() for _ in leases]
        self._memories: list[tuple[Slots, slice]] = []  # each with its rows of the logits
        for lease, first, outcome in zip(leases, firsts, self._outcomes, strict=True):
            request, outputs, rules = lease.request, lease.outputs, lease.rules
            if not outputs:
                continue
            rules.follow(lease.rows, lease.draft)
            group, shared = (
                groups[
                    type(request.search), request.candidates, request.logprobs, request.top_n_tokens
                ],
                lease.in_prompt,
            )
            for place, row in enumerate(lease.rows):
                chosen: list[Candidates] = []
                outcome.candidates.append(chosen)
                start = first if shared else first + place * outputs
                grammar = row.grammar
                for ahead in range(outputs):
                    if ahead and grammar:
                        grammar = grammar.after(lease.draft[ahead - 1])
                    position = Position(request, rules, row, place, row.length + ahead, grammar)
                    group.append((start + ahead, position, outcome, chosen))
            if request.slots:
                rows = slice(first, first + outputs * lease.planned_rows)
                self._memories.append((request.slots, rows))
        most = slice_rows(vocabulary)
        parts = [
            (_Recipe(*recipe), members[start : start + most])
            for recipe, members in groups.items()
            for start in range(0, len(members), most)
        ]
        self._slices = [_Slice(*part, vocabulary, transfers, len(parts) == 1) for part in parts]
        self._transfers, self._vocabulary = transfers, vocabulary
        self._keeps_hidden = any(lease.request.keep_hidden for lease in leases)
        self._hidden: Download | None = None

    def rank(self, logits: Tensor, hidden: Tensor | None, ranking: Ranking) -> None:
        """The device's part, once the transfers are sent."""
        if self._keeps_hidden and hidden is not None:
            self._hidden = self._transfers.fetch(hidden)
        for slots, rows in self._memories:
            assert hidden is not None
            logits = logits.float()
            ranking.mix_in(slots, logits[rows], hidden[rows])
        self._tables = [self._transfers.fetch(each.rank(logits, ranking)) for each in self._slices]

    def chosen(self, leases: Iterable[RowLease]) -> tuple[Tensor, list[int]]:
        """Each position's best token, on the device, and the places of these one-row leases."""
        members = (member for each in self._slices for member in each.members)
        places = {member[1].rules: place for place, member in enumerate(members)}
        first, *others = (each.tokens[:, 0] for each in self._slices)
        tokens = torch.cat([first, *others]) if others else first
        return tokens, [places[lease.rules] for lease in leases]

    def outcomes(self) -> list[Outcome]:
        """The result, once the transfers are received."""
        for each, table in zip(self._slices, self._tables, strict=True):
            for member, numbers in zip(each.members, table.array.tolist(), strict=True):
                row, position, outcome, chosen = member
                chosen.append(candidates := _candidates(numbers, each.recipe, self._vocabulary))
                if not math.isfinite(numbers[0]):
                    outcome.error = GenerationError("the model produced non-finite logits")
                if self._hidden and position.request.keep_hidden:
                    candidates.hidden = self._hidden.array[row].copy()
        return self._outcomes


class _Slice:
    """Positions of one recipe that are ranked together."""

    def __init__(
        self,
        recipe: _Recipe,
        members: list[_Member],
        vocabulary: int,
        transfers: Transfers,
        alone: bool,
    ) -> None:
        self.recipe, self.members = recipe, members
        positions = [member[1] for member in members]
        rows = [member[0] for member in members]
        # A slice that has the first rows of the logits to itself edits them where they are.
        self._rows = None if alone and rows == [*range(len(rows))] else transfers.put(rows)
        self._edits = LogitEdits(positions, vocabulary, transfers)
        if recipe.search is Sampling:
            settings = cast(list[Sampling], [position.request.search for position in positions])
            self._filters = Filters(settings, transfers)
            uniforms = [
                uniform(setting.seed, position.row.index, position.generated)
                for setting, position in zip(settings, positions, strict=True)
            ]
            self._uniforms = transfers.put(uniforms)

    def rank(self, logits: Tensor, ranking: Ranking) -> Tensor:
        """By position: its peak logit, then ids, scores, log-probabilities, top ids and theirs.

        Ids travel as float32, which is exact up to 16 million, so that one tensor carries it all.
        """
        recipe, rows = self.recipe, self._rows
        scores = logits[rows.tensor if rows else slice(len(self.members))].float()
        peak = ranking.peaks(scores)
        reported = ranking.normalized(scores.clone()) if recipe.logprobs == "raw" else None
        if recipe.search is Beams:
            scores = ranking.normalized(scores)
        self._edits.apply(scores, ranking)
        if recipe.search is Sampling:
            self._filters.apply(scores, ranking)
            tokens = ranking.draw(scores, self._uniforms.tensor)
            values = scores.gather(1, tokens)
        else:
            values, tokens = ranking.best(scores, recipe.candidates)
        self.tokens, columns = tokens, [peak, tokens, values]
        if recipe.logprobs == "final":
            reported = scores if recipe.search is Beams else ranking.normalized(scores)
        if reported is not None:
            columns.append(reported.gather(1, tokens))
            if recipe.top_n:
                columns += reversed(ranking.best(reported, recipe.top_n))
        return torch.cat(columns, dim=1)


def _candidates(numbers: list[float], recipe: _Recipe, vocabulary: int) -> Candidates:
    if len(numbers) == 3 and numbers[2] > -math.inf:  # one token and its score, as for most rows
        return Candidates([int(numbers[1])], numbers[2:])
    count = min(recipe.candidates, vocabulary)
    scores = numbers[1 + count : 1 + 2 * count]
    while scores and not scores[-1] > -math.inf:
        scores.pop()
    candidates = Candidates(list(map(int, numbers[1 : 1 + len(scores)])), scores)
    if recipe.logprobs != "none":
        candidates.logprobs = numbers[1 + 2 * count : 1 + 3 * count]
        if top := numbers[1 + 3 * count :]:
            pairs = zip(top[: len(top) // 2], top[len(top) // 2 :], strict=True)
            candidates.top = [(int(token), value) for token, value in pairs if value > -math.inf]
    return candidates


class PromptScores:
    """The prompt tokens that follow a lease's planned positions. It has the stages of `Sampler`."""

    def __init__(self, lease: RowLease, vocabulary: int, transfers: Transfers) -> None:
        self._request = request = lease.request
        first = lease.computed + 1 - (request.prompt_length - len(request.prompt))
        self._indices = range(max(first, 0), min(first + lease.planned, len(request.prompt)))
        self._skipped = self._indices.start - first  # positions that an embedding follows
        self._ids = transfers.put([request.prompt[index] for index in self._indices], np.int64)
        self._top_n, self._most = min(request.top_n_tokens, vocabulary), slice_rows(vocabulary)
        self._transfers = transfers
        self._tables: list[Download] = []
        self._hidden: Download | None = None

    def score(
        self,
        hidden: Tensor | None,
        logits_of: Callable[[slice], Tensor],
        ranking: Ranking = IN_TORCH,
    ) -> None:
        """`hidden` has a row for each planned position, and `logits_of` gets a slice of those."""
        first, end = self._skipped, self._skipped + len(self._indices)
        if self._request.prompt_hidden:
            assert hidden is not None
            self._hidden = self._transfers.fetch(hidden[first:end].clone())  # it outlasts the pass
            return
        for start in range(first, end, self._most):
            part = slice(start, min(start + self._most, end))
            logits = logits_of(part).float()
            if slots := self._request.slots:
                assert hidden is not None
                ranking.mix_in(slots, logits := logits.clone(), hidden[part])
            logprobs = logits.log_softmax(1)
            columns = [
                logprobs.gather(1, self._ids.tensor[start - first : part.stop - first, None])
            ]
            if self._top_n:
                columns += IN_TORCH.best(logprobs, self._top_n)
            self._tables.append(self._transfers.fetch(torch.cat(columns, dim=1)))

    def tokens(self) -> dict[int, Token]:
        """By index in the prompt."""
        count, ids = self._top_n, self._ids.array.tolist()
        if self._hidden:
            states = zip(self._indices, ids, self._hidden.array.copy(), strict=True)
            return {index: Token(token, hidden=state) for index, token, state in states}
        rows = [row for table in self._tables for row in table.array.tolist()]
        return {
            index: Token(token, own, [*zip(map(int, top[count:]), top[:count], strict=True)] or ())
            for index, token, (own, *top) in zip(self._indices, ids, rows, strict=True)
        }


def score_prompt(lease: RowLease, logits: Tensor, hidden: Tensor | None = None) -> dict[int, Token]:
    """`PromptScores` in one call, from all the planned positions. Only memories need `hidden`."""
    transfers = Transfers(logits.device)
    scores = PromptScores(lease, logits.shape[1], transfers)
    transfers.send()
    scores.score(hidden, lambda part: logits[part])
    transfers.receive()
    return scores.tokens()
