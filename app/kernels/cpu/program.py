"""A recorded forward pass: its instructions, its buffers, and the call that runs it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...contracts import Ints
from ..interface import Batch
from .attention import attend, partial_bytes, plan_tasks, store_cell
from .caching import Native
from .compilers import compile_all
from .executor import EXECUTOR, function_of
from .experts import sort_pairs
from .instructions import FRAME, INSTRUCTION, FrameFields, Operation, Tasks, row_stride
from .low_rank import adapter_tiles
from .recurrent import convolve, recur
from .target import CACHE_LINE, GROUP, PANEL

_NONE = np.empty(0, np.int32)
Setting = float | Tensor | Native  # a tensor or a function stands for its address


@dataclass(slots=True)
class Step:
    """An instruction whose operands are still stand-ins: small tensors, or slices of them."""

    operation: Operation
    operands: dict[str, Tensor]
    fields: dict[str, Setting]
    scratch: int  # bytes that a thread needs for it


@dataclass(slots=True)
class Buffer:
    """Cache-aligned memory that grows on demand. Only the pages that get used become resident."""

    array: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    address: int = 0

    def reserve(self, size: int) -> int:
        if size > self.array.nbytes:
            tensor = torch.empty(size // 2 + PANEL, dtype=torch.float32)
            self.array, self.address = tensor.numpy(), tensor.data_ptr()
        return self.address


class Workspace:
    """The memory that programs work in, one at a time."""

    def __init__(self, threads: int) -> None:
        self.arena, self.partials, self.counters = Buffer(), Buffer(), Buffer()
        self.scratch = [Buffer() for _ in range(threads)]
        self._planned: tuple[bytes | bool, ...] | None = None

    def plan(self, batch: Batch, causal: bool) -> tuple[Ints, Ints, int]:
        """Attention's tasks for both kinds of span, and their partials. Stages repeat a batch."""
        ahead = b"" if batch.ahead is None else batch.ahead.tobytes()
        key = batch.spans.tobytes(), batch.source_spans.tobytes(), ahead, causal, batch.whole
        if key != self._planned:
            parted = causal and not batch.whole
            own, partials = plan_tasks(batch.spans, causal, parted, ahead=batch.ahead)
            self._plan = own, *plan_tasks(batch.source_spans, False, True, partials)
            self._planned = key
        return self._plan


def stand_in(width: int, repeat: int = 1) -> Tensor:
    """It has a row for each that the value has for a row of the batch."""
    return torch.empty(repeat, row_stride(width))[:, :width]


def _functions(steps: list[Step]) -> list[Native]:
    products = [x for step in steps for x in step.fields.values() if isinstance(x, Native)]
    return [*products, *(function_of(step.operation) for step in steps), EXECUTOR]


def _number(setting: Setting) -> float:
    if isinstance(setting, Native):
        return setting.address
    return setting.data_ptr() if isinstance(setting, Tensor) else setting


def _floats(operand: Tensor) -> int:
    return len(operand) * operand.stride(0)


def _identity(operand: Tensor) -> int:
    return operand.untyped_storage().data_ptr()


def _assign_buffers(steps: list[Step], x: Tensor, result: Tensor) -> tuple[dict[int, int], int]:
    """Give each value an offset in bytes per row, reusing the space of values that are dead.

    The result takes the input's place if it can, where a further stage finds it without a copy.
    """
    last_use = {_identity(v): i for i, step in enumerate(steps) for v in step.operands.values()}
    # A thread counts an operation's tasks from its plan, however late it comes to that operation.
    plans = [s.operands["out"] for s in steps if s.operation is sort_pairs]
    last_use |= {_identity(kept): len(steps) for kept in (result, *plans)}
    offsets, end = {_identity(x): 0}, 4 * x.stride(0)
    free: dict[int, list[int]] = defaultdict(list)  # by size
    for index, step in enumerate(steps):
        if (out := step.operands.get("out")) is not None:
            fits = _floats(out) == _floats(x) and last_use.get(_identity(x), -1) < index
            if fits and _identity(out) == _identity(result):
                offsets[_identity(out)] = 0
            elif free[_floats(out)]:
                offsets[_identity(out)] = free[_floats(out)].pop()
            else:
                offsets[_identity(out)], end = end, end + 4 * _floats(out)
        for value, size in {_identity(v): _floats(v) for v in step.operands.values()}.items():
            if last_use[value] == index and value != _identity(x):
                free[size].append(offsets[value])
    return offsets, end


def _within(spans: Ints, rows: range, causal: bool) -> Ints:
    """What is left of spans in a batch of only these rows."""
    first, count, start, keys = spans.T
    low, high = first.clip(rows.start, rows.stop), (first + count).clip(rows.start, rows.stop)
    keys = keys - (first + count - high) * causal
    clipped: Ints = np.stack([low - rows.start, high - low, start, keys], axis=1)[low < high]
    return clipped


def _only(batch: Batch, rows: range) -> Batch:
    part = slice(rows.start, rows.stop)
    return Batch(
        batch.positions[part],
        batch.cells[part],
        batch.table,
        _within(batch.spans, rows, causal=True),
        _within(batch.source_spans, rows, causal=False),
        adapters=None if batch.adapters is None else batch.adapters[part],
        windows=None if batch.windows is None else batch.windows[part],
        ahead=None if batch.ahead is None else batch.ahead[part],
    )


class Program:
    """One forward pass as instructions."""

    def __init__(self, steps: list[Step], x: Tensor, result: Tensor, memory: Workspace) -> None:
        compile_all(_functions(steps), len(memory.scratch))
        self._steps = steps  # keeps alive the tensors whose addresses the instructions hold
        self._execute = EXECUTOR.load()
        offsets, self._row_bytes = _assign_buffers(steps, x, result)
        self._code = np.zeros(len(steps), INSTRUCTION)
        for instruction, step in zip(self._code, steps, strict=True):
            instruction["function"] = function_of(step.operation).address
            for name, value in step.operands.items():
                place = (4 * int(value.storage_offset()), 4 * value.stride(0), value.shape[1])
                instruction[name] = (offsets[_identity(value)], *place)
            for name, setting in step.fields.items():
                instruction[name] = _number(setting)
        self._result = (offsets[_identity(result)], result.shape[1])
        # After the last of these, nothing is kept for later passes, so only the wanted rows run.
        keeping = [step.operation in (store_cell, convolve, recur) for step in steps]
        self._tail = int(np.flatnonzero(keeping).max(initial=-1)) + 1
        self._has_updates = Tasks.ADAPTER_TILES in self._code["tasks"]
        attends = self._code[[step.operation is attend for step in steps]]
        self._kv_heads = int(attends["kv_heads"].max(initial=0))
        self._causal = bool(attends[attends["tasks"] == Tasks.PARTITIONS]["causal"].all())
        sizes = zip(attends["heads"].tolist(), attends["size"].tolist(), strict=True)
        self._partial_bytes = max((heads * partial_bytes(size) for heads, size in sizes), default=0)
        self._memory = memory
        for each in memory.scratch:
            each.reserve(max(step.scratch for step in steps))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        rows, width = x.shape
        arena = self._memory.arena.reserve(rows * self._row_bytes + 4 * GROUP)  # for a whole group
        if (x.data_ptr(), x.stride()) != (arena, (row_stride(width), 1)):
            self._view(rows, 0, width)[:] = x.numpy()
        if batch.wanted is None:
            self._run(self._code, batch, range(rows), rows)
        else:
            self._run(self._code[: self._tail], batch, range(rows), rows)
            if batch.wanted:
                self._run(self._code[self._tail :], _only(batch, batch.wanted), batch.wanted, rows)
        return torch.from_numpy(self._view(rows, *self._result))

    def _run(self, code: NDArray[np.void], batch: Batch, rows: range, arena_rows: int) -> None:
        memory = self._memory
        partitions = source_partitions = tiles = _NONE
        if self._kv_heads:
            partitions, source_partitions, partials = memory.plan(batch, self._causal)
            memory.partials.reserve(partials * self._partial_bytes)
        if self._has_updates and batch.adapters is not None:
            tiles = adapter_tiles(batch.adapters)
        task_counters = len(code) * (len(memory.scratch) + 1) * CACHE_LINE
        counter_bytes = task_counters + 8 * self._kv_heads * (
            len(partitions) + len(source_partitions)
        )
        counters = memory.counters.reserve(counter_bytes)
        memory.counters.array[: counter_bytes // 4] = 0
        frame = FrameFields(
            len(rows),
            memory.arena.address,
            arena_rows,
            rows.start,
            batch.positions.ctypes.data,
            batch.cells.ctypes.data,
            batch.table.ctypes.data,
            batch.spans.ctypes.data,
            len(batch.spans),
            partitions.ctypes.data,
            len(partitions),
            source_partitions.ctypes.data,
            len(source_partitions),
            memory.partials.address,
            counters + task_counters,
            tiles.ctypes.data,
            len(tiles),
            0 if batch.windows is None else batch.windows.ctypes.data,
            0 if batch.states is None else batch.states.ctypes.data,
            0 if batch.ahead is None else batch.ahead.ctypes.data,
        )
        frames = [(*frame[:-1], each.address) for each in memory.scratch]
        self._execute(code, np.array(frames, FRAME), counters)

    def _view(self, rows: int, offset: int, width: int) -> NDArray[np.float32]:
        start, stride = rows * offset // 4, row_stride(width)
        numbers = self._memory.arena.array[start : start + rows * stride]
        return numbers.reshape(rows, stride)[:, :width]
