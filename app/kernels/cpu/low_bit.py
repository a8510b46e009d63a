"""The low-bit formats' inner loops: codes times int8 activations, in blocks of 32.

One emitter serves every layout. A tile of rows unpacks the weights in registers, or else many
tiles share a chunk that is unpacked once. The arithmetic is the same, so the bits are too.
"""

from collections.abc import Iterator

from numba.core import cgutils

from ..low_bit import BLOCK, Layout
from .panels import group_bytes
from .rotated import BYTES, add_quads, byte_pairs, first_floats, hadamard, to_bytes, total_of
from .simd import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    fma,
    primitive,
    shuffle,
    splat,
)
from .target import (
    ARM,
    AVX2,
    AVX512,
    BYTE_PRODUCTS,
    GROUP,
    IN_PAIRS,
    LANES,
    LOW_BIT_TILE_ROWS,
)
from .tiles import (
    HALVES,
    SHORTS,
    Prefetcher,
    Product,
    Sums,
    add_pairs,
    each_height,
    each_tile,
    get,
    offset,
    pinned,
    put,
    smaller,
    zeros,
)
from .unpacking import (
    UNPACKED_BYTES,
    Block,
    is_signed,
    packed_blocks,
    unpack,
    unpacked_blocks,
    zero_of,
)

# Integer sums start from the bits of this float, and so read as that float plus the sum. That
# saves converting them, and the fused multiply-add that scales them takes the excess off again.
_BASE, _BASE_BITS = 1.5 * 2**23, 0x4B400000
# A block of activations: its bytes; their float scale; minus _BASE times that; the float sum that
# they stand for; and the int32 from which the sum of each of its spans starts.
_SCALE_AT, _EXCESS_AT, _SUM_AT, _STARTS_AT = range(BLOCK, BLOCK + 16, 4)
ROUNDED_BLOCK_BYTES = _STARTS_AT + 8
_CHUNK = 512  # inputs that are unpacked at a time


def _round_blocks(builder: Builder, group: Value, target: Value, zero: Value, span: Value) -> None:
    minus_zero = builder.neg(builder.trunc(zero, I32))
    is_whole = builder.icmp_signed("==", span, I64(BLOCK))
    for start in range(0, GROUP, BLOCK):
        block = shuffle(builder, group, group, [*range(start, start + BLOCK)])
        (whole, scale), at = to_bytes(builder, block), start // BLOCK * ROUNDED_BLOCK_BYTES
        halves = (
            shuffle(builder, whole, whole, [*range(i, i + BLOCK // 2)]) for i in (0, BLOCK // 2)
        )
        first, second = (total_of(builder, half) for half in halves)
        total = builder.add(first, second)
        # Without its last two bits, the scale's product with _BASE is exact.
        scale = builder.bitcast(builder.and_(builder.bitcast(scale, I32), I32(~3)), F32)
        put(builder, whole, target, at)
        put(builder, scale, target, at + _SCALE_AT)
        put(builder, builder.fmul(scale, F32(-_BASE)), target, at + _EXCESS_AT)
        put(builder, builder.fmul(builder.sitofp(total, F32), scale), target, at + _SUM_AT)
        for place, each in enumerate((builder.select(is_whole, total, first), second)):
            begin = builder.add(builder.mul(each, minus_zero), I32(_BASE_BITS))
            put(builder, begin, target, at + _STARTS_AT + 4 * place)


@primitive(VOID, *[INT] * 5)
def round_blocks(builder: Builder, source: Value, count: Value, *target: Value) -> None:
    """Round a group of floats to two blocks of bytes. Those from `count` on are taken as 0.

    `target` is an address, and then the `zero_of` and the span of the weights that they are for.
    """
    _round_blocks(builder, first_floats(builder, source, count), *target)


@primitive(VOID, *[INT] * 5)
def round_rotated_blocks(builder: Builder, source: Value, count: Value, *target: Value) -> None:
    group = hadamard(builder, first_floats(builder, source, count))
    _round_blocks(builder, builder.fmul(group, group.type([GROUP**-0.5] * GROUP)), *target)


def _pair_products(builder: Builder, codes: Value, inputs: Value, signed: bool) -> Value:
    codes, inputs = builder.bitcast(codes, BYTES), builder.bitcast(inputs, BYTES)
    if signed:  # the instruction wants one side unsigned, so the inputs take the codes' signs
        is_negative = builder.icmp_signed("<", codes, BYTES(None))
        if AVX512:
            inputs = builder.select(is_negative, builder.sub(BYTES(None), inputs), inputs)
        else:
            inputs = call(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, codes)
        codes = builder.select(is_negative, builder.sub(BYTES(None), codes), codes)
    return byte_pairs(builder, codes, inputs)


def _dot(
    builder: Builder, layout: Layout, block: Block, span: int, inputs: list[Value]
) -> list[list[Value]]:
    """_BASE_BITS plus the integer products of each row's span with each column's, by half."""
    sums = [[splat(builder, get(builder, I32, row, _STARTS_AT + 4 * span))] * 2 for row in inputs]
    largest = max(map(abs, layout.table), default=2**layout.bits - 1)
    largest += zero_of(layout) if layout.table else 0
    quads, signed = layout.span // 4, is_signed(layout)
    run = max(n for n in (1, 2, 4, 8) if n == 1 or (n <= quads and n * 2 * 127 * largest < 2**15))
    pairs: dict[tuple[int, int], Value] = {}  # the 16-bit sums of a run of quads
    for quad in range(span * quads, (span + 1) * quads):
        columns = [block.codes(quad, half) for half in HALVES]
        for row, at in enumerate(inputs):
            four = splat(builder, get(builder, I32, at, 4 * quad))
            for half, codes in enumerate(columns):
                if not IN_PAIRS:
                    sums[row][half] = add_quads(builder, sums[row][half], codes, four)
                    continue
                both = _pair_products(builder, codes, four, signed)
                both = builder.add(pairs[row, half], both) if quad % run else both
                if (quad + 1) % run:
                    pairs[row, half] = pinned(builder, both)
                else:
                    total = add_pairs(builder, sums[row][half], both, SHORTS([1] * 2 * LANES))
                    sums[row][half] = pinned(builder, total)
    return sums


def _add_block(
    builder: Builder, layout: Layout, block: Block, inputs: list[Value], totals: Sums
) -> None:
    def number(row: Value, at: int) -> Value:
        return splat(builder, get(builder, F32, row, at))

    for span in range(BLOCK // layout.span):
        sums = _dot(builder, layout, block, span, inputs)
        scales = [block.scale(span, half) for half in HALVES]
        for row, row_sums, slots in zip(inputs, sums, totals, strict=True):
            for whole, scale, slot in zip(row_sums, scales, slots, strict=True):
                term, own = builder.bitcast(whole, FLOATS), number(row, _SCALE_AT)
                if AVX2 or ARM:
                    term = fma(builder, term, own, number(row, _EXCESS_AT))
                else:  # where a multiply-add may round twice
                    term = builder.fmul(builder.fsub(term, FLOATS([_BASE] * LANES)), own)
                builder.store(fma(builder, term, scale, builder.load(slot)), slot)
    if layout.has_offsets:
        offsets = [block.offset(half) for half in HALVES]
        for row, slots in zip(inputs, totals, strict=True):
            for each, slot in zip(offsets, slots, strict=True):
                builder.store(fma(builder, each, number(row, _SUM_AT), builder.load(slot)), slot)


def _tile_rows(layout: Layout) -> int:
    """Two spans in a block need more registers."""
    return LOW_BIT_TILE_ROWS if layout.span == BLOCK else min(LOW_BIT_TILE_ROWS, 5)


def low_bit_product(layout: Layout, builder: Builder, operands: Product) -> None:
    """Multiply rows of rounded blocks with a panel of weights in this layout."""
    height, per_group = _tile_rows(layout), layout.group // BLOCK
    ahead = Prefetcher(builder, operands, height, group_bytes(layout), per_group)

    def multiply(tile: Product, blocks: Iterator[Block], totals: Sums) -> None:
        for block in blocks:
            ahead.advance()
            x = offset(builder, tile.x, (block.number, ROUNDED_BLOCK_BYTES))
            inputs = [offset(builder, x, (I64(row), tile.stride)) for row in range(len(totals))]
            _add_block(builder, layout, block, inputs, totals)
        tile.write(builder, totals)

    # Beside an instruction for bytes, nibbles cost as little to unpack again as to load.
    unpacks, many = not (BYTE_PRODUCTS and layout.bits == 4), I64(0)
    if unpacks:
        whole_tiles = builder.sub(operands.rows, builder.urem(operands.rows, I64(height)))
        pays = builder.icmp_signed(">=", whole_tiles, I64((2 + BYTE_PRODUCTS) * height))
        many = builder.select(pays, whole_tiles, I64(0))
    for tile in each_tile(builder, operands.after(builder, many), height):
        for rows in each_height(builder, tile.rows, height):
            blocks = packed_blocks(builder, layout, tile.panel, tile.groups)
            multiply(tile, blocks, zeros(builder, rows, FLOATS))
    if not unpacks:
        return

    with builder.goto_entry_block():  # Numba's own helper would fill it with zeros
        room = builder.alloca(I8, _CHUNK // BLOCK * UNPACKED_BYTES)
    room.align, step = 64, I64(_CHUNK // layout.group)
    chunk, any_rows = builder.ptrtoint(room, I64), builder.icmp_signed(">", many, I64(0))
    end = builder.select(any_rows, operands.groups, I64(0))
    with cgutils.for_range_slice(builder, I64(0), end, step) as (first, _):
        groups = smaller(builder, step, builder.sub(operands.groups, first))
        panel = offset(builder, operands.panel, (first, group_bytes(layout)))
        for block in packed_blocks(builder, layout, panel, groups):
            unpack(builder, layout, block, chunk)
        x = offset(builder, operands.x, (first, per_group * ROUNDED_BLOCK_BYTES))
        for tile in each_tile(builder, operands._replace(rows=many, x=x), height):
            totals = zeros(builder, height, FLOATS)
            with builder.if_then(builder.icmp_signed(">", first, I64(0))):
                tile.read(builder, totals)
            blocks = unpacked_blocks(builder, chunk, builder.mul(groups, I64(per_group)))
            multiply(tile, blocks, totals)
