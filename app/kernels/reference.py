"""The kernels in plain torch: the oracle for the others, and the unquantized CPU path."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from . import groups
from .interface import (
    Activation,
    ActivationName,
    Attention,
    Batch,
    Cache,
    Kernels,
    Linear,
    LowRank,
    Norm,
    Rotary,
    Update,
)
from .matrices import Int4, Matrix

ACTIVATIONS: Mapping[ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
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
        self.weight_bytes = groups.WEIGHT_BYTES if int8 else dtype.itemsize

    @property
    def description(self) -> str:
        weights = "int4 with " if self.int4 else "int8 with " * self.int8
        return f"{weights}{str(self.dtype).removeprefix('torch.')} on {self.device}"

    def pack(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        if isinstance(matrix, Int4):
            self.int4 = True
            return groups.repacked(
                matrix, None if bias is None else self._placed(bias), self.device
            )
        if not self.int8:
            return self.pack_head(matrix, bias)
        weight = matrix.to_dense().to(self.device, copy=True)
        return groups.quantized(weight, None if bias is None else self._placed(bias))

    def pack_head(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        weight = self._placed(matrix.to_dense())
        return Linear(
            weight, None if bias is None else self._placed(bias), len(weight), weight.shape[1]
        )

    def pack_updates(self, adapters: Sequence[Sequence[Update]], outputs: int) -> LowRank:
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
        y = functional.linear(x, groups.dense_weight(layer).to(x.dtype), layer.bias)
        return y if residual is None else y.add_(residual)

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

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        y = x.unflatten(1, norm.scale.shape).float()
        if norm.centered:
            y = y - y.mean(-1, keepdim=True)
        y = functional.rms_norm(y, y.shape[-1:], eps=norm.epsilon) * norm.scale
        y = (y if norm.bias is None else y + norm.bias).flatten(1)
        return (y if residual is None else y + residual).to(self.dtype)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation.name == "softcap":
            return (x / activation.cap).tanh_().mul_(activation.cap)
        function = ACTIVATIONS[activation.name]
        if not activation.gated:
            return function(x)
        gate, up = x.chunk(2, dim=1)
        return function(gate) * up

    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        positions = torch.as_tensor(batch.positions, device=self.device)
        cos, sin = rotary.table[positions, :, None].unbind(1)  # each [rows, 1, half]
        half = cos.shape[-1]
        heads = x.unflatten(1, (-1, rotary.head_size))
        low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
        return turned.flatten(1).to(self.dtype)

    def store(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None:
        pairs = torch.stack([keys, values], dim=1).unflatten(2, (len(cache), -1))
        cache[:, torch.as_tensor(batch.cells, device=self.device)] = pairs.permute(2, 0, 1, 3)

    def attend(self, queries: Tensor, cache: Cache, attention: Attention, batch: Batch) -> Tensor:
        table = torch.as_tensor(batch.table, device=self.device)
        heads = queries.unflatten(1, (attention.heads, -1)).transpose(0, 1)  # [heads, rows, size]
        mixed = torch.empty_like(heads)
        spans = batch.source_spans if attention.cross else batch.spans
        for first, rows, start, length in spans.tolist():
            keys, values = cache[:, table[start : start + length]].unbind(2)
            own, mask = heads[:, first : first + rows], self._mask(attention, rows, length)
            mixed[:, first : first + rows] = _mix(own, keys, values, mask, attention)
        return mixed.transpose(0, 1).flatten(1)

    def _mask(self, attention: Attention, rows: int, keys: int) -> Tensor:
        """What is added to a span's scores: [1, heads or 1, rows, keys]."""
        positions = torch.arange(keys, device=self.device)
        distance = positions - torch.arange(keys - rows, keys, device=self.device)[:, None]
        if attention.bias is None:
            mask = torch.zeros(1, rows, keys, device=self.device)
        else:
            reach = attention.bias.shape[1] // 2
            mask = attention.bias[:, distance.clamp(-reach, reach) + reach]
        if attention.causal:
            mask.masked_fill_(distance > 0, -torch.inf)
        if attention.window:
            mask.masked_fill_(distance <= -attention.window, -torch.inf)
        return mask[None].to(self.dtype)


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, attention: Attention
) -> Tensor:
    """One span's attention. The operands are [heads or KV heads, rows or keys, size]."""
    if not (cap := attention.softcap):
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=attention.scale, enable_gqa=True
        )[0]
    scores = queries.unflatten(0, (len(keys), -1)) @ keys[:, None].mT * attention.scale
    shares = ((scores.float() / cap).tanh() * cap + mask).softmax(-1).to(values.dtype)
    return torch.matmul(shares, values[:, None]).flatten(0, 1)
