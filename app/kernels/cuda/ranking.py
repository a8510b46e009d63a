"""The sampler's dearest passes, in Triton. One program takes a row of scores, and sorts nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ranking import LARGEST_SCORE, Entries, Ranking

_BLOCK, _WARPS = 8192, 16
_ENTRIES, _LARGEST = tl.constexpr(1024), tl.constexpr(LARGEST_SCORE)


@triton.jit
def penalty_kernel(
    scores: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    penalties: tl.tensor,
    old: tl.tensor,  # as long as `tokens`. They may repeat, so all is read before any is written
    stride: int,
) -> None:
    first, places = 0, tl.arange(0, _ENTRIES)
    for start in range(0, tl.program_id(0), _ENTRIES):
        first += tl.sum(tl.load(counts + start + places, start + places < tl.program_id(0), 0), 0)
    end, row = first + tl.load(counts + tl.program_id(0)), tl.load(rows + tl.program_id(0))
    own, penalty = scores + row.to(tl.int64) * stride, tl.load(penalties + row)
    for start in range(first, end, _ENTRIES):
        entry = start + places
        token = tl.load(tokens + entry, entry < end, 0)
        tl.store(old + entry, tl.load(own + token), entry < end)
    tl.debug_barrier()
    for start in range(first, end, _ENTRIES):
        entry = start + places
        score = tl.load(old + entry, entry < end, 0.0)
        new = tl.where(score < 0, score * penalty, score / penalty)
        new = tl.where(new > _LARGEST, _LARGEST, tl.where(new < -_LARGEST, -_LARGEST, new))
        tl.store(own + tl.load(tokens + entry, entry < end, 0), new, entry < end)


@triton.jit
def _scores_at(
    row: tl.tensor, start: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    token = start + tl.arange(0, block)
    return tl.load(row + token, token < size, -float("inf"))


@triton.jit
def _peak_and_mass(row: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """The highest score, and the sum of all weights, which are relative to its own."""
    peaks, weights = tl.full([block], -float("inf"), tl.float32), tl.zeros([block], tl.float32)
    for start in range(0, size, block):
        peaks = tl.maximum(peaks, _scores_at(row, start, size, block))
    peak = tl.max(peaks, 0)
    for start in range(0, size, block):
        weights += tl.exp(_scores_at(row, start, size, block) - peak)
    return peak, tl.sum(weights, 0)


@triton.jit
def nucleus_kernel(
    scores: tl.tensor, masses: tl.tensor, stride: int, size: tl.constexpr, block: tl.constexpr
) -> None:
    """Bisect for the nucleus's lowest score. Each bound moves on to a score that the row has."""
    row, share = scores + tl.program_id(0).to(tl.int64) * stride, tl.load(masses + tl.program_id(0))
    high, mass = _peak_and_mass(row, size, block)
    peak, wanted = high, mass * share.to(tl.float32)
    # Tokens under this bound cannot together make up what the nucleus leaves out.
    low = peak + tl.log((1 - share).to(tl.float32) / (2 * size))
    while low < high:
        middle = low + (high - low) / 2
        middle = tl.where(middle > low, middle, high)
        weights = tl.zeros([block], tl.float32)
        above, below = weights + high, weights + low
        for start in range(0, size, block):
            own = _scores_at(row, start, size, block)
            weights += tl.where(own >= middle, tl.exp(own - peak), 0.0)
            above = tl.minimum(above, tl.where(own >= middle, own, high))
            below = tl.maximum(below, tl.where(own < middle, own, low))
        if tl.sum(weights, 0) >= wanted:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    for start in range(0, size, block):
        token = start + tl.arange(0, block)
        outside = _scores_at(row, start, size, block) < low
        tl.store(row + token, -float("inf"), outside & (token < size))


@triton.jit
def draw_kernel(
    scores: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    stride: int,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Take the last token of any weight before which the weights do not exceed the draw."""
    row = scores + tl.program_id(0).to(tl.int64) * stride
    peak, mass = _peak_and_mass(row, size, block)
    left = (mass * tl.load(uniforms + tl.program_id(0))).to(tl.float32)
    first, within = 0, left  # the block that has the token, and what is left of the draw there
    for start in range(0, size, block):
        weight = tl.sum(tl.exp(_scores_at(row, start, size, block) - peak), 0)
        # Not `within = left`: they start as one value, so Triton would take that for no change.
        holds = (weight > 0) & (left >= 0)
        first, within = tl.where(holds, start, first), tl.where(holds, left, within)
        left -= weight
    weights = tl.exp(_scores_at(row, first, size, block) - peak)
    reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= within)
    tl.store(
        tokens + tl.program_id(0), first + tl.max(tl.where(reached, tl.arange(0, block), 0), 0)
    )


class CudaRanking(Ranking):
    """The passes of a usual sampled chat, each as one launch."""

    def penalize_repeats(self, scores: Tensor, seen: Entries) -> None:
        rows, counts, tokens, penalties = (each.tensor for each in seen.uploads)
        old, stride = scores.new_empty(tokens.shape), _layout(scores)[0]
        penalty_kernel[(len(seen.rows),)](scores, rows, counts, tokens, penalties, old, stride)

    def keep_nucleus(self, scores: Tensor, masses: Tensor) -> None:
        nucleus_kernel[(len(scores),)](scores, masses, *_layout(scores), num_warps=_WARPS)

    def draw(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        tokens = scores.new_empty((len(scores), 1), dtype=torch.int64)
        draw_kernel[(len(scores),)](scores, uniforms, tokens, *_layout(scores), num_warps=_WARPS)
        return tokens


def _layout(scores: Tensor) -> tuple[int, int, int]:
    """The stride, the size and the block. A lone row's stride could be anything."""
    assert scores.stride(1) == 1
    size = scores.shape[1]
    stride = scores.stride(0) if len(scores) > 1 else size
    return stride, size, min(_BLOCK, triton.next_power_of_2(size))
