"""From a step's logits to each job's candidates: the one sampler behind every backend."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..contracts import Beams, Candidates, LogprobKind, Outcome, Request, Sampling, Token
from ..errors import GenerationError
from ..kernels.ranking import Ranking
from .constraints import Slot, constrain
from .lease import RowLease
from .sampling import shape_distribution, uniform

_IN_TORCH = Ranking()


class _Recipe(NamedTuple):
    """What slots must have in common to go through the same tensor operations together."""

    search: type
    candidates: int
    logprobs: LogprobKind
    top_n: int


def choose(
    leases: Sequence[RowLease],
    logits: Tensor,
    hidden: Tensor | None = None,
    ranking: Ranking = _IN_TORCH,
) -> list[Outcome]:
    """Choose each job's candidates from a step's logits.

    `logits` has `outputs` rows for each planned row of each lease, and may be changed.
    `hidden` has the same rows, and is needed only for requests that keep their hidden states.
    """
    groups: dict[_Recipe, list[tuple[int, Slot, Outcome, list[Candidates]]]] = defaultdict(list)
    outcomes, first = [], 0
    for lease in leases:
        outcomes.append(outcome := Outcome())
        request, outputs = lease.request, lease.outputs
        lease.rules.forget_below(len(lease.rows[0].ids))
        group = groups[_recipe(request)] if outputs else []
        for place, row in enumerate(lease.rows if outputs else ()):
            positions: list[Candidates] = []
            outcome.candidates.append(positions)
            start = first + (0 if lease.in_prompt else place * outputs)
            for ahead in range(outputs):
                output = (*row.ids, *lease.draft[:ahead]) if ahead else row.ids
                slot = Slot(request, row.index, output, row.grammar, lease.rules)
                group.append((start + ahead, slot, outcome, positions))
        first += outputs * lease.planned_rows

    wanted = any(lease.request.keep_hidden for lease in leases)
    states = hidden.float().cpu().numpy() if wanted and hidden is not None else None
    tables = []
    for recipe, members in groups.items():
        rows = [row for row, *_ in members]
        whole = len(groups) == 1 and rows == list(range(len(logits)))
        scores = (logits if whole else logits[rows]).float()
        tables.append(_rank(scores, [slot for _, slot, *_ in members], recipe, ranking))
    for (recipe, members), table in zip(groups.items(), _read_back(tables), strict=True):
        for (place, slot, outcome, positions), numbers in zip(members, table, strict=True):
            positions.append(candidates := _candidates(numbers, recipe, logits.shape[1]))
            if not math.isfinite(numbers[0]):
                outcome.error = GenerationError("the model produced non-finite logits")
            if slot.request.keep_hidden and states is not None:
                candidates.hidden = states[place].copy()
    return outcomes


def score_prompt(lease: RowLease, logits: Tensor) -> dict[int, Token]:
    """The log-probabilities of the prompt tokens that follow the planned positions."""
    request = lease.request
    first = lease.computed + 1 - (request.prompt_length - len(request.prompt))
    indices = range(max(first, 0), min(first + lease.planned, len(request.prompt)))
    if not indices:
        return {}
    logprobs = logits[indices.start - first : indices.stop - first].float().log_softmax(1)
    ids = request.prompt[indices.start : indices.stop]
    own = logprobs[range(len(ids)), list(ids)].tolist()
    tops: list[Sequence[tuple[int, float]]] = [()] * len(ids)
    if request.top_n_tokens:
        values, tokens = (part.tolist() for part in _IN_TORCH.best(logprobs, request.top_n_tokens))
        tops = [list(zip(*row, strict=True)) for row in zip(tokens, values, strict=True)]
    return dict(zip(indices, map(Token, ids, own, tops), strict=True))


def _recipe(request: Request) -> _Recipe:
    return _Recipe(type(request.search), request.candidates, request.logprobs, request.top_n_tokens)


def _rank(scores: Tensor, slots: list[Slot], recipe: _Recipe, ranking: Ranking) -> Tensor:
    """For each slot: its highest logit, then ids, scores, log-probabilities, top ids and theirs.

    Ids travel as float32, which is exact up to 16 million, so that one tensor carries it all.
    """
    peak = ranking.peaks(scores)
    reported = ranking.normalized(scores.clone()) if recipe.logprobs == "raw" else None
    if recipe.search is Beams:
        scores = ranking.normalized(scores)
    constrain(scores, slots)
    if recipe.search is Sampling:
        settings = [cast(Sampling, slot.request.search) for slot in slots]
        shape_distribution(scores, settings, ranking)
        uniforms = [
            uniform(setting.seed, slot.index, len(slot.output))
            for setting, slot in zip(settings, slots, strict=True)
        ]
        tokens = ranking.draw(scores, uniforms)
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


def _read_back(tables: list[Tensor]) -> list[list[list[float]]]:
    if len(tables) > 1 and not tables[0].is_cpu:  # wait for the device once
        parts = torch.cat([table.flatten() for table in tables]).cpu()
        sizes = [table.numel() for table in tables]
        tables = [part.view_as(t) for part, t in zip(parts.split(sizes), tables, strict=True)]
    return [table.tolist() for table in tables]


def _candidates(numbers: list[float], recipe: _Recipe, vocabulary: int) -> Candidates:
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
