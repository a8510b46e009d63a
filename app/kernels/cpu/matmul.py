"""Linear layers: int8 weights in groups of 64, times int16 activations scaled per row.

A matrix is stored as [panels, groups, GROUP_BYTES], in the order that a tile reads it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .instructions import Frame, Instruction, row_address
from .simd import floats_at, kernel, load, store
from .target import GROUP, LANES, PANEL, TILE_ROWS
from .tiles import GROUP_BYTES, weight_tile

WEIGHTS_AT_ONCE = 1 << 19  # bounds the float32 copies made while packing


def pack_weight(weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    panels, groups = -(-outputs // PANEL), -(-inputs // GROUP)
    packed = torch.empty(panels, groups, GROUP_BYTES, dtype=torch.int8)
    step = max(1, WEIGHTS_AT_ONCE // (PANEL * inputs))
    for part, out in zip(weight.split(step * PANEL), packed.split(step), strict=True):
        part = pad(part.float(), (0, -inputs % GROUP, 0, -len(part) % PANEL))
        part = part.reshape(-1, PANEL, groups, GROUP)
        scales = (part.abs().amax(-1, keepdim=True) / 127).clamp_(min=1e-30).bfloat16()
        whole = (part / scales.float()).round_().clamp_(-127, 127).to(torch.int8)
        # Two neighbouring weights move as one int16: [panel, group, pair, column].
        pairs = out.view(torch.int16).unflatten(2, (-1, PANEL))
        pairs[:, :, :-1] = whole.view(torch.int16).permute(0, 2, 3, 1)
        pairs[:, :, -1] = scales.view(torch.int16)[..., 0].transpose(1, 2)
    return packed


@kernel
def matmul(op: Instruction, frame: Frame, panel: int) -> None:
    """One panel of columns for every row. `op.size` counts groups, and `op.y` is the residual."""
    weights, column = op.weight + panel * op.size * GROUP_BYTES, panel * PANEL
    for first in range(0, frame.rows, TILE_ROWS):
        rows = min(TILE_ROWS, frame.rows - first)
        x, out = row_address(frame, op.x, first), row_address(frame, op.out, first)
        weight_tile(rows, x, op.x.stride, weights, op.size, out + 4 * column, op.out.stride)
        if op.bias or op.y.width:
            for row in range(first, first + rows):
                result = floats_at(row_address(frame, op.out, row))
                for i in range(column, column + PANEL, LANES):
                    part = load(result, i)
                    if op.bias:
                        part = part + load(floats_at(op.bias), i)
                    if op.y.width:
                        part = part + load(floats_at(row_address(frame, op.y, row)), i)
                    store(result, i, part)
