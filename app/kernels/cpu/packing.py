"""The compiled rounding of weights to the two 8-bit formats, which is most of a model's loading."""

import torch
from llvmlite import ir
from torch import Tensor
from torch.nn.functional import pad

from ..matrices import Matrix
from .caching import Native
from .rotated import WEIGHT_OFFSET, filled, hadamard, nearest, peak_bits
from .simd import F32, I8, I16, I32, I64, INT, VOID, Builder, Value, call, primitive
from .target import GROUP, PANEL
from .tiles import GROUP_BYTES, get, offset, put

_FLOATS, _INTS = ir.VectorType(F32, GROUP), ir.VectorType(I32, GROUP)


def _read_group(builder: Builder, source: Value, size: Value) -> Value:
    """Of float32, or of bfloat16 if a weight's `size` is 2 bytes."""
    with builder.if_else(builder.icmp_signed("==", size, I64(2))) as (narrow, wide):
        with narrow:
            bits = builder.zext(get(builder, ir.VectorType(I16, GROUP), source), _INTS)
            widened = builder.bitcast(builder.shl(bits, _INTS([16] * GROUP)), _FLOATS)
            first = widened, builder.block
        with wide:
            second = get(builder, _FLOATS, source), builder.block
    group = builder.phi(_FLOATS)
    for each in (first, second):
        group.add_incoming(*each)
    return group


def _scale_bits(builder: Builder, group: Value) -> Value:
    """A 127th of the largest size, as the nearest bfloat16. A NaN counts as the largest of all."""
    peak = peak_bits(builder, group)
    peak = call(builder, "llvm.smin.i32", I32, peak, I32(0x7FC00000))  # so that no carry escapes
    step = builder.bitcast(builder.fdiv(builder.bitcast(peak, F32), F32(127)), I32)
    step = call(builder, "llvm.smax.i32", I32, step, builder.bitcast(F32(1e-30), I32))
    to_even = builder.add(builder.and_(builder.lshr(step, I32(16)), I32(1)), I32(0x7FFF))
    return builder.lshr(builder.add(step, to_even), I32(16))


def _write_group(builder: Builder, group: Value, target: Value, row: Value, rotated: bool) -> None:
    """One row's part of a panel's group, in the order that a tile reads."""
    if rotated:  # by the inverse of the matrix of ones and minus ones
        group = builder.fmul(hadamard(builder, group), _FLOATS([1 / GROUP] * GROUP))
    bits = _scale_bits(builder, group)
    put(builder, builder.trunc(bits, I16), offset(builder, target, (row, 2)), PANEL * GROUP)
    # The scale is within a 256th of its exact value, so no weight rounds to more than 127.
    scale = builder.bitcast(builder.shl(bits, I32(16)), F32)
    steps = builder.fdiv(group, filled(builder, scale, GROUP))
    whole = nearest(builder, steps, I8, WEIGHT_OFFSET * rotated)
    run = 4 if rotated else 2  # the neighbours that one lane multiplies
    runs = builder.bitcast(whole, ir.VectorType(ir.IntType(8 * run), GROUP // run))
    column = offset(builder, target, (row, run))
    for place in range(GROUP // run):
        put(builder, builder.extract_element(runs, I32(place)), column, place * run * PANEL)


def _packer(rotated: bool) -> Native:
    @primitive(VOID, INT, INT, INT, INT)
    def pack_group(builder: Builder, source: Value, size: Value, target: Value, row: Value) -> None:
        _write_group(builder, _read_group(builder, source, size), target, row, rotated)

    def pack(weights: int, size: int, rows: int, groups: int, panels: int) -> None:
        for row in range(rows):
            for group in range(groups):
                source = weights + (row * groups + group) * GROUP * size
                target = panels + (row // PANEL * groups + group) * GROUP_BYTES
                pack_group(source, size, target, row % PANEL)

    pack.__qualname__ = "pack_rotated" if rotated else "pack_int8"
    return Native(pack, VOID(*[INT] * 5))


PACKERS = {rotated: _packer(rotated) for rotated in (False, True)}


def write_int8(matrix: Matrix, panels: Tensor, rotated: bool) -> None:
    """Some rows of a matrix, into their panels of [panels, groups, GROUP_BYTES]."""
    (outputs, inputs), part = matrix.shape, matrix.to_dense()
    part = part if part.dtype == torch.bfloat16 else part.float()
    if inputs % GROUP or outputs % PANEL:
        part = pad(part, (0, -inputs % GROUP, 0, -outputs % PANEL))
    part, (count, groups, _) = part.contiguous(), panels.shape
    assert part.shape == (count * PANEL, groups * GROUP)
    assert part.is_cpu
    assert panels.is_contiguous()
    pack = PACKERS[rotated].load().ctypes
    pack(part.data_ptr(), part.element_size(), len(part), groups, panels.data_ptr())
