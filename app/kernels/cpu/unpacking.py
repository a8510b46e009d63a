"""Reading low-bit panels in compiled code: a block's codes as bytes, and its scales as floats."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from ..low_bit import BLOCK, Layout
from .panels import each_byte, group_bytes, sections
from .rotated import BYTES, filled
from .simd import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    Builder,
    Value,
    call,
    splat,
)
from .target import (
    ARM,
    AVX2,
    AVX512,
    IN_PAIRS,
    LANES,
    PANEL,
    SDOT,
)
from .tiles import (
    HALVES,
    Product,
    each_tile,
    get,
    offset,
    put,
)

_QUADS, _VECTOR_BYTES = BLOCK // 4, 4 * LANES
UNPACKED_BYTES = (_QUADS + 2) * 2 * _VECTOR_BYTES  # of a block: codes, then scales and offsets


def is_signed(layout: Layout) -> bool:
    """Whether a table's entries are multiplied as they are, and not raised to be unsigned."""
    return bool(layout.table) and (SDOT or (IN_PAIRS and max(layout.table) > 63))


def zero_of(layout: Layout) -> int:
    """How much more than its value each byte of weights is, as it is multiplied."""
    if not layout.table:
        return layout.zero
    return 0 if is_signed(layout) else -min(layout.table)


class Block(NamedTuple):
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


def packed_blocks(builder: Builder, layout: Layout, panel: Value, groups: Value) -> Iterator[Block]:
    """Emit the caller's loop body once, to run for each block of these groups."""
    blocks = layout.group // BLOCK
    with cgutils.for_range(builder, groups) as outer:
        group = _PackedGroup(
            builder, layout, offset(builder, panel, (outer.index, group_bytes(layout)))
        )
        with cgutils.for_range(builder, I64(blocks)) as inner:
            yield Block(
                offset(builder, inner.index, (outer.index, blocks)),
                lambda quad, half: group.codes(inner.index, quad, half),
                lambda span, half: group.scale(inner.index, span, half),
                lambda half: group.offset(inner.index, half),
            )


def unpack(builder: Builder, layout: Layout, block: Block, chunk: Value) -> None:
    at = offset(builder, chunk, (block.number, UNPACKED_BYTES))
    for half in HALVES:
        vectors = [block.codes(quad, half) for quad in range(_QUADS)]
        vectors += [block.scale(span, half) for span in range(BLOCK // layout.span)]
        vectors += [block.offset(half)] if layout.has_offsets else []
        for place, vector in enumerate(vectors):
            put(builder, vector, at, (2 * place + half) * _VECTOR_BYTES)


def unpacked_blocks(builder: Builder, chunk: Value, blocks: Value) -> Iterator[Block]:
    """As `packed_blocks`, for what `unpack` wrote. No layout has both two spans and offsets."""
    with cgutils.for_range(builder, blocks) as loop:
        at = offset(builder, chunk, (loop.index, UNPACKED_BYTES))
        yield Block(
            loop.index,
            lambda quad, half: get(builder, INTS, at, (2 * quad + half) * _VECTOR_BYTES),
            lambda span, half: get(
                builder, FLOATS, at, (2 * (_QUADS + span) + half) * _VECTOR_BYTES
            ),
            lambda half: get(builder, FLOATS, at, (2 * (_QUADS + 1) + half) * _VECTOR_BYTES),
        )


def low_bit_rows(layout: Layout, builder: Builder, operands: Product) -> None:
    """Write as floats the weights of the outputs whose int64 numbers lie at `operands.x`."""
    ints, floats = ir.VectorType(I32, layout.span), ir.VectorType(F32, layout.span)
    for row in each_tile(builder, operands, 1):
        output = get(builder, I64, row.x)
        panel_bytes = builder.mul(row.groups, I64(group_bytes(layout)))
        panel = offset(builder, row.panel, (builder.udiv(output, I64(PANEL)), panel_bytes))
        own, quads = partial(_lane, builder, output), layout.span // 4
        for block in packed_blocks(builder, layout, panel, row.groups):
            for span in range(BLOCK // layout.span):
                words = ir.VectorType(I32, quads)(None)
                for quad in range(quads):
                    word = own(partial(block.codes, span * quads + quad))
                    words = builder.insert_element(words, word, I32(quad))
                codes = builder.bitcast(words, ir.VectorType(I8, layout.span))
                whole = (builder.sext if is_signed(layout) else builder.zext)(codes, ints)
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
