"""BERT's layers in int8, for the small encoders that run beside the engine."""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output

from ..kernels.cpu.recorder import CpuKernels
from ..kernels.interface import Activation, Attention, Batch, Linear, Norm

MOST_ROWS = 512  # in one pass, and so in one text
_GELU = Activation("gelu", gated=False)


class Int8Layers(torch.nn.Module):
    """A stand-in for a BERT's `encoder`. Any thread may call it, and it runs on that one alone."""

    def __init__(self, model: Any, kernels: CpuKernels) -> None:
        super().__init__()
        heads, width = model.config.num_attention_heads, model.config.hidden_size
        size = width // heads
        self._kernels, self._working = kernels, threading.Lock()
        self._attention = Attention(heads, heads, size, size**-0.5, causal=False)
        self._cache = kernels.new_cache(MOST_ROWS, self._attention)  # for one layer at a time
        self._layers = [self._layer(each) for each in model.encoder.layer]
        self._pass = kernels.capture(self._all_layers)
        self.calling = threading.local()  # has the `lengths` of the thread's right-padded texts

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        numba.set_num_threads(1)  # for this thread; a second pool would slow the engine's
        lengths = self.calling.lengths
        real = torch.arange(hidden.shape[1]) < torch.tensor(lengths)[:, None]
        rows, first = hidden[real], 0
        for batch in _batches(lengths):
            part = rows[first : (first := first + len(batch.cells))]
            with self._working:
                part[:] = self._pass(part, batch)
        return Output(last_hidden_state=hidden.masked_scatter(real[..., None], rows))

    def _all_layers(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self._layers:
            x = layer(x, batch)
        return x

    def _layer(self, layer: Any) -> Callable[[Tensor, Batch], Tensor]:
        kernels, own, mixed = self._kernels, layer.attention.self, layer.attention.output
        qkv, out = self._packed(own.query, own.key, own.value), self._packed(mixed.dense)
        up, down = self._packed(layer.intermediate.dense), self._packed(layer.output.dense)
        first_norm, last_norm = _norm(mixed.LayerNorm), _norm(layer.output.LayerNorm)
        width = out.outputs

        def run(x: Tensor, batch: Batch) -> Tensor:
            y = kernels.linear(x, qkv)
            kernels.store(y[:, width : 2 * width], y[:, 2 * width :], self._cache, batch)
            y = kernels.attend(y[:, :width], self._cache, self._attention, batch)
            x = kernels.norm(kernels.linear(y, out, residual=x), first_norm)
            y = kernels.activate(kernels.linear(x, up), _GELU)
            return kernels.norm(kernels.linear(y, down, residual=x), last_norm)

        return run

    def _packed(self, *layers: Any) -> Linear:
        weight = torch.cat([each.weight.detach() for each in layers])
        return self._kernels.pack(weight, torch.cat([each.bias.detach() for each in layers]))


def swap_layers(model: Any) -> Int8Layers | None:
    """Give a float32 BERT or RoBERTa int8 layers, unless Numba cannot serve two threads at once.

    Numba is left with one thread for the caller, which must therefore not be the engine's.
    """
    config, kernels = model.config, CpuKernels(threads=1)
    usual = (
        config.model_type in ("bert", "roberta", "xlm-roberta")
        and config.hidden_act == "gelu"
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
        and not config.is_decoder
    )
    if not usual or numba.threading_layer() == "workqueue":
        return None
    model.encoder = layers = Int8Layers(model, kernels)
    return layers


def _norm(layer: Any) -> Norm:
    return Norm(layer.weight.detach()[None], layer.eps, layer.bias.detach()[None], centered=True)


def _batches(lengths: Sequence[int]) -> Iterator[Batch]:
    """Passes over consecutive texts, each of which reads its own rows' cells."""
    while lengths:
        ends = [end for end in accumulate(lengths) if end <= MOST_ROWS]
        spans = np.array(
            [(end - n, n) * 2 for end, n in zip(ends, lengths, strict=False)], np.int32
        )
        cells, lengths = np.arange(ends[-1], dtype=np.int32), lengths[len(ends) :]
        yield Batch(cells, cells, cells, spans, spans[:0])
