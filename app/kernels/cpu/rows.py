"""Kernels that work on one row at a time.

They run in whole vectors, overrunning into a row's padding or into columns that they write next.
"""

import numpy as np

from .activations import activated, softcap
from .instructions import ActivationKind, Frame, Instruction, round_up, row_address
from .nibbles import ROUNDED_BLOCK_BYTES, round_blocks, round_rotated_blocks
from .rotated import ROUNDED_BYTES, round_group
from .simd import (
    absolute,
    first_lanes,
    floats_at,
    fma,
    ints_at,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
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
def quantize(op: Instruction, frame: Frame, row: int) -> None:
    padded, out = round_up(op.x.width, GROUP), row_address(frame, op.out, row)
    step = to_shorts(row_address(frame, op.x, row), op.x.width, out, padded, np.bool_(False))
    floats_at(out + 2 * padded)[0] = step


@kernel
def quantize_rotated(op: Instruction, frame: Frame, row: int) -> None:
    x, out = row_address(frame, op.x, row), row_address(frame, op.out, row)
    for start in range(0, op.x.width, GROUP):
        round_group(x + 4 * start, op.x.width - start, out + start // GROUP * ROUNDED_BYTES)


@kernel
def quantize_blocks(op: Instruction, frame: Frame, row: int) -> None:
    x, out = row_address(frame, op.x, row), row_address(frame, op.out, row)
    for start in range(0, op.x.width, GROUP):
        target = out + start // GROUP * 2 * ROUNDED_BLOCK_BYTES
        if op.rotated:
            round_rotated_blocks(x + 4 * start, op.x.width - start, target)
        else:
            round_blocks(x + 4 * start, op.x.width - start, target)


@kernel
def gather(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    for i in range(op.out.width):
        out[i] = x[ints_at(op.weight)[i]]


@kernel
def concatenate(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    for i in range(0, op.x.width, LANES):
        store(out, i, load(x, i))
    for i in range(0, op.y.width, LANES):
        store(out, op.x.width + i, load(floats_at(row_address(frame, op.y, row)), i))


@kernel
def norm(op: Instruction, frame: Frame, row: int) -> None:
    """`op.y` is the residual."""
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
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
            part = (load(x, i) - mean) * inverse * load(floats_at(op.weight), i)
            if op.bias:
                part = part + load(floats_at(op.bias), i)
            if op.y.width:
                part = part + load(floats_at(row_address(frame, op.y, row)), i)
            store(out, i, part)


@kernel
def activate(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    for i in range(0, op.out.width, LANES):
        if op.activation_kind == ActivationKind.SOFTCAP:
            part = softcap(load(x, i), splat(op.cap))
        else:
            part = activated(load(x, i), op.activation_kind)
        store(out, i, part * load(x, op.out.width + i) if op.gated else part)


@kernel
def rotate(op: Instruction, frame: Frame, row: int) -> None:
    x, out = floats_at(row_address(frame, op.x, row)), floats_at(row_address(frame, op.out, row))
    half = op.half
    turn = floats_at(op.weight + 8 * half * ints_at(frame.positions)[row])  # cosines, sines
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
