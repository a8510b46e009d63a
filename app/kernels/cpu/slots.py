"""`kernels.slots.mix_in`, compiled into one call."""

from typing import Any

import numba
import numpy as np

from ..slots import KEY_RMS, SECOND, SHARE, SHARPNESS, SURE
from . import scores as row_kernels
from .caching import Function
from .simd import floats_at, kernel


@kernel
def _as_key(hidden: Any, mean: Any, deviation: Any, key: Any) -> None:
    squares = 0.0
    for i in range(len(key)):
        squares += ((np.float64(hidden[i]) - mean[i]) / deviation[i]) ** 2
    scale = KEY_RMS * len(key) ** 0.5 / max(squares**0.5, 1e-12)
    for i in range(len(key)):
        key[i] = min(
            127, max(-127, np.rint((np.float64(hidden[i]) - mean[i]) / deviation[i] * scale))
        )


@kernel
def _product(query: Any, key: Any) -> np.int32:
    total = np.int32(0)  # Numba would widen it, and halve the lanes
    for i in range(len(key)):
        total = np.int32(total + np.int32(query[i] * key[i]))
    return total


@kernel
def _lend(logits: Any, weights: Any, tokens: Any, ends: Any, work: Any) -> None:
    peak, mass = row_kernels.weigh(
        floats_at(logits.ctypes.data), len(logits), floats_at(work.ctypes.data)
    )
    total, slot = weights.sum(), 0
    for place in range(len(tokens)):
        weight = 0.0
        while slot <= ends[place]:
            weight, slot = weight + weights[slot], slot + 1
        own = np.exp(np.float64(logits[tokens[place]] - peak))
        mixed = own + weight * mass * SHARE / (1 + (1 - SHARE) * total)
        if own < 1 and weight <= SURE * (1 + total):
            mixed = min(mixed, max(own, SECOND))
        logits[tokens[place]] = np.log(mixed) + peak


def define(version: int) -> Function:
    def mix_in(logits: Any, hidden: Any, slots: Any, threshold: float, threads: int) -> None:
        if version:
            keys, tokens, ends, mean, deviation = slots
            rows, scale = len(hidden), SHARPNESS / (KEY_RMS**2 * keys.shape[1])
            queries, weights = np.empty(hidden.shape, np.int8), np.empty((rows, len(keys)))
            for row in range(rows):
                _as_key(hidden[row], mean, deviation, queries[row])
            for thread in numba.prange(threads):
                first = len(keys) * numba.int64(thread)
                for slot in range(first // threads, (first + len(keys)) // threads):
                    for at in range(rows):
                        weights[at, slot] = np.exp(
                            scale * _product(queries[at], keys[slot]) - threshold
                        )
            work = np.empty(logits.shape[1] + 2 * row_kernels.BLOCK, np.float32)
            for row in range(rows):
                _lend(logits[row], weights[row], tokens, ends, work)

    return mix_in
