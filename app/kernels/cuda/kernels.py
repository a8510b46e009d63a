"""The reference kernels with Triton's attention and padded steps, as long as those prove right."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface import Attention, Batch, Cache, Forward, Kernels
from ..reference import ReferenceKernels
from .attention import attend
from .steps import DeviceBatch, PaddedSteps, on_device

logger = logging.getLogger(__name__)

# (rows, keys) of each span: a prompt, then two decode steps, the second of which is a replay.
_TRIALS = ([(70, 70), (3, 3)], [(1, 71), (1, 4), (1, 9)], [(1, 72), (1, 5), (1, 33)])
_TRIAL_CELLS = 72


class CudaKernels(ReferenceKernels):
    """The operations on a GPU."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.fast, self._plain_description = True, self.description
        self.description += " (Triton)"

    def new_cache(self, cells: int, attention: Attention) -> Cache:
        return super().new_cache(cells + 1, attention)

    def attend(self, queries: Tensor, cache: Cache, attention: Attention, batch: Batch) -> Tensor:
        if not isinstance(batch, DeviceBatch):
            return super().attend(queries, cache, attention, batch)
        table: Any = batch.table
        spans: Any = batch.source_spans if attention.cross else batch.spans
        longest = batch.longest_source_span if attention.cross else batch.longest_span
        return attend(queries, cache, attention, table, spans, longest)

    def capture(self, forward: Forward) -> Forward:
        def run(x: Tensor, batch: Batch) -> Tensor:
            # The output layer has no rows of its own in the batch, and needs nothing of it.
            wanted = self.fast and len(x) == len(batch.positions)
            return forward(x, on_device(batch, self.device) if wanted else batch)

        return run

    def capture_step(self, forward: Forward) -> Forward:
        padded = PaddedSteps(forward, self.device)
        return lambda x, batch: (padded if self.fast else forward)(x, batch)

    @torch.inference_mode()
    def self_check(self, attentions: Sequence[Attention]) -> None:
        reference = ReferenceKernels(self.device, self.dtype)
        tolerance = max(1e-3, 8 * torch.finfo(self.dtype).eps)
        try:
            for attention in dict.fromkeys(attentions):
                fast, plain = _trial(self, attention), _trial(reference, attention)
                torch.testing.assert_close(fast, plain, atol=tolerance, rtol=tolerance)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            logger.warning("Using the reference kernels: the fast ones failed a check (%s)", reason)
            self.fast, self.description = False, self._plain_description


def _trial(kernels: Kernels, attention: Attention) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    width, pair = attention.heads * attention.head_size, attention.kv_heads * attention.head_size

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(kernels.device, kernels.dtype)

    def forward(x: Tensor, batch: Batch) -> Tensor:
        kernels.store(x[:, width : width + pair], x[:, width + pair :], cache, batch)
        return kernels.attend(x[:, :width], cache, attention, batch)

    cells = 3 * _TRIAL_CELLS
    cache, step, results = kernels.new_cache(cells, attention), kernels.capture_step(forward), []
    cache[:, :cells] = random(attention.kv_heads, cells, 2, attention.head_size)
    table = torch.randperm(cells, generator=generator).int().numpy()
    for shapes in _TRIALS:
        spans: list[tuple[int, int, int, int]] = []
        written: list[int] = []
        for place, (rows, keys) in enumerate(shapes):
            spans.append((len(written), rows, place * _TRIAL_CELLS, keys))
            written += table[place * _TRIAL_CELLS :][keys - rows : keys].tolist()
        new, where = np.array(written, np.int32), np.array(spans, np.int32)
        x = random(len(new), width + 2 * pair)
        x[:, :width] /= attention.scale * attention.head_size**0.5
        results.append(step(x, Batch(new, new, table, where, where)).clone())
    return torch.cat(results)
