"""The convolution and the recurrence, in Triton. States are laid out as the reference's are."""

import triton
import triton.language as tl
from torch import Tensor

from ..recurrent import UNIT_EPSILON, Convolution, Recurrence, StateField, States
from .rows import row_blocks

_FIELDS, _UNIT_EPSILON = tl.constexpr(len(StateField)), tl.constexpr(UNIT_EPSILON)
_BEFORE, _ROWS, _SOURCE, _REPLAYED, _TARGET, _DRAFTED = (tl.constexpr(int(f)) for f in StateField)
_STATE_BLOCK = 4096  # numbers of a head's state that one program keeps in registers
_MOST_PROGRAMS = 64  # for each block of a head; with more rows, each takes several spans


@triton.jit(do_not_specialize=["rows"])
def convolution_kernel(
    x: tl.tensor,
    taps: tl.tensor,  # [count, width]
    bias: tl.tensor,
    states: tl.tensor,  # [states, inputs, width]
    fields: tl.tensor,
    out: tl.tensor,
    stride: int,
    rows: int,
    width: tl.constexpr,
    count: tl.constexpr,
    inputs: tl.constexpr,
    silu: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * block_rows + tl.arange(0, block_rows)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * block_columns + tl.arange(0, block_columns))[None, :]
    own = fields + _FIELDS * row
    real = tl.load(own + _ROWS, row < rows, 0) > 0
    before, drafted = tl.load(own + _BEFORE, real, 0), tl.load(own + _DRAFTED, real, 0)
    source = tl.load(own + _SOURCE, real, -1).to(tl.int64)
    target = tl.load(own + _TARGET, real, -1).to(tl.int64)
    oldest = source * inputs + tl.load(own + _REPLAYED, real, 0) + before
    inside, total = real & (column < width), tl.zeros([block_rows, block_columns], tl.float32)
    for tap in tl.static_range(count):
        back = count - 1 - tap
        y = tl.load(x + (row - back) * stride + column, inside & (back <= before), 0.0)
        earlier = inside & (back > before) & (source >= 0)
        y = y.to(tl.float32) + tl.load(states + (oldest + tap) * width + column, earlier, 0.0)
        total += y * tl.load(taps + tap * width + column, column < width, 0.0)
        if tap > 0:
            kept = inside & (target >= 0) & ((drafted == 0) | (back == 0))
            tl.store(states + (target * inputs + tap - 1 + drafted) * width + column, y, kept)
    if bias is not None:
        total += tl.load(bias + column, column < width, 0.0)
    if silu:
        total *= tl.sigmoid(total)
    written = (row < rows) & (column < width)
    tl.store(out + row * width + column, total.to(out.dtype.element_ty), written)


def convolve(x: Tensor, convolution: Convolution, states: States, fields: Tensor) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    block_rows, block_columns = row_blocks(width)
    convolution_kernel[triton.cdiv(rows, block_rows), triton.cdiv(width, block_columns)](
        x,
        convolution.taps,
        convolution.bias,
        states,
        fields,
        out,
        x.stride(0),
        rows,
        width,
        len(convolution.taps),
        states.shape[1],
        convolution.silu,
        block_rows,
        block_columns,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def recurrence_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    skips: tl.tensor,  # None is the delta rule
    states: tl.tensor,  # [states, heads, head_floats]
    fields: tl.tensor,
    out: tl.tensor,
    stride: int,
    gate_stride: int,
    rows: int,
    query_column: tl.constexpr,
    key_column: tl.constexpr,
    value_column: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    head_floats: tl.constexpr,
    block_keys: tl.constexpr,
    block_values: tl.constexpr,
) -> None:
    """One program: some columns of a head's state, through whole spans, token by token."""
    head, k = tl.program_id(1), tl.arange(0, block_keys)
    v = tl.program_id(2) * block_values + tl.arange(0, block_values)
    is_key, is_value = k < key_size, v < value_size
    place, inside = k[:, None] * value_size + v[None, :], is_key[:, None] & is_value[None, :]
    tail, entry_floats = key_size * value_size, key_size + value_size + 1
    shared = head // group * key_size + k
    for first in range(tl.program_id(0), rows, tl.num_programs(0)):
        span = fields + _FIELDS * first
        count = tl.load(span + _ROWS)
        if (count > 0) & (tl.load(span + _BEFORE) == 0):
            source = tl.load(span + _SOURCE).to(tl.int64)
            stored = states + (source * heads + head) * head_floats
            state = tl.load(stored + place, inside & (source >= 0), 0.0)
            for replayed in range(tl.load(span + _REPLAYED)):
                entry = stored + tail + replayed * entry_floats
                old_key = tl.load(entry + k, is_key, 0.0)
                old_update = tl.load(entry + key_size + v, is_value, 0.0)
                state *= tl.load(entry + key_size + value_size)
                state += old_key[:, None] * old_update[None, :]
            for row in range(first, first + count):
                inputs, own_gates = x + row * stride, gates + row * gate_stride + head
                query = tl.load(inputs + query_column + shared, is_key, 0.0).to(tl.float32)
                key = tl.load(inputs + key_column + shared, is_key, 0.0).to(tl.float32)
                value = tl.load(inputs + value_column + head * value_size + v, is_value, 0.0)
                value = value.to(tl.float32)
                logit = tl.load(own_gates + (heads if skips is None else 0)).to(tl.float32)
                logit += tl.load(biases + head)
                step = tl.where(logit > 20, logit, tl.log(1 + tl.exp(logit)))
                decay = tl.exp(-tl.load(rates + head) * step)
                state *= decay
                if skips is None:
                    query *= tl.rsqrt((tl.sum(query * query, 0) + _UNIT_EPSILON) * key_size)
                    key *= tl.rsqrt(tl.sum(key * key, 0) + _UNIT_EPSILON)
                    strength = tl.sigmoid(tl.load(own_gates).to(tl.float32))
                    update = strength * (value - tl.sum(key[:, None] * state, 0))
                else:
                    update = step * value
                state += key[:, None] * update[None, :]
                result = tl.sum(query[:, None] * state, 0)
                if skips is not None:
                    result += tl.load(skips + head) * value
                at = out + (row * heads + head) * value_size + v
                tl.store(at, result.to(out.dtype.element_ty), is_value)

                target = tl.load(fields + _FIELDS * row + _TARGET).to(tl.int64)
                drafted = tl.load(fields + _FIELDS * row + _DRAFTED)
                written = states + (target * heads + head) * head_floats
                if drafted > 0:
                    new_entry = written + tail + (drafted - 1) * entry_floats
                    tl.store(new_entry + k, key, is_key)
                    tl.store(new_entry + key_size + v, update, is_value)
                    tl.store(new_entry + key_size + value_size, decay)
                elif target >= 0:
                    tl.store(written + place, state, inside)


def recur(x: Tensor, gates: Tensor, rule: Recurrence, states: States, fields: Tensor) -> Tensor:
    """Rows that only pad are left as they are allocated."""
    out = x.new_empty((len(x), rule.heads * rule.value_size))
    block_keys = triton.next_power_of_2(rule.key_size)
    block_values = min(triton.next_power_of_2(rule.value_size), max(1, _STATE_BLOCK // block_keys))
    blocks = triton.cdiv(rule.value_size, block_values)
    recurrence_kernel[min(len(x), _MOST_PROGRAMS), rule.heads, blocks](
        x,
        gates,
        rule.rates,
        rule.biases,
        rule.skips,
        states,
        fields,
        out,
        x.stride(0),
        gates.stride(0),
        len(x),
        *rule.columns,
        rule.heads,
        rule.heads // rule.key_heads,
        rule.key_size,
        rule.value_size,
        states.shape[2],
        block_keys,
        block_values,
        num_stages=1,
    )
    return out
