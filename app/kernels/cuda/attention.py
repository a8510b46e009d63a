"""Attention through the cell table, in Triton. Keys and values are read where they lie."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Attention, Cache


@triton.jit
def attention_kernel(
    queries: tl.tensor,  # [rows, heads * size]
    cache: tl.tensor,  # [kv_heads, cells, 2, size]
    table: tl.tensor,
    spans: tl.tensor,
    bias: tl.tensor,  # [heads, 2 * reach + 1]
    out: tl.tensor,  # [rows, heads * size], contiguous
    query_stride: int,
    cells: int,
    scale: float,
    heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    causal: tl.constexpr,
    window: tl.constexpr,
    reach: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    """One program: a span, a KV head, and a tile of the (row, query head) pairs that share it."""
    span, kv_head = spans + 4 * tl.program_id(0), tl.program_id(1)
    first_row, rows = tl.load(span), tl.load(span + 1)
    start, keys = tl.load(span + 2), tl.load(span + 3)
    first_query = tl.program_id(2) * tile_queries
    if first_query < rows * group:
        query = first_query + tl.arange(0, tile_queries)
        row, head = query // group, kv_head * group + query % group
        position = keys - rows + row
        column = tl.arange(0, tile_size)[None, :]
        real = (row < rows)[:, None] & (column < size)
        place = head[:, None] * size + column
        q = tl.load(queries + (first_row + row)[:, None] * query_stride + place, real, 0.0)
        low, high = 0, keys
        if causal:
            high = tl.minimum(keys, keys - rows + (first_query + tile_queries - 1) // group + 1)
        if window > 0:
            low = tl.maximum(0, keys - rows + first_query // group + 1 - window)
        # A running softmax. The peak starts finite, since a tile may hide every key from a query.
        peak = tl.full([tile_queries], -1e30, tl.float32)
        total = tl.zeros([tile_queries], tl.float32)
        mixed = tl.zeros([tile_queries, tile_size], tl.float32)
        for block in range(low, high, tile_keys):
            key = block + tl.arange(0, tile_keys)
            cell = tl.load(table + start + key, key < high, 0).to(tl.int64)
            at = cache + (kv_head.to(tl.int64) * cells + cell)[:, None] * (2 * size) + column
            stored = (key < high)[:, None] & (column < size)
            scores = tl.dot(q, tl.trans(tl.load(at, stored, 0.0)), input_precision="ieee") * scale
            distance = key[None, :] - position[:, None]
            if reach > 0:
                near = tl.minimum(tl.maximum(distance, -reach), reach)
                scores += tl.load(bias + head[:, None] * (2 * reach + 1) + reach + near)
            scores = tl.where((key < high)[None, :], scores, float("-inf"))
            if causal:
                scores = tl.where(distance <= 0, scores, float("-inf"))
            if window > 0:
                scores = tl.where(distance > -window, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            values = tl.load(at + size, stored, 0.0)
            added = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            mixed, total = mixed * fade[:, None] + added, total * fade + tl.sum(weights, 1)
            peak = new_peak
        mixed = mixed / tl.maximum(total, 1e-30)[:, None]
        target = out + (first_row + row)[:, None] * (heads * size) + place
        tl.store(target, mixed.to(out.dtype.element_ty), real)


def constants(attention: Attention, longest_span: int, item_bytes: int) -> dict[str, Any]:
    """What the kernel is compiled for. There are two heights of tile, so two compilations."""
    group = attention.heads // attention.kv_heads
    tile_size = max(16, triton.next_power_of_2(attention.head_size))
    wide = tile_size * item_bytes > 256  # such tiles would not fit in shared memory
    return {
        "heads": attention.heads,
        "group": group,
        "size": attention.head_size,
        "causal": attention.causal,
        "window": attention.window,
        "reach": 0 if attention.bias is None else attention.bias.shape[1] // 2,
        "tile_queries": 16 if wide or longest_span * group <= 16 else 64,
        "tile_keys": 32 if wide else 64,
        "tile_size": tile_size,
    }


def attend(
    queries: Tensor,
    cache: Cache,
    attention: Attention,
    table: Tensor,
    spans: Tensor,
    longest_span: int,
) -> Tensor:
    out = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
    fixed = constants(attention, longest_span, queries.itemsize)
    tiles = triton.cdiv(longest_span * fixed["group"], fixed["tile_queries"])
    bias = queries if attention.bias is None else attention.bias  # unread without a reach
    attention_kernel[len(spans), attention.kv_heads, tiles](
        queries,
        cache,
        table,
        spans,
        bias,
        out,
        queries.stride(0),
        cache.shape[1],
        attention.scale,
        **fixed,
    )
    return out
