"""The sampler's passes over a whole vocabulary, compiled, with the rows shared among threads."""

from enum import IntEnum
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ...contracts import Slots
from ..ranking import Ranking
from ..slots import KEY_RMS, SECOND, SHARE, SHARPNESS, SURE, arrays_of
from . import scores as row_kernels
from .caching import Native
from .program import Buffer
from .simd import INT, VOID, floats_at, ints_at, kernel
from .target import LANES

MOST_INSERTED = 128  # more of the best are found faster by torch


class _Pass(IntEnum):
    """The passes, by number."""

    PEAK = 0
    NORMALIZE = 1
    BEST = 2
    NUCLEUS = 3
    DRAW = 4


@kernel
def _run_row(kind: int, at: int, size: int, number: float, out: int, work: int, half: int) -> None:
    row, weights = floats_at(at), floats_at(work)
    if kind == _Pass.PEAK:
        floats_at(out)[0] = row_kernels.peak(row, size)
    elif kind == _Pass.NORMALIZE:
        row_kernels.normalize(row, size, weights)
    elif kind == _Pass.BEST:
        count = int(number)
        row_kernels.best(row, size, count, floats_at(out), ints_at(out + 4 * count))
    elif kind == _Pass.NUCLEUS:
        row_kernels.keep_nucleus(row, size, number, weights, floats_at(work + half))
    else:
        ints_at(out)[0] = row_kernels.draw(row, size, number, weights)


def _rank(fields: Any, numbers: Any, threads: int) -> None:
    for thread in numba.prange(threads):
        kind, scores, stride, size = fields[0], fields[1], fields[2], fields[3]
        out, out_stride, half = fields[4], fields[5], fields[7]
        work = fields[6] + 2 * half * numba.int64(thread)
        for row in range(numba.int64(thread), len(numbers), threads):
            at, target = scores + row * stride, out + row * out_stride
            _run_row(kind, at, size, numbers[row], target, work, half)


PASSES = Native(_rank, VOID(INT[::1], numba.float64[::1], INT), parallel=True)


class CpuRanking(Ranking):
    """The compiled `Ranking`, for vocabularies of at least LANES tokens."""

    def __init__(self, threads: int) -> None:
        self._threads, self._work = threads, Buffer()

    def peaks(self, scores: Tensor) -> Tensor:
        return torch.from_numpy(self._run(_Pass.PEAK, scores, [0] * len(scores), 1))

    def normalized(self, scores: Tensor) -> Tensor:
        self._run(_Pass.NORMALIZE, scores, [0] * len(scores))
        return scores

    def best(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if count > min(MOST_INSERTED, scores.shape[1]):
            return super().best(scores, count)
        out = self._run(_Pass.BEST, scores, [count] * len(scores), 2 * count)
        return torch.from_numpy(out[:, :count]), _tokens(out[:, count:])

    def mix_in(self, slots: Slots, scores: Tensor, hidden: Tensor) -> None:
        (rows, size), (stride, step) = scores.shape, scores.stride()
        assert step == 1
        # Flat, since Numba would compile once more for rows that have padding between them.
        flat = scores.as_strided([(rows - 1) * stride + size], [1]).numpy()
        states, arrays = hidden.contiguous().numpy(), arrays_of(slots)
        MIX_IN.load()((flat, stride, size), states, arrays, slots.threshold, self._threads)

    def keep_nucleus(self, scores: Tensor, masses: Tensor) -> None:
        self._run(_Pass.NUCLEUS, scores, masses.tolist())

    def draw(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        return _tokens(self._run(_Pass.DRAW, scores, uniforms.tolist(), 1))

    def _run(self, kind: _Pass, scores: Tensor, numbers: list[float], width: int = 0) -> Any:
        """Run a pass, with one of `numbers` for each row. It gives [rows, width] of 4 bytes."""
        (rows, size), (stride, step) = scores.shape, scores.stride()
        assert (scores.dtype, step, rows) == (torch.float32, 1, len(numbers))
        assert size >= LANES
        out, half = np.empty((rows, width), np.float32), 4 * (size + 2 * row_kernels.BLOCK)
        work = self._work.reserve(2 * half * self._threads)
        fields = [kind, scores.data_ptr(), 4 * stride, size, out.ctypes.data, 4 * width, work, half]
        PASSES.load()(np.array(fields), np.array(numbers, np.float64), min(rows, self._threads))
        return out


def _tokens(bits: Any) -> Tensor:
    return torch.from_numpy(bits.view(np.int32).astype(np.int64))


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


def _mix_in(scores: Any, hidden: Any, slots: Any, threshold: float, threads: int) -> None:
    (flat, stride, size), (keys, tokens, ends, mean, deviation) = scores, slots
    rows, scale = len(hidden), SHARPNESS / (KEY_RMS**2 * keys.shape[1])
    queries, weights = np.empty(hidden.shape, np.int8), np.empty((rows, len(keys)))
    for row in range(rows):
        _as_key(hidden[row], mean, deviation, queries[row])
    for thread in numba.prange(threads):
        first = len(keys) * numba.int64(thread)
        for slot in range(first // threads, (first + len(keys)) // threads):
            for at in range(rows):
                weights[at, slot] = np.exp(scale * _product(queries[at], keys[slot]) - threshold)
    work = np.empty(size + 2 * row_kernels.BLOCK, np.float32)
    for row in range(rows):
        _lend(flat[row * stride : row * stride + size], weights[row], tokens, ends, work)


MIX_IN = Native(_mix_in, None, parallel=True)
