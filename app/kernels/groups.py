"""The quantized weight formats of GPUs: each run of an output's inputs has its own scale.

Codes are int32 [groups, outputs, words], so what a program reads of a GROUP of inputs is in one
piece. Each QUAD of words holds a run of codes: field n of half h of word w is its code 8n + 2w + h.
A word thus has just the codes that one thread gives a tensor core.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .interface import Linear
from .low_bit import BLOCK, LAYOUTS, Layout, LowBit, joined, lines
from .matrices import rotate, row_runs

INT8_GROUPS, INT4_BLOCKS, ROTATED_INT4_BLOCKS = "int8-groups", "int4-blocks", "rotated int4-blocks"
FP4, FP4_BLOCKS = LAYOUTS["MXFP4"], "fp4-blocks"
GROUP, QUAD = 128, 4
MIDDLE_CODE = 8
INT8_BYTES = 1 + 4 / GROUP  # for each weight


def _words(codes: Tensor, bits: int) -> Tensor:
    """From bytes [outputs, groups * GROUP]."""
    fields = codes.unflatten(1, (-1, 2, 8 // bits, 2 * QUAD))
    both = fields[:, :, :, 0] if bits == 8 else fields[:, :, :, 0] | fields[:, :, :, 1] << 4
    grouped = both.mT.reshape(len(codes), -1, GROUP * bits // 8)
    words: Tensor = grouped.transpose(0, 1).contiguous().view(torch.int32)
    return words


def _codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_words`."""
    both = words.view(torch.uint8).transpose(0, 1).unflatten(2, (-1, 2 * QUAD, 2)).mT
    return (both if bits == 8 else torch.stack([both & 15, both >> 4], dim=4)).flatten(1)


def quantized(weight: Tensor, bias: Tensor | None) -> Linear:
    """A layer of 8-bit codes, of which 128 is 0, with float32 scales [groups, outputs]."""
    groups = pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    words = _words(groups.div_(scales[:, :, None]).round_().add_(128).to(torch.uint8).flatten(1), 8)
    return Linear(words, bias, len(weight), weight.shape[1], INT8_GROUPS, scales.T.contiguous())


def stays_int4(layout: Layout | None) -> bool:
    """Whether it is MXFP4, or a scale and an offset for each block hold it. Others are widened."""
    return layout is not None and layout.bits == 4 and (layout == FP4 or not layout.table)


def int4_bytes(layout: Layout | None, dtype: torch.dtype) -> float:
    """For each weight."""
    return 0.5 + (1 if layout == FP4 else 2) * dtype.itemsize / BLOCK


def repacked(
    matrix: LowBit, bias: Tensor | None, device: torch.device, dtype: torch.dtype
) -> Linear:
    """A layer of 4-bit codes, with a line for each block: [groups, 2, outputs, GROUP / BLOCK].

    A line is a scale and then the value of MIDDLE_CODE, which is small, so that rounding it to the
    activations' `dtype` costs little. MXFP4 has only the scale.
    """
    layout = matrix.layout
    rows = joined([matrix[run].read() for run in row_runs(matrix, weights=1 << 25)])
    scales, offsets = lines(layout, rows)
    middles = scales * (MIDDLE_CODE - layout.zero) + (0 if offsets is None else offsets)
    both = torch.stack([scales] if layout == FP4 else [scales, middles]).to(device)
    if matrix.gains is not None:
        both *= matrix.gains.to(device)[:, None]
    missing = -rows.codes.shape[1] % GROUP
    both = pad(both.to(dtype), (0, missing // BLOCK)).unflatten(2, (-1, GROUP // BLOCK))
    return Linear(
        _words(pad(rows.codes.to(device), (0, missing)), 4),
        bias,
        *matrix.shape,
        FP4_BLOCKS if layout == FP4 else ROTATED_INT4_BLOCKS if matrix.rotated else INT4_BLOCKS,
        both.permute(2, 0, 1, 3).contiguous(),
        None if matrix.order is None else matrix.order.to(device),
    )


def dense_weight(layer: Linear) -> Tensor:
    """The [outputs, inputs] that a layer stands for, whether it is quantized or not."""
    if layer.scales is None:
        return layer.weight
    if layer.format == INT8_GROUPS:
        groups = _codes(layer.weight, 8).float().sub_(128).unflatten(1, (-1, GROUP))
        dense: Tensor = (groups * layer.scales.T[:, :, None]).flatten(1)
        return dense[:, : layer.inputs]
    codes = _codes(layer.weight, 4).unflatten(1, (-1, BLOCK))
    line = layer.scales.permute(1, 2, 0, 3).flatten(2).float()[..., None]
    if layer.format == FP4_BLOCKS:
        dense = torch.tensor(FP4.table, device=codes.device)[codes.int()] * line[0]
    else:
        dense = (codes.float() - MIDDLE_CODE) * line[0] + line[1]
    dense = rotate(dense.flatten(1)) if layer.format == ROTATED_INT4_BLOCKS else dense.flatten(1)
    return dense[:, : layer.inputs] if layer.order is None else dense[:, layer.order.argsort()]
