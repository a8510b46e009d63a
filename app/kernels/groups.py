"""The quantized weight formats of GPUs: each run of an output's inputs has its own scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .interface import Linear
from .matrices import Int4

INT8_GROUPS, INT4_BLOCKS, ROTATED_INT4_BLOCKS = "int8-groups", "int4-blocks", "rotated int4-blocks"
GROUP = 128
WEIGHT_BYTES = 1 + 4 / GROUP


def quantized(weight: Tensor, bias: Tensor | None) -> Linear:
    """A layer of int8 [outputs, groups * GROUP], with float32 scales [groups, outputs]."""
    groups = pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    rounded = groups.div_(scales[:, :, None]).round_().to(torch.int8).flatten(1)
    return Linear(rounded, bias, len(weight), weight.shape[1], INT8_GROUPS, scales.T.contiguous())


def repacked(matrix: Int4, bias: Tensor | None, device: torch.device) -> Linear:
    """A layer of `Int4.nibbles`, with float16 scales and then offsets as [blocks, 2, outputs]."""
    lines = torch.stack([matrix.scales.T, matrix.offsets.T], dim=1).half().contiguous()
    return Linear(
        matrix.nibbles().to(device),
        bias,
        *matrix.shape,
        ROTATED_INT4_BLOCKS if matrix.rotated else INT4_BLOCKS,
        lines.to(device),
        None if matrix.order is None else matrix.order.to(device),
    )


def dense_weight(layer: Linear) -> Tensor:
    """The [outputs, inputs] that a layer stands for, whether it is quantized or not."""
    if layer.scales is None:
        return layer.weight
    if layer.format == INT8_GROUPS:
        groups: Tensor = layer.weight.unflatten(1, (-1, GROUP))
        return (groups * layer.scales.T[:, :, None]).flatten(1)[:, : layer.inputs]
    codes = torch.cat([layer.weight & 15, layer.weight >> 4], dim=2)
    scales, offsets = layer.scales.float().permute(1, 2, 0)
    rotated = layer.format == ROTATED_INT4_BLOCKS
    return Int4(codes, scales, offsets, layer.inputs, layer.order, rotated).to_dense()
