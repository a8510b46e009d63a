"""The CPU kernels as networks see them.

A decode step is hundreds of small operations, and calling each from Python would cost as much as
the arithmetic. So the operations only record themselves, once, and `capture` replays the record.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from typing import Any, cast

import numba
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..disentangled import Distances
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
    LoraUpdate,
    LowRank,
    Norm,
    Rotary,
)
from ..low_bit import LAYOUTS, Layout, LowBit, gains_of
from ..matrices import Matrix, Table
from ..ranking import Ranking
from ..recurrent import Convolution, Recurrence, States
from . import disentangled, rows
from .attention import attend, attention_scratch_bytes, cell_bytes, store_cell
from .experts import choices_width, choose, combine, dispatch, gather_pairs, plan_width, sort_pairs
from .formats import FASTEST, FLOAT32, FORMATS, INT8, WeightFormat, low_bit_name
from .instructions import ActivationKind, Operation, Tasks
from .low_rank import add_low_rank, low_rank_scratch_bytes, pack_updates
from .matmul import matmul
from .products import PanelTable, product_of
from .program import Program, Setting, Step, Workspace, stand_in
from .ranking import CpuRanking
from .recurrent import CHANNELS, convolve, recur, recurrence_scratch_bytes, state_shape
from .target import GROUP, LANES, NAME, PANEL


class CpuKernels(Kernels):
    """The quantized operations, each of which adds an instruction to the pass being recorded."""

    device = torch.device("cpu")
    dtype = torch.float32
    step_tokens = 128

    def __init__(self, threads: int, weights: WeightFormat | None = None) -> None:
        self._format = weights or FASTEST
        self._threads = use_threads(threads)
        self.thread_safe = numba.threading_layer() != "workqueue"
        self._steps: list[Step] = []
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # id: the original and its padded copy

    @property
    def description(self) -> str:
        return f"int{self.low_bits or 8} on cpu ({NAME}, {self._threads} threads)"

    def weight_bytes(self, layout: Layout | None) -> float:
        return (layout or self._format).weight_bytes

    def pack(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        return replace(self.pack_experts([matrix]).expert(0), bias=bias)

    def pack_balanced(self, weight: Tensor, bias: Tensor | None, sizes: Tensor) -> Linear:
        """Scale each input and its column to one size, at which both roundings cost least."""
        weight = weight.float()
        columns, inputs = weight.square().mean(0), sizes.square()
        # An input that was quiet in the sample may not stay so, and a column may be all zeros.
        ratios = (columns + columns.mean() / 100 + 1e-20) / (inputs + inputs.mean() / 3 + 1e-20)
        # In coarse steps, so that the sample's last bits, which vary with the threads, change none.
        gains = 2 ** (ratios.log2().round() / 4)
        return replace(self.pack(weight / gains, bias), input_gains=gains)

    def tied_table(self, head: Linear) -> Table | None:
        if head.format not in LAYOUTS or head.scales is not None or head.order is not None:
            return None
        return PanelTable(LAYOUTS[head.format], head.weight, range(head.outputs), head.inputs)

    def pack_router(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        packed = FLOAT32.pack([weight])[0]
        return Linear(packed, bias, len(weight), weight.shape[1], FLOAT32.name)

    def pack_experts(self, matrices: Sequence[Matrix], biases: Tensor | None = None) -> Linear:
        """A layer's `scales` are the gains of its outputs. They and the biases fill panels."""
        first, kind, orders = matrices[0], self._format, None
        outputs, inputs = first.shape
        if isinstance(first, LowBit):
            kind = FORMATS[low_bit_name(first.layout, first.rotated)]
            self.low_bits = min(self.low_bits or 8, first.layout.bits)
            if first.order is not None:
                orders = torch.stack([cast(Any, each).order for each in matrices])
        if (gains := gains_of(matrices)) is not None:
            gains = pad(gains.view(-1, outputs), (0, -outputs % PANEL))
        if biases is not None:
            biases = pad(biases, (0, -outputs % PANEL))
        packed = kind.pack(matrices, self._threads)
        return Linear(packed, biases, outputs, inputs, kind.name, gains, orders)

    def pack_updates(self, adapters: Sequence[Sequence[LoraUpdate]], outputs: int) -> LowRank:
        return pack_updates(adapters)

    def attend_disentangled(
        self, qkv: Tensor, lengths: Sequence[int], distances: Distances
    ) -> Tensor:
        return disentangled.attend(qkv, lengths, distances)

    def ranking(self, vocabulary: int) -> Ranking:
        return CpuRanking(self._threads) if vocabulary >= LANES else Ranking()

    def new_cache(self, cells: int, attention: Attention) -> Cache:
        shape = (attention.kv_heads, cells, cell_bytes(attention.head_size))
        return torch.empty(shape, dtype=torch.uint8)

    def new_states(self, count: int, part: Convolution | Recurrence, drafts: int) -> States:
        return torch.empty(count, *state_shape(part, drafts), dtype=torch.float32)

    def capture(self, forward: Forward) -> Forward:
        return self._captured(forward, Workspace(self._threads))

    def capture_stages(self, forwards: Sequence[Forward]) -> list[Forward]:
        shared = Workspace(self._threads)
        return [self._captured(each, shared) for each in forwards]

    def _captured(self, forward: Forward, workspace: Workspace) -> Forward:
        program: Program | None = None

        def run(x: Tensor, batch: Batch) -> Tensor:
            nonlocal program
            if program is None:
                self._steps, start = [], stand_in(x.shape[1])
                result = forward(start, batch)
                program = Program(self._steps, start, result, workspace)
            return program(x, batch)

        return run

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        if layer.order is not None:
            x = self._record(rows.gather, {"x": x}, layer.inputs, weight=layer.order)
        others = {} if residual is None else {"y": residual}
        return self._product({"x": self._rounded(x, layer), **others}, layer)

    def mix_experts(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        residual: Tensor | None = None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        router = experts.router
        count, chosen = router.layer.outputs, router.chosen
        record = partial(self._record, experts=count, chosen=chosen)
        choices = record(
            choose,
            {"x": self.linear(x if routed_by is None else routed_by, router.layer)},
            choices_width(count, chosen),
            sigmoid=router.sigmoid,
            normalized=router.normalized,
            bias=self._padded(router.bias),
            scale=router.scale,
            groups=router.groups,
            chosen_groups=router.chosen_groups,
        )
        plan = record(
            sort_pairs, {"x": choices}, plan_width(count, chosen), tasks=Tasks.PASS, repeat=1
        )

        def dispatched(x: Tensor) -> Tensor:
            operands = {"x": x, "routes": choices}
            return record(dispatch, operands, x.shape[1], out_rows=chosen)

        def of_pairs(pairs: Tensor, layer: Linear) -> Tensor:
            if layer.order is not None:
                operands = {"x": pairs, "routes": choices}
                pairs = record(gather_pairs, operands, layer.inputs, weight=layer.order, repeat=1)
            return self._product({"x": self._rounded(pairs, layer), "routes": plan}, layer)

        def of_rows(layer: Linear) -> Tensor:
            """A row is rounded once for all its experts, unless each has its own column order."""
            if layer.order is not None:
                return of_pairs(dispatched(x), layer)
            return self._product({"x": dispatched(self._rounded(x, layer)), "routes": plan}, layer)

        inner = reduce(self.concatenate, map(of_rows, experts.ups))
        pairs = of_pairs(self.activate(inner, experts.activation), experts.down)
        operands = {"x": pairs, "routes": choices} | ({} if residual is None else {"y": residual})
        return record(combine, operands, x.shape[1], out_rows=1)

    def _rounded(self, x: Tensor, layer: Linear) -> Tensor:
        if (kind := FORMATS[layer.format]).rounding is None:
            return x
        width = kind.rounded_width(layer.weight.shape[-2] * kind.group)
        gains, scratch = self._padded(layer.input_gains), 4 * (x.shape[1] + GROUP)
        return self._record(
            kind.rounding,
            {"x": x},
            width,
            out_rows=0,
            scratch=scratch,
            gains=gains,
            **kind.settings,
        )

    def _product(self, operands: dict[str, Tensor], layer: Linear) -> Tensor:
        *_, panels, groups, group_bytes = layer.weight.shape
        # Pairs halve the tasks, of which each thread should still get a few.
        in_pairs = FORMATS[layer.format].pair_product and panels >= 4 * self._threads
        return self._record(
            matmul,
            operands,
            layer.outputs,
            tasks=Tasks.RUNS if "routes" in operands else Tasks.BANDS,
            repeat=panels,
            product=product_of(layer.format),
            pair_product=product_of(f"{layer.format} pair") if in_pairs else 0,
            weight=layer.weight,
            gains=0 if layer.scales is None else layer.scales,
            bias=self._padded(layer.bias),
            size=groups,
            panel_bytes=groups * group_bytes,
            experts=len(layer.weight) if "routes" in operands else 0,
        )

    def add_low_rank(self, y: Tensor, x: Tensor, updates: LowRank, batch: Batch) -> None:
        self._record(
            add_low_rank,
            {"x": x, "y": y},
            0,
            tasks=Tasks.ADAPTER_TILES,
            scratch=low_rank_scratch_bytes(x.shape[1], updates.ranks),
            weight=updates.down,
            size=updates.ranks,
            product=product_of(INT8.name),
        )

    def concatenate(self, left: Tensor, right: Tensor) -> Tensor:
        width = left.shape[1] + right.shape[1]
        return self._record(rows.concatenate, {"x": left, "y": right}, width)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._record(rows.add, {"x": x, "y": y}, x.shape[1])

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._record(
            rows.norm,
            {"x": x} if residual is None else {"x": x, "y": residual},
            x.shape[1],
            weight=self._padded(norm.scale),
            bias=self._padded(norm.bias),
            size=norm.scale.shape[1],
            epsilon=norm.epsilon,
            centered=norm.centered,
            scale=norm.gain,
        )

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        width = x.shape[1] // 2 if activation.gated else x.shape[1]
        activation_kind = ActivationKind[activation.name.upper()]
        return self._record(
            rows.activate,
            {"x": x},
            width,
            activation_kind=activation_kind,
            gated=activation.gated,
            cap=activation.cap,
        )

    def gate(self, x: Tensor, gates: Tensor, name: ActivationName = "sigmoid") -> Tensor:
        kind = ActivationKind[name.upper()]
        return self._record(rows.gate, {"x": x, "y": gates}, x.shape[1], activation_kind=kind)

    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, queries: int = 0) -> Tensor:
        return self._record(
            rows.rotate,
            {"x": x},
            x.shape[1],
            weight=self._padded(rotary.table),
            half=rotary.table.shape[2],
            size=rotary.head_size,
            gains=self._padded(rotary.query_gains),
            heads=queries // rotary.head_size,
        )

    def store(
        self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch, windowed: bool = False
    ) -> None:
        kv_heads, cells, _ = cache.shape
        self._record(
            store_cell,
            {"x": keys, "y": values},
            0,
            cache=cache,
            cells=cells,
            kv_heads=kv_heads,
            size=keys.shape[1] // kv_heads,
            window=windowed,
            scratch=2 * cache.shape[2],
        )

    def attend(self, queries: Tensor, cache: Cache, attention: Attention, batch: Batch) -> Tensor:
        bias = attention.bias
        return self._record(
            attend,
            {"x": queries},
            queries.shape[1],
            cache=cache,
            tasks=Tasks.SOURCE_PARTITIONS if attention.cross else Tasks.PARTITIONS,
            scratch=attention_scratch_bytes(
                attention.heads // attention.kv_heads, attention.head_size
            ),
            repeat=attention.kv_heads,
            cells=cache.shape[1],
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            size=attention.head_size,
            scale=attention.scale,
            causal=attention.causal,
            looks_ahead=attention.looks_ahead,
            window=attention.window,
            cap=attention.softcap,
            bias=0 if bias is None else pad(bias, (LANES, LANES), mode="replicate").contiguous(),
            reach=0 if bias is None else bias.shape[1] // 2,
            gains=self._padded(attention.sinks),
        )

    def convolve(self, x: Tensor, layer: Convolution, states: States, batch: Batch) -> Tensor:
        return self._record(
            convolve,
            {"x": x},
            x.shape[1],
            repeat=-(-x.shape[1] // CHANNELS),
            weight=self._padded(layer.taps),
            bias=self._padded(layer.bias),
            size=len(layer.taps),
            gated=layer.silu,
            **_state_fields(states),
        )

    def recur(
        self, x: Tensor, gates: Tensor, rule: Recurrence, states: States, batch: Batch
    ) -> Tensor:
        queries, keys, values = rule.columns
        return self._record(
            recur,
            {"x": x, "y": gates},
            rule.heads * rule.value_size,
            tasks=Tasks.SPANS,
            repeat=rule.heads,
            scratch=recurrence_scratch_bytes(rule.key_size),
            weight=self._padded(rule.rates),
            bias=self._padded(rule.biases),
            gains=self._padded(rule.skips),
            heads=rule.heads,
            kv_heads=rule.key_heads,
            size=rule.key_size,
            query_column=queries,
            key_column=keys,
            value_column=values,
            **_state_fields(states),
        )

    def _record(
        self,
        operation: Operation,
        operands: dict[str, Tensor],
        width: int,
        *,
        out_rows: int = 0,
        scratch: int = 0,
        **fields: Setting,
    ) -> Tensor:
        """The result has as many rows as `x` unless told, and a task for each of the fewer."""
        x_rows = len(operands["x"])
        out = stand_in(width, out_rows or x_rows)
        fields = {"repeat": min(x_rows, len(out))} | fields
        self._steps.append(Step(operation, operands | {"out": out}, fields, scratch))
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


def _state_fields(states: States) -> dict[str, Any]:
    whole, part = 4 * states.stride(0), 4 * states.stride(1)
    return {"cache": states, "state_bytes": whole, "panel_bytes": part}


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
