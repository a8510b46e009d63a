"""From a step's logits to each job's candidates: the one sampler behind every backend."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..contracts import Beams, Candidates, LogprobKind, Outcome, Sampling, Slots
from ..errors import GenerationError
from ..kernels.ranking import IN_TORCH, Ranking
from ..kernels.transfers import Download, Transfers
from .constraints import Edits, Slot
from .lease import RowLease
from .sampling import Filters, uniform

SLICE_SCORES = 1 << 23  # ranked at once; a filter that sorts needs a dozen times their memory


class _Recipe(NamedTuple):
    """What slots must have in common to go through the same tensor operations together."""

    search: type
    candidates: int
    logprobs: LogprobKind
    top_n: int


# A row of the logits, its slot, and where its candidates go.
_Member = tuple[int, Slot, Outcome, list[Candidates]]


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
    choice = Choice(leases, logits.shape[1], transfers)
    transfers.send()
    choice.rank(logits, hidden, ranking)
    transfers.receive()
    return choice.outcomes()


def slice_rows(vocabulary: int) -> int:
    return max(1, SLICE_SCORES // vocabulary)


class Choice:
    """`choose` in its three stages, for a backend whose own transfers go with the sampler's."""

    def __init__(self, leases: Sequence[RowLease], vocabulary: int, transfers: Transfers) -> None:
        groups: dict[tuple[type, int, LogprobKind, int], list[_Member]] = defaultdict(list)
        self._outcomes, first = [Outcome() for _ in leases], 0
        self._memories: list[tuple[Slots, slice]] = []  # each with its rows of the logits
        for lease, outcome in zip(leases, self._outcomes, strict=True):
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
                positions: list[Candidates] = []
                outcome.candidates.append(positions)
                start = first if shared else first + place * outputs
                for ahead in range(outputs):
                    slot = Slot(request, rules, row, place, len(row.ids) + ahead)
                    group.append((start + ahead, slot, outcome, positions))
            rows = outputs if shared else outputs * len(lease.rows)
            if request.slots:
                self._memories.append((request.slots, slice(first, first + rows)))
            first += rows
        most = slice_rows(vocabulary)
        self._slices = [
            _Slice(_Recipe(*recipe), members[start : start + most], vocabulary, transfers)
            for recipe, members in groups.items()
            for start in range(0, len(members), most)
        ]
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
        self._tables = [
            self._transfers.fetch(each.rank(logits, ranking, alone=len(self._slices) == 1))
            for each in self._slices
        ]

    def outcomes(self) -> list[Outcome]:
        """The result, once the transfers are received."""
        for each, table in zip(self._slices, self._tables, strict=True):
            for member, numbers in zip(each.members, table.array.tolist(), strict=True):
                row, slot, outcome, positions = member
                positions.append(candidates := _candidates(numbers, each.recipe, self._vocabulary))
                if not math.isfinite(numbers[0]):
                    outcome.error = GenerationError("the model produced non-finite logits")
                if self._hidden and slot.request.keep_hidden:
                    candidates.hidden = self._hidden.array[row].copy()
        return self._outcomes


class _Slice:
    """Slots of one recipe that are ranked together."""

    def __init__(
        self, recipe: _Recipe, members: list[_Member], vocabulary: int, transfers: Transfers
    ) -> None:
        self.recipe, self.members = recipe, members
        slots = [member[1] for member in members]
        self._rows = transfers.put([member[0] for member in members])
        self._edits = Edits(slots, vocabulary, transfers)
        if recipe.search is Sampling:
            settings = cast(list[Sampling], [slot.request.search for slot in slots])
            self._filters = Filters(settings, transfers)
            uniforms = [
                uniform(setting.seed, slot.row.index, slot.generated)
                for setting, slot in zip(settings, slots, strict=True)
            ]
            self._uniforms = transfers.put(uniforms)

    def rank(self, logits: Tensor, ranking: Ranking, alone: bool) -> Tensor:
        """For each slot: its peak logit, then ids, scores, log-probabilities, top ids and theirs.

        Ids travel as float32, which is exact up to 16 million, so that one tensor carries it all.
        """
        recipe, whole = self.recipe, alone and self._rows.array.tolist() == [*range(len(logits))]
        scores = (logits if whole else logits[self._rows.tensor]).float()
        peak = ranking.peaks(scores)
        reported = ranking.normalized(scores.clone()) if recipe.logprobs == "raw" else None
        if recipe.search is Beams:
            scores = ranking.normalized(scores)
        self._edits.apply(scores)
        if recipe.search is Sampling:
            self._filters.apply(scores, ranking)
            tokens = ranking.draw(scores, self._uniforms.tensor)
            values = scores.gather(1, tokens)
        else:
            values, tokens = ranking.best(scores, recipe.candidates)
        columns = [peak, tokens, values]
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
