"""Temperature, the filters and the random numbers. A row's result depends on that row alone."""

import hashlib
import math
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..contracts import Sampling
from ..kernels.ranking import Ranking

# Beyond these, sampling is greedy or uniform anyway, and float32 would overflow.
COLDEST, HOTTEST = 1e-6, 1e6


def _column(scores: Tensor, values: Sequence[float]) -> Tensor:
    return scores.new_tensor(values)[:, None]


def _top_k(ranking: Ranking, scores: Tensor, counts: list[float]) -> None:
    ranks = [min(int(count), scores.shape[1]) - 1 for count in counts]
    top, _ = ranking.best(scores, max(ranks) + 1)
    floor = top.gather(1, torch.tensor(ranks, device=scores.device)[:, None])
    scores.masked_fill_(scores < floor, -torch.inf)


def _top_p(ranking: Ranking, scores: Tensor, masses: list[float]) -> None:
    ranking.keep_nucleus(scores, masses)


def _min_p(ranking: Ranking, scores: Tensor, shares: list[float]) -> None:
    floor = ranking.peaks(scores) + _column(scores, [math.log(share) for share in shares])
    scores.masked_fill_(scores < floor, -torch.inf)


def _typical_p(ranking: Ranking, scores: Tensor, masses: list[float]) -> None:
    logprobs, probabilities = scores.log_softmax(1), scores.softmax(1)
    # `cumsum` adds in one order however many rows there are, which `sum` does not.
    mean = (probabilities * logprobs).nan_to_num(0.0).cumsum(1)[:, -1:]
    surprise = (logprobs - mean).abs()
    ordered, tokens = surprise.sort(stable=True)
    inside = (probabilities.gather(1, tokens).cumsum(1) < _column(scores, masses)).sum(
        1, keepdim=True
    )
    ceiling = ordered.gather(1, inside.clamp(max=scores.shape[1] - 1))
    scores.masked_fill_(surprise > ceiling, -torch.inf)


_FILTERS: Sequence[tuple[str, float, Callable[[Ranking, Tensor, list[float]], None]]] = (
    ("top_k", 0, _top_k),
    ("top_p", 1, _top_p),
    ("min_p", 0, _min_p),
    ("typical_p", 1, _typical_p),
)


def shape_distribution(scores: Tensor, settings: Sequence[Sampling], ranking: Ranking) -> None:
    """Apply each row's temperature and filters, in place."""
    if any(row.temperature != 1 for row in settings):
        temperatures = [min(max(row.temperature, COLDEST), HOTTEST) for row in settings]
        scores /= _column(scores, temperatures)
    for name, off, apply in _FILTERS:
        rows = [row for row, setting in enumerate(settings) if getattr(setting, name) != off]
        values = [getattr(settings[row], name) for row in rows]
        if len(rows) == len(settings):
            apply(ranking, scores, values)
        elif rows:
            apply(ranking, part := scores[rows], values)
            scores[rows] = part


def uniform(seed: int, index: int, position: int) -> float:
    """A number in [0, 1) that neighbours, drafts and restarts cannot disturb."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed, index, position), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48
