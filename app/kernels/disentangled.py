"""DeBERTa's disentangled attention, over whole texts that lie one below the other.

A score is the sum of three products: the query with the key, the query with the key vector of
their distance, and the key with the query vector of their distance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Distances:
    """One layer's vectors for the distances between tokens."""

    vectors: Tensor  # float32 [queries and keys, heads, buckets, head size]
    buckets: Tensor  # int64 [positions, positions], by query and key; it rises with the query


def attend(qkv: Tensor, lengths: Sequence[int], distances: Distances) -> Tensor:
    """From float32 [rows, 3, heads, head size] to [rows, heads, head size]."""
    return torch.cat([_attend_within(text, distances) for text in qkv.split([*lengths])])


def _attend_within(qkv: Tensor, distances: Distances) -> Tensor:
    queries, keys, values = qkv.permute(1, 2, 0, 3)
    heads, length, size = queries.shape
    buckets = distances.buckets[:length, :length].expand(heads, -1, -1)
    by_query, by_key = distances.vectors.mT
    scores = queries @ keys.mT + (queries @ by_key).gather(2, buckets)
    scores += (keys @ by_query).mT.gather(1, buckets)
    mixed: Tensor = (scores / math.sqrt(3 * size)).softmax(2) @ values
    return mixed.transpose(0, 1)
