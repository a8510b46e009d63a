"""Inputs on which any kernels can be compared with the reference."""

from dataclasses import replace

import numpy as np
import torch

from tokenmill.kernels.interface import Activation, Batch, Experts, LoraUpdate, Router
from tokenmill.kernels.low_bit import LAYOUTS, Codes, LowBit
from tokenmill.kernels.recurrent import NO_STATE, Convolution, Recurrence


def ints(values):
    return np.array(values, dtype=np.int32)


def rows_only(rows):
    nothing = ints([]).reshape(0, 4)
    return Batch(ints(range(rows)), ints(range(rows)), ints([]), nothing, nothing)


def low_bit_matrix(outputs, groups, kind="plain", layout="Q4_1", extreme=False):
    """Random weights near 1: "plain", "rotated", "reordered", "scaled" or "MXFP4"."""
    layout, rotated = LAYOUTS[kind if kind == "MXFP4" else layout], kind == "rotated"
    groups += groups % 2 * rotated
    inputs = groups * layout.group

    def small(count, low, high):
        return torch.randint(low, high, (outputs, count)).to(torch.uint8)

    ranges = {"int8": (-128, 128), "uint6": (0, 64), "e8m0": (122, 127), "e4m3": (0, 50)}
    multiples = small(inputs // layout.span, *ranges[layout.multiple]) if layout.multiple else None
    step = 2**-layout.bits / (8 if layout.table else 1) / (32 if layout.multiple else 1)
    scales, offsets = (torch.randn(2, outputs, groups) * step).half()
    offsets = offsets if layout.multiple else (offsets - 7.5 * scales).half()
    scales[0, 0] = 2.0**-20  # which float16 holds only as a subnormal
    fields = (
        small(inputs, 0, 2**layout.bits),
        scales if layout.has_scales else None,
        offsets if layout.has_offsets else None,
        multiples,
        small(inputs // 32, 0, 64) if layout.multiple == "uint6" else None,
    )
    if extreme:  # a row of the largest values, whose sums must not overflow
        values = layout.table or range(2**layout.bits)
        fields[0][-1], fields[0][0] = values.index(max(values)), values.index(min(values))
    return LowBit(
        layout,
        lambda rows: Codes(*(None if each is None else each[rows] for each in fields)),
        range(outputs),
        inputs - 7 * rotated,
        torch.randperm(inputs).int() if kind == "reordered" else None,
        rotated,
        2.0 ** torch.randint(2, (outputs,)) if kind == "scaled" else None,
    )


def mixture(kernels, gate, ups, downs, **routing):
    """Experts with these weights, of which each row takes two unless `routing` says otherwise."""
    if routing.get("bias") is not None:
        routing["bias"] = routing["bias"].to(kernels.device)
    router = Router(kernels.pack_router(gate), **{"chosen": 2} | routing)
    packed = [kernels.pack_experts(ups)], kernels.pack_experts(downs)
    return Experts(router, *packed, Activation("silu", gated=True))


def expert_weights(count, kind):
    """A router's weight, and each expert's two matrices. `kind` is "floats" or a low-bit one."""
    if kind == "floats":
        ups, downs = torch.randn(count, 2 * 21, 50) / 7, torch.randn(count, 50, 21) / 5
        return torch.randn(count, 50) / 4, [*ups], [*downs]
    width = 64 - 7 * (kind == "rotated")
    ups = [low_bit_matrix(2 * width, 2, kind) for _ in range(count)]
    return torch.randn(count, width) / 4, ups, [low_bit_matrix(width, 2, kind) for _ in ups]


ROUTERS = {
    "top-k then softmax": {},
    "softmax then top-k": {"normalized": False, "chosen": 3},
    "sigmoids": {"sigmoid": True, "normalized": False, "scale": 2.5},
    "groups": {
        "sigmoid": True,
        "bias": torch.linspace(-0.2, 0.2, 36),
        "groups": 4,
        "chosen_groups": 2,
    },
}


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


def recurrent_part(kind, heads=4, key_heads=2, key_size=9, value_size=70):
    if kind in ("convolution", "plain convolution"):
        channels, plain = heads * value_size, kind != "convolution"
        bias = None if plain else torch.randn(channels)
        return Convolution(torch.randn(2 + key_size % 3, channels), bias, silu=not plain)
    rates, skips = torch.logspace(-2, 1, heads), torch.randn(heads) if kind == "mamba" else None
    return Recurrence(heads, key_heads, key_size, value_size, rates, torch.randn(heads), skips)


def recurrent_width(part):
    """Of its input and any gates, side by side."""
    if isinstance(part, Convolution):
        return part.taps.shape[1]
    return part.width + (1 + part.is_delta) * part.heads


def recurrent_pass(kernels, part, states):
    def forward(x, batch):
        if isinstance(part, Convolution):
            return kernels.convolve(x, part, states, batch)
        return kernels.recur(x[:, : part.width], x[:, part.width :], part, states, batch)

    return kernels.capture(forward)


def batch_of_states(*spans):
    """Each span is (rows, source, replayed, target, drafted rows)."""
    fields = [
        (row, rows, source, replayed, target if late >= 0 else NO_STATE, max(late, 0))
        for rows, source, replayed, target, drafted in spans
        for row in range(rows)
        for late in [row + 1 + drafted - rows]
    ]
    return replace(batch_of([(rows, rows) for rows, *_ in spans]), states=ints(fields))


def in_pieces(run, x):
    """The results for 45 rows, which go in three passes, with drafts and beside other rows.

    `run` takes rows and their batch. The first pass's last two drafted rows are wrong.
    """
    wrong, other = x[:2] + 1, x[:3] - 1
    first = run(
        torch.cat([other, x[:37], wrong]),
        batch_of_states((3, NO_STATE, 0, 0, 0), (39, NO_STATE, 0, 1, 3)),
    )[3:40].clone()
    second = run(torch.cat([x[37:38], other]), batch_of_states((1, 1, 1, 2, 0), (3, 1, 3, 3, 1)))
    return torch.cat([first, second[:1].clone(), run(x[38:], batch_of_states((7, 2, 0, 1, 0)))])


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
