"""Temperature, the filters and the draw. A row's result depends on that row alone."""

import hashlib
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from app.contracts import Sampling
from app.runtime.ranking import best, nucleus_floor

# Beyond these, sampling is greedy or uniform anyway, and float32 would overflow.
COLDEST, HOTTEST = 1e-6, 1e6


def _column(scores: Tensor, values: Sequence[float]) -> Tensor:
    return scores.new_tensor(values)[:, None]


def _outside_top_k(scores: Tensor, counts: list[float]) -> Tensor:
    ranks = [min(int(count), scores.shape[1]) - 1 for count in counts]
    top, _ = best(scores, max(ranks) + 1)
    return scores < top.gather(1, torch.tensor(ranks, device=scores.device)[:, None])


def _outside_top_p(scores: Tensor, masses: list[float]) -> Tensor:
    probabilities = scores.softmax(1)
    return probabilities < nucleus_floor(probabilities, masses)


def _outside_min_p(scores: Tensor, shares: list[float]) -> Tensor:
    probabilities = scores.softmax(1)
    return probabilities < probabilities.amax(1, keepdim=True) * _column(scores, shares)


def _outside_typical_p(scores: Tensor, masses: list[float]) -> Tensor:
    logprobs, probabilities = scores.log_softmax(1), scores.softmax(1)
    # `cumsum` adds in one order however many rows there are, which `sum` does not.
    mean = (probabilities * logprobs).nan_to_num(0.0).cumsum(1)[:, -1:]
    surprise = (logprobs - mean).abs()
    ordered, tokens = surprise.sort(stable=True)
    inside = (probabilities.gather(1, tokens).cumsum(1) < _column(scores, masses)).sum(
        1, keepdim=True
    )
    return surprise > ordered.gather(1, inside.clamp(max=scores.shape[1] - 1))


_FILTERS: Sequence[tuple[str, float, Callable[[Tensor, list[float]], Tensor]]] = (
    ("top_k", 0, _outside_top_k),
    ("top_p", 1, _outside_top_p),
    ("min_p", 0, _outside_min_p),
    ("typical_p", 1, _outside_typical_p),
)


def shape_distribution(scores: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Apply each row's temperature and filters. `scores` may be changed."""
    if any(row.temperature != 1 for row in settings):
        temperatures = [min(max(row.temperature, COLDEST), HOTTEST) for row in settings]
        scores = scores / _column(scores, temperatures)
    for name, off, outside in _FILTERS:
        rows = [row for row, setting in enumerate(settings) if getattr(setting, name) != off]
        values = [getattr(settings[row], name) for row in rows]
        if len(rows) == len(settings):
            scores.masked_fill_(outside(scores, values), -torch.inf)
        elif rows:
            part = scores[rows]
            scores[rows] = part.masked_fill_(outside(part, values), -torch.inf)
    return scores


def uniform(seed: int, index: int, position: int) -> float:
    """A number in [0, 1) that neighbours, drafts and restarts cannot disturb."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed, index, position), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48


def draw(scores: Tensor, uniforms: Sequence[float]) -> Tensor:
    """One token for each row, [rows, 1], by inverting the cumulative distribution."""
    cumulative = scores.softmax(1).cumsum(1, dtype=torch.float64)
    targets = _column(cumulative, uniforms) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True).clamp_(max=scores.shape[1] - 1)
