"""The product with quantized weights, in Triton. Activations are not rounded.

Its inputs are already in the order of the weight's columns, and rotated if those are. The weights
are the left operand, which tensor cores take straight from the registers that expand them. No size
is a constant, so that all of a model's layers share a few compiled kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..groups import FP4_BLOCKS, GROUP, INT8_GROUPS, QUAD
from ..interface import Linear
from ..low_bit import BLOCK
from .blocks import Cores, product_blocks

_GROUP, _BLOCK, _QUAD = map(tl.constexpr, (GROUP, BLOCK, QUAD))
_EXPANDED_OUTPUTS, _SUMMED_OUTPUTS = 32, 512  # for one program
_MOST_PARTS = 16


def kind_of(layer: Linear) -> str:
    if layer.scales is None:
        return "floats"
    return {INT8_GROUPS: "int8", FP4_BLOCKS: "fp4"}.get(layer.format, "int4")


@triton.jit
def _by_column(of_blocks: tl.tensor) -> tl.tensor:
    n: tl.constexpr = of_blocks.shape[0]
    count: tl.constexpr = of_blocks.shape[1]
    spread = tl.broadcast_to(of_blocks[:, :, None], (n, count, _BLOCK))
    return tl.reshape(spread, (n, count * _BLOCK))


@triton.jit
def _weights(
    words: tl.tensor,  # as in `groups`, like the next
    scales: tl.tensor,
    output: tl.tensor,  # [n, 1]
    start: tl.tensor,
    outputs: int,
    kind: tl.constexpr,
    columns: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """These outputs' weights from column `start` on, [n, columns], and for int8 their factor.

    Converting integers would take longer than reading them. But a 16-bit float whose high byte is 0
    is in proportion to its low byte, so one mask and one multiplication convert two codes.
    Triton keeps all this in the tensor cores' layout only while it has no operands but loads and
    constants, which is why the shifts are joined rather than taken from a range.
    """
    narrow: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    unit: tl.constexpr = 2.0 ** (1 - narrow.fp_mantissa_width)  # what a byte of 1 becomes
    bits: tl.constexpr = 8 if kind == "int8" else 4
    n: tl.constexpr = output.shape[0]
    group, within = start // _GROUP, 0 if columns == _GROUP else start % _GROUP
    word = within // columns * (columns * bits // 32) + tl.arange(0, columns * bits // 32)[None, :]
    packed = tl.load(words + (group * outputs + output) * (_GROUP * bits // 32) + word)
    if bits == 8:
        pairs = tl.join(packed, packed >> 8) & 0xFF00FF
    else:
        pairs = tl.join(tl.join(packed << 4, packed >> 4), tl.join(packed, packed >> 8))
        if kind == "fp4":  # a sign, and E2M1 in the lowest exponents
            pairs = (pairs & 0x800080) << 8 | (pairs & 0x700070) << narrow.fp_mantissa_width - 5
        else:
            pairs &= 0xF000F0
    pairs = tl.reshape(pairs, (n, columns * bits // 32 // _QUAD, _QUAD, 16 // bits))
    pairs = tl.permute(pairs, (0, 1, 3, 2))
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(narrow, bitcast=True)
    values, gain = tl.reshape(halves, (n, columns)), tl.full([], 2.0**narrow.exponent_bias, narrow)
    if kind == "fp4":
        values *= gain
    else:
        values = values * gain + tl.full([], -128 * unit, narrow)
    if bits == 8:
        weights, factor = values.to(dtype), tl.load(scales + group * outputs + output) * (1 / unit)
    else:
        lines: tl.constexpr = 1 if kind == "fp4" else 2
        block = within // columns * (columns // _BLOCK) + tl.arange(0, columns // _BLOCK)[None, :]
        line = scales + (group * lines * outputs + output) * (_GROUP // _BLOCK) + block
        if kind == "fp4":
            weights = values.to(dtype) * _by_column(tl.load(line))
        else:
            scale = tl.load(line) * tl.full([], 1 / (16 * unit), dtype)
            middle = tl.load(line + outputs * (_GROUP // _BLOCK))
            weights = values.to(dtype) * _by_column(scale) + _by_column(middle)
        factor = 1.0
    return weights, factor


@triton.jit
def multiply(
    source: tl.tensor,  # [m, 1]: where each row starts
    real: tl.tensor,  # [m, 1]
    order: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,  # [n]
    first: int,
    last: int,
    inputs: int,
    outputs: int,
    kind: tl.constexpr,
    block_inputs: tl.constexpr,
    stages: tl.constexpr,
) -> tl.tensor:
    """Float32 [n, m]: the sums over the blocks of inputs from `first` to `last`."""
    total = tl.zeros([output.shape[0], source.shape[0]], tl.float32)
    output = output[:, None] % outputs  # which spares the loop a mask
    for block in tl.range(first, last, num_stages=stages):  # which fetches the scales ahead too
        start = block * block_inputs
        at = start + tl.arange(0, block_inputs)[None, :]
        column = at if order is None else tl.load(order + at, at < inputs, 0)
        x = tl.trans(tl.load(source + column, real & (at < inputs), 0.0))
        if kind == "floats":
            weights = tl.load(weight + output * inputs + at, at < inputs, 0.0)
        else:
            weights, factor = _weights(
                weight, scales, output, start, outputs, kind, block_inputs, x.dtype
            )
        if kind == "int8":
            total += tl.dot(weights, x, input_precision="ieee") * factor
        else:
            total = tl.dot(weights, x, total, input_precision="ieee")
    return total


@triton.jit
def _finish(
    total: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    output: tl.tensor,
    outputs: int,
    inside: tl.tensor,
    adds: tl.tensor,
) -> None:
    """Add the bias to some sums, and what the target holds if `adds`, and store them."""
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0)
    total += tl.load(target, inside & (adds != 0), 0.0)
    tl.store(target, total.to(target.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "adds"])
def product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,  # float32 [parts, rows, outputs], in place of `out` if there are several
    stride: int,
    out_stride: int,
    rows: int,
    inputs: int,
    outputs: int,
    adds: int,
    kind: tl.constexpr,
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """One program: a block of the result, over one part of the inputs.

    Rows are the grid's first axis, so that programs which read the same weights run together.
    """
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    part, parts, blocks = tl.program_id(2), tl.num_programs(2), tl.cdiv(inputs, block_inputs)
    total = multiply(
        x + row[:, None] * stride,
        row[:, None] < rows,
        None,
        weight,
        scales,
        output,
        part * blocks // parts,
        (part + 1) * blocks // parts,
        inputs,
        outputs,
        kind,
        block_inputs,
        stages,
    )
    row, output = row[None, :], output[:, None]
    inside = (row < rows) & (output < outputs)
    if parts > 1:
        tl.store(sums + (part * rows + row) * outputs + output, total, inside)
    else:
        _finish(total, bias, out + row * out_stride + output, output, outputs, inside, adds)


@triton.jit(do_not_specialize=["parts", "adds"])
def sum_kernel(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    outputs: int,
    parts: int,
    adds: int,
    block_parts: tl.constexpr,
    block_outputs: tl.constexpr,
) -> None:
    row, output = tl.program_id(0), tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    total = tl.zeros([block_outputs], tl.float32)
    for part in tl.static_range(block_parts):
        at = sums + (part * tl.num_programs(0) + row) * outputs + output
        total += tl.load(at, (part < parts) & (output < outputs), 0.0)
    _finish(total, bias, out + row * out_stride + output, output, outputs, output < outputs, adds)


def product(x: Tensor, layer: Linear, residual: Tensor | None, cores: Cores) -> Tensor:
    (rows, inputs), outputs = x.shape, layer.outputs
    out = x.new_empty((rows, outputs)) if residual is None else residual
    blocks, adds = product_blocks(rows, cores), int(residual is not None)
    grid = triton.cdiv(rows, blocks.rows), triton.cdiv(outputs, blocks.outputs)
    parts = max(1, min(blocks.programs // (grid[0] * grid[1]), inputs // (2 * GROUP), _MOST_PARTS))
    sums = x.new_empty((parts, rows, outputs) if parts > 1 else 1, dtype=torch.float32)
    product_kernel[(*grid, parts)](
        x,
        layer.weight,
        layer.scales,
        layer.bias,
        out,
        sums,
        x.stride(0),
        out.stride(0),
        rows,
        inputs,
        outputs,
        adds,
        kind_of(layer),
        blocks.rows,
        blocks.outputs,
        blocks.inputs,
        blocks.stages,
        num_warps=blocks.warps,
    )
    if parts > 1:
        sum_kernel[rows, triton.cdiv(outputs, _SUMMED_OUTPUTS)](
            sums, layer.bias, out, out.stride(0), outputs, parts, adds, _MOST_PARTS, _SUMMED_OUTPUTS
        )
    return out


@triton.jit
def expand_kernel(
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    inputs: int,
    outputs: int,
    kind: tl.constexpr,
    block_outputs: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    start = tl.program_id(0) * _GROUP
    output = (tl.program_id(1) * block_outputs + tl.arange(0, block_outputs))[:, None]
    column, read = start + tl.arange(0, _GROUP)[None, :], output % outputs
    weights, factor = _weights(weight, scales, read, start, outputs, kind, _GROUP, dtype)
    if kind == "int8":
        weights = (weights * factor).to(dtype)
    tl.store(out + output * inputs + column, weights, (output < outputs) & (column < inputs))


def expanded(x: Tensor, layer: Linear) -> Tensor:
    """The layer's weights in the type of its input, for cuBLAS."""
    inputs, outputs, weight = x.shape[1], layer.outputs, layer.weight
    out = x.new_empty((outputs, inputs))
    expand_kernel[triton.cdiv(inputs, GROUP), triton.cdiv(outputs, _EXPANDED_OUTPUTS)](
        weight, layer.scales, out, inputs, outputs, kind_of(layer), _EXPANDED_OUTPUTS
    )
    return out
