"""The CPU kernels as networks see them.

A decode step is hundreds of small operations, and calling each from Python would cost as much as
the arithmetic. So the operations only record themselves, once, and `capture` replays the record.
"""

import ctypes
from collections.abc import Sequence
from importlib import import_module

import numba
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..interface import (
    Activation,
    Attention,
    Batch,
    Cache,
    Forward,
    Kernels,
    Linear,
    LoraUpdate,
    LowRank,
    Norm,
    Rotary,
)
from ..matrices import Int4, Matrix
from ..ranking import Ranking
from .attention import cell_shorts
from .caching import compiled
from .executor import define_executor
from .formats import FASTEST, FORMATS, INT4, ROTATED_INT4, WeightFormat
from .instructions import ActivationKind, Operation
from .low_rank import pack_updates
from .program import Program, Step, stand_in
from .ranking import CpuRanking
from .target import LANES, NAME, PANEL


class CpuKernels(Kernels):
    """The quantized operations, each of which adds an instruction to the pass being recorded."""

    device = torch.device("cpu")
    dtype = torch.float32
    step_tokens = 128

    def __init__(self, threads: int, weights: WeightFormat | None = None) -> None:
        self._format = weights or FASTEST
        self.weight_bytes = self._format.weight_bytes
        self._threads = use_threads(threads)
        self._execute = compiled(define_executor)
        self._steps: list[Step] = []
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # id: the original and its padded copy

    @property
    def description(self) -> str:
        return f"{'int4' if self.int4 else 'int8'} on cpu ({NAME}, {self._threads} threads)"

    def pack(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        (outputs, inputs), layout, order = matrix.shape, self._format, None
        if isinstance(matrix, Int4):
            self.int4, layout, order = True, ROTATED_INT4 if matrix.rotated else INT4, matrix.order
        return Linear(layout.pack(matrix), bias, outputs, inputs, layout.name, order=order)

    def pack_updates(self, adapters: Sequence[Sequence[LoraUpdate]], outputs: int) -> LowRank:
        return pack_updates(adapters)

    def ranking(self, vocabulary: int) -> Ranking:
        return CpuRanking(self._threads) if vocabulary >= LANES else Ranking()

    def new_cache(self, cells: int, attention: Attention) -> Cache:
        shape = (attention.kv_heads, cells, cell_shorts(attention.head_size))
        return torch.empty(shape, dtype=torch.int16)

    def capture(self, forward: Forward) -> Forward:
        program: Program | None = None

        def run(x: Tensor, batch: Batch) -> Tensor:
            nonlocal program
            if program is None:
                self._steps, start = [], stand_in(x.shape[1])
                result = forward(start, batch)
                program = Program(self._steps, start, result, self._execute, self._threads)
            return program(x, batch)

        return run

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        layout, groups = FORMATS[layer.format], layer.weight.shape[1]
        if layer.order is not None:
            x = self._record(Operation.GATHER, {"x": x}, layer.inputs, weight=layer.order)
        width = layout.quantized_width(groups)
        rounded = self._record(layout.quantize, {"x": x}, width, rotated=layout.rotated)
        operands = {"x": rounded} if residual is None else {"x": rounded, "y": residual}
        return self._record(
            layout.multiply,
            operands,
            layer.outputs,
            weight=layer.weight,
            bias=self._padded(layer.bias),
            size=groups,
            panel=layout.panel,
        )

    def add_low_rank(self, y: Tensor, x: Tensor, updates: LowRank, batch: Batch) -> None:
        self._record(
            Operation.LOW_RANK, {"x": x, "y": y}, 0, weight=updates.down, size=updates.ranks
        )

    def concatenate(self, left: Tensor, right: Tensor) -> Tensor:
        width = left.shape[1] + right.shape[1]
        return self._record(Operation.CONCATENATE, {"x": left, "y": right}, width)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._record(
            Operation.NORM,
            {"x": x} if residual is None else {"x": x, "y": residual},
            x.shape[1],
            weight=self._padded(norm.scale),
            bias=self._padded(norm.bias),
            size=norm.scale.shape[1],
            epsilon=norm.epsilon,
            centered=norm.centered,
        )

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        width = x.shape[1] // 2 if activation.gated else x.shape[1]
        activation_kind = ActivationKind[activation.name.upper()]
        return self._record(
            Operation.ACTIVATE,
            {"x": x},
            width,
            activation_kind=activation_kind,
            gated=activation.gated,
            cap=activation.cap,
        )

    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        return self._record(
            Operation.ROTATE,
            {"x": x},
            x.shape[1],
            weight=self._padded(rotary.table),
            half=rotary.table.shape[2],
            size=rotary.head_size,
        )

    def store(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        kv_heads, cells, _ = cache.shape
        self._record(
            Operation.STORE,
            {"x": keys, "y": values},
            0,
            cache=cache,
            cells=cells,
            kv_heads=kv_heads,
            size=keys.shape[1] // kv_heads,
        )

    def attend(self, queries: Tensor, cache: Cache, attention: Attention, batch: Batch) -> Tensor:
        bias = attention.bias
        return self._record(
            Operation.ATTEND,
            {"x": queries},
            queries.shape[1],
            cache=cache,
            cells=cache.shape[1],
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            size=attention.head_size,
            scale=attention.scale,
            causal=attention.causal,
            cross=attention.cross,
            window=attention.window,
            cap=attention.softcap,
            bias=0 if bias is None else pad(bias, (LANES, LANES), mode="replicate").contiguous(),
            reach=0 if bias is None else bias.shape[1] // 2,
        )

    def _record(
        self,
        operation: Operation,
        operands: dict[str, Tensor],
        width: int,
        **fields: float | Tensor,
    ) -> Tensor:
        out = stand_in(width)
        self._steps.append(Step(operands | {"out": out}, fields | {"operation": operation}))
        return out

    def _padded(self, numbers: Tensor | None) -> Tensor | int:
        """The numbers as float32 that kernels may read past the end of, copied if need be."""
        if numbers is None:
            return 0
        spare = numbers.untyped_storage().nbytes() - 4 * (
            numbers.storage_offset() + numbers.numel()
        )
        if numbers.dtype == torch.float32 and numbers.is_contiguous() and spare >= 4 * PANEL:
            return numbers
        if id(numbers) not in self._copies:
            self._copies[id(numbers)] = (numbers, pad(numbers.float().flatten(), (0, PANEL)))
        return self._copies[id(numbers)][1]


def use_threads(count: int) -> int:
    """Let the calling thread's kernels use so many threads. Returns how many they get."""
    count, of_torch = min(count, numba.config.NUMBA_NUM_THREADS), torch.get_num_threads()
    numba.set_num_threads(count)
    if torch.get_num_threads() != of_torch:  # as it starts, Numba gives OpenMP every core
        torch.set_num_threads(of_torch)
    if numba.threading_layer() == "omp":
        _adopt_openmp()
    return int(count)


def _adopt_openmp() -> None:
    """Make this process the owner of Numba's OpenMP layer, which kills a forked child otherwise.

    A fork leaves the pools of the parent's threads unusable. But each thread has a pool of its
    own, and every model runs on new threads.
    """
    omppool = import_module("numba.np.ufunc.omppool")
    ctypes.CFUNCTYPE(None, ctypes.c_int)(omppool.launch_threads)(0)  # 0 changes nothing else
