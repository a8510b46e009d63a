"""A recorded forward pass: its instructions, its buffers, and the call that runs it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...contracts import Ints
from ..interface import Batch
from .attention import SPAN_ROWS, attend, scratch_bytes
from .caching import compiled
from .executor import execute, function_of
from .experts import sort_pairs
from .instructions import FRAME, INSTRUCTION, FrameFields, Operation, row_stride
from .low_rank import adapter_tiles, add_low_rank, low_rank_scratch_bytes
from .recurrent import recur, recurrence_scratch_bytes
from .target import CACHE_LINE, GROUP, PANEL

_NO_TILES = np.empty(0, np.int32)


@dataclass(slots=True)
class Step:
    """An instruction whose operands are still stand-ins: small tensors, or slices of them."""

    operation: Operation
    operands: dict[str, Tensor]
    fields: dict[str, float | Tensor]  # a tensor stands for its address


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


def stand_in(width: int, repeat: int = 1) -> Tensor:
    """It has a row for each that the value has for a row of the batch."""
    return torch.empty(repeat, row_stride(width))[:, :width]


def _floats(operand: Tensor) -> int:
    return len(operand) * operand.stride(0)


def _identity(operand: Tensor) -> int:
    return operand.untyped_storage().data_ptr()


def _assign_buffers(steps: list[Step], x: Tensor, result: Tensor) -> tuple[dict[int, int], int]:
    """Give each value an offset in bytes per row, reusing the space of values that are dead."""
    last_use = {_identity(v): i for i, step in enumerate(steps) for v in step.operands.values()}
    # A thread counts an operation's tasks from its plan, however late it comes to that operation.
    plans = [s.operands["out"] for s in steps if s.operation is sort_pairs]
    last_use |= {_identity(kept): len(steps) for kept in (result, *plans)}
    offsets, end = {_identity(x): 0}, 4 * x.stride(0)
    free: dict[int, list[int]] = defaultdict(list)  # by size
    for index, step in enumerate(steps):
        if (out := step.operands.get("out")) is not None:
            if free[_floats(out)]:
                offsets[_identity(out)] = free[_floats(out)].pop()
            else:
                offsets[_identity(out)], end = end, end + 4 * _floats(out)
        for value, size in {_identity(v): _floats(v) for v in step.operands.values()}.items():
            if last_use[value] == index:
                free[size].append(offsets[value])
    return offsets, end


def _cut(spans: Ints, causal: bool) -> Ints:
    """Spans of at most SPAN_ROWS rows, as (first row, rows, start, keys, first position)."""
    return np.array(
        [
            (first + done, rows_here, start, position + rows_here if causal else keys, position)
            for first, rows, start, keys in spans.tolist()
            for done in range(0, rows, SPAN_ROWS)
            for rows_here, position in [(min(SPAN_ROWS, rows - done), keys - rows + done)]
        ],
        dtype=np.int32,
    )


class Program:
    """One forward pass as instructions, with the memory that they work in."""

    def __init__(self, steps: list[Step], x: Tensor, result: Tensor, threads: int) -> None:
        self._steps = steps  # keeps alive the tensors whose addresses the instructions hold
        self._execute, self._threads = compiled(execute), threads
        offsets, self._row_bytes = _assign_buffers(steps, x, result)
        self._code = np.zeros(len(steps), INSTRUCTION)
        for instruction, step in zip(self._code, steps, strict=True):
            instruction["function"] = function_of(step.operation)
            for name, value in step.operands.items():
                place = (4 * int(value.storage_offset()), 4 * value.stride(0), value.shape[1])
                instruction[name] = (offsets[_identity(value)], *place)
            for name, setting in step.fields.items():
                instruction[name] = setting.data_ptr() if isinstance(setting, Tensor) else setting
        self._result = (offsets[_identity(result)], result.shape[1])
        attends, recurs, updates = (
            self._code[[step.operation is each for step in steps]]
            for each in (attend, recur, add_low_rank)
        )
        self._has_spans = len(attends) + len(recurs) > 0
        self._state_scratch = recurrence_scratch_bytes(int(recurs["size"].max(initial=0)))
        self._causal = bool(attends[attends["cross"] == 0]["causal"].all())
        self._queries = SPAN_ROWS * int((attends["heads"] // attends["kv_heads"]).max(initial=0))
        self._head_size = int(attends["size"].max(initial=0))
        sizes = zip(updates["x"]["width"].tolist(), updates["size"].tolist(), strict=True)
        self._update_scratch = max((low_rank_scratch_bytes(*each) for each in sizes), default=0)
        self._arena, self._scratch, self._counters = Buffer(), Buffer(), Buffer()
        self._counter_bytes = len(steps) * (threads + 1) * CACHE_LINE
        self._counters.reserve(self._counter_bytes)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        rows, width = x.shape
        arena = self._arena.reserve(rows * self._row_bytes + 4 * GROUP)  # groups are read whole
        self._view(rows, 0, width)[:] = x.numpy()
        spans, source_spans, scratch = batch.spans, batch.source_spans, 0
        if self._has_spans:
            spans, source_spans = _cut(spans, self._causal), _cut(source_spans, causal=False)
            keys = max(batch.spans[:, 3].max(), batch.source_spans[:, 3].max(initial=0))
            scratch = scratch_bytes(self._queries, self._head_size, int(keys))
            scratch = max(scratch, self._state_scratch + -self._state_scratch % CACHE_LINE)
        tiles = _NO_TILES
        if self._update_scratch and batch.adapters is not None:
            tiles, scratch = adapter_tiles(batch.adapters), max(scratch, self._update_scratch)
        frame = FrameFields(
            rows,
            arena,
            batch.positions.ctypes.data,
            batch.cells.ctypes.data,
            batch.table.ctypes.data,
            spans.ctypes.data,
            len(spans),
            source_spans.ctypes.data,
            len(source_spans),
            tiles.ctypes.data,
            len(tiles),
            0 if batch.windows is None else batch.windows.ctypes.data,
            0 if batch.states is None else batch.states.ctypes.data,
            self._scratch.reserve(scratch * self._threads),
        )
        frames = [(*frame[:-1], frame.scratch + n * scratch) for n in range(self._threads)]
        self._counters.array[: self._counter_bytes // 4] = 0
        self._execute(self._code, np.array(frames, FRAME), self._counters.address)
        return torch.from_numpy(self._view(rows, *self._result))

    def _view(self, rows: int, offset: int, width: int) -> NDArray[np.float32]:
        start, stride = rows * offset // 4, row_stride(width)
        return self._arena.array[start : start + rows * stride].reshape(rows, stride)[:, :width]
