"""Attention's innermost loops: cells laid out as panels, and the products with those.

A cell lies anywhere in its cache, so a `table` gives the addresses of those that a panel takes.
It goes on for AHEAD more, which are fetched as evenly as these are read.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .rotated import add_quads, first_floats, hadamard, nearest
from .simd import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INT,
    INTS,
    VECTOR,
    VOID,
    Builder,
    Value,
    call,
    fma,
    larger,
    power_of_two,
    prefetch,
    primitive,
    shuffle,
    splat,
)
from .target import AVX512, LANES, PANEL, VNNI
from .tiles import HALVES, SHORTS, add_pairs, each_height, get, offset, put, zeros

AHEAD = 32
ROTATION = 32  # numbers of a value that are multiplied by the Hadamard matrix together
# A lane adds up a *run* of keys at once: of unsigned bytes with VNNI, or else of int16.
_WEIGHT = I8 if VNNI else I16
RUN = 32 // _WEIGHT.width
FULL_WEIGHT = 255.0 if VNNI else 32767.0  # that of a block's best key
_POWERS = (0.07706834, 0.22764358, 0.6951171, 1.0)  # 2^x on [0, 1) within 1e-4, and below 2


def _all(number: float) -> Value:
    return FLOATS([number] * LANES)


@primitive(VECTOR, VECTOR, VECTOR)
def weight_of(builder: Builder, x: Value, full: Value) -> Value:
    """full * 2^x, for x up to 0. It is exact at 0, and 0 below -100, which keeps denormals out."""
    counts = builder.fcmp_unordered(">", x, _all(-100))  # and a NaN stays one
    if AVX512:  # which has an instruction for each end of the work
        name, rounding = "llvm.x86.avx512.mask.{}.ps.512", I32(4)
        rest = call(builder, name.format("reduce"), FLOATS, x, I32(9), x, I16(-1), rounding)
    else:
        whole = call(builder, f"llvm.floor.v{LANES}f32", FLOATS, larger(builder, x, _all(-100)))
        rest = builder.fsub(x, whole)
    series, *others = (builder.fmul(full, _all(each)) for each in _POWERS)
    for each in others:
        series = fma(builder, series, rest, each)
    if AVX512:
        mask = builder.bitcast(counts, I16)
        return call(builder, name.format("scalef"), FLOATS, series, x, _all(0), mask, rounding)
    return builder.select(counts, builder.fmul(series, power_of_two(builder, whole)), _all(0))


@primitive(VOID, INT, INT, VECTOR)
def store_weights(builder: Builder, row: Value, key: Value, weights: Value) -> None:
    whole = nearest(builder, weights, _WEIGHT)
    put(builder, whole, offset(builder, row, (key, _WEIGHT.width // 8)))


@primitive(VOID, INT, VECTOR)
def store_bytes(builder: Builder, target: Value, floats: Value) -> None:
    put(builder, nearest(builder, floats, I8), target)


@primitive(VOID, INT, INT, INT)
def rotate_values(builder: Builder, source: Value, count: Value, target: Value) -> None:
    """Rotate ROTATION floats, of which those from `count` on are 0. Twice is times ROTATION."""
    put(builder, hadamard(builder, first_floats(builder, source, count, ROTATION)), target)


def _read_cells(builder: Builder, kind: Any, table: Value, skip: Value, count: int) -> list[Value]:
    """What lies so many bytes into each of the table's first cells."""

    def address(place: int) -> Value:
        return builder.add(get(builder, I64, table, 8 * place), skip)

    parts = []
    for place in range(count):
        prefetch(builder, address(place + AHEAD))
        parts.append(get(builder, kind, address(place)))
    return parts


def _joined(builder: Builder, parts: list[Value]) -> list[Value]:
    """The first half of the vectors as one, and the second half."""
    while len(parts) > 2:
        both = [*range(2 * parts[0].type.count)]
        parts = [shuffle(builder, parts[i], parts[i + 1], both) for i in range(0, len(parts), 2)]
    return parts


@primitive(VOID, INT, INT, INT, INT)
def gather_steps(builder: Builder, table: Value, skip: Value, keys: Value, values: Value) -> None:
    """Part the two floats of each of LANES cells."""
    first, second = _joined(
        builder, _read_cells(builder, ir.VectorType(F32, 2), table, skip, LANES)
    )
    for side, out in enumerate((keys, values)):
        put(builder, shuffle(builder, first, second, [*range(side, PANEL, 2)]), out)


@primitive(VOID, INT, INT, INT)
def transpose_keys(builder: Builder, table: Value, skip: Value, out: Value) -> None:
    """Turn LANES pairs from each of LANES cells into one half of LANES rows of a key panel."""
    vectors = _read_cells(builder, INTS, table, skip, LANES)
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


@primitive(VOID, INT, INT, INT)
def interleave_values(builder: Builder, table: Value, skip: Value, out: Value) -> None:
    """Turn PANEL bytes from each cell of a run into one row of a value panel, [PANEL, RUN]."""
    # Moving four columns at once, and then bytes over short distances, takes fewest instructions.
    fours, size = LANES // 2, LANES * RUN
    parts = _joined(builder, _read_cells(builder, ir.VectorType(I32, fours), table, skip, RUN))
    near = [i // (4 * RUN) * 4 * RUN + i % RUN * 4 + i // RUN % 4 for i in range(size)]
    for half in HALVES:
        far = [i % RUN * fours + half * fours // 2 + i // RUN for i in range(size // 4)]
        row = builder.bitcast(shuffle(builder, parts[0], parts[1], far), ir.VectorType(I8, size))
        row = shuffle(builder, row, row, near)
        put(builder, row if VNNI else builder.sext(row, SHORTS), out, half * 4 * LANES)


@primitive(VOID, *[INT] * 8)
def value_tile(
    builder: Builder,
    rows: Value,
    weights: Value,
    factors: Value,
    stride: Value,
    panel: Value,
    runs: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """Mix a value panel into `out`. A row's two `factors` are for what it has, and what it gets."""
    kind, add = (INTS, add_quads) if VNNI else (SHORTS, add_pairs)
    for height in each_height(builder, rows):
        sums = zeros(builder, height, INTS)
        with cgutils.for_range(builder, runs) as run:
            at = offset(builder, panel, (run.index, 4 * PANEL))
            columns = [get(builder, kind, at, half * 4 * LANES) for half in HALVES]
            for row, slots in enumerate(sums):
                own = get(
                    builder, I32, offset(builder, weights, (I64(row), stride), (run.index, 4))
                )
                spread = builder.bitcast(splat(builder, own), kind)
                for slot, column in zip(slots, columns, strict=True):
                    builder.store(add(builder, builder.load(slot), spread, column), slot)
        for row, slots in enumerate(sums):
            at = offset(builder, factors, (I64(row), stride))
            old, new = (splat(builder, get(builder, F32, at, skip)) for skip in (0, 4))
            for half, slot in enumerate(slots):
                at = offset(builder, out, (I64(row), out_stride), (I64(half), 4 * LANES))
                term = builder.fmul(builder.sitofp(builder.load(slot), FLOATS), new)
                put(builder, fma(builder, get(builder, FLOATS, at), old, term), at)
