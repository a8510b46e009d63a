"""Attention through the cell table, in Triton. Keys and values are read where they lie."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Attention, Cache
from .blocks import Cores, attention_blocks
from .rows import softcap
from .steps import MOST_PARTS, TALL_ROWS, TILE_FIELDS, TiledBatch

_FIELDS = tl.constexpr(TILE_FIELDS)
_JOINED_COLUMNS = 128
_NO_WINDOW = 1 << 30
_LOG2_E = tl.constexpr(math.log2(math.e))  # powers of 2 take one instruction


@triton.jit(do_not_specialize=["cells", "window"])
def attention_kernel(
    queries: tl.tensor,  # [rows, heads * size]
    cache: tl.tensor,  # [kv_heads, cells, 2, size]
    table: tl.tensor,
    tiles: tl.tensor,
    bias: tl.tensor,  # [heads, 2 * reach + 1]
    sinks: tl.tensor,
    windows: tl.tensor,  # for a layer that has one
    ahead: tl.tensor,  # for a layer that looks ahead
    out: tl.tensor,  # [rows, heads * size]
    means: tl.tensor,  # float32 [tiles, heads * size]: in place of `out`, for one of several parts
    weights: tl.tensor,  # [tiles, heads]: log2 of such a part's softmax denominator
    query_stride: int,
    cells: int,
    window: int,
    scale: float,
    heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    causal: tl.constexpr,
    reach: tl.constexpr,
    cap: tl.constexpr,
    split: tl.constexpr,
    block_queries: tl.constexpr,
    block_keys: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """One program: a block of a tile's queries that share a KV head.

    They are the heads of one row if the tile is `split`, and otherwise the rows of one head.
    """
    number, own = tl.program_id(0), tl.program_id(1)
    if not split:  # a span's last tiles have the most keys, so all their heads start first
        started = own * tl.num_programs(0) + number
        number = tl.num_programs(0) - 1 - started // heads
        own = started % heads
    tile = tiles + _FIELDS * number
    rows, before = tl.load(tile + 1), tl.program_id(2) * block_queries
    if rows > (0 if split else before):
        first_row, start, keys = tl.load(tile), tl.load(tile + 2), tl.load(tile + 3)
        if windows is not None:
            start = tl.load(windows + 2 * first_row + 1)
        first_position, query = tl.load(tile + 4), before + tl.arange(0, block_queries)
        if split:
            kv_head = own
            row, head, real = query * 0, kv_head * group + query, query < group
            lowest, highest = first_position, first_position
        else:
            kv_head = own // group
            row, head, real = query, query * 0 + own, query < rows
            lowest = first_position + before
            highest = first_position + tl.minimum(before + block_queries, rows) - 1
        low = tl.maximum(0, lowest + 1 - window)
        high = highest + 1 if causal else tl.minimum(keys, highest + window)
        later = 0
        if ahead is not None:
            high += tl.load(ahead + first_row + highest - first_position)
            later = tl.load(ahead + first_row + row, real, 0)[:, None]
        if split:
            length = tl.cdiv(tl.cdiv(high - low, tl.load(tile + 6)), block_keys) * block_keys
            low += tl.load(tile + 5) * length
            high = tl.minimum(high, low + length)
        column = tl.arange(0, block_size)[None, :]
        place, inside = head[:, None] * size + column, real[:, None] & (column < size)
        q = tl.load(queries + (first_row + row)[:, None] * query_stride + place, inside, 0.0)
        head_cache = cache + kv_head.to(tl.int64) * cells * (2 * size)
        # A running softmax. The peak starts finite, since a block may hide every key from a query.
        peak = tl.full([block_queries], -1e30, tl.float32)
        total = tl.zeros([block_queries], tl.float32)
        if sinks is not None:  # a row's first part counts its sink
            counts = real & (tl.load(tile + 5) == 0)
            peak, total = tl.load(sinks + head, counts, -1e30) * _LOG2_E, counts.to(tl.float32)
        mixed = tl.zeros([block_queries, block_size], tl.float32)
        position, step = (first_position + row)[:, None], tl.arange(0, block_keys)
        end = tl.minimum(high, position + (1 + later if causal else window))  # of each query's keys
        for block in range(low, high, block_keys):
            key = block + step
            # Past the end, the last key stands in, which spares the loads a mask.
            cell = tl.load(table + start + tl.minimum(key, high - 1)).to(tl.int64)
            at = head_cache + cell[:, None] * (2 * size) + column
            scores = tl.dot(q, tl.trans(tl.load(at, column < size, 0.0)), input_precision="ieee")
            factor = scale * _LOG2_E
            if cap > 0 or reach > 0:
                scores, factor = scores * scale, _LOG2_E
            if cap > 0:
                scores = softcap(scores, cap)
            if reach > 0:
                near = tl.minimum(tl.maximum(key[None, :] - position, -reach), reach)
                scores += tl.load(
                    bias + head[:, None] * (2 * reach + 1) + reach + near, real[:, None], 0.0
                )
            seen = step[None, :] < end - block
            if windows is not None:
                seen &= step[None, :] > position - window - block
            scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            shares, fade = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
            values = tl.load(at + size, column < size, 0.0)
            mixed = tl.dot(
                shares.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
            )
            total, peak = total * fade + tl.sum(shares, 1), new_peak
        total = tl.maximum(total, 1e-30)  # a window may leave a part no keys
        result, whole = mixed / total[:, None], True
        if split:
            whole, at_tile = tl.load(tile + 6) == 1, number * heads
            tl.store(weights + at_tile + head, peak + tl.log2(total), real & ~whole)
            tl.store(means + at_tile * size + place, result, inside & ~whole)
        target = out + (first_row + row)[:, None] * (heads * size) + place
        tl.store(target, result.to(out.dtype.element_ty), inside & whole)


@triton.jit
def join_kernel(
    means: tl.tensor,
    weights: tl.tensor,
    joins: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    block_parts: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """One program: some columns of a row's head, as the weighted mean of its parts' results."""
    join, head = joins + 3 * tl.program_id(0), tl.program_id(1)
    row, first, count = tl.load(join), tl.load(join + 1), tl.load(join + 2)
    if count > 0:
        part = tl.arange(0, block_parts)[:, None]
        column = tl.program_id(2) * block_columns + tl.arange(0, block_columns)
        at, real = (first + part) * heads + head, part < count
        logs = tl.load(weights + at, real, -3e38)
        values = tl.load(means + at * size + column[None, :], real & (column < size)[None, :], 0.0)
        shares = tl.exp2(logs - tl.max(logs))
        mean = tl.sum(shares * values, 0) / tl.sum(shares)
        target = out + (row * heads + head) * size + column
        tl.store(target, mean.to(out.dtype.element_ty), column < size)


def attend(
    queries: Tensor, cache: Cache, attention: Attention, batch: TiledBatch, cores: Cores
) -> Tensor:
    """Rows that no tile covers are left as they are allocated."""
    tiles = batch.source_tiles if attention.cross else batch.tiles
    heads, size, group = attention.heads, attention.head_size, attention.heads // attention.kv_heads
    out = queries.new_empty(queries.shape)
    block_size = max(16, triton.next_power_of_2(size))
    means = queries.new_empty((len(tiles.short), heads * size), dtype=torch.float32)
    weights = means.new_empty((len(tiles.short), heads))

    def launch(listed: Tensor, split: bool) -> None:
        blocks = attention_blocks(split, block_size, cores)
        others = (
            (attention.kv_heads, triton.cdiv(group, blocks.queries))
            if split
            else (heads, TALL_ROWS // blocks.queries)
        )
        attention_kernel[(len(listed), *others)](
            queries,
            cache,
            batch.table,
            listed,
            attention.bias,
            attention.sinks,
            batch.windows if attention.window else None,
            batch.ahead if attention.looks_ahead else None,
            out,
            means,
            weights,
            queries.stride(0),
            cache.shape[1],
            attention.window or _NO_WINDOW,
            attention.scale,
            heads=heads,
            group=group,
            size=size,
            causal=attention.causal,
            reach=0 if attention.bias is None else attention.bias.shape[1] // 2,
            cap=attention.softcap,
            split=split,
            block_queries=blocks.queries,
            block_keys=blocks.keys,
            block_size=block_size,
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            # Unasked, the assembler spills to stay under 128.
            maxnreg=255 if cores is Cores.PLAIN else None,
        )

    launch(tiles.short, split=True)
    columns = min(block_size, _JOINED_COLUMNS)
    join_kernel[len(tiles.joins), heads, triton.cdiv(size, columns)](
        means, weights, tiles.joins, out, heads, size, MOST_PARTS, columns
    )
    if len(tiles.tall):
        launch(tiles.tall, split=False)
    return out
