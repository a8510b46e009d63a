"""The sampler's passes over a whole vocabulary, in torch. On a CPU, none of them sorts it."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..contracts import Ints, Slots
from .slots import mix_in
from .transfers import Transfers

BLOCK = 64
LARGEST_SCORE = 1e30  # keeps extreme penalties finite
Matrix: TypeAlias = Any  # a tensor, or on a CPU its numpy view, whose small edits cost far less
Places: TypeAlias = tuple[Matrix, Matrix]  # rows and tokens


class Entries:
    """Entries of a score matrix, gathered so that one call changes all. They may repeat."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._tokens: list[Ints] = []

    def add(self, row: int, tokens: Ints) -> None:
        self.rows.append(row)
        self._tokens.append(tokens)

    def put(self, transfers: Transfers, values: Any) -> None:
        """Make the `uploads`: the rows, how many entries each has, the tokens, and the values."""
        rows, counts = np.array([self.rows, [*map(len, self._tokens)]], np.int32)
        self.uploads = [*map(transfers.put, (rows, counts, np.concatenate(self._tokens), values))]

    def beside(self, scores: Matrix) -> tuple[Places, Matrix]:
        """The entries' places and the values, in the form that `scores` has."""
        if isinstance(scores, np.ndarray):
            rows, counts, tokens, values = (each.array for each in self.uploads)
            return (rows.repeat(counts), tokens), values
        owners, lengths, columns, numbers = (each.tensor for each in self.uploads)
        # Told the size, torch need not wait for the device to learn it.
        return (owners.repeat_interleave(lengths, output_size=len(columns)), columns), numbers


class Ranking:
    """The passes over scores, float32 [rows, vocabulary]. Each row is treated by itself.

    Masses and uniform numbers are float64 [rows], on the scores' device.
    """

    def peaks(self, scores: Tensor) -> Tensor:
        """[rows, 1]: the highest score, or NaN where there is one."""
        return scores.amax(1, keepdim=True)

    def normalized(self, scores: Tensor) -> Tensor:
        """Log-probabilities. They may take the place of `scores`."""
        return scores.log_softmax(1)

    def best(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The `count` highest scores of each row and their tokens, best first."""
        rows, size = scores.shape
        if not scores.is_cpu or count * BLOCK * 2 > size:
            values, tokens = scores.topk(min(count, size))
            return values, tokens
        # The best tokens all lie in the best `count` blocks, or after the last whole block.
        whole = size // BLOCK * BLOCK
        blocks = scores[:, :whole].unflatten(1, (-1, BLOCK)).amax(2).topk(count).indices
        tokens = (blocks[:, :, None] * BLOCK + torch.arange(BLOCK)).flatten(1)
        if whole < size:
            tokens = torch.cat([tokens, torch.arange(whole, size).expand(rows, -1)], dim=1)
        values, places = scores.gather(1, tokens).topk(count)
        return values, tokens.gather(1, places)

    def mix_in(self, slots: Slots, scores: Tensor, hidden: Tensor) -> None:
        """Mix an associative memory's read into logits, in place."""
        mix_in(slots, scores, hidden)

    def penalize_repeats(self, scores: Tensor, seen: Entries) -> None:
        """Apply its row's repetition penalty, once, to each score that has an entry."""
        matrix: Matrix = scores.numpy() if scores.is_cpu else scores
        where: Any = np.where if scores.is_cpu else torch.where
        at, by_row = seen.beside(matrix)
        old, penalties = matrix[at], by_row[at[0]]
        new = where(old < 0, old * penalties, old / penalties)
        matrix[at] = new.clip(-LARGEST_SCORE, LARGEST_SCORE)

    def keep_nucleus(self, scores: Tensor, masses: Tensor) -> None:
        """Rule out all but each row's fewest tokens whose probabilities reach its mass."""
        probabilities = scores.softmax(1)
        scores.masked_fill_(probabilities < _nucleus_floor(probabilities, masses), -torch.inf)

    def draw(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        """One token for each row, [rows, 1], by inverting the cumulative distribution."""
        cumulative = scores.softmax(1).cumsum(1, dtype=torch.float64)
        targets = uniforms[:, None] * cumulative[:, -1:]
        return torch.searchsorted(cumulative, targets, right=True).clamp_(max=scores.shape[1] - 1)


IN_TORCH = Ranking()


def _nucleus_floor(probabilities: Tensor, masses: Tensor) -> Tensor:
    if not probabilities.is_cpu:
        ordered = probabilities.sort(descending=True).values
        inside = (ordered.cumsum(1) < masses[:, None].float()).sum(1, keepdim=True)
        return ordered.gather(1, inside.clamp(max=ordered.shape[1] - 1))
    floors = np.zeros((len(masses), 1), dtype=np.float32)
    for floor, row, mass in zip(floors, probabilities.numpy(), masses.tolist(), strict=True):
        # Tokens under this bound cannot together make up what the nucleus leaves out.
        likely = np.sort(row[row >= (1 - mass) / len(row) / 2])[::-1]
        if len(likely):
            floor[0] = likely[
                min(int(likely.cumsum(dtype=np.float64).searchsorted(mass)), len(likely) - 1)
            ]
    return torch.from_numpy(floors)
