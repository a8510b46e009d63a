"""Attention through the cell table, in Triton. Keys and values are read where they lie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Attention, Cache
from .rows import softcap
from .steps import MOST_PARTS, TALL_ROWS, TILE_FIELDS, TiledBatch

_FIELDS = tl.constexpr(TILE_FIELDS)
_JOINED_COLUMNS = 128
_NO_WINDOW = 1 << 30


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
    out: tl.tensor,  # [rows, heads * size]; if `split`, [tiles, heads * size] in float32
    weights: tl.tensor,  # if `split`, [tiles, heads]: the log of each softmax's denominator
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
    tile = tiles + _FIELDS * tl.program_id(0)
    rows, before = tl.load(tile + 1), tl.program_id(2) * block_queries
    if rows > (0 if split else before):
        first_row, start, keys = tl.load(tile), tl.load(tile + 2), tl.load(tile + 3)
        if windows is not None:
            start = tl.load(windows + 2 * first_row + 1)
        first_position, query = tl.load(tile + 4), before + tl.arange(0, block_queries)
        if split:
            kv_head = tl.program_id(1)
            row, head, real = query * 0, kv_head * group + query, query < group
            lowest, highest = first_position, first_position
        else:
            kv_head = tl.program_id(1) // group
            row, head, real = query, query * 0 + tl.program_id(1), query < rows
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
            peak, total = tl.load(sinks + head, counts, -1e30), counts.to(tl.float32)
        mixed = tl.zeros([block_queries, block_size], tl.float32)
        for block in range(low, high, block_keys):
            key = block + tl.arange(0, block_keys)
            cell = tl.load(table + start + key, key < high, 0).to(tl.int64)
            at = head_cache + cell[:, None] * (2 * size) + column
            stored = (key < high)[:, None] & (column < size)
            scores = tl.dot(q, tl.trans(tl.load(at, stored, 0.0)), input_precision="ieee") * scale
            if cap > 0:
                scores = softcap(scores, cap)
            distance = key[None, :] - (first_position + row)[:, None]
            if reach > 0:
                near = tl.minimum(tl.maximum(distance, -reach), reach)
                scores += tl.load(
                    bias + head[:, None] * (2 * reach + 1) + reach + near, real[:, None], 0.0
                )
            seen = (key < high)[None, :] & (distance > -window)
            if causal:
                seen &= distance <= later
            else:
                seen &= distance < window
            scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shares, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            values = tl.load(at + size, stored, 0.0)
            mixed = tl.dot(
                shares.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
            )
            total, peak = total * fade + tl.sum(shares, 1), new_peak
        total = tl.maximum(total, 1e-30)  # a window may leave a part no keys
        if split:
            target = row + tl.program_id(0)
            tl.store(weights + target * heads + head, peak + tl.log(total), real)
        else:
            target = row + first_row
        result = (mixed / total[:, None]).to(out.dtype.element_ty)
        tl.store(out + target[:, None] * (heads * size) + place, result, inside)


@triton.jit
def join_kernel(
    mixed: tl.tensor,
    weights: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    block_parts: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """One program: some columns of a row, as the weighted mean of its parts' results."""
    row = tl.program_id(0)
    count = tl.load(parts + 2 * row + 1)
    if count > 0:
        part = tl.arange(0, block_parts)[:, None]
        column = tl.program_id(1) * block_columns + tl.arange(0, block_columns)
        tile, wanted = tl.load(parts + 2 * row) + part, column < heads * size
        inside = (part < count) & wanted[None, :]
        logs = tl.load(weights + tile * heads + column[None, :] // size, inside, -3e38)
        shares = tl.exp(logs - tl.max(logs, 0)[None, :])
        values = tl.load(mixed + tile * (heads * size) + column[None, :], inside, 0.0)
        mean = tl.sum(shares * values, 0) / tl.sum(shares, 0)
        tl.store(out + row * (heads * size) + column, mean.to(out.dtype.element_ty), wanted)


def attend(
    queries: Tensor, cache: Cache, attention: Attention, batch: TiledBatch, tensor_cores: bool
) -> Tensor:
    """Rows that no tile covers are left as they are allocated."""
    tiles = batch.source_tiles if attention.cross else batch.tiles
    heads, size, group = attention.heads, attention.head_size, attention.heads // attention.kv_heads
    out = queries.new_empty(queries.shape)
    block_size = max(16, triton.next_power_of_2(size))
    # Larger blocks would spill registers, or overflow the 99 KB of shared memory of some cards.
    few_registers = not tensor_cores or block_size > 256
    if few_registers:
        height, block_keys = 8 if block_size > 256 and not tensor_cores else 16, 16
    elif block_size > 128:
        height, block_keys = 32, 16
    else:
        height, block_keys = TALL_ROWS, 64

    def launch(listed: Tensor, target: Tensor, weights: Tensor | None) -> None:
        split, few = weights is not None, min(height, 16)
        others = (
            (attention.kv_heads, triton.cdiv(group, few)) if split else (heads, TALL_ROWS // height)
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
            target,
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
            block_queries=few if split else height,
            block_keys=block_keys,
            block_size=block_size,
            num_warps=8 if few_registers else 4,
            num_stages=1 if few_registers else 2,
        )

    mixed = queries.new_empty((len(tiles.short), heads * size), dtype=torch.float32)
    weights = mixed.new_empty((len(tiles.short), heads))
    launch(tiles.short, mixed, weights)
    join_kernel[len(out), triton.cdiv(heads * size, _JOINED_COLUMNS)](
        mixed, weights, tiles.parts, out, heads, size, MOST_PARTS, _JOINED_COLUMNS
    )
    if len(tiles.tall):
        launch(tiles.tall, out, None)
    return out
