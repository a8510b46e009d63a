"""The loader, which turns named weights into the parts of a network, one tensor at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedModelError
from ..kernels.interface import ActivationName, Kernels, Linear, Matrix, Stacked
from .sources import Weights

_ACTIVATIONS: Mapping[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_named(name: str) -> ActivationName:
    if name not in _ACTIVATIONS:
        raise UnsupportedModelError(f"the activation {name!r} is not implemented")
    return _ACTIVATIONS[name]


def head_size(config: Any) -> int:
    size: int = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return size


def require_model_type(config: Any, model_types: tuple[str, ...]) -> None:
    if config.model_type not in model_types:
        raise UnsupportedModelError(
            f"model_type {config.model_type!r} is not one of {', '.join(model_types)}"
        )
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("quantization_config is not implemented")


@dataclass(frozen=True, slots=True)
class Loader:
    """A source of weights, and the kernels that are to run them."""

    weights: Weights
    kernels: Kernels

    def linear(self, prefix: str, inputs: int, bias: bool = False, **outputs: int) -> Linear:
        """One layer that does the work of those named, side by side, with these output widths."""
        weights, widths = self.weights, {f"{prefix}.{name}": n for name, n in outputs.items()}
        parts = [weights.matrix(f"{name}.weight", n, inputs) for name, n in widths.items()]
        biases = [weights.take(f"{name}.bias", n) for name, n in widths.items() if bias]
        matrix: Matrix = parts[0] if len(parts) == 1 else Stacked(parts)
        return self.kernels.pack(matrix, torch.cat(biases) if bias else None)

    def row(self, name: str, width: int) -> Tensor:
        """A vector, as float32 [1, width]."""
        return self.placed(self.weights.take(name, width)[None])

    def table(self, name: str, *shape: int) -> Tensor:
        """A lookup table, in whichever is smaller of its own type and the activations'."""
        table = self.weights.take(name, *shape)
        dtype = min(table.dtype, self.kernels.dtype, key=lambda kind: kind.itemsize)
        return table.to(self.kernels.device, dtype, copy=True)

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.kernels.device, torch.float32, copy=True)
