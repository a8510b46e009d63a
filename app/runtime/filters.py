"""Temperature, the filters and the random numbers. No row's result reads another row's scores."""

import hashlib
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from ..contracts import Sampling
from ..kernels.ranking import Ranking
from ..kernels.transfers import Transfers, Upload

# Beyond these, sampling is greedy or uniform anyway, and float32 would overflow.
COLDEST, HOTTEST = 1e-6, 1e6

Filter = Callable[[Ranking, Tensor, Upload], None]  # with a number for each row of the scores


def _column(values: Upload) -> Tensor:
    return values.tensor.float()[:, None]


def _temperature(ranking: Ranking, scores: Tensor, temperatures: Upload) -> None:
    scores /= temperatures.tensor


def _top_k(ranking: Ranking, scores: Tensor, counts: Upload) -> None:
    most = min(int(counts.array.max()), scores.shape[1])
    top, _ = ranking.best(scores, most)
    floor = top.gather(1, counts.tensor.clamp(max=most).long()[:, None] - 1)
    scores.masked_fill_(scores < floor, -torch.inf)


def _top_p(ranking: Ranking, scores: Tensor, masses: Upload) -> None:
    ranking.keep_nucleus(scores, masses.tensor)


def _min_p(ranking: Ranking, scores: Tensor, shares: Upload) -> None:
    floor = ranking.peaks(scores) + shares.tensor.log().float()[:, None]
    scores.masked_fill_(scores < floor, -torch.inf)


def _typical_p(ranking: Ranking, scores: Tensor, masses: Upload) -> None:
    logprobs, probabilities = scores.log_softmax(1), scores.softmax(1)
    # On a CPU, `cumsum` adds in one order however many rows there are, which `sum` does not.
    mean = (probabilities * logprobs).nan_to_num(0.0).cumsum(1)[:, -1:]
    surprise = (logprobs - mean).abs()
    ordered, tokens = surprise.sort(stable=True)
    inside = (probabilities.gather(1, tokens).cumsum(1) < _column(masses)).sum(1, keepdim=True)
    ceiling = ordered.gather(1, inside.clamp(max=scores.shape[1] - 1))
    scores.masked_fill_(surprise > ceiling, -torch.inf)


# In transformers' order: a field of `Sampling`, the value that changes nothing, and its filter.
_FILTERS: Sequence[tuple[str, float, Filter]] = (
    ("temperature", 1, _temperature),
    ("top_k", 0, _top_k),
    ("top_p", 1, _top_p),
    ("min_p", 0, _min_p),
    ("typical_p", 1, _typical_p),
)
_VALUES = attrgetter(*(name for name, _, _ in _FILTERS))


class Filters:
    """Some rows' temperatures and filters, with their numbers put on the way to the device."""

    def __init__(self, settings: Sequence[Sampling], transfers: Transfers) -> None:
        self._filters: list[tuple[Filter, Upload | None, Upload]] = []  # None is every row
        columns = zip(*map(_VALUES, settings), strict=True)
        for (_, off, apply), values in zip(_FILTERS, columns, strict=True):
            if (unfiltered := values.count(off)) == len(values):
                continue
            if apply is _temperature:
                column = np.clip(values, COLDEST, HOTTEST)[:, None]
                self._filters.append((apply, None, transfers.put(column, np.float32)))
            elif unfiltered:
                rows = [row for row, value in enumerate(values) if value != off]
                own = transfers.put([values[row] for row in rows], np.float64)
                self._filters.append((apply, transfers.put(rows), own))
            else:
                self._filters.append((apply, None, transfers.put(values, np.float64)))

    def apply(self, scores: Tensor, ranking: Ranking) -> None:
        """Shape the scores in place."""
        for apply, rows, values in self._filters:
            if rows is None:
                apply(ranking, scores, values)
            else:
                apply(ranking, part := scores[rows.tensor], values)
                scores[rows.tensor] = part


def uniform(seed: int, index: int, position: int) -> float:
    """A number in [0, 1) that neighbours, drafts and restarts cannot disturb."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed, index, position), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48
