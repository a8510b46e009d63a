"""Packing: the planned work of many leases side by side, as the rows of one forward pass."""

from collections.abc import Sequence
from dataclasses import replace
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


def pack(leases: Sequence[CellLease]) -> tuple[Packed, Layout]:
    ids: list[int] = []
    spans: list[int] = []
    source_spans: list[int] = []
    outputs: list[int] = []
    first_rows, tables, embeddings, variants, new = [], [], [], [], []
    start = 0
    for lease in leases:
        first_rows.append(first := len(ids))
        count, length = lease.planned, lease.computed + lease.planned
        if source := len(lease.source_cells):
            source_spans += first, count * lease.planned_rows, start, source
            tables.append(lease.source_cells)
            start += source
        tables.append(lease.planned_table.ravel())
        if count == 1 and lease.backlog == 1 and not lease.in_prompt:  # as most are, so in short
            for row in lease.rows:
                spans += len(ids), 1, start, length
                outputs.append(len(ids))
                ids.append(row.ids[-1])
                start += length
        else:
            for row_ids in lease.planned_ids():
                spans += len(ids), count, start, length
                ids += row_ids
                outputs += range(len(ids) - lease.outputs, len(ids))
                start += length
            if (vectors := lease.planned_embeddings()) is not None:
                embeddings.append((first, vectors))
            if lease.pending_source:
                new.append(lease)
        if lease.variant:
            variants.append((slice(first, len(ids)), lease.variant))
    batch = _with_adapters(_batch(np.concatenate(tables), spans, source_spans), leases, first_rows)
    packed = Packed(ids, batch, embeddings, _sources(new) if new else None, variants)
    return packed, Layout(first_rows, outputs)


def _sources(leases: Sequence[CellLease]) -> Packed:
    ids: list[int] = []
    spans: list[int] = []
    for lease in leases:
        length = len(lease.pending_source)
        spans += len(ids), length, len(ids), length
        ids += lease.pending_source
    batch = _batch(np.concatenate([lease.source_cells for lease in leases]), spans, [])
    return Packed(ids, _with_adapters(batch, leases, spans[::4]))


def _with_adapters(batch: Batch, leases: Sequence[CellLease], first_rows: list[int]) -> Batch:
    if not any(adapters := [lease.adapter for lease in leases]):
        return batch
    rows = np.diff([*first_rows, len(batch.positions)])
    return replace(batch, adapters=np.array(adapters, np.int32).repeat(rows))


def _batch(table: Ints, spans: list[int], source_spans: list[int]) -> Batch:
    """The batch whose rows are the last positions of these spans, which have four numbers each."""
    own, sources = (np.array(each, np.int32).reshape(-1, 4) for each in (spans, source_spans))
    first, rows, start, keys = own.T
    positions = (keys - rows - first).repeat(rows)
    positions += np.arange(len(positions), dtype=np.int32)
    return Batch(positions, table[start.repeat(rows) + positions], table, own, sources)
