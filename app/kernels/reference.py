"""The kernels in plain torch: the oracle for the others, and the unquantized CPU path."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..contracts import Ints
from . import groups, recurrent
from .interface import (
    SWIGLU_SLOPE,
    Activation,
    ActivationName,
    Attention,
    Batch,
    Cache,
    Experts,
    Kernels,
    Linear,
    LoraUpdate,
    LowRank,
    Norm,
    Rotary,
    Router,
)
from .low_bit import Layout, LowBit
from .matrices import Matrix
from .recurrent import Convolution, Recurrence, States

KEYS_AT_ONCE = 8192  # bounds the copy of the cache that one call of attention gets
QUERIES_AT_ONCE = 512  # of one span; bounds that call's mask and scores
ACTIVATIONS: Mapping[ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class ReferenceKernels(Kernels):
    """The operations in plain torch, on any device."""

    attention_share = 0.15

    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        int8: bool = False,
    ) -> None:
        self.device, self.dtype, self.int8 = torch.device(device), dtype, int8

    @property
    def description(self) -> str:
        weights = "int4 with " if self.low_bits else "int8 with " * self.int8
        return f"{weights}{str(self.dtype).removeprefix('torch.')} on {self.device}"

    def weight_bytes(self, layout: Layout | None) -> float:
        if groups.stays_int4(layout):
            return groups.int4_bytes(layout, self.dtype)
        return groups.INT8_BYTES if self.int8 else self.dtype.itemsize

    def pack(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        if isinstance(matrix, LowBit) and groups.stays_int4(matrix.layout):
            self.low_bits = 4
            bias = None if bias is None else self._placed(bias)
            return groups.repacked(matrix, bias, self.device, self.dtype)
        if not self.int8:
            return self.pack_head(matrix, bias)
        weight = matrix.to_dense().to(self.device, copy=True)
        return groups.quantized(weight, None if bias is None else self._placed(bias))

    def pack_head(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        weight = self._placed(matrix.to_dense())
        return Linear(
            weight, None if bias is None else self._placed(bias), len(weight), weight.shape[1]
        )

    def pack_router(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        placed = partial(Tensor.to, device=self.device, dtype=torch.float32, copy=True)
        return Linear(placed(weight), None if bias is None else placed(bias), *weight.shape)

    def pack_experts(self, matrices: Sequence[Matrix], biases: Tensor | None = None) -> Linear:
        stacked: dict[str, Any] = {"bias": None if biases is None else self._placed(biases)}
        for number, matrix in enumerate(matrices):
            layer = self.pack(matrix, None)
            for name in ("weight", "scales", "order"):
                if (own := getattr(layer, name)) is not None:
                    if not number:
                        stacked[name] = own.new_empty(len(matrices), *own.shape)
                    stacked[name][number] = own
        return replace(layer, **stacked)

    def pack_updates(self, adapters: Sequence[Sequence[LoraUpdate]], outputs: int) -> LowRank:
        """All ranks side by side in one A and one B, with the adapter that each belongs to."""
        ups, downs, owners = [], [], []
        for number, updates in enumerate(adapters, 1):
            for update in updates:
                after = outputs - update.column - len(update.up)
                ups.append(functional.pad(update.up, (0, 0, update.column, after)))
                downs.append(update.down)
                owners += [number] * len(update.down)
        down, up = self._placed(torch.cat(downs)), self._placed(torch.cat(ups, dim=1))
        return LowRank(
            down, [up, torch.tensor(owners, dtype=torch.int32).to(self.device)], len(down)
        )

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)

    def new_cache(self, cells: int, attention: Attention) -> Cache:
        shape = (attention.kv_heads, cells, 2, attention.head_size)
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        y = functional.linear(x, groups.dense_weight(layer).to(x.dtype), bias)
        return y if residual is None else y.add_(residual)

    def mix_experts(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        residual: Tensor | None = None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        chosen, weights = route(x if routed_by is None else routed_by, experts.router)
        total = torch.zeros_like(x, dtype=torch.float32)
        on_host = np.array(chosen.tolist())
        for number in np.unique(on_host).tolist():
            rows, turns = torch.as_tensor(np.argwhere(on_host == number), device=self.device).T
            inner = torch.cat([self.linear(x[rows], up.expert(number)) for up in experts.ups], 1)
            y = self.linear(self.activate(inner, experts.activation), experts.down.expert(number))
            total.index_add_(0, rows, y * weights[rows, turns, None])
        return (total if residual is None else total.add_(residual)).to(self.dtype)

    def add_low_rank(self, y: Tensor, x: Tensor, updates: LowRank, batch: Batch) -> None:
        if batch.adapters is not None:
            (up, owners), adapters = (
                updates.others,
                torch.as_tensor(batch.adapters, device=self.device),
            )
            low = functional.linear(x, updates.down).masked_fill_(adapters[:, None] != owners, 0)
            y.addmm_(low.to(y.dtype), up.T.to(y.dtype))  # logits are wider than the rest

    def concatenate(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        y = x.unflatten(1, norm.scale.shape).float()
        if norm.centered:
            y = y - y.mean(-1, keepdim=True)
        y = functional.rms_norm(y, y.shape[-1:], eps=norm.epsilon) * norm.scale
        y = (y if norm.bias is None else y + norm.bias).flatten(1)
        y = y if residual is None else y + residual
        return (y if norm.gain == 1 else y * norm.gain).to(self.dtype)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation.name == "softcap":
            return (x / activation.cap).tanh_().mul_(activation.cap)
        if activation.name == "clamped_swiglu":
            gate, up = x.clamp(max=activation.cap).chunk(2, dim=1)
            return gate * (SWIGLU_SLOPE * gate).sigmoid() * (up.clamp(min=-activation.cap) + 1)
        function = ACTIVATIONS[activation.name]
        if not activation.gated:
            return function(x)
        gate, up = x.chunk(2, dim=1)
        return function(gate) * up

    def gate(self, x: Tensor, gates: Tensor, name: ActivationName = "sigmoid") -> Tensor:
        return x * ACTIVATIONS[name](gates)

    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, queries: int = 0) -> Tensor:
        positions = torch.as_tensor(batch.positions, device=self.device)
        cos, sin = rotary.table[positions, :, None].unbind(1)  # each [rows, 1, half]
        half = cos.shape[-1]
        heads = x.unflatten(1, (-1, rotary.head_size))
        low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
        if rotary.query_gains is not None:
            turned[:, : queries // rotary.head_size] *= rotary.query_gains[positions, None, None]
        return turned.flatten(1).to(self.dtype)

    def store(
        self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch, windowed: bool = False
    ) -> None:
        cells = torch.as_tensor(batch.cells_for(windowed), device=self.device)
        pairs = torch.stack([keys, values], dim=1).unflatten(2, (len(cache), -1))
        cache[:, cells] = pairs.permute(2, 0, 1, 3)

    def attend(self, queries: Tensor, cache: Cache, attention: Attention, batch: Batch) -> Tensor:
        heads = queries.unflatten(1, (attention.heads, -1))
        mixed = torch.empty_like(heads)
        ahead, farthest = None, 0
        if attention.looks_ahead and batch.ahead is not None:
            ahead, farthest = torch.as_tensor(batch.ahead, device=self.device), batch.ahead.max()
        for spans in _alike(_spans_for(attention, batch)):
            (first, rows, start, length), longest = spans.T[:, :, None], int(spans[:, 3].max())
            # Each span's keys end together. A shorter one repeats its first key, which is hidden.
            places = np.arange(longest) - longest + length
            cells, own, padding = (
                torch.as_tensor(each, device=self.device)
                for each in (
                    batch.table[start + places.clip(0)],
                    first + np.arange(rows[0, 0]),
                    places[:, None, None] < 0,
                )
            )
            pairs = cache.index_select(1, cells.flatten()).unflatten(1, cells.shape)
            keys, values = pairs.transpose(0, 1).unbind(3)
            position = longest - own.shape[1]
            for part in own.split(QUERIES_AT_ONCE, dim=1):
                asking = range(position, position := position + part.shape[1])
                seen = _keys_seen(attention, asking, longest, int(farthest))
                mask = self._mask(attention, asking, seen, None if ahead is None else ahead[part])
                mask = mask.masked_fill(padding[..., seen], -torch.inf)
                operands = heads[part].transpose(1, 2), keys[:, :, seen], values[:, :, seen]
                mixed[part] = _mix(*operands, mask, attention).transpose(1, 2)
        return mixed.flatten(1)

    def convolve(self, x: Tensor, layer: Convolution, states: States, batch: Batch) -> Tensor:
        return recurrent.convolve(x, layer, states, batch.states)

    def recur(
        self, x: Tensor, gates: Tensor, rule: Recurrence, states: States, batch: Batch
    ) -> Tensor:
        return recurrent.recur(x, gates, rule, states, batch.states)

    def _mask(
        self, attention: Attention, queries: range, keys: slice, ahead: Tensor | None
    ) -> Tensor:
        """What is added to the scores: [spans or 1, heads or 1, queries, keys].

        `ahead` is [spans, queries].
        """
        positions = partial(torch.arange, device=self.device)
        distance = (
            positions(keys.start, keys.stop) - positions(queries.start, queries.stop)[:, None]
        )
        if attention.bias is None:
            mask = torch.zeros(1, *distance.shape, device=self.device)
        else:
            reach = attention.bias.shape[1] // 2
            mask = attention.bias[:, distance.clamp(-reach, reach) + reach]
        if attention.window:
            back = -distance if attention.causal else distance.abs()
            mask.masked_fill_(back >= attention.window, -torch.inf)
        mask = mask[None]
        if attention.causal:
            last = 0 if ahead is None else ahead[:, None, :, None]
            mask = torch.where(distance > last, -torch.inf, mask)
        return mask.to(self.dtype)


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each row's experts and their float32 weights, both [rows, chosen]."""
    logits = functional.linear(x.float(), router.layer.weight, router.layer.bias)
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    keys = scores if router.sigmoid else logits
    keys = keys if router.bias is None else keys + router.bias
    if router.chosen_groups < router.groups:
        grouped = keys.unflatten(1, (router.groups, -1))
        best = grouped.topk(2).values.sum(2).topk(router.chosen_groups).indices
        hidden = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        keys = grouped.masked_fill(hidden[..., None], -torch.inf).flatten(1)
    weights = scores.gather(1, chosen := keys.topk(router.chosen).indices)
    if router.normalized:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return chosen, weights * router.scale


def _spans_for(attention: Attention, batch: Batch) -> Ints:
    """The spans that a layer reads, without the keys that are before its window."""
    if not attention.window or attention.cross:
        return batch.source_spans if attention.cross else batch.spans
    first, rows, start, keys = batch.spans.T
    start = start if batch.windows is None else batch.windows[first, 1]
    skipped = (keys - rows + 1 - attention.window).clip(0)
    return np.stack([first, rows, start + skipped, keys - skipped], axis=1)


def _keys_seen(attention: Attention, queries: range, keys: int, ahead: int) -> slice:
    """The positions of the keys that any of these queries sees."""
    window = attention.window or keys
    end = queries.stop + (ahead if attention.causal else window - 1)
    return slice(max(queries.start + 1 - window, 0), min(end, keys))


def _alike(spans: Ints) -> Iterator[Ints]:
    """Groups of spans that have as many rows and about as many keys, to attend in one call."""
    kinds: dict[tuple[int, int], list[int]] = {}
    for place, (_, rows, _, keys) in enumerate(spans.tolist()):
        kinds.setdefault((rows, keys.bit_length()), []).append(place)
    for (_, bits), places in kinds.items():
        count = max(1, KEYS_AT_ONCE >> bits)
        yield from (spans[places[i : i + count]] for i in range(0, len(places), count))


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, attention: Attention
) -> Tensor:
    """Attention proper. The operands are [spans, heads or KV heads, rows or keys, size]."""
    cap, sinks = attention.softcap, attention.sinks
    if not cap and sinks is None:
        return functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=attention.scale, enable_gqa=True
        )
    group = attention.heads // attention.kv_heads
    keys, values = (each.repeat_interleave(group, dim=1) for each in (keys, values))
    scores = (queries @ keys.mT).float() * attention.scale
    scores = ((scores / cap).tanh() * cap if cap else scores) + mask
    weights = scores.softmax(-1)
    if sinks is not None:
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    return torch.matmul(weights.to(values.dtype), values)
