"""Lays the planned work of many leases side by side, as the rows of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..contracts import Ints
from ..kernels.interface import Batch
from .paged import CellLease


@dataclass(frozen=True, slots=True)
class Packed:
    ids: list[int]
    batch: Batch
    first_rows: list[int]  # of each lease
    output_rows: list[int]  # those whose logits choose a token


def _spans(spans: list[tuple[int, int, int, int]]) -> Ints:
    return np.array(spans, dtype=np.int32).reshape(-1, 4)


def pack_rows(leases: Sequence[CellLease]) -> Packed:
    ids: list[int] = []
    positions: list[int] = []
    outputs: list[int] = []
    first_rows, cells, tables, spans, source_spans = [], [], [], [], []
    start = 0
    for lease in leases:
        first_rows.append(len(ids))
        count, length, chosen = lease.planned, lease.computed + lease.planned, lease.outputs
        if source := len(lease.source_cells):
            source_spans.append((len(ids), count * lease.planned_rows, start, source))
            tables.append(lease.source_cells)
            start += source
        for row in lease.planned_ids():
            spans.append((len(ids), count, start, length))
            ids += row
            positions += range(length - count, length)
            outputs += range(len(ids) - chosen, len(ids))
            start += length
        tables.append(lease.planned_table.ravel())
        cells.append(lease.planned_table[:, -count:].ravel())
    batch = Batch(
        np.array(positions, dtype=np.int32),
        np.concatenate(cells),
        np.concatenate(tables),
        _spans(spans),
        _spans(source_spans),
    )
    return Packed(ids, batch, first_rows, outputs)


def pack_sources(leases: Sequence[CellLease]) -> tuple[list[int], Batch]:
    ids: list[int] = []
    positions: list[int] = []
    spans = []
    for lease in leases:
        length = len(lease.pending_source)
        spans.append((len(ids), length, len(ids), length))
        ids += lease.pending_source
        positions += range(length)
    cells = np.concatenate([lease.source_cells for lease in leases])
    return ids, Batch(np.array(positions, dtype=np.int32), cells, cells, _spans(spans), _spans([]))
