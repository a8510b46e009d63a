"""Inputs on which any kernels can be compared with the reference."""

import numpy as np
import torch

from tokenmill.kernels.interface import Batch, LoraUpdate
from tokenmill.kernels.matrices import Int4


def ints(values):
    return np.array(values, dtype=np.int32)


def rows_only(rows):
    nothing = ints([]).reshape(0, 4)
    return Batch(ints(range(rows)), ints(range(rows)), ints([]), nothing, nothing)


def int4_matrix(outputs, blocks, kind):
    """Random 4-bit weights, which are "plain", "rotated" or "reordered"."""
    blocks += blocks % 2 * (kind == "rotated")
    codes = torch.randint(16, (outputs, blocks, 32), dtype=torch.uint8)
    scales, offsets = (torch.randn(2, outputs, blocks) / 16).half().float()
    scales[0, 0] = 2.0**-20  # which float16 holds only as a subnormal
    order = torch.randperm(32 * blocks).int() if kind == "reordered" else None
    inputs = 32 * blocks - 7 * (kind == "rotated")
    return Int4(codes, scales, offsets, inputs, order, kind == "rotated")


def random_updates(inputs, widths, ranks):
    """For each adapter, an update of its rank to every other one of a layer's parts."""
    columns = np.cumsum([0, *widths]).tolist()
    return [
        [
            LoraUpdate(
                torch.randn(rank, inputs) / inputs**0.5,
                torch.randn(width, rank) / rank**0.5,
                column,
            )
            for width, column in [*zip(widths, columns, strict=False)][number % 2 :: 2]
        ]
        for number, rank in enumerate(ranks)
    ]


def with_updates(y, x, adapters, updates):
    """What adapters make of a layer's output, one row and one update at a time."""
    y = y.clone()
    for row, adapter in enumerate(adapters):
        for each in updates[adapter - 1] if adapter else ():
            y[row, each.column : each.column + len(each.up)] += each.up @ (each.down @ x[row])
    return y


def batch_of(shapes):
    """Spans of the given (rows, keys) over scattered cells. Their last keys are the new ones."""
    table = ints(np.random.default_rng(0).permutation(sum(keys for _, keys in shapes)))
    spans, positions, cells, start = [], [], [], 0
    for rows, keys in shapes:
        spans.append((len(cells), rows, start, keys))
        positions += range(keys - rows, keys)
        start += keys
        cells += table[start - rows : start].tolist()
    return Batch(ints(positions), ints(cells), table, ints(spans), ints(spans))


def attend(kernels, attention, shapes, seed=0):
    """Fill scattered cells, then attend from spans of the given (rows, keys)."""
    generator = torch.Generator().manual_seed(seed)
    total = sum(keys for _, keys in shapes)
    table = ints(torch.randperm(total + 5, generator=generator)[:total].tolist())
    width = attention.kv_heads * attention.head_size
    cache = kernels.new_cache(total + 5, attention)

    def store(x, batch):
        kernels.store(x[:, :width], x[:, width:], cache, batch)
        return x

    def random(*shape):
        return torch.randn(*shape, generator=generator).to(kernels.device, kernels.dtype)

    nothing = ints([]).reshape(0, 4)
    kernels.capture(store)(random(total, 2 * width), Batch(table, table, table, nothing, nothing))
    spans, first, start = [], 0, 0
    for rows, keys in shapes:
        spans.append((first, rows, start, keys))
        first, start = first + rows, start + keys
    batch = Batch(ints(range(first)), ints(range(first)), table, ints(spans), ints(spans))
    forward = kernels.capture(lambda x, batch: kernels.attend(x, cache, attention, batch))
    return forward(random(first, attention.heads * attention.head_size), batch).float().cpu()
