"""Decode steps, padded to a few sizes with inputs at fixed addresses, as CUDA graphs need."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface import Batch, Forward

logger = logging.getLogger(__name__)

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
TABLE_CELLS = 1 << 22
SPARE_CELL = -1  # each cache has one more cell than the pool, for the rows that only pad
_HEADER = 10  # numbers for each row: its position, its cell, and up to two spans


@dataclass(frozen=True, slots=True)
class DeviceBatch(Batch):
    """A batch whose arrays are tensors, with what a kernel's launch needs to know of them."""

    longest_span: int
    longest_source_span: int


def on_device(batch: Batch, device: torch.device) -> DeviceBatch:
    arrays = (batch.positions, batch.cells, batch.table, batch.spans, batch.source_spans)
    tensors: Any = [torch.from_numpy(array).to(device) for array in arrays]
    longest = [int(spans[:, 1].max(initial=0)) for spans in (batch.spans, batch.source_spans)]
    return DeviceBatch(*tensors, *longest)


class PaddedSteps:
    """A forward pass that pads decode steps to the next of SIZES, and runs others as they are."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._numbers = torch.zeros(
            _HEADER * SIZES[-1] + TABLE_CELLS, dtype=torch.int32, device=device
        )
        self._steps: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        rows = len(x)
        if rows != len(batch.spans) or rows > SIZES[-1] or len(batch.table) > TABLE_CELLS:
            return self._forward(x, on_device(batch, self._device))
        size = next(size for size in SIZES if size >= rows)
        self._upload(batch, size)
        if size not in self._steps:
            inputs = x.new_zeros(size, x.shape[1])
            self._steps[size] = inputs, self._recorded(inputs, self._views(size))
        inputs, replay = self._steps[size]
        inputs[:rows] = x
        return replay()[:rows]

    def _upload(self, batch: Batch, size: int) -> None:
        """One copy to the device. A span of zeros has no rows, so the kernel skips it."""
        header = np.zeros(_HEADER * size, np.int32)
        header[size : 2 * size] = SPARE_CELL
        parts = (batch.positions, batch.cells, batch.spans, batch.source_spans)
        for start, part in zip((0, size, 2 * size, 6 * size), parts, strict=True):
            header[start : start + part.size] = part.ravel()
        numbers = torch.from_numpy(np.concatenate([header, batch.table]))
        self._numbers[: len(numbers)] = numbers

    def _views(self, size: int) -> DeviceBatch:
        parts: Any = self._numbers.tensor_split([size, 2 * size, 6 * size, _HEADER * size])
        positions, cells, spans, source_spans, table = parts
        return DeviceBatch(
            positions, cells, table, spans.view(-1, 4), source_spans.view(-1, 4), 1, size
        )

    def _recorded(self, x: Tensor, batch: DeviceBatch) -> Callable[[], Tensor]:
        def run() -> Tensor:
            return self._forward(x, batch)

        if self._pool is None:
            return run
        run()  # compiles what a capture cannot; the replay overwrites the cells that this stores
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                result = run()
        except RuntimeError as error:
            logger.warning("Steps of %d rows run without a CUDA graph: %s", len(x), error)
            return run

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
