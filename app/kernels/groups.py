"""The quantized weight formats of GPUs: each run of an output's inputs has its own scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .interface import Linear
from .low_bit import BLOCK, FITTED, LAYOUTS, Codes, Layout, LowBit, joined, lines
from .matrices import row_runs

INT8_GROUPS, INT4_BLOCKS, ROTATED_INT4_BLOCKS = "int8-groups", "int4-blocks", "rotated int4-blocks"
FP4, FP4_BLOCKS = LAYOUTS["MXFP4"], "fp4-blocks"
GROUP = 128
# For each weight.
INT8_BYTES, INT4_BYTES, FP4_BYTES = 1 + 4 / GROUP, FITTED.weight_bytes, 0.5 + 2 / BLOCK


def quantized(weight: Tensor, bias: Tensor | None) -> Linear:
    """A layer of int8 [outputs, groups * GROUP], with float32 scales [groups, outputs]."""
    groups = pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    rounded = groups.div_(scales[:, :, None]).round_().to(torch.int8).flatten(1)
    return Linear(rounded, bias, len(weight), weight.shape[1], INT8_GROUPS, scales.T.contiguous())


def stays_int4(layout: Layout | None) -> bool:
    """Whether it is MXFP4, or a scale and an offset for each block hold it. Others are widened."""
    return layout is not None and layout.bits == 4 and (layout == FP4 or not layout.table)


def repacked(matrix: LowBit, bias: Tensor | None, device: torch.device) -> Linear:
    """A layer of uint8 [outputs, blocks, BLOCK / 2], each block's first half in the low nibbles.

    Its float16 scales and then offsets are [blocks, 2, outputs]. MXFP4 has no offsets.
    """
    rows = joined([matrix[run].read() for run in row_runs(matrix, weights=1 << 25)])
    scales, offsets = lines(matrix.layout, rows)
    offsets, is_fp4 = (
        scales * -matrix.layout.zero if offsets is None else offsets,
        matrix.layout == FP4,
    )
    both = torch.stack([scales.T] if is_fp4 else [scales.T, offsets.T], 1)
    if matrix.gains is not None:
        both *= matrix.gains.to(both.device)
    low, high = rows.codes.unflatten(1, (-1, BLOCK)).chunk(2, dim=2)
    return Linear(
        (low | high << 4).contiguous().to(device),
        bias,
        *matrix.shape,
        FP4_BLOCKS if is_fp4 else ROTATED_INT4_BLOCKS if matrix.rotated else INT4_BLOCKS,
        both.half().contiguous().to(device),
        None if matrix.order is None else matrix.order.to(device),
    )


def dense_weight(layer: Linear) -> Tensor:
    """The [outputs, inputs] that a layer stands for, whether it is quantized or not."""
    if layer.scales is None:
        return layer.weight
    if layer.format == INT8_GROUPS:
        groups: Tensor = layer.weight.unflatten(1, (-1, GROUP))
        return (groups * layer.scales.T[:, :, None]).flatten(1)[:, : layer.inputs]
    codes = torch.cat([layer.weight & 15, layer.weight >> 4], dim=2).flatten(1)
    if layer.format == FP4_BLOCKS:
        values = torch.tensor(FP4.table, device=codes.device)[codes.int()]
        return values * layer.scales[:, 0].T.float().repeat_interleave(BLOCK, dim=1)
    rows = Codes(codes, *layer.scales.permute(1, 2, 0))
    rotated = layer.format == ROTATED_INT4_BLOCKS
    matrix = LowBit(FITTED, lambda _: rows, range(len(codes)), layer.inputs, layer.order, rotated)
    return matrix.to_dense()
