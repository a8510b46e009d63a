"""Disentangled attention, compiled. On short texts torch spends most of its time between calls."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ..disentangled import Distances
from .caching import Native


def _sum_of_products(query: Any, key: Any, by_query: Any, by_key: Any) -> Any:
    total = np.float32(0)
    for at in range(len(query)):
        total += query[at] * (key[at] + by_key[at]) + key[at] * by_query[at]
    return total


_score = numba.njit(_sum_of_products, fastmath={"reassoc", "contract"})  # and so vectorized


def _attend(qkv: Any, starts: Any, vectors: Any, buckets: Any, out: Any) -> None:
    heads, size = qkv.shape[2:]
    scale = np.float32(1 / math.sqrt(3 * size))
    for head in numba.prange(heads):
        scores = np.empty(len(buckets), np.float32)
        for text in range(len(starts) - 1):
            first, length = starts[text], starts[text + 1] - starts[text]
            for row in range(length):
                query, mixed = qkv[first + row, 0, head], out[first + row, head]
                peak, total = np.float32(-np.inf), np.float32(0)
                for other in range(length):
                    bucket, key = buckets[row, other], qkv[first + other, 1, head]
                    by_query, by_key = vectors[0, head, bucket], vectors[1, head, bucket]
                    scores[other] = scale * _score(query, key, by_query, by_key)
                    peak = max(peak, scores[other])
                for other in range(length):
                    weight, value = np.exp(scores[other] - peak), qkv[first + other, 2, head]
                    total += weight
                    for at in range(size):
                        mixed[at] += weight * value[at]
                for at in range(size):
                    mixed[at] /= total


ATTEND = Native(_attend, None, parallel=True)


def attend(qkv: Tensor, lengths: Sequence[int], distances: Distances) -> Tensor:
    starts, out = np.array([0, *accumulate(lengths)]), np.zeros(qkv[:, 0].shape, np.float32)
    tables = distances.vectors.numpy(), distances.buckets.numpy()
    ATTEND.load()(qkv.contiguous().numpy(), starts, *tables, out)
    return torch.from_numpy(out)
