"""The executor, which runs a whole program in one native call, with the GIL released.

Each instruction splits into tasks. A thread takes its own contiguous share, so that it streams
through memory, then helps the others. It waits for tasks, never for threads, so a thread that
the system has not yet woken holds nobody up.
"""

from typing import Any

import numba
from llvmlite import ir

from . import attention, experts, recurrent, rows
from .attention import CACHE_LINE
from .caching import Function
from .instructions import Frame, Instruction, Operation, row_address
from .low_rank import add_low_rank
from .simd import (
    I32,
    I64,
    INT,
    VOID,
    Builder,
    Value,
    call,
    floats_at,
    ints_at,
    kernel,
    load,
    primitive,
    store,
)
from .target import ARM, AVX2, LANES, PANEL
from .tiles import multiply_panel

# A thread waits in three ways in turn. It pauses for about 50 microseconds, which is a long task.
# It then offers its core to other processes, for 10 ms or more. It sleeps only after that, since a
# virtual machine whose core goes idle may wait milliseconds to get it back.
PAUSES, YIELDS, NAP_MICROSECONDS = 2000, 50_000, 100


@primitive(INT, INT, INT)
def _fetch_add(builder: Builder, address: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@primitive(INT, INT)
def _peek(builder: Builder, address: Value) -> Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@primitive(VOID)
def _pause(builder: Builder) -> None:
    if AVX2:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif ARM:
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` takes no time at all


@primitive(VOID)
def _yield(builder: Builder) -> None:
    call(builder, "sched_yield", I32)


@primitive(VOID)
def _nap(builder: Builder) -> None:
    call(builder, "usleep", I32, I32(NAP_MICROSECONDS))


@kernel
def _wait_for(counter: int, count: int) -> None:
    turns = 0
    while _peek(counter) < count:
        turns += 1
        if turns < PAUSES:
            _pause()
        elif turns < PAUSES + YIELDS:
            _yield()
        else:
            _nap()


@kernel
def _panels(op: Instruction) -> int:
    count: int = (op.out.width + PANEL - 1) // PANEL
    return count


@kernel
def _task_count(op: Instruction, frame: Frame) -> int:
    count: int = frame.rows * op.repeat
    if op.operation == Operation.MATMUL:
        count = _panels(op) * (ints_at(row_address(frame, op.routes, 0))[0] if op.experts else 1)
    elif op.operation == Operation.SORT_PAIRS:
        count = 1
    elif op.operation == Operation.ATTEND:
        count = op.kv_heads * (frame.source_span_count if op.cross else frame.span_count)
    elif op.operation == Operation.RECUR:
        count = op.heads * frame.span_count
    elif op.operation == Operation.LOW_RANK:
        count = frame.adapter_tile_count
    return count


@kernel
def _run_task(op: Instruction, frame: Frame, task: int, thread: int) -> None:
    if op.operation == Operation.MATMUL:
        matmul(op, frame, task)
    elif op.operation == Operation.QUANTIZE:
        rows.quantize(op, frame, task)
    elif op.operation == Operation.QUANTIZE_ROTATED:
        rows.quantize_rotated(op, frame, task)
    elif op.operation == Operation.QUANTIZE_BLOCKS:
        rows.quantize_blocks(op, frame, task)
    elif op.operation == Operation.GATHER:
        rows.gather(op, frame, task)
    elif op.operation == Operation.CONCATENATE:
        rows.concatenate(op, frame, task)
    elif op.operation == Operation.NORM:
        rows.norm(op, frame, task)
    elif op.operation == Operation.ACTIVATE:
        rows.activate(op, frame, task)
    elif op.operation == Operation.GATE:
        rows.gate(op, frame, task)
    elif op.operation == Operation.ROTATE:
        rows.rotate(op, frame, task)
    elif op.operation == Operation.CHOOSE:
        experts.choose(op, frame, task)
    elif op.operation == Operation.SORT_PAIRS:
        experts.sort_pairs(op, frame)
    elif op.operation == Operation.DISPATCH:
        experts.dispatch(op, frame, task)
    elif op.operation == Operation.GATHER_PAIRS:
        experts.gather_pairs(op, frame, task)
    elif op.operation == Operation.COMBINE:
        experts.combine(op, frame, task)
    elif op.operation == Operation.STORE:
        attention.store_cell(op, frame, task)
    elif op.operation == Operation.CONVOLVE:
        recurrent.convolve(op, frame, task)
    elif op.operation == Operation.RECUR:
        recurrent.recur(op, frame, task, frame.scratch + thread * frame.scratch_bytes)
    elif op.operation == Operation.LOW_RANK:
        add_low_rank(op, frame, task, frame.scratch + thread * frame.scratch_bytes)
    else:
        attention.attend(op, frame, task, frame.scratch + thread * frame.scratch_bytes)


@kernel
def _work(program: Any, frame: Frame, counters: int, thread: int, threads: int) -> None:
    for step in range(len(program)):
        op = program[step]
        tasks, finished = _task_count(op, frame), 0
        done = counters + step * (threads + 1) * CACHE_LINE  # followed by each share's counter
        for turn in range(threads):
            owner = (thread + turn) % threads
            taken = done + (owner + 1) * CACHE_LINE
            start = (tasks * owner + threads - 1) // threads
            end = (tasks * (owner + 1) + threads - 1) // threads
            while start < end and start + _peek(taken) < end:
                task = start + _fetch_add(taken, 1)
                if task < end:
                    _run_task(op, frame, task, thread)
                    finished += 1
        if finished:
            _fetch_add(done, finished)
        _wait_for(done, tasks)


def define_executor(version: int) -> Function:
    def execute(program: Any, counters: int, threads: int, fields: Any) -> None:
        if version:
            for thread in numba.prange(threads):
                frame = Frame(
                    fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6],
                    fields[7], fields[8], fields[9], fields[10], fields[11], fields[12],
                    fields[13], fields[14],
                )  # fmt: skip
                _work(program, frame, counters, numba.int64(thread), threads)

    return execute


@kernel
def matmul(op: Instruction, frame: Frame, task: int) -> None:
    """One panel of columns, for every row or for one expert's pairs. `op.y` is the residual.

    `op.size` counts the groups of a panel.
    """
    run, panel = divmod(task, _panels(op))
    first, rows, place = 0, frame.rows, panel  # the place is the panel's among all experts'
    if op.experts:
        plan = ints_at(row_address(frame, op.routes, 0) + 4 + 4 * experts.RUN_FIELDS * run)
        first, rows, place = plan[1], plan[2], plan[0] * _panels(op) + panel
    weights, column = op.weight + place * op.panel_bytes, panel * PANEL
    x = row_address(frame, op.x, first)
    out = row_address(frame, op.out, first) + 4 * column
    multiply_panel(op.product, rows, x, op.x.stride, weights, op.size, out, op.out.stride)
    if op.gains or op.bias or op.y.width:
        for row in range(rows):
            result = floats_at(out + row * op.out.stride)
            for i in range(0, PANEL, LANES):
                part = load(result, i)
                if op.gains:
                    part = part * load(floats_at(op.gains), place * PANEL + i)
                if op.bias:
                    part = part + load(floats_at(op.bias), place * PANEL + i)
                if op.y.width:
                    part = part + load(floats_at(row_address(frame, op.y, row)), column + i)
                store(result, i, part)
