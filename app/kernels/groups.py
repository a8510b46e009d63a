"""The int8 weight format of GPUs: each run of GROUP inputs of an output has its own scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .interface import Linear

INT8_GROUPS = "int8-groups"
GROUP = 128
WEIGHT_BYTES = 1 + 4 / GROUP


def quantized(weight: Tensor, bias: Tensor | None) -> Linear:
    """A layer of int8 [outputs, groups * GROUP], with float32 scales [groups, outputs]."""
    groups = pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    rounded = groups.div_(scales[:, :, None]).round_().to(torch.int8).flatten(1)
    return Linear(rounded, bias, len(weight), INT8_GROUPS, scales.T.contiguous())


def dense_weight(layer: Linear, inputs: int) -> Tensor:
    """The [outputs, inputs] that a layer stands for, whether it is quantized or not."""
    if layer.scales is None:
        return layer.weight
    groups: Tensor = layer.weight.unflatten(1, (-1, GROUP))
    return (groups * layer.scales.T[:, :, None]).flatten(1)[:, :inputs]
