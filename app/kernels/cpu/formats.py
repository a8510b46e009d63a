"""The weight formats of the CPU kernels. Each `Linear` names one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..matrices import INT4_BYTES, Int4, Matrix, hadamard, row_runs
from .instructions import Operation
from .nibbles import BLOCK_BYTES, CODE_BYTES, ROUNDED_BLOCK_BYTES
from .rotated import ROUNDED_BYTES, WEIGHT_OFFSET
from .target import BYTE_PRODUCTS, GROUP, PANEL
from .tiles import GROUP_BYTES


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """A layout of weights, with the two operations that multiply by it."""

    name: str
    pack: Callable[[Any], Tensor]  # a matrix, to [panels, groups or blocks, bytes]
    weight_bytes: float  # for each weight, scales included
    panel: int  # columns in one task of the product
    quantize: Operation  # rounds the activations
    quantized_width: Callable[[int], int]  # floats that a row then takes, for a number of groups
    multiply: Operation
    rotated: bool = False


def _pack_int8(matrix: Matrix, rotated: bool) -> Tensor:
    """Int8 in groups of 64, as [panels, groups, GROUP_BYTES], in the order that a tile reads."""
    outputs, inputs = matrix.shape
    panels, groups = -(-outputs // PANEL), -(-inputs // GROUP)
    packed = torch.empty(panels, groups, GROUP_BYTES, dtype=torch.int8)
    inverse = hadamard() / GROUP**0.5  # of the matrix of ones and minus ones
    run = torch.int32 if rotated else torch.int16  # the neighbours that one lane multiplies
    for rows in row_runs(matrix, PANEL):
        part, out = matrix[rows].to_dense(), packed[rows.start // PANEL : rows.stop // PANEL]
        part = pad(part.float(), (0, -inputs % GROUP, 0, -len(part) % PANEL))
        part = part.reshape(-1, PANEL, groups, GROUP).contiguous()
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


def _pack_int4(matrix: Int4) -> Tensor:
    """The same codes as [panels, blocks, BLOCK_BYTES], with their scales and offsets as float16."""
    outputs, blocks = matrix.scales.shape
    packed = torch.empty(-(-outputs // PANEL), blocks, BLOCK_BYTES, dtype=torch.int8)

    def in_panels(values: Tensor) -> Tensor:
        """[rows, blocks, n] as [panels, blocks, n * PANEL]."""
        values = pad(values, (0, 0, 0, 0, 0, -len(values) % PANEL))
        return values.view(-1, PANEL, *values.shape[1:]).permute(0, 2, 3, 1).flatten(2)

    for rows in row_runs(matrix, PANEL):
        part, out = matrix[rows], packed[rows.start // PANEL : rows.stop // PANEL]
        codes, lines = out.split(CODE_BYTES, dim=2)
        codes.view(torch.int32)[:] = in_panels(part.nibbles().contiguous().view(torch.int32))
        lines.view(torch.float16)[:] = in_panels(torch.stack([part.scales, part.offsets], dim=2))
    return packed


# Times int16 activations, with a scale for each row.
INT8 = WeightFormat(
    "int8",
    partial(_pack_int8, rotated=False),
    weight_bytes=1 + 2 / GROUP,
    panel=PANEL,
    quantize=Operation.QUANTIZE,
    quantized_width=lambda groups: groups * GROUP // 2 + 1,
    multiply=Operation.MATMUL,
)
# Times int8 activations, with a scale for each group. It pays where bytes multiply natively.
ROTATED = WeightFormat(
    "rotated int8",
    partial(_pack_int8, rotated=True),
    weight_bytes=1 + 2 / GROUP,
    panel=PANEL,
    quantize=Operation.QUANTIZE_ROTATED,
    quantized_width=lambda groups: groups * ROUNDED_BYTES // 4,
    multiply=Operation.MATMUL_ROTATED,
    rotated=True,
)
# Times int8 activations, with a scale for each block. Those are rounded two blocks at a time.
INT4 = WeightFormat(
    "int4",
    _pack_int4,
    weight_bytes=INT4_BYTES,
    panel=PANEL,
    quantize=Operation.QUANTIZE_BLOCKS,
    quantized_width=lambda blocks: (blocks + 1) * ROUNDED_BLOCK_BYTES // 4,
    multiply=Operation.MATMUL_INT4,
)
ROTATED_INT4 = replace(INT4, name="rotated int4", rotated=True)
FORMATS = {each.name: each for each in (INT8, ROTATED, INT4, ROTATED_INT4)}
FASTEST = ROTATED if BYTE_PRODUCTS else INT8  # of the 8-bit formats
