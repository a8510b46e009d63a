"""Turns named weights into the parts of a network, one tensor at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedModelError
from ..kernels.interface import ActivationName, Kernels, Linear
from .weights import Weights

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


def require_family(config: Any, families: tuple[str, ...]) -> None:
    if config.model_type not in families:
        raise UnsupportedModelError(
            f"model_type {config.model_type!r} is not one of {', '.join(families)}"
        )
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("quantization_config is not implemented")


@dataclass(frozen=True, slots=True)
class Loader:
    weights: Weights
    kernels: Kernels

    def linear(self, prefix: str, inputs: int, bias: bool = False, **outputs: int) -> Linear:
        """One layer that does the work of those named, side by side, with these output widths."""

        def joined(suffix: str, *shape: int) -> Tensor:
            parts = [
                self.weights.take(f"{prefix}.{name}.{suffix}", width, *shape)
                for name, width in outputs.items()
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return self.kernels.pack(joined("weight", inputs), joined("bias") if bias else None)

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
