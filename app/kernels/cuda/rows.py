"""The operations on single rows, in Triton: each is one launch, and computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import SWIGLU_SLOPE, Activation, ActivationName, Cache, Norm, Rotary

_BLOCK = 1024  # numbers for one program
_SWIGLU_SLOPE = tl.constexpr(SWIGLU_SLOPE)


def row_blocks(width: int) -> tuple[int, int]:
    """The rows and the columns of a program."""
    columns = min(_BLOCK, triton.next_power_of_2(width))
    return _BLOCK // columns, columns


@triton.jit(do_not_specialize=["vectors"])
def norm_kernel(
    x: tl.tensor,
    scale: tl.tensor,  # [groups, size]
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    stride: int,
    residual_stride: int,
    vectors: int,  # rows times groups
    epsilon: float,
    gain: float,
    groups: tl.constexpr,
    size: tl.constexpr,
    centered: tl.constexpr,
    block_vectors: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    vector = (tl.program_id(0) * block_vectors + tl.arange(0, block_vectors))[:, None]
    column = tl.arange(0, block_size)[None, :]
    inside, place = (vector < vectors) & (column < size), vector % groups * size + column
    y = tl.load(x + vector // groups * stride + place, inside, 0.0).to(tl.float32)
    if centered:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / size, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / size + epsilon) * tl.load(scale + place, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + place, inside, 0.0)
    if residual is not None:
        y += tl.load(residual + vector // groups * residual_stride + place, inside, 0.0)
    tl.store(out + vector * size + column, (y * gain).to(out.dtype.element_ty), inside)


def normalize(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    out, (groups, size) = x.new_empty(x.shape), norm.scale.shape
    vectors, block_size = len(x) * groups, triton.next_power_of_2(size)
    block_vectors = max(1, _BLOCK // block_size)
    norm_kernel[(triton.cdiv(vectors, block_vectors),)](
        x,
        norm.scale,
        norm.bias,
        residual,
        out,
        x.stride(0),
        0 if residual is None else residual.stride(0),
        vectors,
        norm.epsilon,
        norm.gain,
        groups,
        size,
        norm.centered,
        block_vectors,
        block_size,
        num_warps=min(16, max(4, block_size // 512)),
    )
    return out


@triton.jit
def softcap(x: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """cap * tanh(x / cap)."""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    x: tl.tensor,
    factors: tl.tensor,  # of the function's results, if there are any
    out: tl.tensor,
    stride: int,
    factor_stride: int,
    rows: int,
    width: tl.constexpr,
    spread: tl.constexpr,  # `x` has one column for all
    name: tl.constexpr,
    cap: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * block_columns + tl.arange(0, block_columns))[None, :]
    inside, factor = (row < rows) & (column < width), 1.0
    y = tl.load(x + row * stride + column * (0 if spread else 1), inside, 0.0).to(tl.float32)
    if factors is not None:
        factor = tl.load(factors + row * factor_stride + column, inside, 0.0).to(tl.float32)
    if name == "silu":
        y *= tl.sigmoid(y)
    elif name == "relu":
        y = tl.where(y < 0, 0.0, y)  # `maximum` would hide a NaN
    elif name == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif name == "softcap":
        y = softcap(y, cap)
    elif name == "sigmoid":
        y = tl.sigmoid(y)
    elif name == "clamped_swiglu":
        y = tl.where(y > cap, cap, y)
        y *= tl.sigmoid(y * _SWIGLU_SLOPE)
        factor = tl.where(factor > cap, cap, tl.where(factor < -cap, -cap, factor)) + 1
    elif name == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    else:
        tl.static_assert(name == "identity")
    tl.store(out + row * width + column, (y * factor).to(out.dtype.element_ty), inside)


def activate(x: Tensor, activation: Activation) -> Tensor:
    gates, up = x.chunk(2, dim=1) if activation.gated else (x, None)
    return gate(up, gates, activation.name, activation.cap)


def gate(x: Tensor | None, gates: Tensor, name: ActivationName, cap: float = 0.0) -> Tensor:
    """That function of the gates, times `x` if there is one."""
    rows, width = (gates if x is None else x).shape
    out, (block_rows, block_columns) = gates.new_empty((rows, width)), row_blocks(width)
    activation_kernel[triton.cdiv(rows, block_rows), triton.cdiv(width, block_columns)](
        gates,
        x,
        out,
        gates.stride(0),
        0 if x is None else x.stride(0),
        rows,
        width,
        gates.shape[1] < width,
        name,
        cap,
        block_rows,
        block_columns,
    )
    return out


@triton.jit(do_not_specialize=["rows", "pool"])
def store_kernel(
    x: tl.tensor,  # [rows, query_width + key_width]
    values: tl.tensor,
    rotations: tl.tensor,  # [positions, 2, half]
    query_gains: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    cache: tl.tensor,  # [kv_heads, pool, 2, size]
    queries: tl.tensor,
    stride: int,
    value_stride: int,
    cell_stride: int,
    rows: int,
    pool: int,
    query_width: tl.constexpr,
    key_width: tl.constexpr,
    size: tl.constexpr,
    half: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows))[:, None]
    column = (tl.program_id(1) * block_columns + tl.arange(0, block_columns))[None, :]
    inside, at = (row < rows) & (column < query_width + key_width), x + row * stride + column
    y, place = tl.load(at, inside, 0.0), column % size
    if half > 0:
        turned = inside & (place < 2 * half)
        position = tl.load(positions + row, row < rows, 0)
        angle = rotations + position * (2 * half) + place % half
        cos, sin = tl.load(angle, turned, 1.0), tl.load(angle + half, turned, 0.0)
        sign = 2 * (place // half) - 1  # -1 in a head's first half, and 1 in its second
        other = tl.load(at - sign * half, turned, 0.0).to(tl.float32)
        wide = y.to(tl.float32) * cos + sign * other * sin
        if query_gains is not None:
            wide *= tl.where(column < query_width, tl.load(query_gains + position), 1.0)
        y = wide.to(y.dtype)
    if query_width > 0:
        tl.store(queries + row * query_width + column, y, inside & (column < query_width))
    if key_width > 0:
        cell, key = tl.load(cells + row * cell_stride, row < rows, -1), column - query_width
        kept = inside & (key >= 0) & (cell >= 0)
        head = (column // size - query_width // size).to(tl.int64)
        target = cache + (head * pool + cell) * (2 * size) + place
        tl.store(target, y, kept)
        tl.store(target + size, tl.load(values + row * value_stride + key, kept, 0.0), kept)


def rotate_and_store(
    x: Tensor, values: Tensor, rotary: Rotary | None, cache: Cache, positions: Tensor, cells: Tensor
) -> Tensor:
    """The queries: those columns of `x`, if any, that come before the keys."""
    (rows, width), key_width = x.shape, values.shape[1]
    queries, (block_rows, block_columns) = x.new_empty((rows, width - key_width)), row_blocks(width)
    store_kernel[triton.cdiv(rows, block_rows), triton.cdiv(width, block_columns)](
        x,
        values,
        rotary.table if rotary else None,
        rotary.query_gains if rotary else None,
        positions,
        cells,
        cache,
        queries if width > key_width else None,
        x.stride(0),
        values.stride(0),
        cells.stride(0),
        rows,
        cache.shape[1],
        width - key_width,
        key_width,
        cache.shape[3],
        rotary.table.shape[2] if rotary else 0,
        block_rows,
        block_columns,
    )
    return queries
