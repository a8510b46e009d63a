"""The convolution and the recurrence, within a recorded pass.

Prompts run token by token too, so every sum has one order however a sequence is cut into steps.
A head's state is stored as *strips* of columns. Columns never mix, so a strip goes through a whole
span while it stays in the first-level cache.
"""

import numpy as np

from ..recurrent import NO_STATE, UNIT_EPSILON, Convolution, Recurrence, StateField
from .instructions import Frame, Instruction, round_up, row_address
from .rows import sigmoid
from .simd import (
    Pointer,
    Vector,
    first_lanes,
    floats_at,
    fma,
    ints_at,
    kernel,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
    stream,
)
from .target import CACHE_LINE, LANES

STRIP = 4 * LANES
CHANNELS = 1024  # of a convolution, for one task
_LINE = CACHE_LINE // 4  # floats
_FIELDS = len(StateField)
_BEFORE, _ROWS, _SOURCE, _REPLAYED, _TARGET, _DRAFTED = map(int, StateField)
Strip = tuple[Vector, Vector, Vector, Vector]  # one row of a strip


def _lines(count: int, multiple: int = _LINE) -> int:
    return -(-count // multiple) * multiple


def state_shape(part: Convolution | Recurrence, drafts: int) -> tuple[int, int]:
    """A head has its strips, and then for each entry of its tail an update, a key and a decay."""
    if isinstance(part, Convolution):
        inputs, channels = part.state_shape(drafts)
        return inputs, _lines(channels)
    keys, values = part.key_size, _lines(part.value_size, STRIP)
    return part.heads, keys * values + drafts * (values + _lines(keys + 1))


def recurrence_scratch_bytes(key_size: int) -> int:
    """A strip, and then a query, a key and a strip's outputs."""
    return 4 * (key_size * STRIP + 2 * _lines(key_size) + STRIP)


@kernel
def _fields(frame: Frame, row: int) -> Pointer:
    return ints_at(frame.states + 4 * _FIELDS * row)


@kernel
def _state(op: Instruction, number: int, part: int) -> int:
    """The address of a state's input or head."""
    address: int = op.cache + number * op.state_bytes + part * op.panel_bytes
    return address


@kernel
def _copy(source: int, target: int, start: int, end: int) -> None:
    """Some floats, in whole vectors. A source of 0 is zeros."""
    for i in range(start, end, LANES):
        store(floats_at(target), i, load(floats_at(source), i) if source else splat(0.0))


@kernel
def _input(op: Instruction, frame: Frame, row: int, back: int) -> int:
    """The address of the input so many positions before a row's, or 0 before the first."""
    own = _fields(frame, row)
    if back <= own[_BEFORE]:
        return row_address(frame, op.x, row - back)
    if own[_SOURCE] == NO_STATE:
        return 0
    return _state(op, own[_SOURCE], own[_REPLAYED] + op.size - 1 + own[_BEFORE] - back)


def convolve(op: Instruction, frame: Frame, task: int) -> None:
    """Some channels of one row. `op.size` counts the taps."""
    row, part = divmod(task, op.repeat)
    start, end = part * CHANNELS, min((part + 1) * CHANNELS, op.x.width)
    address, own = row_address(frame, op.out, row), _fields(frame, row)
    out = floats_at(address)
    _copy(op.bias, address, start, end)
    for tap in range(op.size):
        source = _input(op, frame, row, op.size - 1 - tap)
        weights = floats_at(op.weight + 4 * tap * op.x.width)
        for i in range(start, end, LANES):
            x = load(floats_at(source), i) if source else splat(0.0)
            store(out, i, fma(x, load(weights, i), load(out, i)))
        if own[_TARGET] != NO_STATE and tap >= (op.size - 1 if own[_DRAFTED] else 1):
            _copy(source, _state(op, own[_TARGET], tap - 1 + own[_DRAFTED]), start, end)
    for i in range(start, end if op.gated else start, LANES):
        store(out, i, load(out, i) * sigmoid(load(out, i)))


@kernel
def _loaded(numbers: Pointer, i: int) -> Strip:
    return (
        load(numbers, i),
        load(numbers, i + LANES),
        load(numbers, i + 2 * LANES),
        load(numbers, i + 3 * LANES),
    )


@kernel
def _stored(numbers: Pointer, i: int, row: Strip) -> None:
    store(numbers, i, row[0])
    store(numbers, i + LANES, row[1])
    store(numbers, i + 2 * LANES, row[2])
    store(numbers, i + 3 * LANES, row[3])


@kernel
def _times(row: Strip, factor: np.float32) -> Strip:
    by = splat(factor)
    return row[0] * by, row[1] * by, row[2] * by, row[3] * by


@kernel
def _plus(total: Strip, row: Strip, factor: np.float32) -> Strip:
    by = splat(factor)
    return (
        fma(row[0], by, total[0]),
        fma(row[1], by, total[1]),
        fma(row[2], by, total[2]),
        fma(row[3], by, total[3]),
    )


@kernel
def _zeros() -> Strip:
    return splat(0.0), splat(0.0), splat(0.0), splat(0.0)


@kernel
def _read(strip: int, key: Pointer, size: int) -> Strip:
    """`key @ strip`, as two sums so that neither waits for its last product."""
    even, odd = _zeros(), _zeros()
    for i in range(0, size - 1, 2):
        even = _plus(even, _loaded(floats_at(strip), i * STRIP), key[i])
        odd = _plus(odd, _loaded(floats_at(strip), (i + 1) * STRIP), key[i + 1])
    if size % 2:
        even = _plus(even, _loaded(floats_at(strip), (size - 1) * STRIP), key[size - 1])
    return _plus(even, odd, np.float32(1))


@kernel
def _advance(
    old: int,
    new: int,
    size: int,
    decay: np.float32,
    key: Pointer,
    update: Strip,
    query: Pointer,
    next_strip: int,
) -> Strip:
    """Write `old * decay + outer(key, update)`, and return the query's product with that."""
    total = _zeros()
    for i in range(size):
        row = _plus(_times(_loaded(floats_at(old), i * STRIP), decay), update, key[i])
        _stored(floats_at(new), i * STRIP, row)
        total = _plus(total, row, query[i])
        if next_strip:
            for line in range(0, STRIP, _LINE):
                prefetch(next_strip + 4 * (i * STRIP + line))
    return total


@kernel
def _unit(source: int, target: int, size: int, length: np.float32) -> None:
    """Copy a vector, scaled to that length."""
    squares = splat(0.0)
    for i in range(0, size, LANES):
        part = first_lanes(load(floats_at(source), i), size - i)
        squares = fma(part, part, squares)
    factor = splat(length / np.sqrt(lane_sum(squares) + np.float32(UNIT_EPSILON)))
    for i in range(0, size, LANES):
        store(floats_at(target), i, load(floats_at(source), i) * factor)


@kernel
def _gates(op: Instruction, frame: Frame, row: int, head: int) -> tuple[np.float32, np.float32]:
    """The decay, and the factor of the update."""
    gates, one = floats_at(row_address(frame, op.y, row)), np.float32(1)
    logit = gates[op.y.width - op.heads + head] + floats_at(op.bias)[head]
    step = logit if logit > 20 else np.log1p(np.exp(logit))
    exponent = -floats_at(op.weight)[head] * step
    decay = np.float32(0) if exponent < -60 else np.exp(exponent)  # denormals are slow
    return decay, step if op.gains else one / (one + np.exp(-gates[head]))


@kernel
def _run_strip(
    op: Instruction, frame: Frame, first: int, head: int, column: int, work: int
) -> None:
    size, columns = op.size, op.out.width // op.heads
    width, padded = min(STRIP, columns - column), round_up(columns, STRIP)
    query = work + 4 * size * STRIP
    key = query + 4 * round_up(size, _LINE)
    row_buffer = floats_at(key + 4 * round_up(size, _LINE))
    strip, tail = 4 * column * size, 4 * size * padded
    entry_bytes = 4 * (padded + round_up(size + 1, _LINE))
    span = _fields(frame, first)

    state = work
    if span[_SOURCE] == NO_STATE:
        _copy(0, work, 0, size * STRIP)
    else:
        source = _state(op, span[_SOURCE], head)
        state = source + strip
        for replayed in range(span[_REPLAYED]):
            entry = floats_at(source + tail + replayed * entry_bytes)
            kept = floats_at(source + tail + replayed * entry_bytes + 4 * padded)
            _advance(state, work, size, kept[size], kept, _loaded(entry, column), kept, 0)
            state = work

    for row in range(first, first + span[_ROWS]):
        x = row_address(frame, op.x, row)
        shared = x + 4 * size * (head // (op.heads // op.kv_heads))
        own_query, own_key = shared + 4 * op.query_column, shared + 4 * op.key_column
        values = floats_at(x + 4 * (op.value_column + head * columns + column))
        for i in range(0, STRIP, LANES):
            part = first_lanes(load(values, i), width - i) if i < width else splat(0.0)
            store(row_buffer, i, part)
        value = update = _loaded(row_buffer, 0)
        decay, share = _gates(op, frame, row, head)
        if not op.gains:
            _unit(own_query, query, size, np.float32(1) / np.sqrt(np.float32(size)))
            _unit(own_key, key, size, np.float32(1))
            own_query, own_key = query, key
            update = _plus(value, _read(state, floats_at(key), size), -decay)
        update, ahead = _times(update, share), 0 if state == work else state + 4 * size * STRIP
        keys, queries = floats_at(own_key), floats_at(own_query)
        result = _advance(state, work, size, decay, keys, update, queries, ahead)
        state = work
        if op.gains:
            result = _plus(result, value, floats_at(op.gains)[head])
        _stored(row_buffer, 0, result)
        out = floats_at(row_address(frame, op.out, row) + 4 * (head * columns + column))
        for i in range(width):  # no overrun here: the next head belongs to another task
            out[i] = row_buffer[i]

        own = _fields(frame, row)
        target = _state(op, own[_TARGET], head)
        if own[_DRAFTED]:
            at = target + tail + (own[_DRAFTED] - 1) * entry_bytes
            _stored(floats_at(at), column, update)
            _copy(own_key, at + 4 * padded, 0, size)
            floats_at(at)[padded + size] = decay
        elif own[_TARGET] != NO_STATE:
            for i in range(0, size * STRIP, LANES):
                stream(floats_at(target + strip), i, load(floats_at(work), i))


def recur(op: Instruction, frame: Frame, task: int) -> None:
    """One head for one span. `op.weight` has the rates, and `op.gains` Mamba-2's skips."""
    span, head = divmod(task, op.heads)
    for column in range(0, op.out.width // op.heads, STRIP):
        _run_strip(op, frame, ints_at(frame.spans)[4 * span], head, column, frame.scratch)
