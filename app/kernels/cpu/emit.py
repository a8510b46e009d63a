"""What the tiles share, as they emit LLVM IR: addressing, the sums' registers, and products."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .simd import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    Builder,
    Value,
    call,
    fma,
    prefetch,
    read,
    shuffle,
    write,
)
from .target import AVX2, AVX512, GROUP, LANES, PANEL, TILE_ROWS, VNNI

SHORTS = ir.VectorType(I16, 2 * LANES)
GROUP_BYTES = PANEL * (GROUP + 2)  # a byte for each weight, then a bfloat16 scale for each column
PREFETCH_BYTES = 3072
HALVES = (0, 1)  # a panel is two vectors wide

Sums = list[list[Value]]  # [row][half] of stack slots, which LLVM turns into registers


def offset(builder: Builder, address: Value, *terms: tuple[Value, Value | int]) -> Value:
    """`address` plus the products in `terms`."""
    for count, size in terms:
        size = I64(size) if isinstance(size, int) else size
        address = builder.add(address, builder.mul(count, size))
    return address


def get(builder: Builder, kind: Any, address: Value, skip: int = 0) -> Value:
    return read(builder, builder.inttoptr(address, I8.as_pointer()), I64(skip), kind)


def put(builder: Builder, value: Value, address: Value, skip: int = 0) -> None:
    write(builder, builder.inttoptr(address, I8.as_pointer()), I64(skip), value)


def each_height(builder: Builder, rows: Value, most: int = TILE_ROWS) -> Iterator[int]:
    """Emit the caller's loop body once for each height, and branch to the one for `rows`."""
    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for height in range(1, most + 1):
        case = builder.append_basic_block()
        switch.add_case(I64(height), case)
        builder.position_at_end(case)
        yield height
        builder.branch(done)
    builder.position_at_end(done)


def zeros(builder: Builder, height: int, kind: Any) -> Sums:
    return [[cgutils.alloca_once_value(builder, kind(None)) for _ in HALVES] for _ in range(height)]


def add_pairs(builder: Builder, total: Value, left: Value, right: Value) -> Value:
    """total[i] + left[2i] * right[2i] + left[2i + 1] * right[2i + 1], exactly."""
    if VNNI and AVX512:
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


def add_scaled(builder: Builder, totals: Sums, sums: Sums, scales: list[Value]) -> None:
    for total_row, sum_row in zip(totals, sums, strict=True):
        for total, exact, scale in zip(total_row, sum_row, scales, strict=True):
            term = builder.sitofp(builder.load(exact), FLOATS)
            builder.store(fma(builder, term, scale, builder.load(total)), total)


def group_scales(builder: Builder, weights: Value) -> list[Value]:
    """The columns' scales of the group of weights at this address, for each half."""
    end, kind = PANEL * GROUP, ir.VectorType(I16, LANES)
    prefetch(builder, builder.add(weights, I64(end + PREFETCH_BYTES)))
    bits = [builder.zext(get(builder, kind, weights, end + h * 2 * LANES), INTS) for h in HALVES]
    return [builder.bitcast(builder.shl(each, INTS([16] * LANES)), FLOATS) for each in bits]
