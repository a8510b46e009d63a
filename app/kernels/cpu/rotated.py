"""The rotated format's inner loops: int8 weights times int8 activations, both in groups of 64.

Each group, on both sides, is first multiplied by the Hadamard matrix. That leaves the product as
it was, and spreads an outlier over its group, so that 8 bits are enough for the activations.
"""

from llvmlite import ir
from numba.core import cgutils

from .simd import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    INT,
    INTS,
    VOID,
    Builder,
    Value,
    call,
    prefetch,
    primitive,
    shuffle,
    splat,
)
from .target import AVX512, BYTE_TILE_ROWS, GROUP, IN_PAIRS, LANES, PAIR_TILE_ROWS, SDOT, VNNI
from .tiles import (
    GROUP_BYTES,
    HALVES,
    PREFETCH_BYTES,
    SHORTS,
    Prefetcher,
    Product,
    Sums,
    add_pairs,
    add_scaled,
    each_int8_tile,
    each_tile,
    get,
    group_scales,
    offset,
    pinned,
    put,
    zeros,
)

# x86 multiplies unsigned bytes by signed ones, so there the weights are stored plus 128.
WEIGHT_OFFSET = 0 if SDOT else 128
# A group of activations: its bytes, its float scale, and the int32 that undoes WEIGHT_OFFSET.
SCALE_AT, CORRECTION_AT, ROUNDED_BYTES = GROUP, GROUP + 4, GROUP + 8
BYTES = ir.VectorType(I8, 4 * LANES)
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits


def hadamard(builder: Builder, group: Value) -> Value:
    """A group of floats times the Hadamard matrix of ones and minus ones."""
    size = group.type.count
    for distance in (1 << level for level in range(size.bit_length() - 1)):
        partners = shuffle(builder, group, group, [i ^ distance for i in range(size)])
        signs = group.type([-1.0 if i & distance else 1.0 for i in range(size)])
        group = call(builder, f"llvm.fmuladd.v{size}f32", group.type, group, signs, partners)
    return group


def filled(builder: Builder, scalar: Value, count: int) -> Value:
    lanes = splat(builder, scalar)
    return shuffle(builder, lanes, lanes, [0] * count)


def first_floats(builder: Builder, source: Value, count: Value, size: int = GROUP) -> Value:
    """A group of floats, with zeros from `count` on."""
    floats, limit = ir.VectorType(F32, size), filled(builder, builder.trunc(count, I32), size)
    inside = builder.icmp_signed("<", limit.type([*range(size)]), limit)
    return builder.select(inside, get(builder, floats, source), floats(None))


def peak_bits(builder: Builder, floats: Value) -> Value:
    """The bits of the largest size. Compared as integers, a NaN is the largest of all."""
    count = floats.type.count
    ints = ir.VectorType(I32, count)
    sizes = builder.and_(builder.bitcast(floats, ints), ints([0x7FFFFFFF] * count))
    return call(builder, f"llvm.vector.reduce.smax.v{count}i32", I32, sizes)


def nearest(builder: Builder, floats: Value, element: ir.IntType, zero: int = 0) -> Value:
    """The nearest integers plus `zero`, as elements of at most 16 bits."""
    count = floats.type.count
    shifted = builder.fadd(floats, floats.type([_ROUNDER + zero] * count))
    bits = builder.bitcast(shifted, ir.VectorType(I32, count))
    return builder.trunc(bits, ir.VectorType(element, count))


def to_bytes(builder: Builder, floats: Value, in_pairs: bool = False) -> tuple[Value, Value]:
    """Round floats to int8. Returns those, and the value of one step.

    `in_pairs` also keeps the sum of each two neighbours within 128, which makes the step about a
    quarter larger. Their products with any unsigned bytes then add up within 16 bits.
    """
    bounded, count = floats, floats.type.count
    if in_pairs:
        even, odd = (shuffle(builder, floats, floats, [*range(i, count, 2)]) for i in HALVES)
        sums = builder.fadd(even, odd)
        bounded = shuffle(builder, sums, sums, [*range(count // 2)] * 2)
        bounded = shuffle(builder, floats, bounded, [*range(count + count // 2)])
    peak = builder.bitcast(peak_bits(builder, bounded), F32)  # a NaN reaches it, and so the logits
    scale = builder.fdiv(builder.fadd(peak, F32(1e-18)), F32(127))
    inverse = filled(builder, builder.fdiv(F32(1), scale), floats.type.count)
    return nearest(builder, builder.fmul(floats, inverse), I8), scale


def total_of(builder: Builder, whole: Value) -> Value:
    """The int32 sum of some bytes."""
    ints = builder.sext(whole, ir.VectorType(I32, whole.type.count))
    return call(builder, f"llvm.vector.reduce.add.v{whole.type.count}i32", I32, ints)


@primitive(VOID, INT, INT, INT)
def round_group(builder: Builder, source: Value, count: Value, target: Value) -> None:
    """Rotate a group of floats and round it to bytes. Those from `count` on are taken as 0."""
    rotated = hadamard(builder, first_floats(builder, source, count))
    whole, scale = to_bytes(builder, rotated, IN_PAIRS)
    put(builder, whole, target)
    put(builder, scale, target, SCALE_AT)
    put(builder, builder.mul(total_of(builder, whole), I32(-WEIGHT_OFFSET)), target, CORRECTION_AT)


def byte_pairs(builder: Builder, unsigned: Value, signed: Value) -> Value:
    """On x86, the sums of each two neighbouring products of bytes, which saturate at 16 bits."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    return call(builder, name, SHORTS, *(builder.bitcast(x, BYTES) for x in (unsigned, signed)))


def add_quads(builder: Builder, total: Value, weights: Value, inputs: Value) -> Value:
    """Add to each lane of `total` the products of that lane's four bytes, exactly."""
    if VNNI:
        name = "llvm.x86.avx512.vpdpbusd." + ("512" if AVX512 else "256")  # also AVX-VNNI's name
        return call(builder, name, INTS, total, weights, inputs)
    if SDOT:
        operands = (builder.bitcast(each, BYTES) for each in (weights, inputs))
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, total, *operands)
    if IN_PAIRS:  # so the inputs must have been rounded for that
        pairs = byte_pairs(builder, weights, inputs)
        return pinned(builder, add_pairs(builder, total, pairs, SHORTS([1] * 2 * LANES)))
    weights, inputs = builder.bitcast(weights, SHORTS), builder.bitcast(inputs, SHORTS)
    byte = SHORTS([8] * 2 * LANES)
    for pair in ((builder.shl(weights, byte), builder.shl(inputs, byte)), (weights, inputs)):
        total = add_pairs(builder, total, builder.lshr(pair[0], byte), builder.ashr(pair[1], byte))
    return total


def _dot(builder: Builder, inputs: list[Value], panels: list[Value], streams: bool) -> Sums:
    """Integer products of each row's group with one of weights, laid out as [quads, PANEL, 4].

    Unless the weights are streaming in from memory, the loop is unrolled, to spare its counters.
    """
    corrections = [splat(builder, get(builder, I32, row, CORRECTION_AT)) for row in inputs]
    halves = HALVES * len(panels)
    sums = [[cgutils.alloca_once_value(builder, start) for _ in halves] for start in corrections]

    def add(quad: Value) -> None:
        places = [offset(builder, weights, (quad, 8 * LANES)) for weights in panels]
        columns = [get(builder, INTS, at, half * 4 * LANES) for at in places for half in HALVES]
        for line in range(0, 8 * LANES * streams, 64):
            prefetch(builder, builder.add(places[0], I64(PREFETCH_BYTES + line)))
        for row, slots in zip(inputs, sums, strict=True):
            four = splat(builder, get(builder, I32, offset(builder, row, (quad, 4))))
            for slot, column in zip(slots, columns, strict=True):
                builder.store(add_quads(builder, builder.load(slot), column, four), slot)

    if streams:
        with cgutils.for_range(builder, I64(GROUP // 4)) as quad:
            add(quad.index)
    else:
        for number in range(GROUP // 4):
            add(I64(number))
    return sums


def _add_group(
    builder: Builder, totals: Sums, tile: Product, group: Value, panels: list[Value], streams: bool
) -> None:
    """Add one group's share to a tile's totals. `panels` has the address of its weights in each."""
    inputs = [
        offset(builder, tile.x, (I64(row), tile.stride), (group, ROUNDED_BYTES))
        for row in range(len(totals))
    ]
    sums = _dot(builder, inputs, panels, streams)
    scales = [scale for weights in panels for scale in group_scales(builder, weights)]
    for at, row_totals, row_sums in zip(inputs, totals, sums, strict=True):
        own = splat(builder, get(builder, F32, at, SCALE_AT))
        both = [builder.fmul(own, scale) for scale in scales]
        add_scaled(builder, [row_totals], [row_sums], both)


def rotated_product(builder: Builder, operands: Product) -> None:
    """Multiply rows of rounded groups with a panel of rotated weights."""
    for tile in each_int8_tile(builder, operands, BYTE_TILE_ROWS):
        totals = zeros(builder, tile.height, FLOATS)
        for group, weights in tile.each_group(builder):
            _add_group(builder, totals, tile.operands, group, [weights], tile.streams)
        tile.operands.write(builder, totals)


def rotated_pair_product(builder: Builder, operands: Product) -> None:
    """The same bits for two neighbouring panels, in fewer loads. The rows fill whole tiles."""
    ahead = Prefetcher(builder, operands, PAIR_TILE_ROWS, 2 * GROUP_BYTES)
    for tile in each_tile(builder, operands, PAIR_TILE_ROWS, panels=2):
        totals = zeros(builder, PAIR_TILE_ROWS, FLOATS, panels=2)
        with cgutils.for_range(builder, tile.groups) as group:
            ahead.advance()
            first = offset(builder, tile.panel, (group.index, GROUP_BYTES))
            panels = [first, offset(builder, first, (tile.groups, GROUP_BYTES))]
            _add_group(builder, totals, tile, group.index, panels, streams=False)
        tile.write(builder, totals)
