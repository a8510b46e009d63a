"""The weight formats of the CPU kernels. Each `Linear` names one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .emit import GROUP_BYTES
from .instructions import Operation
from .rotated import ROUNDED_BYTES, WEIGHT_OFFSET
from .target import BYTE_PRODUCTS, GROUP, PANEL

WEIGHTS_AT_ONCE = 1 << 19  # bounds the float32 copies made while packing


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """A layout of weights, with the two operations that multiply by it."""

    name: str
    pack: Callable[[Tensor], Tensor]  # to [panels, groups, bytes]
    weight_bytes: float  # for each weight, scales included
    panel: int  # columns in one task of the product
    quantize: Operation  # rounds the activations
    quantized_width: Callable[[int], int]  # floats that a row then takes, for a number of groups
    multiply: Operation


def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def _pack(weight: Tensor, rotated: bool) -> Tensor:
    """Int8 in groups of 64, as [panels, groups, GROUP_BYTES], in the order that a tile reads."""
    outputs, inputs = weight.shape
    panels, groups = -(-outputs // PANEL), -(-inputs // GROUP)
    packed = torch.empty(panels, groups, GROUP_BYTES, dtype=torch.int8)
    step, inverse = max(1, WEIGHTS_AT_ONCE // (PANEL * inputs)), _hadamard() / GROUP
    run = torch.int32 if rotated else torch.int16  # the neighbours that one lane multiplies
    for part, out in zip(weight.split(step * PANEL), packed.split(step), strict=True):
        part = pad(part.float(), (0, -inputs % GROUP, 0, -len(part) % PANEL))
        part = part.reshape(-1, PANEL, groups, GROUP)
        if rotated:
            part = part @ inverse
        scales = (part.abs().amax(-1, keepdim=True) / 127).clamp_(min=1e-30).bfloat16()
        whole = (part / scales.float()).round_().clamp_(-127, 127).to(torch.int8)
        if rotated:
            whole = whole.view(torch.uint8).add_(WEIGHT_OFFSET)
        runs, ends = out.split(PANEL * GROUP, dim=2)
        runs.view(run).unflatten(2, (-1, PANEL))[:] = whole.view(run).permute(0, 2, 3, 1)
        ends.view(torch.bfloat16)[:] = scales[..., 0].transpose(1, 2)
    return packed


# Times int16 activations, with a scale for each row.
INT8 = WeightFormat(
    "int8",
    partial(_pack, rotated=False),
    weight_bytes=1 + 2 / GROUP,
    panel=PANEL,
    quantize=Operation.QUANTIZE,
    quantized_width=lambda groups: groups * GROUP // 2 + 1,
    multiply=Operation.MATMUL,
)
# Times int8 activations, with a scale for each group. It pays where bytes multiply natively.
ROTATED = WeightFormat(
    "rotated int8",
    partial(_pack, rotated=True),
    weight_bytes=1 + 2 / GROUP,
    panel=PANEL,
    quantize=Operation.QUANTIZE_ROTATED,
    quantized_width=lambda groups: groups * ROUNDED_BYTES // 4,
    multiply=Operation.MATMUL_ROTATED,
)
FORMATS = {each.name: each for each in (INT8, ROTATED)}
FASTEST = ROTATED if BYTE_PRODUCTS else INT8
