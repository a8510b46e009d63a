"""Finds the best few of a vocabulary's scores without sorting it."""

import numpy as np
import torch
from torch import Tensor

BLOCK = 64


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest scores of each row and their tokens, best first."""
    rows, size = scores.shape
    if count == 1 and scores.is_cpu:  # numpy's argmax is several times faster than torch's
        tokens = torch.from_numpy(scores.numpy().argmax(1)[:, None])
        return scores.gather(1, tokens), tokens
    if not scores.is_cpu or count * BLOCK * 2 > size:
        values, tokens = scores.topk(min(count, size))
        return values, tokens
    # The best tokens all lie in the best `count` blocks, or in the remainder after the last block.
    whole = size // BLOCK * BLOCK
    blocks = scores[:, :whole].unflatten(1, (-1, BLOCK)).amax(2).topk(count).indices
    tokens = (blocks[:, :, None] * BLOCK + torch.arange(BLOCK)).flatten(1)
    if whole < size:
        tokens = torch.cat([tokens, torch.arange(whole, size).expand(rows, -1)], dim=1)
    values, places = scores.gather(1, tokens).topk(count)
    return values, tokens.gather(1, places)


def nucleus_floor(probabilities: Tensor, masses: list[float]) -> Tensor:
    """[rows, 1]: the least probability among each row's fewest tokens that reach its mass."""
    if not probabilities.is_cpu:
        ordered = probabilities.sort(descending=True).values
        wanted = ordered.new_tensor(masses)[:, None]
        inside = (ordered.cumsum(1) < wanted).sum(1, keepdim=True)
        return ordered.gather(1, inside.clamp(max=ordered.shape[1] - 1))
    floors = np.zeros((len(masses), 1), dtype=np.float32)
    for floor, row, mass in zip(floors, probabilities.numpy(), masses, strict=True):
        # Tokens under this bound cannot together make up what the nucleus leaves out.
        likely = np.sort(row[row >= (1 - mass) / len(row) / 2])[::-1]
        if len(likely):
            floor[0] = likely[
                min(int(likely.cumsum(dtype=np.float64).searchsorted(mass)), len(likely) - 1)
            ]
    return torch.from_numpy(floors)
