"""Attention through the cell table, over a 16-bit cache.

A cell holds, for one head: an int16 key, an int16 value (each padded to a PANEL), and their two
float scales. Both products are of integers. Sums over keys put position p in lane p % LANES of
block p // VALUE_BLOCK, and give hidden keys exactly zero weight, so a query's result does not
depend on its span.
"""

import numpy as np

from .instructions import Frame, Instruction, round_up, row_address
from .rows import exp, softcap, to_shorts
from .simd import (
    floats_at,
    ints_at,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    prefetch,
    shorts_at,
    splat,
    store,
    store_shorts,
)
from .target import CACHE_LINE, LANES, PANEL, TILE_ROWS
from .tiles import key_tile, transpose_keys, value_tile

SPAN_ROWS = 32  # longer spans are cut up; the rows of one piece share each transposed key panel
VALUE_BLOCK = 128  # cells whose values stay in the first-level cache while every query reads them
BLOCK_STEPS = 32700  # what a block's int16 weights add up to, so that no product overflows int32


def cell_shorts(head_size: int) -> int:
    return 2 * -(-head_size // PANEL) * PANEL + 4


def scratch_bytes(queries: int, head_size: int, keys: int) -> int:
    """A bound on what `attend` lays out for one thread."""
    size, keys = head_size + 2 * PANEL, keys + 3 * PANEL
    needed = (queries + PANEL) * 6 * size + (queries + 2) * 4 * keys
    return -(-needed // CACHE_LINE) * CACHE_LINE


def store_cell(op: Instruction, frame: Frame, row: int) -> None:
    cell, padded = ints_at(frame.cells)[row], round_up(op.size, PANEL)
    if op.window and frame.windows:
        cell = ints_at(frame.windows)[2 * row]
    for head in range(op.kv_heads):
        vectors = op.cache + (head * op.cells + cell) * (4 * padded + 8)
        for side in range(2):
            source = row_address(frame, op.y if side else op.x, row) + 4 * head * op.size
            target = vectors + side * 2 * padded
            floats_at(vectors + 4 * padded)[side] = to_shorts(
                source, op.size, target, padded, side == 0
            )


@kernel
def _softmax(scores: int, value_scales: int, count: int, sink: np.float32) -> np.float32:
    """Replace scores by unnormalized weights times the values' scales; return the weights' sum.

    Each block of floats then starts with its weights as int16, and ends with the value of one step.
    """
    row = floats_at(scores)
    peak, other, total = splat(-np.inf), splat(-np.inf), splat(0.0)
    for i in range(0, count, PANEL):
        peak, other = larger(peak, load(row, i)), larger(other, load(row, i + LANES))
    peak = larger(splat(lane_max(larger(peak, other))), splat(sink))
    for block in range(0, count, VALUE_BLOCK):
        end, mass = min(block + VALUE_BLOCK, count), splat(0.0)
        for i in range(block, end, LANES):
            weights = exp(load(row, i) - peak)
            scaled = weights * load(floats_at(value_scales), i)
            total, mass = total + weights, mass + scaled
            store(row, i, scaled)
        step = (lane_sum(mass) + np.float32(1e-30)) / np.float32(BLOCK_STEPS)
        inverse = splat(np.float32(1) / step)
        for i in range(block, end, LANES):
            store_shorts(shorts_at(scores + 4 * block), i - block, load(row, i) * inverse)
        row[end - 1] = step
    result: np.float32 = lane_sum(total) + lane_max(exp(splat(sink) - peak))
    return result


@kernel
def _bias_and_mask(
    op: Instruction, scores: int, head: int, position: int, keys: int, count: int
) -> None:
    """Cap scores, add the position bias, and hide unseen keys. Positions count from the first."""
    row = floats_at(scores)
    if op.cap:
        for i in range(0, count, LANES):
            store(row, i, softcap(load(row, i), splat(op.cap)))
    if op.bias:  # each head's table is padded with LANES copies of its two ends
        reach = op.reach + LANES
        table = floats_at(op.bias + 4 * head * (2 * reach + 1))
        for i in range(0, count, LANES):
            distance = min(max(i - position, -reach), op.reach)
            store(row, i, load(row, i) + load(table, reach + distance))
    for i in range(position + 1 if op.causal else keys, count):
        row[i] = -np.inf
    for i in range(position + 1 - op.window if op.window else 0):
        row[i] = -np.inf


def attend(op: Instruction, frame: Frame, task: int) -> None:
    """One KV head for one span, with all the query heads that share it. `op.gains` are sinks."""
    spans = frame.source_span_count if op.cross else frame.span_count
    (kv_head, span), scratch = divmod(task, spans), frame.scratch
    fields = ints_at((frame.source_spans if op.cross else frame.spans) + 20 * span)
    first_row, rows, start, length, position = fields[0], fields[1], fields[2], fields[3], fields[4]
    if op.window and frame.windows:
        start = ints_at(frame.windows)[2 * first_row + 1]
    oldest = max(0, position + 1 - op.window) if op.window else 0
    skipped = oldest // VALUE_BLOCK * VALUE_BLOCK
    position, keys = position - skipped, length - skipped
    group, padded, count = op.heads // op.kv_heads, round_up(op.size, PANEL), round_up(keys, PANEL)
    queries = rows * group
    cell_bytes = 4 * padded + 8
    vectors = op.cache + kv_head * op.cells * cell_bytes

    query_stride, score_stride, mixed_stride = (
        2 * padded + 4 * LANES,
        4 * (count + LANES),
        4 * padded,
    )
    panel = scratch + queries * query_stride
    mixed = panel + PANEL * (2 * padded + 4)
    table = mixed + queries * mixed_stride
    value_scales = table + 4 * count
    scores = value_scales + 4 * count

    for key in range(count):  # padding repeats the first cell or the last, and is masked
        place = min(max(skipped + key, oldest), length - 1)
        ints_at(table)[key] = ints_at(frame.table)[start + place]
    for query in range(queries):
        head = kv_head * group + query % group
        source = row_address(frame, op.x, first_row + query // group) + 4 * head * op.size
        target = scratch + query * query_stride
        step = to_shorts(source, op.size, target, padded, np.bool_(True))
        floats_at(target + 2 * padded)[0] = step * op.scale

    for block in range(0, count, PANEL):
        for key in range(block, block + PANEL):
            scales = vectors + ints_at(table)[key] * cell_bytes + 4 * padded
            floats_at(panel + 2 * padded * PANEL)[key - block] = floats_at(scales)[0]
            floats_at(value_scales)[key] = floats_at(scales)[1]
            if key + PANEL < keys:
                for line in range(0, cell_bytes, CACHE_LINE):
                    prefetch(vectors + ints_at(table)[key + PANEL] * cell_bytes + line)
        for half in range(2):
            cells = table + 4 * (block + half * LANES)
            for column in range(0, padded, PANEL):
                target = panel + 2 * column * PANEL + 4 * half * LANES
                transpose_keys(vectors + 2 * column, cell_bytes, cells, target)
        for query in range(0, queries, TILE_ROWS):
            height, out = min(TILE_ROWS, queries - query), scores + query * score_stride + 4 * block
            x = scratch + query * query_stride
            key_tile(height, x, query_stride, panel, padded // 2, out, score_stride)

    for query in range(queries):
        row, head = scores + query * score_stride, kv_head * group + query % group
        _bias_and_mask(op, row, head, position + query // group, keys, count)
        sink = floats_at(op.gains)[head] if op.gains else np.float32(-np.inf)
        floats_at(scratch)[query] = np.float32(1) / _softmax(row, value_scales, count, sink)

    for i in range(0, queries * padded, LANES):
        store(floats_at(mixed), i, splat(0.0))
    for block in range(0, keys, VALUE_BLOCK):
        for query in range(0, queries, TILE_ROWS):
            row = scores + query * score_stride
            for column in range(0, padded, PANEL):
                value_tile(
                    min(TILE_ROWS, queries - query),
                    row + 4 * block,
                    row + 4 * (min(block + VALUE_BLOCK, count) - 1),
                    score_stride,
                    vectors + 2 * (padded + column),
                    cell_bytes,
                    table + 4 * block,
                    min(VALUE_BLOCK, keys + 1 - block) // 2,
                    mixed + query * mixed_stride + 4 * column,
                    mixed_stride,
                )

    for query in range(queries):  # no overrun here: the next head belongs to another task
        head, inverse = kv_head * group + query % group, floats_at(scratch)[query]
        result = floats_at(row_address(frame, op.out, first_row + query // group))
        own, whole = floats_at(mixed + query * mixed_stride), op.size // LANES * LANES
        for i in range(0, whole, LANES):
            store(result, head * op.size + i, load(own, i) * splat(inverse))
        for i in range(whole, op.size):
            result[head * op.size + i] = own[i] * inverse
