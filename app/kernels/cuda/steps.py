"""Passes as CUDA graphs: one for each of a few sizes, whatever mix of jobs fills its rows.

A batch goes to the device as one array of integers, whose layout depends on the pass's size alone.
Attention reads flat lists of *tiles*, each the work of one program for each head. A span of many
rows is cut into tall tiles of rows. Each row of any other span is cut into *parts* of its keys,
so that one long history keeps a whole GPU busy. Unused tiles are zeros, which have no rows.
"""

import gc
import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...contracts import Ints
from ...errors import StartupError
from ..interface import Batch, Forward, StepBounds
from ..recurrent import StateField
from ..transfers import ALIGNMENT, Transfers, Upload

SHORT_ROWS = 16  # a span of no more than these has its keys split
TALL_ROWS = 64
PART_KEYS = 128  # fewer are not worth a program
MOST_PARTS = 32  # of one row
SPARE_PARTS = 64  # beyond one a row; times 8 KV heads, four programs for each of an H100's cores
NO_CELL = -1  # of a row that only pads
# A tile: first row, rows, start in the table, keys, first position, part, parts, and a spare.
TILE_FIELDS = 8
_NO_SPANS = np.empty((0, 4), np.int32)

# A larger pass keeps a GPU busy for longer than Python takes to launch it.
SIZES = (
    1,
    2,
    4,
    8,
    *range(16, 64, 8),
    *range(64, 128, 16),
    *range(128, 256, 32),
    *range(256, 513, 64),
)


class Tiles(NamedTuple):
    """The attention of one kind of span. Each is an array on the host, a tensor on the device."""

    short: Any  # [tiles, TILE_FIELDS]
    tall: Any
    joins: Any  # [joins, 3]: a row of several parts, its first short tile, and how many it has


@dataclass(frozen=True, slots=True)
class TiledBatch(Batch):
    """A batch as views of its one array. The tiles take the place of the spans."""

    tiles: Tiles
    source_tiles: Tiles


@cache
def _sections(size: int) -> tuple[list[tuple[slice, tuple[int, ...]]], int]:
    """Each section's place and shape, and where the table starts."""
    short = min(size * MOST_PARTS, size + SPARE_PARTS)
    joins = min(size, SPARE_PARTS)  # each takes a spare part
    tiles = [(short, TILE_FIELDS), (size // (SHORT_ROWS + 1), TILE_FIELDS), (joins, 3)]
    shapes: list[tuple[int, ...]] = [*[(size,)] * 4, (size, 2), (size, len(StateField))]
    shapes += [*tiles, *tiles]
    sections, start = [], 0
    for shape in shapes:
        sections.append((slice(start, end := start + math.prod(shape)), shape))
        start = end + -end % (ALIGNMENT // 4)
    return sections, start


def header_length(size: int) -> int:
    """How many integers come before the table."""
    return _sections(size)[1]


def views(numbers: Any, size: int) -> TiledBatch:
    sections, start = _sections(size)
    positions, cells, adapters, ahead, windows, states, *tiles = [
        numbers[place].reshape(shape) for place, shape in sections
    ]
    own, source = Tiles(*tiles[:3]), Tiles(*tiles[3:])
    arrays = positions, cells, numbers[start:], _NO_SPANS, _NO_SPANS, own, source
    return TiledBatch(*arrays, adapters=adapters, ahead=ahead, windows=windows, states=states)


def laid_out(batch: Batch, size: int) -> Ints:
    """The numbers of a batch that is padded to `size` rows."""
    numbers = np.concatenate([np.zeros(header_length(size), np.int32), batch.table], dtype=np.int32)
    target: Any = views(numbers, size)
    rows = len(batch.positions)
    target.positions[:rows] = batch.positions
    target.cells[:rows], target.cells[rows:] = batch.cells, NO_CELL
    if batch.adapters is not None:
        target.adapters[:rows] = batch.adapters
    if batch.ahead is not None:
        target.ahead[:rows] = batch.ahead
    if batch.states is not None:
        target.states[:rows] = batch.states
    target.windows[:, 0] = target.cells
    if batch.windows is not None:
        target.windows[:rows] = batch.windows
    elif len(batch.spans):
        target.windows[:rows, 1] = batch.spans[:, 2].repeat(batch.spans[:, 1])
    for spans, tiles in ((batch.spans, target.tiles), (batch.source_spans, target.source_tiles)):
        if len(spans) and (tall := spans[:, 1] > SHORT_ROWS).any():
            cut, spans = _cut(spans[tall], TALL_ROWS), spans[~tall]
            tiles.tall[: len(cut)] = cut
        if len(spans):
            _split_keys(_cut(spans, 1), tiles)
    return numbers


def _repeated(rows: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Each row that many times, and each copy's number among them."""
    copies = rows.repeat(counts, axis=0)
    return copies, np.arange(len(copies), dtype=np.int32) - (counts.cumsum() - counts).repeat(
        counts
    )


def _cut(spans: Ints, height: int) -> Ints:
    """Tiles of at most that many rows, each with all of its span's keys."""
    copies, number = _repeated(spans, -(-spans[:, 1] // height))
    (first, rows, start, keys), before = copies.T, number * height
    tiles = np.zeros((len(copies), TILE_FIELDS), np.int32)
    tiles[:, 0], tiles[:, 1] = first + before, np.minimum(rows - before, height)
    tiles[:, 2], tiles[:, 3], tiles[:, 4], tiles[:, 6] = start, keys, keys - rows + before, 1
    return tiles


def _split_keys(rows: Ints, tiles: Tiles) -> None:
    """Give each one-row tile parts of about one length, so that no program outlasts the rest."""
    keys = rows[:, 3]
    length = max(PART_KEYS, -(-int(keys.sum()) // SPARE_PARTS))
    rows[:, 6] = counts = np.minimum(-(-keys // length), MOST_PARTS)
    copies, number = _repeated(rows, counts)
    copies[:, 5] = number
    tiles.short[: len(copies)] = copies
    joins = np.stack([rows[:, 0], counts.cumsum() - counts, counts], axis=1)[counts > 1]
    tiles.joins[: len(joins)] = joins


@dataclass(frozen=True, slots=True)
class StagedBatch(Batch):
    """A batch with its numbers on their way to the device."""

    size: int  # its rows, and those that pad it
    numbers: Upload


def staged(batch: Batch, transfers: Transfers, padded: bool) -> StagedBatch:
    rows = len(batch.positions)
    size = SIZES[bisect_left(SIZES, rows)] if padded and rows <= SIZES[-1] else rows
    arrays = (batch.positions, batch.cells, batch.table, batch.spans, batch.source_spans)
    return StagedBatch(*arrays, size, transfers.put(laid_out(batch, size)))


def run_eagerly(forward: Forward, x: Tensor, batch: Batch) -> Tensor:
    """Run a pass on a staged batch, without a graph."""
    assert isinstance(batch, StagedBatch)
    return forward(x, views(batch.numbers.tensor, batch.size))


class Steps:
    """A pass that takes staged batches. It has compiled and captured all that it ever will."""

    def __init__(self, forward: Forward, blank: Tensor, bounds: StepBounds, graphs: bool) -> None:
        """`blank` is one row of the pass's input."""
        self._forward = forward
        sizes = SIZES[: bisect_left(SIZES, bounds.rows) + 1]
        # A graph reads these two at the addresses that they had when it was captured.
        self._inputs = blank.new_zeros((sizes[-1], blank.shape[1]))
        length = header_length(sizes[-1]) + (bounds.table if graphs else 1)
        self._numbers = blank.new_empty(length, dtype=torch.int32)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        gc.collect()  # a discarded graph that was freed during a capture would spoil it
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):  # the smaller ones then fit in the memory of the first
            x, batch = self._inputs[:size].zero_(), views(self._numbers.zero_(), size)
            batch.cells[:] = batch.cells_for(windowed=True)[:] = NO_CELL
            forward(x, batch)  # compiles, which a capture cannot
            if not graphs:
                continue
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    self._graphs[size] = graph, forward(x, batch)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # the stream is now broken, so there is no going on
                reason = str(error).partition("\n")[0]
                raise StartupError(
                    f"a CUDA graph could not be captured ({reason}); ENFORCE_EAGER needs none"
                ) from error

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert isinstance(batch, StagedBatch)
        if batch.size not in self._graphs:
            return run_eagerly(self._forward, x, batch)
        numbers, rows = batch.numbers.tensor, len(x)
        graph, result = self._graphs[batch.size]
        # The rows that pad hold leftovers, but no tile covers them and they have no cell.
        self._numbers[: len(numbers)], self._inputs[:rows] = numbers, x
        graph.replay()
        return result[:rows]
