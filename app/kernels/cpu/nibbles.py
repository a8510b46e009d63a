"""The 4-bit format's inner loops: unsigned nibbles times int8 activations, in blocks of 32.

With weights `code * scale + offset`, a block's product is `scale` times the integer product with
the codes, plus `offset` times the sum of the activations, which is kept beside them.
"""

from llvmlite import ir
from numba.core import cgutils

from ..matrices import BLOCK
from .rotated import BYTES, add_quads, first_floats, hadamard, to_bytes
from .simd import (
    F32,
    FLOATS,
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
    shuffle,
    splat,
)
from .target import ARM, AVX2, AVX512, BYTE_PRODUCTS, GROUP, LANES, NIBBLE_TILE_ROWS, PANEL
from .tiles import HALVES, PREFETCH_BYTES, SHORTS, add_pairs, each_height, get, offset, put, zeros

# A block of a panel: its codes as [4, PANEL, 4] bytes, then PANEL float16 scales, then the offsets.
CODE_BYTES, BLOCK_BYTES = PANEL * BLOCK // 2, PANEL * (BLOCK // 2 + 4)
# A block of activations: its bytes, their float scale, and the float sum that they stand for.
SCALE_AT, SUM_AT, ROUNDED_BLOCK_BYTES = BLOCK, BLOCK + 4, BLOCK + 8
_QUADS = BLOCK // 8  # in each half of a block


def _round_blocks(builder: Builder, group: Value, target: Value) -> None:
    for start in range(0, GROUP, BLOCK):
        block = shuffle(builder, group, group, [*range(start, start + BLOCK)])
        whole, scale, total = to_bytes(builder, block)
        at = start // BLOCK * ROUNDED_BLOCK_BYTES
        put(builder, whole, target, at)
        put(builder, scale, target, at + SCALE_AT)
        put(builder, builder.fmul(builder.sitofp(total, F32), scale), target, at + SUM_AT)


@primitive(VOID, INT, INT, INT)
def round_blocks(builder: Builder, source: Value, count: Value, target: Value) -> None:
    """Round a group of floats to two blocks of bytes. Those from `count` on are taken as 0."""
    _round_blocks(builder, first_floats(builder, source, count), target)


@primitive(VOID, INT, INT, INT)
def round_rotated_blocks(builder: Builder, source: Value, count: Value, target: Value) -> None:
    group = hadamard(builder, first_floats(builder, source, count))
    _round_blocks(builder, builder.fmul(group, group.type([GROUP**-0.5] * GROUP)), target)


def _widened(builder: Builder, address: Value, skip: int) -> Value:
    """LANES float16 numbers as floats."""
    if AVX2 or ARM:
        return builder.fpext(
            get(builder, ir.VectorType(ir.HalfType(), LANES), address, skip), FLOATS
        )
    # Put the exponent and the fraction in a float's places, and mend the exponent's bias.
    bits = builder.sext(get(builder, ir.VectorType(I16, LANES), address, skip), INTS)
    moved = builder.and_(builder.shl(bits, INTS([13] * LANES)), INTS([~0x70000000] * LANES))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS([2.0**112] * LANES))


# Without an instruction for bytes, x86 multiplies them in pairs. A block's sums then stay in
# 16 bits, which hold 8 * 2 * 15 * 127.
_IN_PAIRS = AVX2 and not BYTE_PRODUCTS


def _add_products(builder: Builder, total: Value, codes: Value, inputs: Value) -> Value:
    if not _IN_PAIRS:
        return add_quads(builder, total, codes, inputs)
    name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    operands = (builder.bitcast(each, BYTES) for each in (codes, inputs))
    total = builder.add(total, call(builder, name, SHORTS, *operands))
    # An empty instruction, or else LLVM makes all products before it adds any, and spills them.
    return builder.asm(ir.FunctionType(SHORTS, [SHORTS]), "", "=v,0", [total], side_effect=True)


def _dot(builder: Builder, inputs: list[Value], weights: Value) -> list[list[Value]]:
    """The integer products of each row's block with each column's codes."""
    sums = zeros(builder, len(inputs), SHORTS if _IN_PAIRS else INTS)
    low_nibbles = INTS([0x0F0F0F0F] * LANES)
    for quad in range(_QUADS):
        packed = [get(builder, INTS, weights, (2 * quad + half) * 4 * LANES) for half in HALVES]
        for shift, first in ((0, 0), (4, BLOCK // 2)):
            shifted = (builder.lshr(each, INTS([shift] * LANES)) for each in packed)
            columns = [builder.and_(each, low_nibbles) for each in shifted]
            for row, slots in zip(inputs, sums, strict=True):
                four = splat(builder, get(builder, I32, row, first + 4 * quad))
                for slot, codes in zip(slots, columns, strict=True):
                    builder.store(_add_products(builder, builder.load(slot), codes, four), slot)
    totals = [[builder.load(slot) for slot in slots] for slots in sums]
    if not _IN_PAIRS:
        return totals
    ones = SHORTS([1] * 2 * LANES)
    return [[add_pairs(builder, INTS(None), total, ones) for total in row] for row in totals]


@primitive(VOID, *[INT] * 7)
def nibble_tile(
    builder: Builder,
    rows: Value,
    x: Value,
    stride: Value,
    panel: Value,
    blocks: Value,
    out: Value,
    out_stride: Value,
) -> None:
    """Multiply up to NIBBLE_TILE_ROWS rows of rounded blocks with a panel of 4-bit weights."""
    for height in each_height(builder, rows, NIBBLE_TILE_ROWS):
        totals = zeros(builder, height, FLOATS)
        with cgutils.for_range(builder, blocks) as block:
            weights = offset(builder, panel, (block.index, BLOCK_BYTES))
            for line in range(0, BLOCK_BYTES, 64):
                prefetch(builder, builder.add(weights, I64(PREFETCH_BYTES + line)))
            inputs = [
                offset(builder, x, (I64(row), stride), (block.index, ROUNDED_BLOCK_BYTES))
                for row in range(height)
            ]
            sums = _dot(builder, inputs, weights)
            for half in HALVES:
                at = CODE_BYTES + 2 * half * LANES
                scales, offsets = (_widened(builder, weights, at + n * PANEL) for n in (0, 2))
                for row, row_totals, row_sums in zip(inputs, totals, sums, strict=True):
                    own, plain = (
                        splat(builder, get(builder, F32, row, n)) for n in (SCALE_AT, SUM_AT)
                    )
                    term = builder.fmul(builder.sitofp(row_sums[half], FLOATS), own)
                    total = fma(builder, offsets, plain, builder.load(row_totals[half]))
                    builder.store(fma(builder, term, scales, total), row_totals[half])
        for row, slots in enumerate(totals):
            at = offset(builder, out, (I64(row), out_stride))
            for half, slot in enumerate(slots):
                put(builder, builder.load(slot), at, half * 4 * LANES)
