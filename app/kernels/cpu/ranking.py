"""The sampler's passes over a whole vocabulary, compiled, with the rows shared among threads."""

from enum import IntEnum
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ..ranking import Ranking
from . import scores as row_kernels
from .caching import Function, compiled
from .program import Buffer
from .simd import floats_at, ints_at, kernel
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


def _define(version: int) -> Function:
    def rank(fields: Any, numbers: Any, threads: int) -> None:
        if version:
            for thread in numba.prange(threads):
                kind, scores, stride, size = fields[0], fields[1], fields[2], fields[3]
                out, out_stride, half = fields[4], fields[5], fields[7]
                work = fields[6] + 2 * half * numba.int64(thread)
                for row in range(numba.int64(thread), len(numbers), threads):
                    at, target = scores + row * stride, out + row * out_stride
                    _run_row(kind, at, size, numbers[row], target, work, half)

    return rank


def _define_products(version: int) -> Function:
    def products(queries: Any, keys: Any, out: Any, threads: int) -> None:
        if version:
            for thread in numba.prange(threads):
                first = len(keys) * numba.int64(thread)
                for slot in range(first // threads, (first + len(keys)) // threads):
                    for row in range(len(queries)):
                        total = np.int32(0)  # Numba would widen it, and halve the lanes
                        for i in range(keys.shape[1]):
                            total = np.int32(total + np.int32(queries[row, i] * keys[slot, i]))
                        out[row, slot] = total

    return products


class CpuRanking(Ranking):
    """The compiled `Ranking`, for vocabularies of at least LANES tokens."""

    def __init__(self, threads: int) -> None:
        self._threads, self._rank, self._work = threads, compiled(_define), Buffer()
        self._products = compiled(_define_products)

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

    def products(self, queries: Tensor, keys: Tensor) -> Tensor:
        out = np.empty((len(queries), len(keys)), np.float32)
        self._products(queries.numpy(), keys.numpy(), out, self._threads)
        return torch.from_numpy(out)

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
        self._rank(np.array(fields), np.array(numbers, np.float64), min(rows, self._threads))
        return out


def _tokens(bits: Any) -> Tensor:
    return torch.from_numpy(bits.view(np.int32).astype(np.int64))
