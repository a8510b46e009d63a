"""Applies each request's `Constraints` and grammar to its scores, in transformers' order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..contracts import Grammar, Request
from .rules import Rules, Tokens

LARGEST_SCORE = 1e30  # keeps extreme penalties finite
Matrix: TypeAlias = Any  # a tensor, or on a CPU its numpy view, whose small edits cost far less


@dataclass(slots=True)
class Slot:
    """One position to fill: whose it is, and the tokens generated before it."""

    request: Request
    index: int
    output: tuple[int, ...]
    grammar: Grammar | None = None
    rules: Rules | None = None  # the job's, if it keeps them from step to step


class _Edits:
    """Entries of a score matrix with a number for each, gathered so that one call changes all."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._tokens: list[Tokens] = []
        self._values: list[Any] = []

    def add(self, row: int, tokens: Tokens, values: Any = None) -> None:
        self.rows.append(row)
        self._tokens.append(tokens)
        self._values.append(values)

    def places(self, scores: Matrix) -> tuple[Matrix, Matrix]:
        rows = np.repeat(self.rows, [len(tokens) for tokens in self._tokens])
        rows, tokens = _beside(scores, np.stack([rows, np.concatenate(self._tokens)]))
        return rows, tokens

    def values(self, scores: Matrix) -> Matrix:
        return _beside(scores, np.concatenate(self._values, dtype=np.float32))


def _beside(scores: Matrix, array: Matrix) -> Matrix:
    return torch.from_numpy(array).to(scores.device) if isinstance(scores, Tensor) else array


@np.errstate(over="ignore")
def constrain(tensor: Tensor, slots: Sequence[Slot]) -> None:
    """Edit the scores, [slots, vocabulary], in place."""
    scores: Matrix = tensor.numpy() if tensor.is_cpu else tensor
    bias, repeats, counts, bans, forced = (_Edits() for _ in range(5))
    ceilings: list[tuple[int, Tensor]] = []
    for row, slot in enumerate(slots):
        wanted, output = slot.request.constraints, slot.output
        rules = slot.rules or Rules(slot.request)
        if wanted.logit_bias:
            bias.add(row, *rules.bias)
        if wanted.repetition_penalty != 1:
            seen = rules.history(output).distinct
            repeats.add(row, seen, np.full(len(seen), wanted.repetition_penalty))
        if wanted.frequency_penalty or wanted.presence_penalty:
            history = rules.history(output)
            used = history.uses > 0
            costs = wanted.frequency_penalty * history.uses[used] + wanted.presence_penalty
            counts.add(row, history.distinct[used], costs)
        for tokens in rules.banned(output):
            bans.add(row, tokens)
        if len(output) in wanted.forced_tokens:
            forced.add(row, np.array([wanted.forced_tokens[len(output)]]))
        if wanted.mask_tokens or (wanted.mask_first_tokens and not output):
            ceilings.append((row, rules.ceiling(tensor, first=not output)))
    if bias.rows:
        scores[bias.places(scores)] += bias.values(scores)
    if repeats.rows:
        _penalize_repeats(scores, repeats)
    if counts.rows:
        scores[counts.places(scores)] -= counts.values(scores)
    if bans.rows:
        scores[bans.places(scores)] = -torch.inf
    if forced.rows:
        at = forced.places(scores)
        scores[at[0]] = -torch.inf
        scores[at] = 0.0
    # A job's rows are neighbours, and share one ceiling.
    for _, group in groupby(ceilings, key=lambda entry: id(entry[1])):
        (first, ceiling), *others = group
        tensor[first : first + 1 + len(others)].clamp_(max=ceiling)
    for row, slot in enumerate(slots):
        if slot.grammar:
            # As a ceiling too, since a masked fill is ten times slower on a CPU.
            allowed = _beside(scores, slot.grammar.allowed())
            tensor[row].clamp_(max=torch.as_tensor(allowed).float().sub_(0.5).mul_(torch.inf))


def _penalize_repeats(scores: Matrix, repeats: _Edits) -> None:
    where: Any = torch.where if isinstance(scores, Tensor) else np.where
    at = repeats.places(scores)
    old, penalties = scores[at], repeats.values(scores).clip(1 / LARGEST_SCORE, LARGEST_SCORE)
    new = where(old < 0, old * penalties, old / penalties)
    scores[at] = new.clip(-LARGEST_SCORE, LARGEST_SCORE)
