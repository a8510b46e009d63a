"""Kernels that work on one row at a time.

They run in whole vectors, overrunning into a row's padding or into columns that they write next.
"""

import numpy as np

from ..interface import SWIGLU_SLOPE
from .instructions import ActivationKind, Frame, Instruction, round_up, row_address
from .low_bit import ROUNDED_BLOCK_BYTES, round_blocks, round_rotated_blocks
from .rotated import ROUNDED_BYTES, round_group
from .simd import (
    Vector,
    absolute,
    first_lanes,
    floats_at,
    fma,
    if_less,
    ints_at,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    power_of_two,
    rounded,
    shorts_at,
    splat,
    store,
    store_shorts,
)
from .target import GROUP, LANES


@kernel
def to_shorts(
    source: int, width: int, target: int, padded: int, by_length: bool | np.bool_
) -> np.float32:
    """Round floats to int16, zero-filled to `padded`, and return the value of one step.

    `by_length` bounds the vector's length rather than its largest entry, so that the dot product
    of two such vectors cannot overflow int32.
    """
    x, out = floats_at(source), shorts_at(target)
    peak = squares = splat(0.0)
    for i in range(0, width, LANES):
        part = first_lanes(load(x, i), width - i)
        peak, squares = larger(peak, absolute(part)), fma(part, part, squares)
    length = np.sqrt(lane_sum(squares))
    # Adding 0 * length carries a NaN or an infinity into the step, and so on to the logits.
    bound = length if by_length else lane_max(peak) + np.float32(0) * length
    step: np.float32 = (bound + np.float32(1e-18)) / np.float32(32760)
    inverse = splat(np.float32(1) / step)
    for i in range(0, padded, LANES):
        part = first_lanes(load(x, i) * inverse, width - i) if i < width else splat(0.0)
        store_shorts(out, i, part)
    return step


@kernel
def _balanced(op: Instruction, frame: Frame, row: int) -> int:
    """The address of a row, or of its product with `op.gains` if there are any."""
    x, gains, out = row_address(frame, op.x, row), floats_at(op.gains), floats_at(frame.scratch)
    if not op.gains:
        return x
    for i in range(0, op.x.width, LANES):
        store(out, i, load(floats_at(x), i) * load(gains, i))
    return int(frame.scratch)


def quantize(op: Instruction, frame: Frame, row: int) -> None:
    padded, out = round_up(op.x.width, GROUP), row_address(frame, op.out, row)
    step = to_shorts(_balanced(op, frame, row), op.x.width, out, padded, np.bool_(False))
    floats_at(out + 2 * padded)[0] = step


def quantize_rotated(op: Instruction, frame: Frame, row: int) -> None:
    x, out = _balanced(op, frame, row), row_address(frame, op.out, row)
    for start in range(0, op.x.width, GROUP):
        round_group(x + 4 * start, op.x.width - start, out + start // GROUP * ROUNDED_BYTES)


def quantize_blocks(op: Instruction, frame: Frame, row: int) -> None:
    x, out = row_address(frame, op.x, row), row_address(frame, op.out, row)
    for start in range(0, op.x.width, GROUP):
        target = out + start // GROUP * 2 * ROUNDED_BLOCK_BYTES
        if op.rotated:
            round_rotated_blocks(x + 4 * start, op.x.width - start, target, op.zero, op.size)
        else:
            round_blocks(x + 4 * start, op.x.width - start, target, op.zero, op.size)


def gather(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    for i in range(op.out.width):
        out[i] = x[ints_at(op.weight)[i]]


def concatenate(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    for i in range(0, op.x.width, LANES):
        store(out, i, load(x, i))
    for i in range(0, op.y.width, LANES):
        store(out, op.x.width + i, load(floats_at(row_address(frame, op.y, row)), i))


def add(op: Instruction, frame: Frame, row: int) -> None:
    x, y = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.y, row))
    out = floats_at(row_address(frame, op.out, row))
    for i in range(0, op.out.width, LANES):
        store(out, i, load(x, i) + load(y, i))


def norm(op: Instruction, frame: Frame, row: int) -> None:
    """`op.y` is the residual, and `op.scale` the gain."""
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    scales, biases, gain = floats_at(op.weight), op.bias, splat(op.scale)
    residual = row_address(frame, op.y, row) if op.y.width else 0
    for start in range(0, op.x.width, op.size):
        end = start + op.size
        mean = squares = splat(0.0)
        if op.centered:
            for i in range(start, end, LANES):
                mean = mean + first_lanes(load(x, i), end - i)
            mean = splat(lane_sum(mean) / op.size)
        for i in range(start, end, LANES):
            part = first_lanes(load(x, i) - mean, end - i)
            squares = fma(part, part, squares)
        inverse = splat(1 / np.sqrt(lane_sum(squares) / op.size + op.epsilon))
        for i in range(start, end, LANES):
            part = (load(x, i) - mean) * inverse * load(scales, i)
            if biases:
                part = part + load(floats_at(biases), i)
            if residual:
                part = part + load(floats_at(residual), i)
            store(out, i, part * gain)


def activate(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    # A field that is read in a loop would be read again after each store.
    width, kind, gated, cap = op.out.width, op.activation_kind, op.gated, splat(op.cap)
    for i in range(0, width, LANES):
        part = load(x, i)
        up = load(x, width + i) if gated else splat(1.0)
        if kind == ActivationKind.SOFTCAP:
            part = softcap(part, cap)
        elif kind == ActivationKind.CLAMPED_SWIGLU:
            part = if_less(cap, part, cap, part)
            part = part * sigmoid(splat(SWIGLU_SLOPE) * part)
            up = larger(if_less(cap, up, cap, up), splat(0.0) - cap) + splat(1.0)
        else:
            part = activated(part, kind)
        store(out, i, part * up)


def gate(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    gates = floats_at(row_address(frame, op.y, row))
    for i in range(0, op.out.width, LANES):
        own = splat(gates[0]) if op.y.width == 1 else load(gates, i)
        store(out, i, load(x, i) * activated(own, op.activation_kind))


def rotate(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    half, position = op.half, ints_at(frame.positions)[row]
    turn = floats_at(op.weight + 8 * half * position)  # cosines, sines
    for low in range(0, op.x.width, op.size):
        high = low + half
        for i in range(0, half, LANES):
            cos, sin = load(turn, i), load(turn, half + i)
            store(out, low + i, load(x, low + i) * cos - load(x, high + i) * sin)
        for i in range(0, half, LANES):
            cos, sin = load(turn, i), load(turn, half + i)
            store(out, high + i, load(x, high + i) * cos + load(x, low + i) * sin)
        for i in range(high + half, low + op.size, LANES):
            store(out, i, load(x, i))
    for i in range(op.heads * op.size if op.gains else 0):
        out[i] *= floats_at(op.gains)[position]


@kernel
def exp(x: Vector) -> Vector:
    """e^x within 2e-7, capped at e^80. Exactly 0 below -60, which keeps denormals out of sums."""
    bounded = larger(if_less(splat(80.0), x, splat(80.0), x), splat(-61.0))
    twos = rounded(bounded * splat(1.4426950408889634))
    # ln 2 in two parts, the first short enough for its product to be exact.
    rest = fma(twos, splat(2.12194440e-4), fma(twos, splat(-0.693359375), bounded))
    series = fma(rest, splat(1 / 720), splat(1 / 120))
    series = fma(fma(series, rest, splat(1 / 24)), rest, splat(1 / 6))
    series = fma(fma(fma(series, rest, splat(0.5)), rest, splat(1.0)), rest, splat(1.0))
    return if_less(x, splat(-60.0), splat(0.0), series * power_of_two(twos))


@kernel
def sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@kernel
def _gelu(x: Vector) -> Vector:
    """x times the normal distribution's CDF, by Abramowitz and Stegun's formula 26.2.19."""
    size = if_less(splat(8.0), absolute(x), splat(8.0), absolute(x))  # beyond it is no tail
    series = fma(fma(size, splat(5.383e-6), splat(4.88906e-5)), size, splat(3.80036e-5))
    series = fma(fma(series, size, splat(3.2776263e-3)), size, splat(2.11410061e-2))
    power = fma(fma(series, size, splat(4.9867347e-2)), size, splat(1.0))
    for _ in range(4):
        power = power * power
    return fma(size / power, splat(-0.5), larger(x, splat(0.0)))


@kernel
def softcap(x: Vector, cap: Vector) -> Vector:
    """cap * tanh(x / cap)."""
    grown = exp(splat(2.0) * x / cap)
    return cap * (grown - splat(1.0)) / (grown + splat(1.0))


@kernel
def activated(x: Vector, activation_kind: int) -> Vector:
    if activation_kind == ActivationKind.IDENTITY:
        return x
    if activation_kind == ActivationKind.SIGMOID:
        return sigmoid(x)
    if activation_kind == ActivationKind.RELU:
        return larger(x, splat(0.0))
    if activation_kind == ActivationKind.GELU:
        return _gelu(x)
    logit = x
    if activation_kind == ActivationKind.GELU_TANH:  # (1 + tanh u) / 2 is the sigmoid of 2u
        logit = splat(1.5957691216057308) * fma(splat(0.044715) * x * x, x, x)
    return x / (splat(1.0) + exp(splat(0.0) - logit))
