"""The sampler's passes over a whole vocabulary, in torch. On a CPU, none of them sorts it."""

import numpy as np
import torch
from torch import Tensor

from ..contracts import Slots
from .slots import mix_in

BLOCK = 64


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
