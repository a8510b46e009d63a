"""The operations on a GPU."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..groups import ROTATED_INT4_BLOCKS
from ..interface import (
    Activation,
    ActivationName,
    Attention,
    Batch,
    Cache,
    Experts,
    Forward,
    Kernels,
    Linear,
    Norm,
    Part,
    Rotary,
    StepBounds,
)
from ..matrices import hadamard, rotate
from ..ranking import Ranking
from ..recurrent import Convolution, Recurrence, States
from ..reference import ReferenceKernels
from ..transfers import Transfers
from . import attention as attending
from . import products, recurrent, rows
from .blocks import Cores
from .experts import Routes, combine, grouped_product, route
from .ranking import CudaRanking
from .self_check import check_parts
from .steps import SIZES, Steps, run_eagerly, staged

logger = logging.getLogger(__name__)


class CudaKernels(ReferenceKernels):
    """cuBLAS for dense products, and one of our Triton kernels for each other operation."""

    step_tokens, attention_share = 2048, 0.0

    def __init__(
        self, device: torch.device, dtype: torch.dtype, int8: bool = False, graphs: bool = True
    ) -> None:
        super().__init__(device, dtype, int8)
        self._graphs, self._rotation = graphs, self._placed(hadamard())
        self._cores = Cores.of(device, dtype)
        # With more rows, it pays to expand quantized weights for cuBLAS.
        self.most_quantized_rows = 32 if self._cores is Cores.PLAIN else SIZES[-1]

    @property
    def description(self) -> str:
        return super().description + (" (Triton, graphs)" if self._graphs else " (Triton)")

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        weight, bias = layer.weight, layer.bias
        if layer.order is not None:
            x = x.index_select(1, layer.order)
        if layer.format == ROTATED_INT4_BLOCKS:
            x = rotate(x, self._rotation)
        if layer.scales is not None:
            if len(x) <= self.most_quantized_rows:
                return products.product(x, layer, residual, self._cores)
            weight = products.expanded(x, layer)
        if residual is None:
            return torch.nn.functional.linear(x, weight, bias)
        return (residual if bias is None else residual.add_(bias)).addmm_(x, weight.T)

    def mix_experts(
        self,
        x: Tensor,
        experts: Experts,
        batch: Any,
        residual: Tensor | None = None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        routes = route(x if routed_by is None else routed_by, experts.router, batch.cells)
        ups = [self._grouped(x, layer, routes) for layer in experts.ups]
        inner = self.activate(reduce(self.concatenate, ups), experts.activation)
        return combine(self._grouped(inner, experts.down, routes), routes, residual)

    def _grouped(self, x: Tensor, layer: Linear, routes: Routes) -> Tensor:
        x = rotate(x, self._rotation) if layer.format == ROTATED_INT4_BLOCKS else x
        return grouped_product(x, layer, routes, self._cores)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """In float32, since the best two tokens often tie once they are rounded to bfloat16."""
        if self.dtype == torch.float32:
            return self.linear(hidden, head)
        logits = torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
        return logits if head.bias is None else logits.add_(head.bias)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return rows.normalize(x, norm, residual)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return rows.activate(x, activation)

    def gate(self, x: Tensor, gates: Tensor, name: ActivationName = "sigmoid") -> Tensor:
        return rows.gate(x, gates, name)

    def rotate_and_store(
        self,
        x: Tensor,
        values: Tensor,
        rotary: Rotary | None,
        cache: Cache,
        batch: Any,
        windowed: bool = False,
    ) -> Tensor:
        cells = batch.cells_for(windowed)
        return rows.rotate_and_store(x, values, rotary, cache, batch.positions, cells)

    def store(
        self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch, windowed: bool = False
    ) -> None:
        self.rotate_and_store(keys, values, None, cache, batch, windowed)

    def attend(self, queries: Tensor, cache: Cache, attention: Attention, batch: Any) -> Tensor:
        return attending.attend(queries, cache, attention, batch, self._cores)

    def convolve(self, x: Tensor, layer: Convolution, states: States, batch: Any) -> Tensor:
        return recurrent.convolve(x, layer, states, batch.states)

    def recur(
        self, x: Tensor, gates: Tensor, rule: Recurrence, states: States, batch: Any
    ) -> Tensor:
        return recurrent.recur(x, gates, rule, states, batch.states, self._cores)

    def ranking(self, vocabulary: int) -> Ranking:
        return CudaRanking()

    def capture_stages(self, forwards: Sequence[Forward]) -> list[Forward]:
        return [partial(run_eagerly, each) for each in forwards]

    def capture_step(self, forward: Forward, width: int, bounds: StepBounds) -> Forward:
        blank = torch.empty((1, width), dtype=self.dtype, device=self.device)
        return Steps(forward, blank, bounds, self._graphs)

    def stage(self, batch: Batch, transfers: Transfers) -> Batch:
        return staged(batch, transfers, padded=self._graphs)

    def checked(self, parts: Iterable[Part]) -> Kernels:
        try:
            check_parts(self, parts, self.most_quantized_rows + 1)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            logger.warning("Using the reference kernels: the fast ones failed a check (%s)", reason)
            reference = ReferenceKernels(self.device, self.dtype, self.int8)
            reference.low_bits = self.low_bits
            return reference
        return self
