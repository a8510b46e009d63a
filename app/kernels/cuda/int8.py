"""The product with int8 weights, in Triton. Activations are not rounded."""

import triton
import triton.language as tl
from torch import Tensor

from ..groups import GROUP
from ..interface import Linear

_GROUP = tl.constexpr(GROUP)
_EXPANDED_ROWS = 16


@triton.jit
def finish_product(
    total: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    row: tl.tensor,  # [n, 1]
    output: tl.tensor,  # [1, n]
    rows: int,
    outputs: tl.constexpr,
    adds: tl.constexpr,
) -> None:
    """Add the bias to a program's sums, and the residual if `adds`, and store them."""
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)
    target, inside = out + row * out_stride + output, (row < rows) & (output < outputs)
    if adds:
        total += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor,
    weight: tl.tensor,  # int8 [outputs, groups * GROUP]
    scales: tl.tensor,  # [groups, outputs]
    bias: tl.tensor,
    out: tl.tensor,
    stride: int,
    out_stride: int,
    rows: int,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    adds: tl.constexpr,  # to what `out` holds
    block_rows: tl.constexpr,
    block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,  # divides GROUP
) -> None:
    """Rows are the grid's first axis, so that programs which read the same weights run together."""
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows))[:, None]
    output = (tl.program_id(1) * block_outputs + tl.arange(0, block_outputs))[None, :]
    column, real = tl.arange(0, block_inputs), output < outputs
    padded: tl.constexpr = (inputs + _GROUP - 1) // _GROUP * _GROUP
    total = tl.zeros([block_rows, block_outputs], tl.float32)
    for start in range(0, inputs, block_inputs):
        at = start + column
        left = tl.load(x + row * stride + at[None, :], (row < rows) & (at < inputs)[None, :], 0.0)
        right = tl.load(weight + output * padded + at[:, None], real, 0).to(left.dtype)
        scale = tl.load(scales + start // _GROUP * outputs + output, real, 0.0)
        total += tl.dot(left, right, input_precision="ieee") * scale
    finish_product(total, bias, out, out_stride, row, output, rows, outputs, adds)


def product_blocks(rows: int, tensor_cores: bool) -> tuple[int, int]:
    """The rows and the outputs of one program."""
    # With few rows the weights' bandwidth is the limit, and narrow blocks make enough programs.
    return (16, 32) if rows <= 32 or not tensor_cores else (64, 64)


def product(x: Tensor, layer: Linear, residual: Tensor | None, tensor_cores: bool) -> Tensor:
    (rows, inputs), outputs = x.shape, layer.outputs
    out = x.new_empty((rows, outputs)) if residual is None else residual
    block_rows, block_outputs = product_blocks(rows, tensor_cores)
    product_kernel[triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_outputs)](
        x,
        layer.weight,
        layer.scales,
        layer.bias,
        out,
        x.stride(0),
        out.stride(0),
        rows,
        inputs,
        outputs,
        residual is not None,
        block_rows,
        block_outputs,
        GROUP if tensor_cores else 32,
        num_stages=4 if block_rows == 16 else 3,
    )
    return out


@triton.jit
def expand_kernel(
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    block_outputs: tl.constexpr,
) -> None:
    group = tl.program_id(0)
    output = (tl.program_id(1) * block_outputs + tl.arange(0, block_outputs))[:, None]
    column = (group * _GROUP + tl.arange(0, _GROUP))[None, :]
    inside = (output < outputs) & (column < inputs)
    rounded = tl.load(weight + output * (tl.num_programs(0) * _GROUP) + column, inside, 0)
    scale = tl.load(scales + group * outputs + output, output < outputs, 0.0)
    tl.store(out + output * inputs + column, (rounded * scale).to(out.dtype.element_ty), inside)


def expanded(x: Tensor, layer: Linear) -> Tensor:
    """The layer's weights in the type of its input, for cuBLAS."""
    inputs, outputs = x.shape[1], layer.outputs
    out = x.new_empty((outputs, inputs))
    expand_kernel[triton.cdiv(inputs, GROUP), triton.cdiv(outputs, _EXPANDED_ROWS)](
        layer.weight, layer.scales, out, inputs, outputs, _EXPANDED_ROWS
    )
    return out
