"""The int8 product as a torch module, for small models that run beside the engine."""

import threading

import numba
import numpy as np
import torch
from torch import Tensor

from ..interface import Batch
from .recorder import CpuKernels

ROWS_AT_ONCE = 128  # each layer keeps working memory for so many
_NOTHING = np.empty((0, 4), np.int32)
_NO_ATTENTION = Batch(*[_NOTHING] * 5)


class Int8Linear(torch.nn.Module):
    """A linear layer that any thread may call. It runs on that thread alone."""

    def __init__(self, layer: torch.nn.Linear, kernels: CpuKernels) -> None:
        super().__init__()
        bias = None if layer.bias is None else layer.bias.detach()
        packed = kernels.pack(layer.weight.detach(), bias)
        self._product = kernels.capture(lambda x, _: kernels.linear(x, packed))
        self._product(torch.zeros(1, layer.in_features), _NO_ATTENTION)  # records it
        self._outputs, self._working = layer.out_features, threading.Lock()

    def forward(self, x: Tensor) -> Tensor:
        numba.set_num_threads(1)  # for this thread; a second pool would slow the engine's
        rows = x.reshape(-1, x.shape[-1])
        y = rows.new_empty(len(rows), self._outputs)
        with self._working:
            for start in range(0, len(rows), ROWS_AT_ONCE):
                part = slice(start, start + ROWS_AT_ONCE)
                y[part] = self._product(rows[part], _NO_ATTENTION)
        return y.view(*x.shape[:-1], -1)


def quantize_linears(model: torch.nn.Module) -> None:
    """Swap a float32 model's linear layers, unless Numba cannot serve two threads at once.

    Numba is left with one thread for the caller, which must therefore not be the engine's.
    """
    kernels = CpuKernels(threads=1)
    if numba.threading_layer() == "workqueue":
        return
    for parent in [*model.modules()]:
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                setattr(parent, name, Int8Linear(layer, kernels))
