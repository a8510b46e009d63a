"""The kernels in plain torch: the oracle for the others, and the unquantized CPU path."""

from collections.abc import Callable, Mapping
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
    Matrix,
    Norm,
    Rotary,
)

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
        name = str(dtype).removeprefix("torch.")
        self.description = f"{'int8 with ' * int8}{name} on {self.device}"

    def pack(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        if not self.int8:
            return self.pack_head(matrix, bias)
        weight = matrix.to_dense().to(self.device, copy=True)
        return groups.quantized(weight, None if bias is None else self._placed(bias))

    def pack_head(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        weight = self._placed(matrix.to_dense())
        return Linear(weight, None if bias is None else self._placed(bias), len(weight))

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)

    def new_cache(self, cells: int, attention: Attention) -> Cache:
        shape = (attention.kv_heads, cells, 2, attention.head_size)
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        y = functional.linear(x, groups.dense_weight(layer, x.shape[1]).to(x.dtype), layer.bias)
        return y if residual is None else y.add_(residual)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        y = x.unflatten(1, norm.scale.shape).float()
        if norm.centered:
            y = y - y.mean(-1, keepdim=True)
        y = functional.rms_norm(y, y.shape[-1:], eps=norm.epsilon) * norm.scale
        return (y if norm.bias is None else y + norm.bias).flatten(1).to(self.dtype)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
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
            mixed[:, first : first + rows] = functional.scaled_dot_product_attention(
                heads[None, :, first : first + rows],
                keys[None],
                values[None],
                attn_mask=self._mask(attention, rows, length),
                scale=attention.scale,
                enable_gqa=True,
            )[0]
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
