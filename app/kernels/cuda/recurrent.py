"""The convolution and the recurrence, in Triton. States are laid out as the reference's are."""

import triton
import triton.language as tl
from torch import Tensor

from ..recurrent import UNIT_EPSILON, Convolution, Recurrence, StateField, States
from .blocks import Cores, recurrence_chunk
from .rows import row_blocks
from .steps import SHORT_ROWS

_FIELDS, _UNIT_EPSILON = tl.constexpr(len(StateField)), tl.constexpr(UNIT_EPSILON)
_BEFORE, _ROWS, _SOURCE, _REPLAYED, _TARGET, _DRAFTED = (tl.constexpr(int(f)) for f in StateField)
_STATE_BLOCK = 4096  # numbers of a head's state that one program keeps in registers
_CHUNK_SHARES = 2  # of the rows; few, since one span has about a large card's worth of programs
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


@triton.jit
def _resumed(
    stored: tl.tensor,  # a head's part of the span's source
    span: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
) -> tl.tensor:
    """[k, v]: the state that a span starts from, with the accepted entries of its tail."""
    is_key, is_value = k < key_size, v < value_size
    inside = is_key[:, None] & is_value[None, :] & (tl.load(span + _SOURCE) >= 0)
    state = tl.load(stored + k[:, None] * value_size + v[None, :], inside, 0.0)
    for replayed in range(tl.load(span + _REPLAYED)):
        entry = stored + key_size * value_size + replayed * (key_size + value_size + 1)
        key, update = tl.load(entry + k, is_key, 0.0), tl.load(entry + key_size + v, is_value, 0.0)
        state = state * tl.load(entry + key_size + value_size) + key[:, None] * update[None, :]
    return state


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 20, x, tl.log(1 + tl.exp(x)))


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
    longest: tl.constexpr,  # span that it takes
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
        if (count > 0) & (count <= longest) & (tl.load(span + _BEFORE) == 0):
            source = tl.load(span + _SOURCE).to(tl.int64)
            stored = states + (source * heads + head) * head_floats
            state = _resumed(stored, span, k, v, key_size, value_size)
            for row in range(first, first + count):
                inputs, own_gates = x + row * stride, gates + row * gate_stride + head
                query = tl.load(inputs + query_column + shared, is_key, 0.0).to(tl.float32)
                key = tl.load(inputs + key_column + shared, is_key, 0.0).to(tl.float32)
                value = tl.load(inputs + value_column + head * value_size + v, is_value, 0.0)
                value = value.to(tl.float32)
                logit = tl.load(own_gates + (heads if skips is None else 0)).to(tl.float32)
                step = _softplus(logit + tl.load(biases + head))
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


@triton.jit
def _next_span(fields: tl.tensor, row: tl.tensor, stop: int, longest: tl.constexpr) -> tl.tensor:
    """The first row from this one on that starts a span of more rows than `longest`, or `stop`."""
    found = stop
    while row < found:
        near = row + tl.arange(0, 256)
        counts = tl.load(fields + _FIELDS * near + _ROWS, near < stop, 0)
        before = tl.load(fields + _FIELDS * near + _BEFORE, near < stop, 0)
        found = tl.min(tl.where((counts > longest) & (before == 0), near, stop), 0)
        row += 256
    return found


@triton.jit
def _unit_gains(vectors: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(vectors.to(tl.float32) * vectors, 1) + _UNIT_EPSILON)


@triton.jit
def _inverse(triangle: tl.tensor) -> tl.tensor:
    """Of the identity plus a strict triangle, from blocks that double along the diagonal.

    A power series would take as many products, but its terms are huge when the keys are alike.
    """
    size: tl.constexpr = triangle.shape[0]
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    inverse, block = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -triangle, 0.0)), 2
    while block < size:
        between = tl.where((i ^ j >= block) & (i ^ j < 2 * block), triangle, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between), inverse)
        block *= 2
    return inverse


@triton.jit(do_not_specialize=["rows"])
def chunks_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    skips: tl.tensor,
    states: tl.tensor,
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
    longest: tl.constexpr,  # span that it leaves out
    block_keys: tl.constexpr,
    block_values: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """As `recurrence_kernel`, for the long spans that start in a program's share of the rows.

    Tensor cores take a chunk of rows at a time, which ends early at a row that has a target.
    """
    share = tl.cdiv(rows, tl.num_programs(2))
    stop = tl.minimum(rows, (tl.program_id(2) + 1) * share)
    first = _next_span(fields, tl.program_id(2) * share, stop, longest)
    while first < stop:
        head, k, i = tl.program_id(1), tl.arange(0, block_keys), tl.arange(0, chunk)
        v = tl.program_id(0) * block_values + tl.arange(0, block_values)
        is_key, is_value, span = (
            k[None, :] < key_size,
            v[None, :] < value_size,
            fields + _FIELDS * first,
        )
        source, end = tl.load(span + _SOURCE).to(tl.int64), first + tl.load(span + _ROWS)
        stored = states + (source * heads + head) * head_floats
        state = tl.trans(_resumed(stored, span, k, v, key_size, value_size))
        rate, bias = tl.load(rates + head), tl.load(biases + head)
        while first < end:
            row = first + i
            inputs, own_gates = x + row[:, None] * stride, gates + row * gate_stride + head
            shared, exists = head // group * key_size + k[None, :], (row < end)[:, None]
            queries = tl.load(inputs + query_column + shared, exists & is_key, 0.0)
            keys = tl.load(inputs + key_column + shared, exists & is_key, 0.0)
            own_values = inputs + value_column + head * value_size + v[None, :]
            values = tl.trans(tl.load(own_values, exists & is_value, 0.0)).to(tl.float32)
            logits = tl.load(own_gates + (heads if skips is None else 0), row < end, 0.0)
            targets = tl.load(fields + _FIELDS * row + _TARGET, row < end, -1)
            last = tl.min(tl.where(targets >= 0, row, tl.minimum(first + chunk, end) - 1), 0)
            target = tl.load(fields + _FIELDS * last + _TARGET).to(tl.int64)
            drafted = tl.load(fields + _FIELDS * last + _DRAFTED)
            steps = tl.where(row <= last, _softplus(logits.to(tl.float32) + bias), 0.0)
            # The logs of what is left of the state, at each row and after all.
            faded, all_faded = -rate * tl.cumsum(steps, 0), -rate * tl.sum(steps, 0)
            # From here on, a row is a column. In a square, it is what that row takes from others.
            fades = tl.where(i[:, None] <= i[None, :], tl.exp(faded[None, :] - faded[:, None]), 0.0)
            rounded, left = state.to(keys.dtype), tl.exp(faded)
            if skips is None:  # keys stay as they are, so an update holds its key's gain
                gains = _unit_gains(keys)
                strengths = tl.sigmoid(tl.load(own_gates, row < end, 0.0).to(tl.float32)) * gains
                strengths = tl.where(row <= last, strengths, 0.0)
                overlaps = tl.dot(keys, tl.trans(keys)) * fades * (strengths * gains)[None, :]
                inverse = _inverse(tl.where(i[:, None] < i[None, :], overlaps, 0.0))
                known = tl.dot(rounded, tl.trans(keys)) * (gains * left)[None, :]
                updates = tl.dot(strengths[None, :] * (values - known), inverse)
            else:
                updates = steps[None, :] * values
            shares = (tl.dot(keys, tl.trans(queries)) * fades).to(keys.dtype)
            results = tl.dot(rounded, tl.trans(queries)) * left[None, :]
            results = tl.dot(updates.to(keys.dtype), shares, results)
            if skips is None:
                results *= _unit_gains(queries)[None, :] * key_size**-0.5
            else:
                results += tl.load(skips + head) * values
            at = out + (row[:, None] * heads + head) * value_size + v[None, :]
            results = tl.trans(results.to(out.dtype.element_ty))
            tl.store(at, results, (row <= last)[:, None] & is_value)
            lasting = (updates * tl.exp(all_faded - faded)[None, :]).to(keys.dtype)
            state = tl.dot(lasting, keys, state * tl.exp(all_faded))

            written = states + (target * heads + head) * head_floats
            if drafted > 0:  # the row before it had a target too, so this is its only row
                entry = (
                    written + key_size * value_size + (drafted - 1) * (key_size + value_size + 1)
                )
                key = tl.load(x + first * stride + key_column + shared, is_key, 0.0)
                tl.store(entry + k[None, :], key, is_key)
                tl.store(entry + key_size + v, tl.sum(updates, 1), v < value_size)
                tl.store(entry + key_size + value_size, tl.exp(all_faded))
            elif target >= 0:
                place = k[None, :] * value_size + v[:, None]
                tl.store(written + place, state, (v[:, None] < value_size) & is_key)
            first = last + 1
        first = _next_span(fields, end, stop, longest)


def recur(
    x: Tensor, gates: Tensor, rule: Recurrence, states: States, fields: Tensor, cores: Cores
) -> Tensor:
    """Rows that only pad are left as they are allocated."""
    rows, out = len(x), x.new_empty((len(x), rule.heads * rule.value_size))
    block_keys = max(16, triton.next_power_of_2(rule.key_size))
    longest = 1 << 30 if cores is Cores.PLAIN else SHORT_ROWS
    arguments = (
        *(x, gates, rule.rates, rule.biases, rule.skips, states, fields, out),
        *(x.stride(0), gates.stride(0), rows, *rule.columns, rule.heads),
        *(rule.heads // rule.key_heads, rule.key_size, rule.value_size, states.shape[2]),
        *(longest, block_keys),
    )
    block_values = min(triton.next_power_of_2(rule.value_size), max(1, _STATE_BLOCK // block_keys))
    grid = min(rows, _MOST_PROGRAMS), rule.heads, triton.cdiv(rule.value_size, block_values)
    recurrence_kernel[grid](*arguments, block_values, num_stages=1)
    if rows > longest:
        block_values, (chunk, warps) = max(16, block_values), recurrence_chunk(cores)
        grid = triton.cdiv(rule.value_size, block_values), rule.heads, _CHUNK_SHARES
        chunks_kernel[grid](*arguments, block_values, chunk, num_stages=1, num_warps=warps)
    return out
