"""Packing: the planned work of many leases side by side, as the rows of one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..contracts import Ints
from ..kernels.interface import Batch
from ..models.network import Packed
from .paged import CellLease


class Layout(NamedTuple):
    """Where a step's results lie among the rows of its pass."""

    first_rows: list[int]  # of each lease
    output_rows: list[int]  # those whose logits choose a token


def _spans(spans: list[tuple[int, int, int, int]]) -> Ints:
    return np.array(spans, dtype=np.int32).reshape(-1, 4)


def pack(leases: Sequence[CellLease]) -> tuple[Packed, Layout]:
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
    embeddings = [
        (first, vectors)
        for lease, first in zip(leases, first_rows, strict=True)
        if (vectors := lease.planned_embeddings()) is not None
    ]
    variants = [
        (slice(first, first + lease.planned * lease.planned_rows), lease.variant)
        for lease, first in zip(leases, first_rows, strict=True)
        if lease.variant
    ]
    new = [lease for lease in leases if lease.pending_source]
    return Packed(ids, batch, embeddings, _sources(new) if new else None, variants), Layout(
        first_rows, outputs
    )


def _sources(leases: Sequence[CellLease]) -> Packed:
    ids: list[int] = []
    positions: list[int] = []
    spans = []
    for lease in leases:
        length = len(lease.pending_source)
        spans.append((len(ids), length, len(ids), length))
        ids += lease.pending_source
        positions += range(length)
    cells = np.concatenate([lease.source_cells for lease in leases])
    batch = Batch(np.array(positions, dtype=np.int32), cells, cells, _spans(spans), _spans([]))
    return Packed(ids, batch)
