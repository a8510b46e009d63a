"""Kernels on one row of `size` scores, which need no padding but must fill a vector."""

import numpy as np

from .rows import exp
from .simd import Pointer, Vector, if_less, kernel, lane_max, lane_sum, larger, load, splat, store
from .target import LANES

BLOCK = 8 * LANES
BISECTIONS = 28  # of a ratio of at most 2,000, which leaves less than one float32 step


@kernel
def peak(row: Pointer, size: int) -> np.float32:
    top, poison, lowest = load(row, size - LANES), splat(0.0), splat(-1e38)
    for start in range(0, size, 2 * LANES):  # near the end, vectors overlap
        first, second = (
            load(row, min(start, size - LANES)),
            load(row, min(start + LANES, size - LANES)),
        )
        top = larger(top, larger(first, second))
        poison = poison + (larger(first, lowest) * splat(0.0) + larger(second, lowest) * splat(0.0))
    result: np.float32 = lane_max(top) + lane_sum(poison)
    return result


@kernel
def weigh(row: Pointer, size: int, weights: Pointer) -> tuple[np.float32, np.float32]:
    """Write e^(score - peak), zero-filled to a BLOCK, and return the peak and their sum."""
    top = peak(row, size)
    shift, total, whole = splat(top), splat(0.0), size // LANES * LANES
    for i in range(0, whole, LANES):
        part = exp(load(row, i) - shift)
        store(weights, i, part)
        total = total + part
    for i in range(whole, size + BLOCK, LANES):
        store(weights, i, splat(0.0))
    store(weights, size - LANES, exp(load(row, size - LANES) - shift))
    return top, lane_sum(total + load(weights, whole))


@kernel
def normalize(row: Pointer, size: int, weights: Pointer) -> None:
    top, total = weigh(row, size, weights)
    shift, scale = splat(top), splat(np.log(total))
    last = load(row, size - LANES)
    for i in range(0, size - LANES, LANES):
        store(row, i, load(row, i) - shift - scale)
    store(row, size - LANES, last - shift - scale)


@kernel
def _block_peak(row: Pointer, start: int) -> np.float32:
    top = load(row, start)
    for i in range(start + LANES, start + BLOCK, LANES):
        top = larger(top, load(row, i))
    result: np.float32 = lane_max(top)
    return result


@kernel
def best(row: Pointer, size: int, count: int, values: Pointer, tokens: Pointer) -> None:
    """Find the best tokens by insertion, which most blocks skip. Ties go to the lower token."""
    for place in range(count):
        values[place], tokens[place] = -np.inf, 0
    for start in range(0, size, BLOCK):
        if start + BLOCK > size or _block_peak(row, start) > values[count - 1]:
            for token in range(start, min(start + BLOCK, size)):
                score, place = row[token], count - 1
                if score > values[place]:
                    while place and score > values[place - 1]:
                        values[place], tokens[place] = values[place - 1], tokens[place - 1]
                        place -= 1
                    values[place], tokens[place] = score, token


@kernel
def _at_least(floor: Vector, weights: Vector, then: Vector, otherwise: float) -> Vector:
    return if_less(weights, floor, splat(otherwise), then)


@kernel
def _mass_from(floor: np.float32, weights: Pointer, count: int) -> np.float32:
    total = splat(0.0)
    for i in range(0, count, LANES):
        total = total + _at_least(splat(floor), load(weights, i), load(weights, i), 0.0)
    result: np.float32 = lane_sum(total)
    return result


@kernel
def keep_nucleus(row: Pointer, size: int, mass: float, weights: Pointer, likely: Pointer) -> None:
    """Apply top-p. Bisection finds the least weight to keep, among the vectors that may hold it."""
    wanted = mass * weigh(row, size, weights)[1]
    low, high, count = np.float32(1e-3), np.float32(2), 0
    while low > 1e-20 and _mass_from(low, weights, size) < wanted:
        low, high = np.float32(low / 32), low
    for i in range(0, size, LANES):
        store(likely, count, load(weights, i))
        count += LANES * int(lane_max(load(weights, i)) >= low)
    for _ in range(BISECTIONS):
        middle = np.float32(np.sqrt(np.float64(low) * high))
        low, high = (middle, high) if _mass_from(middle, likely, count) >= wanted else (low, middle)
    for start in range(0, size, LANES):
        i = min(start, size - LANES)
        store(row, i, _at_least(splat(low), load(weights, i), load(row, i), -np.inf))


@kernel
def _block_sum(weights: Pointer, start: int) -> np.float64:
    total = splat(0.0)
    for i in range(start, start + BLOCK, LANES):
        total = total + load(weights, i)
    return np.float64(lane_sum(total))


@kernel
def draw(row: Pointer, size: int, uniform: float, weights: Pointer) -> int:
    """Draw one token. If rounding leaves some of the target over, the last with weight takes it."""
    weigh(row, size, weights)
    total = np.float64(0)
    for start in range(0, size, BLOCK):
        total += _block_sum(weights, start)
    left, block, token = uniform * total, 0, 0
    for start in range(0, size, BLOCK):
        share = _block_sum(weights, start)
        if share > 0:
            block = start
            if left < share:
                break
            left -= share
    for candidate in range(block, min(block + BLOCK, size)):
        if weights[candidate] > 0:
            token, left = candidate, left - weights[candidate]
            if left < 0:
                break
    return token
