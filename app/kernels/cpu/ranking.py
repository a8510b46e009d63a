"""The sampler's passes over a whole vocabulary, compiled, with the rows shared among threads."""

from enum import IntEnum
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ...contracts import Slots
from ..ranking import Ranking
from ..slots import arrays_of
from . import scores as row_kernels
from . import slots as slot_kernels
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


class CpuRanking(Ranking):
    """The compiled `Ranking`, for vocabularies of at least LANES tokens."""

    def __init__(self, threads: int) -> None:
        self._threads, self._rank, self._work = threads, compiled(_define), Buffer()
        self._mix_in = compiled(slot_kernels.define)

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
        assert scores.stride(1) == 1
        rows = scores.numpy(), hidden.contiguous().numpy()
        self._mix_in(*rows, arrays_of(slots), slots.threshold, self._threads)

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
