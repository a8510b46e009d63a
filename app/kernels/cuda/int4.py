"""The product with 4-bit weights, in Triton. Activations are not rounded.

Its inputs are already in the order of the weight's columns, and rotated if those are.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..groups import FP4_BLOCKS
from ..interface import Linear
from ..low_bit import BLOCK
from .int8 import finish_product, product_blocks

_BLOCK, _HALF = tl.constexpr(BLOCK), tl.constexpr(BLOCK // 2)


@triton.jit
def int4_weights(
    nibbles: tl.tensor,  # uint8 [outputs, blocks, BLOCK / 2]
    lines: tl.tensor,  # float16 [blocks, 2, outputs]: scales, then offsets unless `fp4`
    output: tl.tensor,  # [n]
    first: tl.tensor,
    blocks: tl.constexpr,
    outputs: tl.constexpr,
    count: tl.constexpr,
    fp4: tl.constexpr,
) -> tl.tensor:
    """Float32 [n, count * BLOCK]: these outputs' weights in the blocks from `first` on."""
    row, block = output[:, None, None], (tl.arange(0, count) + first)[None, :, None]
    inside = (row < outputs) & (block < blocks)
    at = (row * blocks + block) * _HALF + tl.arange(0, _HALF)[None, None, :]
    both = tl.load(nibbles + at, inside, 0)
    halves = tl.permute(tl.join(both & 15, both >> 4), (0, 1, 3, 2))
    codes = tl.reshape(halves, (output.shape[0], count, _BLOCK)).to(tl.int32)
    scale = tl.load(lines + (1 if fp4 else 2) * block * outputs + row, inside, 0.0).to(tl.float32)
    if fp4:  # the constant's nibbles are twice E2M1's magnitudes, from code 1 on
        twice = (0xC864321 >> (4 * ((codes - 1) & 7))) & 15
        weights = tl.where(codes > 7, -twice, twice).to(tl.float32) * scale
    else:
        offset = tl.load(lines + (2 * block + 1) * outputs + row, inside, 0.0).to(tl.float32)
        weights = codes.to(tl.float32) * scale + offset
    return tl.reshape(weights, (output.shape[0], count * _BLOCK))


@triton.jit(do_not_specialize=["rows"])
def int4_product_kernel(
    x: tl.tensor,
    nibbles: tl.tensor,
    lines: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    stride: int,
    out_stride: int,
    rows: int,
    inputs: tl.constexpr,
    blocks: tl.constexpr,
    outputs: tl.constexpr,
    adds: tl.constexpr,  # to what `out` holds
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    count: tl.constexpr,  # blocks in one product
    fp4: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows))[:, None]
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    total = tl.zeros([block_rows, block_outputs], tl.float32)
    for first in range(0, blocks, count):
        at = tl.arange(0, count * _BLOCK)[None, :] + first * _BLOCK
        left = tl.load(x + row * stride + at, (row < rows) & (at < inputs), 0.0)
        right = int4_weights(nibbles, lines, output, first, blocks, outputs, count, fp4)
        total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="ieee")
    finish_product(total, bias, out, out_stride, row, output[None, :], rows, outputs, adds)


def product(x: Tensor, layer: Linear, residual: Tensor | None, tensor_cores: bool) -> Tensor:
    (rows, inputs), outputs = x.shape, layer.outputs
    out = x.new_empty((rows, outputs)) if residual is None else residual
    block_rows, block_outputs = product_blocks(rows, tensor_cores)
    int4_product_kernel[triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_outputs)](
        x,
        layer.weight,
        layer.scales,
        layer.bias,
        out,
        x.stride(0),
        out.stride(0),
        rows,
        inputs,
        layer.weight.shape[1],
        outputs,
        residual is not None,
        block_rows,
        block_outputs,
        4 if tensor_cores else 1,
        layer.format == FP4_BLOCKS,
        num_stages=3,
    )
    return out


@triton.jit
def int4_expand_kernel(
    nibbles: tl.tensor,
    lines: tl.tensor,
    out: tl.tensor,
    inputs: tl.constexpr,
    blocks: tl.constexpr,
    outputs: tl.constexpr,
    block_outputs: tl.constexpr,
    count: tl.constexpr,
    fp4: tl.constexpr,
) -> None:
    first = tl.program_id(0) * count
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    weights = int4_weights(nibbles, lines, output, first, blocks, outputs, count, fp4)
    row, column = output[:, None], (first * _BLOCK + tl.arange(0, count * _BLOCK))[None, :]
    inside = (row < outputs) & (column < inputs)
    tl.store(out + row * inputs + column, weights.to(out.dtype.element_ty), inside)


def expanded(x: Tensor, layer: Linear) -> Tensor:
    """The layer's weights in the type of its input, for cuBLAS."""
    inputs, (outputs, blocks, _), block_outputs, count = x.shape[1], layer.weight.shape, 16, 4
    out = x.new_empty((outputs, inputs))
    fp4 = layer.format == FP4_BLOCKS
    int4_expand_kernel[triton.cdiv(blocks, count), triton.cdiv(outputs, block_outputs)](
        layer.weight, layer.scales, out, inputs, blocks, outputs, block_outputs, count, fp4
    )
    return out
