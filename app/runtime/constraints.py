"""Applies each request's `Constraints` and grammar to its scores, in transformers' order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..contracts import Grammar, Request

LARGEST_SCORE = 1e30  # keeps extreme penalties finite
Matrix: TypeAlias = Any  # a tensor, or on a CPU its numpy view, whose small edits cost far less


@dataclass(slots=True)
class Slot:
    """One position to fill: whose it is, and the tokens generated before it."""

    request: Request
    index: int
    output: tuple[int, ...]
    grammar: Grammar | None = None


class _Edits:
    """Entries of a score matrix with a number for each, gathered so that one call changes all."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self.tokens: list[int] = []
        self.values: list[float] = []

    def add(self, row: int, tokens: Sequence[int], values: Sequence[float] = ()) -> None:
        self.rows += [row] * len(tokens)
        self.tokens += tokens
        self.values += values

    def on(self, scores: Matrix) -> tuple[tuple[Matrix, Matrix], Matrix]:
        rows, tokens = _beside(scores, np.array([self.rows, self.tokens]))
        return (rows, tokens), _beside(scores, np.array(self.values, dtype=np.float32))


def _beside(scores: Matrix, array: Matrix) -> Matrix:
    return torch.from_numpy(array).to(scores.device) if isinstance(scores, Tensor) else array


@np.errstate(over="ignore")
def constrain(tensor: Tensor, slots: Sequence[Slot]) -> None:
    """Edit the scores, [slots, vocabulary], in place."""
    scores: Matrix = tensor.numpy() if tensor.is_cpu else tensor
    where: Any = np.where if tensor.is_cpu else torch.where
    bias, repeats, counts, bans, forced, masks = (_Edits() for _ in range(6))
    for row, slot in enumerate(slots):
        rules, position = slot.request.constraints, len(slot.output)
        if rules.logit_bias:
            bias.add(row, list(rules.logit_bias), list(rules.logit_bias.values()))
        if rules.repetition_penalty != 1:
            seen = list({*slot.request.prompt, *slot.output})
            repeats.add(row, seen, [rules.repetition_penalty] * len(seen))
        if rules.frequency_penalty or rules.presence_penalty:
            uses = Counter(slot.output)
            costs = [rules.frequency_penalty * n + rules.presence_penalty for n in uses.values()]
            counts.add(row, list(uses), costs)
        if rules.no_repeat_ngram_size or rules.banned_phrases or position < rules.min_new_tokens:
            bans.add(row, list(_banned(slot)))
        if position in rules.forced_tokens:
            forced.add(row, [rules.forced_tokens[position]])
        if rules.mask_tokens or rules.mask_first_tokens:
            masks.add(row, [*rules.mask_tokens, *(() if position else rules.mask_first_tokens)])
    if bias.rows:
        at, values = bias.on(scores)
        scores[at] += values
    if repeats.rows:
        at, values = repeats.on(scores)
        old = scores[at]
        values = values.clip(1 / LARGEST_SCORE, LARGEST_SCORE)
        new = where(old < 0, old * values, old / values)
        scores[at] = new.clip(-LARGEST_SCORE, LARGEST_SCORE)
    if counts.rows:
        at, values = counts.on(scores)
        scores[at] -= values
    if bans.rows:
        scores[bans.on(scores)[0]] = -torch.inf
    if forced.rows:
        at, _ = forced.on(scores)
        scores[at[0]] = -torch.inf
        scores[at] = 0.0
    if masks.rows:
        scores[masks.on(scores)[0]] = -torch.inf
    for row, slot in enumerate(slots):
        if slot.grammar:
            allowed = torch.from_numpy(slot.grammar.allowed()).to(tensor.device)
            tensor[row].masked_fill_(~allowed, -torch.inf)


def _banned(slot: Slot) -> Iterator[int]:
    rules = slot.request.constraints
    if len(slot.output) < rules.min_new_tokens:
        yield from slot.request.end_tokens
    if rules.no_repeat_ngram_size or rules.banned_phrases:
        history = [*slot.request.prompt, *slot.output]
        if rules.no_repeat_ngram_size:
            yield from _completing_a_repeat(history, rules.no_repeat_ngram_size)
        for *start, last in rules.banned_phrases:
            if not start or history[-len(start) :] == start:
                yield last


def _completing_a_repeat(history: list[int], size: int) -> Iterator[int]:
    if size == 1:
        yield from history
        return
    tail, after = history[1 - size :], size - 2
    try:
        while history:  # `index` finds the places worth comparing at the speed of C
            after = history.index(tail[-1], after, -1) + 1
            if history[after + 1 - size : after] == tail:
                yield history[after]
    except ValueError:
        return
