"""The low-bit formats' inner loops: codes times int8 activations, in blocks of 32.

One emitter serves every layout. A few rows unpack the weights in registers. Many rows unpack a
chunk of them once, into the first-level cache. The arithmetic is the same, so the bits are too.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from ..low_bit import BLOCK, Layout
from .panels import each_byte, group_bytes, sections
from .rotated import BYTES, add_quads, filled, first_floats, hadamard, to_bytes, total_of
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
    shuffle,
    splat,
)
from .target import ARM, AVX2, AVX512, BYTE_PRODUCTS, GROUP, LANES, LOW_BIT_TILE_ROWS, PANEL, SDOT
from .tiles import (
    HALVES,
    PREFETCH_BYTES,
    SHORTS,
    Product,
    Sums,
    add_pairs,
    each_height,
    each_tile,
    get,
    offset,
    put,
    smaller,
    zeros,
)

# Integer sums start from the bits of this float, and so read as that float plus the sum. That
# saves converting them, and the fused multiply-add that scales them takes the excess off again.
_BASE, _BASE_BITS = 1.5 * 2**23, 0x4B400000
# A block of activations: its bytes; their float scale; minus _BASE times that; the float sum that
# they stand for; and the int32 from which the sum of each of its spans starts.
_SCALE_AT, _EXCESS_AT, _SUM_AT, _STARTS_AT, ROUNDED_BLOCK_BYTES = (
    BLOCK + n for n in (0, 4, 8, 12, 20)
)
_QUADS, _VECTOR_BYTES = BLOCK // 4, 4 * LANES
_CHUNK = 512  # inputs that are unpacked at a time
_UNPACKED_BYTES = (_QUADS + 2) * 2 * _VECTOR_BYTES  # of a block: codes, then scales and offsets
# Without an instruction for bytes, x86 multiplies them in pairs, and adds those up in 16 bits.
_IN_PAIRS = AVX2 and not BYTE_PRODUCTS


def _is_signed(layout: Layout) -> bool:
    """Whether a table's entries are multiplied as they are, and not raised to be unsigned."""
    return bool(layout.table) and (SDOT or (_IN_PAIRS and max(layout.table) > 63))


def zero_of(layout: Layout) -> int:
    """How much more than its value each byte of weights is, as it is multiplied."""
    return layout.zero if not layout.table else 0 if _is_signed(layout) else -min(layout.table)


def _round_blocks(builder: Builder, group: Value, target: Value, zero: Value, span: Value) -> None:
    minus_zero, is_whole = (
        builder.neg(builder.trunc(zero, I32)),
        builder.icmp_signed("==", span, I64(BLOCK)),
    )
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


class _Block(NamedTuple):
    """A block of a panel's weights. Each function emits what gets one of its vectors."""

    number: Value  # within the row
    codes: Callable[[int, int], Value]  # by quad and half
    scale: Callable[[int, int], Value]  # by span and half
    offset: Callable[[int], Value]  # by half


def _all(value: int) -> Value:
    return INTS([value] * LANES)


def _widened(builder: Builder, halves: Value) -> Value:
    """The bits of LANES float16 numbers, as floats."""
    if AVX2 or ARM:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Put the exponent and the fraction in a float's places, and mend the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(halves, INTS), _all(13)), _all(~0x70000000))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS([2.0**112] * LANES))


def _looked_up(builder: Builder, table: list[int], codes: Value) -> Value:
    entries, codes = BYTES(table * (LANES // 4)), builder.bitcast(codes, BYTES)
    if AVX2 or ARM:
        x86 = "llvm.x86.avx512.pshuf.b.512" if AVX512 else "llvm.x86.avx2.pshuf.b"
        found = call(builder, "llvm.aarch64.neon.tbl1.v16i8" if ARM else x86, BYTES, entries, codes)
    else:
        found = BYTES(None)
        for code, entry in enumerate(table):
            is_this = builder.icmp_unsigned("==", codes, BYTES([code] * BYTES.count))
            found = builder.select(is_this, BYTES([entry] * BYTES.count), found)
    return builder.bitcast(found, INTS)


class _PackedGroup:
    """A group of a panel as `panels` lays it out, with what its blocks share already loaded."""

    def __init__(self, builder: Builder, layout: Layout, address: Value) -> None:
        self._builder, self._layout, self._address = builder, layout, address
        self._floats = {
            name: [_widened(builder, self._vector(name, I16, I64(0), h)) for h in HALVES]
            for name in ("scales", "offsets")
            if name in sections(layout)
        }

    def _vector(
        self, section: str, element: Value, place: Value, half: int, skip: int = 0
    ) -> Value:
        """Each lane's number `place + skip` in that section."""
        size = element.width // 8
        at = offset(self._builder, self._address, (place, PANEL * size))
        start = sections(self._layout)[section].start + (2 * skip + half) * LANES * size
        return get(self._builder, ir.VectorType(element, LANES), at, start)

    def _field(self, plane: str, bits: int, block: Value, quad: int, half: int, to: int) -> Value:
        """A quad's bits in one plane, from bit `to` of each byte on."""
        builder, (word, place) = self._builder, divmod(quad, 8 // bits)
        words = self._vector(plane, I32, builder.mul(block, I64(bits)), half, word)
        shift = to - bits * place
        moved = (builder.shl if shift > 0 else builder.lshr)(words, _all(abs(shift)))
        return builder.and_(moved, _all(each_byte((1 << bits) - 1 << to)))

    def codes(self, block: Value, quad: int, half: int) -> Value:
        builder, layout = self._builder, self._layout
        codes = self._field("low", 4, block, quad, half, 0)
        if layout.table:
            return _looked_up(builder, [each + zero_of(layout) for each in layout.table], codes)
        if layout.bits == 4:
            return codes
        return builder.or_(codes, self._field("high", layout.bits - 4, block, quad, half, 4))

    def scale(self, block: Value, span: int, half: int) -> Value:
        builder, kind = self._builder, self._layout.multiple
        if not kind:
            return self._floats["scales"][half]
        first = builder.mul(block, I64(BLOCK // self._layout.span))
        small = self._vector("multiples", I8, first, half, span)
        if kind == "e8m0":
            power = builder.bitcast(builder.shl(builder.zext(small, INTS), _all(23)), FLOATS)
            return builder.fmul(power, FLOATS([0.5] * LANES))
        if kind == "e4m3":  # as the top of a float16, whose exponent has a bias of 8 more
            shorts = builder.zext(small, ir.VectorType(I16, LANES))
            half_float = builder.shl(shorts, shorts.type([7] * LANES))
            return builder.fmul(_widened(builder, half_float), FLOATS([128.0] * LANES))
        whole = builder.sext(small, INTS)
        if kind == "uint6":
            whole = builder.and_(builder.zext(small, INTS), _all(63))
        return builder.fmul(builder.sitofp(whole, FLOATS), self._floats["scales"][half])

    def offset(self, block: Value, half: int) -> Value:
        builder, shared = self._builder, self._floats["offsets"][half]
        if self._layout.multiple != "uint6":
            return shared
        high = builder.lshr(builder.zext(self._vector("multiples", I8, block, half), INTS), _all(2))
        # The first four blocks have the low nibbles of their word's bytes, and the rest the high.
        place = builder.trunc(block, I32)
        shift = builder.add(
            builder.shl(builder.and_(place, I32(3)), I32(3)), builder.and_(place, I32(4))
        )
        low = builder.lshr(self._vector("minima", I32, I64(0), half), splat(builder, shift))
        whole = builder.or_(builder.and_(high, _all(48)), builder.and_(low, _all(15)))
        return builder.fmul(builder.sitofp(whole, FLOATS), shared)


def _packed_blocks(
    builder: Builder, layout: Layout, panel: Value, groups: Value
) -> Iterator[_Block]:
    """Emit the caller's loop body once, to run for each block of these groups."""
    blocks = layout.group // BLOCK
    with cgutils.for_range(builder, groups) as outer:
        group = _PackedGroup(
            builder, layout, offset(builder, panel, (outer.index, group_bytes(layout)))
        )
        with cgutils.for_range(builder, I64(blocks)) as inner:
            yield _Block(
                offset(builder, inner.index, (outer.index, blocks)),
                lambda quad, half: group.codes(inner.index, quad, half),
                lambda span, half: group.scale(inner.index, span, half),
                lambda half: group.offset(inner.index, half),
            )


def _unpack(builder: Builder, layout: Layout, block: _Block, chunk: Value) -> None:
    at = offset(builder, chunk, (block.number, _UNPACKED_BYTES))
    for half in HALVES:
        vectors = [block.codes(quad, half) for quad in range(_QUADS)]
        vectors += [block.scale(span, half) for span in range(BLOCK // layout.span)]
        vectors += [block.offset(half)] if layout.has_offsets else []
        for place, vector in enumerate(vectors):
            put(builder, vector, at, (2 * place + half) * _VECTOR_BYTES)


def _unpacked_blocks(builder: Builder, chunk: Value, blocks: Value) -> Iterator[_Block]:
    """As `_packed_blocks`, for what `_unpack` wrote. No layout has both two spans and offsets."""
    with cgutils.for_range(builder, blocks) as loop:
        at = offset(builder, chunk, (loop.index, _UNPACKED_BYTES))
        yield _Block(
            loop.index,
            lambda quad, half: get(builder, INTS, at, (2 * quad + half) * _VECTOR_BYTES),
            lambda span, half: get(
                builder, FLOATS, at, (2 * (_QUADS + span) + half) * _VECTOR_BYTES
            ),
            lambda half: get(builder, FLOATS, at, (2 * (_QUADS + 1) + half) * _VECTOR_BYTES),
        )


def _pair_products(builder: Builder, codes: Value, inputs: Value, signed: bool) -> Value:
    codes, inputs = builder.bitcast(codes, BYTES), builder.bitcast(inputs, BYTES)
    if signed:  # the instruction wants one side unsigned, so the inputs take the codes' signs
        is_negative = builder.icmp_signed("<", codes, BYTES(None))
        if AVX512:
            inputs = builder.select(is_negative, builder.sub(BYTES(None), inputs), inputs)
        else:
            inputs = call(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, codes)
        codes = builder.select(is_negative, builder.sub(BYTES(None), codes), codes)
    name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    return call(builder, name, SHORTS, codes, inputs)


def _pinned(builder: Builder, value: Value) -> Value:
    """An empty instruction, or else LLVM makes all products before it adds any, and spills them."""
    signature = ir.FunctionType(value.type, [value.type])
    return builder.asm(signature, "", "=v,0", [value], side_effect=True)


def _dot(
    builder: Builder, layout: Layout, block: _Block, span: int, inputs: list[Value]
) -> list[list[Value]]:
    """_BASE_BITS plus the integer products of each row's span with each column's, by half."""
    sums = [[splat(builder, get(builder, I32, row, _STARTS_AT + 4 * span))] * 2 for row in inputs]
    largest = max(map(abs, layout.table), default=2**layout.bits - 1)
    largest += zero_of(layout) if layout.table else 0
    quads, signed = layout.span // 4, _is_signed(layout)
    run = max(n for n in (1, 2, 4, 8) if n == 1 or (n <= quads and n * 2 * 127 * largest < 2**15))
    pairs: dict[tuple[int, int], Value] = {}  # the 16-bit sums of a run of quads
    for quad in range(span * quads, (span + 1) * quads):
        columns = [block.codes(quad, half) for half in HALVES]
        for row, at in enumerate(inputs):
            four = splat(builder, get(builder, I32, at, 4 * quad))
            for half, codes in enumerate(columns):
                if not _IN_PAIRS:
                    sums[row][half] = add_quads(builder, sums[row][half], codes, four)
                    continue
                both = _pair_products(builder, codes, four, signed)
                both = builder.add(pairs[row, half], both) if quad % run else both
                if (quad + 1) % run:
                    pairs[row, half] = _pinned(builder, both)
                else:
                    total = add_pairs(builder, sums[row][half], both, SHORTS([1] * 2 * LANES))
                    sums[row][half] = _pinned(builder, total)
    return sums


def _add_block(
    builder: Builder, layout: Layout, block: _Block, inputs: list[Value], totals: Sums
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


class _Prefetcher:
    """Fetches weights ahead at an even pace, so that memory works while a panel is multiplied.

    One tile of rows fetches just ahead of itself. Several share out the whole next panel.
    """

    def __init__(self, builder: Builder, layout: Layout, operands: Product) -> None:
        self._builder, self._block_bytes = builder, group_bytes(layout) * BLOCK // layout.group
        height = _tile_rows(layout)
        tiles = builder.udiv(builder.add(operands.rows, I64(height - 1)), I64(height))
        beyond = offset(builder, operands.panel, (operands.groups, group_bytes(layout)))
        near, is_one = (
            builder.add(operands.panel, I64(PREFETCH_BYTES)),
            builder.icmp_signed("==", tiles, I64(1)),
        )
        self._next = cgutils.alloca_once_value(builder, builder.select(is_one, near, beyond))
        self._pace = builder.udiv(I64(self._block_bytes), tiles)

    def advance(self, least_tiles: int) -> None:
        """Fetch one tile's share of a block."""
        builder = self._builder
        address = builder.load(self._next)
        for line in range(0, self._block_bytes // least_tiles, 64):
            prefetch(builder, builder.add(address, I64(line)))
        builder.store(builder.add(address, self._pace), self._next)


def low_bit_product(layout: Layout, builder: Builder, operands: Product) -> None:
    """Multiply rows of rounded blocks with a panel of weights in this layout."""
    ahead, height = _Prefetcher(builder, layout, operands), _tile_rows(layout)

    def multiply(tile: Product, blocks: Iterator[_Block], totals: Sums, least_tiles: int) -> None:
        for block in blocks:
            ahead.advance(least_tiles)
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
            blocks = _packed_blocks(builder, layout, tile.panel, tile.groups)
            multiply(tile, blocks, zeros(builder, rows, FLOATS), 1)
    if not unpacks:
        return

    with builder.goto_entry_block():  # Numba's own helper would fill it with zeros
        room = builder.alloca(I8, _CHUNK // BLOCK * _UNPACKED_BYTES)
    room.align, step, per_group = 64, I64(_CHUNK // layout.group), layout.group // BLOCK
    chunk, any_rows = builder.ptrtoint(room, I64), builder.icmp_signed(">", many, I64(0))
    end = builder.select(any_rows, operands.groups, I64(0))
    with cgutils.for_range_slice(builder, I64(0), end, step) as (first, _):
        groups = smaller(builder, step, builder.sub(operands.groups, first))
        panel = offset(builder, operands.panel, (first, group_bytes(layout)))
        for block in _packed_blocks(builder, layout, panel, groups):
            _unpack(builder, layout, block, chunk)
        x = offset(builder, operands.x, (first, per_group * ROUNDED_BLOCK_BYTES))
        for tile in each_tile(builder, operands._replace(rows=many, x=x), height):
            totals = zeros(builder, height, FLOATS)
            with builder.if_then(builder.icmp_signed(">", first, I64(0))):
                tile.read(builder, totals)
            blocks = _unpacked_blocks(builder, chunk, builder.mul(groups, I64(per_group)))
            multiply(tile, blocks, totals, 3)


def low_bit_rows(layout: Layout, builder: Builder, operands: Product) -> None:
    """Write as floats the weights of the outputs whose int64 numbers lie at `operands.x`."""
    ints, floats = ir.VectorType(I32, layout.span), ir.VectorType(F32, layout.span)
    for row in each_tile(builder, operands, 1):
        output = get(builder, I64, row.x)
        panel_bytes = builder.mul(row.groups, I64(group_bytes(layout)))
        panel = offset(builder, row.panel, (builder.udiv(output, I64(PANEL)), panel_bytes))
        own, quads = partial(_lane, builder, output), layout.span // 4
        for block in _packed_blocks(builder, layout, panel, row.groups):
            for span in range(BLOCK // layout.span):
                words = ir.VectorType(I32, quads)(None)
                for quad in range(quads):
                    word = own(partial(block.codes, span * quads + quad))
                    words = builder.insert_element(words, word, I32(quad))
                codes = builder.bitcast(words, ir.VectorType(I8, layout.span))
                whole = (builder.sext if _is_signed(layout) else builder.zext)(codes, ints)
                values = builder.sitofp(builder.sub(whole, ints(zero_of(layout))), floats)
                scale = filled(builder, own(partial(block.scale, span)), layout.span)
                values = builder.fmul(values, scale)
                if layout.has_offsets:
                    values = builder.fadd(values, filled(builder, own(block.offset), layout.span))
                at = offset(builder, row.out, (block.number, 4 * BLOCK))
                put(builder, values, at, 4 * span * layout.span)


def _lane(builder: Builder, output: Value, vector_of: Callable[[int], Value]) -> Value:
    """An output's own number, from the vector of its half of a panel."""
    is_second = builder.icmp_unsigned(">=", builder.urem(output, I64(PANEL)), I64(LANES))
    vector = builder.select(is_second, vector_of(1), vector_of(0))
    return builder.extract_element(vector, builder.urem(output, I64(LANES)))
