"""A mixture of experts, in Triton. The routes stay on the device, so a graph can hold a step.

Each row and one of its chosen experts make a *pair*, numbered `row * chosen + turn`. Every expert
gets a list of its pairs, and its programs loop over however many those are.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Linear, Router
from .blocks import FEWEST_ROWS, Cores, expert_blocks
from .products import kind_of, multiply
from .rows import row_blocks

_LOWEST = tl.constexpr(-1e38)  # a key that can still be chosen
BUSY = 2  # times the mean: the pairs of an expert for which the blocks are chosen
_AT_ONCE = 1024  # numbers for one program


class Routes(NamedTuple):
    """Where the rows of one pass go."""

    experts: Tensor  # int32 [rows, chosen]; -1 for a row that only pads
    weights: Tensor  # float32 [rows, chosen]
    lists: Tensor  # int32 [experts, rows]: each one's pairs
    counts: Tensor  # int32 [experts]


@triton.jit
def _first_largest(keys: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Of each row, as [rows, 1]."""
    return tl.min(tl.where(keys == tl.max(keys, 1)[:, None], places, 1 << 30), 1)[:, None]


@triton.jit
def _of_best_groups(
    keys: tl.tensor, expert: tl.tensor, size: tl.constexpr, groups: tl.constexpr, kept: tl.constexpr
) -> tl.tensor:
    """The keys, hidden but for the groups whose two best add up to most."""
    ratings = tl.full(keys.shape, -float("inf"), tl.float32)  # each expert has its group's
    for group in range(groups):
        own = tl.where(expert // size == group, keys, -float("inf"))
        second = tl.where(expert == _first_largest(own, expert), -float("inf"), own)
        rating = (tl.max(own, 1) + tl.max(second, 1))[:, None]
        ratings = tl.where(expert // size == group, rating, ratings)
    for _ in range(kept):
        best = _first_largest(ratings, expert) // size
        ratings = tl.where(expert // size == best, -float("inf"), ratings)
    return tl.where(ratings == -float("inf"), keys, -float("inf"))


@triton.jit(do_not_specialize=["rows"])
def choose_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    cells: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    rows: int,
    scale: float,
    count: tl.constexpr,
    chosen: tl.constexpr,
    sigmoid: tl.constexpr,
    normalized: tl.constexpr,
    groups: tl.constexpr,
    chosen_groups: tl.constexpr,
    block_rows: tl.constexpr,
    block_experts: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows))[:, None]
    expert = tl.arange(0, block_experts)[None, :]
    keys = tl.load(logits + row * count + expert, (row < rows) & (expert < count), -float("inf"))
    if sigmoid:
        scores = tl.sigmoid(keys)
        keys = scores
        if bias is not None:
            keys += tl.load(bias + expert, expert < count, 0.0)
    else:
        scores = tl.exp(keys - tl.max(keys, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    # Even a row of NaN must choose different experts, or a list would overflow.
    keys = tl.where(expert < count, tl.where(keys > _LOWEST, keys, _LOWEST), -float("inf"))
    if chosen_groups < groups:
        keys = _of_best_groups(keys, expert, count // groups, groups, chosen_groups)
    turns = tl.full(keys.shape, -1, tl.int32)  # in which each expert was chosen
    for turn in range(chosen):
        is_best = expert == _first_largest(keys, expert)
        turns, keys = tl.where(is_best, turn, turns), tl.where(is_best, -float("inf"), keys)
    if normalized:
        scores /= tl.sum(tl.where(turns >= 0, scores, 0.0), 1)[:, None] + 1e-20
    pair, inside = row * chosen + turns, (row < rows) & (turns >= 0)
    tl.store(experts + pair, tl.where(tl.load(cells + row, row < rows, -1) < 0, -1, expert), inside)
    tl.store(weights + pair, scores * scale, inside)


@triton.jit(do_not_specialize=["rows"])
def list_kernel(
    experts: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    rows: int,
    chosen: tl.constexpr,
    block: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    for first in range(0, rows * chosen, block):
        pair = first + tl.arange(0, block)
        own = (tl.load(experts + pair, pair < rows * chosen, -1) == expert).to(tl.int32)
        tl.store(lists + expert * rows + count + tl.cumsum(own, 0) - 1, pair, own > 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


def route(x: Tensor, router: Router, cells: Tensor) -> Routes:
    """A row without a cell only pads its pass, so it reads no expert's weights."""
    rows, count = len(x), router.layer.outputs
    logits = torch.nn.functional.linear(x.float(), router.layer.weight, router.layer.bias)
    routes = Routes(
        x.new_empty((rows, router.chosen), dtype=torch.int32),
        logits.new_empty((rows, router.chosen)),
        x.new_empty((count, rows), dtype=torch.int32),
        x.new_empty(count, dtype=torch.int32),
    )
    block_experts = triton.next_power_of_2(count)
    block_rows = max(1, _AT_ONCE // 4 // block_experts)
    choose_kernel[(triton.cdiv(rows, block_rows),)](
        logits,
        router.bias,
        cells,
        routes.experts,
        routes.weights,
        rows,
        router.scale,
        count,
        router.chosen,
        router.sigmoid,
        router.normalized,
        router.groups,
        router.chosen_groups,
        block_rows,
        block_experts,
    )
    list_kernel[(count,)](
        routes.experts, routes.lists, routes.counts, rows, router.chosen, _AT_ONCE
    )
    return routes


@triton.jit(do_not_specialize=["rows", "pairs_per_input", "by_pair"])
def grouped_product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    biases: tl.tensor,
    experts: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,  # [pairs, outputs]
    stride: int,
    weight_stride: int,  # from one expert to the next, like the next
    scale_stride: int,
    rows: int,
    pairs_per_input: int,
    by_pair: int,
    inputs: int,
    outputs: int,
    kind: tl.constexpr,
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """One program: some outputs of an expert, for its share of that expert's blocks of pairs.

    The grid's last axis is the experts, or `by_pair` the pairs, of which an expert's first works.
    """
    expert = tl.program_id(2)
    if by_pair:
        expert = tl.load(experts + expert)
    count = tl.load(counts + expert, expert >= 0, 0)
    if by_pair:
        count *= (tl.load(lists + expert * rows, expert >= 0, -1) == tl.program_id(2)).to(tl.int32)
    expert = expert.to(tl.int64)
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    for first in range(tl.program_id(0) * block_rows, count, tl.num_programs(0) * block_rows):
        place = first + tl.arange(0, block_rows)
        pair = tl.load(lists + expert * rows + place, place < count, 0)
        total = multiply(
            x + (pair // pairs_per_input).to(tl.int64)[:, None] * stride,
            place[:, None] < count,
            None if order is None else order + expert * inputs,
            weight + expert * weight_stride,
            None if scales is None else scales + expert * scale_stride,
            output,
            0,
            tl.cdiv(inputs, block_inputs),
            inputs,
            outputs,
            kind,
            block_inputs,
            stages,
        )
        real = output[:, None] < outputs
        if biases is not None:
            total += tl.load(biases + expert * outputs + output[:, None], real, 0.0)
        target = out + pair.to(tl.int64)[None, :] * outputs + output[:, None]
        tl.store(target, total.to(out.dtype.element_ty), (place < count)[None, :] & real)


def grouped_product(x: Tensor, layer: Linear, routes: Routes, cores: Cores) -> Tensor:
    """[pairs, outputs]. `x` has a row for each pair, or one for all the pairs of each row."""
    (count, rows), pairs = routes.lists.shape, routes.experts.numel()
    out = x.new_empty((pairs, layer.outputs))
    busy = min(rows, BUSY * pairs // count)
    # With inputs to gather, the largest blocks would spill registers.
    most = busy if layer.order is None else min(busy, FEWEST_ROWS[-1] - 1)
    blocks = expert_blocks(most, kind_of(layer) == "int8", cores)
    shares = max(1, triton.cdiv(busy, blocks.rows))
    grouped_product_kernel[shares, triton.cdiv(layer.outputs, blocks.outputs), min(pairs, count)](
        x,
        layer.weight,
        layer.scales,
        layer.order,
        layer.bias,
        routes.experts,
        routes.lists,
        routes.counts,
        out,
        x.stride(0),
        layer.weight.stride(0),
        0 if layer.scales is None else layer.scales.stride(0),
        rows,
        pairs // len(x),
        int(pairs < count),
        x.shape[1],
        layer.outputs,
        kind_of(layer),
        blocks.rows,
        blocks.outputs,
        blocks.inputs,
        blocks.stages,
        num_warps=blocks.warps,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def combine_kernel(
    pairs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    rows: int,
    width: tl.constexpr,
    chosen: tl.constexpr,
    adds: tl.constexpr,  # to what `out` holds
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows))[:, None]
    column = (tl.program_id(1) * block_columns + tl.arange(0, block_columns))[None, :]
    inside, target = (row < rows) & (column < width), out + row * out_stride + column
    routed = tl.load(experts + row * chosen, row < rows, -1) >= 0
    total = tl.zeros([block_rows, block_columns], tl.float32)
    for turn in range(chosen):
        pair = (row * chosen + turn).to(tl.int64)
        own = tl.load(pairs + pair * width + column, inside & routed, 0.0).to(tl.float32)
        total += own * tl.load(weights + pair, routed, 0.0)
    if adds:
        total += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, total.to(out.dtype.element_ty), inside)


def combine(pairs: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
    (rows, chosen), width = routes.experts.shape, pairs.shape[1]
    out = pairs.new_empty((rows, width)) if residual is None else residual
    block_rows, block_columns = row_blocks(width)
    combine_kernel[triton.cdiv(rows, block_rows), triton.cdiv(width, block_columns)](
        pairs,
        routes.experts,
        routes.weights,
        out,
        out.stride(0),
        rows,
        width,
        chosen,
        residual is not None,
        block_rows,
        block_columns,
    )
    return out
