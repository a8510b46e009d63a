"""Applies each request's `Constraints` and grammar to its scores, in transformers' order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..contracts import Ints, Request, Row
from ..kernels.transfers import Transfers, Upload
from .rules import Mask, Rules

LARGEST_SCORE = 1e30  # keeps extreme penalties finite
Matrix: TypeAlias = Any  # a tensor, or on a CPU its numpy view, whose small edits cost far less
Places: TypeAlias = tuple[Matrix, Matrix]  # rows and tokens


@dataclass(slots=True)
class Position:
    """One position to fill: whose it is, and what was generated before it."""

    request: Request
    rules: Rules
    row: Row
    place: int  # of the row, among its job's
    generated: int  # tokens, counting those of a draft


class _Entries:
    """Entries of a score matrix, gathered so that one call changes all. They may repeat."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._tokens: list[Ints] = []

    def add(self, row: int, tokens: Ints) -> None:
        self.rows.append(row)
        self._tokens.append(tokens)

    def put(self, transfers: Transfers, values: Any) -> None:
        rows, counts = np.array([self.rows, [*map(len, self._tokens)]], np.int32)
        self._uploads = [*map(transfers.put, (rows, counts, np.concatenate(self._tokens), values))]

    def beside(self, scores: Matrix) -> tuple[Places, Matrix]:
        """The entries' places and the values, in the form that `scores` has."""
        if isinstance(scores, np.ndarray):
            rows, counts, tokens, values = (each.array for each in self._uploads)
            return (rows.repeat(counts), tokens), values
        owners, lengths, columns, numbers = (each.tensor for each in self._uploads)
        # Told the size, torch need not wait for the device to learn it.
        return (owners.repeat_interleave(lengths, output_size=len(columns)), columns), numbers


class LogitEdits:
    """What some positions' constraints do to their scores, put on the way to the device."""

    def __init__(
        self, positions: Sequence[Position], vocabulary: int, transfers: Transfers
    ) -> None:
        self._bias, self._repeats, self._counts, self._bans, self._forced = (
            _Entries() for _ in range(5)
        )
        self._masks: dict[int, Mask] = {}  # by row
        for row, position in enumerate(positions):
            self._gather(row, position, vocabulary)
            if grammar := position.row.grammar:
                allowed = grammar.allowed()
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
        if wanted.mask_tokens or (wanted.mask_first_tokens and not generated):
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
    def apply(self, tensor: Tensor) -> None:
        """Edit the scores, [positions, vocabulary], in place."""
        scores: Matrix = tensor.numpy() if tensor.is_cpu else tensor
        if self._bias.rows:
            at, bias = self._bias.beside(scores)
            scores[at] += bias
        if self._repeats.rows:
            _penalize_repeats(scores, *self._repeats.beside(scores))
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


def _penalize_repeats(scores: Matrix, at: Places, by_row: Matrix) -> None:
    where: Any = torch.where if isinstance(scores, Tensor) else np.where
    old, penalties = scores[at], by_row[at[0]]
    new = where(old < 0, old * penalties, old / penalties)
    scores[at] = new.clip(-LARGEST_SCORE, LARGEST_SCORE)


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
