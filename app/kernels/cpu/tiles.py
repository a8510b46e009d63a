"""The innermost loops, emitted as LLVM IR so that a whole tile of sums stays in registers.

A tile is up to TILE_ROWS rows by one PANEL of columns. All arguments are addresses, byte strides
or counts. Each sum runs in one order whatever the tile's height.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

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
    call,
    fma,
    prefetch,
    primitive,
    read,
    shuffle,
    splat,
    write,
)
from .target import AVX2, AVX512, GROUP, LANES, PANEL, TILE_ROWS, VNNI

SHORTS = ir.VectorType(I16, 2 * LANES)
GROUP_BYTES = PANEL * (GROUP + 2)  # int8 weights, then one bfloat16 scale for each column
PREFETCH_BYTES = 2048
HALVES = (0, 1)  # a panel is two vectors wide

Sums = list[list[Value]]  # [row][half] of stack slots, which LLVM turns into registers


def _offset(builder: Builder, address: Value, *terms: tuple[Value, Value | int]) -> Value:
    """`address` plus the products in `terms`."""
    for count, size in terms:
        size = I64(size) if isinstance(size, int) else size
        address = builder.add(address, builder.mul(count, size))
    return address


def _get(builder: Builder, kind: Any, address: Value, offset: int = 0) -> Value:
    return read(builder, builder.inttoptr(address, I8.as_pointer()), I64(offset), kind)


def _put(builder: Builder, value: Value, address: Value, offset: int = 0) -> None:
    write(builder, builder.inttoptr(address, I8.as_pointer()), I64(offset), value)


def _each_height(builder: Builder, rows: Value) -> Iterator[int]:
    """Emit the caller's loop body once for each height, and branch to the one for `rows`."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block()
        switch.add_case(I64(height), case)
        builder.position_at_end(case)
        yield height
        builder.branch(done)
    builder.position_at_end(done)


def _zeros(builder: Builder, height: int, kind: Any) -> Sums:
    return [[cgutils.alloca_once_value(builder, kind(None)) for _ in HALVES] for _ in range(height)]


def _add_pairs(builder: Builder, total: Value, left: Value, right: Value) -> Value:
    """total[i] + left[2i] * right[2i] + left[2i + 1] * right[2i + 1], exactly."""
    if VNNI:
        name = "llvm.x86.avx512.vpdpwssd.512"
        left, right = builder.bitcast(left, INTS), builder.bitcast(right, INTS)
        return call(builder, name, INTS, total, left, right)
    if AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(total, call(builder, name, INTS, left, right))
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even, odd = (shuffle(builder, products, products, [*range(i, 2 * LANES, 2)]) for i in HALVES)
    return builder.add(total, builder.add(even, odd))


def _dot(
    builder: Builder, height: int, x: Value, stride: Value, panel: Value, pairs: Value, element: Any
) -> Sums:
    """Integer products of int16 rows with a panel laid out as [pairs, PANEL, 2]."""
    sums = _zeros(builder, height, INTS)
    half_bytes = 2 * LANES * element.width // 8
    with cgutils.for_range(builder, pairs) as pair:
        at = _offset(builder, panel, (pair.index, 2 * half_bytes))
        kind = ir.VectorType(element, 2 * LANES)
        columns = [_get(builder, kind, at, half * half_bytes) for half in HALVES]
        if element is I8:
            prefetch(builder, builder.add(at, I64(PREFETCH_BYTES)))
            columns = [builder.sext(column, SHORTS) for column in columns]
        for row, slots in enumerate(sums):
            both = _get(builder, I32, _offset(builder, x, (I64(row), stride), (pair.index, 4)))
            spread = builder.bitcast(splat(builder, both), SHORTS)
            for slot, column in zip(slots, columns, strict=True):
                builder.store(_add_pairs(builder, builder.load(slot), spread, column), slot)
    return sums


def _add_scaled(builder: Builder, totals: Sums, sums: Sums, scales: list[Value]) -> None:
    for total_row, sum_row in zip(totals, sums, strict=True):
        for total, exact, scale in zip(total_row, sum_row, scales, strict=True):
            term = builder.sitofp(builder.load(exact), FLOATS)
            builder.store(fma(builder, term, scale, builder.load(total)), total)


def _write_scaled(
    builder: Builder, totals: Sums, scales: Value, stride: Value, out: Value, out_stride: Value
) -> None:
    for row, slots in enumerate(totals):
        scale = splat(builder, _get(builder, F32, _offset(builder, scales, (I64(row), stride))))
        for half, slot in enumerate(slots):
            at = _offset(builder, out, (I64(row), out_stride))
            _put(builder, builder.fmul(builder.load(slot), scale), at, half * 4 * LANES)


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
    for height in _each_height(builder, rows):
        totals = _zeros(builder, height, FLOATS)
        with cgutils.for_range(builder, groups) as group:
            weights = _offset(builder, panel, (group.index, GROUP_BYTES))
            inputs = _offset(builder, x, (group.index, 2 * GROUP))
            sums = _dot(builder, height, inputs, stride, weights, I64(GROUP // 2), I8)
            scales = []
            for half in HALVES:
                offset = PANEL * GROUP + half * 2 * LANES
                bits = builder.zext(_get(builder, ir.VectorType(I16, LANES), weights, offset), INTS)
                scales.append(builder.bitcast(builder.shl(bits, INTS([16] * LANES)), FLOATS))
            prefetch(builder, builder.add(weights, I64(PANEL * GROUP + PREFETCH_BYTES)))
            _add_scaled(builder, totals, sums, scales)
        row_scales = _offset(builder, x, (groups, 2 * GROUP))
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
    for height in _each_height(builder, rows):
        totals = _zeros(builder, height, FLOATS)
        sums = _dot(builder, height, x, stride, panel, pairs, I16)
        end = _offset(builder, panel, (pairs, 4 * PANEL))
        scales = [_get(builder, FLOATS, end, half * 4 * LANES) for half in HALVES]
        _add_scaled(builder, totals, sums, scales)
        _write_scaled(builder, totals, _offset(builder, x, (pairs, 4)), stride, out, out_stride)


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
    for height in _each_height(builder, rows):
        places = [
            [
                _offset(builder, out, (I64(row), out_stride), (I64(half), 4 * LANES))
                for half in HALVES
            ]
            for row in range(height)
        ]
        totals = [
            [cgutils.alloca_once_value(builder, _get(builder, FLOATS, at)) for at in row]
            for row in places
        ]
        with cgutils.for_range(builder, count) as key:
            cell = builder.sext(_get(builder, I32, _offset(builder, table, (key.index, 4))), I64)
            at = _offset(builder, values, (cell, cell_bytes))
            kind = ir.VectorType(I16, LANES)
            columns = [
                builder.sitofp(_get(builder, kind, at, half * 2 * LANES), FLOATS) for half in HALVES
            ]
            for row, slots in enumerate(totals):
                place = _offset(builder, weights, (I64(row), stride), (key.index, 4))
                weight = splat(builder, _get(builder, F32, place))
                for slot, column in zip(slots, columns, strict=True):
                    builder.store(fma(builder, weight, column, builder.load(slot)), slot)
        for slots, row_places in zip(totals, places, strict=True):
            for slot, at in zip(slots, row_places, strict=True):
                _put(builder, builder.load(slot), at)


@primitive(VOID, INT, INT, INT, INT)
def transpose_keys(
    builder: Builder, keys: Value, cell_bytes: Value, table: Value, out: Value
) -> None:
    """Turn LANES pairs from each of LANES cells into one half of LANES rows of a key panel."""
    vectors = []
    for lane in range(LANES):
        cell = builder.sext(_get(builder, I32, table, 4 * lane), I64)
        vectors.append(_get(builder, INTS, _offset(builder, keys, (cell, cell_bytes))))
    middle = LANES // 2
    zips = [[half * middle + i // 2 + i % 2 * LANES for i in range(LANES)] for half in HALVES]
    for _ in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles make a transpose
        vectors = [
            shuffle(builder, vectors[i], vectors[i + middle], picks)
            for i in range(middle)
            for picks in zips
        ]
    for pair, vector in enumerate(vectors):
        _put(builder, vector, out, pair * 4 * PANEL)
