"""Passes as CUDA graphs: one for each of a few sizes, whatever mix of jobs fills its rows."""

import gc
from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import StartupError
from ..interface import Batch, Forward, StepBounds
from ..transfers import Transfers, Upload
from .layout import NO_CELL, header_length, laid_out, views

# A larger pass keeps a GPU busy for longer than Python takes to launch it.
SIZES = (
    1,
    2,
    4,
    8,
    *range(16, 64, 8),
    *range(64, 128, 16),
    *range(128, 256, 32),
    *range(256, 513, 64),
)


@dataclass(frozen=True, slots=True)
class StagedBatch(Batch):
    """A batch with its numbers on their way to the device."""

    size: int  # its rows, and those that pad it
    numbers: Upload


def staged(batch: Batch, transfers: Transfers, padded: bool) -> StagedBatch:
    rows = len(batch.positions)
    size = SIZES[bisect_left(SIZES, rows)] if padded and rows <= SIZES[-1] else rows
    arrays = (batch.positions, batch.cells, batch.table, batch.spans, batch.source_spans)
    return StagedBatch(*arrays, size, transfers.put(laid_out(batch, size)))


class Steps:
    """A pass that takes staged batches. It has compiled and captured all that it ever will."""

    def __init__(self, forward: Forward, blank: Tensor, bounds: StepBounds, graphs: bool) -> None:
        """`blank` is one row of the pass's input."""
        self._forward = forward
        sizes = SIZES[: bisect_left(SIZES, bounds.rows) + 1]
        # A graph reads these two at the addresses that they had when it was captured.
        self._inputs = blank.new_zeros((sizes[-1], blank.shape[1]))
        length = header_length(sizes[-1]) + (bounds.table if graphs else 1)
        self._numbers = blank.new_empty(length, dtype=torch.int32)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        gc.collect()  # a discarded graph that was freed during a capture would spoil it
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):  # the smaller ones then fit in the memory of the first
            x, batch = self._inputs[:size].zero_(), views(self._numbers.zero_(), size)
            batch.cells[:] = NO_CELL
            forward(x, batch)  # compiles, which a capture cannot
            if not graphs:
                continue
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    self._graphs[size] = graph, forward(x, batch)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # the stream is now broken, so there is no going on
                reason = str(error).partition("\n")[0]
                raise StartupError(
                    f"a CUDA graph could not be captured ({reason}); ENFORCE_EAGER needs none"
                ) from error

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert isinstance(batch, StagedBatch)
        numbers, rows = batch.numbers.tensor, len(x)
        if batch.size not in self._graphs:
            return self._forward(x, views(numbers, batch.size))
        graph, result = self._graphs[batch.size]
        # The rows that pad hold leftovers, but no tile covers them and they have no cell.
        self._numbers[: len(numbers)], self._inputs[:rows] = numbers, x
        graph.replay()
        return result[:rows]
