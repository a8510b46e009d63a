"""A mixture of experts within a recorded pass: routing happens as the pass runs.

Each row and one of its chosen experts make a *pair*. The pairs are sorted by expert, so that an
expert's rows lie together and its weights are read once. A row adds up its results in the order
of its own choices, which keeps its bits independent of its neighbours.
"""

import numpy as np

from .instructions import Frame, Instruction, row_address
from .rows import exp, sigmoid
from .simd import Pointer, floats_at, fma, ints_at, kernel, load, splat, store
from .target import LANES

# A row's *choices* are three lists of `op.chosen`, and then room to work in.
_EXPERTS, _WEIGHTS, _PLACES, _WORK = range(4)
# The *plan* is one list for all rows: how many experts have rows, and then these of each.
RUN_FIELDS = 3  # the expert, the place of its first pair, and how many it has


def choices_width(experts: int, chosen: int) -> int:
    return _WORK * chosen + 3 * (experts + LANES)


def plan_width(experts: int, chosen: int) -> int:
    """For each row. It allows a run for every pair, and a counter for every expert."""
    return 1 + RUN_FIELDS * chosen + experts


@kernel
def _list(op: Instruction, choices: int, which: int) -> int:
    address: int = choices + 4 * which * op.chosen
    return address


@kernel
def _largest(keys: Pointer, start: int, end: int) -> int:
    """The place of the first largest key. Whatever they hold, it is a place among them."""
    best, peak = start, keys[start]
    for i in range(start + 1, end):
        if keys[i] > peak:
            best, peak = i, keys[i]
    return best


@kernel
def _keep_best_groups(op: Instruction, keys: Pointer, ratings: Pointer) -> None:
    """Hide the experts of all but the groups whose two best keys add up to most."""
    size = op.experts // op.groups
    for group in range(op.groups):
        best = _largest(keys, group * size, (group + 1) * size)
        peak, keys[best] = keys[best], -np.inf
        ratings[group] = peak + keys[_largest(keys, group * size, (group + 1) * size)]
        keys[best] = peak
    for _ in range(op.chosen_groups):
        ratings[_largest(ratings, 0, op.groups)] = -np.inf
    for expert in range(op.experts):
        if ratings[expert // size] > -np.inf:
            keys[expert] = -np.inf


def choose(op: Instruction, frame: Frame, row: int) -> None:
    """Turn the router's logits into a row's experts and their weights."""
    logits, choices = floats_at(row_address(frame, op.x, row)), row_address(frame, op.out, row)
    work, room = _list(op, choices, _WORK), 4 * (op.experts + LANES)
    scores, keys = floats_at(work), floats_at(work + room)
    peak = splat(logits[_largest(logits, 0, op.experts)])
    for i in range(0, op.experts, LANES):
        part = load(logits, i)
        if op.sigmoid:
            part = sigmoid(part)
            store(scores, i, part)
            store(keys, i, part + load(floats_at(op.bias), i) if op.bias else part)
        else:
            store(scores, i, exp(part - peak))
            store(keys, i, part)
    if op.chosen_groups < op.groups:
        _keep_best_groups(op, keys, floats_at(work + 2 * room))
    experts, weights = ints_at(choices), floats_at(_list(op, choices, _WEIGHTS))
    total = np.float32(1e-20)
    for turn in range(op.chosen):
        best = _largest(keys, 0, op.experts)
        experts[turn], weights[turn], keys[best] = best, scores[best], -np.inf
        total += scores[best]
    if op.sigmoid and not op.normalized:
        total = np.float32(1)
    elif not op.normalized:  # the softmax is over all experts
        total = np.float32(0)
        for i in range(op.experts):
            total += scores[i]
    for turn in range(op.chosen):
        weights[turn] *= op.scale / total


def sort_pairs(op: Instruction, frame: Frame, task: int) -> None:
    """Write the plan, and each pair's place into its row's choices."""
    address = row_address(frame, op.out, 0)
    plan, counts = ints_at(address), ints_at(address + 4 + 4 * RUN_FIELDS * op.chosen * frame.rows)
    for expert in range(op.experts):
        counts[expert] = 0
    for row in range(frame.rows):
        for turn in range(op.chosen):
            counts[ints_at(row_address(frame, op.x, row))[turn]] += 1
    runs = place = 0
    for expert in range(op.experts):
        count = counts[expert]
        if count:
            at = 1 + RUN_FIELDS * runs
            plan[at], plan[at + 1], plan[at + 2] = expert, place, count
            counts[expert] = place
            runs, place = runs + 1, place + count
    plan[0] = runs
    for row in range(frame.rows):
        choices = row_address(frame, op.x, row)
        own, places = ints_at(choices), ints_at(_list(op, choices, _PLACES))
        for turn in range(op.chosen):
            places[turn] = counts[own[turn]]
            counts[own[turn]] += 1


def dispatch(op: Instruction, frame: Frame, row: int) -> None:
    """Copy a row to the places of its pairs."""
    x, choices = floats_at(row_address(frame, op.x, row)), row_address(frame, op.routes, row)
    for turn in range(op.chosen):
        out = floats_at(row_address(frame, op.out, ints_at(_list(op, choices, _PLACES))[turn]))
        for i in range(0, op.out.width, LANES):
            store(out, i, load(x, i))


def gather_pairs(op: Instruction, frame: Frame, row: int) -> None:
    """Put the columns of each of a row's pairs in its own expert's order."""
    choices = row_address(frame, op.routes, row)
    for turn in range(op.chosen):
        place = ints_at(_list(op, choices, _PLACES))[turn]
        order = ints_at(op.weight + 4 * op.out.width * ints_at(choices)[turn])
        x = floats_at(row_address(frame, op.x, place))
        out = floats_at(row_address(frame, op.out, place))
        for i in range(op.out.width):
            out[i] = x[order[i]]


def combine(op: Instruction, frame: Frame, row: int) -> None:
    """Add up a row's pairs, each times its weight, onto the residual `op.y`."""
    out, choices = floats_at(row_address(frame, op.out, row)), row_address(frame, op.routes, row)
    weights, places = floats_at(_list(op, choices, _WEIGHTS)), ints_at(_list(op, choices, _PLACES))
    residual = floats_at(row_address(frame, op.y, row))
    for i in range(0, op.out.width, LANES):
        total = splat(0.0)
        for turn in range(op.chosen):
            pair = floats_at(row_address(frame, op.x, places[turn]))
            total = fma(load(pair, i), splat(weights[turn]), total)
        store(out, i, total + load(residual, i) if op.y.width else total)
