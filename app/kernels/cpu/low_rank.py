"""LoRA updates: each row is multiplied by its adapter's A and then B, and added to the output.

A task is one tile of rows that share an adapter, wherever they lie in the batch. Both matrices
are int8, times int16 activations.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...contracts import Ints
from ..interface import LoraUpdate, LowRank
from .formats import INT8
from .instructions import Frame, Instruction, round_up, row_address
from .rows import to_shorts
from .simd import floats_at, ints_at, load, longs_at, store
from .target import GROUP, LANES, PANEL, TILE_ROWS
from .tiles import GROUP_BYTES, multiply_panel, update_tile

TILE_FIELDS = 2 + TILE_ROWS  # the adapter, the number of rows, and each row
# An adapter's record is int64: the address of its stacked A, that matrix's rows, and its number of
# updates. Then, for each update, the address of B, its first rank, ranks, first column and panels.
_HEAD, _UPDATE = 3, 5


def pack_updates(adapters: Sequence[Sequence[LoraUpdate]]) -> LowRank:
    """`down` has the address of each adapter's record, or 0. The base model is adapter 0."""
    addresses, kept, widest = [0], list[Tensor](), 0
    for updates in adapters:
        if not updates:
            addresses.append(0)
            continue
        down = torch.cat([update.down for update in updates])
        tensors, fields, first = [INT8.pack([down])], list[int](), 0
        for update in updates:
            tensors.append(up := _pack_up(update))
            rank, column = len(update.down), update.column // PANEL * PANEL
            fields += up.data_ptr(), first, rank, column, len(up)
            first += rank
        record = torch.tensor([tensors[0].data_ptr(), len(down), len(updates), *fields])
        addresses.append(record.data_ptr())
        kept += record, *tensors
        widest = max(widest, len(down))
    return LowRank(torch.tensor(addresses), kept, widest)


def _pack_up(update: LoraUpdate) -> Tensor:
    """B as panels of the layer's output: int8 [pairs, PANEL, 2], then PANEL float scales."""
    (outputs, rank), before = update.up.shape, update.column % PANEL
    up = pad(update.up.float(), (0, rank % 2, before, -(before + outputs) % PANEL))
    scales = (up.abs().amax(1, keepdim=True) / 127).clamp_(min=1e-30)
    whole = (up / scales).round_().to(torch.int8).view(-1, PANEL, up.shape[1] // 2, 2)
    return torch.cat([whole.transpose(1, 2).flatten(1), scales.view(-1, PANEL).view(torch.int8)], 1)


def adapter_tiles(adapters: Ints) -> Ints:
    """[tiles, TILE_FIELDS], for the rows that have an adapter."""
    rows_of: dict[int, list[int]] = {}
    for row, adapter in enumerate(adapters.tolist()):
        rows_of.setdefault(adapter, []).append(row)
    tiles = [
        [adapter, len(part), *part, *[0] * (TILE_ROWS - len(part))]
        for adapter, rows in rows_of.items()
        if adapter
        for part in (rows[first : first + TILE_ROWS] for first in range(0, len(rows), TILE_ROWS))
    ]
    return np.array(tiles, np.int32)


def low_rank_scratch_bytes(inputs: int, ranks: int) -> int:
    """A bound on what `add_low_rank` lays out for one thread, in whole cache lines."""
    return (TILE_ROWS * (2 * inputs + 6 * ranks + 1024) // 64 + 1) * 64


def add_low_rank(op: Instruction, frame: Frame, task: int) -> None:
    """Add to `op.y` the updates of one tile of `op.x`."""
    tile = ints_at(frame.adapter_tiles + 4 * TILE_FIELDS * task)
    address = longs_at(op.weight)[tile[0]]
    if not address:
        return
    record, rows, inputs = longs_at(address), tile[1], round_up(op.x.width, GROUP)
    ranks = round_up(record[1], PANEL)
    x_stride, low_stride, short_stride = 2 * inputs + 64, 4 * ranks + 64, 2 * ranks + 64
    scratch = frame.scratch
    low = scratch + TILE_ROWS * x_stride
    shorts = low + TILE_ROWS * low_stride
    result = shorts + TILE_ROWS * short_stride

    for row in range(rows):
        source, target = row_address(frame, op.x, tile[2 + row]), scratch + row * x_stride
        floats_at(target + 2 * inputs)[0] = to_shorts(
            source, op.x.width, target, inputs, np.bool_(False)
        )
    for rank in range(0, ranks, PANEL):
        down = record[0] + rank // PANEL * (inputs // GROUP) * GROUP_BYTES
        multiply_panel(
            op.product, rows, scratch, x_stride, down, inputs // GROUP, low + 4 * rank, low_stride
        )

    for at in range(_HEAD, _HEAD + _UPDATE * record[2], _UPDATE):
        first, count, pairs = record[at + 1], record[at + 2], (record[at + 2] + 1) // 2
        for row in range(rows):
            source, target = low + row * low_stride + 4 * first, shorts + row * short_stride
            step = to_shorts(source, count, target, 2 * pairs, np.bool_(True))
            floats_at(target + 4 * pairs)[0] = step
        for panel in range(record[at + 4]):
            up = record[at] + panel * PANEL * (2 * pairs + 4)
            update_tile(rows, shorts, short_stride, up, pairs, result, 4 * PANEL)
            for row in range(rows):
                column = record[at + 3] + panel * PANEL
                y = floats_at(row_address(frame, op.y, tile[2 + row]) + 4 * column)
                for i in range(0, PANEL, LANES):
                    store(y, i, load(y, i) + load(floats_at(result), row * PANEL + i))
