"""The innermost loops, emitted as LLVM IR so that a whole tile of sums stays in registers.

A tile is up to TILE_ROWS rows by one PANEL of columns. All arguments are addresses, byte strides
or counts. Each sum runs in one order whatever the tile's height.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .emit import (
    GROUP_BYTES,
    HALVES,
    PREFETCH_BYTES,
    SHORTS,
    Sums,
    add_pairs,
    add_scaled,
    each_height,
    get,
    group_scales,
    offset,
    put,
    zeros,
)
from .simd import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INT,
    INTS,
    VOID,
    Builder,
    Value,
    fma,
    prefetch,
    primitive,
    shuffle,
    splat,
)
from .target import GROUP, LANES, PANEL


def _dot(
    builder: Builder, height: int, x: Value, stride: Value, panel: Value, pairs: Value, element: Any
) -> Sums:
    """Integer products of int16 rows with a panel laid out as [pairs, PANEL, 2]."""
    sums = zeros(builder, height, INTS)
    half_bytes = 2 * LANES * element.width // 8
    with cgutils.for_range(builder, pairs) as pair:
        at = offset(builder, panel, (pair.index, 2 * half_bytes))
        kind = ir.VectorType(element, 2 * LANES)
        columns = [get(builder, kind, at, half * half_bytes) for half in HALVES]
        if element is I8:
            prefetch(builder, builder.add(at, I64(PREFETCH_BYTES)))
            columns = [builder.sext(column, SHORTS) for column in columns]
        for row, slots in enumerate(sums):
            both = get(builder, I32, offset(builder, x, (I64(row), stride), (pair.index, 4)))
            spread = builder.bitcast(splat(builder, both), SHORTS)
            for slot, column in zip(slots, columns, strict=True):
                builder.store(add_pairs(builder, builder.load(slot), spread, column), slot)
    return sums


def _write_scaled(
    builder: Builder, totals: Sums, scales: Value, stride: Value, out: Value, out_stride: Value
) -> None:
    for row, slots in enumerate(totals):
        scale = splat(builder, get(builder, F32, offset(builder, scales, (I64(row), stride))))
        for half, slot in enumerate(slots):
            at = offset(builder, out, (I64(row), out_stride))
            put(builder, builder.fmul(builder.load(slot), scale), at, half * 4 * LANES)


@primitive(VOID, *[INT] * 7)
def weight_tile(
    builder: Builder,
    rows: Value,
    x: Value,
    stride: Value,
    panel: Value,
    groups: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """Multiply int16 rows, each followed by its float scale, with a panel of int8 weights."""
    for height in each_height(builder, rows):
        totals = zeros(builder, height, FLOATS)
        with cgutils.for_range(builder, groups) as group:
            weights = offset(builder, panel, (group.index, GROUP_BYTES))
            inputs = offset(builder, x, (group.index, 2 * GROUP))
            sums = _dot(builder, height, inputs, stride, weights, I64(GROUP // 2), I8)
            add_scaled(builder, totals, sums, group_scales(builder, weights))
        row_scales = offset(builder, x, (groups, 2 * GROUP))
        _write_scaled(builder, totals, row_scales, stride, out, out_stride)


@primitive(VOID, *[INT] * 7)
def key_tile(
    builder: Builder,
    rows: Value,
    x: Value,
    stride: Value,
    panel: Value,
    pairs: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """As `weight_tile`, for a panel of int16 keys that is followed by their float scales."""
    for height in each_height(builder, rows):
        totals = zeros(builder, height, FLOATS)
        sums = _dot(builder, height, x, stride, panel, pairs, I16)
        end = offset(builder, panel, (pairs, 4 * PANEL))
        scales = [get(builder, FLOATS, end, half * 4 * LANES) for half in HALVES]
        add_scaled(builder, totals, sums, scales)
        _write_scaled(builder, totals, offset(builder, x, (pairs, 4)), stride, out, out_stride)


@primitive(VOID, *[INT] * 9)
def value_tile(
    builder: Builder,
    rows: Value,
    weights: Value,
    stride: Value,
    values: Value,
    cell_bytes: Value,
    table: Value,
    count: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """Add to `out` a PANEL of int16 from each of `count` cells, weighted by each row of floats."""
    for height in each_height(builder, rows):
        places = [
            [
                offset(builder, out, (I64(row), out_stride), (I64(half), 4 * LANES))
                for half in HALVES
            ]
            for row in range(height)
        ]
        totals = [
            [cgutils.alloca_once_value(builder, get(builder, FLOATS, at)) for at in row]
            for row in places
        ]
        with cgutils.for_range(builder, count) as key:
            cell = builder.sext(get(builder, I32, offset(builder, table, (key.index, 4))), I64)
            at = offset(builder, values, (cell, cell_bytes))
            kind = ir.VectorType(I16, LANES)
            columns = [
                builder.sitofp(get(builder, kind, at, half * 2 * LANES), FLOATS) for half in HALVES
            ]
            for row, slots in enumerate(totals):
                place = offset(builder, weights, (I64(row), stride), (key.index, 4))
                weight = splat(builder, get(builder, F32, place))
                for slot, column in zip(slots, columns, strict=True):
                    builder.store(fma(builder, weight, column, builder.load(slot)), slot)
        for slots, row_places in zip(totals, places, strict=True):
            for slot, at in zip(slots, row_places, strict=True):
                put(builder, builder.load(slot), at)


@primitive(VOID, INT, INT, INT, INT)
def transpose_keys(
    builder: Builder, keys: Value, cell_bytes: Value, table: Value, out: Value
) -> None:
    """Turn LANES pairs from each of LANES cells into one half of LANES rows of a key panel."""
    vectors = []
    for lane in range(LANES):
        cell = builder.sext(get(builder, I32, table, 4 * lane), I64)
        vectors.append(get(builder, INTS, offset(builder, keys, (cell, cell_bytes))))
    middle = LANES // 2
    zips = [[half * middle + i // 2 + i % 2 * LANES for i in range(LANES)] for half in HALVES]
    for _ in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles make a transpose
        vectors = [
            shuffle(builder, vectors[i], vectors[i + middle], picks)
            for i in range(middle)
            for picks in zips
        ]
    for pair, vector in enumerate(vectors):
        put(builder, vector, out, pair * 4 * PANEL)
