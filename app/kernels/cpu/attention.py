"""Attention through the cell table, with an online softmax and both products in integers.

A cell holds, for one head: an int16 key, a rotated int8 value, the key's step, and the logarithm
of the value's step. Scores are in bits, and that logarithm is added to them, so that a weight
is rounded by how much it adds to the result.

Keys go by in *blocks*, which add up to a *partial* result for each *partition*, and those are
merged in order. Blocks and partitions start at fixed positions, and a hidden key adds exactly
zero, so a query's result depends neither on its span nor on how threads share the partitions.
"""

from math import e, isqrt, log2

import numpy as np

from ...contracts import Ints
from .attention_tiles import (
    AHEAD,
    FULL_WEIGHT,
    ROTATION,
    RUN,
    gather_steps,
    interleave_values,
    rotate_values,
    store_bytes,
    store_weights,
    transpose_keys,
    value_tile,
    weight_of,
)
from .instructions import Frame, Instruction, Tasks, round_up, row_address
from .rows import exp, softcap, to_shorts
from .simd import (
    absolute,
    fetch_add,
    first_lane,
    floats_at,
    fma,
    if_less,
    ints_at,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    longs_at,
    splat,
    store,
)
from .target import CACHE_LINE, LANES, PANEL, TILE_ROWS
from .tiles import key_tile

PIECE_ROWS = 64  # a span is cut into pieces, whose rows share the panels of each block
BLOCK = 128  # keys whose weights share a step, and whose panels fit in the first-level cache
PARTITION = 256  # partition n starts at n * n times this, so even a long history has few
_FIELDS = 9  # of a task, in the order in which `attend` names them
_STEPS = 8  # bytes that end a cell, after two for each number of its key and one for its value
_BITS = np.float32(log2(e))
_LOWEST = np.float32(-1e30)  # the peak of no keys at all
_TAIL = 32  # floats after a partial's mixed values: a vector of its weights' sums, and their peak
_SCORES = 4 * BLOCK + CACHE_LINE  # bytes for a query: scores, then weights, and two factors


def _padded(head_size: int) -> int:
    return -(-head_size // ROTATION) * ROTATION


def cell_bytes(head_size: int) -> int:
    return 3 * _padded(head_size) + _STEPS


def partial_bytes(head_size: int) -> int:
    return 4 * (_padded(head_size) + _TAIL)


def attention_scratch_bytes(group: int, head_size: int) -> int:
    """A bound on what `attend` lays out for one thread."""
    padded = _padded(head_size)
    each_query = 2 * padded + CACHE_LINE + partial_bytes(head_size)
    each_key = 8 + 8 + (2 * padded + 4) + 2 * padded  # in the table, the logs and both panels
    return PIECE_ROWS * group * each_query + (BLOCK + AHEAD) * each_key + TILE_ROWS * _SCORES


def plan_tasks(
    spans: Ints, causal: bool, parted: bool, partials: int = 0, ahead: Ints | None = None
) -> tuple[Ints, int]:
    """A task for each partition of each piece, and the rows of partials that are then in use.

    A piece with one partition needs none. The first task is the longest, which evens threads out.
    An encoder's span has a row for each key, so its pieces are tasks enough, and not `parted`.
    """
    tasks: list[tuple[int, ...]] = []
    for first, rows, start, keys in spans.tolist():
        for done in range(0, rows, PIECE_ROWS):
            height, position = min(PIECE_ROWS, rows - done), keys - rows + done
            later = 0 if ahead is None else int(ahead[first + done + height - 1])
            seen = position + height + later if causal else keys
            partitions = isqrt((seen - 1) // PARTITION) + 1 if parted else 1
            piece = first + done, height, start, seen, position, partitions, partials
            tasks += [(*piece, number, len(tasks)) for number in range(partitions - 1, -1, -1)]
            partials += height * partitions if partitions > 1 else 0
    return np.array(tasks, np.int32), partials


def store_cell(op: Instruction, frame: Frame, row: int) -> None:
    cell, padded = ints_at(frame.cells)[row], round_up(op.size, ROTATION)
    if op.window and frame.windows:
        cell = ints_at(frame.windows)[2 * row]
    for head in range(op.kv_heads):
        target = op.cache + (head * op.cells + cell) * (3 * padded + _STEPS)
        key = row_address(frame, op.x, row) + 4 * head * op.size
        value = row_address(frame, op.y, row) + 4 * head * op.size
        for i in range(0, padded, ROTATION):
            rotate_values(value + 4 * i, op.size - i, frame.scratch + 4 * i)
        rotated, peak, poison = floats_at(frame.scratch), splat(0.0), splat(0.0)
        for i in range(0, padded, LANES):
            part = load(rotated, i)
            peak, poison = larger(peak, absolute(part)), fma(part, splat(0.0), poison)
        # The poison carries a NaN or an infinity into the step, and so on to the logits.
        step = lane_max(peak) / np.float32(127) + np.float32(1e-12) + lane_sum(poison)
        for i in range(0, padded, LANES):
            store_bytes(target + 2 * padded + i, load(rotated, i) * splat(np.float32(1) / step))
        steps = floats_at(target + 3 * padded)
        steps[0], steps[1] = to_shorts(key, op.size, target, padded, np.bool_(True)), np.log2(step)


@kernel
def _find_cells(
    table: int, count: int, cells: int, padded: int, numbers: int, start: int, end: int
) -> None:
    """Fill a block's table. Outside `start` to `end` it repeats a cell, which is then masked."""
    addresses, start, end = longs_at(table), max(start, 0), min(end, count + AHEAD)
    for key in range(start, end):
        addresses[key] = cells + ints_at(numbers)[key] * (3 * padded + _STEPS)
    first, last = addresses[start], addresses[end - 1]
    for key in range(start):
        addresses[key] = first
    for key in range(end, count + AHEAD):
        addresses[key] = last


@kernel
def _lay_out(table: int, count: int, padded: int, keys: int, values: int, logs: int) -> None:
    """Make a block's panels. `logs` gets its values' logarithms, and then their inverse steps."""
    for first in range(0, count, LANES):
        cells = table + 8 * first
        panel = keys + first // PANEL * PANEL * (2 * padded + 4) + first % PANEL * 4
        gather_steps(cells, 3 * padded, panel + 2 * padded * PANEL, logs + 4 * first)
        inverses = exp(load(floats_at(logs), first) * splat(-1 / _BITS))
        store(floats_at(logs), BLOCK + first, inverses)
        for column in range(0, padded, PANEL):
            transpose_keys(cells, 2 * column, panel + 2 * column * PANEL)
            for key in range(first, first + LANES, RUN):
                target = values + (column * BLOCK + key * PANEL) * (4 // RUN)
                interleave_values(table + 8 * key, 2 * padded + column, target)


@kernel
def _end_of_keys(op: Instruction, frame: Frame, row: int, position: int, keys: int) -> int:
    """The position after the last key that a row sees."""
    if op.causal:
        later = ints_at(frame.ahead)[row] if op.looks_ahead and frame.ahead else 0
        return position + 1 + int(later)
    return min(position + int(op.window), keys) if op.window else keys


@kernel
def _bias_and_mask(
    op: Instruction, scores: int, head: int, position: int, end: int, count: int
) -> None:
    """Cap scores, add the position bias, and hide unseen keys. Positions count from the first."""
    row = floats_at(scores)
    if op.cap:
        for i in range(0, count, LANES):
            store(row, i, softcap(load(row, i), splat(op.cap * _BITS)))
    if op.bias:  # each head's table is padded with LANES copies of its two ends
        reach = op.reach + LANES
        table = floats_at(op.bias + 4 * head * (2 * reach + 1))
        for i in range(0, count, LANES):
            distance = min(max(i - position, -reach), op.reach)
            store(row, i, fma(load(table, reach + distance), splat(_BITS), load(row, i)))
    for i in range(max(end, 0), count):
        row[i] = -np.inf
    for i in range(min(position + 1 - op.window, count) if op.window else 0):
        row[i] = -np.inf


@kernel
def _weigh(scores: int, height: int, logs: int, count: int, tails: int, stride: int) -> None:
    """Replace a tile's scores by weights and factors, and add them to its partials' sums."""
    for query in range(height):  # apart from the next loop, so that these chains overlap
        row, best = floats_at(scores + query * _SCORES), splat(_LOWEST)
        for i in range(0, count, LANES):
            part = load(row, i) + load(floats_at(logs), i)
            store(row, i, part)
            best = larger(best, part)
        row[BLOCK] = lane_max(best)
    for query in range(height):
        row, sums = floats_at(scores + query * _SCORES), floats_at(tails + query * stride)
        own, total = splat(row[BLOCK]), splat(0.0)
        for i in range(0, count, LANES):
            weights = weight_of(load(row, i) - own, splat(FULL_WEIGHT))
            total = fma(weights, load(floats_at(logs), BLOCK + i), total)
            store_weights(scores + query * _SCORES, i, weights)
        before, one = splat(sums[LANES]), splat(1.0)
        lesser = weight_of(splat(0.0) - absolute(own - before), one)
        old, new = if_less(before, own, lesser, one), if_less(before, own, one, lesser)
        store(sums, 0, fma(load(sums, 0), old, total * new))
        sums[LANES] = first_lane(larger(before, own))
        row[BLOCK], row[BLOCK + 1] = first_lane(old), first_lane(new)


@kernel
def _merge(op: Instruction, partial: int, stride: int, count: int, head: int, out: int) -> None:
    """Add up one query's partials in the first, and write its result. `op.gains` are sinks."""
    padded, first = round_up(op.size, ROTATION), floats_at(partial)
    total = np.float32(0)
    if count > 1 or op.gains:  # or else the one share is exactly 1
        peak = sink = floats_at(op.gains)[head] * _BITS if op.gains else np.float32(-np.inf)
        for each in range(count):
            peak = max(peak, floats_at(partial + each * stride)[padded + LANES])
        for each in range(count):
            own = floats_at(partial + each * stride)
            share = weight_of(splat(own[padded + LANES] - peak), splat(1.0))
            for i in range(0, padded + LANES, LANES):
                store(first, i, fma(load(own, i), share, load(first, i) if each else splat(0.0)))
        total = first_lane(weight_of(splat(sink - peak), splat(FULL_WEIGHT)))
    total += lane_sum(load(first, padded))
    inverse, whole = np.float32(1 / ROTATION) / total, op.size // LANES * LANES
    for i in range(0, padded, ROTATION):
        rotate_values(partial + 4 * i, ROTATION, partial + 4 * i)
    for i in range(0, whole, LANES):
        store(floats_at(out), i, load(first, i) * splat(inverse))
    for i in range(whole, op.size):  # no overrun here: the next head belongs to another task
        floats_at(out)[i] = first[i] * inverse


def attend(op: Instruction, frame: Frame, number: int) -> None:
    """One KV head for one of `plan_tasks`, with all the query heads that share it."""
    cross = op.tasks == Tasks.SOURCE_PARTITIONS
    kv_head, number = divmod(
        number, frame.source_partition_count if cross else frame.partition_count
    )
    task = ints_at((frame.source_partitions if cross else frame.partitions) + 4 * _FIELDS * number)
    first_row, rows, start, keys, position = task[0], task[1], task[2], task[3], task[4]
    partitions, first_partial, partition, first_task = task[5], task[6], task[7], task[8]
    if op.window and frame.windows:
        start = ints_at(frame.windows)[2 * first_row + 1]
    oldest = max(0, position + 1 - op.window) if op.window else 0
    begin = max(partition * partition * PARTITION, oldest // BLOCK * BLOCK)
    end = _end_of_keys(op, frame, first_row + rows - 1, position + rows - 1, keys)
    if partitions > 1:
        end = min((partition + 1) * (partition + 1) * PARTITION, end)
    group, padded = op.heads // op.kv_heads, round_up(op.size, ROTATION)
    count, cells = rows * group, op.cache + kv_head * op.cells * (3 * padded + _STEPS)

    query_stride, partial_stride = 2 * padded + CACHE_LINE, 4 * (padded + _TAIL)
    table = frame.scratch
    logs = table + 8 * (BLOCK + AHEAD)
    scores = logs + 8 * BLOCK
    key_panels = scores + TILE_ROWS * _SCORES
    value_panels = key_panels + BLOCK * (2 * padded + 4)
    queries = value_panels + BLOCK * 2 * padded
    partials = queries + count * query_stride  # [partitions, count], of this head
    if partitions > 1:
        skipped = first_partial * op.heads + kv_head * partitions * count
        partials = frame.partials + skipped * partial_stride
    own = partials + partition * count * partial_stride

    for query in range(count):
        partial = floats_at(own + query * partial_stride)
        for i in range(0, padded + LANES, LANES):
            store(partial, i, splat(0.0))
        partial[padded + LANES] = _LOWEST
        head, target = kv_head * group + query % group, queries + query * query_stride
        source = row_address(frame, op.x, first_row + query // group) + 4 * head * op.size
        step = to_shorts(source, op.size, target, padded, np.bool_(True))
        floats_at(target + 2 * padded)[0] = step * op.scale * _BITS

    places = frame.table + 4 * start
    for block in range(begin, end, BLOCK):
        width = round_up(min(BLOCK, end - block), LANES)
        _find_cells(table, width, cells, padded, places + 4 * block, oldest - block, end - block)
        _lay_out(table, width, padded, key_panels, value_panels, logs)
        for first in range(0, count, TILE_ROWS):
            height = min(TILE_ROWS, count - first)
            last = (first + height - 1) // group
            limit = _end_of_keys(op, frame, first_row + last, position + last, keys)
            seen = min(round_up(limit - block, LANES), width)
            if seen <= 0:
                continue
            x, tile = queries + first * query_stride, own + first * partial_stride
            for key in range(0, seen, PANEL):
                panel = key_panels + key * (2 * padded + 4)
                key_tile(height, x, query_stride, panel, padded // 2, scores + 4 * key, _SCORES)
            hides = block + seen > (position + 1 if op.causal else keys)
            for query in range(height if hides or op.cap or op.bias or op.window else 0):
                place, head = divmod(first + query, group)
                limit = _end_of_keys(op, frame, first_row + place, position + place, keys)
                head, place = kv_head * group + head, position + place - block
                _bias_and_mask(op, scores + query * _SCORES, head, place, limit - block, seen)
            _weigh(scores, height, logs, seen, tile + 4 * padded, partial_stride)
            for column in range(0, padded, PANEL):
                panel, factors = value_panels + column * BLOCK * (4 // RUN), scores + 4 * BLOCK
                runs, out = (min(seen, end - block) + RUN - 1) // RUN, tile + 4 * column
                value_tile(height, scores, factors, _SCORES, panel, runs, out, partial_stride)

    if partitions > 1:  # the last of a piece's tasks to finish merges them
        place = first_task + cross * frame.partition_count
        arrivals = frame.arrivals + 8 * (place * op.kv_heads + kv_head)
        if fetch_add(arrivals, 1) < partitions - 1:
            return
        longs_at(arrivals)[0] = 0
    for query in range(count):
        place, head = divmod(query, group)
        head += kv_head * group
        out = row_address(frame, op.out, first_row + place) + 4 * head * op.size
        _merge(op, partials + query * partial_stride, count * partial_stride, partitions, head, out)
